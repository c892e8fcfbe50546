"""Hindsight relabelling: the policy learns the true statements about the actions that it chose itself."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np

from worldloop.episode import Episode, TokenTrace
from worldloop.models.logprobs import Sample
from worldloop.models.renderer import ChatRenderer


def corrections_of(episode: Episode, renderer: ChatRenderer, max_context: int) -> list[Sample]:
    """Each relabelled reply that differs from the sampled one, with only the differing tokens as its targets."""
    corrections = []
    for turn in episode.turns:
        if turn.relabelled is None or not (sampled := turn.reply.trace) or turn.relabelled == turn.reply.whole:
            continue
        ids = renderer.written_ids(turn.relabelled)
        trace = TokenTrace(sampled.context, ids, (0.0,) * len(ids))
        if len(trace.tokens) <= max_context and (places := differences(sampled.ids, ids)):
            corrections.append(Sample(trace.tokens, len(sampled.context) + np.array(places)))
    return corrections


def differences(sampled: Sequence[int], relabelled: Sequence[int]) -> list[int]:
    """The places in `relabelled` of the tokens that are new, and of each token that follows a deletion."""
    edits = SequenceMatcher(None, sampled, relabelled, autojunk=False).get_opcodes()
    spans = [range(start, max(stop, start + 1)) for kind, _, _, start, stop in edits if kind != "equal"]
    return [place for span in spans for place in span if place < len(relabelled)]
