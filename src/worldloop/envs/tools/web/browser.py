"""Drives Chromium through Playwright: a network of listed origins only, an episode's windows, and their pages."""

import asyncio
import io
import os
import re
import shutil
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urljoin, urlsplit

from PIL import Image, ImageDraw

from worldloop.envs.tools.base import truncate
from worldloop.envs.tools.calls import Refused, ToolCall
from worldloop.errors import EnvError, UsageError, first_line
from worldloop.lazy import import_extra
from worldloop.records.values import find

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_PORTS = {"http": 80, "https": 443}
# QUIC and WebRTC would go round a proxy.
_FLAGS = (
    "--disable-quic",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
)
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\nThis origin is not allowed."

MAX_WINDOWS = 8

_LATE = "the new page did not open in time"

_ACTIONABLE = frozenset(
    {"link", "button", "textbox", "searchbox", "combobox", "listbox", "checkbox", "radio", "switch", "spinbutton"}
    | {"slider", "tab", "menuitem", "treeitem", "DisclosureTriangle"}
)
_SILENT = ("InlineTextBox", "LineBreak", "ListMarker")
_STATES = ("checked", "selected", "expanded", "disabled")
_MAX_INDENT = 12
MAX_TREE_CHARACTERS = 20_000
_MARK = "data-worldloop-target"
_MARKING = f"function (mark) {{ this.setAttribute('{_MARK}', mark) }}"
Site = Callable[[str, str], str]
"""From a URL and a form's body to a page, with no socket."""


def origin_of(url: str) -> str | None:
    """Returns an origin such as `https://example.com:443`, or None for anything but a plain web address."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or _PORTS[parts.scheme]
    except (ValueError, KeyError):
        return None
    if (
        parts.scheme not in _PORTS
        or re.search(r"[@\\\s]", parts.netloc)
        or not re.fullmatch(r"\w[\w.-]*|[0-9a-f:]+", host, re.ASCII)
    ):
        return None
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}"


@asynccontextmanager
async def open_browser(origins: Sequence[str], executable: str | None) -> AsyncIterator[Any]:
    """Launches Chromium with a proxy that refuses all but `origins`. Unlike routes, that covers redirects."""
    playwright = import_extra("playwright.async_api", "web")
    sockets = [origin.replace("http", "ws", 1) for origin in origins]
    async with AsyncExitStack() as opened:
        proxy = await asyncio.start_server(_refuse, "127.0.0.1", 0)
        opened.callback(proxy.close)
        driver = await opened.enter_async_context(playwright.async_playwright())
        try:
            browser = await driver.chromium.launch(
                executable_path=executable or next(filter(None, map(shutil.which, _NAMES)), None),
                chromium_sandbox=hasattr(os, "geteuid") and os.geteuid() != 0,  # it has none for root
                handle_sigint=False,
                args=[
                    f"--proxy-server=http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}",
                    f"--proxy-bypass-list={';'.join(['<-loopback>', *origins, *sockets])}",
                    "--disable-partial-raster",  # with which an edge's pixels depend on what was drawn before
                    *_FLAGS,
                ],
            )
        except playwright.Error as error:
            raise UsageError(
                f"Chromium did not start ({first_line(error)}).\n"
                "Install it (apt install chromium, or playwright install chromium), or give its path as browser"
            ) from None
        try:
            yield browser
        finally:
            with suppress(Exception):  # Ctrl-C may have reached it first.
                await browser.close()


async def _refuse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, TimeoutError, asyncio.CancelledError):
        await asyncio.wait_for(reader.read(65536), 5)
        writer.write(_REFUSAL)
    writer.close()


@dataclass(frozen=True)
class Window:
    page: Any
    inspector: Any
    first_entry: int
    """Of its history. The episode's first window has a blank page before that."""


