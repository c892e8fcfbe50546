"""A question's answer key, and the grade that a reply gets against it."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from worldloop.envs.qa.extract_answer import (
    EXACT,
    MAX_SENTENCE,
    Number,
    Unit,
    denies,
    find_answer,
    plain_words,
    read_items,
    read_number,
    read_unit,
    read_words,
    retracts,
    sentences,
    stated,
    typeset,
)
from worldloop.envs.qa.maths import MAX_FORMULA, Maths
from worldloop.envs.qa.partial_credit import (
    read_spans,
    relative_error,
    spoken_words,
    temporal_iou,
    word_error_rate,
    written_spans,
)
from worldloop.envs.qa.regions import Box, inside, overlap, read_action, read_boxes, read_point, without_boxes

LETTERS = string.ascii_uppercase
PARTIAL_CHECKS = ("spans", "transcript", "estimate")
CHECKS = ("text", "choice", "number", "math", "set", "overlap", "point", "none", *PARTIAL_CHECKS)
GOOD_OVERLAP = 0.5

_LABEL = re.compile(r"(?:(?i:(?:the )?(?:option|choice)) )?[(\[]? ?([A-Za-z])\b(?: ?[)\]])?(?P<stop>[.:](?!\w))?")
# "A" and "I" are also English words.
_MENTIONED_LABEL = re.compile(r"\(([a-z])\)|(?<![\w'°])(?![AI] (?!(?:or|and|is)\b)[a-z])([A-Z])(?![\w'])")
_ENDORSEMENT = re.compile(r" is (?:the )?(?:(?:correct|right|best)(?: answer| option| choice| one)?|answer)\.?$")
_INLINE = re.compile(r"(?:^|(?<=\s))(?:\(([A-Z])\)|([A-Z])[.):])\s")
_MATHS = re.compile(r"\\[a-zA-Z{]|[\^√π]|\bsqrt\(|\w\s*[=<>≤≥]\s*[-\w]|\d[a-z]?\s*[+*]\s*\w|\b[a-z]\s*[+*]\s*\w\b")
_TERM = re.compile(r"-?[1-9]\d*[a-cnx-z]{1,3}")
_TUPLE = re.compile(r"[(\[]\s*-?\d[\d./]*(?:\s*,\s*-?\d[\d./]*)+\s*[)\]]")
_COMMAND = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}|\\(?!ldots)[a-zA-Z]+|sqrt|infinity")
_TRAILING_UNIT = re.compile(r"(?:(?<=[\d})π])|(?<=pi))(?: ?[%°]\w?| [A-Za-z][A-Za-z /]*(?:\^\{?\d\}?)?)$")


@dataclass(frozen=True)
class AnswerKey:
    """The right answer to a question, and the check that compares a reply with it.

    Any one of `answers` is right, but a `set` has them all as its items. With any check, `boxes` add `overlap`.
    An `exact` key allows no tolerance.
    """

    check: str
    answers: Sequence[str] = ()
    choices: Sequence[str] = ()
    boxes: Sequence[Box] = ()
    action: str | None = None
    exact: bool = False

    def written(self) -> str:
        """Returns an answer that scores full marks."""
        if self.check == "point":
            left, top, right, bottom = self.boxes[0]
            return f"{self.action or ''}({(left + right) / 2:g}, {(top + bottom) / 2:g})"
        if self.check == "set":
            plain = all(read_items(item) == {plain_words(item)} for item in self.answers)
            words = ", ".join(self.answers) or "none" if plain else json.dumps(self.answers, ensure_ascii=False)
        else:
            words = self.answers[0] if self.answers else ""
        boxes = ", ".join("[{:g}, {:g}, {:g}, {:g}]".format(*box) for box in self.boxes)
        return f"{words} {boxes}".strip() or ("[]" if self.check == "overlap" else "")


@dataclass(frozen=True)
class Grade:
    """A reply's scores by family, from 0 to 1, and what it was read as, which is None if it was unreadable."""

    scores: Mapping[str, float]
    reading: str | None

    @property
    def correct(self) -> bool:
        marks = [score >= (GOOD_OVERLAP if name == "overlap" else 1) for name, score in self.scores.items()]
        return bool(marks) and all(marks)


