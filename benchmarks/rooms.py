"""Stores the levels of the harder Sokoban rooms, so that the runs of a study do not each generate them again."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.suite.blind import HARD_ROOM
from worldloop import Observation
from worldloop.envs import Sokoban

LEVELS = 12_000


def store_levels(path: Path, count: int = LEVELS) -> None:
    """Writes the levels of the first `count` seeds."""
    game, levels = Sokoban(view="text", **HARD_ROOM), []
    for seed in range(count):
        game.reset(seed)
        levels.append([game.player, *map(sorted, (game.floor, game.boxes, game.targets))])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(levels))


@cache
def stored_levels(path: str) -> list[Any]:
    return json.loads(Path(path).read_text())


class StoredRooms(Sokoban):
    """The harder rooms, read from a file. Held-out tasks have the lowest seeds, and so are those of `sokoban`."""

    max_turns = 5

    def __init__(self, levels: str, tile: int = 48) -> None:
        super().__init__(tile=tile, view="image", **HARD_ROOM)
        self.levels = stored_levels(levels)

    def reset(self, seed: int) -> Observation:
        (row, column), *cells = self.levels[seed % len(self.levels)]
        self.player = row, column
        self.floor, self.boxes, self.targets = (frozenset(map(tuple, kind)) for kind in cells)
        return self.observe()
