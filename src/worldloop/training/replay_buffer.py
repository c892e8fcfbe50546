"""Selective sample replay: earlier episodes take the place of those whose advantage is 0."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from worldloop.clips import media_record, restored_media
from worldloop.episode import (
    Ending,
    Episode,
    ImageSpan,
    Observation,
    Reply,
    Tokens,
    TokenTrace,
    Turn,
)
from worldloop.runs.files import encode, read_record
from worldloop.training.batch import Batch, make_batch, traces_of

FILE = "replay.json"


class ReplayBuffer:
    """The latest `size` episodes that had an advantage, with their tokens and those advantages."""

    def __init__(self, size: int, alpha: float) -> None:
        self._alpha, self._kept = alpha, deque[tuple[Episode, Tensor]](maxlen=size)

    def fill(self, episodes: Sequence[Episode], batch: Batch, seed: int) -> Batch:
        """Draws with replacement, in proportion to mean |A| ** alpha, from what earlier steps have left here."""
        assert batch.advantages is not None
        own = zip(episodes, batch.advantages.split(batch.episodes.bincount().tolist()), strict=True)
        useful = [(_only_tokens(episode), advantages) for episode, advantages in own if advantages.any()]
        weights = [advantages.abs().mean().item() ** self._alpha for _, advantages in self._kept]
        drawn = random.Random(seed).choices(self._kept, weights, k=len(episodes) - len(useful)) if any(weights) else []
        self._kept += useful
        if not drawn:
            return batch
        chosen, advantages = zip(*useful, *drawn, strict=True)
        settings: dict[str, Any] = {"importance_cap": batch.importance_cap, "max_turns": batch.max_turns}
        return replace(make_batch(chosen), advantages=torch.cat(advantages), off_policy=True, **settings)

    def save(self, folder: Path) -> None:
        traces = [trace for episode, _ in self._kept for trace in traces_of(episode)]
        images = {str(span.digest): span.image for trace in traces for span in trace.context.image_spans}
        episodes = [
            {
                "traces": [
                    [
                        one.context.ids,
                        [(str(s.digest), s.length) for s in one.context.image_spans],
                        one.ids,
                        one.logprobs,
                    ]
                    for one in traces_of(episode)
                ],
                "advantages": advantages.tolist(),
                "success": episode.success,
                "noised": episode.noised,
            }
            for episode, advantages in self._kept
        ]
        record = {"episodes": episodes, "images": {name: media_record(image) for name, image in images.items()}}
        (folder / FILE).write_text(encode(record), encoding="utf-8")

    def restore(self, folder: Path) -> None:
        """A fork of a run that had no replay starts with none."""
        if not (folder / FILE).exists():
            return
        record = read_record(folder / FILE)
        images = {name: restored_media(stored) for name, stored in record["images"].items()}
        for stored in record["episodes"]:
            traces = []
            for context, shown, ids, logprobs in stored["traces"]:
                spans = tuple(ImageSpan(images[name], int(name), length) for name, length in shown)
                traces.append(TokenTrace(Tokens(tuple(context), spans), tuple(ids), tuple(logprobs)))
            self._kept.append(
                (_episode(traces, stored["success"], stored["noised"]), torch.tensor(stored["advantages"]))
            )


def _only_tokens(episode: Episode) -> Episode:
    return _episode(traces_of(episode), episode.success, episode.noised)


def _episode(traces: Sequence[TokenTrace], success: bool, noised: bool) -> Episode:
    turns = tuple(Turn(Observation(), Reply("", trace=trace)) for trace in traces)
    return Episode("", 0, turns, Ending.TERMINATED, success, noised=noised)
