"""Conversations, as OpenAI's chat and Responses APIs, Anthropic's API or ShareGPT write them.

A record is a list of messages, an object that holds one, or a request with its response.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from worldloop.records.messages import LoggedCall, LoggedMessage, sharegpt_calls
from worldloop.records.values import as_text, find, unpacked
from worldloop.worldmodel.importing.formats.base import (
    Transcript,
    flat_tools,
    id_of,
    session_of,
    text_of,
    verdict_of,
)
from worldloop.worldmodel.importing.formats.harness import users_words
from worldloop.worldmodel.importing.run import Link, LoggedRun, shell_call, tool_call, without_thought

_BUILT_IN_CALLS = ("shell_call", "local_shell_call", "apply_patch_call", "computer_call")  # which the client runs
_CALLS = ("function_call", "custom_tool_call", "mcp_call", *_BUILT_IN_CALLS)
_OUTPUTS = tuple(f"{kind}_output" for kind in _CALLS)

_COMMAND = re.compile(r"```(?:mswea_bash_command|bash|sh|shell)[ \t]*\r?\n(.*?)\r?\n```", re.DOTALL)
_MARKS = ("<returncode>", "mswea_bash_command", "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
_REQUEST = ("responses_create_params", "request.body", "request", "body")
_MESSAGES = ("messages", "traj", "conversations", "conversation", "history", "trajectory", "input")
_RESPONSE = ("response.body", "response")


@dataclass(frozen=True)
class Said:
    role: str
    text: str


@dataclass(frozen=True)
class Called:
    id: str | None
    action: str
    dialect: str
    hosted: bool = False


@dataclass(frozen=True)
class Returned:
    id: str | None
    content: Any


Event = Said | Called | Returned


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    spoken = find(value, "role", "message.role") is not None or ("from" in value and "value" in value)
    return spoken or value.get("type") in (*_CALLS, *_OUTPUTS, "reasoning")


def events_of(item: Any) -> Iterator[Event]:
    if not is_message(item):
        # Hosted tools, such as `web_search_call`, keep their results to themselves.
        if as_text(find(item, "type")).endswith("_call"):
            yield Called(as_text(item.get("id")), tool_call(item["type"], None), "openai_responses", hosted=True)
        return
    kind = item.get("type")
    if kind in _BUILT_IN_CALLS:
        named = {"name": item["type"].removesuffix("_call"), "arguments": find(item, "action", "actions", "operation")}
        yield _called(item | named, "openai_responses")
    elif kind in _CALLS:
        yield (call := _called(item, "openai_responses"))
        if (output := find(item, "output", "error")) is not None:
            yield Returned(call.id, output)
    elif kind in _OUTPUTS:
        output = find(item, "output", "status") if kind == "apply_patch_call_output" else item.get("output")
        call_id = find(item, "call_id", "id") if kind == "local_shell_call_output" else item.get("call_id")
        yield Returned(as_text(call_id), [output] if find(output, "type") == "computer_screenshot" else output)
    elif find(item, "role", "from") is not None:
        yield from _spoken(LoggedMessage.model_validate(item))
    elif kind != "reasoning":
        yield from events_of(item.get("message"))


def _spoken(message: LoggedMessage) -> Iterator[Event]:
    role = message.speaker
    if role == "tool":
        yield Returned(message.tool_call_id, message.content)
    elif role == "function_call":
        yield from (_called(call, "sharegpt") for call in sharegpt_calls(without_thought(as_text(message.content))))
    else:
        blocks = message.content if isinstance(message.content, list) else []
        events = [event for block in blocks if (event := _block(block))]
        events += [_called(call, "openai_chat") for call in message.calls()]
        yield from events
        if not any(isinstance(event, Called) for event in events):
            texts = [block if isinstance(block, str) else as_text(find(block, "text")) for block in blocks]
            texts = list(map(users_words, texts)) if role == "user" else texts
            yield Said(role, "\n".join(filter(None, texts)) if blocks else text_of(message.content))


def _block(block: Any) -> Event | None:
    """Returns a content block's event. Anthropic's hosted and MCP tools prefix `tool_use` and `tool_result`."""
    kind = as_text(find(block, "type"))
    if kind.endswith("tool_use"):
        return _called(block, "anthropic")
    return Returned(as_text(block.get("tool_use_id")), block.get("content")) if kind.endswith("tool_result") else None


def _called(fields: Any, dialect: str) -> Called:
    call = LoggedCall.model_validate(fields)
    return Called(call.id, tool_call(call.name, call.arguments), dialect)


def fenced_command(reply: str) -> str | None:
    """Returns the reply's one fenced command. With none or several, nothing ran."""
    commands = _COMMAND.findall(without_thought(reply))
    return commands[0] if len(commands) == 1 else None


