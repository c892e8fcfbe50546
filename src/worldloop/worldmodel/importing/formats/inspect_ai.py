"""Inspect's logs, in which each of the `samples` is one run. An `.eval` file is a zip archive of the same."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from worldloop.errors import UsageError
from worldloop.records.binary_files import zip_records
from worldloop.records.json_files import Record
from worldloop.records.messages import LogModel
from worldloop.records.skips import Skips
from worldloop.records.values import as_text, find
from worldloop.worldmodel.importing.formats import chat
from worldloop.worldmodel.importing.formats.base import as_id, as_verdict, objects_at
from worldloop.worldmodel.importing.formats.harness import NOT_THE_ENVIRONMENT
from worldloop.worldmodel.importing.run import NO_RESULT, LoggedRun

_HEADERS = ("header.json", "_journal/start.json")  # An evaluation that has not ended has only the second.
_GRADES = {"C": True, "I": False, "P": False, "N": False}  # correct, incorrect, partial, no answer
_ATTACHMENT = "attachment://"


class Sample(LogModel):
    id: str | int
    epoch: int
    messages: list[dict[str, Any]]
    attachments: dict[str, str] | None = None
    scores: dict[str, Any] | None = None


def archive_records(path: Path, report: Skips) -> Iterator[Record]:
    """Yields each sample of an `.eval` file as a log of one sample."""
    headers = list(zip_records(path, _HEADERS.__contains__, report))
    if not headers:
        raise UsageError(f"{path} is not an Inspect log: it has no readable {' or '.join(_HEADERS)}")
    header = {"task": as_text(find(headers[0].value, "eval.task"))}
    for record in zip_records(path, lambda name: name.startswith("samples/") and name.endswith(".json"), report):
        yield replace(record, value={"eval": header, "samples": [record.value]})


def holds_records(value: Any) -> bool:
    return find(value, "eval.task") is not None and isinstance(find(value, "samples"), list)


def records_in(log: Any) -> Iterator[Any]:
    return ({"eval": {"task": find(log, "eval.task")}, **sample} for sample in objects_at(log, "samples"))


def matches(record: Any) -> bool:
    return isinstance(record, dict) and {"id", "epoch", "target", "messages"} <= record.keys()


def read(record: Any) -> LoggedRun:
    sample = Sample.model_validate(record)
    offered = {
        as_text(tool.get("name")): tool for event in objects_at(record, "events") for tool in objects_at(event, "tools")
    }
    answered = [message for message in sample.messages if find(message, "error.type") != "approval"]
    conversation = {"tools": list(offered.values()), "messages": [_as_chat(message) for message in answered]}
    run = chat.read(_with_attachments(conversation, sample.attachments or {}), source="inspect")

    left_out = list(run.left_out)
    for _ in range(min(len(sample.messages) - len(answered), left_out.count(NO_RESULT))):
        left_out[left_out.index(NO_RESULT)] = NOT_THE_ENVIRONMENT
    task_id = "/".join(filter(None, [as_text(find(record, "eval.task")), as_id(sample.id)]))
    details = replace(run.trajectory, id=f"{task_id}/{sample.epoch}", task_id=task_id, success=_verdict(sample))
    return LoggedRun(details, tuple(left_out))


def _as_chat(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message in OpenAI's form. The model is shown a failed call's error in place of its content."""
    if message.get("role") == "tool":
        return {**message, "content": find(message, "error.message", "content")}
    calls = [{**call, "name": call.get("function")} for call in objects_at(message, "tool_calls")]
    return {"role": message.get("role"), "content": message.get("content"), "tool_calls": calls}


def _with_attachments(value: Any, attachments: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_attachments(inner, attachments) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_attachments(item, attachments) for item in value]
    is_reference = isinstance(value, str) and value.startswith(_ATTACHMENT)
    return attachments.get(value.removeprefix(_ATTACHMENT), value) if is_reference else value


def _verdict(sample: Sample) -> bool | None:
    """Returns whether every scorer that gives a verdict gives a success."""
    values = (find(score, "value") for score in (sample.scores or {}).values())
    verdicts = {_GRADES.get(as_text(value), as_verdict(value)) for value in values} - {None}
    return all(verdicts) if verdicts else None
