"""Gymnasium's continuous actions as text: how a `Box` space is described, read and sampled."""

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from worldloop.errors import UsageError
from worldloop.text import prompt

MAX_NUMBERS = 256
_LARGEST_WHOLE = 2.0**53  # that a float holds exactly
_NUMBER = re.compile(r"[+-]?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?", re.ASCII)
_BETWEEN = re.compile(r"[\s,\[\]()]+")


class BoxActions:
    """The actions of one `Box` space, each written as its numbers in row-major order. `names` are those numbers'."""

    def __init__(self, space: Any, names: Sequence[str] = ()) -> None:
        self._space, self._count = copy.deepcopy(space), math.prod(space.shape)  # Sampling changes a space's state.
        if not 0 < self._count <= MAX_NUMBERS:
            raise UsageError(f"an action of it has {self._count:,} numbers, and only 1 to {MAX_NUMBERS} can be played")
        numbered = [f"number {place}" for place in range(1, self._count + 1)]
        self._names, self._whole = names if len(names) == self._count else numbered, space.dtype.kind != "f"
        # By way of its text, float32's 0.4 is the 0.4 that a model writes.
        self._low, self._high = (
            np.array([float(bound if self._whole else str(bound)) for bound in side.flat])
            for side in (space.low, space.high)
        )
        self._largest = _LARGEST_WHOLE if self._whole else float(np.finfo(space.dtype).max)

    def instructions(self) -> str:
        bounds = zip(self._names, map(self._spelt, self._low), map(self._spelt, self._high), strict=True)
        return prompt(
            "envs",
            "gym_box",
            numbers=f"{self._count} {'whole ' * self._whole}number{'s' * (self._count > 1)}",
            shape=self._space.shape,
            bounds="\n".join(prompt("envs", "gym_bounds", name=name, low=low, high=high) for name, low, high in bounds),
            example=self._written(np.zeros(self._count)),
        )

    def read(self, action: str) -> tuple[np.ndarray, str]:
        """Returns the array to play, and what was wrong with the action, if anything.

        Numbers out of range are clipped. Any other fault plays zeros, or the nearest numbers that are in range.
        """
        words = [word for word in _BETWEEN.split(action.replace("\u2212", "-")) if word]
        readable = len(words) == self._count and all(map(_NUMBER.fullmatch, words))
        wanted = np.array([float(word) for word in words] if readable else [math.nan])
        if not np.isfinite(wanted).all() or (self._whole and (wanted % 1).any()):
            wanted, fault = np.zeros(self._count), "gym_unreadable"
        else:
            fault = "" if (self._clipped(wanted) == wanted).all() else "gym_clipped"
        played = self._clipped(wanted).astype(self._space.dtype).reshape(self._space.shape)
        return played, fault and prompt("envs", fault, played=self._written(wanted))

    def seed(self, seed: int) -> None:
        self._space.seed(seed)

    def sample(self) -> str:
        """Returns a draw from the space, with each number rounded to a hundredth of its range or finer."""
        widths = [high - low for low, high in zip(self._low.tolist(), self._high.tolist(), strict=True)]
        places = [max(2 - math.floor(math.log10(width)), 0) if 0 < width < math.inf else 2 for width in widths]
        drawn = zip(self._space.sample().flat, places, strict=True)
        return self._written(np.array([round(float(number), digits) for number, digits in drawn]))

    def _clipped(self, numbers: np.ndarray) -> np.ndarray:
        return numbers.clip(self._low, self._high).clip(-self._largest, self._largest)

    def _written(self, numbers: np.ndarray) -> str:
        return ", ".join(map(self._spelt, self._clipped(numbers)))

    def _spelt(self, number: float) -> str:
        return str(int(number) if self._whole else float(number) + 0.0)  # The sum turns -0.0 into 0.0.
