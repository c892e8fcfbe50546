"""Turns a table's row into a checked question: its prompt, choices, answer key and images."""

import ast
import hashlib
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from worldloop.envs.qa.clip_cells import KINDS, MAX_CLIPS, ClipSource, clips_in
from worldloop.envs.qa.columns import Columns
from worldloop.envs.qa.env import PLACEHOLDER, Question
from worldloop.envs.qa.extract_answer import final_answer, find_answer, read_items, read_number, with_point
from worldloop.envs.qa.grading import (
    LETTERS,
    PARTIAL_CHECKS,
    AnswerKey,
    check_for,
    choices_named,
    choices_within,
    lettered,
    read_choice,
)
from worldloop.envs.qa.images import ANIMATED, content_of, open_image, source_of
from worldloop.envs.qa.options import ROW_CHECKS, Options
from worldloop.envs.qa.partial_credit import MAX_WORDS, read_spans, spoken_words, written_spans
from worldloop.envs.qa.regions import Box, area, read_action, read_boxes
from worldloop.envs.qa.sources import Row
from worldloop.envs.tasks import Split, split_named
from worldloop.episode import Clip
from worldloop.records.clip_files import Decoding
from worldloop.records.skips import Unusable
from worldloop.records.values import find, unpacked
from worldloop.text import valid_unicode

MAX_IMAGES = 64
MAX_TEXT = 1_000_000

_MAX_LITERAL = 100_000
_ANNOTATORS, _AGREEMENT = 10, 3  # VQA gives full marks to an answer that three of its ten annotators gave.
_BASE64_LIST = re.compile(r"\['[\w+/=]++'(?:, ?'[\w+/=]++')*+\]")
_LABEL = re.compile(r"\(?([A-Z])[.):]\s+")
_EUROPEAN = re.compile(r"(-?\d[\d.]*(?:,\d+)?)(\s*(?:%|[^\W\d]{1,12}|))")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!|NAME\?)")
_LIKE_BOXES = re.compile(r"\[?(?:\s*\[(?:\s*[\d.]+\s*,){2}\s*[\d.]*[1-9][\d.]*,\s*[\d.]*[1-9][\d.]*\s*\],?)+\s*\]?")
_SPEAKERS = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_ANSWER_FIELDS = ("answer", "answers", "ground_truth", "text", "value", "aliases")


def text_of(cell: Any) -> str:
    """Returns a cell as text, which is empty for a missing value."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", valid_unicode(cell)).replace("\u00a0", " ").strip()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def structure_of(cell: Any) -> Any:
    """Returns the list or object that a cell's text spells, in JSON or as Python prints it, or else the cell."""
    cell = unpacked(cell)
    if not isinstance(cell, str) or not cell.startswith(("['", '["', "{'", "[{'")):
        return cell
    if _BASE64_LIST.fullmatch(cell) or re.fullmatch(r"\['[^']*+'(?:\s+'[^']*+')++\]", cell):
        return cell.split("'")[1::2]  # NumPy prints no commas, and Python would then join the texts.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(cell) if len(cell) < _MAX_LITERAL else cell
    return cell


def list_of(cell: Any, separators: str = "|\n") -> list[Any]:
    """Returns a cell as a list. Plain text is split at the first of `separators` that it holds."""
    cell = structure_of(cell)
    if isinstance(cell, list | tuple):
        return list(cell)
    if isinstance(cell, str):
        separator = next((one for one in separators if one in cell), None)
        return [piece.strip() for piece in (cell.split(separator) if separator else [cell]) if piece.strip()]
    return [cell] if isinstance(cell, dict | bytes) or text_of(cell) else []


@dataclass
class Chat:
    """A cell's messages. `turns` are the user's and the assistant's in turn, and `images` and `clips` stand in them."""

    turns: list[str]
    system: list[str] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    clips: dict[str, list[Any]] = field(default_factory=dict)


