"""The `android` environment, and its tasks."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from worldloop.envs.base import Env, Maker
from worldloop.envs.options import read_options, require, require_choice, require_kind
from worldloop.envs.screens.android.device import Action, Device, commands_of
from worldloop.envs.tools.base import Splits
from worldloop.envs.tools.calls import ToolCall, tools_named
from worldloop.envs.tools.tasks import ListedTask, StrictModel, read_tasks, says, splits_of
from worldloop.episode import Observation, Reference, Screenshot, Step
from worldloop.text import prompt


@dataclass(frozen=True)
class Options:
    """The options of `android`, which docs/screens.md explains."""

    device: str = ""
    tasks: str = ""
    view: str = "tree"
    apps: Mapping[str, str] = field(default_factory=dict)
    adb: str = "adb"
    equal_reads: int = 3
    read_seconds: float = 0.5
    step_seconds: float = 6.0
    calls: bool = False

    def __post_init__(self) -> None:
        for name in ("device", "tasks", "adb"):
            require_kind(name, getattr(self, name), str, "text, in quotes if it looks like a number")
        if not self.device:
            raise ValueError("name the device that the agent may use, as in device=emulator-5554; none is ever picked")
        if not self.tasks:
            raise ValueError("give it a file of tasks, as in tasks=tasks.jsonl")
        require_choice("view", self.view, ("tree", "screenshot", "both"))
        require_kind("apps", self.apps, dict, "packages by name, such as {Clock: com.google.android.deskclock}")
        require("equal_reads", self.equal_reads, 1, 10)
        require("read_seconds", self.read_seconds, 0.0, 10.0)
        require("step_seconds", self.step_seconds, 0.0, 120.0)


class Check(StrictModel):
    """What must hold at the end: of the output of a `shell` command, or that an `element` with this text is shown."""

    shell: str | None = None
    equals: str | None = None
    contains: str | None = None
    element: str | None = None

    @model_validator(mode="after")
    def _has_one_subject(self) -> Self:
        expects = self.equals is not None or bool(self.contains)
        if (self.shell is None) == (self.element is None) or expects != (self.element is None):
            raise ValueError("a check needs shell with equals or contains, or else only element")
        return self


class AndroidTask(ListedTask):
    """`setup` has shell commands. An action of the `solution` may name its target's text as `element`."""

    setup: Sequence[str] = ()
    checks: Sequence[Check] = ()
    answer: str = ""
    wrong: Sequence[str] = ()
    infeasible: bool = False
    solution: Sequence[dict[str, Any]] | None = None
    category: str | None = None

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        if not (self.checks or self.answer or self.infeasible):
            raise ValueError("it needs checks or an answer, or else infeasible: true")
        for step in self.solution or ():
            Action.read(json.dumps({key: value for key, value in step.items() if key != "element"}))
        return self


class Android(Env):
    """Do your tasks on an Android device or emulator that you name, over adb."""

    max_turns = 20
    domain = "android"
    tools = tools_named("android")
    most_instances = 1

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        chosen = read_options(Options, options)
        tasks, device = read_tasks(chosen.tasks, AndroidTask), Device(chosen.adb, chosen.device)
        yield lambda: cls(chosen, device, tasks)

    def __init__(self, options: Options, device: Device, tasks: Sequence[AndroidTask]) -> None:
        self.options, self._device, self._tasks = options, device, tasks
        self.instructions = prompt("envs", "android", apps=", ".join(options.apps) or "a package's name")

    def reset(self, seed: int) -> Observation:
        task = self.task = self._tasks[seed % len(self._tasks)]
        self.reference, self._plan = Reference(task.answer, category=task.category), list(task.solution or ())
        for command in ("input keyevent 3", *task.setup):
            self._device.shell(command)
        self._look()
        return Observation(task.request, *self._shown)

    def step(self, action: str) -> Step:
        try:
            read = Action.read(action)
            commands = commands_of(read, self.screen, self._size, self.options.apps)
        except ValueError as error:
            return Step(Observation(f"Malformed action: {error}.", *self._shown), valid=False)
        if self._plan and action == self.expert():
            del self._plan[0]
        if read.action_type in ("status", "answer"):
            solved = self._is_solved(read)
            return Step(Observation(*self._shown), float(solved), terminated=True, success=solved)
        self._device.play(commands)
        self._look()
        return Step(Observation(*self._shown))

    @property
    def actions(self) -> Sequence[str]:  # type: ignore[override]
        clickable = [at for at, element in enumerate(self.screen.elements) if element.get("is_clickable")]
        steps: list[dict[str, Any]] = [
            *({"action_type": "click", "index": index} for index in clickable),
            *({"action_type": "scroll", "direction": way} for way in ("up", "down")),
            {"action_type": "navigate_back"},
            {"action_type": "status", "goal_status": "complete"},
        ]
        return [self._written(step) for step in steps]

    def expert(self) -> str | None:
        if (task := self.task).solution is None:
            return None
        status = {"action_type": "status", "goal_status": "infeasible" if task.infeasible else "complete"}
        last = {"action_type": "answer", "text": task.answer} if task.answer else status
        step: dict[str, Any] = dict(self._plan[0] if self._plan else last)
        if "element" not in step:
            return self._written(step)
        if (index := self.screen.index_of(step.pop("element"))) is None:
            return self._written(last)
        return self._written(step | {"index": index})

    def initial_state(self) -> str:
        return self.screen.text

    def task_key(self) -> str:
        return self.task.name

    def splits(self) -> Splits:
        return splits_of(self._tasks)

    def _look(self) -> None:
        options = self.options
        self.screen = self._device.look(options.equal_reads, options.read_seconds, options.step_seconds)
        images = [self._device.screenshot()] if options.view != "tree" else []
        self._size = images[0].size if images else self.screen.size
        self._shown: list[str | Screenshot] = [*[self.screen.text] * (options.view != "screenshot"), *images]

    def _is_solved(self, last: Action) -> bool:
        task = self.task
        if task.infeasible or last.goal_status == "infeasible":
            return task.infeasible and last.goal_status == "infeasible"
        return says(last.text or "", task.answer, task.wrong) and all(map(self._holds, task.checks))

    def _holds(self, check: Check) -> bool:
        if check.shell is None:
            return self.screen.index_of(check.element or "") is not None
        output = self._device.shell(check.shell, must_succeed=False).strip()
        return (check.contains or "") in output and check.equals in (None, output)

    def _written(self, step: dict[str, Any]) -> str:
        """An agent that sees no list of elements is shown points, since it could not know an index."""
        if self.options.view == "screenshot" and "index" in step and step["action_type"] != "scroll":
            point = self.screen.target_of(Action(**step), self._size) or ()
            step = {key: value for key, value in step.items() if key != "index"} | dict(zip("xy", point, strict=True))
        arguments = {key: value for key, value in step.items() if key != "action_type"}
        return ToolCall(step["action_type"], arguments).action if self.options.calls else json.dumps(step)
