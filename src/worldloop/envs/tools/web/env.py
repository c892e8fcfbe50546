"""The `web` environment."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from worldloop.envs.base import Maker
from worldloop.envs.options import read_options, require, require_choice, require_kind
from worldloop.envs.tools.base import Splits, ToolEnv, ToolPlan, graded
from worldloop.envs.tools.calls import Refused, ToolCall, respond_with, tools_named
from worldloop.envs.tools.tasks import read_tasks, splits_of
from worldloop.envs.tools.web.browser import Tab, open_browser, origin_of
from worldloop.envs.tools.web.shop import HOME, Shop, WebTask
from worldloop.episode import Observation, Screenshot, Step
from worldloop.errors import EnvError, UsageError
from worldloop.text import prompt

_SHOP_TASKS = 2000


@dataclass(frozen=True)
class Options:
    """The options of `web`, which docs/tool-environments.md explains."""

    view: str = "tree"
    origins: Sequence[str] = ()
    tasks: str | None = None
    tabs: int | None = None
    width: int = 640
    height: int = 480
    step_seconds: float = 10.0
    browser: str | None = None
    points: bool = False

    def __post_init__(self) -> None:
        require_choice("view", self.view, ("tree", "screenshot", "both"))
        require_kind("origins", self.origins, list | tuple, "a list, such as [http://localhost:3000]")
        for name in ("tasks", "browser"):
            require_kind(name, getattr(self, name), str, "a path")
        require("tabs", 1 if self.tabs is None else self.tabs, 1, 1000)
        for name in ("width", "height"):
            require(name, getattr(self, name), 100, 4096)
        require("step_seconds", self.step_seconds, 0.1, 240.0)
        if bool(self.origins) != bool(self.tasks):
            raise ValueError("a site of your own needs both origins and tasks")
        for origin in self.origins:
            if not origin_of(str(origin)) or origin.rstrip("/").count("/") != 2:
                raise ValueError("each of origins must be a scheme, a host and any port, as http://localhost:3000 is")


class Web(ToolEnv):
    """Do tasks in Chromium, seen as an accessibility tree or a screenshot: in a small shop, or on your own site."""

    instructions = prompt("envs", "web")
    max_turns = 15
    domain = "web"
    task: WebTask
    tools = tools_named("web")
    strategy = None

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        chosen = read_options(Options, options)
        origins = [str(origin_of(origin)) for origin in chosen.origins]
        tasks = (
            read_tasks(chosen.tasks, WebTask)
            if chosen.tasks
            else [Shop(seed).make_task() for seed in range(_SHOP_TASKS)]
        )
        for task in (task for task in tasks if origins and task.url and origin_of(task.url) not in origins):
            raise UsageError(f'the task "{task.request[:60]}" starts outside the origins; list its origin')
        # An id may be a role and a name, which the schema does not know.
        splits = splits_of([task.checked_against(cls.tools, by_schema=False) for task in tasks])
        async with open_browser(origins, chosen.browser) as browser:
            yield lambda: cls(chosen, browser, tasks, splits)

    def __init__(self, options: Options, browser: Any, tasks: Sequence[WebTask], splits: Splits) -> None:
        self.options, self._browser, self._tasks, self._splits = options, browser, tasks, splits
        # Episodes on an external site may share its state.
        self.most_instances = options.tabs or (1 if options.origins else 4)
        self._tab: Tab | None = None
        if options.points:
            self.tools = [*self.tools, *tools_named("web_points")]
            self.instructions += " " + prompt("envs", "web_points")

    async def reset(self, seed: int) -> Observation:
        await self.close()
        options, number = self.options, seed % len(self._tasks)
        task = self.task = self._tasks[number]
        origins, site = options.origins or [HOME], None if options.origins else Shop(number).page
        allowed, size = [str(origin_of(origin)) for origin in origins], (options.width, options.height)
        self.tab = self._tab = await Tab.open(self._browser, allowed, size, options.step_seconds, site)
        self.reference, self._plan = task.reference, ToolPlan([one.call for one in task.solution or ()])
        for call in (ToolCall("goto", {"url": task.url or origins[0]}), *(one.call for one in task.setup)):
            if (page := await self._after(self._with_id(call))).startswith("Error: "):
                raise EnvError(f"the task's first page did not open. {page.splitlines()[0]}")
        self._first_page = page
        return Observation(task.request, *(await self._seen(page)).parts)

    async def call(self, call: ToolCall) -> Observation:
        if self._plan.left and _same(call, self._with_id(self._plan.left[0])):
            self._plan.note(self._plan.left[0])
        return await self._seen(await self._after(call))

    async def grade(self, answer: str) -> Step:
        async def page_after(call: ToolCall) -> str:
            return await self._after(self._with_id(call)) + "\n"

        return graded(await self.task.is_done(answer, page_after))

    async def close(self) -> None:
        tab, self._tab = self._tab, None
        if tab:
            await tab.close()

    @property
    def actions(self) -> Sequence[str]:  # type: ignore[override]
        elements = enumerate(self._tab.tree.elements if self._tab else (), start=1)
        clicks = [
            ToolCall("click", {"id": number}) for number, element in elements if element.role in ("link", "button")
        ]
        return [call.action for call in (*clicks, *map(self._with_id, self._plan.left[:1]), ToolCall("go_back"))]

    def expert(self) -> str | None:
        if self.task.solution is None:
            return None
        return self._with_id(
            (self._plan.left or [respond_with(self.task.answer or prompt("envs", "tools_done"))])[0]
        ).action

    def initial_state(self) -> str:
        return f"{self.task.state}\n\n{self._first_page}".strip()

    async def _after(self, call: ToolCall) -> str:
        """Makes a call and returns the page, under an error line if the call failed."""
        try:
            await self.tab.act(call)
        except Refused as refusal:
            return f"Error: {refusal}\n{await self.tab.look()}"
        return await self.tab.look()

    async def _seen(self, page: str) -> Observation:
        view = self.options.view
        text = page[: page.index("\n", page.index("\nTitle: ") + 1)] if view == "screenshot" else page
        return Observation(text, *([] if view == "tree" else [Screenshot.of(await self.tab.screenshot())]))

    def _with_id(self, call: ToolCall) -> ToolCall:
        """Returns the call with an element's number in place of its role and name, if the page has that element."""
        for number, element in enumerate(self.tab.tree.elements, start=1):
            if call.arguments.get("id") == f"{element.role} {element.name}":
                return replace(call, arguments={**call.arguments, "id": number})
        return call


def _same(one: ToolCall, other: ToolCall) -> bool:
    return (one.name, *map(str, one.arguments.values())) == (other.name, *map(str, other.arguments.values()))
