"""A run as the log formats read it, the one form of its actions, its domain, and the import's report."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from worldloop.records.skips import Skips
from worldloop.records.values import as_text, find, unpacked
from worldloop.worldmodel.trajectory import DomainName, Trajectory, Transition

NO_RESULT = "a call with no result"
ONLY_IMAGE = "a turn seen only as an image"
DEFAULT_DURATION = 1.0  # seconds, where a log does not say how long the agent waited
SHELL_TOOLS = frozenset({"bash", "shell", "local_shell", "sh", "run", "execute_bash", "run_shell_command", "terminal"})
_THINKING_TOOLS = frozenset({"think", "sequentialthinking", "sequential_thinking"})
_LEADING_THOUGHT = re.compile(r"\A\s*<(think(?:ing)?)>.*?</\1>\s*", re.DOTALL | re.IGNORECASE)
_FILE_TOOLS = "read|write|edit|multiedit|glob|grep|apply_patch|str_replace_.*|(read|write|edit)_file|.*ipython.*"
_TOOLS: dict[DomainName, re.Pattern[str]] = {
    "swe": re.compile("|".join([*SHELL_TOOLS, _FILE_TOOLS])),
    "search": re.compile(r"(web_?|google_)?search|web_?(extractor|fetch)|browse|visit|dict_memory"),
    "web": re.compile(r"browser(_.*)?|browse_interactive|click|fill|goto|go_back|select_option|scroll"),
}
_WEB_ACTION = re.compile(r"\s*(click|fill|select_option|scroll|goto|go_back|hover|press)\(")


@dataclass(frozen=True)
class Link:
    """How a row belongs with the others of its `key`, among which the lowest `rank` comes first.

    A `part` is joined to them, unless an earlier one has its `name`. Of `version`s, the first is kept. A
    `conversation` is dropped for any other that has its key among the `earlier` ones.
    """

    kind: Literal["part", "version", "conversation"]
    key: str
    rank: int | float | str = 0
    earlier: tuple[str, ...] = ()
    name: str = ""


@dataclass(frozen=True)
class LoggedRun:
    """A trajectory that is not yet merged or scrubbed, and whose id may be empty.

    `left_out` has a reason for each thing that did not become a turn. Without `states_domain`, the domain is guessed.
    `split_value` is what the field of `--split-by` holds. `opening` is the first request of a conversation that
    began before this run.
    """

    trajectory: Trajectory
    left_out: tuple[str, ...] = ()
    link: Link | None = None
    states_domain: bool = False
    split_value: str = ""
    opening: str = ""


@dataclass
class Report(Skips):
    """What an import wrote and skipped.

    `merged` counts rows that became part of another, `masked` keys, and `replaced` personal values. `unmatched` has
    the mapped fields and the names to replace that were never found, which are often misspelt. `splits` counts
    trajectories, and `filtered` the records that `--where` left out.
    """

    trajectories: int = 0
    turns: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    domains: Counter[str] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)
    merged: int = 0
    filtered: int = 0
    masked: int = 0
    replaced: int = 0
    unmatched: list[str] = field(default_factory=list)


def tool_call(name: str, arguments: Any) -> str:
    """Returns a call as an action. Arguments that are not valid JSON are kept, since the result is about them."""
    arguments = {} if arguments in (None, "") else unpacked(arguments)
    if name.rpartition("__")[2].lower() in _THINKING_TOOLS:
        arguments = _without_text(arguments) if isinstance(arguments, dict) else {}
    return as_text({"name": name, "arguments": arguments})


def _without_text(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: "" if isinstance(value, str) else value for key, value in arguments.items()}


def shell_call(command: str) -> str:
    return tool_call("bash", {"command": command.strip("\n")})


def parse_call(action: str) -> tuple[str, Any] | None:
    """Returns the name and the arguments, if the action is a tool call."""
    call = unpacked(action)
    if isinstance(call, dict) and isinstance(call.get("name"), str) and "arguments" in call:
        return call["name"], call["arguments"]
    return None


def keystrokes(name: str, arguments: Any) -> list[dict[str, Any]] | None:
    """Returns what a call types into a terminal, if it types at all. The empty list ends the task."""
    if name == "mark_task_complete":
        return []
    typed, command, duration = (find(arguments, key) for key in ("keystrokes", "command", "duration"))
    if typed is None and name.lower() in SHELL_TOOLS and isinstance(command, str):
        typed = command + "\n"
    if not isinstance(typed, str):
        return None
    return [{"keystrokes": typed, "duration": DEFAULT_DURATION if duration is None else duration}]


def without_thought(reply: str) -> str:
    return _LEADING_THOUGHT.sub("", reply)


def guess_domain(trajectory: Trajectory) -> DomainName:
    """Returns the domain that most of the actions belong to."""
    return Counter(_domain_of(turn.action) for turn in trajectory.turns).most_common(1)[0][0]


def _domain_of(action: str) -> DomainName:
    if call := parse_call(action):
        name, arguments = call
        if find(arguments, "keystrokes") is not None:
            return "terminal"
        return next((domain for domain, tools in _TOOLS.items() if tools.fullmatch(name.lower())), "mcp")
    value = unpacked(action)
    if value == [] or find(value, "0.keystrokes") is not None:
        return "terminal"
    if find(value, "action_type") is not None:
        return "android"
    return "os" if "pyautogui." in action else "web" if _WEB_ACTION.match(action) else "text"


def in_domain(trajectory: Trajectory, domain: DomainName) -> Trajectory:
    turns = tuple(map(_typed, trajectory.turns)) if domain == "terminal" else trajectory.turns
    return replace(trajectory, domain=domain, turns=turns)


def _typed(turn: Transition) -> Transition:
    call = parse_call(turn.action)
    typed = keystrokes(*call) if call else None
    return turn if typed is None else replace(turn, action=as_text(typed))
