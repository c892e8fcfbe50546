"""An environment in VAGEN's style, which knows nothing of worldloop: name the colour of a lamp, twice in a row."""

import random
import re

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue")


class Lamps:
    def __init__(self, env_config: dict) -> None:
        self.rounds = env_config.get("rounds", 2)
        self.format_reward = env_config.get("format_reward", 0.1)

    async def system_prompt(self) -> dict:
        return {"obs_str": f"Name the lamp's colour {self.rounds} times, as in <answer>red</answer>."}

    async def reset(self, seed: int) -> tuple[dict, dict]:
        self.random, self.named = random.Random(seed), 0
        return self._light(), {}

    async def step(self, action_str: str) -> tuple[dict, float, bool, dict]:
        answer = re.fullmatch(r"\s*<answer>(\w+)</answer>\s*", action_str)
        right = bool(answer) and answer[1] == self.colour
        self.named += right
        won = self.named == self.rounds
        return self._light(), right + self.format_reward * bool(answer), won or not right, {"success": won}

    async def close(self) -> None:
        pass

    def _light(self) -> dict:
        self.colour, picture = self.random.choice(COLOURS), Image.new("RGB", (64, 64), "white")
        left, top = self.random.randrange(24), self.random.randrange(24)
        ImageDraw.Draw(picture).ellipse((left, top, left + 40, top + 40), self.colour)
        return {"obs_str": "The lamp: <image> Its colour?", "multi_modal_input": {"<image>": [picture]}}
