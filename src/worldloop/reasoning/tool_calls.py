"""Calls of tools as text: as actions for an environment, and as models write them."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from worldloop.episode import Call, Message, Observation, Reply
from worldloop.text import valid_unicode

Tools = Sequence[Mapping[str, Any]]

RESPOND = "respond"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

_THOUGHT = re.compile(rf"\s*<think>.*?(?:</think>|\Z)|(?:(?!<think>|{CALL_OPEN}).)*?</think>", re.DOTALL)
_OPENING = re.compile(rf"{CALL_OPEN}\s*|(?=<function=)")
_CLOSING = re.compile(rf"\s*{CALL_CLOSE}")
_FUNCTION = re.compile(rf"<function=([^>\n]+)>(.*?)</function>(?:\s*{CALL_CLOSE})?", re.DOTALL)
# One newline on each side belongs to the markup. Any more belong to the value, as in a command to be typed.
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
Json = dict[str, Any]


def flat_tools(tools: Iterable[Any]) -> tuple[Mapping[str, Any], ...]:
    """The tools as `{name, description, parameters}`, whether or not they came in OpenAI's wrapping."""
    flat = [tool.get("function", tool) if isinstance(tool, Mapping) else None for tool in tools]
    if not all(isinstance(tool, Mapping) and isinstance(tool.get("name"), str) for tool in flat):
        raise ValueError('tools must be a list of mappings, each with a "name", a "description" and "parameters"')
    return tuple({key: value for key, value in tool.items() if key != "type"} for tool in flat if tool)


def to_json(value: object) -> str:
    """One line of JSON, in valid Unicode."""
    return valid_unicode(json.dumps(value, ensure_ascii=False))


def as_action(call: Call) -> str:
    return to_json({"name": call.name, "arguments": json.loads(call.arguments)})


def from_action(action: str) -> Call:
    """The call in `{"name", "arguments"}`, which is malformed if the text is anything else."""
    match _loaded(action):
        case {"name": str(name), **rest} if name:
            arguments = rest.get("arguments", rest.get("parameters", {}))
            return Call(name, arguments if isinstance(arguments, str) else to_json(arguments))
    return Call("", action)


def response(text: str) -> Call:
    """What a reply with no call stands for."""
    return Call(RESPOND, to_json({"content": text}))


def response_text(call: Call) -> str | None:
    match call.name == RESPOND and _loaded(call.arguments):
        case {"content": str(text)}:
            return text
    return None


def split_thought(text: str) -> tuple[str, str]:
    """The reasoning at the start, with its tags, and the rest. A call inside the reasoning is only a draft."""
    end = thought.end() if (thought := _THOUGHT.match(text)) else 0
    return text[:end], text[end:]


def write_calls(calls: Sequence[Call]) -> str:
    """The plain form: one JSON object in tags for each call."""
    return "\n".join(CALL_OPEN + (as_action(c) if c.well_formed else c.arguments) + CALL_CLOSE for c in calls)


def written(reply: Reply) -> str:
    """The whole reply, with its calls in the plain form."""
    return "\n".join(filter(None, [reply.whole, write_calls(reply.calls)]))


def read_calls(text: str, tools: Tools) -> tuple[str, tuple[Call, ...]]:
    """The text around the calls, and the calls: JSON in `<tool_call>` tags, or `<function=NAME>` blocks."""
    prose, calls, at = "", [], 0
    while opening := _OPENING.search(text, at):
        prose += text[at : opening.start()]
        call, at = _read_function(text, opening.end(), tools) or _read_json(text, opening.end())
        calls.append(call)
    return (prose + text[at:]).rstrip() if calls else text, tuple(calls)


def _read_json(text: str, start: int) -> tuple[Call, int]:
    try:
        end = json.JSONDecoder().raw_decode(text, start)[1]  # so that a closing tag inside a string is passed over
    except (ValueError, RecursionError):
        end = start
    if closing := _CLOSING.search(text, end):
        return from_action(text[start : closing.start()]), closing.end()
    return Call("", text[start:]), len(text)


def _read_function(text: str, start: int, tools: Tools) -> tuple[Call, int] | None:
    if not (function := _FUNCTION.match(text, start)):
        return None
    name, body = function[1].strip(), function[2]
    if _PARAMETER.sub("", body).strip():  # JSON arguments, or else a malformed call
        return Call(name, body), function.end()
    schemas = next((tool.get("parameters") or {} for tool in tools if tool["name"] == name), {}).get("properties", {})
    arguments = {key: _typed(value, schemas.get(key)) for key, value in _PARAMETER.findall(body)}
    return Call(name, to_json(arguments)), function.end()


def _typed(value: str, schema: Any) -> Any:
    """This markup has no quotes, so only the schema tells the number 7 from the text "7"."""
    if not isinstance(schema, Mapping):
        return value
    options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    types = str([option.get("type") for option in options])
    if "string" in types and not ("null" in types and value in ("null", "None")):
        return value
    return _PYTHON_WORDS.get(value.strip(), _loaded(value))


def _loaded(text: str) -> Any:
    """The value of JSON text. Other text stays as it is."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def read_call(call: Mapping[str, Any]) -> Call:
    name, arguments = call["function"].get("name") or "", call["function"].get("arguments") or "{}"
    text = valid_unicode(arguments) if isinstance(arguments, str) else to_json(arguments)
    return Call(valid_unicode(name), text, to_json(extra) if (extra := call.get("extra_content")) else None)


def tool_schemas(tools: Tools) -> list[Json]:
    blanks = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return [{"type": "function", "function": {**blanks, **tool}} for tool in tools]


def images_after_results(messages: Sequence[Message]) -> list[Message]:
    """The API and most chat templates take only text from a tool, so its images follow in a message from the user."""
    moved: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results and (images := [image for result in run for image in result.content.media]):
            run = [Message("tool", Observation(result.content.text)) for result in run]
            run.append(Message("user", Observation(*images)))
        moved += run
    return moved


def tool_fields(messages: Sequence[Message], arguments: Callable[[str], object] = str) -> Iterator[Json]:
    """For each message, its calls or the call that it answers. Ids are counted, to keep equal conversations equal."""
    ids = (f"call{number:05d}" for number in itertools.count())  # nine letters and digits, as Mistral's models demand
    unanswered: list[Json] = []
    for message in messages:
        if message.calls:
            # Earlier calls are parsed again, and a malformed one would have the whole conversation refused.
            calls = [call if call.well_formed else Call(call.name or "malformed", "{}") for call in message.calls]
            functions = [{"name": call.name, "arguments": arguments(call.arguments)} for call in calls]
            unanswered = [{"id": next(ids), "type": "function", "function": function} for function in functions]
            yield {"tool_calls": list(unanswered)}
        elif message.role == "tool" and unanswered:
            call = unanswered.pop(0)
            yield {"tool_call_id": call["id"], "name": call["function"]["name"]}
        else:
            yield {}
