"""Faults in tool calls: their schedule, their instructions for a world model, and the `perturbed` environment."""

import math
import random
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from worldloop.envs.base import Maker
from worldloop.envs.options import read_options, require, require_choice, require_kind, require_known
from worldloop.envs.pool import EnvHandle
from worldloop.envs.proxy import Wrapper, prepare_inner
from worldloop.envs.tools.base import batch_key
from worldloop.envs.tools.calls import Refused, ToolCall, error_text, read_tool_call, tools_named
from worldloop.episode import Observation, Step
from worldloop.errors import UsageError
from worldloop.reasoning.tool_calls import RESPOND, Tools, flat_tools, to_json
from worldloop.records.values import unpacked
from worldloop.text import prompt

Kind = Literal["error", "pagination", "incomplete", "batch"]

(NEXT_PAGE,) = tools_named("faults")
UNAVAILABLE = error_text(prompt("envs", "fault_unavailable"))

_MARKS: Mapping[Kind, str] = {"pagination": "next_page", "incomplete": "incomplete", "batch": "failed"}


@dataclass(frozen=True)
class Faults:
    """The rate of each fault: the chance that a call, or with `per: episode` a whole episode, draws it."""

    error: float = 0.0
    pagination: float = 0.0
    incomplete: float = 0.0
    batch: float = 0.0
    per: str = "turn"
    page_size: int = 2

    @classmethod
    def read(cls, given: Any) -> Self:
        require_kind("faults", given, dict, "rates by name, such as {error: 0.2}")
        require_known("faults", cls, given or {})
        return cls(**(given or {}))

    def __post_init__(self) -> None:
        for kind in get_args(Kind):
            require(f"faults.{kind}", getattr(self, kind), 0.0, 1.0)
        if sum(getattr(self, kind) for kind in get_args(Kind)) > 1 + 1e-9:
            raise ValueError("a call draws one fault at most, so the rates must add up to 1 or less")
        require_choice("faults.per", self.per, ("turn", "episode"))
        require("faults.page_size", self.page_size, 1, 10_000)

    def instruction(self, kind: Kind | None) -> str:
        return prompt("envs", f"fault_{kind}", count=self.page_size) if kind else ""


def is_fault_instruction(words: str) -> bool:
    return re.sub(r"\d+", "1", words) in map(Faults(page_size=1).instruction, get_args(Kind))


def with_next_page(tools: Tools) -> Tools:
    return tools if any(tool["name"] == NEXT_PAGE["name"] for tool in tools) else (*tools, NEXT_PAGE)


class Schedule:
    """One episode's faults. They depend on the task's seed alone, in a real environment and in a simulated one."""

    def __init__(self, faults: Faults, seed: int) -> None:
        self.faults, self._seed, self._calls = faults, seed, 0
        self._faulted: ToolCall | None = None

    def fault_for(self, call: ToolCall) -> Kind | None:
        """Draws the fault for the next call. Under `per: episode`, a call that is repeated at once has none."""
        if call.name in (RESPOND, NEXT_PAGE["name"]):
            return None
        self._calls += 1
        whole, kinds = self.faults.per == "episode", get_args(Kind)
        rates = [getattr(self.faults, kind) for kind in kinds]
        generator = random.Random(f"faults {self._seed} {0 if whole else self._calls}")
        (kind,) = generator.choices([*kinds, None], [*rates, max(1 - sum(rates), 0)])
        key = batch_key(call)
        fits = kind == "error" or (bool(key and len(call.arguments[key]) > 1) if kind == "batch" else key is None)
        kind = kind if fits and not (whole and call == self._faulted) else None
        self._faulted = call if kind else None
        return kind


@dataclass(frozen=True)
class Listing:
    """A result as a list of items: JSON's longest list, or else paragraphs or lines."""

    items: Sequence[Any]
    around: Mapping[str, Any] | None = None
    key: str = "items"
    separator: str = "\n"

    @classmethod
    def of(cls, result: str) -> Self:
        value = unpacked(result)
        if isinstance(value, list):
            return cls(value, {})
        if isinstance(value, dict):
            lists = {key: inner for key, inner in value.items() if isinstance(inner, list) and key != _MARKS["batch"]}
            key = max(lists, key=lambda key: len(lists[key]), default="")
            return cls(lists.get(key, ()), value, key)
        separator = "\n\n" if "\n\n" in result.strip() else "\n"
        return cls(result.strip("\n").split(separator), separator=separator)

    def showing(self, items: Sequence[Any]) -> str:
        return self.separator.join(items) if self.around is None else to_json({**self.around, self.key: items})


def marked(result: str, kind: Kind, value: Any = True) -> str:
    """Returns the result with the field that tells the agent of a fault. Plain text gets it as a last line."""
    parsed, mark = unpacked(result), {_MARKS[kind]: value}
    if isinstance(parsed, dict | list):
        return to_json({**(parsed if isinstance(parsed, dict) else {"items": parsed}), **mark})
    return f"{result}\n{to_json(mark)}"


