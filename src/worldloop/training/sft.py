"""The supervised stage: it imitates demonstrations, chats, a teacher's best episodes, trajectories or documents."""

import bisect
import itertools
import logging
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from worldloop.algorithms.losses import LossInputs, custom_loss
from worldloop.episode import Ending, Episode, Message, ModelCall, Observation, Reply, TokenTrace, Turn
from worldloop.errors import NEW_RUN, PromptError, UsageError
from worldloop.model_loader import open_actor
from worldloop.models.renderer import ChatRenderer, processor_errors
from worldloop.reasoning.strategies import STATEMENT_FIELDS
from worldloop.reasoning.tool_calls import Tools
from worldloop.recipes.schema import Stage
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import Actor
from worldloop.rollout.scripted import Scripted
from worldloop.text import open_text
from worldloop.training.batch import Batch, Loss, Objective, make_batch, traces_of
from worldloop.training.chats import tokenized_chat
from worldloop.training.collector import EpisodeSource, StepEpisodes
from worldloop.training.stage import RunContext, TrainingStage

log = logging.getLogger(__name__)

PASSAGE_BYTES = 2048
_SUFFIXES = (".txt", ".md", ".rst")


class SftStage(TrainingStage):
    """Runs the kinds `sft` and `cpt`."""

    def __init__(self, context: RunContext, index: int, actor: Actor | None) -> None:
        ahead = 0 if context.recipe.stages[index].teacher else context.recipe.cluster.ahead
        super().__init__(context, index, actor, 0, ahead)
        policy, settings = context.learner.policy, self.settings
        self.objective = Objective(partial(NllLoss, settings.loss))
        self._renderer, self._limit = policy.renderer, policy.context_limit(self.agent.sampling.max_context)
        self._documents: EpisodeSource = Documents(settings.documents, context.recipe.seed, self._renderer, self._limit)
        self._passages: Sequence[Episode] = ()

    @staticmethod
    def check(settings: Stage) -> None:
        for path in settings.documents:
            _text_files(path)

    @staticmethod
    def open_actor(context: RunContext, settings: Stage) -> AbstractAsyncContextManager[Actor | None]:
        if settings.teacher is None:
            return nullcontext(Scripted(settings.expert_share))
        if settings.teacher.name == "self" and not settings.teacher.base_url:
            return nullcontext()
        return open_actor(settings.teacher, context.logger.run.path, context.recipe.agent.max_context)

    async def collect(self, step: int) -> StepEpisodes:
        sampled = await self.rollouts.episodes(step, range(self.settings.tasks))
        # The step's metrics count the chats that were truncated or skipped.
        sampled = [
            tokenized_chat(one, self._renderer, self._limit) if one.chat and one.trainable else one for one in sampled
        ]
        self._passages = await self._documents.episodes(step, range(self.settings.passages))
        kept = self._tokenize(self._select([episode for episode in sampled if episode.trainable]), step)
        return StepEpisodes(sampled, kept, kept)

    def make_batch(self, episodes: StepEpisodes, step: int) -> Batch | None:
        learned = [*episodes.kept, *self._passages]
        return make_batch(learned) if learned else None

    def _select(self, episodes: list[Episode]) -> list[Episode]:
        teacher = self.settings.teacher
        kept = rejection_sample(episodes, teacher.threshold) if teacher else episodes
        if teacher and not kept:
            best = max((episode.reward for episode in episodes), default=0.0)
            self.context.logger.health.warn(
                "rejected",
                f"a step learned nothing, since no valid episode of the teacher's reached {teacher.threshold} "
                f"(its best reward was {best:.2f}); learned_episodes in the metrics shows if this goes on",
            )
        return kept

    def _tokenize(self, episodes: Sequence[Episode], step: int) -> list[Episode]:
        fitted = [one if one.chat else tokenized(one, self.agent, self._renderer, self._limit) for one in episodes]
        if any(episode.ending is Ending.CONTEXT_LIMIT for episode in fitted):
            message = f"some demonstrations are longer than {self._limit} tokens, and lose their last turns"
            self.context.logger.health.warn("long", message)
        # The rows of a table have been checked, and one long row must not end a run.
        has_tables = any(tasks.content_digest for tasks in self.context.task_mix.by_stage[self.index])
        if fitted and step == self.start and not has_tables and not any(episode.turns for episode in fitted):
            raise UsageError(f"no demonstration fits in {self._limit} tokens; raise agent.max_context {NEW_RUN}")
        learned, share = [episode for episode in fitted if traces_of(episode)], self.settings.state_only_share
        generator = random.Random(f"state only {self.context.recipe.seed} {step}")
        return [up_to_state(one, self._renderer) if generator.random() < share else one for one in learned]


class NllLoss(Loss):
    """The mean negative log-likelihood of the reply tokens, or the mean of the `custom` loss."""

    def __init__(self, custom: str | None, batch: Batch, _: float, __: Callable[[], Tensor]) -> None:
        super().__init__(batch)
        self._custom = custom and custom_loss(custom)

    def __call__(self, index: Tensor, logprobs: Tensor, entropy: Tensor) -> Tensor:
        inputs = LossInputs(logprobs, logprobs.detach(), torch.ones_like(logprobs))
        return self.term("policy_loss", self._custom(inputs) if self._custom else -logprobs, index)