def chat_of(cell: Any) -> Chat:
    """Reads messages with `role` and `content`, or with `from` and `value`. Plain text is one message of the user."""
    messages = structure_of(cell)
    if not (isinstance(messages, list) and messages and all(isinstance(one, dict) for one in messages)):
        return Chat([text_of(cell)])
    chat = Chat([])
    for message in messages:
        speaker = _SPEAKERS.get(name := text_of(find(message, "role", "from")).lower())
        if not speaker or message.get("tool_calls"):
            raise Unusable("a message that is not the system's, the user's or the assistant's own text", name[:40])
        text = _content(find(message, "content", "value"), chat)
        if speaker == "system":
            chat.system.append(text)
        elif len(chat.turns) % 2 == (speaker == "assistant"):
            chat.turns.append(text)
        elif chat.turns:
            chat.turns[-1] += "\n" + text
        else:
            raise Unusable("a chat that the assistant begins")
    return chat


def _content(content: Any, chat: Chat) -> str:
    """A message's text, with `<image>` for each image, and so on. Those that it holds or names are added to `chat`."""
    texts = []
    for part in content if isinstance(content, list) else [text_of(content)]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("image", "image_url"):
            texts.append("<image>")
            chat.images.append(find(part, "image", "image_url", "url", "path"))
        elif kind in KINDS:
            texts.append(f"<{kind}>")
            chat.clips.setdefault(kind, []).append(find(part, kind, f"{kind}_url", "url", "path"))
        elif kind in (None, "text"):
            texts.append(text_of(part.get("text") if isinstance(part, dict) else part))
        else:
            raise Unusable("a message with a part that is not text, an image, video or audio", text_of(kind)[:40])
    return "\n".join(texts)


def choices_of(cells: Sequence[Any]) -> list[str]:
    """Reads the choices from one cell or several, without any letters that they begin with."""
    listed = structure_of(cells[0]) if len(cells) == 1 else list(cells)
    if isinstance(listed, dict):
        listed = listed["text"] if "text" in listed else [listed[key] for key in sorted(listed, key=str)]
    if isinstance(listed, str):
        listed = list(choices_within(listed)) or listed
    if isinstance(listed, str) and re.search(r"\|\s*\|\s*[^\s|]", listed):
        raise Unusable("choices with a bar inside one", 'write them as a list, such as ["|x|", "2"]')
    choices = [text_of(choice) for choice in list_of(listed, "|\n;")]
    while choices and not choices[-1]:
        choices.pop()
    if len(choices) == 1 or len(choices) > len(LETTERS) or not all(choices):
        raise Unusable("choices that are not a list of 2 to 26", 'write them as ["red", "blue"] or red|blue')
    labels = [_LABEL.match(choice) for choice in choices]
    if all(label and label[1] == letter for label, letter in zip(labels, LETTERS, strict=False)):
        return [_LABEL.sub("", choice, count=1) for choice in choices]
    return choices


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
class _KeyReader:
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


def _with_decimal_point(answer: Any, decimal: str | None, may_be_european: bool) -> Any:
    if not isinstance(answer, str) or not (found := _EUROPEAN.fullmatch(answer)):
        return answer
    if decimal == "comma":
        return with_point(found[1]) + found[2]
    if decimal is None and may_be_european and "," in answer and read_number(answer) is None:
        raise Unusable("an answer that may have a decimal comma", f"{answer}; set decimal to comma or to point")
    return answer


@dataclass(frozen=True)
class Entry:
    """A checked row, as it is stored.

    `digest` names its prompt, and decides its split. `content` covers every cell. `record` and `fields` are JSON.
    An image has either bytes in `images` or a file in `paths`. `unread` are the columns that the prompt leaves out.
    A chat has several `keys`, one of which decides its split.
    """

    digest: int
    content: bytes
    check: str
    split: Split | None
    where: str
    record: str
    fields: str
    images: Sequence[bytes]
    paths: Sequence[str]
    warnings: Sequence[tuple[str, str]]
    unread: Sequence[str]
    keys: Sequence[int] = ()


