"""The learner on many ranks. The first rank passes each call on to the others, which follow its commands."""

import logging
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from worldloop.errors import RunError, UsageError
from worldloop.models.cpu import uncollected
from worldloop.models.logprobs import Sample
from worldloop.models.policy_model import PolicyModel
from worldloop.recipes.schema import Recipe, Stage
from worldloop.runs.folder import RunFolder
from worldloop.training.batch import Batch, Objective
from worldloop.training.distributed.fsdp import ShardedLearner, imbalance, partition, partition_batch
from worldloop.training.distributed.rpc import DISMISS, Ranks
from worldloop.training.learner import Learner
from worldloop.training.memory_estimate import ranks_map_weights
from worldloop.training.rollout_worker import (
    OnEpisode,
    PendingResult,
    RolloutRequest,
    RolloutResult,
    RolloutWorker,
    open_rollout_worker,
)
from worldloop.training.setup import load_initial_policy

Result = TypeVar("Result")
_OPEN, _CLOSE, _ROLL_OUT = "open", "close", "roll out"


class LeadLearner(ShardedLearner):
    """The first rank's learner."""

    _gathered_after: int | None = None

    def begin_stage(self, stage: Stage, objective: Objective) -> None:
        self._on_all(super().begin_stage, [(stage, objective)] * self.ranks.size)

    def gather_weights(self, steps: int) -> PolicyModel:
        if steps != self._gathered_after:
            self._on_all(self.gather, [()] * self.ranks.size)
            self._gathered_after = steps
        return self.whole

    def values(self, samples: Sequence[Sample]) -> Tensor:
        return self._read_on_all(super().values, samples)

    def logprobs(self, samples: Sequence[Sample]) -> Tensor:
        return self._read_on_all(super().logprobs, samples)

    def unscaled_logprobs(self, samples: Sequence[Sample]) -> Tensor:
        return self._read_on_all(super().unscaled_logprobs, samples)

    def reference_logprobs(self, samples: Sequence[Sample]) -> Tensor:
        return self._read_on_all(super().reference_logprobs, samples)

    def reference_likeliest(self, samples: Sequence[Sample]) -> Tensor:
        return self._read_on_all(super().reference_likeliest, samples)

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        batches = partition_batch(batch, self.stage.minibatch, self.ranks.size)
        metrics = self._on_all(super().update, [(own, step) for own in batches])
        return metrics | {"rank_imbalance": imbalance(batches), "image_bytes_sent": self.ranks.end_step()}

    def save(self, folder: Path) -> None:
        self._on_all(super().save, [(folder.resolve(),)] * self.ranks.size)

    def restore(self, folder: Path) -> None:
        self._on_all(super().restore, [(folder.resolve(),)] * self.ranks.size)

    def _read_on_all(self, read: Callable[[Sequence[Sample]], Tensor], samples: Sequence[Sample]) -> Tensor:
        return self._on_all(read, [(own,) for own in partition(samples, self.ranks.size)])

    def _on_all(self, method: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> Result:
        """Calls the method of that name on each rank, with that rank's arguments."""
        self.ranks.send(method.__name__, arguments[1:])
        with self.ranks.in_step():
            result = method(*arguments[0])
        self.ranks.replies()
        return result


@dataclass(frozen=True)
class RankRollouts:
    """Has each rank's worker roll out a part of a request."""

    ranks: Ranks
    local_worker: RolloutWorker

    def submit(self, request: RolloutRequest, on_episode: OnEpisode) -> PendingResult:
        return partial(self._run, request, on_episode)

    async def _run(self, request: RolloutRequest, on_episode: OnEpisode) -> RolloutResult:
        own, *others = request.split(self.ranks.size)
        if others:
            self.ranks.send(_ROLL_OUT, [(part,) for part in others])
        try:
            result = await self.local_worker.run(own, on_episode)
        except BaseException:
            self.ranks.drain()  # so that they are free to save
            raise
        for part in self.ranks.replies() if others else ():
            result += part
            for episode in part.episodes:
                on_episode(episode)
        return result


async def open_sharded(kind: type[ShardedLearner], recipe: Recipe, run: RunFolder, ranks: Ranks) -> ShardedLearner:
    """A rank's learner, with the weights of the last checkpoint."""
    learner = kind(await load_initial_policy(recipe, run, ranks_map_weights(recipe)), recipe, ranks)
    for step in run.checkpoints()[-1:]:
        learner.start_from(run.checkpoint(step))
    return learner


@contextmanager
def followers_opened(ranks: Ranks, recipe: Recipe, run: RunFolder) -> Iterator[None]:
    """Has the other ranks load the run's model, while the first one does."""
    ranks.send(_OPEN, [(recipe, run.path.resolve())] * (ranks.size - 1))
    try:
        yield
    finally:
        ranks.release(_CLOSE)


async def follow(ranks: Ranks) -> None:
    """What every rank but the first does, until it is dismissed."""
    while True:
        name, arguments = ranks.recv()
        if name == _OPEN:
            await _follow_run(ranks, *arguments)
        ranks.reply()
        if name == DISMISS:
            return


async def _follow_run(ranks: Ranks, recipe: Recipe, folder: Path) -> None:
    """A failure to load or to roll out is the first rank's to report. One in the learner ends this process."""
    place = f"learner rank {ranks.rank} on {socket.gethostname()}"
    async with AsyncExitStack() as stack:
        try:
            (run := RunFolder(folder)).check_visible("it")
            learner = await open_sharded(ShardedLearner, recipe, run, ranks)
            worker = await stack.enter_async_context(open_rollout_worker(recipe, run, learner.whole))
        except (UsageError, RunError) as error:
            ranks.reply(type(error)(f"{place}: {error}"))
            ranks.recv()
            return
        logging.getLogger(Learner.__module__).disabled = True  # The first rank's warnings are the same.
        stack.enter_context(uncollected())
        ranks.reply()
        while True:
            name, arguments = ranks.recv()
            result: object = None
            if name == _CLOSE:
                return
            if name == _ROLL_OUT:
                try:
                    result = (await worker.run(*arguments)).from_process(place)
                except (UsageError, RunError) as error:
                    result = type(error)(f"{place}: {error}")
            else:
                with ranks.in_step():
                    getattr(learner, name)(*arguments)
            ranks.reply(result)
