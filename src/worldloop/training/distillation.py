"""On-policy distillation: a teacher scores the tokens that the student sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

from torch import Tensor

from worldloop.episode import Episode, Message, Observation, TokenTrace, Turn
from worldloop.errors import UsageError
from worldloop.inference.scheduler import Scheduler
from worldloop.model_loader import load_model
from worldloop.models.logprobs import Sample
from worldloop.reasoning.tool_calls import written
from worldloop.recipes.schema import ModelSettings, TeacherSettings
from worldloop.rollout.agent import Agent
from worldloop.text import prompt
from worldloop.training.batch import Batch, samples_of, traces_of
from worldloop.training.learner import Learner
from worldloop.training.sft import conversation_of, with_trace

ROUNDING = 1e-4
"""A smaller difference of log-probabilities counts as none. AdamW would make a whole step of the rounding alone."""


@dataclass(frozen=True)
class Teacher:
    """Scores a student's tokens with `model`. If that is the student itself, it is shown a demonstration."""

    name: str
    model: Learner
    student: Learner
    agent: Agent

    @classmethod
    async def load(cls, settings: TeacherSettings, student: Learner, agent: Agent) -> Self:
        if settings.name == "self":
            return cls(settings.name, student, student, agent)
        policy = cast(Scheduler, await load_model(settings, None, ModelSettings(name=settings.name))).policy
        ours, theirs = (one.renderer.tokenizer.get_vocab() for one in (student.policy, policy))
        if differing := sum(theirs.get(token) != number for token, number in ours.items()):
            raise UsageError(
                f"the teacher {settings.name} has another vocabulary: {differing:,} of the student's {len(ours):,} "
                "tokens differ. Choose one of the same family, or learn from its replies in an sft stage"
            )
        return cls(settings.name, Learner(policy, student.budget.tokens), student, agent)

    def log_ratios(self, episodes: Sequence[Episode], batch: Batch) -> Tensor:
        """[reply tokens]: log p - log q at a temperature of 1. Its expectation there is KL(student || teacher)."""
        if self.model is self.student:
            shown = (self._with_demonstration(episode, episodes) for episode in episodes)
            samples = [sample for traces in shown for sample in samples_of(traces)]
        else:
            self._check_images(samples := batch.all_samples)
        ratios = self.student.unscaled_logprobs(batch.all_samples) - self.model.unscaled_logprobs(samples)
        return ratios.where(ratios.abs() > ROUNDING, 0.0)

    def _check_images(self, samples: Sequence[Sample]) -> None:
        renderer = self.model.policy.renderer
        for span in {span.image.size: span for sample in samples for span in sample.tokens.image_spans}.values():
            if (length := renderer.length_of(span.image) if renderer.sees else 0) != span.length:
                raise UsageError(
                    f"the teacher {self.name} makes {length} tokens of an image, and the student {span.length}; "
                    "choose a teacher that has the student's processor"
                )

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


def _with_preface(messages: Sequence[Message], preface: str) -> list[Message]:
    own = [message for message in messages[:1] if message.role == "system"]
    system = Message("system", Observation(preface, *(part for message in own for part in message.content.parts)))
    return [system, *messages[len(own) :]]
