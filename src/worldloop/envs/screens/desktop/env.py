"""The `desktop` environment, and its state for the WorldModeling Reward."""

import json
import logging
import random
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worldloop.envs.base import Env, Maker
from worldloop.envs.options import read_options, require, require_choice, require_kind
from worldloop.envs.sandbox import Limits, require_sandbox
from worldloop.envs.screens.desktop.session import Screen, Session, one_line, require_programs
from worldloop.envs.screens.desktop.tasks import Click, DesktopTask, generated
from worldloop.envs.screens.inputs import read_events
from worldloop.envs.tools.base import Splits
from worldloop.envs.tools.calls import tools_named
from worldloop.envs.tools.tasks import read_tasks, splits_of
from worldloop.episode import Observation, Reference, Representation, Screenshot, State, Step
from worldloop.reasoning.screen_actions import GuiCall, read_calls
from worldloop.text import prompt

log = logging.getLogger(__name__)

_GENERATED_TASKS = 3000
_MAX_FACT = 200  # characters
_FACT = re.compile(r"""\b(window|focus|content)["']?\s*[:=]\s*("(?:[^"\\]|\\.)*")""")


@dataclass(frozen=True)
class Options:
    """The options of `desktop`, which docs/screens.md explains."""

    view: str = "screenshot"
    table: str = "compact"
    tasks: str | None = None
    width: int = 1280
    height: int = 720
    desktops: int = 8
    step_seconds: float = 5.0
    memory_mb: int = 2048
    mounts: Sequence[str] = ()
    calls: bool = False

    def __post_init__(self) -> None:
        require_choice("view", self.view, ("tree", "screenshot", "both"))
        require_choice("table", self.table, ("compact", "full"))
        require_kind("tasks", self.tasks, str, "a path")
        require_kind("mounts", self.mounts, list | tuple, "a list of paths")
        for name in ("width", "height"):
            require(name, getattr(self, name), 320, 3840)
        require("desktops", self.desktops, 1, 1000)
        require("step_seconds", self.step_seconds, 0.1, 120.0)
        require("memory_mb", self.memory_mb, 1024, 2**20)

    @property
    def limits(self) -> Limits:
        return Limits(self.memory_mb, cpu_seconds=600, processes=256, disk_mb=64)


@dataclass(frozen=True)
class DesktopState(State):
    """The title of the `window` in front, the tag of the element with the `focus`, and the window's `content`."""

    facts: Mapping[str, str]

    @classmethod
    def of(cls, screen: Screen) -> "DesktopState":
        """The content is the text that is being edited, or else what is selected, or else the first text shown."""
        focused = [one for one in screen.elements if one.focused]
        shown = [
            *(one.text for one in focused if one.editable),
            *(one.label for one in reversed(screen.elements) if one.selected),
            *(one.text for one in screen.elements if one.tag == "text"),
        ]
        facts = {"window": screen.window, "focus": focused[-1].tag if focused else "", "content": next(iter(shown), "")}
        return cls({name: " ".join(fact.split())[-_MAX_FACT:].strip() for name, fact in facts.items()})

    def describe(self, representation: Representation) -> str:
        if representation == "structured":
            return json.dumps(self.facts, ensure_ascii=False)
        return ", ".join(f"{name}: {json.dumps(fact, ensure_ascii=False)}" for name, fact in self.facts.items())

    def score(self, statement: str, representation: Representation) -> float:
        """The share of the facts that are stated rightly. One that is stated in two ways is wrong."""
        stated = _FACT.findall(statement)
        right = [
            {value for key, value in stated if key == name} == {json.dumps(fact, ensure_ascii=False)}
            for name, fact in self.facts.items()
        ]
        return sum(right) / len(right)

    def guide(self, representation: Representation) -> str:
        example = DesktopState({"window": "TITLE", "focus": "TAG", "content": "TEXT"})
        return prompt("envs", "desktop_state", example=example.describe(representation))


