"""AgentWorldBench's rows. Each holds the start of a trajectory, already written as a world model's messages."""

import re
from dataclasses import dataclass
from typing import Any, cast, get_args

from worldloop.reasoning.strategies import INSTRUCTION_LABEL, without_label
from worldloop.records.messages import LogModel
from worldloop.records.skips import Unusable
from worldloop.records.values import find
from worldloop.worldmodel.importing.run import NO_RESULT, Link, LoggedRun
from worldloop.worldmodel.trajectory import DomainName, Trajectory, Transition

_FENCED_ACTION = re.compile(r"^\*\*Action:\*\*\s*(`{3,})[^\n]*\n(?P<action>.*)^\1[ \t\r]*$", re.DOTALL | re.MULTILINE)
_BARE_ACTION = re.compile(r"^\*\*Action:\*\*\s*(?P<action>.*?)(?:\n\n|\Z)", re.DOTALL | re.MULTILINE)


class Row(LogModel):
    task: str
    id: str
    system_str: str = ""
    prompt: list[str]
    response: list[str]


@dataclass(frozen=True)
class ActionMessage:
    task: str
    state: str
    action: str
    instruction: str = ""


def matches(record: Any) -> bool:
    return find(record, "prompt") is not None and find(record, "system_str", "turn_idx") is not None


def read(record: Any) -> LoggedRun:
    row = Row.model_validate(record)
    domain = row.task.rpartition("/")[2].lower()
    known = domain in get_args(DomainName)
    messages = [read_message(prompt) for prompt in row.prompt]
    turns = tuple(
        Transition(message.action, without_label(response), message.state, instruction=message.instruction)
        for message, response in zip(messages, row.response, strict=False)
    )
    trajectory = Trajectory(
        f"{domain}-{row.id}",
        cast(DomainName, domain) if known else "text",
        turns,
        task=messages[0].task if messages else "",
        system=row.system_str,
        split="test",
        source="agentworldbench",
    )
    link = Link("version", ascii((row.task, row.id)), rank=-len(turns))
    return LoggedRun(trajectory, (NO_RESULT,) * (len(messages) - len(turns)), link, states_domain=known)


def read_message(message: str) -> ActionMessage:
    """Parses the message that sends an action. The action may hold fences of its own."""
    found = _FENCED_ACTION.search(message) or _BARE_ACTION.search(message)
    if not found:
        raise Unusable("a prompt with no **Action:** section")
    before, _, instruction = message[: found.start()].partition(INSTRUCTION_LABEL)
    heading, _, state = before.partition("**Current State:**")
    task = heading.partition("**Task Instruction:**")[2]
    return ActionMessage(
        task.strip(), state.lstrip(" ").strip("\r\n"), found["action"].rstrip("\r\n"), instruction.strip()
    )
