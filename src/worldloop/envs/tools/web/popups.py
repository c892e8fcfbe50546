"""The tabs that a page opens."""

import asyncio
from collections.abc import Mapping
from typing import Any, Self

from worldloop.envs.tools.uses import Refused


class Popups:
    """Playwright reports a tab only once its server answers. Chromium tells of the request at once."""

    def __init__(self, inspector: Any, seconds: float) -> None:
        self._inspector, self._seconds = inspector, seconds
        self._requests = 0
        self._opened = asyncio.Queue[Any]()

    @classmethod
    async def watch(cls, page: Any, inspector: Any, seconds: float) -> Self:
        popups = cls(inspector, seconds)
        page.context.on("page", lambda tab: popups._opened.put_nowait(tab))
        inspector.on("Page.windowOpen", popups._count)
        inspector.on("Page.frameRequestedNavigation", popups._count)
        await inspector.send("Page.enable")
        return popups

    async def take(self) -> str | None:
        """Waits for the tabs that were asked for, closes them, and gives the last one's URL."""
        await self._inspector.send("Page.getFrameTree")  # Its answer comes after the page's earlier events.
        expected, self._requests, url = max(self._requests, self._opened.qsize()), 0, None
        try:
            async with asyncio.timeout(self._seconds):
                for _ in range(expected):
                    tab = await self._opened.get()
                    try:
                        await tab.wait_for_load_state()
                        url = tab.url
                    finally:
                        await tab.close()
        except TimeoutError:
            raise Refused("the new page did not open in time") from None
        return url

    def _count(self, request: Mapping[str, Any]) -> None:
        """`windowOpen` has no disposition. A navigation has one, which a key such as Control may change."""
        self._requests += request.get("disposition", "newTab") in ("newTab", "newWindow")
