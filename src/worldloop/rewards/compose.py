"""Combines a recipe's rewards, and applies them to finished episodes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from worldloop.concurrency import all_of
from worldloop.episode import Ending, Episode
from worldloop.errors import EpisodeError
from worldloop.reasoning.strategies import STATEMENT_FIELDS
from worldloop.recipes.algorithm import AlgorithmSettings
from worldloop.recipes.rewards import FAMILIES, RewardSettings
from worldloop.rewards.custom import CustomReward
from worldloop.rewards.functions import (
    FormatReward,
    LengthReward,
    OverlongPenalty,
    ProcessReward,
    RepetitionPenalty,
    Reward,
    RewardParts,
    TaskReward,
    TurnParts,
    WorldModelingReward,
    by_turn,
)
from worldloop.rewards.judge import RubricReward, StatementJudge

_ADDED_BY_SHAPED = ("format", *STATEMENT_FIELDS, "repetition")


def penalties_of(algorithm: AlgorithmSettings, reply_tokens: int) -> list[Reward]:
    """The rewards that are part of an algorithm."""
    penalty = OverlongPenalty(algorithm.overlong, algorithm.overlong_buffer, algorithm.max_length, reply_tokens)
    return [penalty] if algorithm.overlong else []


class Rewards:
    """A recipe's rewards. Held-out episodes get an instance of their own, which leaves out the repetition penalty."""

    def __init__(self, settings: RewardSettings, *, training: bool, judge: StatementJudge | None = None) -> None:
        families = {name: getattr(settings, name) for name in FAMILIES}
        self._rewards: dict[str, Reward] = {"task": TaskReward(settings.task, families)}
        if settings.format:
            self._rewards["format"] = FormatReward(settings.format, settings.shaping)
        for name in STATEMENT_FIELDS:
            if weight := getattr(settings, name):
                self._rewards[name] = WorldModelingReward(name, weight, settings.shaping)
        if settings.repetition and training:
            self._rewards["repetition"] = RepetitionPenalty(settings.repetition, settings.repetition_window)
        if settings.length:
            self._rewards["length"] = LengthReward(settings.length)
        if settings.process:
            self._rewards["process"] = ProcessReward(settings.process)
        if settings.model and settings.judge and judge:
            self._rewards["model"] = RubricReward(settings.model, settings.rubric, judge.model, settings.judge)
        for own in settings.own:
            self._rewards[own.label] = CustomReward(own)

    async def compute_rewards(self, episodes: Sequence[Episode], more: Sequence[Reward] = ()) -> list[Episode]:
        """The same episodes, in order. One that a judge could not score has failed."""
        valid = [episode for episode in episodes if episode.trainable]
        groups = itertools.groupby(valid, lambda episode: (episode.env, episode.group))
        rewarded = itertools.chain(*await all_of([self._score_group(list(group), more) for _, group in groups]))
        return [next(rewarded) if episode.trainable else episode for episode in episodes]

    async def _score_group(self, group: Sequence[Episode], more: Sequence[Reward]) -> list[Episode]:
        left_out = _ADDED_BY_SHAPED if any(episode.shaped for episode in group) else ()
        return await compute_rewards(
            group, [*(reward for name, reward in self._rewards.items() if name not in left_out), *more]
        )

    def state_dict(self) -> dict[str, Any]:
        return {name: reward.state_dict() for name, reward in self._rewards.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A fork may have other rewards than the run that saved the state."""
        for name in state.keys() & self._rewards.keys():
            self._rewards[name].load_state_dict(state[name])


async def compute_rewards(group: Sequence[Episode], rewards: Sequence[Reward]) -> list[Episode]:
    """The episodes, with the rewards' parts in place of the environment's own. Parts of one name add up."""
    results = [await reward(group) for reward in rewards]
    return [_with_rewards(episode, own) for episode, *own in zip(group, *results, strict=True)]


def _with_rewards(episode: Episode, results: Sequence[RewardParts]) -> Episode:
    totals: list[TurnParts] = [{} for _ in episode.turns]
    for result in results:
        if isinstance(result, EpisodeError):
            return replace(episode, ending=Ending.FAILED, success=False, error=str(result))
        for total, parts in zip(totals, by_turn(result, episode), strict=True):
            total |= {name: total.get(name, 0.0) + value for name, value in parts.items()}
    turns = (replace(turn, rewards=total) for turn, total in zip(episode.turns, totals, strict=True))
    return replace(episode, turns=tuple(turns))
