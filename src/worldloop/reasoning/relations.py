"""Where an object is from the player, and how well two lists of such relations agree."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

Cell = tuple[int, int]


class Relation(NamedTuple):
    """Signs of an offset: `vertical` is -1 above and 1 below; `horizontal` is -1 left and 1 right."""

    vertical: int
    horizontal: int

    @classmethod
    def between(cls, player: Cell, cell: Cell) -> "Relation":
        return cls(*((there > here) - (there < here) for here, there in zip(player, cell, strict=True)))

    def __str__(self) -> str:
        vertical = ("above", "same row", "below")[self.vertical + 1]
        horizontal = ("left", "same column", "right")[self.horizontal + 1]
        return f"{vertical} {horizontal}"


def f1(stated: Sequence[Relation], true: Sequence[Relation], *, half_credit: bool) -> float:
    """F1 of the best one-to-one matching. With `half_credit`, a pair that agrees on one axis is half a match."""
    if not stated or not true:
        return 0.0
    exact = Counter(stated) & Counter(true)
    matches = float(exact.total())
    if half_credit:
        # Pairing equal relations first loses nothing, since the number of differing axes is a metric.
        rest_stated, rest_true = (list((Counter(side) - exact).elements()) for side in (stated, true))
        matches += 0.5 * _pairs_sharing_an_axis(rest_true, rest_stated)
    return 2 * matches / (len(stated) + len(true))


def _pairs_sharing_an_axis(left: Sequence[Relation], right: Sequence[Relation]) -> int:
    """The size of a largest matching, by augmenting paths."""
    partner: dict[int, Relation] = {}

    def place(relation: Relation, tried: set[int]) -> bool:
        for index, other in enumerate(right):
            if index not in tried and (relation.vertical == other.vertical or relation.horizontal == other.horizontal):
                tried.add(index)
                if index not in partner or place(partner[index], tried):
                    partner[index] = relation
                    return True
        return False

    return sum(place(relation, set()) for relation in left)
