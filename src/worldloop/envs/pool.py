"""Keeps environments open between episodes."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from worldloop.envs.handle import EnvHandle, EnvSpec


class EnvPool:
    """Lends each environment to one user at a time. One that fails is closed, and never lent again."""

    def __init__(self) -> None:
        self._idle: defaultdict[EnvSpec, list[EnvHandle]] = defaultdict(list)

    @asynccontextmanager
    async def borrow(self, spec: EnvSpec) -> AsyncIterator[EnvHandle]:
        handle = self._idle[spec].pop() if self._idle[spec] else await EnvHandle.open(spec)
        try:
            yield handle
        except BaseException:
            await handle.discard()
            raise
        self._idle[spec].append(handle)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(handle.discard() for handles in self._idle.values() for handle in handles))
        self._idle.clear()
