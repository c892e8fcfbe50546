"""A recipe's rewards, paid to finished episodes."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from worldloop.episode import Episode
from worldloop.reasoning.rewards import (
    STATEMENT_FIELDS,
    FormatReward,
    RepetitionPenalty,
    Reward,
    TurnParts,
    WorldModelingReward,
    pay,
)
from worldloop.recipes.schema import RewardSettings


@dataclass(frozen=True)
class TaskReward(Reward):
    """Scales what the environment paid."""

    weight: float

    async def __call__(self, group: Sequence[Episode]) -> list[list[TurnParts]]:
        return [[{"task": self.weight * turn.rewards["task"]} for turn in episode.turns] for episode in group]


class Rewards:
    """Held-out episodes leave the repetition penalty out, so that they never change what training is paid."""

    def __init__(self, settings: RewardSettings, *, training: bool) -> None:
        self._rewards: dict[str, Reward] = {"task": TaskReward(settings.task)}
        if settings.format:
            self._rewards["format"] = FormatReward(settings.format, settings.shaping)
        for name in STATEMENT_FIELDS:
            if weight := getattr(settings, name):
                self._rewards[name] = WorldModelingReward(name, weight, settings.shaping)
        if settings.repetition and training:
            self._rewards["repetition"] = RepetitionPenalty(settings.repetition, settings.repetition_window)

    async def pay(self, episodes: Sequence[Episode]) -> list[Episode]:
        groups = itertools.groupby(episodes, lambda episode: (episode.env, episode.group))
        paid = await asyncio.gather(*(self._pay_group(list(group)) for _, group in groups))
        return [episode for group in paid for episode in group]

    async def _pay_group(self, group: Sequence[Episode]) -> list[Episode]:
        shaped = any(episode.shaped for episode in group)
        return await pay(group, [self._rewards["task"]] if shaped else list(self._rewards.values()))

    def state_dict(self) -> dict[str, Any]:
        return {name: reward.state_dict() for name, reward in self._rewards.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, saved in state.items():
            self._rewards[name].load_state_dict(saved)
