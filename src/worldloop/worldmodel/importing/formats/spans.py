"""Spans, by the conventions of OpenTelemetry GenAI or OpenInference. A trace is a run, and a tool's span is a turn.

A model's span is never a turn. It gives the request, the system prompt and the tools' schemas.
"""

from dataclasses import replace
from typing import Any

from worldloop.records.messages import LogModel
from worldloop.records.values import as_text, find, unpacked
from worldloop.worldmodel.importing.formats.base import flat_tools, objects_at, observation_of, task_id_of, text_of
from worldloop.worldmodel.importing.formats.harness import users_words
from worldloop.worldmodel.importing.formats.mapped import rank_of
from worldloop.worldmodel.importing.run import Link, LoggedRun, tool_call
from worldloop.worldmodel.trajectory import Trajectory, Transition

NO_CONTENT = "a tool's span with no result; was the capture of content turned on?"

# The conventions' own names come first, and then those of Google ADK, Pydantic AI, OpenLLMetry and Vercel's AI SDK.
_NAME = ("gen_ai.tool.name", "tool.name", "traceloop.entity.name", "ai.toolCall.name")
_ARGUMENTS = (
    *("gen_ai.tool.call.arguments", "input.value"),
    *("gcp.vertex.agent.tool_call_args", "tool_arguments", "traceloop.entity.input", "ai.toolCall.args"),
)
_RESULT = (
    *("gen_ai.tool.call.result", "output.value"),
    *("gcp.vertex.agent.tool_response", "tool_response", "traceloop.entity.output", "ai.toolCall.result"),
)
_MESSAGES = ("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt", "ai.prompt.messages")
_TOOLS = ("gen_ai.tool.definitions", "llm.tools", "llm.request.functions", "model_request_parameters.function_tools")
_MCP_RESULT = {"content", "isError", "structuredContent", "_meta"}
_SUMMARY_SPAN = "(merged tools)"  # Google ADK adds it after the spans of parallel calls.


class Span(LogModel):
    trace_id: str
    span_id: str
    name: str
    start_time: Any
    attributes: dict[str, Any]
    error: str | None
    exporter: str


def matches(record: Any) -> bool:
    return isinstance(record, dict) and Span.model_fields.keys() <= record.keys()


def read(record: Any) -> LoggedRun:
    span = Span.model_validate(record)
    task_id = task_id_of(span.attributes) or task_id_of(record)
    blank = Trajectory(span.trace_id, "text", (), source=span.exporter, task_id=task_id)
    run = _turn(span, blank) if _is_tool(span.attributes) else _prompt(span.attributes, blank)
    return replace(run, link=Link("part", ascii(("trace", span.trace_id)), rank_of(span.start_time), name=span.span_id))


def _is_tool(attributes: dict[str, Any]) -> bool:
    name, operation = find(attributes, "gen_ai.tool.name", "ai.toolCall.name"), attributes.get("gen_ai.operation.name")
    if name == _SUMMARY_SPAN:
        return False
    kind = as_text(find(attributes, "openinference.span.kind", "traceloop.span.kind")).upper()
    return kind == "TOOL" or operation == "execute_tool" or (name is not None and not kind and not operation)


def _turn(span: Span, blank: Trajectory) -> LoggedRun:
    result = find(span.attributes, *_RESULT)
    if result is None and span.error is None:
        return LoggedRun(blank, (NO_CONTENT,))
    observation, left_out = observation_of(span.error if result is None else _content(result))
    if left_out:
        return LoggedRun(blank, (left_out,))
    name = as_text(find(span.attributes, *_NAME)) or span.name.removeprefix("execute_tool ")
    action = tool_call(name, _arguments(find(span.attributes, *_ARGUMENTS)))
    return LoggedRun(replace(blank, turns=(Transition(action, observation),)))


def _arguments(logged: Any) -> Any:
    """Returns a call's arguments. A tracing decorator logs them as the `args` and `kwargs` of a Python call."""
    value = unpacked(logged)
    return value["kwargs"] if isinstance(value, dict) and value.get("args") == [] and "kwargs" in value else logged


def _content(result: Any) -> Any:
    """Returns what the model was shown of a result that was logged as MCP's or LangChain's whole message."""
    value = unpacked(result)
    if isinstance(value, dict) and value.keys() <= _MCP_RESULT and find(value, "content.0.type") is not None:
        return value["content"]
    if find(value, "type") == "tool" and find(value, "tool_call_id", "data.tool_call_id") is not None:
        return find(value, "content", "data.content")
    return result


def _prompt(attributes: dict[str, Any], blank: Trajectory) -> LoggedRun:
    sent = find(attributes, "input.value") if find(attributes, "openinference.span.kind") == "LLM" else None
    request = {"messages": unpacked(sent)} if isinstance(unpacked(sent), list) else unpacked(sent)
    messages = _listed(attributes, _MESSAGES) or objects_at(request, "messages")
    said = [(find(message, "role", "message.role"), _words(message)) for message in messages]
    requests = [words for role, text in said if role == "user" and (words := users_words(text))]
    system = [_words({"parts": find(attributes, "gen_ai.system_instructions")})]
    system += [text for role, text in said if role in ("system", "developer")]
    offered = _listed(attributes, _TOOLS) or objects_at(request, "tools")
    trajectory = replace(
        blank,
        task="\n\n".join(requests),
        instructions="\n\n".join(dict.fromkeys(filter(None, system))),
        tools=flat_tools([unpacked(find(tool, "tool.json_schema")) or tool for tool in offered]),
    )
    return LoggedRun(trajectory, opening=next(iter(requests), ""))


def _listed(attributes: dict[str, Any], names: tuple[str, ...]) -> list[dict[str, Any]]:
    """Returns a list of objects, which is one attribute, or is spread over many such as `NAME.0.role`."""
    for name in names:
        spread: dict[str, dict[str, Any]] = {}
        for key in (key for key in attributes if key.startswith(f"{name}.")):
            index, _, rest = key.removeprefix(f"{name}.").partition(".")
            if index.isdecimal():
                spread.setdefault(index, {})[rest] = attributes[key]
        in_order = [spread[index] for index in sorted(spread, key=lambda index: (len(index), index))]
        if found := objects_at(attributes, name) or in_order:
            return found
    return []


def _words(message: dict[str, Any]) -> str:
    content = unpacked(find(message, "parts", "content", "message.content"))
    blocks = objects_at({"blocks": content}, "blocks")
    if blocks and all("type" in block for block in blocks):
        return "\n".join(as_text(find(block, "content", "text")) for block in blocks if "text" in str(block["type"]))
    contents = _listed(message, ("message.contents",))
    texts = filter(None, (as_text(find(block, "message_content.text")) for block in contents))
    return "\n".join(texts) or text_of(find(message, "parts", "content", "message.content"))
