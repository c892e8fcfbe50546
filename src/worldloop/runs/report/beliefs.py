"""Marks the words in which an agent's state estimate or prediction differs from the truth."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache

from worldloop.reasoning.states.grid import (
    MAX_STATEMENT_CHARACTERS,
    Names,
    Relation,
    direction_words,
    names_with_scenery,
    normalise,
    plural,
    read_prose,
)
from worldloop.runs.report.diffs import Span, pieces, unmatched

Claim = tuple[str, Relation]
Synonyms = tuple[tuple[str, tuple[str, ...]], ...]

_AXES = (("above", "same row", "below"), ("left", "same column", "right"))
_RELATION = re.compile(" ".join(f"({'|'.join(words)})" for words in _AXES))
_ENTRY = re.compile(r"([^:;\s][^:;]*): ([^:;]+)(?:; |\Z)")
_POINT = r"[(\[]\s*-?\d+(?:\s*,\s*-?\d+)+\s*[)\]]"
_MOST_DIRECTION_WORDS = 100  # The statement is read once for each.


def marked_belief(
    said: str, truth: str, accuracy: float, synonyms: Mapping[str, Sequence[str]]
) -> tuple[list[str], list[str]]:
    """The statement and the truth, each as `pieces`. `synonyms` has the other words for each kind of object."""
    wrong, missed = _differences(said, truth, accuracy, tuple((kind, tuple(own)) for kind, own in synonyms.items()))
    return pieces(said, wrong), pieces(truth, missed)


@lru_cache(maxsize=4096)
def _differences(said: str, truth: str, accuracy: float, synonyms: Synonyms) -> tuple[list[Span], list[Span]]:
    entries = list(_ENTRY.finditer(truth)) if max(len(said), len(truth)) <= MAX_STATEMENT_CHARACTERS else []
    if entries and "".join(entry[0] for entry in entries) == truth:
        known = dict(synonyms)
        kinds = [_kind(entry, known) for entry in entries]
        names = names_with_scenery(tuple((dict.fromkeys(kinds, ()) | known).items()))
        if all(_RELATION.match(entry[2]) for entry in entries):
            true = [
                (kind, found)
                for kind, entry in zip(kinds, entries, strict=True)
                for found in _RELATION.finditer(truth, *entry.span(2))
            ]
            if accuracy < 1 and len(list(direction_words(said))) <= _MOST_DIRECTION_WORDS:
                return _in_directions(said, true, names)
        elif re.search(_POINT, truth) and re.search(_POINT, said):
            stated, real = list(_points(said, names)), list(_points(truth, names))
            return _surplus(stated, real), _surplus(real, stated)
    cells, true_cells = (list(re.finditer(r"\S", text)) for text in (said, truth))
    if len(cells) == len(true_cells) == len(truth.split()):  # a board of symbols
        changed = [(one, other) for one, other in zip(cells, true_cells, strict=True) if one[0] != other[0]]
        return [one.span() for one, _ in changed], [other.span() for _, other in changed]
    return ([], []) if accuracy == 1 else unmatched(said, truth, r"\d+(?:\.\d+)?|\w+|[^\w\s.,:;]", str.casefold)


def _kind(entry: re.Match[str], known: Mapping[str, Sequence[str]]) -> str:
    """The kind of object that an entry such as `boxes: ...` lists. Older runs do not store their kinds."""
    heading, is_several = entry[1], len(re.findall(f"{_RELATION.pattern}|{_POINT}", entry[2])) > 1
    guesses = (heading[:-2], heading[:-3] + "y", heading[:-1]) if is_several else ()
    return heading if heading in known else next((one for one in (*known, *guesses) if plural(one) == heading), heading)


def _in_directions(said: str, true: Sequence[tuple[str, re.Match[str]]], names: Names) -> tuple[list[Span], list[Span]]:
    """Reads the statement as the reward does, so that other words for a true claim are not marked."""

    def claims_in(text: str) -> Counter[Claim]:
        return Counter(read_prose(text, names))

    real = [(kind, Relation(*(_AXES[axis].index(found[axis + 1]) - 1 for axis in (0, 1)))) for kind, found in true]
    stated = claims_in(said)
    wrong, missed = _faulty_axes(stated - Counter(real), Counter(real) - stated)
    in_said, in_truth = [], []
    # From the end, so that of two equal claims the second is the surplus one.
    for (start, end), directions in reversed(list(direction_words(said))):
        if wrong.total():
            # A word belongs to the claims that change when it is replaced by another.
            axis, sign = directions[0]
            lost = stated - claims_in(said[:start] + _AXES[axis][2 if sign < 0 else 0] + said[end:])
            if faults := wrong & Counter((claim, axis) for claim in lost.elements() for axis, _ in directions):
                wrong -= faults
                in_said.append((start, end))
    for claim, (_, found) in zip(real, true, strict=True):
        for axis in (axis for axis in (0, 1) if missed[claim, axis]):
            missed[claim, axis] -= 1
            in_truth.append(found.span(axis + 1))
    return in_said[::-1], in_truth


def _faulty_axes(
    wrong: Counter[Claim], missed: Counter[Claim]
) -> tuple[Counter[tuple[Claim, int]], Counter[tuple[Claim, int]]]:
    """Each claim with each of its two axes, but for an axis on which a wrong claim and a missed one agree."""
    ours, theirs = (Counter((one, axis) for one in side.elements() for axis in (0, 1)) for side in (wrong, missed))
    unpaired = list(missed.elements())
    for kind, relation in wrong.elements():
        near = ((one, axis) for one in unpaired for axis in (0, 1) if (one[0], one[1][axis]) == (kind, relation[axis]))
        if pair := next(near, None):
            unpaired.remove(pair[0])
            ours[(kind, relation), pair[1]] -= 1
            theirs[pair] -= 1
    return ours, theirs


def _points(text: str, names: Names) -> Iterator[tuple[Hashable, Span]]:
    """Yields each pair or triple of coordinates, with the kind of object that was named before it."""
    kind = None
    for found in re.finditer(rf"(?P<name>{names.pattern})|{_POINT}", text.replace("_", " "), re.IGNORECASE):
        if found["name"]:
            kind = names.kinds.get(normalise(found["name"]))
        else:
            yield (kind, *re.findall(r"-?\d+", found[0])), found.span()


def _surplus(ours: Sequence[tuple[Hashable, Span]], theirs: Sequence[tuple[Hashable, Span]]) -> list[Span]:
    left, spans = Counter(key for key, _ in theirs), []
    for key, span in ours:
        left[key] -= 1
        spans += [span] * (left[key] < 0)
    return spans
