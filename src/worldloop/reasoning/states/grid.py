"""The state of a game on a grid, and how statements about it are parsed and scored."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from worldloop.episode import Representation, State
from worldloop.errors import UsageError
from worldloop.text import any_of, prompt

Cell = tuple[int, int]
Direction = tuple[int, int]  # an axis, and a sign along it

MAX_STATEMENT_CHARACTERS = 8000
MAX_CLAIMS = 2000
PLAYER = "player"
NEGATION = re.compile(r"\b(?:no|not|none|never|neither|nor|without|avoid\w*)\b|n't")

_PLAYER_WORDS = ("player", "agent", "character", "i", "me", "my", "you", "your", "we", "us")
_SCENERY = "scenery"  # the kind of things that are not scored, so that their directions go to no other object
_SCENERY_WORDS = (
    *("wall", "obstacle", "edge", "border", "boundary", "floor", "ice", "path"),
    *("empty", "frozen", "safe", "free space", "open space"),
)
_VERTICAL, _HORIZONTAL, _ABSOLUTE = 0, 1, 2
_BOARD_SIDE = r"(?:top|bottom|upper|lower|left|right|north|south|east|west)"
_DIRECTIONS: dict[str, tuple[Direction, ...]] = {
    # A place on the board, such as "the bottom right corner", is not a direction from the player.
    rf"the (?:(?:top|bottom) row|(?:{_BOARD_SIDE} ){{1,2}}(?:hand )?(?:wall|corner|edge|border|boundary"
    r"|(?:\w+ )?of the (?:room|board|grid|map|lake|level)))"
    r"(?! (?:of|from|relative to) (?:the )?(?:player|agent|me|you)\b)": ((_ABSOLUTE, 0),),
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
_SUBORDINATE = re.compile(r"\b(?:that|which|because|since)\b|\bto (?:be )?$|\(")
_AVOIDING = re.compile(
    r"\bavoid\w* (?=(?:the|an?) \w+ (?:(?:on|to) (?:my|the) |directly |just )?(?:above|below|left|right)\b)"
)
_ANOTHER = re.compile(r" ?(?:another|the other|(?P<one>one))(?: one)? (?:is|to|on|directly|just|above|below)\b")
_BULLET = re.compile(r"\s*(?:[-+\N{BULLET}]|\*\s|\d{1,2}[.)]\s)")
_ARRIVAL = r"on|onto|at|in|into|inside|reach(?:es|ed)?"
_ARTICLE = r"(?:the|an?|one|another)"
_NUMBER = r"(?<!\d)-?\d{1,6}(?!\d)"
_PAIR = (
    rf"(?P<origin>\bfrom (?:position |cell )?[(\[]?(?:row )?)?(?P<row>{_NUMBER})"
    rf"(?:[\s\"',;*-]*+(?:and )?col(?:umn)?[\s\"':=*]*+|[\s\"']*+,[\s\"']*+)(?P<column>{_NUMBER})"
    rf"|\bcol(?:umn)?[\s\"':=*]*+(?P<column2>{_NUMBER})[\s\"',;*-]*+(?:and )?row[\s\"':=*]*+(?P<row2>{_NUMBER})"
)
_SIDES = {"just above": (-1, 0), "just below": (1, 0), "just left": (0, -1), "just right": (0, 1)}


def plural(word: str) -> str:
    if word.endswith(("x", "ch", "sh", "ss")):
        return word + "es"
    if re.search("[^aeiou]y$", word):
        return word[:-1] + "ies"
    return word if word.endswith("s") else word + "s"


@dataclass(frozen=True, eq=False)
class Names:
    """The words for a game's objects. `pattern` matches any in normalised text, and `kinds` maps it to its kind."""

    pattern: str
    kinds: Mapping[str, str]


def normalise(text: str) -> str:
    return text.lower().replace("_", " ").replace("-", " ")


