"""Turns a table's row into a checked chat, and finds the keys by which chats are split."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from worldloop.envs.chats.messages import FileMessage, is_missing, place_images, read_messages
from worldloop.envs.qa.cells import structure_of, text_of
from worldloop.envs.qa.columns import CHATS, folded
from worldloop.envs.qa.images import content_of, open_image, source_of
from worldloop.envs.qa.options import Options
from worldloop.envs.qa.rows import MAX_IMAGES, Entry, as_json, sources_in, split_in
from worldloop.envs.qa.sources import Row, rows_of
from worldloop.envs.qa.table import checked_entries
from worldloop.episode import FROM_TABLE, Call, Chat, Message, Observation
from worldloop.errors import UsageError, suggest
from worldloop.reasoning.tool_calls import Tools, flat_tools
from worldloop.records.skips import Skips, Unusable
from worldloop.records.values import without_nulls
from worldloop.text import valid_unicode

ROLES: Mapping[str, Sequence[str]] = {
    "messages": tuple(dict.fromkeys(("messages", *CHATS))),
    "prompt": ("instruction", "prompt"),  # Beside an instruction, a prompt is usually the whole row as one text.
    "input": ("input", "context"),
    "history": ("history",),
    "completion": ("completion", "output", "response"),
    "system": ("system", "systemprompt"),
    "tools": ("tools", "functions"),
    "images": ("images", "image"),
    "split": ("split",),
}
"""The usual names of each role's column, best first, as `folded` spells them."""

MAX_MESSAGES = 2000
MAX_CHARACTERS = 4_000_000
_OTHER_MEDIA = ("video", "videos", "audio", "audios")
_KEYS = 4
_COMMON_SHARE = 0.01


@dataclass(frozen=True)
class ChatOptions(Options):
    """A table's options, with the columns that the user named for the `ROLES` of a chat."""

    chat_columns: Mapping[str, str | None] = field(default_factory=dict)

    columns_example: ClassVar[str] = "{messages: NAME} or {prompt: NAME, completion: NAME}"

    @property
    def header_columns(self) -> Mapping[str, Any]:
        named = self.chat_columns.get("messages") or self.chat_columns.get("prompt")
        return {"question": named or (*ROLES["messages"], *ROLES["prompt"])}


def chat_entries(options: ChatOptions, skips: Skips) -> Iterator[Entry]:
    """Yields the valid rows, and adds the others to `skips`."""

    def rows() -> Iterator[Row]:
        for number, row in enumerate(rows_of(options, skips)):
            if not number:
                _check_columns(row, options.chat_columns)
            yield row

    return checked_entries(rows(), lambda row: _entry_of(row, options), options, skips)


def _columns(row: Row, named: Mapping[str, str | None]) -> dict[str, str]:
    """The column of each role that the row has. One with a value is taken before one without."""
    cells = row.cells
    spelt, found = {folded(name): name for name in cells}, {}
    for role, usual in ROLES.items():
        wanted = [folded(named[role])] * bool(named[role]) if role in named else usual
        if present := [spelt[name] for name in wanted if name in spelt]:
            found[role] = next((name for name in present if cells[name]), present[0])
    return found


def _check_columns(row: Row, named: Mapping[str, str | None]) -> None:
    """A table whose first row lacks the columns is refused at once, since every row would be bad."""
    found = _columns(row, named)
    for role in ("messages", "prompt", "completion"):
        if (name := named.get(role)) and role not in found:
            raise UsageError(f'{row.where} has no column "{name}"; {suggest(name, row.cells)}')
    if "messages" not in found and not {"prompt", "completion"} <= found.keys():
        raise UsageError(
            f"{row.where} has no column of messages, among {', '.join(row.cells):.200}.\n"
            f"Name it messages or conversations, or set the option columns, as in {ChatOptions.columns_example}"
        )


def _entry_of(row: Row, options: ChatOptions) -> Entry:
    columns = _columns(row, options.chat_columns)
    cells = {role: without_nulls(row.cells[name]) if row.padded else row.cells[name] for role, name in columns.items()}
    cells = {role: cell for role, cell in cells.items() if not is_missing(cell)}
    if media := next((name for name, cell in row.cells.items() if folded(name) in _OTHER_MEDIA and cell), None):
        raise Unusable("video or audio, which cannot be shown", f"the column {media}")
    messages, tools = _messages(cells), _tools(cells.get("tools"))
    folder = Path(options.image_folder or row.folder).expanduser()
    place_images(messages, sources_in([cells.get("images")], folder))
    messages = _up_to_last_reply(messages)

    cells_of_images = [image.cell for message in messages for image in message.images]
    if len(cells_of_images) > MAX_IMAGES:
        raise Unusable(f"more than {MAX_IMAGES} images")
    sources = [cell if isinstance(cell, Path) else source_of(cell, folder) for cell in cells_of_images]
    digests = []
    for source in sources:
        open_image(content := content_of(source), str(source) if isinstance(source, Path) else "")
        digests.append(hashlib.blake2b(content, digest_size=16).digest())
    if len(record := as_json({"messages": list(map(_stored, messages)), "tools": tools})) > MAX_CHARACTERS:
        raise Unusable(f"a chat of more than {MAX_CHARACTERS:,} characters")
    others = {name: cell for name, cell in row.cells.items() if name not in columns.values()}
    keys, split = _keys(messages, digests), row.split or split_in(text_of(cells.get("split")))
    return Entry(
        digest=keys[0],
        content=b"".join([record.encode(), *digests]),
        check="none",
        split=split,
        where=valid_unicode(row.where),
        record=record,
        fields=as_json(others),
        images=[source if isinstance(source, bytes) else b"" for source in sources],
        paths=[str(source.absolute()) if isinstance(source, Path) else "" for source in sources],
        warnings=(),
        unread=(),
        keys=keys,
    )


