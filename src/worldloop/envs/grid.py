"""What the grid games share: moves, a search for the shortest solution, and drawing a board from sprites."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import ClassVar, Literal, TypeVar

from PIL import Image
from PIL.ImageDraw import ImageDraw

from worldloop.envs.base import Env
from worldloop.envs.options import require
from worldloop.episode import Observation, Step
from worldloop.reasoning.states.grid import Cell

MOVES = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}
View = Literal["image", "text"]
Position = TypeVar("Position", bound=Hashable)
LEVEL_ATTEMPTS = 20_000
_UNITS = 256  # the side of the square that sprites are drawn in


class GridGame(Env):
    """A square board that is played with four moves."""

    max_turns = 3
    actions_per_turn = 3
    actions = tuple(MOVES)
    blocking = False

    legend: ClassVar[Mapping[str, tuple[str, ...]]]
    """What each symbol shows, topmost first."""
    ground: ClassVar[str]
    """The sprite under everything else."""

    def __init__(self, size: int, view: View, tile: int) -> None:
        require("tile", tile, 8, 256)
        if view not in ("image", "text"):
            raise ValueError(f"view must be image or text, not {view!r}")
        self.size, self.view, self.tile = size, view, tile

    @staticmethod
    def _require_ordered(min_solution: int, max_solution: int) -> None:
        if min_solution > max_solution:
            raise ValueError(f"min_solution is above max_solution, which is {max_solution}; raise that too")

    @abstractmethod
    def symbol(self, cell: Cell) -> str: ...

    @abstractmethod
    def play(self, move: str) -> Step: ...

    def step(self, action: str) -> Step:
        move = action.strip().capitalize()
        return self.play(move) if move in MOVES else Step(self.observe(), valid=False)

    def board(self) -> Sequence[str]:
        return ["".join(self.symbol((row, column)) for column in range(self.size)) for row in range(self.size)]

    def observe(self) -> Observation:
        if self.view == "text":
            return Observation("\n".join(" ".join(row) for row in self.board()))
        sprites = [[(*self.legend[symbol], self.ground) for symbol in row] for row in self.board()]
        return Observation(draw_board(sprites, self.tile))


def neighbour(cell: Cell, move: str, steps: int = 1) -> Cell:
    return cell[0] + steps * MOVES[move][0], cell[1] + steps * MOVES[move][1]


def shortest_path(
    start: Position,
    advance: Callable[[Position, str], Position | None],
    solved: Callable[[Position], bool],
    max_moves: int,
) -> list[str] | None:
    """Returns the fewest moves that solve a game, or None. `advance` returns None for a move that loses."""
    queue: deque[tuple[Position, list[str]]] = deque([(start, [])])
    seen = {start}
    while queue:
        position, path = queue.popleft()
        if solved(position):
            return path
        for move in MOVES if len(path) < max_moves else ():
            if (after := advance(position, move)) is not None and after not in seen:
                seen.add(after)
                queue.append((after, [*path, move]))
    return None


def draw_board(cells: Sequence[Sequence[tuple[str, ...]]], tile: int) -> Image.Image:
    """Returns an image of rows of cells. Each cell lists its sprites, topmost first."""
    image = Image.new("RGB", (len(cells[0]) * tile, len(cells) * tile))
    for row, line in enumerate(cells):
        image.paste(_strip(tuple(line), tile), (0, row * tile))
    return image


@lru_cache(maxsize=128)
def _strip(cells: tuple[tuple[str, ...], ...], tile: int) -> Image.Image:
    strip = Image.new("RGB", (len(cells) * tile, tile))
    for column, sprites in enumerate(cells):
        strip.paste(_tile(sprites, tile), (column * tile, 0))
    return strip


@lru_cache(maxsize=256)
def _tile(sprites: tuple[str, ...], pixels: int) -> Image.Image:
    canvas = Image.new("RGB", (_UNITS, _UNITS))
    for name in reversed(sprites):
        _SPRITES[name](ImageDraw(canvas))
    return canvas.resize((pixels, pixels), Image.Resampling.LANCZOS)


def _ice(pen: ImageDraw) -> None:
    pen.rectangle((0, 0, 256, 256), "#b3d9ee")
    pen.rounded_rectangle((6, 6, 249, 249), 26, "#dff2fb")
    pen.line((36, 84, 84, 36), "#f7fcff", 10)
    pen.line((40, 122, 70, 92), "#f7fcff", 6)
    pen.line((182, 222, 222, 182), "#cbe7f6", 8)


def _hole(pen: ImageDraw) -> None:
    rim = [(28, 104), (58, 44), (124, 24), (196, 40), (232, 106), (222, 184), (164, 232), (86, 226), (32, 178)]
    pen.polygon(rim, "#8fc3e0")
    pen.ellipse((42, 44, 216, 214), "#0f2f55")
    pen.ellipse((52, 76, 206, 210), "#184a7d")
    pen.arc((84, 112, 150, 150), 20, 160, "#4f8cc0", 7)
    pen.arc((126, 146, 178, 178), 20, 160, "#4f8cc0", 7)


def _goal(pen: ImageDraw) -> None:
    def star(outer: float) -> list[tuple[float, float]]:
        spokes = [(outer * (0.52 if i % 2 else 1), math.pi * i / 5) for i in range(10)]
        return [(128 + radius * math.sin(angle), 138 - radius * math.cos(angle)) for radius, angle in spokes]

    pen.polygon(star(118), "#d98e04")
    pen.polygon(star(96), "#ffd23f")
    pen.ellipse((104, 100, 124, 120), "#fff3bf")


def _player(pen: ImageDraw) -> None:
    pen.ellipse((80, 204, 122, 232), "#43302b")
    pen.ellipse((134, 204, 176, 232), "#43302b")
    pen.rounded_rectangle((52, 140, 204, 186), 22, "#b92d2d")
    pen.rounded_rectangle((74, 122, 182, 216), 34, "#e23d3d")
    pen.ellipse((70, 26, 186, 142), "#e23d3d")
    pen.ellipse((84, 46, 172, 132), "#ffffff")
    pen.ellipse((92, 54, 164, 124), "#ffd5ae")
    pen.ellipse((106, 78, 120, 94), "#33231f")
    pen.ellipse((136, 78, 150, 94), "#33231f")
    pen.arc((112, 90, 144, 112), 25, 155, "#a8503c", 5)


def _floor(pen: ImageDraw) -> None:
    pen.rectangle((0, 0, 256, 256), "#ddd2bc")
    pen.rounded_rectangle((5, 5, 250, 250), 14, "#f3ecdc")


def _wall(pen: ImageDraw) -> None:
    pen.rectangle((0, 0, 256, 256), "#3d4657")
    for row, top in enumerate(range(0, 256, 64)):
        for left in range(-64 * (row % 2), 256, 128):
            pen.rounded_rectangle((left + 5, top + 5, left + 122, top + 58), 8, "#5d6980")


def _target(pen: ImageDraw) -> None:
    pen.ellipse((14, 14, 241, 241), "#c6ebcd", "#2f9e57", 22)
    pen.ellipse((98, 98, 157, 157), "#2f9e57")


def _box(pen: ImageDraw) -> None:
    pen.rounded_rectangle((44, 44, 211, 211), 14, "#d9973f", "#82501a", 16)
    pen.line((56, 56, 199, 199), "#9c6423", 18)
    pen.line((56, 199, 199, 56), "#9c6423", 18)


_SPRITES: dict[str, Callable[[ImageDraw], None]] = {
    "ice": _ice,
    "hole": _hole,
    "goal": _goal,
    "player": _player,
    "floor": _floor,
    "wall": _wall,
    "target": _target,
    "box": _box,
}
