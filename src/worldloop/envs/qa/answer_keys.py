"""Reads a row's answer key: which check it takes, and what that accepts."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from worldloop.envs.qa.cells import choices_of, structure_of, text_of
from worldloop.envs.qa.columns import Columns
from worldloop.envs.qa.extract_answer import final_answer, find_answer, read_items, read_number, with_point
from worldloop.envs.qa.grading import (
    LETTERS,
    PARTIAL_CHECKS,
    AnswerKey,
    check_for,
    choices_named,
    choices_within,
    read_choice,
)
from worldloop.envs.qa.options import ROW_CHECKS, Options
from worldloop.envs.qa.partial_credit import MAX_WORDS, read_spans, spoken_words, written_spans
from worldloop.envs.qa.regions import Box, area, read_action, read_boxes
from worldloop.envs.qa.sources import Row
from worldloop.records.skips import Unusable

_ANNOTATORS, _AGREEMENT = 10, 3  # VQA gives full marks to an answer that three of its ten annotators gave.
_EUROPEAN = re.compile(r"(-?\d[\d.]*(?:,\d+)?)(\s*(?:%|[^\W\d]{1,12}|))")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!|NAME\?)")
_LIKE_BOXES = re.compile(r"\[?(?:\s*\[(?:\s*[\d.]+\s*,){2}\s*[\d.]*[1-9][\d.]*,\s*[\d.]*[1-9][\d.]*\s*\],?)+\s*\]?")
_ANSWER_FIELDS = ("answer", "answers", "ground_truth", "text", "value", "aliases")


def choice_answers_of(rows: Iterable[Row], options: Options) -> set[str]:
    """Returns how the rows that leave no doubt name their right choice: by its "letter", by its "text", or both."""
    ways = set()
    for row in rows:
        with suppress(Unusable):
            columns = Columns(row.cells, options.columns)
            choices, answer = (
                choices_of(columns.cells("choices", row.cells)),
                text_of(columns.cell("answer", row.cells)),
            )
            if (answer in choices) != (read_choice(answer, [""] * len(choices)) is not None):
                ways.add("text" if answer in choices else "letter")
    return ways


class _NoKey(Unusable):
    """An answer that no check can use. Its row stays, for a warm start, a judge or the user's own reward."""


@dataclass
class KeyReader:
    """Reads one row's answer key. `warnings` gets a reason and a detail for each thing that it had to assume."""

    options: Options
    choice_answers: Callable[[], set[str]]
    warnings: list[tuple[str, str]]

    def key(self, check: str, question: str, answer: Any, choices: Sequence[str], boxes: Any, action: str) -> AnswerKey:
        if check not in ROW_CHECKS:
            raise Unusable(f"a check that is none of {', '.join(ROW_CHECKS)}", check[:40])
        if check == "exact":
            return replace(self.key("auto", question, answer, choices, boxes, action), exact=True)
        if check == "none":
            return AnswerKey("none", [text_of(answer)] * bool(text_of(answer)), choices)
        if _SPREADSHEET_ERROR.fullmatch(text_of(answer)):
            raise Unusable("a spreadsheet's error for an answer", text_of(answer))
        if check in PARTIAL_CHECKS:
            return AnswerKey(check, [_partly_credited(check, text_of(answer))])
        if check in ("overlap", "point") or (check == "auto" and text_of(boxes) and not text_of(answer)):
            cell = boxes if text_of(boxes) else answer
            if check == "overlap" or (check == "auto" and not action):
                return AnswerKey("overlap", boxes=self._boxes(cell, may_be_empty=True))
            return AnswerKey(
                "point", boxes=self._boxes(cell), action=read_action(action or final_answer(text_of(cell)))
            )
        regions = self._boxes(boxes, may_be_empty=True) if text_of(boxes) else ()
        try:
            return replace(self._answer_key(check, question, answer, choices), boxes=regions)
        except _NoKey as problem:
            self.warnings.append((f"{problem.reason}, so its reply is not checked", problem.detail))
            return AnswerKey("none", [text_of(answer)], choices)

    def _answer_key(self, check: str, question: str, answer: Any, choices: Sequence[str]) -> AnswerKey:
        listed = structure_of(answer)
        # Text such as [0, 1] is more often an interval than two answers.
        several = isinstance(listed, list) and (check == "set" or listed is answer or re.match(r"\[\s*[\"'{]", answer))
        cells = listed if several else [listed if isinstance(listed, dict) else answer]
        if check == "set":
            items = [item for one in cells if (item := final_answer(text_of(one)))]
            if items or several:
                return AnswerKey("set", items if several else sorted(read_items(items[0])))
        answers = _answers(cells, check == "auto")
        if not answers:
            raise Unusable("no answer", "set check to none if only a judge is to score it")
        is_four = len(cells) == 4 and all(isinstance(one, int | float) for one in cells)
        if check == "auto" and (is_four or (not choices and _LIKE_BOXES.fullmatch(answers[0]))):
            raise Unusable("an answer of four numbers, which may be a box", "set check to overlap, point, set or math")
        if not choices and (check == "choice" or all(re.fullmatch(r"\(?[A-J]\)?\.?", one) for one in answers)):
            # These are lettered by the question, so the answer is a letter.
            choices = choices_within(question) or [""] * 10 * (check == "choice")
            self.choice_answers = lambda: {"letter"}
        if choices and check in ("auto", "choice"):
            letters = [self._letter(one, choices) for one in answers]
            repeats = [LETTERS[at] for at, one in enumerate(choices) if one in answers and choices.count(one) > 1]
            return AnswerKey("choice", list(dict.fromkeys(letters + repeats * (letters[0] in repeats))), choices)
        checks = set(map(check_for, answers))
        if check == "auto":
            if all(one in ("?", "nan") or _is_prose(one) for one in answers):
                raise _NoKey("a placeholder or prose for an answer", "mark it with \\boxed{}, or set check to text")
            check = checks.pop() if len(checks) == 1 else "math" if "text" not in checks else "text"
        elif check == "number" and not all(map(read_number, answers)):
            if "text" in checks:
                raise Unusable("an answer that is not a number", answers[0][:40])
            check = "math"
        return AnswerKey(check, answers, choices)

    def _letter(self, answer: str, choices: Sequence[str]) -> str:
        numbered, first = re.fullmatch(r"[0-9]{1,2}", answer), self.options.first_choice
        label = read_choice(answer, [""] * len(choices)) if answer in choices and len(answer) < 4 else None
        if numbered and first is not None:
            letter = dict(enumerate(LETTERS[: len(choices)], start=first)).get(int(answer))
        elif label and label != (by_text := LETTERS[choices.index(answer)]):
            ways = {self.options.choice_answers} if self.options.choice_answers else self.choice_answers()
            letter = label if "letter" in ways else by_text
            if len(ways) != 1:
                reason = (
                    "an answer that is one choice's letter and another's text; set choice_answers to letter or text"
                )
                self.warnings.append((reason, f"read as choice {letter}"))
        else:
            letter = read_choice(answer, choices)
        if letter is None and " " in answer and len(choices_named(answer, choices)) == 1:
            raise _NoKey("an answer that only mentions a choice", answer[:40])
        if letter is None:
            hint = "; if it is a choice's number, set first_choice to 0 or 1" if numbered and first is None else ""
            raise Unusable("an answer that is not one of the choices", answer[:40] + hint)
        return letter

    def _boxes(self, cell: Any, may_be_empty: bool = False) -> Sequence[Box]:
        """The boxes of a cell, each by its corners."""
        text = final_answer(text_of(cell))
        boxes = read_boxes(text)
        if self.options.box_format == "xywh":
            boxes = tuple((x, y, x + width, y + height) for x, y, width, height in boxes)
        elif re.search(r"""["'](?:w|width)["']""", text) and "[" not in text[1:]:
            raise Unusable("boxes with a width and a height", "set box_format to xywh")
        if not all(map(area, boxes)) or not (boxes or (may_be_empty and text and not read_items(text))):
            hint = "; if they are [x, y, width, height], set box_format to xywh"
            raise Unusable("boxes that are not [left, top, right, bottom]", text[:40] + hint)
        return boxes


