"""Reads relations out of ordinary sentences, such as "two holes lie to my left" or "I am above the goal"."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from worldloop.reasoning.names import NEGATION, PLAYER, Names, normalise
from worldloop.reasoning.relations import Relation

_VERTICAL, _HORIZONTAL = 0, 1
Direction = tuple[int, int]  # an axis, and a sign along it

_DIRECTIONS: dict[str, tuple[Direction, ...]] = {
    r"same (?:place|position|cell|tile|square|spot|location|row and (?:the same )?column)": (
        (_VERTICAL, 0),
        (_HORIZONTAL, 0),
    ),
    r"same (?:row|line|level|height)|(?:my|your|player's) row|level with": ((_VERTICAL, 0),),
    r"same col(?:umn)?|(?:my|your|player's) column": ((_HORIZONTAL, 0),),
    r"above|up(?:per|wards?)?|top|higher|north(?:east|west)?": ((_VERTICAL, -1),),
    r"below|down(?:wards?)?|bottom|lower|beneath|under(?:neath)?|south(?:east|west)?": ((_VERTICAL, 1),),
    r"left(?:wards?)?|west": ((_HORIZONTAL, -1),),
    # "Right above" means "just above".
    r"right(?:wards?)?(?! (?:above|below|under|beneath|next|beside)\b)|east": ((_HORIZONTAL, 1),),
}
_COUNTS = {"two": 2, "both": 2, "three": 3, "four": 4, "five": 5, "six": 6} | {str(n): n for n in range(2, 10)}
_SENTENCE = re.compile(r"[.;!\n]")
_CLAUSE = re.compile(r",|(?<!same row )\band\b|\band\b(?! (?:the same )?column)|\b(?:but|while|whereas|with a|so)\b")
_ARRIVAL = r"on|onto|at|in|into|inside|reach(?:es|ed)?"
_ARTICLE = r"(?:the|an?|one|another)"


@dataclass
class _Phrase:
    """Things, and the directions that a sentence gives them."""

    subjects: list[str] = field(default_factory=list)
    directions: list[Direction] = field(default_factory=list)
    landmark: str | None = None  # the directions are from this object, and not from the player


@lru_cache(maxsize=256)
def _scanner(names: Names) -> re.Pattern[str]:
    directions = "|".join(f"(?P<d{index}>{words})" for index, words in enumerate(_DIRECTIONS))
    return re.compile(
        rf"\b(?:{directions})\b(?: (?:side )?(?:(?:of|as|from|than) (?:{_ARTICLE} )?|{_ARTICLE} )"
        rf"(?P<landmark>{names.pattern}))?"
        rf"|\b(?:{_ARRIVAL}) (?:{_ARTICLE} )?(?P<place>{names.pattern})(?!'s)"
        rf"|(?:(?<![\w(])(?P<count>{'|'.join(_COUNTS)}) (?:more |other )?)?(?P<thing>{names.pattern})"
    )


def read_prose(statement: str, names: Names) -> Iterator[tuple[str, Relation]]:
    """Each (kind, relation) that the statement claims. An axis that goes unmentioned is taken as "same"."""
    text = re.sub(r"\b(north|south)(east|west)\b", r"\1 \2", normalise(statement))
    for sentence in _SENTENCE.split(re.sub(r"[ \t*]+", " ", text)):
        for phrase in _phrases(sentence, names):
            objects = [kind for kind in phrase.subjects if kind != PLAYER]
            relations = list(_relations(phrase.directions))
            if phrase.landmark is None:
                yield from itertools.product(objects, relations)
            elif phrase.subjects and not objects:
                yield from ((phrase.landmark, Relation(-down, -right)) for down, right in relations)


def _phrases(sentence: str, names: Names) -> Iterator[_Phrase]:
    """Joins clauses that belong together: "the box and the target | are above | and to the left"."""
    current = _Phrase()
    for clause in _CLAUSE.split(sentence):
        if NEGATION.search(clause):
            continue
        for piece in _pieces(clause, names):
            if current.landmark or (piece.subjects and current.subjects and current.directions):
                yield current
                current = _Phrase([] if piece.subjects else current.subjects)
            if piece.directions == [] and piece.landmark:
                if any(kind != PLAYER for kind in current.subjects + piece.subjects):
                    # "The box is on the target below me" places both of them.
                    current.subjects += [*piece.subjects, piece.landmark]
                    continue
                current.directions = [(_VERTICAL, 0), (_HORIZONTAL, 0)]
            current = _Phrase(current.subjects + piece.subjects, current.directions + piece.directions, piece.landmark)
    yield current


def _pieces(clause: str, names: Names) -> Iterator[_Phrase]:
    """A clause's mentions, cut wherever a new thing follows a complete claim."""
    piece = _Phrase()
    for match in _scanner(names).finditer(clause):
        if piece.landmark or (match["place"] and piece.directions):
            yield piece
            piece = _Phrase()
        if match["thing"]:
            kind = names.kinds[match["thing"]]
            if kind == PLAYER and (piece.subjects or piece.directions or match["thing"] in ("my", "your")):
                continue
            if piece.subjects and piece.directions:
                yield piece
                piece = _Phrase()
            piece.subjects += [kind] * _COUNTS.get(match["count"], 1)
            continue
        for index, directions in enumerate(_DIRECTIONS.values()):
            if match[f"d{index}"]:
                piece.directions += directions
        if (landmark := match["landmark"] or match["place"]) and names.kinds[landmark] != PLAYER:
            piece.landmark = names.kinds[landmark]
    yield piece


def _relations(directions: Sequence[Direction]) -> Iterator[Relation]:
    """Pairs directions up. A second word for an axis starts another claim, so hedging costs precision."""
    signs: dict[int, int] = {}
    for axis, sign in directions:
        if axis in signs:
            yield Relation(signs.get(_VERTICAL, 0), signs.get(_HORIZONTAL, 0))
            signs = {}
        signs[axis] = sign
    if signs:
        yield Relation(signs.get(_VERTICAL, 0), signs.get(_HORIZONTAL, 0))
