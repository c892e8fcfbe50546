"""Chats in training: their tokens, and the loss on those that are held out."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

from worldloop.episode import LOSS, Ending, Episode, Turn
from worldloop.errors import NEW_RUN, ContextFull, PromptError, UsageError
from worldloop.models.renderer import ChatRenderer, processor_errors
from worldloop.rollout.scores import by_env, clustered_measure, score_row
from worldloop.training.batch import samples_of, traces_of
from worldloop.training.learner import Learner
from worldloop.training.run_logger import NOT_SAMPLED

log = logging.getLogger(__name__)

Scored = tuple[Episode, Sequence[float]]
"""A chat's episode, and the loss of each of its reply tokens."""


def tokenized_chat(episode: Episode, renderer: ChatRenderer, max_context: int) -> Episode:
    """A chat's episode with the ids of its replies. A chat that is longer than `max_context` is truncated there."""
    assert episode.chat is not None
    turns: list[Turn] = []
    try:
        # The replies that have no room at all are left out.
        with processor_errors(), suppress(ContextFull):
            traces = renderer.chat_traces(episode.chat, episode.tools, max_context)
            for turn, trace in zip(episode.turns, traces, strict=False):
                cut = trace.ids[-1] not in renderer.stop_ids
                turns.append(replace(turn, reply=replace(turn.reply, trace=trace, cut=cut)))
        fault = f"its first prompt does not fit in {max_context} tokens"
    except PromptError as error:
        turns, fault = [], str(error)
    if not turns:
        log.warning("%s is skipped: %s", episode.chat.where, fault)
    is_whole = len(turns) == len(episode.turns) and not turns[-1].reply.cut
    return replace(episode, turns=tuple(turns), ending=episode.ending if is_whole else Ending.CONTEXT_LIMIT)


def with_losses(episodes: Sequence[Episode], learner: Learner, max_context: int | None) -> list[Scored]:
    """Scores chats with the learner's weights. A turn's measure `loss` is the mean over the chat's tokens so far."""
    renderer, limit = learner.policy.renderer, learner.policy.context_limit(max_context)
    episodes = [tokenized_chat(one, renderer, limit) if one.trainable else replace(one, turns=()) for one in episodes]
    samples = [sample for episode in episodes for sample in samples_of(traces_of(episode))]
    coming = iter((-learner.unscaled_logprobs(samples)).tolist() if samples else ())
    scored: list[Scored] = []
    for episode in episodes:
        losses, turns = list[float](), []
        for turn, trace in zip(episode.turns, traces_of(episode), strict=True):
            losses += islice(coming, len(trace.ids))
            results = tuple(replace(step, measures={LOSS: fmean(losses)}) for step in turn.results)
            turns.append(replace(turn, reply=replace(turn.reply, trace=None), results=results))
        scored.append((replace(episode, turns=tuple(turns), metric=LOSS), losses))
    return scored


def loss_figures(scored: Sequence[Scored]) -> dict[str, Any]:
    """The mean loss over all reply tokens. Its interval takes only chats with different keys to be independent."""
    clusters: defaultdict[str | None, list[float]] = defaultdict(list)
    for episode, losses in scored:
        clusters[episode.task_key] += losses
    if not any(clusters.values()):
        label = scored[0][0].env
        raise UsageError(f"no held-out chat of {label} can be scored; fix them, or raise agent.max_context {NEW_RUN}")
    loss = clustered_measure([losses for losses in clusters.values() if losses], may_be_share=False)
    return {LOSS: loss.mean, "loss_interval": (max(loss.interval[0], 0.0), loss.interval[1]), "loss_tokens": loss.count}


def loss_row(scored: Sequence[Scored]) -> dict[str, Any]:
    """A row of metrics whose score is the loss. For a mix, each environment's is under `by_env`."""
    episodes, figures = [episode for episode, _ in scored], loss_figures(scored)
    row: dict[str, Any] = score_row(episodes) | figures
    row |= NOT_SAMPLED
    row |= {"metric": LOSS, "score": figures[LOSS], "score_interval": figures["loss_interval"]}
    if len(labels := sorted(by_env(episodes))) > 1:
        row["by_env"] = {label: loss_row([one for one in scored if one[0].env == label]) for label in labels}
    return row
