"""Turns a table's row into a checked question: its prompt, choices, answer key and images."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worldloop.envs.qa.answer_keys import KeyReader, with_decimal_point
from worldloop.envs.qa.cells import Chat, chat_of, choices_of, list_of, reply_of, structure_of, text_of
from worldloop.envs.qa.clip_cells import KINDS, MAX_CLIPS, ClipSource, clips_in
from worldloop.envs.qa.columns import Columns
from worldloop.envs.qa.env import PLACEHOLDER, Question
from worldloop.envs.qa.grading import (
    AnswerKey,
    choices_within,
    lettered,
)
from worldloop.envs.qa.images import ANIMATED, content_of, open_image, source_of
from worldloop.envs.qa.options import Options
from worldloop.envs.qa.sources import Row
from worldloop.envs.tasks import Split, split_named
from worldloop.episode import Clip
from worldloop.records.clip_files import Decoding
from worldloop.records.skips import Unusable
from worldloop.text import valid_unicode

MAX_IMAGES = 64
MAX_TEXT = 1_000_000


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
    chat, answer = chat_of(columns.cell("question", cells)), reply_of(columns.cell("answer", cells))
    if chat.turns and len(chat.turns) % 2 == 0:
        if text_of(answer) and not columns.holds_chats:
            raise Unusable("a prompt that ends with the assistant's message")
        reply = chat.turns.pop()
        answer = answer if text_of(answer) else reply
    *history, text = [turn.strip() for turn in chat.turns] or [""]
    if not text:
        raise Unusable("no question")
    choices = choices_of(columns.cells("choices", cells))
    answer = with_decimal_point(answer, options.decimal, row.may_be_european)
    check = text_of(columns.cell("check", cells)).lower() or options.check
    # Beside an answer, a column of boxes is often only a note on the image.
    boxed = "boxes" in options.columns or check in ("overlap", "point") or not text_of(answer)
    boxes, action = columns.cell("boxes", cells) if boxed else None, text_of(columns.cell("action", cells))
    reader = KeyReader(options, (lambda: {"letter"}) if len(columns.found["choices"]) > 1 else choice_answers, [])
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
