"""Runs coroutines at once, and turns Ctrl-C and SIGTERM into a cancellation that lets a job save."""

import asyncio
import contextvars
import inspect
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

Result = TypeVar("Result")


async def all_of(calls: Sequence[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Runs them at once. The first failure cancels the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(call) for call in calls]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    return [task.result() for task in running]


async def first_of(
    calls: Sequence[Coroutine[Any, Any, Result]], count: int, counts: Callable[[Result], bool]
) -> list[Result]:
    """Runs them at once, and cancels the rest when `count` have a result that `counts`. Results keep their order."""
    running = [asyncio.create_task(call) for call in calls]
    finished: set[asyncio.Task[Result]] = set()
    try:
        while count > 0 and len(finished) < len(running):
            done, _ = await asyncio.wait(set(running) - finished, return_when=asyncio.FIRST_COMPLETED)
            finished |= done
            count -= sum(counts(task.result()) for task in done)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return [task.result() for task in running if task in finished]


async def awaited(result: Any) -> Any:
    """The result of a user's function, which may be async."""
    return await result if inspect.isawaitable(result) else result


class Interrupted(KeyboardInterrupt):
    """The job was asked to stop, and has saved what it could."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def run_blocking(job: Coroutine[Any, Any, Result]) -> Result:
    """Runs a job as `asyncio.run` does. Inside a running event loop, as in a notebook, it gets a thread of its own."""
    if not _is_in_event_loop():
        return asyncio.run(job)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, asyncio.run, job).result()


def _is_in_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def run_interruptibly(job: Coroutine[Any, Any, Result]) -> Result:
    """Runs a job as `run_blocking` does. A signal lets it save and close, and then raises `Interrupted`.

    An update or a save is never cut short, unless the signal comes three times. That ends the process, and so is left
    out inside another program's event loop.
    """
    signals: list[int] = []
    started: Future[asyncio.Task[Any] | None] = Future()
    may_exit = not _is_in_event_loop()

    async def watched() -> Result:
        started.set_result(asyncio.current_task())
        return await job

    def cancel(_: object) -> None:
        if (task := started.result()) and not task.done():
            task.get_loop().call_soon_threadsafe(task.cancel)

    def handle(number: int, _: object) -> None:
        signals.append(number)
        # Launchers such as make and timeout pass a signal on to a process that has had it already.
        if len(signals) == 1:
            at_once = b" Signal twice more to stop at once." * may_exit
            with suppress(OSError):  # The reader of a pipe may have got the same Ctrl-C, and left.
                os.write(2, b"\nSaving and closing before stopping." + at_once + b"\n")
            started.add_done_callback(cancel)
        elif len(signals) > 2 and may_exit:
            os._exit(128 + number)

    try:
        with _handled_by(handle):
            return run_blocking(watched())
    except asyncio.CancelledError:
        raise Interrupted(signals[0]) from None


def signals_ignored() -> AbstractContextManager[None]:
    """Ignores signals with a handler that does nothing, since child processes would inherit `SIG_IGN`."""
    return _handled_by(lambda *_: None)


@contextmanager
def _handled_by(handle: Callable[[int, object], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
