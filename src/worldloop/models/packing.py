"""Packs sequences into rows in which a shared prefix stands once.

Sorted sequences are a depth-first walk of their prefix tree. A row holds a stretch of that walk, so each token's
descendants directly follow it, and one number for each token (where they end) gives the whole attention mask.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from worldloop.models.inputs import Integers, Layout, Span

_LONGEST_SHARED_ROW = 4096


@dataclass(frozen=True)
class Row:
    """Token j is visible to the tokens from j up to `reach[j]`. `paths` has each member's columns, in order."""

    spans: list[Span]
    reach: Integers
    paths: dict[int, Integers]


def pack(layouts: Sequence[Layout], max_tokens: int, model_width: int) -> list[Row]:
    """Rows of at most `max_tokens`, or of one longer sequence."""
    order = sorted(range(len(layouts)), key=lambda index: layouts[index].keys.tobytes())
    lengths = [len(layouts[index].keys) for index in order]
    shared = [0] + [_common_prefix(layouts[a].keys, layouts[b].keys) for a, b in itertools.pairwise(order)]

    def cost(rows: list[tuple[int, int]]) -> float:
        # Longer rows repeat the prefix less often, but attention under a dense mask grows with their square.
        longest = max(size for _, size in rows)
        return len(rows) * longest * (1 + longest / (4 * model_width))

    most = min(max_tokens, _LONGEST_SHARED_ROW)
    limits = np.geomspace(min(max(lengths), most), most, 24).round()
    starts = [start for start, _ in min((_cut(lengths, shared, int(limit)) for limit in limits), key=cost)]
    return [
        _row(layouts, order[start:stop], [0, *shared[start + 1 : stop]])
        for start, stop in itertools.pairwise([*starts, len(order)])
    ]


def _common_prefix(a: Integers, b: Integers) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _cut(lengths: Sequence[int], shared: Sequence[int], limit: int) -> list[tuple[int, int]]:
    """Each row's first sequence and size, when rows are filled in order."""
    rows: list[tuple[int, int]] = []
    for index, (length, common) in enumerate(zip(lengths, shared, strict=True)):
        if rows and (length == common or rows[-1][1] + length - common <= limit):
            rows[-1] = rows[-1][0], rows[-1][1] + length - common
        else:
            rows.append((index, length))
    return rows


def _row(layouts: Sequence[Layout], members: Sequence[int], shared: Sequence[int]) -> Row:
    spans = [Span(layouts[i], common, len(layouts[i].ids)) for i, common in zip(members, shared, strict=True)]
    reach = np.zeros(sum(span.stop - span.start for span in spans), dtype=np.int64)
    paths, path, used = {}, np.zeros(0, dtype=np.int64), 0
    for member, (_, start, stop) in zip(members, spans, strict=True):
        paths[member] = path = np.concatenate([path[:start], np.arange(used, used + stop - start)])
        used += stop - start
        reach[path] = used
    return Row(spans, reach, paths)