@lru_cache(maxsize=256)
def names_for(synonyms: tuple[tuple[str, tuple[str, ...]], ...]) -> Names:
    """Returns the names for pairs of a kind and its synonyms, in the singular and the plural."""
    kinds = dict.fromkeys(_PLAYER_WORDS, PLAYER)
    words = {normalise(word): kind for kind, others in synonyms for word in (*others, kind)}
    for word, kind in words.items():
        kinds[plural(word)] = kinds[word.removesuffix("s") or word] = kind
    kinds.update(words)
    return Names(rf"(?<![a-z])(?:{any_of(kinds)})(?![a-z])", kinds)


@lru_cache(maxsize=256)
def names_with_scenery(synonyms: tuple[tuple[str, tuple[str, ...]], ...]) -> Names:
    """Returns those names, and the words for things that are not scored."""
    own = names_for(synonyms).kinds
    return names_for(((_SCENERY, tuple(word for word in _SCENERY_WORDS if word not in own)), *synonyms))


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
    """Returns the F1 of the best one-to-one matching. With `half_credit`, agreeing on one axis is half a match."""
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
    """Returns the size of a largest matching, by augmenting paths."""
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
    """Yields each (kind, relation) that the statement claims. An axis that is not mentioned is taken as "same"."""
    text = re.sub(r"\b(north|south)(east|west)\b", r"\1 \2", normalise(_without_lists(statement, names)))
    for sentence in _SENTENCE.split(_AVOIDING.sub(", ", re.sub(r"[ \t*]+", " ", text))):
        for phrase in _phrases(sentence, names):
            objects = [kind for kind in phrase.subjects if kind not in (PLAYER, _SCENERY)]
            relations = list(_relations(phrase.directions))
            if phrase.landmark is None:
                yield from itertools.product(objects, relations)
            elif PLAYER in phrase.subjects and not objects:
                yield from ((phrase.landmark, Relation(-down, -right)) for down, right in relations)


def direction_words(statement: str) -> Iterator[tuple[tuple[int, int], tuple[Direction, ...]]]:
    """Yields the start and end of each phrase that gives a direction from the player, and the directions in it."""
    pattern = "|".join(f"({words})" for words in _DIRECTIONS)
    for match in re.finditer(rf"\b(?:{pattern})\b", re.sub("[_-]", " ", statement), re.IGNORECASE):
        directions = list(_DIRECTIONS.values())[(match.lastindex or 1) - 1]
        if compound := re.fullmatch("(?:north|south)(east|west)", match[0].lower()):
            directions += ((_HORIZONTAL, 1 if compound[1] == "east" else -1),)
        if directions[0][0] != _ABSOLUTE:
            yield match.span(), directions


def _without_lists(statement: str, names: Names) -> str:
    """Joins a list's items to its heading. Under "Holes:" each item is a claim, and under "Goal:" they make one."""
    if "\n" not in statement:
        return statement
    lines: list[str] = []
    heading, is_first = "", False
    for line in filter(str.strip, statement.splitlines()):
        bullet = _BULLET.match(line)
        item = normalise(line[bullet.end() if bullet else 0 :]).strip(" \t*#.;")
        mentions = list(_scanner(names).finditer(item))
        has_subject = any(names.kinds.get(one["thing"], PLAYER) != PLAYER for one in mentions)
        has_subject |= bool(re.match(rf"(?:the )?{names.pattern}", item) and not item.startswith(("my", "your")))
        if heading and (bullet or is_first) and not has_subject and not item.endswith(":"):
            if is_first or heading.endswith("s"):
                lines.append(heading)
            lines[-1] += f", {item}"
            is_first = False
            continue
        lines.append(item)
        last = _SENTENCE.split(item)[-1]
        things = [one["thing"] for one in mentions if one.start() >= len(item) - len(last)]
        is_first = all(things) and (last.endswith(":") or len(last.split()) <= 3) and not NEGATION.search(last)
        objects = [thing for thing in things if is_first and names.kinds[thing] != PLAYER]
        heading = " ".join(dict.fromkeys(objects or things)) if is_first else ""
    return "\n".join(lines)


