"""FrozenLake: reach the goal without stepping into a hole."""

import random
from collections.abc import Mapping
from typing import ClassVar

from worldloop.envs.grid import LEVEL_ATTEMPTS, GridGame, View, neighbour, shortest_path
from worldloop.envs.options import require
from worldloop.episode import Observation, Step
from worldloop.reasoning.states.grid import Cell, GridState
from worldloop.text import prompt


class FrozenLake(GridGame):
    """Cross a frozen lake to the goal, around the holes.

    The goal is rewarded with 10, and a hole ends the episode. Each seed makes a lake that can be crossed.

    Args:
        size: The side of the board, from 2 to 16.
        ice: The chance that a cell is ice and not a hole, from 0.3 to 1.
        slip: The chance that a move goes sideways.
        view: `image` or `text`.
        tile: The side of a cell in the image, in pixels.
        min_solution, max_solution: The fewest and the most moves that the shortest way across may take.

    Example:
        env = FrozenLake(size=5, view="text")
        print(env.reset(seed=0).text, env.step(env.expert()).reward)
    """

    ground = "ice"
    legend: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "_": ("ice",),
        "O": ("hole",),
        "G": ("goal",),
        "P": ("player",),
        "X": ("player", "hole"),
        "√": ("player", "goal"),
    }

    def __init__(
        self,
        size: int = 4,
        ice: float = 0.8,
        slip: float = 0.0,
        view: View = "image",
        tile: int = 64,
        min_solution: int = 1,
        max_solution: int | None = None,
    ):
        require("size", size, 2, 16)
        require(f"with size={size}, min_solution", min_solution, 1, size**2)
        if max_solution is not None:
            require("max_solution", max_solution, 1, 256)
            self._require_ordered(min_solution, max_solution)
            self.most_actions = min(max_solution, size**2 - 1)
        elif (between_corners := 2 * (size - 1)) > self.max_turns * self.actions_per_turn:
            self.most_actions = between_corners  # A way round holes can be longer still.
        require("ice", ice, 0.3, 1.0)
        require("slip", slip, 0.0, 1.0)
        super().__init__(size, view, tile)
        self.ice, self.slip, self.fewest_actions = ice, slip, min_solution
        self.solutions = range(min_solution, (max_solution or size**2) + 1)
        self.instructions = prompt(
            "envs",
            "frozenlake",
            view=prompt("envs", f"frozenlake_{view}"),
            slip=" " + prompt("envs", "frozenlake_slip") if slip else "",
        )

    def reset(self, seed: int) -> Observation:
        self.random = random.Random(seed)
        cells = [(row, column) for row in range(self.size) for column in range(self.size)]
        for _ in range(LEVEL_ATTEMPTS):
            self.player, self.goal = self.random.sample(cells, 2)
            free = [cell for cell in cells if cell not in (self.player, self.goal)]
            self.holes = {cell for cell in free if self.random.random() >= self.ice}
            if len(self._path() or ()) in self.solutions:
                return self.observe()
        raise ValueError(
            f"found no lake that takes {self.solutions[0]} moves or more; lower min_solution, or change size or ice"
        )

    def play(self, move: str) -> Step:
        if self.random.random() < self.slip:
            move = self.random.choice(("Left", "Right") if move in ("Up", "Down") else ("Up", "Down"))
        self.player = self._moved(self.player, move)
        won = self.player == self.goal
        return Step(self.observe(), reward=10.0 * won, terminated=won or self.player in self.holes, success=won)

    def symbol(self, cell: Cell) -> str:
        if cell == self.player:
            return "√" if cell == self.goal else "X" if cell in self.holes else "P"
        return "G" if cell == self.goal else "O" if cell in self.holes else "_"

    def state(self) -> GridState:
        return GridState(
            self.player,
            {"hole": list(self.holes), "goal": [self.goal]},
            weights={"goal": 0.7, "hole": 0.3},
            half_credit=True,
            synonyms={"goal": ("star", "target", "gift", "destination"), "hole": ("pit",)},
            board=self.board(),
            legend=self.legend,
        )

    def expert(self) -> str:
        return (self._path() or ["Up"])[0]

    def task_key(self) -> str:
        # The start is left out: an agent that trains on a lake walks over the other starts too.
        return f"{self.size} goal {self.goal} holes {sorted(self.holes)}"

    def _moved(self, cell: Cell, move: str) -> Cell:
        after = neighbour(cell, move)
        return after if all(0 <= index < self.size for index in after) else cell

    def _path(self) -> list[str] | None:
        def advance(cell: Cell, move: str) -> Cell | None:
            after = self._moved(cell, move)
            return None if after in self.holes else after

        return shortest_path(self.player, advance, lambda cell: cell == self.goal, self.size**2)
