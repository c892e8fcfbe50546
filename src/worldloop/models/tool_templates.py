"""How a local model is shown tools and writes calls: in its chat template's own form, or else in a plain one."""

import itertools
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from worldloop.episode import Call, Message, Observation
from worldloop.reasoning.tool_calls import Tools, as_action, read_call, read_calls, split_thought, to_json, write_calls
from worldloop.text import prompt

log = logging.getLogger(__name__)

RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"

Reader = Callable[[str, Tools], tuple[str, tuple[Call, ...]]]
Render = Callable[[Sequence[Message], Tools, bool], str]  # the flag asks for the opening of the next reply

_MARK = "worldloop sentinel call"
_QUESTION = Message("user", Observation("Go on."))
_PURPOSE = "Tries the template."
_PARAMETERS = {"word": {"type": "string", "description": "Any."}, "count": {"type": "integer", "description": "Any."}}
_TOOL = {"name": "probe", "description": _PURPOSE, "parameters": {"type": "object", "properties": _PARAMETERS}}
_CALLS = (Call("probe", '{"count": 1, "word": "2"}'), Call("probe", '{"count": 3, "word": "four"}'))
_RESULTS = (Message("tool", Observation("First result.")), Message("tool", Observation("Second result.")))


@dataclass(frozen=True)
class NativeForm:
    """What a chat template does with calls. It is found by rendering some, and not from the model's family.

    `end` is the token that closes a reply with calls, and `gap` stands between a reply's text and its first call.
    """

    render: Render
    prefill: str
    end: str
    gap: str = "\n"
    read: Reader = read_calls

    def write(self, calls: Sequence[Call], tools: Tools) -> str:
        opening = self.render([_QUESTION], tools, True).removesuffix(self.prefill)
        reply = self.render([_QUESTION, _reply("", calls)], tools, False).removeprefix(opening)
        return split_thought(reply.partition(self.end)[0])[1].strip()

    def after(self, calls: Sequence[Call], messages: Sequence[Message], tools: Tools) -> str:
        """All that the template writes from the `end` of a reply with these calls to the opening of the next."""
        rest = _after_calls(self.render, calls, messages, tools)
        return rest[rest.index(self.end) :]


def native_form(render: Render, tokenizer: Any, prefill: str, stops: Sequence[str]) -> NativeForm | None:
    """The template's own form, if it shows tools and results, and two calls that it writes can be read back."""
    try:
        if _PURPOSE not in render([_QUESTION], [_TOOL], True):
            return None
        before, shown, rest = _after_calls(render, _CALLS, _RESULTS, [_TOOL]).partition(_RESULTS[0].content.text)
        ends = sorted((stop for stop in stops if stop in before), key=before.index)
        if shown and _RESULTS[1].content.text in rest and ends:
            form = NativeForm(render, prefill, ends[0])
            text, said = form.write(_CALLS, [_TOOL]), render([_QUESTION, _reply(_MARK, _CALLS)], [_TOOL], False)
            gap = said.partition(_MARK)[2].partition(text)[0]
            for read in (read_calls, _response_reader(tokenizer)):
                prose, calls = read(text, [_TOOL])
                if not prose.strip() and all(c.well_formed for c in calls) and _actions(calls) == _actions(_CALLS):
                    return replace(form, gap=form.gap if gap.strip() else gap, read=read)
    except Exception as error:  # a template is a program, and may fail in any way
        log.debug("the chat template fails on tools: %s", error)
    log.warning("the chat template's form of parallel tool calls cannot be read, so the plain form is used")
    return None


def writes_tool_use(render: Render) -> bool:
    """Whether the template shows tools, a call and its result, though its calls may not be readable."""
    call = Call("probe", to_json({"word": _MARK}))
    try:
        text = render([_QUESTION, _reply("", [call]), _RESULTS[0]], [_TOOL], True)
    except Exception:  # a template is a program, and may fail in any way
        return False
    return all(shown in text for shown in (_PURPOSE, _MARK, _RESULTS[0].content.text))


def in_plain_form(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """The tools join the system message, calls join their reply's text, and results come from the user."""
    plain = []
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            parts = [part for result in run for part in (RESULT_OPEN, *result.content.parts, RESULT_CLOSE)]
            plain.append(Message("user", Observation(*parts)))
        else:
            plain += [Message(m.role, _followed(m.content, write_calls(m.calls))) if m.calls else m for m in run]
    if tools:
        system = plain.pop(0).content if plain[0].role == "system" else Observation()
        listing = prompt("reasoning", "tools", tools="\n".join(map(to_json, tools)))
        plain.insert(0, Message("system", _followed(system, listing)))
    return plain


def _response_reader(tokenizer: Any) -> Reader:
    """Reads by the `response_template` that a tokenizer may bring."""

    def read(text: str, tools: Tools) -> tuple[str, tuple[Call, ...]]:
        try:
            message = tokenizer.parse_response(text, prefix="", tools=[{"function": tool} for tool in tools])
            calls = tuple(map(read_call, message.get("tool_calls") or ()))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return "", (Call("", text),)
        thought = message.get("reasoning_content") or message.get("thinking")
        return (f"<think>{thought}</think>" if thought else "") + (message.get("content") or ""), calls

    return read


def _after_calls(render: Render, calls: Sequence[Call], messages: Sequence[Message], tools: Tools) -> str:
    """Only the calls' names matter to what follows them, so a mark stands in for the last one's arguments."""
    stand_ins = [*(Call(call.name, "{}") for call in calls[:-1]), Call(calls[-1].name, to_json({"word": _MARK}))]
    stand_ins = [call if call.name else replace(call, name="malformed") for call in stand_ins]
    return render([_QUESTION, _reply("", stand_ins), *messages], tools, True).partition(_MARK)[2]


def _reply(text: str, calls: Sequence[Call]) -> Message:
    return Message("assistant", Observation(text), calls=tuple(calls))


def _actions(calls: Sequence[Call]) -> list[Any]:
    return [json.loads(as_action(call)) for call in calls]


def _followed(content: Observation, text: str) -> Observation:
    return Observation(*(part for part in content.parts if part != ""), text)
