"""Open environments: a handle that calls one with deadlines and checks, and a pool that lends handles out."""

import asyncio
import contextlib
import inspect
import math
import queue
import reprlib
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from worldloop.envs.base import (
    CALL_TIMER,
    DEFAULT_TIMEOUT,
    MAX_REWARD,
    CallTimer,
    Env,
    EnvSpec,
    LazyObservation,
    Maker,
    as_number,
    named_failures,
)
from worldloop.envs.loading import env_class
from worldloop.episode import Observation, Reference, State, Step
from worldloop.errors import EnvBusy, EnvError, RunError, UsageError, suggest
from worldloop.reasoning.states.grid import GridState
from worldloop.reasoning.states.text import TextState
from worldloop.reasoning.strategies import REQUIRED_STRATEGIES, STRATEGIES

Shared = TypeVar("Shared")

_CLOSE_TIMEOUT = 10.0
_BUSY_SECONDS = 10.0  # for which a server that grants no session at all is asked again
_RETRY_SECONDS = 0.25
_GROWTH_SECONDS = 60.0
_MAX_MEASURE = 1e100
_FLAGS = ("terminated", "truncated", "success", "valid", "masked")


class _Thread:
    """A daemon thread: unlike an executor's, it lets the process exit while a call hangs."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((call, future))
        return asyncio.wrap_future(future)

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except (EnvError, RunError) as error:
                    future.set_exception(error)


class EnvHandle:
    """An open environment. Each of its failures comes out as an `EnvError` that names the call."""

    env: Env
    keeps_images = True

    def __init__(self, spec: EnvSpec, thread: _Thread | None) -> None:
        self.spec = spec
        self._thread = thread
        self._resets = 0

    @classmethod
    async def open(cls, spec: EnvSpec, make: Maker, blocking: bool) -> "EnvHandle":
        handle = cls(spec, _Thread() if blocking else None)
        try:
            # A short limit on steps must leave a worker the time to import its libraries.
            handle.env = await handle._call("__init__", make, max(spec.timeout, DEFAULT_TIMEOUT * bool(spec.workers)))
        except BaseException:
            handle._stop()
            raise
        return handle

    @property
    def max_turns(self) -> int:
        return self.spec.max_turns or self.env.max_turns

    @property
    def actions_per_turn(self) -> int:
        return self.spec.actions_per_turn or self.env.actions_per_turn

    @property
    def needs_restart(self) -> bool:
        """Whether its worker is due to be replaced."""
        return bool(self.spec.workers) and self._resets >= self.spec.worker_resets

    async def reset(self, seed: int) -> Observation:
        self._resets += 1
        observation = await self._call("reset", lambda: self.env.reset(seed))
        self._expect_observation("reset() must return an Observation", observation)
        self._expect("instructions must be a string", self.env.instructions, str)
        self._expect("reference must be a worldloop.Reference", self.env.reference, Reference | None)
        if isinstance(self.env.actions, str):
            raise EnvError(f"{self.spec.label}: actions must be a list of strings, and not one string")
        if self.env.strategy is not None and self.env.strategy not in REQUIRED_STRATEGIES:
            unknown = self.env.strategy
            raise EnvError(f'{self.spec.label}: unknown strategy "{unknown}"; {suggest(unknown, STRATEGIES)}')
        for name in ("max_turns", "actions_per_turn"):
            if not isinstance(limit := getattr(self, name), int) or limit < 1:
                raise EnvError(f"{self.spec.label}: {name} must be a whole number of 1 or more, not {limit!r}")
        return observation

    async def step(self, action: str) -> Step:
        step = await self._call("step", lambda: self.env.step(action))
        self._expect("step() must return a Step", step, Step)
        self._expect_observation("a Step's observation must be an Observation", step.observation)
        self._expect("a Step's measures must be numbers by name", step.measures, Mapping)
        self._expect("a Step's reading must be a string", step.reading, str | None)
        self._expect("a Step's instruction must be a string", step.instruction, str | None)
        checked: dict[str, Any] = {name: self._flag(name, getattr(step, name)) for name in _FLAGS}
        checked["reward"], checked["measures"] = self._number("reward", step.reward, MAX_REWARD), {}
        for name, value in step.measures.items():
            self._expect("the names of a Step's measures must be strings", name, str)
            checked["measures"][name] = self._number(f"measures[{name!r}]", value, _MAX_MEASURE)
        if not self.keeps_images:
            checked |= {"observation": Observation(step.observation.text), "info": {}}
        return replace(step, **checked)

    async def state(self) -> State | None:
        state = await self._call("state", self.env.state)
        if isinstance(state, Mapping):
            return self.guard("state", lambda: GridState.from_positions(state))
        if isinstance(state, str):
            return TextState(state)
        self._expect("state() must return a State, positions by name or words", state, State | None)
        return state

    async def expert(self) -> str | None:
        return await self._text("expert")

    async def explain(self) -> str | None:
        return await self._text("explain")

    async def initial_state(self) -> str | None:
        return await self._text("initial_state")

    async def task_key(self) -> str | None:
        return await self._text("task_key")

    async def splits(self) -> Mapping[str, Sequence[int]] | None:
        splits = await self._call("splits", self.env.splits)
        self._expect("splits() must return seeds by split", splits, Mapping | None)
        return splits

    async def close(self) -> None:
        try:
            await self._call("close", self.env.close, min(self.spec.timeout, _CLOSE_TIMEOUT))
        finally:
            self._stop()

    async def discard(self) -> None:
        """Closes an environment whose results are in, so that a failure to close hides nothing else."""
        with contextlib.suppress(EnvError):
            await self.close()

    def guard(self, name: str, call: Callable[[], Any]) -> Any:
        """Runs the environment's code here and now."""
        with named_failures(self.spec, name):
            return call()

    async def _text(self, name: str) -> str | None:
        text = await self._call(name, getattr(self.env, name))
        self._expect(f"{name}() must return a string", text, str | None)
        return text

    async def _call(self, name: str, call: Callable[[], Any], timeout: float | None = None) -> Any:
        timeout = timeout or self.spec.timeout
        if self._thread is None or inspect.iscoroutinefunction(call):  # an async close() can free a thread that hangs
            result = self.guard(name, call)
        else:
            future = self._thread.submit(lambda: self.guard(name, call))
            result = await self._wait(name, future, timeout, CallTimer())
        if inspect.isawaitable(result):
            timer = CallTimer()
            result = await self._wait(name, asyncio.create_task(self._awaited(name, result, timer)), timeout, timer)
        return result

    async def _awaited(self, name: str, result: Awaitable[Any], timer: CallTimer) -> Any:
        CALL_TIMER.set(timer)
        with named_failures(self.spec, name):  # inside the task, where a SystemExit would stop the event loop
            return await result

    async def _wait(self, name: str, future: asyncio.Future[Any], timeout: float, timer: CallTimer) -> Any:
        try:
            # Unlike wait_for, this accepts a result that came in while the model kept the event loop busy.
            await asyncio.wait([future], timeout=timeout)
            while not future.done() and (left := timer.started + timeout - time.monotonic()) > 0:
                await asyncio.wait([future], timeout=min(left, timeout))
            if not future.done():
                raise EnvError(f"{self.spec.label}: {name}() gave no answer in {timeout:g} s; raise its timeout")
            with named_failures(self.spec, name):
                return future.result()
        finally:
            future.cancel()

    def _expect(self, rule: str, value: object, kind: Any) -> None:
        if not isinstance(value, kind):
            raise EnvError(f"{self.spec.label}: {rule}, not {type(value).__name__}")

    def _expect_observation(self, rule: str, value: Any) -> None:
        self._expect(rule, value, Observation)
        images = () if isinstance(value, LazyObservation) else value.images
        if size := next((image.size for image in images if 0 in image.size), None):
            raise EnvError(f"{self.spec.label}: an observation's image must have pixels, and is {size[0]}x{size[1]}")

    def _number(self, name: str, value: Any, limit: float) -> float:
        if (number := as_number(value, limit)) is None:
            rule = f"a Step's {name} must be a finite number, not {reprlib.repr(value)}"
            raise EnvError(f"{self.spec.label}: {rule}; the limit is ±{limit:g}")
        return number

    def _flag(self, name: str, value: Any) -> bool:
        # A list of flags is true even if each is false, and an array of them raises.
        if not (isinstance(value, list | tuple) and any(item is False for item in value)):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                return bool(value)
        raise EnvError(f"{self.spec.label}: a Step's {name} must be True or False, not {reprlib.repr(value)}")

    def _stop(self) -> None:
        if self._thread is not None:
            self._thread.stop()


