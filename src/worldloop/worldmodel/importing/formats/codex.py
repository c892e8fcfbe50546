"""Codex CLI's sessions. A file is one run, whose lines hold items of the Responses API under `payload`."""

from typing import Any

from worldloop.records.values import find
from worldloop.worldmodel.importing.formats import chat
from worldloop.worldmodel.importing.run import LoggedRun

_LINES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")


def is_line(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("payload"), dict):
        return False
    return value.get("type") in _LINES or value.keys() == {"timestamp", "type", "payload"}


def matches(record: Any) -> bool:
    return isinstance(record, list) and any(map(is_line, record))


def read(record: Any) -> LoggedRun:
    """Reads the `response_item` lines. The `event_msg` lines repeat them for the screen."""
    session = next((find(line, "payload") for line in record if find(line, "type") == "session_meta"), None)
    conversation = {
        "id": find(session, "id"),
        "instructions": find(session, "base_instructions.text", "instructions"),
        "input": [find(line, "payload") for line in record if find(line, "type") == "response_item"],
    }
    return chat.read(conversation, source="codex")