def check_for(answer: str) -> str:
    """Returns the check for an answer that has no choices. One such as 007 is a code, and not a number."""
    number = read_number(answer) if re.search(r"\d", answer) and not _TERM.fullmatch(answer) else None
    if number and number.alone and not re.match(r"0\d|\+", answer):
        return "number"
    return "math" if _MATHS.search(answer) or _TUPLE.fullmatch(answer) or _TERM.fullmatch(answer) else "text"


async def grade(key: AnswerKey, reply: str, tolerance: float = EXACT, maths: Maths | None = None) -> Grade:
    """Grades a reply. Without `maths`, a formula is unreadable."""
    span = find_answer(reply)
    if key.check == "none":
        return Grade({}, span.text or None)
    if not span.text or span.withdrawn:
        return Grade(dict.fromkeys(_families(key), 0.0), None)
    if key.check == "point":
        point, action = read_point(span.text), key.action and read_action(span.text)
        hit = point is not None and action == key.action and any(inside(point, box) for box in key.boxes)
        return Grade({"point": float(hit)}, point and "{}({:g}, {:g})".format(action or "", *point))
    if key.check in PARTIAL_CHECKS:
        return _partial_credit(key, span.text, tolerance)
    scores, text, line = {}, span.text, span.line
    if "overlap" in _families(key):
        boxes = read_boxes(text)
        says_none = not boxes and not read_items(text)
        scores["overlap"] = overlap(boxes, key.boxes) if boxes or says_none else 0.0
        if key.check == "overlap":
            return Grade(scores, AnswerKey("overlap", boxes=sorted(boxes)).written() if boxes or says_none else None)
        text, line = without_boxes(text), without_boxes(line)
    if key.check == "set":
        items, truth = read_items(text), frozenset(map(plain_words, key.answers))
        f1 = 2 * len(items & truth) / (len(items) + len(truth)) if items or truth else 1.0
        return Grade(scores | {"set": f1}, ", ".join(sorted(items)))
    tolerance = min(tolerance, EXACT) if key.exact else tolerance
    right, reading = await _accuracy(key, line, tolerance, maths)
    if reading is None and span.conclusion:
        right, reading = await _accuracy(key, span.conclusion, tolerance, maths)
    return Grade(scores | {"accuracy": float(right)}, reading)


def _partial_credit(key: AnswerKey, answer: str, tolerance: float) -> Grade:
    (family,), truth, score, reading = _families(key), key.answers[0], 0.0, None
    if key.check == "spans" and (spans := read_spans(answer)) and not retracts(answer):
        score, reading = temporal_iou(spans, read_spans(truth)), written_spans(spans)
    elif key.check == "transcript" and (words := spoken_words(answer)):
        score, reading = 1 - word_error_rate(words, spoken_words(truth)), " ".join(words)
    elif key.check == "estimate" and (number := read_number(answer)) and (true := read_number(truth)):
        errors = [relative_error(number.value, true.value * scale) for scale in number.unit.scales(true.unit)]
        score = 1.0 if number.matches(true, tolerance) else 1 - min(errors, default=1.0)
        reading = answer if abs(number.value) >= 1e300 else f"{float(number.value):.15g}"
    return Grade({family: score}, reading)


def _families(key: AnswerKey) -> list[str]:
    if key.check == "spans":
        return ["overlap"]
    if key.check in ("point", "overlap"):
        return [key.check]
    return ["overlap"] * bool(key.boxes) + ["set" if key.check == "set" else "accuracy"]


