"""What the log formats share: reading common fields, and pairing calls with their results."""

import hashlib
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from worldloop.records.values import as_text, find, unpacked
from worldloop.worldmodel.importing.formats.harness import (
    NOT_THE_ENVIRONMENT,
    is_harness_answer,
    users_words,
    without_reminders,
)
from worldloop.worldmodel.importing.run import NO_RESULT, ONLY_IMAGE
from worldloop.worldmodel.trajectory import Remark, Trajectory, Transition

_TEXT = ("text", "input_text", "output_text")
_IMAGE = ("image", "image_url", "input_image", "computer_screenshot")
_PARAMETERS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")
_VERDICTS = {"true": True, "success": True, "yes": True, "false": False, "failure": False, "no": False}


def text_of(content: Any) -> str:
    """Returns the text in a string or in a list of typed blocks. Any other value is returned as JSON."""
    if not _is_blocks(content):
        return as_text(content)
    return "\n".join(as_text(block.get("text")) for block in content if block["type"] in _TEXT)


def is_only_images(content: Any) -> bool:
    return _is_blocks(content) and not text_of(content) and any(block["type"] in _IMAGE for block in content)


def observation_of(content: Any) -> tuple[str, str | None]:
    """Returns what the environment wrote in a call's result, and the reason if the result cannot be a turn."""
    text = without_reminders(text_of(content))
    return text, ONLY_IMAGE if is_only_images(content) else NOT_THE_ENVIRONMENT if is_harness_answer(text) else None


def objects_at(value: Any, *paths: str) -> list[dict[str, Any]]:
    """Returns the objects in the list at the first of the paths that has a value."""
    listed = unpacked(find(value, *paths))
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []


def _is_blocks(content: Any) -> bool:
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(block, dict) and block.get("type") in _TEXT + _IMAGE for block in content)


def flat_tools(tools: Any) -> tuple[dict[str, Any], ...]:
    """Returns OpenAI's, Anthropic's or MCP's tool schemas as a name, a description and parameters."""
    listed = unpacked(tools)
    schemas = [find(tool, "function") or tool for tool in listed] if isinstance(listed, list) else []
    return tuple(
        {
            "name": name,
            "description": as_text(find(schema, "description")),
            "parameters": unpacked(find(schema, *_PARAMETERS)) or {},
        }
        for schema in schemas
        if isinstance(name := find(schema, "name"), str)
    )


def session_of(record: Any) -> str:
    """Returns the id that a record shares with the other rows of its run."""
    return as_text(find(record, "session_id", "conversation_id", "thread_id", "run_id", "metadata.session_id"))


def id_of(record: Any) -> str:
    return session_of(record) or as_text(find(record, "instance_id", "id", "task_id"))


def as_id(value: Any) -> str:
    """Returns an id as text. A table with gaps in a column writes 7 as 7.0, which is the same id."""
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def task_id_of(record: Any) -> str:
    """Returns the id that a record shares with the other trials of its task."""
    return as_id(find(record, "task_id", "instance_id", "metadata.task_id", "metadata.instance_id"))


def verdict_of(record: Any) -> bool | None:
    return as_verdict(find(record, "success", "resolved", "report.resolved", "info.resolved", "reward"))


def as_verdict(value: Any) -> bool | None:
    """Returns the success that a value states. A number is a reward, which is a success from 1 up."""
    if isinstance(value, str):
        try:
            return as_verdict(float(value))
        except ValueError:
            return _VERDICTS.get(value.strip().lower())
    is_number = isinstance(value, int) or (isinstance(value, float) and not math.isnan(value))
    return value >= 1 if is_number else None


@dataclass(eq=False)
class _Call:
    id: str | None
    action: str
    observation: str = ""
    left_out: str | None = NO_RESULT


@dataclass
class Transcript:
    """Builds a trajectory from a log's events, in order and without the agent's reasoning.

    `history` has a digest for each event, which covers the `session` and all earlier events.
    """

    session: str = ""
    history: list[str] = field(default_factory=list)
    _instructions: list[str] = field(default_factory=list)
    _requests: list[str] = field(default_factory=list)
    _calls: list[_Call] = field(default_factory=list)
    _batch: list[_Call] = field(default_factory=list)
    _by_id: dict[str | None, _Call] = field(default_factory=dict)
    _left_out: list[str] = field(default_factory=list)
    _remarks: list[tuple[int, Literal["user", "assistant"], str]] = field(default_factory=list)
    _calling: bool = False

    def system(self, text: str) -> None:
        """Adds a system message. Once the user has spoken, these are notices and not the agent's prompt."""
        if text and not self._calls and not (self._requests and self._instructions):
            self._note("system", text)
            self._instructions.append(text)

    def user(self, text: str) -> None:
        """Adds a user's message. Those before the first action make up the request."""
        if text := users_words(text):
            self._note("user", text)
            if self._calls:
                self._remarks.append((len(self._calls), "user", text))
            else:
                self._requests.append(text)

    def reply(self, words: str = "") -> None:
        """Adds a reply with no action. `words` are what the agent said to the user."""
        self._note("reply")
        if words and self._calls:
            self._remarks.append((len(self._calls), "assistant", words))

    def call(self, call_id: str | None, action: str, hosted: bool = False) -> None:
        """Adds a call. No result in the log belongs to a `hosted` one, which the provider ran."""
        if not self._calling:
            self._batch = []
        if self._remarks and self._remarks[-1][:2] == (len(self._calls), "assistant"):
            del self._remarks[-1]  # words that lead straight to a call are reasoning
        self._note("call", call_id or "", action)
        self._calls.append(call := _Call(call_id, action))
        if not hosted:
            self._batch.append(call)
            self._by_id[call_id] = call

    def result(self, call_id: str | None, content: Any) -> None:
        text, left_out = observation_of(content)
        self._note("result", call_id or "", text)
        if call := self._answered_by(call_id):
            call.observation, call.left_out = text, left_out
        else:
            self.leave_out("a result with no call")

    def leave_out(self, reason: str) -> None:
        self._left_out.append(reason)

    @property
    def left_out(self) -> tuple[str, ...]:
        return (*(call.left_out for call in self._calls if call.left_out), *self._left_out)

    def trajectory(self, **details: Any) -> Trajectory:
        kept = [0, *itertools.accumulate(not call.left_out for call in self._calls)]
        return Trajectory(
            remarks=tuple(Remark(kept[calls], role, text) for calls, role, text in self._remarks),
            domain="text",
            turns=tuple(Transition(call.action, call.observation) for call in self._calls if not call.left_out),
            task="\n\n".join(self._requests),
            instructions="\n\n".join(self._instructions),
            **details,
        )

    def _answered_by(self, call_id: str | None) -> _Call | None:
        """Returns the call that a result answers. Ids may be missing or reused, so the latest batch comes first."""
        late = self._by_id.get(call_id) if call_id else None
        candidates = itertools.chain(
            (call for call in self._batch if (call.id or None) == (call_id or None)),
            [late] if late and late.left_out == NO_RESULT else [],
            (call for call in self._batch if not call.id or not call_id),
        )
        if (call := next(candidates, None)) and call in self._batch:
            self._batch.remove(call)
        return call

    def _note(self, kind: str, *texts: str) -> None:
        self._calling = kind == "call"
        event = "\0".join([self.history[-1] if self.history else self.session, kind, *texts])
        self.history.append(hashlib.sha256(event.encode()).hexdigest()[:24])
