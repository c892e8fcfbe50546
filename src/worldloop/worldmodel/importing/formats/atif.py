"""ATIF, the Agent Trajectory Interchange Format, with the conventions of the Terminus agent."""

import re
from dataclasses import replace
from typing import Any

from worldloop.records.messages import LogModel
from worldloop.records.values import as_text, find, unpacked
from worldloop.worldmodel.importing.formats.base import Transcript, flat_tools, id_of, text_of, verdict_of
from worldloop.worldmodel.importing.formats.chat import fenced_command
from worldloop.worldmodel.importing.run import LoggedRun, keystrokes, shell_call, tool_call, without_thought
from worldloop.worldmodel.trajectory import Trajectory

_TERMINUS_REPLY = re.compile(r'"(?:analysis|plan|commands|keystrokes)"\s*:|<keystrokes|\AAnalysis:')
_TASK, _SCREEN = "\nTask Description:\n", "\nCurrent terminal state:\n"


class AtifCall(LogModel):
    tool_call_id: str | None = None
    function_name: str
    arguments: Any = None


class Result(LogModel):
    source_call_id: str | None = None
    content: Any = None


class AtifObservation(LogModel):
    results: list[Result] | None = None


class AtifStep(LogModel):
    source: str
    message: Any = None
    tool_calls: list[AtifCall] | None = None
    observation: AtifObservation | None = None


class Log(LogModel):
    steps: list[AtifStep]


def matches(record: Any) -> bool:
    return as_text(find(record, "schema_version")).startswith("ATIF") or find(record, "steps.0.source") is not None


def read(record: Any) -> LoggedRun:
    transcript = Transcript()
    for step in Log.model_validate(record).steps:
        if step.source == "system":
            transcript.system(text_of(step.message))
        elif step.source == "user":
            transcript.user(text_of(step.message))
        else:
            _add_step(step, transcript)
    tools = flat_tools(find(record, "agent.tool_definitions"))
    trajectory = transcript.trajectory(id=id_of(record), tools=tools, success=verdict_of(record), source="atif")
    return LoggedRun(_with_prompt_split(trajectory), transcript.left_out)


def _add_step(step: AtifStep, transcript: Transcript) -> None:
    calls = step.tool_calls or []
    results = [one for one in (step.observation and step.observation.results) or () if one.content is not None]
    transcript.reply()
    if len(calls) > 1 and len(results) == 1 and not results[0].source_call_id and (typed := _typed(calls)):
        transcript.call(None, typed)
    elif calls:
        for call in calls:
            transcript.call(call.tool_call_id, tool_call(call.function_name, call.arguments))
    elif results and (action := _action_in(text_of(step.message))):
        transcript.call(None, action)
    # Results that name their call go first, so that the others cannot take it.
    for result in sorted(results, key=lambda result: not result.source_call_id):
        transcript.result(result.source_call_id, result.content)


def _typed(calls: list[AtifCall]) -> str | None:
    """Returns several commands that were typed before one look at the screen as one action."""
    commands = []
    for call in calls:
        if (typed := keystrokes(call.function_name, unpacked(call.arguments))) is None:
            return None
        commands += typed
    return as_text(commands)


def _action_in(message: str) -> str | None:
    """Returns the action in a reply. Terminus writes JSON with an analysis and a plan, which are left out."""
    message = without_thought(message)
    if not _TERMINUS_REPLY.search(message):
        return shell_call(command) if (command := fenced_command(message)) else message
    reply = unpacked(message[message.find("{") : message.rfind("}") + 1])
    commands = find(reply, "commands")
    if not isinstance(commands, list):
        return None
    if not commands and not find(reply, "task_complete"):
        commands = [{"keystrokes": ""}]
    return _typed([AtifCall(function_name="bash_command", arguments=command) for command in commands])


def _with_prompt_split(trajectory: Trajectory) -> Trajectory:
    """Splits Terminus' first message into its instructions, the request and the first screen."""
    instructions, _, rest = trajectory.task.partition(_TASK)
    task, found, screen = rest.rpartition(_SCREEN)
    if trajectory.instructions or not found:
        return trajectory
    return replace(trajectory, instructions=instructions.strip(), task=task.strip(), initial_state=screen.strip())