async def _accuracy(key: AnswerKey, answer: str, tolerance: float, maths: Maths | None) -> tuple[bool, str | None]:
    if key.check == "choice":
        return (letter := read_choice(answer, key.choices)) in key.answers, letter
    if key.check == "text":
        return (words := read_words(answer, truths := list(map(plain_words, key.answers)))) in truths, words
    number, numbers = read_number(answer), [one for one in map(read_number, key.answers) if one]
    if number and key.check == "number":
        # The reading shows a unit only where it is the fault, so that "12" and "12 cm" are one vote.
        fits = number.unit.name != "%" and any(number.unit.scales(one.unit) for one in numbers)
        value = f"{float(number.value):.15g}" if abs(number.value) < 1e300 else answer
        reading = value if fits else f"{value} {number.unit.name}".replace(" %", "%")
        return any(number.matches(one, tolerance) for one in numbers), reading
    right, spelling = False, None
    both_equations = all("=" in one for one in (answer, *key.answers))  # Their variables must then agree too.
    plain = number and not number.unit.ambiguous and not both_equations and _as_formula(number)
    if maths and (said := plain or _read_formula(answer, key.check == "number")):
        keys = [_as_formula(one) for one in numbers] if key.check == "number" else map(_key_formula, key.answers)
        scaled = [(formula, scale) for formula, unit in keys for scale in said[1].scales(unit)]
        right, spelling = await maths.compare(said[0], scaled, tolerance)
    if not right and any(typeset(answer).removesuffix(".").split() == typeset(one).split() for one in key.answers):
        return True, spelling or answer  # math-verify cannot parse every key.
    return right, spelling


def _as_formula(number: Number) -> tuple[str, Unit]:
    return rf"\frac{{{number.value.numerator}}}{{{number.value.denominator}}}", number.unit


def _key_formula(answer: str) -> tuple[str, Unit]:
    if (number := read_number(answer)) and number.alone and not number.unit.ambiguous:
        return _as_formula(number)
    return _split_unit(answer, typeset(answer).rstrip("."))


def _read_formula(answer: str, for_number: bool) -> tuple[str, Unit] | None:
    """The formula of an answer and its unit, unless it has prose that math-verify would multiply letter by letter."""
    text = typeset(answer[: MAX_FORMULA + 1])
    first, *others = sentences(text.replace("\n", " ") if r"\begin" in text else text) or [""]
    if len(answer) > MAX_FORMULA or retracts(text) or any(len(re.findall("[a-z]{2,}", one)) < 3 for one in others):
        return None
    formula, unit = _split_unit(answer, first if others else stated(first))
    if denies(" ".join([formula, *others])) or re.search(r"[A-Za-z]{4}|\d \d|\?", _COMMAND.sub("#", formula)):
        return None
    return None if for_number and not re.search(r"[-+*/^=\\√π\u00d7÷(!]", formula) else (formula, unit)


def _split_unit(source: str, formula: str) -> tuple[str, Unit]:
    """A short word is a unit only if `source` sets it as text, or it is a metric one. Otherwise it is variables."""
    currency = formula[:1] if formula[:1] in "$€£¥₹" else ""
    formula = formula.removeprefix(currency)
    if (found := _TRAILING_UNIT.search(formula)) and (unit := read_unit(found[0], currency)) and not unit.ambiguous:
        as_text = re.search(r"\\(?:text|mathrm|mbox)\s*\{[^{}]*\}\S*$", source)
        if as_text or re.search(r"[%°]|[a-z]{4}|\b(?:[kcm][mg]|ft|m/s)\b", found[0]):
            return formula[: found.start()], unit
    return formula, Unit(currency)