class Desktop(Env):
    """Use an editor, a file manager and a calculator, on a real X desktop inside a sandbox."""

    instructions = prompt("envs", "desktop")
    max_turns = 15
    domain = "os"
    tools = tools_named("pyautogui")

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        chosen = read_options(Options, options)
        tasks = read_tasks(chosen.tasks, DesktopTask) if chosen.tasks else [*map(generated, range(_GENERATED_TASKS))]
        require_sandbox(chosen.limits, tuple(chosen.mounts))
        require_programs(sorted({command[0] for task in tasks for command in task.launch}))
        splits = splits_of(tasks)
        yield lambda: cls(chosen, tasks, splits)

    def __init__(self, options: Options, tasks: Sequence[DesktopTask], splits: Splits) -> None:
        self.options, self._tasks, self._splits, self.most_instances = options, tasks, splits, options.desktops
        self._size, self._sees = (options.width, options.height), options.view != "tree"
        self._session: Session | None = None

    def reset(self, seed: int) -> Observation:
        self.close()
        task = self.task = self._tasks[seed % len(self._tasks)]
        self.reference, self._plan = Reference(category=task.category), list(task.solution or ())
        self._random, self._follows_plan = random.Random(seed), True
        self._session = Session(task.files, self._size, self.options.limits, self.options.mounts)
        self._look(self._session.launch(task.launch, self._sees))
        return Observation(task.request, *self._shown)

    def step(self, action: str) -> Step:
        assert self._session
        try:
            events, verdict = read_events(action, self._size)
        except ValueError as error:
            return Step(Observation(f"Malformed action: {one_line(str(error))}.", *self._shown), valid=False)
        self._follows_plan &= (is_planned := action == self.expert())
        step = self._plan.pop(0) if self._plan and is_planned else None
        if self._follows_plan and isinstance(step, Click) and not step.click.find(self.screen):
            log.warning('the solution of "%s" clicks %s, which the screen does not have', self.task.request, step.click)
        if events:
            self._look(self._session.play(events, self._sees, self.options.step_seconds))
        if not verdict:
            return Step(Observation(*self._shown))
        files, task = self._session.sandbox.files(), self.task
        failed = [number for number, check in enumerate(task.checks, start=1) if not check.holds(files, self.screen)]
        solved = task.infeasible if verdict == "FAIL" else not (task.infeasible or failed)
        if self._follows_plan and not solved and failed:
            log.warning('after the solution of "%s", its check number %d does not hold', task.request, failed[0])
        self.close()
        return Step(Observation(*self._shown), float(solved), terminated=True, success=solved)

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()

    @property
    def actions(self) -> Sequence[str]:  # type: ignore[override]
        """Clicks on some of the elements, some keys, a word of the request, and the end."""
        elements = self._random.sample(self.screen.elements, min(len(self.screen.elements), 8))
        keys = (["enter"], ["esc"], ["backspace"], ["ctrl", "a"], ["ctrl", "s"], ["ctrl", "end"], ["f2"])
        calls = [
            *(_click(element.centre) for element in elements),
            *(GuiCall("hotkey", {"keys": one}) for one in self._random.sample(keys, 3)),
            GuiCall("write", {"message": self._random.choice(self.task.request.split()).strip('".,')}),
            GuiCall("DONE"),
        ]
        return [call.written(self.options.calls) for call in calls]

    def expert(self) -> str | None:
        if self.task.solution is None:
            return None
        step = self._plan[0] if self._plan else "FAIL" if self.task.infeasible else "DONE"
        if isinstance(step, Click):
            element = step.click.find(self.screen)
            return (_click(element.centre) if element else GuiCall("DONE")).written(self.options.calls)
        return read_calls(step)[0].written(as_tool_call=True) if self.options.calls else step

    def state(self) -> State:
        return DesktopState.of(self.screen)

    def initial_state(self) -> str:
        return self.screen.table(self.options.table)

    def task_key(self) -> str:
        return self.task.name

    def splits(self) -> Splits:
        return self._splits

    def _look(self, screen: Screen) -> None:
        assert self._session
        self.screen = screen.model_copy(update={"pixels": None})
        self._shown: list[str | Screenshot] = [screen.table(self.options.table)] * (self.options.view != "screenshot")
        self._shown += [self._session.screenshot(screen)] if self._sees else []


def _click(point: tuple[int, int]) -> GuiCall:
    return GuiCall("click", {"x": point[0], "y": point[1]})
