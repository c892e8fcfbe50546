"""The log formats, and the way from a file to its runs.

Each format's module has `matches(record)`, which looks at the content, and `read(record)`. One whose files hold many
records in one value also has `holds_records(value)` and `records_in(value)`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from worldloop.records.binary_files import parquet_records
from worldloop.records.json_files import Record, read_records
from worldloop.records.skips import Unusable
from worldloop.records.values import MAX_CHARACTERS, TOO_LARGE, find, first_fault
from worldloop.worldmodel.importing.formats import (
    agentworld,
    atif,
    chat,
    claude_code,
    codex,
    inspect_ai,
    mapped,
    openhands,
    own,
    spans,
    swe_agent,
    tau2,
    trace_exports,
)
from worldloop.worldmodel.importing.formats.base import as_id, task_id_of
from worldloop.worldmodel.importing.run import LoggedRun, Report

BINARY_READERS = {".parquet": parquet_records, ".eval": inspect_ai.archive_records}
_CONTAINERS = (tau2, inspect_ai, trace_exports)
# Chat comes last, since several of the others hold a list of messages too.
_FORMATS = (own, agentworld, spans, tau2, inspect_ai, codex, claude_code, atif, swe_agent, openhands, chat)
_LINES: Mapping[str, Callable[[Any], bool]] = {
    "codex": codex.is_line,
    "claude_code": claude_code.is_line,
    "events": lambda value: chat.is_message(value) or openhands.is_event(value),
}


@dataclass(frozen=True)
class Fields:
    """The fields that the user named, with `--map`, `--where` and `--split-by`."""

    mapping: Mapping[str, str]
    conditions: Sequence[mapped.Condition]
    split: str | None

    def maps(self, value: Any) -> bool:
        return bool(self.mapping) and mapped.matches(value, self.mapping)


def read_runs(path: Path, fields: Fields, report: Report) -> Iterator[tuple[str, LoggedRun]]:
    """Yields the runs in a file, or the parts of them, each with its place."""
    records = BINARY_READERS.get(path.suffix.lower(), read_records)(path, report)
    for record in _gathered(_selected(_opened(records, fields), fields, report), fields, report):
        try:
            for value in claude_code.branches(record.value) if claude_code.matches(record.value) else [record.value]:
                yield record.where, _labelled(_read(value, fields, path), value, fields.split)
        except Unusable as problem:
            report.skip(record.where, problem.reason, problem.detail)
        except ValidationError as failure:
            report.skip(record.where, "a field is missing or of the wrong type", first_fault(failure))


def _opened(records: Iterator[Record], fields: Fields) -> Iterator[Record]:
    """Yields the records, with the samples, simulations or spans that one holds in its place."""
    for record in records:
        container = next((one for one in _CONTAINERS if one.holds_records(record.value)), None)
        if not container or fields.maps(record.value):
            yield record
            continue
        values = list(container.records_in(record.value)) or [record.value]
        for number, value in enumerate(values, start=1):
            where = f"{record.where}, entry {number}" if len(values) > 1 else record.where
            yield Record(value, where, record.characters // len(values))


def _selected(records: Iterator[Record], fields: Fields, report: Report) -> Iterator[Record]:
    """Yields the records that `--where` keeps, and notes which of the named fields were found."""
    named = {mapped.option(name, field): field for name, field in fields.mapping.items()}
    named |= {condition.option: condition.field for condition in fields.conditions}
    for record in records:
        report.unmatched = [
            note for note in report.unmatched if note not in named or find(record.value, named[note]) is None
        ]
        if mapped.is_kept(record.value, fields.conditions):
            yield record
        else:
            report.filtered += 1


def _gathered(records: Iterator[Record], fields: Fields, report: Report) -> Iterator[Record]:
    """Yields the records. Single messages and events are one run, and so become one record at the end."""
    loose: dict[str, list[Record]] = {}
    characters = 0
    for record in records:
        kind = next((kind for kind, is_line in _LINES.items() if is_line(record.value)), None)
        if not kind or fields.maps(record.value):
            yield record
            continue
        loose.setdefault(kind, []).append(record)
        if (characters := characters + record.characters) > MAX_CHARACTERS:
            report.skip(loose[kind][0].where, TOO_LARGE, "the run that starts here; the file is read no further")
            return
    for lines in loose.values():
        yield Record([line.value for line in lines], lines[0].where, characters)


def _read(value: Any, fields: Fields, path: Path) -> LoggedRun:
    if fields.maps(value):
        return mapped.read(value, fields.mapping, path)
    for log_format in _FORMATS:
        if log_format.matches(value):
            return log_format.read(value)
    names = f"its fields: {', '.join(value)[:200] or 'none'}" if isinstance(value, dict) else "it is not an object"
    if fields.mapping:
        raise Unusable(f'no field "{mapped.action_path(fields.mapping)}", and not in a known format', names)
    raise Unusable("not in a known format; a log with one row per call needs --map", names)


def _labelled(run: LoggedRun, value: Any, split_field: str | None) -> LoggedRun:
    """Adds what decides the run's split. In a run that is a list of lines, the first line that has it counts."""
    lines = value if isinstance(value, list) else [value]
    task_id = run.trajectory.task_id or next(filter(None, map(task_id_of, lines)), "")
    values = (as_id(find(line, split_field, f"attributes.{split_field}")) for line in lines if split_field)
    return replace(run, trajectory=replace(run.trajectory, task_id=task_id), split_value=next(filter(None, values), ""))