def _partly_credited(check: str, answer: str) -> str:
    if check == "spans":
        if not (spans := read_spans(answer)):
            raise Unusable("an answer that is not pairs of a start and a later end", answer[:40])
        return written_spans(spans)
    if check == "transcript" and not 0 < len(spoken_words(answer)) <= MAX_WORDS:
        raise Unusable(f"a transcript that does not have from 1 to {MAX_WORDS:,} words", answer[:40])
    if check == "estimate" and not read_number(answer):
        raise Unusable("an answer that is not a number", answer[:40])
    return " ".join(answer.split())


def _answers(cells: Sequence[Any], look_inside: bool) -> list[str]:
    """The right answers among some cells, or inside their objects, without the worked solution around each."""
    answers = []
    for cell in cells:
        if isinstance(cell, dict) and look_inside:
            # Beside other fields, a name such as `target` is often part of a puzzle, and not its answer.
            inner = [cell[name] for name in _ANSWER_FIELDS if name in cell] or [*cell.values()] * (len(cell) == 1)
            if not inner or {"bbox", "bbox_2d", "box"} & cell.keys():
                raise _NoKey("an object for an answer", "name its field, as in columns: {answer: answer.FIELD}")
            answers += _answers([one for part in inner for one in (part if isinstance(part, list) else [part])], True)
        elif (span := find_answer(text_of(cell), every_box=True)).text:
            answers.append(min(span.text, span.line or span.text, key=len))  # Nothing outside its line or its box.
    votes = Counter(answers).most_common()
    if len(answers) >= _ANNOTATORS and len(votes) < len(answers):
        return [answer for answer, count in votes if count >= min(_AGREEMENT, votes[0][1])]
    return answers


def _is_prose(answer: str) -> bool:
    """Whether an answer is a passage, such as a caption or a worked solution, that no reply would repeat."""
    words = len(re.findall(r"(?<!\S)[^\W\d_]{2,}[.,]?(?!\S)", answer))
    return words >= 20 or (words >= 6 and bool(re.search(r"(?:\w{4}|\d)[.!?]\s+[A-Z]|\n", answer)))


def with_decimal_point(answer: Any, decimal: str | None, may_be_european: bool) -> Any:
    if not isinstance(answer, str) or not (found := _EUROPEAN.fullmatch(answer)):
        return answer
    if decimal == "comma":
        return with_point(found[1]) + found[2]
    if decimal is None and may_be_european and "," in answer and read_number(answer) is None:
        raise Unusable("an answer that may have a decimal comma", f"{answer}; set decimal to comma or to point")
    return answer
