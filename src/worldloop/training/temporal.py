"""T-GRPO: a bonus for right answers about a video, unless the policy does clearly better on its frames shuffled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from worldloop.algorithms.filters import groups_of
from worldloop.envs.base import EnvSpec
from worldloop.envs.tasks import Task
from worldloop.episode import Episode, derive_seed
from worldloop.inference.engine import PolicyVersion
from worldloop.rewards.functions import Reward
from worldloop.rollout.ablations import ABLATIONS, SHUFFLED_FRAMES
from worldloop.training.collector import Collector
from worldloop.training.rollout_worker import RolloutRequest

NAME = "temporal"
RATIO = 0.8
RIGHT_ABOVE = 0.1


def accuracy(episode: Episode) -> float:
    """The environment's own reward."""
    return sum(step.reward for turn in episode.turns for step in turn.results)


@dataclass(frozen=True)
class TemporalBonus(Reward):
    """`weight` for each right episode, if its group's mean accuracy p is at least 0.8 p' on `shuffled` frames."""

    weight: float
    shuffled: Mapping[int, float]

    async def __call__(self, group: Sequence[Episode]) -> list[dict[str, float]]:
        if group[0].group not in self.shuffled:
            return [{} for _ in group]
        is_earned = fmean(map(accuracy, group)) >= RATIO * self.shuffled[group[0].group]
        return [{NAME: self.weight * (is_earned and accuracy(episode) > RIGHT_ABOVE)} for episode in group]


async def shuffled_accuracies(
    episodes: Sequence[Episode], mix: Sequence[EnvSpec], collector: Collector, step: int, seed: int
) -> dict[int, float]:
    """For each group that begins with a video: the mean accuracy of half as many episodes on shuffled frames."""
    specs, tasks = {spec.label: spec for spec in mix}, []
    for first, *others in groups_of([episode for episode in episodes if episode.trainable]):
        if ABLATIONS[SHUFFLED_FRAMES].applies_to(first.turns[0].observation):
            streams = (derive_seed(NAME, seed, step, first.group, at) for at in range(max((len(others) + 1) // 2, 1)))
            tasks += [Task(specs[first.env], first.seed, first.group, stream) for stream in streams]
    if not tasks:
        return {}
    pending = await collector.submit(RolloutRequest(tasks, PolicyVersion(step), ablation=SHUFFLED_FRAMES))
    played = [episode for episode in (await pending()).episodes if episode.trainable]
    return {group[0].group: fmean(map(accuracy, group)) for group in groups_of(played)}


def bonus_cancels(episodes: Sequence[Episode]) -> bool:
    """Whether the bonus only stretched groups that have two different rewards, which standardising undoes."""
    paid = [group for group in groups_of(episodes) if any(one.turns[-1].rewards.get(NAME) for one in group)]
    levels = [len({round(episode.reward, 9) for episode in group}) for group in paid]
    return max(levels, default=0) == 2
