"""Reads a table's cell as text, a list, a chat or choices, however it was saved."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from worldloop.envs.qa.clip_cells import KINDS
from worldloop.envs.qa.grading import (
    LETTERS,
    choices_within,
)
from worldloop.records.skips import Unusable
from worldloop.records.values import find, unpacked
from worldloop.text import valid_unicode

_MAX_LITERAL = 100_000
_BASE64_LIST = re.compile(r"\['[\w+/=]++'(?:, ?'[\w+/=]++')*+\]")
_LABEL = re.compile(r"\(?([A-Z])[.):]\s+")
_SPEAKERS = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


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


def reply_of(cell: Any) -> Any:
    """The text of an answer that is written as the assistant's message, as TRL's `completion` is."""
    messages = structure_of(cell)
    is_message = isinstance(messages, list) and len(messages) == 1 and find(messages, "0.role") == "assistant"
    return _content(messages[0].get("content"), Chat([])) if is_message else cell