def entry_of(row: Row, columns: Columns, options: Options, choice_answers: Callable[[], set[str]]) -> Entry:
    """Checks a row, and raises `Unusable` if it cannot be played. `choice_answers` is called only in a doubt."""
    cells = row.cells
    chat, answer = chat_of(columns.cell("question", cells)), _reply(columns.cell("answer", cells))
    if chat.turns and len(chat.turns) % 2 == 0:
        if text_of(answer) and not columns.holds_chats:
            raise Unusable("a prompt that ends with the assistant's message")
        reply = chat.turns.pop()
        answer = answer if text_of(answer) else reply
    *history, text = [turn.strip() for turn in chat.turns] or [""]
    if not text:
        raise Unusable("no question")
    choices = choices_of(columns.cells("choices", cells))
    answer = _with_decimal_point(answer, options.decimal, row.may_be_european)
    check = text_of(columns.cell("check", cells)).lower() or options.check
    # Beside an answer, a column of boxes is often only a note on the image.
    boxed = "boxes" in options.columns or check in ("overlap", "point") or not text_of(answer)
    boxes, action = columns.cell("boxes", cells) if boxed else None, text_of(columns.cell("action", cells))
    reader = _KeyReader(options, (lambda: {"letter"}) if len(columns.found["choices"]) > 1 else choice_answers, [])
    key = reader.key(check, text, answer, choices, boxes, action)
    if choices and len(choices_within(text)) < len(choices):
        text += "\n" + lettered(choices)
    context = zip(columns.found["context"], map(text_of, columns.cells("context", cells)), strict=True)
    text = "".join(f"{name.capitalize()}: {value}\n" for name, value in context if value) + text
    system = "\n".join(chat.system).strip() or text_of(columns.cell("system", cells))
    if len(prompt := " ".join([*history, text])) + len(system) > MAX_TEXT:
        raise Unusable(f"a question of more than {MAX_TEXT:,} characters")

    folder = Path(options.image_folder or row.folder).expanduser()
    if columns.found["images"] == ["imgname"] and not options.image_folder and (folder / "png").is_dir():
        folder /= "png"  # ChartQA
    sources = sources_in(columns.cells("images", cells), folder) or sources_in(chat.images, folder)
    if not sources and any(map(PLACEHOLDER.search, [*history[::2], text])):
        raise Unusable("a question with <image> and no image", "name the column in columns.images")
    digest = hashlib.blake2b(" ".join(prompt.split()).encode(errors="replace"), digest_size=8)
    for source in sources:
        digest.update(content := content_of(source))
        if open_image(content, name := str(source) if isinstance(source, Path) else "").info[ANIMATED]:
            reader.warnings.append(("an image with several frames, of which only the first is shown", name))
    clips = _clips(columns, cells, chat, folder)
    decoding = Decoding(options.fps, options.max_frames, options.frame_pixels, options.max_seconds)
    for clip in clips:
        clip.decoded(decoding)
        digest.update(b"".join(clip.contents()))
        sources += clip.sources

    record = {
        "text": text,
        "key": vars(key),
        "category": text_of(columns.cell("category", cells)) or None,
        "steps": _steps(columns.cell("steps", cells)),
        "reasoning": _reasoning(text_of(columns.cell("reasoning", cells))),
        "system": system,
        "history": history,
        "prompt": columns.cell("question", cells),
        **({"clips": [(one.form, len(one.sources)) for one in clips], "decoding": vars(decoding)} if clips else {}),
    }
    left_out = ("", *(name for role in ("images", *KINDS, "question") for name in columns.found[role]))
    unread = [*columns.unread, *([] if boxed else columns.found["boxes"])]
    fields = {name: cell for name, cell in cells.items() if name not in left_out}
    # A custom reward may read any column. As text, a cell is the same in each format.
    in_key = (*columns.found["answer"], *columns.found["choices"])
    given = {name: cell for name, cell in fields.items() if name not in in_key and text_of(cell)}
    others = {name: cell if isinstance(cell, list | dict) else text_of(cell) for name, cell in given.items()}
    the_rest = [system, key.choices, key.answers, key.boxes, key.action, others]
    return Entry(
        int.from_bytes(digest.digest()),
        digest.digest() + json.dumps(the_rest, sort_keys=True, default=str).encode(),
        key.check,
        row.split or split_in(text_of(columns.cell("split", cells))),
        valid_unicode(row.where),
        as_json(record),
        as_json(fields),
        [source if isinstance(source, bytes) else b"" for source in sources],
        [str(source.absolute()) if isinstance(source, Path) else "" for source in sources],
        reader.warnings,
        [name for name in unread if cells[name] not in (None, "", [])],
    )


