"""On-policy distillation: a teacher scores the tokens that the student sampled."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

from torch import Tensor

from worldloop.episode import Episode, Message, Observation, TokenTrace, Turn, kind_of
from worldloop.errors import UsageError
from worldloop.inference.scheduler import Scheduler
from worldloop.model_loader import load_model
from worldloop.models.logprobs import Sample
from worldloop.reasoning.tool_calls import written
from worldloop.recipes.schema import ModelSettings, TeacherSettings
from worldloop.rollout.agent import Agent
from worldloop.text import prompt
from worldloop.training.batch import samples_of, traces_of
from worldloop.training.learner import Learner
from worldloop.training.sft import conversation_of, with_trace

ROUNDING = 1e-4
"""A smaller difference of log-probabilities counts as none. AdamW would make a whole step of the rounding alone."""


Scorer = Callable[[Sequence[Sample]], Awaitable[Tensor]]


@dataclass(frozen=True)
class Teacher:
    """`score` gives its log-probabilities. With none, the student is its own teacher, and is shown a demonstration."""

    score: Scorer | None
    student: Learner
    agent: Agent

    @classmethod
    async def load(cls, settings: TeacherSettings, student: Learner, agent: Agent) -> Self:
        if settings.name == "self" and not settings.base_url:
            return cls(None, student, agent)
        if settings.base_url:
            from worldloop.inference.vllm import VllmScorer  # The SDK is slow to import.

            served = VllmScorer(settings, student.policy.renderer)
            score: Scorer = served.logprobs
            is_same = await served.shares_vocabulary()
        else:
            policy = cast(Scheduler, await load_model(settings, None, ModelSettings(name=settings.name))).policy
            score = partial(_local_logprobs, settings.name, Learner(policy, student.budget.tokens))
            ours, theirs = (one.renderer.tokenizer.get_vocab() for one in (student.policy, policy))
            is_same = ours.items() <= theirs.items()
        if not is_same:
            raise UsageError(
                f"the teacher {settings.name} has another vocabulary than the student. "
                "Choose one of the same family, or learn from its replies in an sft stage"
            )
        return cls(score, student, agent)

    async def log_ratios(self, episodes: Sequence[Episode]) -> Tensor:
        """[reply tokens]: log p - log q at a temperature of 1. Its expectation there is KL(student || teacher)."""
        samples = [sample for episode in episodes for sample in samples_of(traces_of(episode))]
        if self.score:
            taught = await self.score(samples)
        else:
            shown = (self._with_demonstration(episode, episodes) for episode in episodes)
            taught = self.student.unscaled_logprobs([sample for traces in shown for sample in samples_of(traces)])
        ratios = self.student.unscaled_logprobs(samples) - taught
        return ratios.where(ratios.abs() > ROUNDING, 0.0)

    def _with_demonstration(self, episode: Episode, others: Sequence[Episode]) -> list[TokenTrace]:
        """The sampled ids, in contexts whose system message has the task's answer, or else a solved episode of it."""
        solved = (one for one in others if one.group == episode.group and one.success)
        shown = episode.reference.answer if episode.reference else ""
        shown = shown or next(("\n".join(written(turn.reply) for turn in one.turns) for one in solved), "")
        if not shown:
            return traces_of(episode)
        renderer, turns = self.student.policy.renderer, list[Turn]()
        for turn in episode.turns:
            messages, tools = conversation_of(episode, turn, turns, self.agent)
            context = renderer.encode(_with_preface(messages, prompt("training", "demonstration", text=shown)), tools)
            turns.append(with_trace(turn, turn.reply.trace and replace(turn.reply.trace, context=context)))
        return traces_of(replace(episode, turns=tuple(turns)))


async def _local_logprobs(name: str, teacher: Learner, samples: Sequence[Sample]) -> Tensor:
    renderer = teacher.policy.renderer
    for span in {span.image.size: span for sample in samples for span in sample.tokens.image_spans}.values():
        kind = kind_of(span.image)
        if (length := renderer.length_of(span.image) if kind in renderer.placeholder_ids else 0) != span.length:
            raise UsageError(
                f"the teacher {name} makes {length} tokens of one {kind}, and the student {span.length}; "
                "choose a teacher that has the student's processor"
            )
    return teacher.unscaled_logprobs(samples)


def _with_preface(messages: Sequence[Message], preface: str) -> list[Message]:
    own = [message for message in messages[:1] if message.role == "system"]
    system = Message("system", Observation(preface, *(part for message in own for part in message.content.parts)))
    return [system, *messages[len(own) :]]
