"""Asks a world model for its predictions, through the rollout loop."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from worldloop.envs.base import Env, EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task
from worldloop.episode import Episode, Observation, Step, derive_seed
from worldloop.models.base import Model
from worldloop.reasoning.strategies import read_prediction, write_prediction
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.runs.result_cache import CachedResults, key_of
from worldloop.runs.watcher import Watcher, activity
from worldloop.worldmodel.prompting import Question


@dataclass(frozen=True)
class Answer:
    """A world model's whole reply, with any reasoning. If there was none, `text` is empty and `error` says why."""

    text: str
    error: str | None = None
    cut: bool = False

    @property
    def prediction(self) -> str | None:
        return read_prediction(self.text)[1] if self.text.strip() else None

    def rebuilt(self, question: Question) -> "Answer":
        """With the whole screen in place of its changes, which is what judges and the official script read."""
        if not (question.changes and self.text.strip()):
            return self
        reasoning, prediction, _ = read_prediction(self.text)
        return replace(self, text=write_prediction(question.rebuilt(prediction), reasoning))


class PredictionEnv(Env):
    """Asks the question that the seed numbers. Scores are computed afterwards, from the files."""

    strategy = "next_observation"
    max_turns = 1
    blocking = False

    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions = questions

    def reset(self, seed: int) -> Observation:
        question = self.questions[seed]
        self.instructions, self.history = question.system, question.history
        return Observation(question.prompts[-1])

    def step(self, action: str) -> Step:
        return Step(Observation(), terminated=True)


@dataclass(frozen=True)
class Predictor:
    """Asks a model, and caches its answers under `name`. A question that failed is asked again by the next run."""

    model: Model | None
    name: str
    agent: Agent
    progress: CachedResults
    watcher: Watcher

    async def answer(self, questions: Sequence[Question], title: str, known: Sequence[Answer | None]) -> list[Answer]:
        """Only the questions that have no `known` answer are asked. With no model, they get none."""
        unknown = [question for question, answer in zip(questions, known, strict=True) if answer is None]
        answers = iter(await self._ask(self.model, unknown, title) if self.model else [Answer("")] * len(unknown))
        return [answer or next(answers) for answer in known]

    async def _ask(self, model: Model, questions: Sequence[Question], title: str) -> list[Answer]:
        sampling = astuple(self.agent.sampling)
        keys = [key_of(self.name, sampling, q.system, q.prompts, q.responses, *q.examples) for q in questions]
        new = {key: index for index, key in enumerate(keys) if self.progress.get(key) is None}
        spec = EnvSpec(f"{__name__}:PredictionEnv", {"questions": questions})
        tasks = [Task(spec, index, index, derive_seed(key)) for key, index in new.items()]
        failed: dict[str, Answer] = {}

        def keep(episode: Episode) -> None:
            if episode.turns:
                reply = episode.turns[0].reply
                self.progress.put(keys[episode.seed], astuple(Answer(reply.whole, cut=reply.cut)))
            else:
                failed[keys[episode.seed]] = Answer("", episode.error or "the row does not fit in the model's context")
            self.watcher.advance()

        with activity(self.watcher, title, len(questions), len(questions) - len(new)):
            async with EnvPool() as pool:
                await play(model, tasks, self.agent, pool, on_episode=keep)
        answers = [failed.get(key) or Answer(*self.progress.get(key)) for key in keys]
        return [answer.rebuilt(question) for answer, question in zip(answers, questions, strict=True)]
