"""A prediction against the truth, line by line, and word by word inside the lines that differ."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence

Span = tuple[int, int]

_BLOCK = 10_000  # lines or words that are aligned at once, which bounds the time and the memory for each
_WORD = r"[^\W\u2e80-\u9fff]+|\S"  # Chinese and Japanese have no spaces, so each character is a word.


def diff(prediction: str, truth: str) -> list[tuple[str, str]]:
    """Every line of both texts, as the `same`, `predicted` only or `true` only."""
    ours, theirs = ([line.rstrip() for line in text.splitlines()] for text in (prediction, truth))
    lines: list[tuple[str, str]] = []
    start = true_start = 0
    for end, true_end in [*matching_lines(ours, theirs), (len(ours), len(theirs))]:
        lines += [("predicted", line) for line in ours[start:end]]
        lines += [("true", line) for line in theirs[true_start:true_end]]
        lines += [("same", line) for line in ours[end : end + 1]]
        start, true_start = end + 1, true_end + 1
    return lines


def with_marks(lines: Sequence[tuple[str, str]]) -> list[tuple[str, ...]]:
    """Each line of a diff as its kind and then its `pieces`, with marks in the lines that replace others."""
    marked: list[tuple[str, ...]] = []
    for _, group in itertools.groupby(lines, lambda line: line[0] == "same"):
        hunk = list(group)
        sides = {kind: [text for own, text in hunk if own == kind] for kind in ("predicted", "true")}
        if not all(sides.values()):
            marked += hunk
            continue
        ours, theirs = map("\n".join, sides.values())
        spans = unmatched(ours, theirs, _WORD)
        if not any(spans):  # They differ in their spaces alone.
            spans = unmatched(ours, theirs, rf"{_WORD}|[^\S\n]+")
        for (kind, texts), own in zip(sides.items(), spans, strict=True):
            marked += [(kind, *line) for line in _by_line(texts, own)]
    return marked


def _by_line(lines: Sequence[str], spans: Sequence[Span]) -> Iterator[list[str]]:
    """Yields each line's pieces. `spans` are places in the joined lines, and none crosses a line's end."""
    start = index = 0
    for line in lines:
        own = []
        while index < len(spans) and spans[index][0] < start + len(line):
            own.append((spans[index][0] - start, spans[index][1] - start))
            index += 1
        yield pieces(line, own)
        start += len(line) + 1


def unmatched(ours: str, theirs: str, word: str, key: Callable[[str], str] = str) -> tuple[list[Span], list[Span]]:
    """The places, in each text, of the matches of the pattern `word` that the other text lacks."""
    words = [list(re.finditer(word, text)) for text in (ours, theirs)]
    pairs = list(matching_lines(*([key(found[0]) for found in side] for side in words)))
    matched = [{pair[side] for pair in pairs} for side in (0, 1)]
    left, right = ([one.span() for at, one in enumerate(words[side]) if at not in matched[side]] for side in (0, 1))
    return left, right


def pieces(text: str, spans: Sequence[Span]) -> list[str]:
    """The text, cut so that every second piece is one to mark. Spans with at most a space between them are joined."""
    cuts = [0]
    for start, end in spans:
        if len(cuts) > 1 and text[cuts[-1] : start] in ("", " "):
            cuts[-1] = end
        else:
            cuts += [start, end]
    return [text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])]


def matching_lines(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Yields the index pairs of a longest common subsequence. Texts of over 10,000 lines are aligned block by block.

    difflib takes quadratic time or worse on lines that repeat.
    """
    blocks = -(-max(len(ours), len(theirs)) // _BLOCK)
    for block in range(blocks):
        start, end, true_start, true_end = (
            len(side) * (block + n) // blocks for side in (ours, theirs) for n in (0, 1)
        )
        for index, true_index in _common_subsequence(ours[start:end], theirs[true_start:true_end]):
            yield start + index, true_start + true_index


def _common_subsequence(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The bit-parallel algorithm: bit j of `rows[i]` is 0 where `theirs[j]` lengthens the match with `ours[:i]`."""
    places: dict[Hashable, int] = {}
    for index, line in enumerate(theirs):
        places[line] = places.get(line, 0) | 1 << index
    rows = [(1 << len(theirs)) - 1]
    for line in ours:
        matches = rows[-1] & places.get(line, 0)
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & rows[0])
    pairs, i, j = [], len(ours), len(theirs)
    while i and j:
        if ours[i - 1] == theirs[j - 1]:
            pairs.append((i := i - 1, j := j - 1))
        elif rows[i] >> (j - 1) & 1:
            j -= 1
        else:
            i -= 1
    return pairs[::-1]
