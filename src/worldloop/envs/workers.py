"""An environment in a process of its own, where it may hang, leak or crash at the cost of one episode.

The two ends exchange pickles over a private pipe. Both run the user's own code, so neither has more rights to lose.
"""

import asyncio
import pickle
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from worldloop.concurrency import awaited
from worldloop.envs.base import Env, EnvSpec, named_failures
from worldloop.envs.child_process import Child, ChildDied, Parent
from worldloop.envs.loading import env_class
from worldloop.envs.proxy import EnvProxy, attributes_of
from worldloop.episode import Step
from worldloop.errors import EnvError, RunError, UsageError, first_line
from worldloop.objects import pack_objects, receive_objects


class InWorker(EnvProxy):
    """A proxy for an environment in a worker process. Its attributes are copied over after every call."""

    def __init__(self, child: Child) -> None:
        self._child = child

    @classmethod
    async def start(cls, spec: EnvSpec, folder: Path | None) -> Self:
        env = cls(await Child.start(__name__))
        try:
            await env.forward("__init__", spec, folder, pack_objects([spec.name, spec.options]))
        except BaseException:
            await env._child.stop()
            raise
        return env

    async def close(self) -> None:
        try:
            if self._child.alive:
                await self.forward("close")
        finally:
            await self._child.stop()

    async def forward(self, name: str, *arguments: Any) -> Any:
        try:
            result, attributes = pickle.loads(await self._child.ask(pickle.dumps((name, arguments))))
        except ChildDied as death:
            raise EnvError(f"its worker {death} in {name}()") from None
        if attributes is None:
            raise result
        vars(self).update(attributes)
        return result


def main() -> None:
    asyncio.run(_serve(Parent()))


async def _serve(parent: Parent) -> None:
    async with AsyncExitStack() as shared:
        # A thread waits for requests, so that the environment's own tasks go on between them.
        while request := await asyncio.to_thread(parent.receive):
            name, arguments = pickle.loads(request)
            try:
                if name == "__init__":
                    spec, folder, objects = arguments
                    receive_objects(objects)
                    with named_failures(spec, name):
                        prepared = env_class(spec.name, spec.options).prepare(spec.options, folder)
                        env, result = await awaited((await shared.enter_async_context(prepared))()), None
                else:
                    with named_failures(spec, name):
                        result = await awaited(getattr(env, name)(*arguments))
                parent.answer(_packed(name, result, env))
            except (UsageError, RunError) as error:
                parent.answer(pickle.dumps((error, None)))


def _packed(name: str, result: Any, env: Env) -> bytes:
    if isinstance(result, Step):
        result = replace(result, info={})  # which the trainer never reads, and which may hold anything
    try:
        return pickle.dumps((result, attributes_of(env)))
    except Exception as error:
        raise EnvError(f"what {name}() returned cannot leave its worker: {first_line(error)}") from None
