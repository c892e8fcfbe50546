"""What Gymnasium's own games say only in their documentation, and their text views in words."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Known:
    """`fields` name the parts of its observation, and `colours` say what each ANSI colour marks."""

    actions: Sequence[str] = ()
    success: str = "rewarded"
    fields: Sequence[str] = ()
    colours: Mapping[str, str] = field(default_factory=dict)

    def board(self, rendering: str) -> str:
        """Without its colours, which are all that shows where some things are, and so are listed under it."""
        text, marks = "", []
        active: list[str] = []
        for index, piece in enumerate(re.split(r"\x1b\[([\d;]*)m", rendering.lstrip("\n"))):
            if index % 2:
                active = [*active, *piece.split(";")] if piece.strip("0") else []
                continue
            *above, line = text.split("\n")
            place = f"line {len(above) + 1}, character {len(line) + 1}"
            names = [self.colours.get(code) or ("" if self.colours else f"colour {code}") for code in active if piece]
            marks += [f'{name}: "{piece}" at {place}' for name in names if name]
            text += piece
        return "\n".join([text.rstrip(), *marks])

    def values(self, observation: Any) -> str:
        if self.fields and isinstance(observation, list) and len(observation) == len(self.fields):
            return ", ".join(f"{name}: {value}" for name, value in zip(self.fields, observation, strict=True))
        return str(observation)


_CLIFF = Known(("up", "right", "down", "left"), "terminated")
_LAKE = Known(("left", "down", "right", "up"), colours={"41": "you"})
_GAMES = {
    "CliffWalking": _CLIFF,
    "CliffWalkingSlippery": _CLIFF,
    "FrozenLake": _LAKE,
    "FrozenLake8x8": _LAKE,
    "Taxi": Known(
        ("south", "north", "east", "west", "pickup", "dropoff"),
        colours={"43": "empty taxi", "42": "taxi with the passenger", "34": "passenger", "35": "destination"},
    ),
    "Blackjack": Known(("stick", "hit"), fields=("your sum", "dealer's card", "usable ace")),
    "CartPole": Known(("left", "right"), "truncated", ("position", "velocity", "angle", "angular velocity")),
    "MountainCar": Known(("left", "coast", "right"), "terminated", ("position", "velocity")),
    "Acrobot": Known(("negative", "none", "positive"), "terminated"),
    "LunarLander": Known(("none", "left_engine", "main_engine", "right_engine")),
}


def known_game(name: str) -> Known:
    return _GAMES.get(re.sub(r"-v\d+$", "", name), Known())
