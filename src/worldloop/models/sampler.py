"""The in-process model: it gathers concurrent requests into batches."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch

from worldloop.episode import Reply, Trace
from worldloop.errors import ContextFull
from worldloop.models.base import Request
from worldloop.models.budget import TokenBudget
from worldloop.models.drafts import Draft
from worldloop.models.fast_engine import FastEngine
from worldloop.models.network import Network
from worldloop.models.plain_engine import PlainEngine
from worldloop.models.scoring import padded_batches
from worldloop.recipes.schema import MemorySettings

_QUIET_ROUNDS = 16  # of the event loop: enough for every episode that never waits to ask for its next reply
_GRACE_SECONDS = 0.002


class Sampler:
    """A `Model` whose replies carry their ids and log-probabilities."""

    def __init__(self, network: Network, memory: MemorySettings) -> None:
        self._memory = memory
        self._budget = TokenBudget("memory.sample_tokens", memory.sample_tokens)
        self._waiting: dict[Draft, asyncio.Future[None]] = {}
        self._worker: asyncio.Task[None] | None = None
        self.load_version(network, 0)

    def load_version(self, network: Network, version: int) -> None:
        """Samples from these weights from now on, and drops all that was computed from earlier ones."""
        self.network, self.version = network, version
        self._engine = FastEngine(network, self._memory.cache_tokens) if network.fast else PlainEngine(network)

    @contextmanager
    def serving(self, network: Network, version: int) -> Iterator[Self]:
        """Loads a version, and afterwards frees the KV cache for the learner."""
        self.load_version(network, version)
        try:
            yield self
        finally:
            self._engine.forget()

    async def reply(self, request: Request) -> Reply:
        chat, sampling = self.network.chat, request.sampling
        context = chat.encode(request.messages)
        limit = self.network.context_limit(sampling.max_context)
        if len(context) >= limit:
            raise ContextFull(f"the context has {len(context)} tokens, and the limit is {limit}")
        draft = Draft(
            context, sampling, min(sampling.max_tokens, limit - len(context)), request.seed, request.continues
        )
        done = self._waiting[draft] = asyncio.get_running_loop().create_future()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._serve())
        try:
            await done
        finally:
            self._waiting.pop(draft, None)
            if done.cancelled() and not self._waiting:
                self._worker.cancel()
        trace = Trace(context, tuple(draft.ids), tuple(draft.logprobs))
        return Reply(chat.decode(trace.ids), chat.prefill, trace.ids[-1] not in chat.stop_ids, trace, self.version)

    async def _serve(self) -> None:
        while self._waiting:
            await self._let_requests_arrive()
            # In an order that owes nothing to who asked first, so that a run can be repeated exactly.
            drafts = sorted(self._waiting, key=lambda draft: (len(draft.context), draft.seed))
            drafts = [draft for draft in drafts if draft.rule == drafts[0].rule]
            failure = None
            try:
                await self._complete(drafts)
            except Exception as error:
                failure = error
            for done in [self._waiting.pop(draft) for draft in drafts if draft in self._waiting]:
                if failure and not done.cancelled():
                    done.set_exception(failure)
                elif not done.cancelled():
                    done.set_result(None)

    async def _let_requests_arrive(self) -> None:
        count = -1
        while count != len(self._waiting):
            count = len(self._waiting)
            for _ in range(_QUIET_ROUNDS):
                await asyncio.sleep(0)
            await asyncio.sleep(_GRACE_SECONDS)

    async def _complete(self, drafts: list[Draft]) -> None:
        while drafts:
            batch = next(padded_batches(drafts, lambda d: len(d.context) + d.max_tokens, self._budget.tokens))
            try:
                await self._engine.complete(batch, self._budget.tokens)
                drafts = drafts[len(batch) :]
                continue
            except BaseException as error:
                # Slots that were claimed may never have been written.
                self._engine.forget()
                if not isinstance(error, torch.OutOfMemoryError):
                    raise
            self._budget.halve()
            for draft in batch:
                draft.restart()
