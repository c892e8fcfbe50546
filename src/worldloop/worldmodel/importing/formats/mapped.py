"""Logs with one row per call, whose fields the user names."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Self

from worldloop.errors import UsageError, suggest
from worldloop.records.skips import Unusable
from worldloop.records.values import as_text, find
from worldloop.worldmodel.importing.formats.base import as_id, as_verdict, flat_tools, observation_of, text_of
from worldloop.worldmodel.importing.run import (
    NO_RESULT,
    Link,
    LoggedRun,
    parse_call,
    tool_call,
    without_thought,
)
from worldloop.worldmodel.trajectory import Trajectory, Transition

NAMES = (
    *("run", "order", "tool", "arguments", "action", "observation"),
    *("state", "task", "task_id", "instructions", "tools", "success"),
)
_NEEDED_IN_EACH_ROW = ("run", "order")


@dataclass(frozen=True)
class Condition:
    """A filter on rows: `field` must hold `value`, or with `equal` false must not."""

    field: str
    value: str
    equal: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        name, equals, value = text.partition("=")
        if not equals or not (field := name.removesuffix("!").strip()):
            raise UsageError(f'--where "{text}" is not of the form FIELD=VALUE or FIELD!=VALUE, such as type=tool')
        return cls(field, value.strip(), not name.endswith("!"))

    @property
    def option(self) -> str:
        return f"--where {self.field}{'=' if self.equal else '!='}{self.value}"

    def holds(self, record: Any) -> bool:
        return (as_text(find(record, self.field)) == self.value) == self.equal


def is_kept(record: Any, conditions: Sequence[Condition]) -> bool:
    """Whether a record meets every condition. Several values that one field should equal are alternatives."""
    met = {condition.field for condition in conditions if condition.equal and condition.holds(record)}
    return all(condition.field in met if condition.equal else condition.holds(record) for condition in conditions)


def check_mapping(mapping: Mapping[str, str]) -> None:
    for name, path in mapping.items():
        if name not in NAMES:
            raise UsageError(f'--map: unknown name "{name}"; {suggest(name, NAMES)}')
        if not path:
            raise UsageError(f"--map {name} names no field; write it as {name}=FIELD")
    if "observation" not in mapping or ("tool" in mapping) == ("action" in mapping):
        raise UsageError("--map needs observation=FIELD, and either tool=FIELD or action=FIELD")
    if "arguments" in mapping and "tool" not in mapping:
        raise UsageError("--map arguments goes with tool=FIELD, not with action=FIELD")


def option(name: str, field: str) -> str:
    return f"--map {name}={field}"


def action_path(mapping: Mapping[str, str]) -> str:
    return mapping.get("tool") or mapping["action"]


def matches(record: Any, mapping: Mapping[str, str]) -> bool:
    return find(record, action_path(mapping)) is not None


def read(record: Any, mapping: Mapping[str, str], file: Path) -> LoggedRun:
    row = {name: find(record, path) for name, path in mapping.items()}
    for name in _NEEDED_IN_EACH_ROW:
        if name in row and row[name] is None:
            raise Unusable(f'no field "{mapping[name]}"')
    seen, reason = observation_of(row["observation"])
    if row["observation"] is None:
        reason = f'{NO_RESULT} in "{mapping["observation"]}"'
    trajectory = Trajectory(
        as_text(row.get("run")),
        "text",
        () if reason else (Transition(_action(row), seen, text_of(row.get("state"))),),
        task=text_of(row.get("task")),
        instructions=text_of(row.get("instructions")),
        tools=flat_tools(row.get("tools")),
        success=as_verdict(row.get("success")),
        source="mapped",
        task_id=as_id(row.get("task_id")),
    )
    key = ascii(trajectory.id if "run" in row else file)
    return LoggedRun(trajectory, (reason,) if reason else (), Link("part", key, rank_of(row.get("order", 0))))


def _action(row: Mapping[str, Any]) -> str:
    if "tool" in row:
        return tool_call(as_text(row["tool"]), row.get("arguments"))
    action = without_thought(as_text(row["action"]))
    return tool_call(*call) if (call := parse_call(action)) else action


def rank_of(order: Any) -> int | float | str:
    """Returns a sort key. Quoted numbers sort as numbers, and times in nanoseconds keep all 63 bits."""
    text = as_text(order)
    try:
        return int(text) if text.isdecimal() and int(text) < 2**63 else float(text)
    except ValueError:
        return _in_utc(text) or ascii(text)


def _in_utc(text: str) -> str | None:
    """Returns an ISO 8601 or RFC 2822 time as text that sorts by time. One with no zone is taken to be in UTC."""
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        with suppress(ValueError, OverflowError):
            time = parse(text.strip().removesuffix(" UTC"))
            finer = re.search(r"[.,]\d{6}(\d+)", text)  # datetime drops the digits after the microseconds
            utc = time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).replace(tzinfo=None)
            return utc.isoformat(timespec="microseconds") + (finer[1].rstrip("0") if finer else "")
    return None
