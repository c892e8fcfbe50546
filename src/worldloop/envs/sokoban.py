"""Sokoban: push every box onto a target."""

import random
from collections.abc import Mapping
from typing import ClassVar

from worldloop.envs.grid import LEVEL_ATTEMPTS, MOVES, GridGame, View, neighbour, shortest_path
from worldloop.envs.options import require
from worldloop.episode import Observation, Step
from worldloop.reasoning.states.grid import Cell, GridState
from worldloop.text import prompt

Position = tuple[Cell, frozenset[Cell]]  # the player and the boxes

_INNER_WALL_FRACTION = 0.2


class Sokoban(GridGame):
    """Push every box onto a target, in a walled room.

    A move is rewarded with -0.1, a box that reaches a target with 1, one that leaves it with -1, and solving with 10.

    Args:
        size: The side of the room with its walls, from 5 to 10.
        boxes: The number of boxes, from 1 to 3.
        max_solution: The most moves that a level needs, up to 20.
        view: `image` or `text`.
        tile: The side of a cell in the image, in pixels.
        min_solution: The fewest moves that a level needs.

    Example:
        env = Sokoban(boxes=2, max_solution=8, view="text")
        print(env.reset(seed=0).text, env.step(env.expert()).reward)
    """

    player: Cell
    floor: frozenset[Cell]
    boxes: frozenset[Cell]
    targets: frozenset[Cell]

    ground = "floor"
    legend: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "#": ("wall",),
        "_": ("floor",),
        "O": ("target",),
        "X": ("box",),
        "P": ("player",),
        "√": ("box", "target"),
        "S": ("player", "target"),
    }

    def __init__(
        self,
        size: int = 6,
        boxes: int = 1,
        max_solution: int = 5,
        view: View = "image",
        tile: int = 48,
        min_solution: int = 1,
    ):
        require("size", size, 5, 10)
        require("boxes", boxes, 1, 3)
        require("max_solution", max_solution, 1, 20)
        require("min_solution", min_solution, 1, 20)
        self._require_ordered(min_solution, max_solution)
        super().__init__(size, view, tile)
        self.box_count, self.min_solution, self.max_solution = boxes, min_solution, max_solution
        self.fewest_actions, self.most_actions = min_solution, max_solution
        self.instructions = prompt("envs", "sokoban", view=prompt("envs", f"sokoban_{view}"))
        self._plan: dict[tuple[object, Position], str] = {}  # the expert's move at each position of its last solution

    def reset(self, seed: int) -> Observation:
        generator = random.Random(seed)
        for _ in range(LEVEL_ATTEMPTS):
            if self._pull_a_level(generator) and len(self._solution(self.max_solution) or ()) >= self.min_solution:
                return self.observe()
        raise ValueError(
            f"found no level that takes {self.min_solution} to {self.max_solution} moves with size={self.size} and "
            f"boxes={self.box_count}; widen the range from min_solution to max_solution, or change size or boxes"
        )

    def play(self, move: str) -> Step:
        placed = len(self.boxes & self.targets)
        self.player, self.boxes = self._pushed((self.player, self.boxes), move)
        solved = self.boxes == self.targets
        reward = -0.1 + (len(self.boxes & self.targets) - placed) + 10.0 * solved
        return Step(self.observe(), reward=reward, terminated=solved, success=solved)

    def symbol(self, cell: Cell) -> str:
        if cell in self.targets:
            return "S" if cell == self.player else "√" if cell in self.boxes else "O"
        return "P" if cell == self.player else "X" if cell in self.boxes else "_" if cell in self.floor else "#"

    def state(self) -> GridState:
        return GridState(
            self.player,
            {"box": list(self.boxes), "target": list(self.targets)},
            synonyms={"box": ("crate",), "target": ("goal", "ring", "destination")},
            board=self.board(),
            legend=self.legend,
        )

    def expert(self) -> str:
        room, position = (frozenset(self.floor), frozenset(self.targets)), (self.player, self.boxes)
        if (room, position) not in self._plan:
            self._plan = {}
            # A box in a corner is lost for good, and then no move is better than another.
            for move in self._solution(self.max_solution + 2 * self.size) or ["Up"]:
                self._plan[room, position], position = move, self._pushed(position, move)
        return self._plan[room, (self.player, self.boxes)]

    def task_key(self) -> str:
        # The player and the boxes are left out: training on a room moves them through its other levels too.
        return f"{self.size} floor {sorted(self.floor)} targets {sorted(self.targets)}"

    def _pull_a_level(self, generator: random.Random) -> bool:
        """Starts from a solved room and plays backwards. True if every box has left the targets."""
        inside = range(1, self.size - 1)
        floor = [(row, column) for row in inside for column in inside if generator.random() >= _INNER_WALL_FRACTION]
        if len(floor) <= self.box_count:
            return False
        player, *targets = generator.sample(floor, self.box_count + 1)
        free, boxes = set(floor).difference(targets), set(targets)
        for down, right in generator.choices(list(MOVES.values()), k=4 * self.max_solution):
            if (ahead := (player[0] + down, player[1] + right)) in free:
                if (behind := (player[0] - down, player[1] - right)) in boxes:
                    boxes ^= {behind, player}
                    free ^= {behind, player}
                player = ahead
        self.player, self.floor = player, frozenset(floor)
        self.boxes, self.targets = frozenset(boxes), frozenset(targets)
        return boxes.isdisjoint(targets)

    def _pushed(self, position: Position, move: str) -> Position:
        player, boxes = position
        ahead, beyond = neighbour(player, move), neighbour(player, move, 2)
        if ahead not in boxes:
            return (ahead, boxes) if ahead in self.floor else position
        return (ahead, boxes - {ahead} | {beyond}) if beyond in self.floor and beyond not in boxes else position

    def _solution(self, max_moves: int) -> list[str] | None:
        usable = self._cells_that_lead_to_a_target()

        def advance(position: Position, move: str) -> Position | None:
            after = self._pushed(position, move)
            return after if after[1] <= usable else None

        return shortest_path((self.player, self.boxes), advance, lambda one: one[1] == self.targets, max_moves)

    def _cells_that_lead_to_a_target(self) -> set[Cell]:
        """Returns the cells from which a lone box can be pushed onto a target. The search leaves out all others."""
        cells = list(self.targets)
        for cell in cells:
            for move in MOVES:
                source, player = neighbour(cell, move), neighbour(cell, move, 2)
                if source not in cells and source in self.floor and player in self.floor:
                    cells.append(source)
        return set(cells)