def _phrases(sentence: str, names: Names) -> Iterator[_Phrase]:
    """Joins clauses that belong together: "the box and the target | are above | and to the left"."""
    current = _Phrase()
    for clause in _CLAUSE.split(sentence):
        if negation := NEGATION.search(clause):
            # In "a hole on my left that I must avoid", only the subordinate clause is negated.
            subordinate = _SUBORDINATE.search(clause, 0, negation.start())
            clause = clause[: subordinate.start() if subordinate else 0]
            if not any(piece.directions for piece in _pieces(clause, names)):
                continue
        if current.directions and (another := _ANOTHER.match(clause)):
            # "Two holes, one above | and one to the left" makes two claims, unlike "two down | and one to the left".
            kinds = list(dict.fromkeys(current.subjects))
            if not another["one"] or kinds != current.subjects:
                yield _Phrase(kinds, current.directions, current.landmark)
                current = _Phrase(kinds)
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
    """Yields a clause's mentions, split wherever a new thing follows a complete claim."""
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
    for axis, sign in (direction for direction in directions if direction[0] != _ABSOLUTE):
        if axis in signs:
            yield Relation(signs.get(_VERTICAL, 0), signs.get(_HORIZONTAL, 0))
            signs = {}
        signs[axis] = sign
    if signs:
        yield Relation(signs.get(_VERTICAL, 0), signs.get(_HORIZONTAL, 0))


def read_coordinates(statement: str, names: Names) -> list[tuple[str, Relation]]:
    """Reads (row, column) pairs. Each belongs to the name before it, as in `goal: (1, 2)` or in JSON.

    In "moves from (0, 1) to (1, 1)", only the second pair is a position.
    """
    kind, cells = None, []
    for match in re.finditer(rf"(?P<name>{names.pattern})|{_PAIR}", statement.lower().replace("_", " ")):
        if match["name"]:
            kind = names.kinds[match["name"]]
        elif kind and not match["origin"]:
            row, column = match["row"] or match["row2"], match["column"] or match["column2"]
            cells.append((kind, (int(row), int(column))))
    return _from_player(cells)


def read_board(statement: str, legend: Mapping[str, Sequence[str]], width: int) -> list[tuple[str, Relation]]:
    """Reads rows of symbols. Other words are passed over, and a board on one line is folded at `width`.

    A lone symbol among words, as in "P = player", belongs to a legend and not to the board.
    """
    rows = []
    for line in re.split(r"\n|\\n|[;/]", statement):
        runs = [""]
        for word in re.split(r"[\s,:|\[\]\"'`]+", line):
            if set(word) <= legend.keys():
                runs[-1] += word
            elif re.search(r"[^\W\d_]{2}", word):
                runs.append("")
        if row := "".join(run for run in runs if len(run) >= min(2, len(runs), width)):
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


