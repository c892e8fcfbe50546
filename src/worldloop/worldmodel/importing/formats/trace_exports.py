"""Finds the spans in exports of OTLP, Tempo, Jaeger, Phoenix and Langfuse, and gives them all one form.

That form has `trace_id`, `span_id`, `name`, `start_time`, `attributes`, and `error` if the span failed.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from worldloop.records.values import as_text, find, unpacked
from worldloop.worldmodel.importing.formats.base import objects_at

_RESOURCES = ("resourceSpans", "resource_spans", "batches", "trace.resourceSpans", "result.resourceSpans")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_TRACE = ("traceId", "trace_id", "traceID", "context.trace_id")
_SPAN = ("spanId", "span_id", "spanID", "context.span_id", "id")
_START = ("startTimeUnixNano", "start_time_unix_nano", "startTime", "start_time")
_FAILED = ("2", "STATUS_CODE_ERROR", "ERROR")
_LANGFUSE_KINDS = (
    *("TOOL", "GENERATION", "SPAN", "EVENT", "AGENT"),
    *("CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"),
)


def holds_records(value: Any) -> bool:
    return next(_raw_spans(value), None) is not None


def records_in(export: Any) -> Iterator[Any]:
    trace = find(export, "trace") or export
    facts = {"session.id": find(trace, "sessionId"), "user.id": find(trace, "userId")}
    shared = {name: value for name, value in facts.items() if value is not None}
    for raw in _raw_spans(export):
        attributes = shared | (_langfuse_attributes(raw) if _is_observation(raw) else _attributes(raw))
        yield {
            "trace_id": as_text(find(raw, *_TRACE)),
            "span_id": as_text(find(raw, *_SPAN)),
            "name": as_text(find(raw, "name", "operationName")),
            "start_time": find(raw, *_START),
            "attributes": attributes,
            "error": _error(raw, attributes),
            "metadata": find(trace, "metadata"),
            "exporter": "langfuse" if _is_observation(raw) else "otel",
        }


def _raw_spans(export: Any) -> Iterator[dict[str, Any]]:
    if _is_span(export):
        yield export
        return
    scopes = [scope for resource in objects_at(export, *_RESOURCES) for scope in objects_at(resource, *_SCOPES)]
    for holder in (export, *scopes, *objects_at(export, "data")):
        yield from filter(_is_span, (holder, *objects_at(holder, "spans", "observations")))


def _is_span(value: Any) -> bool:
    if not isinstance(value, dict) or find(value, *_TRACE) is None or find(value, *_START) is None:
        return False
    # A proxy's row may name its span too, but it has no attributes, and is read as a conversation.
    has_attributes = any(name.partition(".")[0] in ("attributes", "operationName") for name in value)
    return (has_attributes and find(value, *_SPAN[:-1]) is not None) or _is_observation(value)


def _is_observation(span: dict[str, Any]) -> bool:
    return span.get("type") in _LANGFUSE_KINDS and "id" in span


def _attributes(span: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes of a list of pairs, of an object, or of columns such as `attributes.tool.name`."""
    listed = unpacked(find(span, "attributes", "tags"))
    columns = {name.removeprefix("attributes."): one for name, one in span.items() if name.startswith("attributes.")}
    kind = {"openinference.span.kind": span["span_kind"]} if "span_kind" in span else {}
    return kind | columns | (listed if isinstance(listed, dict) else _pairs(objects_at(span, "attributes", "tags")))


def _pairs(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {as_text(pair.get("key")): _plain(pair.get("value")) for pair in pairs}


def _plain(value: Any) -> Any:
    """Returns what an OTLP value such as `{"intValue": "7"}` stands for."""
    if not isinstance(value, dict):
        return value
    kind, inner = next(iter(value.items()), ("", None))
    if kind.startswith("array"):
        return [_plain(item) for item in objects_at(inner, "values")]
    if kind.startswith("kvlist"):
        return _pairs(objects_at(inner, "values"))
    if kind.startswith("int") and isinstance(inner, str):
        with suppress(ValueError):
            return int(inner)
    return inner


def _langfuse_attributes(observation: dict[str, Any]) -> dict[str, Any]:
    """Returns an observation's own attributes, with its type, input and output by OpenInference's names."""
    own = unpacked(find(observation, "metadata.attributes"))
    named = {
        "openinference.span.kind": {"TOOL": "TOOL", "GENERATION": "LLM"}.get(observation["type"]),
        "input.value": observation.get("input"),
        "output.value": observation.get("output"),
        "session.id": find(observation, "sessionId", "session_id"),
        "user.id": find(observation, "userId", "user_id"),
    }
    return (own if isinstance(own, dict) else {}) | {name: one for name, one in named.items() if one is not None}


def _error(span: dict[str, Any], attributes: dict[str, Any]) -> str | None:
    status = find(span, "status.code", "status.status_code", "status_code", "level")
    if as_text(status or attributes.get("otel.status_code")) not in _FAILED:
        return None
    message = find(span, "status.message", "status.description", "status_message", "statusMessage")
    return as_text(message or attributes.get("otel.status_description")) or None
