"""Claude Code's sessions. Each line names its parent, so a session that was rewound is a tree of conversations."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from worldloop.records.skips import Unusable
from worldloop.records.values import as_text, find
from worldloop.worldmodel.importing.formats import chat
from worldloop.worldmodel.importing.run import LoggedRun

MAX_BRANCHES = 1000
_BOOKKEEPING = ("summary", "file-history-snapshot", "queue-operation", "custom-title", "last-prompt", "permission-mode")


@dataclass(eq=False)
class _Exchange:
    """A prompt, and all that followed it up to the next one.

    Parallel calls also give a line several children, so only a prompt can start a branch.
    """

    parent: "_Exchange | None"
    lines: list[Any] = field(default_factory=list)
    has_result: bool = False
    leads_to_result: bool = False
    latest_child: "_Exchange | None" = None

    def path(self) -> Iterator["_Exchange"]:
        exchange: _Exchange | None = self
        while exchange:
            yield exchange
            exchange = exchange.parent


def is_line(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    marked = not value.keys().isdisjoint(("sessionId", "leafUuid", "messageId"))
    return ("parentUuid" in value and "uuid" in value) or (marked and value.get("type") in _BOOKKEEPING)


def matches(record: Any) -> bool:
    return isinstance(record, list) and any(map(is_line, record))


def branches(lines: list[Any]) -> Iterator[list[Any]]:
    """Yields the lines of each branch that has results of its own, from the session's start."""
    exchanges = _exchanges(lines)
    for exchange in reversed(exchanges):
        if exchange.parent and (exchange.has_result or exchange.leads_to_result):
            exchange.parent.leads_to_result = True
    ends = [exchange for exchange in exchanges if exchange.has_result and not exchange.leads_to_result]
    if len(ends) > MAX_BRANCHES:
        raise Unusable(f"a session with over {MAX_BRANCHES:,} branches")
    if not ends:
        yield lines
    for end in ends:
        while end.latest_child:
            end = end.latest_child
        yield [line for exchange in reversed(list(end.path())) for line in exchange.lines]


def _exchanges(lines: list[Any]) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    by_line: dict[str, _Exchange] = {}
    latest = None
    for line in lines:
        if not (name := as_text(find(line, "uuid"))) or name in by_line:
            continue
        # Compaction starts a new chain, and names the old one in `logicalParentUuid`.
        parent = as_text(find(line, "parentUuid", "logicalParentUuid"))
        exchange = by_line.get(parent, latest) if parent else None
        is_result = _holds_result(line)
        if exchange is None or (find(line, "message.role") == "user" and not is_result and not _is_notice(line)):
            exchanges.append(exchange := _Exchange(exchange))
            if exchange.parent:
                exchange.parent.latest_child = exchange
        exchange.lines.append(line)
        exchange.has_result |= is_result
        latest = by_line[name] = exchange
    return exchanges


def _holds_result(line: Any) -> bool:
    blocks = find(line, "message.content")
    return isinstance(blocks, list) and any(find(block, "type") == "tool_result" for block in blocks)


def _is_notice(line: Any) -> bool:
    return bool(find(line, "isMeta") or find(line, "isCompactSummary"))


def read(record: Any) -> LoggedRun:
    conversation = {
        "id": next(filter(None, (find(line, "sessionId") for line in record)), None),
        "messages": [find(line, "message") for line in record if not _is_notice(line)],
    }
    return chat.read(conversation, source="claude_code")
