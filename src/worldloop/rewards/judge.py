"""Rewards that ask a judge: for statements about a state that is given only in words, and for whole episodes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from worldloop.concurrency import all_of
from worldloop.episode import Episode, State, derive_seed
from worldloop.errors import ModelError
from worldloop.models.base import Model
from worldloop.models.judge import ask_for_verdict
from worldloop.reasoning.states.text import TextState
from worldloop.reasoning.strategies import STATEMENT_FIELDS, Parsed, Strategy, stated_truths
from worldloop.reasoning.tool_calls import written
from worldloop.recipes.rewards import RewardJudgeSettings
from worldloop.rewards.functions import Reward, RewardParts
from worldloop.text import prompt


@dataclass(frozen=True)
class StatementJudge:
    """Scores statements with a judge. With no verdict the episode fails, so a guessed score is never trained on."""

    model: Model
    max_tokens: int

    async def accuracy(
        self, strategy: Strategy, parsed: Parsed, before: State | None, after: State | None, rules: str
    ) -> dict[str, float]:
        """The scores that `statement_accuracy` leaves open."""
        return {
            name: await self._score(parsed.fields[STATEMENT_FIELDS[name]], truth, rules) if parsed.well_formed else 0.0
            for name, truth in stated_truths(strategy, before, after).items()
            if isinstance(truth, TextState)
        }

    async def _score(self, statement: str, truth: TextState, rules: str) -> float:
        if (copied := truth.score(statement)) or not statement:
            return copied
        system, data = (
            prompt("rewards", "statement_judge"),
            {"rules": rules, "truth": truth.text, "statement": statement},
        )
        return (await ask_for_verdict(self.model, system, data, ("agreement",), (0, 1), self.max_tokens)).total


@dataclass(frozen=True)
class RubricReward(Reward):
    """The judge's score of a whole episode, from 0 to 10, as a share. With no verdict, the episode fails.

    A judge that `ranks` scores all of a group's episodes in one call.
    """

    weight: float
    rubric: str | None
    model: Model
    settings: RewardJudgeSettings

    async def __call__(self, group: Sequence[Episode]) -> list[RewardParts]:
        if self.settings.ranks and len(group) > 1:
            return await self._rank(group)
        return await all_of([self._score(episode) for episode in group])

    async def _score(self, episode: Episode) -> RewardParts:
        data = {"rules": episode.rules, "turns": _turns(episode), "reference_answer": _answer(episode)}
        return (await self._ask("episode_judge", data, ["quality"], self._images(episode)))["quality"]

    async def _rank(self, group: Sequence[Episode]) -> list[RewardParts]:
        """The order is shuffled, since judges favour some places. The episodes' own content fixes it."""
        turns = [_turns(episode) for episode in group]
        order = random.Random(derive_seed(turns)).sample(range(len(group)), len(group))
        names = {index: f"episode_{place}" for place, index in enumerate(order, start=1)}
        shown = [
            {"name": name, "turns": turns[index]}
            | ({"pictures": len(self._images(group[index]))} if self.settings.sees else {})
            for index, name in names.items()
        ]
        data = {"rules": group[0].rules, "episodes": shown, "reference_answer": _answer(group[0])}
        images = [image for index in order for image in self._images(group[index])]
        parts = await self._ask("group_judge", data, list(names.values()), images)
        return [parts[names[index]] for index in range(len(group))]

    async def _ask(self, task: str, data: Any, names: list[str], images: Sequence[Image]) -> dict[str, RewardParts]:
        system = prompt("rewards", task, rubric=self.rubric or prompt("rewards", "episode_rubric"))
        try:
            verdict = await ask_for_verdict(self.model, system, data, names, (0, 10), self.settings.max_tokens, images)
        except ModelError as error:
            return dict.fromkeys(names, error)
        return {name: {"model": self.weight * score / 10} for name, score in verdict.scores.items()}

    def _images(self, episode: Episode) -> list[Image]:
        return [image for turn in episode.turns for image in turn.observation.images if self.settings.sees]


def _turns(episode: Episode) -> list[dict[str, str]]:
    turns = [{"shown": turn.observation.text, "reply": written(turn.reply)} for turn in episode.turns]
    if episode.turns[-1].call and episode.last_observation:
        turns[-1]["program_output"] = episode.last_observation.text
    return turns


def _answer(episode: Episode) -> str | None:
    return (episode.reference and episode.reference.answer) or None
