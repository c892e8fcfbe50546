"""The world-model task as environments, so that the trainer can train on it."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from worldloop.envs.base import Env
from worldloop.episode import Observation, Step, derive_seed
from worldloop.recipes.validation import validate
from worldloop.text import prompt
from worldloop.worldmodel.corpus import Corpus, file_named
from worldloop.worldmodel.filters import keeps_loss
from worldloop.worldmodel.judge import Judge, open_judge
from worldloop.worldmodel.prompting import Question, ask, observation_message, vocabulary
from worldloop.worldmodel.scoring import VERIFIERS, holds_output, measure, output_scores, same
from worldloop.worldmodel.settings import TaskSettings

RULE_WEIGHT = 0.1


class _OnCorpus(Env):
    blocking = False

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.settings = corpus, corpus.settings

    def splits(self) -> Mapping[str, Sequence[int]]:
        return self.corpus.splits

    def task_key(self) -> str:
        return self.trajectory.id

    def _load(self, seed: int) -> None:
        self.trajectory, self.index = self.corpus.example(seed)

    def _question(self) -> Question:
        """Returns the current question. Training draws a system prompt for each trajectory; tests get the first."""
        template = derive_seed(self.trajectory.id) if self.trajectory.own_split == "train" else 0
        return ask(self.trajectory, self.index, self.settings, template, self.corpus.logs)


class NextObservation(_OnCorpus):
    """Predict what a logged action led to. Success is an exact match."""

    strategy = "next_observation"
    max_turns = 1

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Callable[[], Env]]:
        corpus = _open_corpus(options, folder, whole=False)
        async with open_judge(corpus.settings.judge, folder) as judge:
            yield lambda: cls(corpus, judge)

    def __init__(self, corpus: Corpus, judge: Judge | None) -> None:
        super().__init__(corpus)
        self.judge = judge

    def reset(self, seed: int) -> Observation:
        self._load(seed)
        self.question = self._question()
        self.instructions, self.history = self.question.system, self.question.history
        return Observation(self.question.prompts[-1])

    async def step(self, action: str) -> Step:
        """Rewards 0.9 of the rubric or the judge-free score, and 0.1 of the verifiers, all from 0 to 1."""
        question, action = self.question, self.question.rebuilt(action)
        measures = measure(question, action)
        if self.settings.baselines and self.trajectory.own_split != "train":
            copied = self.corpus.nearest.output_for(question.actions[-1])
            measures |= output_scores(question, "lenient", holds_output(question, action))
            measures |= output_scores(question, "copy_baseline", same(copied, question.output))
        # In training, an exact prediction has the full reward with no call to the judge. The expert's are all exact.
        if self.judge and not (measures["exact"] and self.trajectory.own_split == "train"):
            measures["rubric"] = ((await self.judge.grade(question, action)).total - 1) / 4
        rule = fmean(measures[name] for name in VERIFIERS if name in measures)
        reward = (1 - RULE_WEIGHT) * measures.get("rubric", measures["judge_free"]) + RULE_WEIGHT * rule
        exact = bool(measures["exact"])
        return Step(Observation(question.truth), reward, terminated=True, success=exact, measures=measures)

    def expert(self) -> str:
        return self.question.target

    def explain(self) -> str | None:
        question = self.question
        if not self.settings.reasoning:
            return None
        if writer := question.writer:
            return prompt("worldmodel", "why_written", turn=writer)
        new_words = vocabulary(question.output) - vocabulary(question.actions[-1])
        from_start = new_words & vocabulary(self.trajectory.initial_state)
        return prompt("worldmodel", "why_initial" if from_start else "why_action" if question.output else "why_silent")


class Replay(_OnCorpus):
    """A whole trajectory, whose expert says each observation in turn. A `cpt` stage learns from it."""

    strategy = "raw"

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Callable[[], Env]]:
        corpus = _open_corpus({**options, "history": None, "grounding": 0}, folder, whole=True)
        yield lambda: cls(corpus)

    def reset(self, seed: int) -> Observation:
        self._load(seed)
        self.question = self._question()
        self.instructions, self.max_turns = self.question.system, len(self.trajectory.turns)
        return Observation(self.question.current_prompt)

    def step(self, action: str) -> Step:
        masked = self.settings.loss_masking and not keeps_loss(self.question, f"{self.trajectory.id} {self.index}")
        self.index += 1
        if self.index == len(self.trajectory.turns):
            return Step(Observation(), terminated=True, masked=masked, measures={"masked": masked})
        self.question = self._question()
        return Step(Observation(self.question.current_prompt), masked=masked, measures={"masked": masked})

    def expert(self) -> str:
        return observation_message(self.question.target)


def _open_corpus(options: Mapping[str, Any], folder: Path | None, *, whole: bool) -> Corpus:
    settings = validate(TaskSettings, dict(options), lambda _: "options")
    return Corpus(file_named(settings.data, folder), settings, whole=whole)
