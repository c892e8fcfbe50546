"""The state of a walk through a room: how far things are, and in which direction."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from worldloop.episode import Representation, State
from worldloop.reasoning.grid_state import MAX_STATEMENT_CHARACTERS
from worldloop.reasoning.names import NEGATION, PLAYER, names_for, normalise
from worldloop.reasoning.prompt_files import prompt

_ANGLES = {"ahead": 0, "left": 90, "right": -90, "behind": 180}
_WORDS = (
    r"(?P<ahead>ahead|in front|front|forwards?|facing)|(?P<left>left)|(?P<behind>behind|back(?:wards?)?|rear)"
    r"|(?P<right>right(?! (?:ahead|in front|behind|next|beside|there|here|now)\b))"
)
# "I turn left" and "the left wall" say nothing about where the target is.
_IDLE = re.compile(
    r"\b(?:mov|turn|rotat|step|walk|go|look|head)\w*(?: (?:to|the|my|slightly|straight|further))* "
    r"(?:left|right|ahead|forwards?|back\w*)\b|\b(?:left|right|back|front) wall\b"
)
_CLAUSE = re.compile(r",|\b(?:but|while|whereas|and|so|with)\b")
_SENTENCE = re.compile(r"\.(?!\d)|[;!\n}]")


@dataclass(frozen=True)
class Sighting:
    """`bearing` is in degrees from straight ahead, and positive to the left."""

    name: str
    distance: float
    bearing: float

    @property
    def direction(self) -> str:
        return next(name for name, angle in _ANGLES.items() if self.lies_towards(angle))

    def lies_towards(self, angle: float) -> bool:
        return abs((self.bearing - angle + 180) % 360 - 180) <= 45 + 1e-9


@dataclass(frozen=True)
class Bearings(State):
    """A statement scores 1 if it has the target's direction right. `names` has the room's things, with synonyms."""

    target: Sighting
    others: Sequence[Sighting]
    names: Mapping[str, tuple[str, ...]]

    def describe(self, representation: Representation) -> str:
        named = [(f"target {self.target.name}", self.target), *((other.name, other) for other in self.others)]
        if representation == "natural":
            return "; ".join(f"{name}: {seen.direction}, {seen.distance:.1f} m" for name, seen in named)
        return json.dumps({name: [seen.direction, round(seen.distance, 1)] for name, seen in named})

    def gist(self, representation: Representation) -> str:
        return f"target {self.target.direction}"

    def guide(self, representation: Representation) -> str:
        example = Bearings(Sighting("door", 3.5, 90), [Sighting("stool", 1.2, 0)], {})
        return prompt("reasoning", "bearings", example=example.describe(representation))

    def score(self, statement: str, representation: Representation) -> float:
        """Two neighbouring directions, as in "ahead and to the left", name the quarter between them, and no more."""
        if len(statement) > MAX_STATEMENT_CHARACTERS:
            return 0.0
        stated = set(self._directions(statement))
        if len(stated) == 2 and len(sideways := stated & {"left", "right"}) == 1:
            return float(self.target.lies_towards(_ANGLES[sideways.pop()] * (0.5 if "ahead" in stated else 1.5)))
        return float(stated == {self.target.direction})

    def _directions(self, statement: str) -> Iterator[str]:
        """Those given to the target. One that is counted from another thing, as in "left of the bed", is not."""
        target = self.target.name
        synonyms = {**self.names, target: (*self.names.get(target, ()), "target", "goal", "destination")}
        names = names_for((*synonyms.items(), ("scenery", ("door", "window", "wall", "picture", "rug", "chair"))))
        scanner = re.compile(
            rf"\b(?:{_WORDS})\b(?:(?: side)?(?: of)? the (?P<landmark>{names.pattern}))?"
            rf"|(?P<thing>{names.pattern})|\bit\b"
        )
        last: set[str] = set()
        for sentence in _SENTENCE.split(_IDLE.sub("", normalise(statement))):
            subjects: set[str] = set()
            waiting: list[str] = []  # directions that come before their thing: "to my left is the sofa"
            placed = False
            for clause in _CLAUSE.split(sentence):
                denied = NEGATION.search(clause)
                for match in scanner.finditer(clause):
                    if (direction := next((name for name in _ANGLES if match[name]), None)) and denied:
                        continue
                    thing = names.kinds.get(match["thing"] or match["landmark"] or "", PLAYER)
                    if direction and thing != PLAYER and match[0].startswith("facing"):
                        yield from [direction] * (thing == target)
                    elif direction and thing != PLAYER:
                        placed = bool(subjects)
                    elif direction and subjects:
                        yield from [direction] * (target in subjects)
                        placed = True
                    elif direction:
                        waiting.append(direction)
                    elif thing != PLAYER and waiting:
                        yield from waiting * (thing == target)
                        waiting, last = [], {thing}
                    elif thing != PLAYER:
                        last = subjects = {thing} if placed else subjects | {thing}
                        placed = False
                    elif match[0] == "it" and not subjects:
                        subjects = last
