"""Collects episodes: the interface of a source of them, and the source that rolls out a stage's tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from worldloop.algorithms.off_policy import staleness
from worldloop.episode import Episode
from worldloop.inference.engine import PolicyVersion
from worldloop.rollout.play import Actor
from worldloop.training.learner import Learner
from worldloop.training.rollout_worker import (
    OnEpisode,
    PendingResult,
    RolloutBackend,
    RolloutRequest,
    RolloutResult,
    RolloutWorker,
    TaskSlice,
)

if TYPE_CHECKING:
    from worldloop.inference.vllm import VllmWeightSync


@dataclass(frozen=True)
class StepEpisodes:
    """A step's episodes: all that were `sampled`, the valid ones once `rewarded`, and those `kept` to learn from.

    `scale` multiplies the advantages. `metrics` are the stage's own figures about them. `teacher_ratios` has
    log p - log q for each reply token of those that are kept.
    """

    sampled: Sequence[Episode]
    rewarded: Sequence[Episode]
    kept: Sequence[Episode]
    scale: float = 1.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    teacher_ratios: Tensor | None = None


class EpisodeSource(Protocol):
    """Where a stage's episodes come from: rollouts, or stored data."""

    async def episodes(self, step: int, groups: range) -> list[Episode]:
        """The episodes of those groups of a step, in order. Groups past the first draw replace filtered ones."""


@dataclass(frozen=True)
class Collector:
    """Sends rollout requests to the workers, with the learner's current weights."""

    backend: RolloutBackend
    local_worker: RolloutWorker
    learner: Learner
    weight_sync: "VllmWeightSync | None" = None

    async def submit(self, request: RolloutRequest, on_episode: OnEpisode = lambda _: None) -> PendingResult:
        """Submits a request, whose `version.step` must be the number of steps that have been taken."""
        if request.actor is None:
            policy = self.learner.gather_weights(request.version.step)
            if self.weight_sync:
                name = await self.weight_sync.publish(policy, request.version.step)
                request = replace(request, version=replace(request.version, served_as=name))
        return (self.backend if request.can_be_sent else self.local_worker).submit(request, on_episode)


@dataclass
class RolloutSource:
    """Rolls out a stage's tasks, with the policy or another `actor`.

    `tasks` gives the slice for a step and its groups. For async RL, the first draws of up to `ahead` later steps are
    submitted early, as far as the stage's `end`.
    """

    collector: Collector
    tasks: Callable[[int, range], TaskSlice]
    actor: Actor | None
    ahead: int
    end: int
    _submitted: dict[int, PendingResult] = field(default_factory=dict)
    _latest: RolloutResult = field(default_factory=RolloutResult)

    async def episodes(self, step: int, groups: range) -> list[Episode]:
        if groups.start:
            pending = await self._submit(replace(self.tasks(step, groups), spare=0), step)
        else:
            for later in range(step, min(step + self.ahead + 1, self.end)):
                if later not in self._submitted:
                    self._submitted[later] = await self._submit(self.tasks(later, groups), step)
            pending, self._latest = self._submitted.pop(step), RolloutResult()
        result = await pending()
        self._latest += result
        return list(result.episodes)

    def metrics(self, step: int, on_workers: bool) -> dict[str, int]:
        """Figures about all the rollouts of the latest step."""
        metrics = {"sampler_tokens": self._latest.sampler_tokens}
        if on_workers:
            metrics["workers_lost"] = self._latest.workers_lost
        if self.ahead and self.actor is None:
            metrics["staleness"] = staleness(self._latest.episodes, step)
        return metrics

    async def _submit(self, tasks: TaskSlice, steps_taken: int) -> PendingResult:
        learner = self.collector.learner
        version = PolicyVersion(steps_taken, value_head=learner.value_head)
        return await self.collector.submit(RolloutRequest(tasks, version, self.actor, lookahead=bool(learner.critic)))