class Windows:
    """The pages of one episode. The agent sees the newest, and those that opened it wait behind.

    Playwright reports a new page only once its server answers, so Chromium's own events count the requests.
    """

    def __init__(self, context: Any, seconds: float) -> None:
        self.context, self._seconds = context, seconds
        self._error = import_extra("playwright.async_api", "web").Error
        self._stack: list[Window] = []
        self._requests = 0
        self._opened = asyncio.Queue[Any]()

    async def open_first(self) -> None:
        await self._show(await self.context.new_page(), first_entry=1)
        self.context.on("page", lambda page: self._opened.put_nowait(page))

    @property
    def shown(self) -> Window:
        return self._stack[-1]

    async def leave(self) -> bool:
        """Closes the shown window for the one that opened it. False if there is none."""
        if left := len(self._stack) > 1:
            await self._stack.pop().page.close()
            with suppress(self._error):  # It may have closed too.
                await self.shown.page.bring_to_front()
        return left

    async def leave_if_closed(self, error: Any) -> bool:
        """Leaves the shown window if `error` says that it closed itself, as it may at any time."""
        return _is_closed(error) and await self.leave()

    async def follow_new(self) -> None:
        """Shows the last page that was asked for, and closes any other."""
        if not (pages := await self._arrivals()):
            return
        *others, page = pages
        for other in others:
            await other.close()
        try:
            await page.wait_for_load_state()
            await self._show(page, first_entry=0)
        except self._error as error:
            await page.close()
            gone = "the new tab closed at once; downloads are not shown"
            raise Refused(gone if _is_closed(error) else _LATE) from None

    async def close_new(self) -> None:
        with suppress(Refused):
            for page in await self._arrivals():
                await page.close()

    async def _arrivals(self) -> list[Any]:
        """Waits for the pages that were asked for. One that came with no request is closed."""
        await self.shown.inspector.send("Page.getFrameTree")  # Its answer comes after the page's earlier events.
        expected, self._requests = self._requests, 0
        while self._opened.qsize() > expected:
            await self._opened.get_nowait().close()
        pages: list[Any] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                while len(pages) < expected:
                    pages.append(await self._opened.get())
        if expected and not pages:
            raise Refused(_LATE)
        return pages

    async def _show(self, page: Any, first_entry: int) -> None:
        inspector = await self.context.new_cdp_session(page)
        inspector.on("Page.windowOpen", self._count)
        inspector.on("Page.frameRequestedNavigation", self._count)
        await inspector.send("Page.enable")
        await page.bring_to_front()
        self._stack.append(Window(page, inspector, first_entry))
        if len(self._stack) > MAX_WINDOWS:
            await self._stack.pop(0).page.close()

    def _count(self, request: Mapping[str, Any]) -> None:
        """Counts a request for a new window. `windowOpen` has no disposition; a navigation's depends on keys."""
        self._requests += request.get("disposition", "newTab") in ("newTab", "newWindow")


def _is_closed(error: Any) -> bool:
    return any(words in error.message for words in ("has been closed", "Target closed", "Session closed"))


@dataclass(frozen=True)
class Element:
    role: str
    name: str
    node: int


@dataclass(frozen=True)
class Tree:
    """A page's accessibility tree as text. An element's id is its place in `elements`, from 1."""

    text: str
    elements: Sequence[Element]


def read_tree(nodes: Sequence[Mapping[str, Any]]) -> Tree:
    """Reads the nodes of `Accessibility.getFullAXTree`. What has no name, or repeats its parent's, is left out."""
    by_id, lines, elements = {node["nodeId"]: node for node in nodes}, [], list[Element]()
    pending = [(nodes[0], 0, "")] if nodes else []
    while pending:
        node, depth, said = pending.pop()
        role, name, value = (
            " ".join(str(find(node, f"{key}.value") or "").split()) for key in ("role", "name", "value")
        )
        actionable = role in _ACTIONABLE and "backendDOMNodeId" in node
        repeats = role == "StaticText" and name in said
        if not node.get("ignored") and role not in _SILENT and (actionable or not depth or (name and not repeats)):
            elements += [Element(role, name, node["backendDOMNodeId"])] if actionable else []
            states = [
                one["name"]
                for one in node.get("properties", ())
                if one["name"] in _STATES and find(one, "value.value") in (True, "true")
            ]
            words = [f"[{len(elements)}]" * actionable, role, repr(name), f"value={value!r}" * bool(value), *states]
            lines.append("  " * min(depth, _MAX_INDENT) + " ".join(filter(None, words)))
            depth, said = depth + 1, f"{name} {value}" if depth else ""
        pending += [(by_id[child], depth, said) for child in reversed(node.get("childIds", ())) if child in by_id]
    return Tree("\n".join(lines), elements)