@dataclass
class _Instances:
    """One environment's instances. `granted` is how many were open when its server last refused another."""

    make: Maker
    blocking: bool
    most: float
    granted: float = math.inf
    refused_at: float = math.inf
    open: int = 0
    idle: list[EnvHandle] = field(default_factory=list)
    changed: asyncio.Condition = field(default_factory=asyncio.Condition)

    def available(self) -> bool:
        if time.monotonic() - self.refused_at > _GROWTH_SECONDS:  # other clients may have left
            self.granted, self.refused_at = self.granted + 1, time.monotonic()
        return bool(self.idle) or self.open < min(self.most, self.granted)

    async def take_back(self, handle: EnvHandle | None) -> None:
        """Takes back a lent instance. None stands for one that is gone."""
        if handle:
            self.idle.append(handle)
        else:
            self.open -= 1
        async with self.changed:
            self.changed.notify()


class EnvPool:
    """Lends each environment to one user at a time. One that fails is closed, and never lent again.

    Where workers or a server limit the instances, users wait their turn. `folder` is the job's own, if it has one.
    Without `keeps_images`, steps lose their images and `info`, which scripted play does not read.
    """

    keeps_images = True

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._instances: dict[EnvSpec, _Instances] = {}
        self._preparing = asyncio.Lock()
        self._shared = AsyncExitStack()
        self._opened: dict[object, Any] = {}

    @asynccontextmanager
    async def borrow(self, spec: EnvSpec, *, wait: bool = True, keep: bool = True) -> AsyncIterator[EnvHandle]:
        """Lends an instance. Without `wait`, raises `EnvBusy` if all are lent. Without `keep`, closes it after."""
        instances = self._instances.get(spec) or await self._prepare(spec)
        handle, valid = await self._take(spec, instances, wait), False
        handle.keeps_images = self.keeps_images
        try:
            yield handle
            valid = keep and not handle.needs_restart
        finally:
            try:
                if not valid:
                    await handle.discard()
            finally:
                await instances.take_back(handle if valid else None)

    async def shared(self, opener: Callable[[], AbstractAsyncContextManager[Shared]]) -> Shared:
        """What `opener` gives. It is opened once, and stays open for as long as the pool."""
        async with self._preparing:
            if opener not in self._opened:
                self._opened[opener] = await self._shared.enter_async_context(opener())
        return self._opened[opener]

    async def _prepare(self, spec: EnvSpec) -> _Instances:
        async with self._preparing:
            if spec not in self._instances:
                found = env_class(spec.name, spec.options)
                if spec.workers and spec.name == "program":
                    raise UsageError("a program is a process of its own; remove workers, and set its concurrency")
                if spec.workers:
                    from worldloop.envs.workers import InWorker  # It imports this module, through its base class.

                    self._instances[spec] = _Instances(partial(InWorker.start, spec, self.folder), False, spec.workers)
                else:
                    with named_failures(spec, "prepare"):
                        make = await self._shared.enter_async_context(found.prepare(spec.options, self.folder))
                    self._instances[spec] = _Instances(make, found.blocking, math.inf)
        return self._instances[spec]

    async def _take(self, spec: EnvSpec, instances: _Instances, wait: bool) -> EnvHandle:
        retries = _BUSY_SECONDS / _RETRY_SECONDS
        while True:
            if not instances.available() and not wait:
                raise EnvBusy(f"{spec.label} allows only {instances.open} at a time")
            async with instances.changed:
                await instances.changed.wait_for(instances.available)
            if instances.idle:
                return instances.idle.pop()
            try:
                return await self._open(spec, instances)
            except EnvBusy:
                instances.granted, instances.refused_at = max(instances.open, 1), time.monotonic()
                if not instances.open:
                    if (retries := retries - 1) < 0:
                        raise
                    await self._close_idle()  # which may hold the same server's sessions, under other options
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _open(self, spec: EnvSpec, instances: _Instances) -> EnvHandle:
        instances.open += 1
        try:
            handle = await EnvHandle.open(spec, instances.make, instances.blocking)
        except BaseException:
            await instances.take_back(None)
            raise
        instances.most = min(instances.most, handle.env.most_instances or math.inf)
        return handle

    async def _close_idle(self) -> None:
        async def close(instances: _Instances, handle: EnvHandle) -> None:
            await handle.discard()
            await instances.take_back(None)

        idle = [
            (instances, instances.idle.pop())
            for instances in self._instances.values()
            for _ in range(len(instances.idle))
        ]
        await asyncio.gather(*(close(instances, handle) for instances, handle in idle))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._shared:
            await self._close_idle()
        self._instances.clear()
        self._opened.clear()
