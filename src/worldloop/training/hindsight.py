"""Hindsight relabelling: the policy learns the true statements about the actions that it chose itself."""

from collections.abc import Sequence

import numpy as np

from worldloop.episode import Episode, TokenTrace
from worldloop.models.logprobs import Sample
from worldloop.models.renderer import ChatRenderer


def corrections_of(episode: Episode, renderer: ChatRenderer, max_context: int) -> list[Sample]:
    """Each relabelled reply that differs from the sampled one. All its tokens but the agent's choices are targets."""
    corrections = []
    for turn in episode.turns:
        text, sampled = "".join(turn.relabelled), turn.reply.trace
        if not text or not sampled or text == turn.reply.whole:
            continue
        ids = renderer.written_ids(text)
        trace = TokenTrace(sampled.context, ids, (0.0,) * len(ids))
        if len(trace.tokens) <= max_context:
            chosen = [*are_choices(renderer.pieces(ids[:-1]), turn.relabelled), False]
            corrections.append(Sample(trace.tokens, len(sampled.context) + np.flatnonzero(np.logical_not(chosen))))
    return corrections


def are_choices(pieces: Sequence[str], parts: Sequence[str]) -> list[bool]:
    """For each token: whether it spells an action, which is every second part, or goes on or stops after one."""
    ends, bounds = np.cumsum(list(map(len, pieces))), np.cumsum(list(map(len, parts)))
    bounds += ends[-1] - bounds[-1]  # A chat template may have changed the reply's start, but not its end.
    starts, spans = ends - list(map(len, pieces)), list(zip(bounds[:-1:2], bounds[1::2], strict=True))
    return [
        any(first < end and start <= last for first, last in spans) for start, end in zip(starts, ends, strict=True)
    ]
