"""Continuous batching: gathers concurrent requests into the batches of an engine that runs in this process."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from worldloop.episode import Reply
from worldloop.errors import RunError
from worldloop.inference.engine import PolicyVersion, SequenceState
from worldloop.models.base import Request
from worldloop.models.policy_model import PolicyModel, TokenBudget
from worldloop.recipes.schema import MemorySettings

_QUIET_ROUNDS = 16  # of the event loop: enough for every episode that never waits to ask for its next reply
_ROUNDS_BETWEEN_CALLS = 4  # to let environments and interrupts through
_GRACE_SECONDS = 0.002
_ADMIT_EVERY = 8  # calls of the model. Counting calls, and not seconds, keeps a run repeatable.


class Scheduler(ABC):
    """The base of the engines that run in this process. A subclass computes the batches that it forms."""

    def __init__(self, policy: PolicyModel, memory: MemorySettings) -> None:
        self.policy, self.memory, self.version = policy, memory, PolicyVersion()
        self.computed_tokens = 0
        self.batch_sizes: Counter[int] = Counter()  # how many calls of the model served so many replies at once
        self._budget = TokenBudget("memory.sample_tokens", memory.sample_tokens)
        self._waiting: dict[SequenceState, asyncio.Future[None]] = {}
        self._worker: asyncio.Task[None] | None = None
        self.reset_cache()

    @abstractmethod
    async def step(self, new: Sequence[SequenceState], max_tokens: int) -> None:
        """Admits the `new` sequences, and makes progress on all that are unfinished."""

    @property
    def room(self) -> int:
        """The tokens that a batch may hold."""
        return self._budget.tokens

    def sizes(self, sequences: Sequence[SequenceState]) -> Iterator[int]:
        """The tokens that a batch holds, as each sequence joins it. By default all are padded to the longest."""
        longest = itertools.accumulate((sequence.length for sequence in sequences), max)
        return (count * length for count, length in enumerate(longest, 1))

    def reset_cache(self) -> None:  # noqa: B027
        """Drops the unfinished sequences, and whatever the engine keeps between steps."""

    async def load_weights(self, version: PolicyVersion) -> None:
        """The learner has already changed `policy` in place."""
        self.version, self.computed_tokens = version, 0
        self.reset_cache()

    async def sleep(self) -> None:
        self.reset_cache()

    async def wake(self) -> None:  # noqa: B027
        """There is nothing to do, since caches are allocated as they fill."""

    async def aclose(self) -> None:
        await self.sleep()

    async def generate(self, request: Request) -> Reply:
        sequence = SequenceState.asked_by(request, self.policy)
        if request.watch:
            request.watch(lambda: sequence.written(self.policy.renderer))
        done = self._waiting[sequence] = asyncio.get_running_loop().create_future()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._serve())
        try:
            await done
        finally:
            self._waiting.pop(sequence, None)
            if done.cancelled():  # It leaves the batch at its next token.
                sequence.max_tokens = min(sequence.max_tokens, len(sequence.ids) + 1)
            if done.cancelled() and not self._waiting and self._worker:
                self._worker.cancel()
                self._worker = None
        return sequence.as_reply(self.policy.renderer, request.tools, self.version.step)

    async def _serve(self) -> None:
        """A reply is handed over as soon as it ends, and new requests join the batch as it runs."""
        running: list[SequenceState] = []
        calls = admitted = 0
        try:
            while self._waiting or running:
                new, calls = [], calls + 1 if running else 0
                if not running or (calls % _ADMIT_EVERY == 0 and self.policy.uses("continuous_batching")):
                    if not running or len(running) < admitted:
                        await self._let_requests_arrive()
                    new = self._admit(running)
                    admitted = len(running) + len(new)
                if running := running + new:
                    self.batch_sizes[len(running)] += 1
                    running = await self._advance(running, new)
                if running and not self._waiting:  # Only cancelled ones are left.
                    return
                await _pass_rounds(_ROUNDS_BETWEEN_CALLS)
        finally:
            if running:
                self.reset_cache()

    async def _let_requests_arrive(self) -> None:
        count = -1
        while True:
            await _pass_rounds(_QUIET_ROUNDS)
            if count == len(self._waiting):
                return
            count = len(self._waiting)
            await asyncio.sleep(_GRACE_SECONDS)

    def _admit(self, running: list[SequenceState]) -> list[SequenceState]:
        """The waiting sequences that fit in the batch."""
        # The order owes nothing to who asked first. Long contexts lead, so that episodes end while their KV is kept.
        waiting = sorted(
            self._waiting.keys() - set(running), key=lambda sequence: (-len(sequence.context), sequence.seed)
        )
        batch = [*running, *waiting]
        for count, size in enumerate(self.sizes(batch) if waiting else ()):
            if count >= max(len(running), 1) and (size > self.room or batch[count].rule != batch[0].rule):
                return batch[len(running) : count]
        return waiting

    async def _advance(self, running: list[SequenceState], new: list[SequenceState]) -> list[SequenceState]:
        """Takes one step, and returns the sequences that are still unfinished."""
        try:
            await self.step(new, self._budget.tokens)
        except Exception as error:
            failure = None if isinstance(error, torch.OutOfMemoryError) else error
        else:
            self._answer([sequence for sequence in running if sequence.done])
            return [sequence for sequence in running if not sequence.done]
        self.reset_cache()  # slots that were claimed may never have been written
        for sequence in running:
            sequence.restart()
        try:
            if failure is None:
                self._budget.halve()
        except RunError as error:
            failure = error
        self._answer(running if failure else [], failure)
        return []

    def _answer(self, sequences: list[SequenceState], failure: Exception | None = None) -> None:
        for done in (self._waiting.pop(sequence, None) for sequence in sequences):
            if done is None or done.cancelled():
                continue
            if failure:
                done.set_exception(failure)
            else:
                done.set_result(None)


async def _pass_rounds(count: int) -> None:
    for _ in range(count):
        await asyncio.sleep(0)