class Tab:
    """Acts on the page that an episode shows. Ids refer to `tree`, which is that of the last look."""

    def __init__(self, windows: Windows, origins: Sequence[str]) -> None:
        self._windows, self._origins = windows, origins
        self._error = import_extra("playwright.async_api", "web").Error
        self._marks = 0
        self.tree = Tree("", ())

    @classmethod
    async def open(
        cls, browser: Any, origins: Sequence[str], size: tuple[int, int], seconds: float, site: Site | None
    ) -> Self:
        viewport = {"width": size[0], "height": size[1]}
        context = await browser.new_context(viewport=viewport, accept_downloads=False, service_workers="block")
        context.set_default_timeout(seconds * 1000)

        async def answer(route: Any) -> None:
            assert site
            await route.fulfill(content_type="text/html", body=site(route.request.url, route.request.post_data or ""))

        if site:
            await context.route(lambda url: origin_of(url) in origins, answer)
        await (windows := Windows(context, seconds)).open_first()
        return cls(windows, origins)

    @property
    def _page(self) -> Any:
        return self._windows.shown.page

    @property
    def _inspector(self) -> Any:
        return self._windows.shown.inspector

    async def act(self, call: ToolCall) -> None:
        """Makes a call. What the page does not do in time is the agent's mistake, and raises `Refused`."""
        try:
            await self._windows.close_new()  # those that opened between two actions
            await self._perform(call.name, **call.arguments)
            await self._page.wait_for_load_state()
            is_aimed = "id" in call.arguments or call.name == "click_at"
            await (self._windows.follow_new() if is_aimed else self._windows.close_new())
        except self._error as error:
            if await self._windows.leave_if_closed(error):
                return
            if self._page.is_closed() or "crashed" in error.message:
                raise EnvError("the browser has crashed or closed") from None
            raise Refused(error.message.splitlines()[0][:200]) from None

    async def look(self) -> str:
        for last in (False, True):  # A page may navigate by itself while it is read.
            try:
                self.tree = read_tree((await self._inspector.send("Accessibility.getFullAXTree"))["nodes"])
                title = await self._page.title()
                break
            except self._error as error:
                if await self._windows.leave_if_closed(error):
                    return await self.look()
                if last:
                    raise
                await self._page.wait_for_load_state()
        return f"URL: {self._page.url}\nTitle: {title}\n{truncate(self.tree.text, MAX_TREE_CHARACTERS)}"

    async def screenshot(self) -> Image.Image:
        """Returns a screenshot, with each element's id at its corner."""
        image = Image.open(io.BytesIO(await self._page.screenshot())).convert("RGB")
        pen = ImageDraw.Draw(image)
        for number, element in enumerate(self.tree.elements[:500], start=1):
            with suppress(self._error):  # It has no box.
                box = await self._inspector.send("DOM.getBoxModel", {"backendNodeId": element.node})
                label = tuple(box["model"]["border"][:2]), str(number)
                x0, y0, x1, y1 = pen.textbbox(*label, anchor="rt", font_size=12)
                pen.rectangle((x0 - 2, y0 - 1, x1 + 1, y1 + 2), "gold")
                pen.text(*label, "black", anchor="rt", font_size=12)
        return image

    async def close(self) -> None:
        with suppress(Exception):  # The browser may have gone.
            await self._windows.context.close()

    async def _perform(self, tool: str, **given: Any) -> None:
        page = self._page
        if tool == "goto":
            if origin_of(url := _joined(page.url, given["url"])) not in self._origins:
                raise Refused("that origin is not allowed")
            await page.goto(url)
        elif tool == "go_back":
            history = await self._inspector.send("Page.getNavigationHistory")
            if history["currentIndex"] > self._windows.shown.first_entry:
                await page.go_back()
            elif not await self._windows.leave():
                raise Refused("there is no earlier page")
        elif tool == "click_at":
            if not all(0 <= given[axis] < page.viewport_size[side] for axis, side in (("x", "width"), ("y", "height"))):
                raise Refused("x and y must be a point of the screenshot")
            await page.mouse.click(given["x"], given["y"])
            await page.wait_for_timeout(100)  # Unlike an element's click, this does not wait for a navigation to begin.
        elif tool == "scroll":
            await page.evaluate("([x, y]) => window.scrollBy(x, y)", [given["x"], given["y"]])
        else:
            target = await self._locate(str(given.pop("id")))
            await getattr(target, tool)(*map(str, given.values()))

    async def _locate(self, number: str) -> Any:
        elements = {str(place): element for place, element in enumerate(self.tree.elements, start=1)}
        if (element := elements.get(number.strip("[] "))) is None:
            raise Refused("there is no element with that id")
        self._marks += 1
        found = await self._inspector.send("DOM.resolveNode", {"backendNodeId": element.node})
        call = {
            "objectId": found["object"]["objectId"],
            "functionDeclaration": _MARKING,
            "arguments": [{"value": self._marks}],
        }
        await self._inspector.send("Runtime.callFunctionOn", call)
        return self._page.locator(f'[{_MARK}="{self._marks}"]')


def _joined(base: str, url: str) -> str:
    try:
        return urljoin(base, url)
    except ValueError:
        return ""