class Documents:
    """Plain text as a source of episodes. Files are read a passage at a time, so they may be of any size."""

    def __init__(self, paths: Sequence[str], seed: int, renderer: ChatRenderer, max_tokens: int) -> None:
        self._files = [(file, file.stat().st_size) for path in paths for file in _text_files(path)]
        self._seed, self._renderer, self._max_tokens = seed, renderer, max_tokens

    async def episodes(self, step: int, groups: range) -> list[Episode]:
        """Passages as one-turn episodes, with no chat template. Every token but the first has a loss."""
        generator, sizes, episodes = random.Random(f"documents {self._seed} {step}"), [n for _, n in self._files], []
        for path, size in generator.choices(self._files, sizes, k=len(groups)) if sizes else ():
            with path.open("rb") as file:
                file.seek(generator.randrange(0, size, PASSAGE_BYTES))
                # The whole file was checked, so this drops only the halves of characters at the passage's ends.
                text = file.read(PASSAGE_BYTES).decode("utf-8-sig", errors="ignore").replace("\r\n", "\n")
            if (trace := self._renderer.document(text, self._max_tokens)).ids:
                turn = Turn(Observation(), Reply(text, trace=trace))
                episodes.append(Episode("documents", 0, (turn,), Ending.TERMINATED))
        return episodes


def _text_files(name: str) -> list[Path]:
    path = Path(name).expanduser()
    found = sorted(file for file in path.rglob("*") if file.suffix in _SUFFIXES) if path.is_dir() else [path]
    if not (found := [file for file in found if file.is_file() and file.stat().st_size]):
        raise UsageError(f"there is no text in {path}; name a text file, or a folder with {', '.join(_SUFFIXES)} files")
    for file in found:
        with open_text(file) as opened:
            if file.suffix == ".gz" or any("\0" in chunk for chunk in iter(partial(opened.read, 2**20), "")):
                raise UsageError(f"{file} is not UTF-8 text; save it as that, uncompressed")
    return found


def rejection_sample(episodes: Sequence[Episode], threshold: float) -> list[Episode]:
    """Each group's best episode with whole replies in a valid format, if its reward reaches the threshold."""
    valid = [episode for episode in episodes if all(t.well_formed and not t.reply.cut for t in episode.turns)]
    groups = itertools.groupby(valid, lambda episode: episode.group)
    best = [max(group, key=lambda episode: episode.reward) for _, group in groups]
    return [episode for episode in best if episode.reward >= threshold]


def tokenized(episode: Episode, agent: Agent, renderer: ChatRenderer, max_context: int) -> Episode:
    """Another actor's episode, with the ids that the model would have seen and written, as far as they fit."""
    turns: list[Turn] = []
    for turn in episode.turns:
        messages, tools = conversation_of(episode, turn, turns, agent)
        reply = turn.reply
        try:
            with processor_errors():
                trace = renderer.demonstration(messages, reply.whole, reply.calls, tools)
        except PromptError as error:
            log.warning("task %d of %s is skipped: %s", episode.seed, episode.env, error)
            return replace(episode, turns=())
        if len(trace.tokens) > max_context:
            episode = replace(episode, ending=Ending.CONTEXT_LIMIT)
            break
        turns.append(with_trace(turn, trace))
    # A masked turn's ids live on in the contexts of those after it.
    masked = [any(step.masked for step in turn.results) for turn in turns]
    return replace(episode, turns=tuple(with_trace(t, None) if m else t for t, m in zip(turns, masked, strict=True)))


def conversation_of(episode: Episode, turn: Turn, earlier: Sequence[Turn], agent: Agent) -> tuple[list[Message], Tools]:
    """The messages and the tools that ask for a turn's reply, with the ids that the `earlier` turns have now."""
    if turn.call:
        return _retraced(turn.call, earlier), turn.call.tools
    agent = agent.required_to_use(episode.strategy)
    messages = agent.messages(replace(episode, turns=tuple(earlier), last_observation=turn.observation))
    return messages, tuple(agent.tools(episode))


def _retraced(call: ModelCall, turns: Sequence[Turn]) -> list[Message]:
    """A program's messages, with the learner's own ids for the reply that they continue, and none of the teacher's."""
    messages = [replace(message, trace=None) for message in call.messages]
    if call.parent is not None:
        messages[call.start - 1] = replace(messages[call.start - 1], trace=turns[call.parent].reply.trace)
    return messages


def up_to_state(episode: Episode, renderer: ChatRenderer) -> Episode:
    """The episode with only the start of its first reply to learn: up to the token after the stated state."""
    first, *later = episode.turns
    if not (trace := first.reply.trace):
        return episode
    pieces = renderer.pieces(trace.ids)
    if (end := "".join(pieces).find(f"</{STATEMENT_FIELDS['state']}>")) < 0:
        return episode
    count = bisect.bisect_right(list(itertools.accumulate(map(len, pieces))), end) + 1
    start = TokenTrace(trace.context, trace.ids[:count], trace.logprobs[:count])
    return replace(episode, turns=(with_trace(first, start), *(with_trace(turn, None) for turn in later)))


def with_trace(turn: Turn, trace: TokenTrace | None) -> Turn:
    return replace(turn, reply=replace(turn.reply, trace=trace))
