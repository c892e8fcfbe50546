"""Environments that pass their calls on to another one: the base of wrappers and of worker processes."""

import inspect
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from worldloop.envs.base import Env, EnvSpec, Maker, named_failures
from worldloop.envs.loading import env_class
from worldloop.envs.pool import EnvHandle

_ATTRIBUTES = tuple(name for name in inspect.get_annotations(Env) if name != "blocking")
_OUTER_DEADLINE_ONLY = 1e9  # seconds


def attributes_of(env: Env) -> dict[str, Any]:
    """Returns the attributes that a proxy copies from the environment that it forwards to."""
    return {name: getattr(env, name) for name in _ATTRIBUTES}


def _forwarded(name: str) -> Any:
    async def method(self: "EnvProxy", *arguments: Any) -> Any:
        return await self.forward(name, *arguments)

    return method


class EnvProxy(Env):
    @abstractmethod
    async def forward(self, name: str, *arguments: Any) -> Any:
        """Calls the other environment's method of that name."""

    reset = _forwarded("reset")
    step = _forwarded("step")
    close = _forwarded("close")
    state = _forwarded("state")
    expert = _forwarded("expert")
    explain = _forwarded("explain")
    initial_state = _forwarded("initial_state")
    task_key = _forwarded("task_key")
    splits = _forwarded("splits")


class Wrapper(EnvProxy):
    """Forwards every call to an inner environment, and copies its attributes after each reset and step."""

    blocking = False

    def __init__(self, inner: EnvHandle) -> None:
        self.inner, self.most_instances = inner, inner.env.most_instances

    async def forward(self, name: str, *arguments: Any) -> Any:
        result = await getattr(self.inner, name)(*arguments)
        if name in ("reset", "step"):
            self.refresh()
        return result

    def refresh(self) -> None:
        vars(self).update(attributes_of(self.inner.env))


@asynccontextmanager
async def prepare_inner(
    name: str, options: Mapping[str, Any], folder: Path | None, wrap: Callable[[EnvHandle], Env]
) -> AsyncIterator[Maker]:
    """Prepares the environment inside a wrapper, and yields a maker of wrapped instances."""
    spec, found = EnvSpec(name, options, timeout=_OUTER_DEADLINE_ONLY), env_class(name, options)
    async with AsyncExitStack() as shared:
        with named_failures(spec, "prepare"):
            make = await shared.enter_async_context(found.prepare(options, folder))

        async def make_wrapped() -> Env:
            return wrap(await EnvHandle.open(spec, make, found.blocking))

        yield make_wrapped