def question_from(stored: Mapping[str, Any], digest: int) -> Question:
    """Returns the question of a stored row, with its images and clips decoded. The clips' sources come last."""
    record, clips = json.loads(stored["record"]), list[Clip]()
    sources = [Path(path) if path else content for content, path in zip(stored["images"], stored["paths"], strict=True)]
    decoding = record.pop("decoding", {})
    for form, count in reversed(record.pop("clips", ())):
        clips.insert(0, ClipSource(form, tuple(sources[-count:])).decoded(Decoding(**decoding)))
        del sources[-count:]
    return Question(
        f"{digest:016x}",
        images=[open_image(content_of(source), str(source) if isinstance(source, Path) else "") for source in sources],
        clips=clips,
        key=AnswerKey(**record.pop("key")),
        fields=json.loads(stored["fields"]),
        **record,
    )


def _reply(cell: Any) -> Any:
    """The text of an answer that is written as the assistant's message, as TRL's `completion` is."""
    messages = structure_of(cell)
    is_message = isinstance(messages, list) and len(messages) == 1 and find(messages, "0.role") == "assistant"
    return _content(messages[0].get("content"), Chat([])) if is_message else cell


def as_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=lambda cell: None if isinstance(cell, bytes) else str(cell))
    return valid_unicode(text)


def _files_in(cell: Any) -> list[Any]:
    return list_of(cell, "|\n" if str(cell)[:5] == "data:" else "|\n;")


def sources_in(cells: Sequence[Any], folder: Path) -> list[bytes | Path]:
    listed = [one for cell in cells for one in _files_in(cell)]
    if len(listed) > MAX_IMAGES:
        raise Unusable(f"more than {MAX_IMAGES} images")
    return [source_of(one, folder) for one in listed if one]


def _clips(columns: Columns, cells: Mapping[str, Any], chat: Chat, folder: Path) -> list[ClipSource]:
    clips = []
    for kind in KINDS:
        listed = [_files_in(cell) for cell in columns.cells(kind, cells)]
        own = clips_in(kind, listed, folder) or clips_in(kind, [[one] for one in chat.clips.get(kind, ())], folder)
        if not own and columns.found[kind] and any(f"<{kind}>" in text for text in chat.turns[::2]):
            raise Unusable(f"a question with <{kind}> and no {kind}")
        clips += own
    if len(clips) > MAX_CLIPS:
        raise Unusable(f"more than {MAX_CLIPS} videos and sounds")
    return clips


def _steps(cell: Any) -> list[list[str]]:
    """The key steps of a solution. A step is a text, or a list of its spellings."""
    if isinstance(inner := structure_of(cell), dict):
        cell = inner.get("Steps", inner.get("steps"))
    steps = [[text_of(one) for one in (step if isinstance(step, list) else [step])] for step in list_of(cell)]
    return [step for step in steps if any(step)]


def _reasoning(text: str) -> str | None:
    """The reasoning without the tags that a demonstration puts around it."""
    return text.partition("<answer>")[0].replace("<think>", "").replace("</think>", "").strip() or None


def split_in(name: str) -> Split | None:
    if name and not split_named(name):
        raise Unusable("a split that is not train, validation or test", f"{name[:40]}; set columns.split to null")
    return split_named(name)