def acts_in_fences(events: Sequence[Event]) -> bool:
    """Whether this is an agent that acts by fenced commands, and not a chat in which one is shown."""
    said = [event for event in events if isinstance(event, Said)]
    if not said or len(said) < len(events):
        return False
    if any(mark in event.text for event in said for mark in _MARKS):
        return True
    answered = (one for one, then in pairwise(said) if (one.role, then.role) == ("assistant", "user"))
    return said[0].role == "system" and all(fenced_command(reply.text) for reply in answered)


def as_calls(events: Sequence[Event]) -> Iterator[Event]:
    command = None
    for event in events:
        match event:
            case Said("user", text) if command is not None:
                command = None
                yield Returned(None, text)
            case Said("assistant", text) if (command := fenced_command(text)) is not None:
                yield Called(None, shell_call(command), "mini_swe_agent")
            case _:
                yield event


def matches(record: Any) -> bool:
    return any(map(is_message, _messages(record)))


def read(record: Any, source: str = "") -> LoggedRun:
    """Reads a conversation. `source` names the format that it was taken from, if that is another."""
    request = _request(record)
    events = [event for message in _messages(record) for event in events_of(message)]
    if acts_in_fences(events):
        events = list(as_calls(events))

    transcript = Transcript(session_of(record))
    transcript.system(text_of(find(request, "system", "instructions")))
    for event in events:
        match event:
            case Called(call_id, action, hosted=hosted):
                transcript.call(call_id, action, hosted)
            case Returned(call_id, content):
                transcript.result(call_id, content)
            case Said("system", text):
                transcript.system(text)
            case Said("user", text):
                transcript.user(text)
            case Said("assistant", text):
                transcript.reply(without_thought(text).strip())
            case Said():
                transcript.leave_out("a message with an unknown role")

    trajectory = transcript.trajectory(
        id=id_of(record),
        tools=flat_tools(find(request, "tools", "functions") or find(record, "tools", "response.tools")),
        success=verdict_of(record),
        source=source or next((event.dialect for event in events if isinstance(event, Called)), ""),
    )
    history = transcript.history
    link = Link("conversation", history[-1], earlier=tuple(history[:-1])) if history else None
    return LoggedRun(trajectory, transcript.left_out, link)


def _request(record: Any) -> Any:
    request = unpacked(find(record, *_REQUEST))
    return request if isinstance(request, dict) else record


def _messages(record: Any) -> list[Any]:
    if isinstance(record, list):
        return record
    request, response = _request(record), unpacked(find(record, *_RESPONSE)) or record
    answer = find(response, "choices.0.message", "output") or (response if is_message(response) else [])
    answers = answer if isinstance(answer, list) else [answer]
    for key in _MESSAGES:
        if isinstance(sent := unpacked(find(request, key)), list) and any(map(is_message, sent)):
            return sent + answers
    prompt = find(request, "input")
    if isinstance(prompt, str) and any(map(is_message, answers)):
        return [{"role": "user", "content": prompt}, *answers]
    return answers