def _messages(cells: Mapping[str, Any]) -> list[FileMessage]:
    """A row's messages: its column of them, or else a prompt, which has no loss, and its completion."""
    prompted = 0
    if cells.get("messages") or not cells.get("prompt"):
        items = structure_of(cells.get("messages"))
    else:
        pairs = structure_of(cells.get("history")) or []
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise Unusable("a history that is not a list of [prompt, reply] pairs")
        items = [one for asked, said in pairs for one in (*_spoken("user", asked), *_spoken("assistant", said))]
        prompt, completion = cells["prompt"], cells.get("completion")
        if listed := _messages_in(prompt):
            prompt = listed
        if listed or not isinstance(completion, str):  # After a plain prompt, text is the reply whatever it spells.
            completion = _messages_in(completion) or completion
        if isinstance(prompt, str) and text_of(cells.get("input")):
            prompt += f"\n{cells['input']}"
        items += _spoken("user", prompt)
        prompted = len(items) if isinstance(prompt, list) else 0
        items += _spoken("assistant", completion)
    if not isinstance(items, list) or not items:
        raise Unusable("an empty prompt" if items is None and "completion" in cells else "no list of messages")
    if len(items) > MAX_MESSAGES:
        raise Unusable(f"more than {MAX_MESSAGES:,} messages")
    masked = [one | {"weight": 0} if isinstance(one, dict) else one for one in items[:prompted]]
    messages = read_messages([*masked, *items[prompted:]])
    if text_of(system := cells.get("system")) and messages[0].role != "system":
        messages[:0] = read_messages(_spoken("system", system))
    return messages


def _messages_in(cell: Any) -> list[Any]:
    """The messages in a cell that holds one or a list of them, perhaps as text, as a CSV file's cells do."""
    items = value if isinstance(value := structure_of(cell), list) else [value]
    are_messages = all(
        isinstance(one, dict)
        and ({"role", "content"} <= one.keys() or {"from", "value"} <= one.keys() or "tool_calls" in one)
        for one in items
    )
    return items if are_messages else []


def _spoken(role: str, cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [{"role": role, "content": cell}]


def _up_to_last_reply(messages: list[FileMessage]) -> list[FileMessage]:
    messages[0].has_loss = False  # Nothing comes before it, from which it could be predicted.
    replies = [at for at, message in enumerate(messages) if message.has_loss]
    if not replies:
        raise Unusable("no reply of the assistant's to learn")
    if not all(messages[at].text.strip() or messages[at].calls for at in replies):
        raise Unusable("an empty reply")
    return messages[: replies[-1] + 1]


def _tools(cell: Any) -> Tools:
    listed = structure_of(cell) or []
    try:
        return flat_tools(map(structure_of, listed if isinstance(listed, list) else [listed]))
    except ValueError:
        raise Unusable("tools that are not a list of schemas, each with a name") from None


def _stored(message: FileMessage) -> dict[str, Any]:
    """A message as JSON, with null for each image."""
    return {
        "role": message.role,
        "parts": [part if isinstance(part, str) else None for part in message.parts],
        "calls": [(call.name, call.arguments) for call in message.calls],
        "has_loss": message.has_loss,
    }


def chat_from(stored: Mapping[str, Any]) -> tuple[Chat, Tools]:
    """Returns the chat of a stored row, with its images decoded, and its tools."""
    record, pairs = json.loads(stored["record"]), zip(stored["images"], stored["paths"], strict=True)
    images = (open_image(content or content_of(Path(path)), path) for content, path in pairs)
    messages = []
    for one in record["messages"]:
        content = Observation(*(next(images) if part is None else part for part in one["parts"]))
        for image in content.images:
            image.info[FROM_TABLE] = True
        messages.append(Message(one["role"], content, calls=tuple(Call(*call) for call in one["calls"])))
    replies = tuple(at for at, one in enumerate(record["messages"]) if one["has_loss"])
    return Chat(tuple(messages), replies, stored["where"]), record["tools"]


def _keys(messages: Sequence[FileMessage], digests: Sequence[bytes]) -> list[int]:
    """Digests of ever more of a chat: its user's first message, then also its system prompt, and the user's next two.

    Letter case and spacing do not count. Where a chat has no more to add, the last digest is repeated.
    """
    images = iter(digests)
    said: dict[str, list[bytes]] = {"user": [], "system": [], "assistant": [], "tool": []}
    for message in messages:
        words = " ".join(message.text.casefold().split()).encode(errors="replace")
        said[message.role].append(b"\0".join([words, *(next(images) for _ in message.images), b""]))
    first, *later = [*said["user"], *[b""] * _KEYS]
    digest, keys = hashlib.blake2b(digest_size=8), []
    for piece in [first, b"".join(said["system"][:1]), *later][:_KEYS]:
        digest.update(piece)
        keys.append(int.from_bytes(digest.digest()) >> 1)  # `datasets` writes a Python integer by way of int64.
    return keys


def split_keys(rows: Any) -> np.ndarray:
    """Returns the key that decides each stored row's split: the first of its `_keys` that is not common.

    So the samples of one prompt and the prefixes of one conversation share a split, and all that open with "Hi" do not.
    """
    levels = np.concatenate([chunk.flatten().to_numpy() for chunk in rows.data.column("keys").chunks])
    levels = levels.reshape(-1, _KEYS)
    keys, distinct = levels[:, 0].copy(), np.unique(levels[:, -1], return_index=True)[1]
    for level in range(1, _KEYS):
        values, counts = np.unique(keys[distinct], return_counts=True)
        common = np.isin(keys, values[counts > max(_KEYS, _COMMON_SHARE * len(distinct))])
        keys[common] = levels[common, level]
    return keys