def read_choice(answer: str, choices: Sequence[str]) -> str | None:
    """Reads the letter of the one choice that an answer picks, by its label, its text or both."""
    text, texts = typeset(answer), dict(zip(LETTERS, map(typeset, choices), strict=False))
    if letter := _only_choice(text, texts):
        return letter
    label = _LABEL.match(text)
    if retracts(re.sub(r"^\(?[A-Z][.):] (?=No\b)", "", text), after_first_word=True):
        return None
    # The full stop of "B. 12 cm" ends no sentence.
    first, *others = sentences(re.sub(r"(?<![\w'])([A-Z])\. (?=\S)", r"\1: ", text)) or [""]
    letter = _only_choice(first, texts)
    if not letter and label and label[1] in texts and (label["stop"] or label[0].endswith(")")):
        reason = first[label.end() :].strip()
        is_prose = len(re.findall("[A-Za-z]{2,}", reason)) > 2 and not re.match(r"(?:is|was|and|or|but)\b", reason)
        if (is_prose or not texts[label[1]]) and not denies(reason) and choices_named(reason, choices) <= {label[1]}:
            letter = label[1]
    if letter:  # Later sentences may say what is wrong with other choices, but may not pick one.
        picked = {_only_choice(stated(other), texts) for other in others[: len(LETTERS)]}
        return letter if picked <= {letter, None} else None
    letter = _only_choice(stated([first, *others][-1]), texts)
    return letter if letter and choices_named(text, choices) <= {letter} else None


def _only_choice(text: str, texts: Mapping[str, str]) -> str | None:
    """The choice that the whole text is: "B", "(b)", "12 cm", "B. 12 cm", "12 cm (B)" or "B is correct"."""
    text = _ENDORSEMENT.sub("", text).strip('"')
    label = _LABEL.match(text)
    letter = label[1].upper() if label and label[1].upper() in texts else None
    rest = re.sub(r"^ ?(?:,|- (?!\d))? ?", "", text[label.end() :]) if label else text
    if letter and not rest and (text == letter or text not in texts.values()):
        return letter
    own = _with_text(text, texts)
    if len({texts[one] for one in own}) == 1:  # Some tables list a choice twice.
        return own[0]
    if letter and letter in _with_text(rest, texts) + _with_text(re.sub(r"^\((.*)\)\.?$", r"\1", rest), texts):
        return letter
    last = re.search(r" \((?:[Oo]ption )?([A-Z])\)\.?$", text)
    return last[1] if last and last[1] in _with_text(text[: last.start()], texts) else None


def _with_text(text: str, texts: Mapping[str, str]) -> list[str]:
    """The choices that have this text. A number is compared as one, since its sign and its point are no punctuation."""
    if same := [letter for letter, own in texts.items() if own and own.rstrip(".") == text.rstrip(".")]:
        return same
    if re.search(r"\d!|\?$", text):
        return []
    numbers = {letter: one for letter, own in texts.items() if (one := read_number(own)) and one.alone}
    if len(text) < MAX_SENTENCE and (number := read_number(text)) and number.alone:
        return [letter for letter, one in numbers.items() if number.matches(one, 0)]
    words = plain_words(text)
    return [letter for letter, own in texts.items() if own and letter not in numbers and plain_words(own) == words]


def choices_named(text: str, choices: Sequence[str]) -> set[str]:
    """Returns the letters of all the choices that a text mentions, by label or by text."""
    named = set()
    # The longest first, so that "dark red" does not also name "red".
    for letter, choice in sorted(zip(LETTERS, map(typeset, choices), strict=False), key=lambda one: -len(one[1])):
        if len(choice) > 1 or choice.isdigit():
            text, found = re.subn(rf"(?i)(?<![\w.]){re.escape(plain_words(choice))}(?!\w|\.\d)", " ", text)
            named |= {letter} if found else set()
    labels = {(lower or upper).upper() for lower, upper in _MENTIONED_LABEL.findall(text)}
    return named | labels.intersection(LETTERS[: len(choices)])


def choices_within(question: str) -> tuple[str, ...]:
    """Returns the choices that a question lists itself, as "A. ... B. ..." or "(A) ... (B) ..."."""
    runs: list[list[re.Match[str]]] = []
    for found in _INLINE.finditer(question):
        position = LETTERS.index(found[1] or found[2])
        if position == 0:
            runs.append([found])
        elif runs and position == len(runs[-1]):
            runs[-1].append(found)
    labels = max(reversed(runs), key=len, default=[])
    if len(labels) < 2:
        return ()
    ends = [label.start() for label in labels[1:]] + [len(question)]
    return tuple(question[at.end() : end].strip().partition("\n")[0] for at, end in zip(labels, ends, strict=True))


def lettered(choices: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))
