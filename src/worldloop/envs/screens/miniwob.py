"""The `miniwob` environment: the pages of the MiniWoB++ package, played in Chromium."""

import asyncio
import io
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from PIL import Image

from worldloop.envs.base import Env, Maker
from worldloop.envs.options import read_options, require, require_choice, require_kind
from worldloop.envs.screens.inputs import Event, read_events
from worldloop.envs.tools.base import Splits
from worldloop.envs.tools.calls import tools_named
from worldloop.envs.tools.web.browser import open_browser
from worldloop.episode import Observation, Reference, Screenshot, Step
from worldloop.errors import EnvError, first_line
from worldloop.lazy import import_extra
from worldloop.reasoning.screen_actions import GuiCall
from worldloop.text import prompt

SIZE = (160, 210)

_SITE = "http://miniwob.test"
_WINDOW = {"width": 500, "height": 240}  # the package's own
_SEEDS = {"test": (0, 1000), "validation": (1000, 2000), "train": (2000, 50_000)}
_NOTCH = 50  # pixels
_SCRIPT = Path(__file__).with_name("miniwob.js")


@dataclass(frozen=True)
class Options:
    """The options of `miniwob`, which docs/screens.md explains."""

    tasks: str | Sequence[str] = ("click-test-2", "click-button", "click-dialog")
    view: str = "screenshot"
    tabs: int = 4
    step_seconds: float = 0.0
    browser: str | None = None
    calls: bool = False

    def __post_init__(self) -> None:
        require_kind("tasks", self.tasks or 0, str | list | tuple, "a task's name, or a list of them")
        require_choice("view", self.view, ("tree", "screenshot", "both"))
        require_kind("browser", self.browser, str, "a path")
        require("tabs", self.tabs, 1, 1000)
        require("step_seconds", self.step_seconds, 0.0, 60.0)

    @property
    def names(self) -> Sequence[str]:
        return [self.tasks] if isinstance(self.tasks, str) else self.tasks


class MiniWob(Env):
    """Do the small web tasks of MiniWoB++, with a mouse and a keyboard."""

    instructions = prompt("envs", "miniwob")
    domain = "os"
    blocking = False
    tools = tuple(tool for tool in tools_named("pyautogui") if tool["name"] not in ("DONE", "FAIL"))

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        chosen = read_options(Options, options)
        # Importing the package would load Selenium, which is not used.
        package = getattr(find_spec("miniwob"), "origin", None) or import_extra("miniwob", "miniwob").__file__
        pages = Path(package).resolve().with_name("html")
        known = sorted(page.stem for page in pages.glob("miniwob/*.html"))
        for name in chosen.names:
            require_choice("tasks", name, known)
        async with open_browser([], chosen.browser) as browser:
            yield lambda: cls(chosen, browser, pages)

    def __init__(self, options: Options, browser: Any, pages: Path) -> None:
        self.options, self._browser, self._pages, self.most_instances = options, browser, pages, options.tabs
        self._error = import_extra("playwright.async_api", "miniwob").Error
        self._open: dict[str, Any] = {}
        self._held: set[Any] = set()

    async def reset(self, seed: int) -> Observation:
        """With several tasks, the seed's remainder picks one, and its quotient is that task's own seed."""
        own_seed, index = divmod(seed, len(self.options.names))
        self._name = self.options.names[index]
        self.reference = Reference(category=self._name)
        try:
            await self._begin(own_seed)
            await self._look()
        except self._error as error:
            await self.close()
            raise EnvError(f"{self._name} did not start: {first_line(error)}") from None
        self._key = f"{self._name} {own_seed}"
        return Observation(self._seen["request"], *self._shown)

    async def step(self, action: str) -> Step:
        try:
            events, verdict = read_events(action, SIZE)
        except ValueError as error:
            return Step(Observation(f"Malformed action: {error}.", *self._shown), valid=False)
        try:
            for event in events:
                await self._play(event)
            await asyncio.sleep(self.options.step_seconds)
            await self._look()
        except self._error as error:
            raise EnvError(f"the page of {self._name} failed: {first_line(error)}") from None
        solved = bool(self._seen["done"] and self._seen["reward"] == 1)
        return Step(Observation(*self._shown), float(solved), bool(self._seen["done"] or verdict), success=solved)

    async def close(self) -> None:
        pages, self._open = self._open.values(), {}
        for page in pages:
            with suppress(Exception):  # The browser may have gone.
                await page.close()

    @property
    def actions(self) -> Sequence[str]:  # type: ignore[override]
        """A click on each element of 10 pixels or more that the page shows."""
        return [self._click(*point) for point in self._seen["points"] or [(0, 0)]]

    def expert(self) -> str | None:
        return self._click(*self._seen["target"]) if self._seen["target"] else None

    def task_key(self) -> str:
        return self._key

    def splits(self) -> Splits:
        """By seed. Finding held-out pages by their content would take ten resets for each."""
        count = len(self.options.names)
        return {split: range(start * count, stop * count) for split, (start, stop) in _SEEDS.items()}

    async def _begin(self, seed: int) -> None:
        """A page stays open from episode to episode, as in the package, unless a key or a button was left down."""
        if self._held:
            await self.close()
            self._held.clear()
        if self._name not in self._open:
            # Each has a window of its own, since a tab behind another draws only once a second.
            page = self._open[self._name] = await self._browser.new_page(viewport=_WINDOW, accept_downloads=False)
            await page.context.route(f"{_SITE}/**", self._serve)
            await page.add_init_script(path=_SCRIPT)
            await page.goto(f"{_SITE}/miniwob/{self._name}.html")
        self._page = self._open[self._name]
        await self._page.mouse.move(_WINDOW["width"] - 1, 0)
        await self._page.evaluate("seed => worldloop.begin(seed)", seed)

    async def _serve(self, route: Any) -> None:
        path = (self._pages / unquote(urlsplit(route.request.url).path).lstrip("/")).resolve()
        await (route.fulfill(path=path) if path.is_relative_to(self._pages) and path.is_file() else route.abort())

    async def _play(self, event: Event) -> None:
        mouse, keyboard, value = self._page.mouse, self._page.keyboard, event.value
        if event.kind == "move":
            await mouse.move(*value)
        elif event.kind in ("down", "up"):
            await getattr(mouse, event.kind)(button=value[0], click_count=value[1])
        elif event.kind in ("key_down", "key_up"):
            await getattr(keyboard, event.kind.removeprefix("key_"))(value.browser)
        elif event.kind == "wheel":
            await mouse.wheel(value[0] * _NOTCH, value[1] * _NOTCH)
        else:
            await (keyboard.type(value) if event.kind == "type" else asyncio.sleep(value))
        if event.kind.endswith(("down", "up")):
            pressed = value if event.kind.startswith("key") else value[0]
            (self._held.add if event.kind.endswith("down") else self._held.discard)(pressed)

    async def _look(self) -> None:
        """The screen that ends an episode is only the page's cover, so the one before it stays."""
        view = self.options.view
        self._seen = await self._page.evaluate("name => worldloop.look(name)", self._name)
        if self._seen["done"]:
            return
        self._shown: list[str | Screenshot] = [self._seen["table"]] * (view != "screenshot")
        if view != "tree":
            png = await self._page.screenshot(clip={"x": 0, "y": 0, "width": SIZE[0], "height": SIZE[1]})
            self._shown.append(Screenshot.of(Image.open(io.BytesIO(png))))

    def _click(self, x: int, y: int) -> str:
        return GuiCall("click", {"x": x, "y": y}).written(self.options.calls)
