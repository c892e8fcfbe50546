"""The work that both trainers are given. It imports neither of them."""

import hashlib
import json
import random
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw

INSTRUCTION_TOKENS = 200
REPLY_TOKENS = 48
PIXELS = 256
RANK, ALPHA = 16, 32
LEARNING_RATE = 1e-5
TEMPERATURE = 1.0

CALL = '<answer>{"name": "move", "arguments": {}}</answer>'
"""Every reply ends with this and the end token: TRL goes on only after a tool call that parses."""

RULES = (
    "You are crossing a frozen lake, one cell at a time, to reach the gift on its far side. Most cells are firm ice. "
    "Some are holes, and a fall into one ends the game with nothing won. The edge of the lake stops you. "
    "At each turn you are shown the cells around you. First say what you see, then say what you expect to happen, "
    "and then call the tool named move, which takes no arguments. "
)
CELLS = ("ice", "snow", "water", "rock", "sand", "grass")


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    sees: bool
    turns: int
    groups: int = 2
    group_size: int = 8
    algorithm: str = "grpo"

    @property
    def episodes(self) -> int:
        return self.groups * self.group_size


SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
RACES = (
    Workload("vision_multi_turn", SMOLVLM, sees=True, turns=3),
    Workload("vision_single_turn", SMOLVLM, sees=True, turns=1),
    Workload("text_multi_turn", SMOLLM, sees=False, turns=5),
)
WITH_CRITIC = Workload("vision_critic", SMOLVLM, sees=True, turns=3, groups=16, group_size=1, algorithm="bi_level_ppo")
WORKLOADS = {workload.name: workload for workload in (*RACES, WITH_CRITIC)}


# Random weights. Each is the text model's shape, then the vision tower's.
QWEN_SHAPES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "qwen2.5-vl-3b": (
        {"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 11_008, "num_hidden_layers": 36},
        {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16},
    ),
    "qwen2.5-vl-tiny": (
        {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2},
        {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "fullatt_block_indexes": [1]},
    ),
}


def observation(sees: bool, task: int, member: int, turn: int) -> Image.Image | str:
    """A group shares its first observation. After that, no two are the same."""
    generator = random.Random(f"{task} {member if turn else 0} {turn}")
    if not sees:
        sides = (f"{side} is {generator.choice(CELLS)}" for side in ("north", "east", "south", "west"))
        return f"Row {generator.randrange(10)}, column {generator.randrange(10)}: {', '.join(sides)}."
    image, side = Image.new("RGB", (PIXELS, PIXELS)), PIXELS // 4
    for left in range(0, PIXELS, side):
        for top in range(0, PIXELS, side):
            ImageDraw.Draw(image).rectangle((left, top, left + side, top + side), tuple(generator.randbytes(3)))
    return image


def reward(task: int, member: int) -> float:
    """Arbitrary, so that every episode has an advantage to learn from."""
    return random.Random(f"{task} {member}").random()


class Seats:
    """Numbers the episodes of each task as they start."""

    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._taken: dict[int, int] = {}

    def take(self, task: int) -> int:
        self._taken[task] = self._taken.get(task, -1) + 1
        return self._taken[task] % self._group_size


def describe_step(sequences: list[tuple[list[int], list[int]]], images: list[Image.Image]) -> dict[str, object]:
    """What a step trained on, from each episode's ids and reply mask. The two trainers must give the same."""
    given = sorted([-1 if replied else token for token, replied in zip(*pair, strict=True)] for pair in sequences)
    pixels = sorted(hashlib.sha256(image.tobytes()).hexdigest() for image in images)
    return {
        "tokens": sum(len(ids) for ids, _ in sequences),
        "reply_tokens": sum(sum(mask) for _, mask in sequences),
        "images": len(images),
        "digest": hashlib.sha256(json.dumps([given, pixels]).encode()).hexdigest()[:16],
    }
