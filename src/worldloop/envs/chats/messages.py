"""Reads a chat's messages in OpenAI's, TRL's or ShareGPT's form, with their tool calls and images."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from worldloop.envs.qa.rows import as_json
from worldloop.episode import Call
from worldloop.reasoning.tool_calls import split_thought
from worldloop.records.messages import LoggedCall, LoggedMessage, sharegpt_calls
from worldloop.records.skips import Unusable
from worldloop.records.values import find, first_fault, unpacked

PLACEHOLDER = "<image>"
_ROLES = ("system", "user", "assistant", "tool")
_ASSISTANTS = ("model", "chatgpt", "bing", "bard")  # Gemma's name for the role, and those in ShareGPT's own dumps.
_TEXT, _IMAGE = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
_LOSS_FLAGS = ("weight", "loss", "train")
_WRAPPED_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)


@dataclass
class ImagePart:
    """An image in a message. `cell` holds or names it, and is None for a placeholder that the row's images fill."""

    cell: Any = None


@dataclass
class FileMessage:
    """A message as a file gives it. `ids` are those of its calls, or that of the call which it answers."""

    role: str
    parts: list[str | ImagePart]
    calls: list[Call] = field(default_factory=list)
    ids: list[str | None] = field(default_factory=list)
    has_loss: bool = False

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


def is_missing(value: Any) -> bool:
    """Whether a value is null, or the NaN that pandas writes in its place."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def read_messages(items: Sequence[Any]) -> list[FileMessage]:
    """Checks each message. The results of a reply's calls are put in the order of those calls."""
    messages: list[FileMessage] = []
    for number, item in enumerate(items, start=1):
        try:
            message, is_call = _message(item)
        except ValidationError as failure:
            raise Unusable("a message that cannot be read", f"message {number}, {first_fault(failure)}") from None
        except Unusable as problem:
            raise Unusable(problem.reason, ", ".join(filter(None, [f"message {number}", problem.detail]))) from None
        previous = messages[-1].role if messages else None
        if message.role == "tool" and previous not in ("assistant", "tool"):
            raise Unusable("a tool's result that follows no reply", f"message {number}")
        if is_call and previous == "assistant" and not message.text:  # ShareGPT writes one reply as several messages.
            messages[-1].calls += message.calls
            messages[-1].ids += message.ids
        else:
            messages.append(message)
    for at, message in enumerate(messages):
        if message.calls:
            end = next((n for n in range(at + 1, len(messages)) if messages[n].role != "tool"), len(messages))
            if at + 1 < end < len(messages):  # Results that no reply follows are never used.
                messages[at + 1 : end] = _in_order(messages[at + 1 : end], message.ids)
    return messages


def _message(item: Any) -> tuple[FileMessage, bool]:
    """Returns the message, and whether it is one of ShareGPT's `function_call` messages."""
    if not isinstance(item, dict):
        raise Unusable("a message that is not an object")
    given = {key: value for key, value in item.items() if not is_missing(value)}
    logged = LoggedMessage.model_validate(given | {"tool_calls": unpacked(given.get("tool_calls")) or None})
    role = "assistant" if logged.speaker in _ASSISTANTS else logged.speaker
    content, calls = logged.content, logged.calls()
    if is_call := role == "function_call":
        content, written = split_thought(_text(content))
        role, calls = "assistant", sharegpt_calls(written)
    if role not in _ROLES:
        raise Unusable("a role that is not system, user, assistant or tool", logged.role[:40])
    if content is None and role == "user":
        raise Unusable("a user's message with no content")
    if calls and role != "assistant":
        raise Unusable("tool calls that are not the assistant's")
    message = FileMessage(role, _parts(content or given.get("refusal", content), role), list(map(_call, calls)))
    message.ids = [logged.tool_call_id] if role == "tool" else [call.id for call in calls]
    if message.images and role in ("system", "assistant"):
        raise Unusable("an image that is not the user's or a tool's")
    if role == "assistant":
        if thought := _text(find(given, "reasoning_content", "reasoning", "thinking")).strip():
            message.parts = [f"<think>\n{thought}\n</think>\n\n{message.text}"]
        if (flag := find(given, *_LOSS_FLAGS)) not in (None, 0, 1):
            raise Unusable("a weight that is not 0 or 1", f"{flag!r:.40}")
        message.has_loss = flag != 0
    return message, is_call


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else as_json(value)


def _parts(content: Any, role: str) -> list[str | ImagePart]:
    if isinstance(content, dict) and content.get("type") in _TEXT + _IMAGE:
        content = [content]
    # A tool may return any JSON value, which is then its text.
    if role == "tool" and isinstance(content, list) and not any(find(one, "type") in _TEXT + _IMAGE for one in content):
        content = as_json(content)
    if not isinstance(content, list):
        wrapped = _WRAPPED_RESULT.fullmatch(_text(content)) if role == "tool" else None
        # The chat template writes these tags itself.
        return [wrapped[1].strip() if wrapped and "</tool_response>" not in wrapped[1] else _text(content)]
    parts: list[str | ImagePart] = []
    for part in content:
        kind = "text" if isinstance(part, str) else find(part, "type")
        text = part if isinstance(part, str) else find(part, "text")
        if kind in _IMAGE:
            parts.append(ImagePart(find(part, "image", "image_url", "url", "path")))
        elif kind not in _TEXT or not isinstance(text, str):
            raise Unusable("a part that is neither text nor an image", _text(kind)[:40])
        elif parts and isinstance(last := parts[-1], str):
            parts[-1] = last + text
        else:
            parts.append(text)
    return parts or [""]


def _call(logged: LoggedCall) -> Call:
    arguments = {} if logged.arguments in (None, "") else unpacked(logged.arguments)
    if not logged.name or not isinstance(arguments, dict):
        raise Unusable("a tool call with no name, or whose arguments are not a JSON object", logged.name[:40])
    return Call(logged.name, as_json(arguments))


def _in_order(results: list[FileMessage], ids: Sequence[str | None]) -> list[FileMessage]:
    """Without ids that tell the calls apart, the file's own order holds."""
    by_id = {result.ids[0]: result for result in results}
    if not all(ids) or len(set(ids)) < len(ids) or not all(by_id):
        return results
    if by_id.keys() != set(ids) or len(results) != len(ids):
        unpaired = ", ".join(sorted(map(str, by_id.keys() ^ set(ids))))
        raise Unusable("tool calls that do not have one result each", unpaired[:80])
    return [by_id[one] for one in ids]


def place_images(messages: Sequence[FileMessage], cells: Sequence[Any]) -> None:
    """Fills the placeholders with a row's images, in order. With no placeholder, they lead the user's first message."""
    if not any(message.images for message in messages):
        for message in messages:
            if message.role == "user" or (cells and message.role == "tool"):
                message.parts = _split_at_placeholders(message.text)
    images = [image for message in messages for image in message.images]
    if not images and (first := next((message for message in messages if message.role == "user"), None)):
        first.parts[:0] = images = [ImagePart() for _ in cells]
    if len(empty := [image for image in images if image.cell is None]) != len(cells):
        raise Unusable("images that do not match their placeholders", f"{len(cells)} for {len(empty)}")
    for image, cell in zip(empty, cells, strict=True):
        image.cell = cell


def _split_at_placeholders(text: str) -> list[str | ImagePart]:
    """The space around a placeholder is left out, since the chat template writes its own."""
    if PLACEHOLDER not in text:
        return [text]
    parts: list[str | ImagePart] = []
    for piece in text.split(PLACEHOLDER):
        parts += [piece.strip(), ImagePart()]
    return [part for part in parts[:-1] if part]
