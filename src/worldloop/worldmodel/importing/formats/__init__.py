"""The log formats. Each module has `matches(record)`, which looks at the content, and `read(record)`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from worldloop.records.json_files import Record, read_records
from worldloop.records.skips import Unusable
from worldloop.records.values import MAX_CHARACTERS, TOO_LARGE, as_text, find, first_fault
from worldloop.worldmodel.importing.formats import agentworld, atif, chat, mapped, openhands, own, swe_agent
from worldloop.worldmodel.importing.formats.base import task_id_of
from worldloop.worldmodel.importing.formats.chat import is_message
from worldloop.worldmodel.importing.run import LoggedRun, Report

# Chat comes last, since several of the others hold a list of messages too.
_FORMATS = (own, agentworld, atif, swe_agent, openhands, chat)


def read_runs(
    path: Path, mapping: Mapping[str, str] | None, split_field: str | None, report: Report
) -> Iterator[tuple[str, LoggedRun]]:
    """Yields the run in each of a file's records, with its place."""
    for record in _gathered(read_records(path, report), mapping, report):
        for name, field in (mapping or {}).items():
            if (note := mapped.option(name, field)) in report.unmatched and find(record.value, field) is not None:
                report.unmatched.remove(note)
        try:
            yield record.where, _labelled(_read(record.value, mapping, path), record.value, split_field)
        except Unusable as problem:
            report.skip(record.where, problem.reason, problem.detail)
        except ValidationError as failure:
            report.skip(record.where, "a field is missing or of the wrong type", first_fault(failure))


def _labelled(run: LoggedRun, value: Any, split_field: str | None) -> LoggedRun:
    """Adds what decides the run's split. In a run that is a list of lines, the first line that has it counts."""
    lines = value if isinstance(value, list) else [value]
    task_id = run.trajectory.task_id or next(filter(None, map(task_id_of, lines)), "")
    values = (as_text(find(line, split_field, f"attributes.{split_field}")) for line in lines if split_field)
    return replace(run, trajectory=replace(run.trajectory, task_id=task_id), split_value=next(filter(None, values), ""))


def _read(value: Any, mapping: Mapping[str, str] | None, path: Path) -> LoggedRun:
    if mapping and mapped.matches(value, mapping):
        return mapped.read(value, mapping, path)
    for log_format in _FORMATS:
        if log_format.matches(value):
            return log_format.read(value)
    fields = f"its fields: {', '.join(value)[:200] or 'none'}" if isinstance(value, dict) else "it is not an object"
    if mapping:
        raise Unusable(f'no field "{mapped.action_path(mapping)}", and not in a known format', fields)
    raise Unusable("not in a known format; a log with one row per call needs --map", fields)


def _gathered(records: Iterator[Record], mapping: Mapping[str, str] | None, report: Report) -> Iterator[Record]:
    """Yields the records. Single messages and events are one run, and so become one record at the end."""
    loose: list[Any] = []
    where, characters = "", 0
    for record in records:
        value = record.value
        if (mapping and mapped.matches(value, mapping)) or not (is_message(value) or openhands.is_event(value)):
            yield record
            continue
        loose.append(value)
        where, characters = where or record.where, characters + record.characters
        if characters > MAX_CHARACTERS:
            report.skip(where, TOO_LARGE, "the run that starts here; the file is read no further")
            return
    if loose:
        yield Record(loose, where, characters)