@dataclass(frozen=True)
class GridState(State):
    """The true state of a game on a grid, which scores an agent's statements about it.

    Each kind of object is scored by F1 on its directions from the player. The score is the weighted mean over the
    kinds that appear in the statement or the truth. Positions are (row, column), with row 0 at the top.

    Args:
        player: The player's position.
        objects: The positions of each kind of object.
        weights: Each kind's weight in the score. By default it is 1.
        half_credit: Counts a direction that is right on one axis as half a match.
        synonyms: Other words for each kind.
        board: The rows of symbols, which the `symbolic` representation needs.
        legend: What each of those symbols shows, as in `{"_": ["floor"], "S": ["player", "target"]}`.

    Example:
        state = GridState((1, 1), {"key": [(0, 2)]})
        state.score("The key is above me and to the right.", "natural")  # 1.0
    """

    player: Cell
    objects: Mapping[str, Sequence[Cell]]
    _: KW_ONLY
    weights: Mapping[str, float] = field(default_factory=dict)
    half_credit: bool = False
    synonyms: Mapping[str, Sequence[str]] = field(default_factory=dict)
    board: Sequence[str] = ()
    legend: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Copies, since the game goes on changing its own lists.
        object.__setattr__(self, "player", _cell(self.player))
        object.__setattr__(self, "objects", {kind: _cells(cells) for kind, cells in self.objects.items()})
        object.__setattr__(self, "board", tuple(self.board))

    @classmethod
    def from_positions(cls, positions: Mapping[str, Any]) -> "GridState":
        """Makes a state from `{"player": (0, 1), "trap": [(1, 0), (3, 3)]}`. An object that is gone is None."""
        if PLAYER not in positions:
            raise ValueError(f'the positions need a "player" entry, and have only {", ".join(map(str, positions))}')
        return cls(positions[PLAYER], {kind: cells for kind, cells in positions.items() if kind != PLAYER})

    def describe(self, representation: Representation) -> str:
        if representation == "symbolic":
            return "\n".join(" ".join(row) for row in self._board())
        if representation == "structured":
            return _listing({PLAYER: [self.player], **self.objects})
        return _listing({kind: self._relations(kind) for kind in self.objects})

    def gist(self) -> str:
        """Says where the kinds of the greatest weight are, and which of the others lie one move away."""
        weights = {kind: self.weights.get(kind, 1.0) for kind in self.objects}
        chief = [kind for kind, weight in weights.items() if weight == max(weights.values())]
        row, column = self.player
        near = [
            f"{kind} {side}"
            for kind, cells in self.objects.items()
            for side, (down, right) in _SIDES.items()
            if kind not in chief and (row + down, column + right) in cells
        ]
        return ", ".join([_listing({kind: self._relations(kind) for kind in chief}), *near])

    def guide(self, representation: Representation) -> str:
        if representation == "symbolic":
            self._board()
            legend = ", ".join(f"{symbol} {' on '.join(shows)}" for symbol, shows in self.legend.items())
            return prompt("reasoning", representation, legend=legend)
        cells = ([(0, 1), (1, 3)], [(2, 0)])
        example = GridState((1, 1), dict(zip(self.objects, cells, strict=False))).describe(representation)
        return prompt("reasoning", representation, kinds=", ".join(self.objects), example=example)

    def score(self, statement: str, representation: Representation) -> float:
        if len(statement) > MAX_STATEMENT_CHARACTERS:
            return 0.0
        claims = list(itertools.islice(self._read(statement, representation), MAX_CLAIMS + 1))
        if len(claims) > MAX_CLAIMS:
            return 0.0
        earned = possible = 0.0
        for kind, cells in self.objects.items():
            stated = [relation for name, relation in claims if name == kind]
            if stated or cells:
                weight = self.weights.get(kind, 1.0)
                earned += weight * f1(stated, self._relations(kind), half_credit=self.half_credit)
                possible += weight
        return earned / possible if possible else 1.0

    def _read(self, statement: str, representation: Representation) -> Iterable[tuple[str, Relation]]:
        if representation == "symbolic":
            return read_board(statement, self.legend, width=len(self._board()[0]))
        names = names_with_scenery(tuple((kind, tuple(self.synonyms.get(kind, ()))) for kind in self.objects))
        return _claims(statement, representation, names)

    def _relations(self, kind: str) -> list[Relation]:
        return sorted(Relation.between(self.player, cell) for cell in self.objects[kind])

    def _board(self) -> Sequence[str]:
        if not self.board or not self.legend:
            raise UsageError(
                "the symbolic representation needs state() to return a GridState with a board and a legend; "
                "add them, or use natural or structured"
            )
        return self.board


@lru_cache(maxsize=4096)
def _claims(statement: str, representation: Representation, names: Names) -> tuple[tuple[str, Relation], ...]:
    """Returns a statement's claims. They are cached, since a policy repeats itself."""
    read = read_coordinates if representation == "structured" else read_prose
    return tuple(itertools.islice(read(statement, names), MAX_CLAIMS + 1))


def _listing(places: Mapping[str, Sequence[object]]) -> str:
    return "; ".join(
        f"{plural(kind) if len(found) > 1 else kind}: {', '.join(map(str, found))}"
        for kind, found in places.items()
        if found
    )


def _cell(position: Any) -> Cell:
    try:
        row, column = position
        return operator.index(row), operator.index(column)
    except (TypeError, ValueError):
        raise ValueError(f"a position is a (row, column) pair of whole numbers, not {position!r}") from None


def _cells(positions: Any) -> tuple[Cell, ...]:
    if positions is None:
        return ()
    if not hasattr(positions, "__iter__") or any(not hasattr(item, "__len__") for item in positions):
        return (_cell(positions),)
    return tuple(sorted(map(_cell, positions)))
