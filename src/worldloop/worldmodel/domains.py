"""What sets the domains apart: their prompts, their syntax, and which part of an observation counts."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any

from worldloop.envs.screens.android.device import Action
from worldloop.envs.terminal.env import read_keys
from worldloop.envs.tools.calls import Refused, read_tool_call, tools_named
from worldloop.errors import UsageError, suggest
from worldloop.reasoning.screen_actions import calls_if_any
from worldloop.records.values import unpacked
from worldloop.worldmodel.trajectory import DomainName

_PROMPT = re.compile(r"(?:\(\S{1,40}\) )?[\w.-]{1,40}@[\w.-]{1,80}:[^\n$#]{0,200}[$#](?: .*)?$|^\$(?: .*)?$")


@dataclass(frozen=True)
class Domain:
    """A kind of environment. `marks` are patterns of its syntax. With `screen`, an observation is a whole state."""

    name: DomainName
    fence: str
    marks: tuple[str, ...] = ()
    screen: bool = False

    @cached_property
    def _sections(self) -> list[tuple[str, str]]:
        text = files(__package__).joinpath("prompts", "domains", f"{self.name}.md").read_text(encoding="utf-8")
        return [(title, body.strip()) for title, body in re.findall(r"^## (\w+)\n([^#]*)", text, re.MULTILINE)]

    def texts(self, section: str) -> list[str]:
        """Returns its prompt sections with that title: `System`, which has several, `Actions` or `Rubric`."""
        return [body for title, body in self._sections if title == section]

    def format_action(self, action: str) -> str:
        """Returns an agent's action in the form that the domain's world models read."""
        return action

    def is_own(self, action: str) -> bool:
        """Whether the action is well formed in a language of the domain's own, which no tool's schema describes."""
        return False

    def ends(self, action: str) -> bool:
        """Whether such an action ends the episode."""
        return False

    def output(self, action: str, observation: str) -> str:
        """Returns the part of an observation that the action does not give away."""
        return observation

    def has_valid_syntax(self, prediction: str, truth: str) -> bool:
        """Whether it has each of the domain's marks that the truth has, and is the same kind of JSON if that is."""
        if any(_has(mark, truth) and not _has(mark, prediction) for mark in self.marks):
            return False
        expected, found = as_json(truth), as_json(prediction)
        if isinstance(expected, dict) and isinstance(found, dict):
            return not expected or bool(expected.keys() & found.keys())
        return expected is None or type(expected) is type(found)


class _Terminal(Domain):
    def format_action(self, action: str) -> str:
        """Turns a bare command or a tool call into a list of keystrokes. A malformed action is unchanged."""
        try:
            return json.dumps([asdict(keys) for keys in read_keys(action)], ensure_ascii=False)
        except ValueError:
            return action

    def output(self, action: str, observation: str) -> str:
        """Returns the screen without its prompts, and without the commands that are echoed after them."""
        typed = {f"> {line}".rstrip() for text in strings_in(action) for line in text.splitlines()}
        lines = [(_PROMPT.sub("", line), line) for line in map(str.rstrip, observation.splitlines())]
        return "\n".join(rest for rest, line in lines if (rest or not line) and line not in typed).strip("\n")


class _Web(Domain):
    def format_action(self, action: str) -> str:
        """Turns a tool call into the form `click(3)`. A malformed action is unchanged."""
        tools = tools_named("web")
        try:
            call = read_tool_call(action, tools)
        except Refused:
            return action
        order = next((tool["parameters"]["properties"] for tool in tools if tool["name"] == call.name), call.arguments)
        return f"{call.name}({', '.join(json.dumps(call.arguments[key], ensure_ascii=False) for key in order)})"


class _Desktop(Domain):
    def format_action(self, action: str) -> str:
        """Turns a tool call into code, and gives code one spelling. A malformed action is unchanged."""
        return "; ".join(call.code for call in calls_if_any(action)) or action

    def is_own(self, action: str) -> bool:
        return bool(calls_if_any(action))

    def ends(self, action: str) -> bool:
        return any(call.name in ("DONE", "FAIL") for call in calls_if_any(action))


class _Android(Domain):
    def format_action(self, action: str) -> str:
        """Turns a tool call into AndroidWorld's JSON. A malformed action is unchanged."""
        return json.dumps(read.model_dump(exclude_none=True)) if (read := _android_action(action)) else action

    def is_own(self, action: str) -> bool:
        return _android_action(action) is not None

    def ends(self, action: str) -> bool:
        return (read := _android_action(action)) is not None and read.action_type in ("status", "answer")


def _android_action(action: str) -> Action | None:
    try:
        return Action.read(action)
    except ValueError:
        return None


DOMAINS: Mapping[str, Domain] = {
    domain.name: domain
    for domain in (
        Domain("mcp", "json"),
        Domain("search", "json", (r"https?://\S", r"(?i)\btitle\W{0,3}:", r"(?i)\bsnippet\W{0,3}:", r"^#{1,6} \S")),
        _Terminal(
            "terminal", "json", (r"@[\w.-]{1,80}:[^\n$#]{0,200}[$#] \S", r"@[\w.-]{1,80}:[^\n$#]{0,200}[$#] ?\Z")
        ),
        Domain("swe", "json", (r"(?i)(?:exit|return) ?code\W{0,4}-?\d", r"^ *\d+[:\t→]", r"^\[File: ")),
        _Web("web", "python", (r"https?://\S", r"RootWebArea", r"^[ \t]*\[\w+\] \w"), screen=True),
        _Desktop(
            "os", "python", (r"<[\w:.-]+ [\w:.-]+=.*>", r"^\S[^\t\n]*\t[^\t\n]*\t", r"\(\d+, ?\d+\)"), screen=True
        ),
        _Android("android", "json", (r"^\W{0,2}(?:UI element )?\d+\W", r"(?i)bounds|bbox"), screen=True),
        Domain("text", ""),
    )
}


def domain_named(name: str) -> Domain:
    if name not in DOMAINS:
        raise UsageError(f'unknown domain "{name}"; {suggest(name, DOMAINS)}')
    return DOMAINS[name]


def as_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Returns the object or list that the text holds as JSON, or None."""
    return None if isinstance(value := unpacked(text), str) else value


def leaves(value: Any) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Yields each scalar or empty container in a JSON value, with its path, and with keys in sorted order."""
    pending: list[tuple[tuple[str | int, ...], Any]] = [((), value)]
    while pending:
        path, node = pending.pop()
        if node and isinstance(node, dict | list):
            children = sorted(node.items()) if isinstance(node, dict) else list(enumerate(node))
            pending += [((*path, key), child) for key, child in reversed(children)]
        else:
            yield path, node


def strings_in(text: str) -> list[str]:
    """Returns the strings in JSON text, with their escapes undone. Any other text is returned as it is."""
    value = as_json(text)
    return [text] if value is None else [leaf for _, leaf in leaves(value) if isinstance(leaf, str)]


def _has(mark: str, text: str) -> bool:
    return re.search(mark, text, re.MULTILINE) is not None