def faults_shown(result: str) -> frozenset[Kind]:
    shown = {kind for kind, name in _MARKS.items() if re.search(rf'"{name}": ?(?:true|\[)', result)}
    return frozenset(shown | ({"error"} if prompt("envs", "fault_unavailable") in result else set()))


@dataclass(frozen=True)
class Options:
    env: str = "mcp"
    env_options: Mapping[str, Any] = field(default_factory=dict)
    faults: Mapping[str, Any] = field(default_factory=dict)


class Perturbed(Wrapper):
    """Another tool environment, with errors, pages, incomplete results and failed batches at set rates."""

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        chosen = read_options(Options, options)
        require_kind("env", chosen.env, str, "an environment's name")
        require_kind("env_options", chosen.env_options, dict, "keys with values")
        faults = Faults.read(chosen.faults)
        async with prepare_inner(chosen.env, chosen.env_options, folder, lambda env: cls(env, faults)) as make:
            yield make

    def __init__(self, inner: EnvHandle, faults: Faults) -> None:
        super().__init__(inner)
        self.faults = faults

    async def reset(self, seed: int) -> Observation:
        self._schedule = Schedule(self.faults, seed)
        self._pages: Listing | None = None
        self._withheld: tuple[ToolCall, Step] | None = None
        self._recovery: ToolCall | None = None
        self._last: ToolCall | None = None
        observation = await super().reset(seed)
        if not self.inner.env.tools:
            raise UsageError(f"faults apply to tool calls, and {self.inner.spec.label} has none")
        return observation

    def refresh(self) -> None:
        super().refresh()
        self.tools = with_next_page(flat_tools(self.tools))
        # Half of random play recovers from a fault. With none, a tenth repeats a call, and a tenth pages.
        count, usual = len(self.actions), [self._last, ToolCall(NEXT_PAGE["name"])] if self._last else []
        more = [self._recovery] * count if self._recovery else usual * math.ceil(count / 8)
        self.actions = [*self.actions, *(call.action for call in more)]

    async def step(self, action: str) -> Step:
        try:
            call = read_tool_call(action, self.tools)
        except Refused:
            return await super().step(action)
        self._recovery, self._last, kind = None, call, self._schedule.fault_for(call)
        step = self._next_page() if call.name == NEXT_PAGE["name"] else await self._faulted(call, kind)
        self.refresh()
        shown = {} if step.terminated else {"faults": bool(faults_shown(step.observation.text))}
        return replace(step, instruction=self.faults.instruction(kind), measures={**step.measures, **shown})

    async def _faulted(self, call: ToolCall, kind: Kind | None) -> Step:
        if kind == "error":
            self._recovery = call
            return Step(Observation(UNAVAILABLE))
        if kind == "batch" and (key := batch_key(call)):
            items = call.arguments[key]
            done, failed = items[: len(items) // 2], items[len(items) // 2 :]
            step = await self._played(replace(call, arguments={**call.arguments, key: done}))
            self._recovery = replace(call, arguments={**call.arguments, key: failed})
            return _with_text(step, marked(step.observation.text, kind, failed))
        step = await self._played(call)
        listing = Listing.of(step.observation.text)
        if kind == "pagination" and len(listing.items) > self.faults.page_size and not step.terminated:
            self._pages = listing
            return _with_text(step, self._next_page().observation.text)
        if kind == "incomplete" and len(listing.items) > 1 and not step.terminated:
            self._withheld, self._recovery = (call, replace(step, reward=0.0)), call
            return _with_text(step, marked(listing.showing(listing.items[: len(listing.items) // 2]), kind))
        return step

    async def _played(self, call: ToolCall) -> Step:
        """Runs a call. One that is repeated for the rest of its result is not run twice, as it may have effects."""
        withheld, self._withheld = self._withheld, None
        return withheld[1] if withheld and withheld[0] == call else await self.inner.step(call.action)

    def _next_page(self) -> Step:
        if not (listing := self._pages):
            return Step(Observation(error_text(prompt("envs", "fault_no_page"))))
        page, rest = listing.showing(listing.items[: self.faults.page_size]), listing.items[self.faults.page_size :]
        self._pages = replace(listing, items=rest) if rest else None
        self._recovery = ToolCall(NEXT_PAGE["name"]) if rest else None
        return Step(Observation(marked(page, "pagination") if rest else page))

    async def expert(self) -> str | None:  # type: ignore[override]
        own = await self.inner.expert()
        return self._recovery.action if own and self._recovery else own

    async def explain(self) -> str | None:  # type: ignore[override]
        return None if self._recovery else await self.inner.explain()


def _with_text(step: Step, text: str) -> Step:
    return replace(step, observation=Observation(text, *step.observation.media))
