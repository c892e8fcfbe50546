"""Reads positions out of statements that give coordinates or draw the board."""

import re
from collections.abc import Mapping, Sequence

from worldloop.reasoning.names import PLAYER, Names
from worldloop.reasoning.relations import Cell, Relation

_NUMBER = r"(?<!\d)-?\d{1,6}(?!\d)"
_PAIR = rf"(?P<row>{_NUMBER})[\s\"']*,[\s\"']*(?:col(?:umn)?[\s\"':=]*)?(?P<column>{_NUMBER})"


def read_coordinates(statement: str, names: Names) -> list[tuple[str, Relation]]:
    """Each (row, column) pair belongs to the name before it, as in `goal: (1, 2)` or in JSON."""
    kind, cells = None, []
    for match in re.finditer(rf"(?P<name>{names.pattern})|{_PAIR}", statement.lower().replace("_", " ")):
        if match["name"]:
            kind = names.kinds[match["name"]]
        elif kind:
            cells.append((kind, (int(match["row"]), int(match["column"]))))
    return _from_player(cells)


def read_board(statement: str, legend: Mapping[str, Sequence[str]], width: int) -> list[tuple[str, Relation]]:
    """Reads rows of symbols. Other words are passed over, and a board on one line is folded at `width`."""
    rows = []
    for line in re.split(r"\n|\\n|[;/]", statement):
        words = re.split(r"[\s,:|\[\]\"'`]+", line)
        if row := "".join(word for word in words if set(word) <= legend.keys()):
            rows.append(row)
    if len(rows) == 1:
        rows = [rows[0][start : start + width] for start in range(0, len(rows[0]), width)]
    return _from_player(
        [(kind, (r, c)) for r, row in enumerate(rows) for c, symbol in enumerate(row) for kind in legend[symbol]]
    )


def _from_player(cells: Sequence[tuple[str, Cell]]) -> list[tuple[str, Relation]]:
    players = {cell for kind, cell in cells if kind == PLAYER}
    if len(players) != 1:
        return []
    player = players.pop()
    return [(kind, Relation.between(player, cell)) for kind, cell in cells if kind != PLAYER]
