"""OpenHands' events. An observation's `cause` is the `id` of its action."""

from typing import Any

from pydantic import Field

from worldloop.records.messages import LogModel
from worldloop.records.values import find
from worldloop.worldmodel.importing.formats.base import Transcript, flat_tools, id_of, text_of, verdict_of
from worldloop.worldmodel.importing.run import LoggedRun, tool_call

_NOT_ACTIONS = (None, "null", "message", "system", "change_agent_state", "recall", "condensation")
_NOT_RESULTS = (None, "null", "agent_state_changed", "recall")
_NOT_ARGUMENTS = ("thought", "final_thought", "hidden", "blocking", "confirmation_state", "impl_source")


class Event(LogModel):
    id: str | None = None
    source: str | None = None
    action: str | None = None
    args: dict[str, Any] | None = Field(default_factory=dict)
    observation: str | None = None
    cause: str | None = None
    content: Any = None
    tool_call_metadata: Any = None


def is_event(value: Any) -> bool:
    if not isinstance(value, dict) or "id" not in value:
        return False
    return ("action" in value and "args" in value) or ("observation" in value and "content" in value)


def matches(record: Any) -> bool:
    return any(map(is_event, _events(record)))


def read(record: Any) -> LoggedRun:
    transcript, tools = Transcript(), None
    for event in map(Event.model_validate, _events(record)):
        if event.action == "system":
            transcript.system(text_of(find(event.args, "content")))
            tools = find(event.args, "tools")
        elif event.action == "message" and event.source == "user":
            transcript.user(text_of(find(event.args, "content")))
        elif event.action not in _NOT_ACTIONS:
            transcript.call(event.id, _action(event))
        elif event.observation not in _NOT_RESULTS and event.cause is not None:
            transcript.result(event.cause, event.content)
    details = {"id": id_of(record), "tools": flat_tools(tools), "success": verdict_of(record)}
    return LoggedRun(transcript.trajectory(source="openhands", **details), transcript.left_out)


def _events(record: Any) -> list[Any]:
    events = record if isinstance(record, list) else find(record, "history", "trajectory", "events")
    return events if isinstance(events, list) else []


def _action(event: Event) -> str:
    """Returns the call as the model made it, where the log has that. `args` are OpenHands' own translation."""
    calls = find(event.tool_call_metadata, "model_response.choices.0.message.tool_calls")
    for call in calls if isinstance(calls, list) else ():
        name = find(call, "function.name")
        if isinstance(name, str) and find(call, "id") == find(event.tool_call_metadata, "tool_call_id"):
            return tool_call(name, find(call, "function.arguments"))
    arguments = {key: value for key, value in (event.args or {}).items() if key not in _NOT_ARGUMENTS}
    return tool_call(event.action or "", arguments)
