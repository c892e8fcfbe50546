"""What a stage hands to the learner: a batch of tokens, and the loss to minimise on it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from worldloop.algorithms.losses import Average, token_weights
from worldloop.episode import Episode, TokenTrace
from worldloop.models.logprobs import Sample
from worldloop.recipes.cluster import IMPORTANCE_CAP


@dataclass(frozen=True)
class Batch:
    """A step's training data. Tensors are [reply tokens], in episode order.

    `old_logprobs` are pi_old: the learner's own, before the step's first update. They are None where the weights have
    not changed since, and the update's own forward pass gives them. `sampled_logprobs` are the sampler's, and go only
    into an importance weight of at most `importance_cap`. An `off_policy` batch was sampled by older weights.
    """

    samples: Sequence[Sequence[Sample]]  # for each episode
    episodes: Tensor
    replies: Tensor
    sampled_logprobs: Tensor
    solved: Tensor
    max_turns: int
    advantages: Tensor | None = None
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None
    has_return: Tensor | None = None
    importance_cap: float = IMPORTANCE_CAP
    off_policy: bool = False
    noised: Tensor | None = None  # the tokens that were sampled on other images, and get no importance weight
    teacher_ratios: Tensor | None = None  # log p - log q, where a teacher has scored the tokens
    corrections: Sequence[Sequence[Sample]] = ()  # for each episode, with hindsight relabelling
    reference_likeliest: Tensor | None = None  # [reply tokens, 2, k]: its likeliest tokens' log-probabilities and ids

    @property
    def all_samples(self) -> list[Sample]:
        return [sample for episode in self.samples for sample in episode]

    def sampler_logprobs(self, old_logprobs: Tensor, index: Tensor | slice = slice(None)) -> Tensor:
        """What to compare pi_old with, for the tokens at `index`. For `noised` ones that is pi_old itself."""
        sampled = self.sampled_logprobs[index]
        return sampled if self.noised is None else old_logprobs.where(self.noised[index], sampled)

    def split(self, size: int | None, device: torch.device) -> list["Batch"]:
        """Mini-batches of `size` episodes."""
        size = size or len(self.samples)
        tensors = {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}
        parts = []
        for start in range(0, len(self.samples), size):
            inside = (start <= self.episodes) & (self.episodes < start + size)
            kept: dict[str, Any] = {name: tensor[inside].to(device) for name, tensor in tensors.items()}
            rows = slice(start, start + size)
            parts.append(replace(self, samples=self.samples[rows], corrections=self.corrections[rows], **kept))
        return parts


def traces_of(episode: Episode) -> list[TokenTrace]:
    return [turn.reply.trace for turn in episode.turns if turn.reply.trace]


def samples_of(traces: Sequence[TokenTrace]) -> list[Sample]:
    """Joins turns into sequences: a turn whose context extends the turn before is in that turn's sequence."""
    samples: list[Sample] = []
    for trace in traces:
        sample = Sample.of(trace)
        if samples and trace.context.startswith(samples[-1].tokens):
            sample = Sample(sample.tokens, np.concatenate([samples.pop().targets, sample.targets]))
        samples.append(sample)
    return samples


def make_batch(episodes: Sequence[Episode]) -> Batch:
    traces = [traces_of(episode) for episode in episodes]
    lengths = torch.tensor([sum(len(trace.ids) for trace in episode) for episode in traces])
    noised = [episode.noised for episode in episodes]
    return Batch(
        samples=[samples_of(episode) for episode in traces],
        episodes=torch.repeat_interleave(lengths),
        replies=torch.repeat_interleave(torch.tensor([len(trace.ids) for episode in traces for trace in episode])),
        sampled_logprobs=torch.tensor([value for episode in traces for trace in episode for value in trace.logprobs]),
        solved=torch.tensor([episode.success for episode in episodes]).repeat_interleave(lengths),
        max_turns=max(episode.max_turns for episode in episodes),
        noised=torch.tensor(noised).repeat_interleave(lengths) if any(noised) else None,
    )


class Loss(ABC):
    """The loss of one mini-batch, as a weighted sum over tokens that any split into micro-batches leaves unchanged.

    `index` picks a micro-batch's tokens. `totals` adds up the terms for the log.
    """

    def __init__(self, batch: Batch, average: Average = "token", constant: int = 1) -> None:
        self.batch, self._average, self._constant = batch, average, constant
        self.weights = self.weights_over(torch.ones_like(batch.solved))
        self.totals: defaultdict[str, float] = defaultdict(float)

    @abstractmethod
    def __call__(self, index: Tensor, logprobs: Tensor, entropy: Tensor) -> Tensor:
        """The micro-batch's share of the policy's loss."""

    def other_tokens(self, index: Tensor) -> Tensor | None:
        """[tokens, k]: the ids of tokens that were not sampled, if the loss needs their log-probabilities too."""
        return None

    def of_other_tokens(self, index: Tensor, logprobs: Tensor) -> Tensor | float:
        """The part of the micro-batch's loss that comes from those."""
        return 0.0

    def weights_over(self, mask: Tensor) -> Tensor:
        return token_weights(mask, self.batch.episodes, self._average, self._constant)

    def term(self, name: str, per_token: Tensor, index: Tensor, weights: Tensor | None = None) -> Tensor:
        """The weighted sum of one term. It is logged as a mean, also where the weights do not sum to 1."""
        weights = self.weights if weights is None else weights
        total = (per_token * weights[index]).sum()
        self.totals[name] += (total / weights.sum().clamp(min=1e-12)).item()
        return total


@dataclass(frozen=True)
class Objective:
    """What a stage has the learner minimise, and what the learner must keep for that. It is sent to every rank.

    `loss` is given a mini-batch, the KL coefficient, and a function that computes the mini-batch's log-probabilities
    now. The fields from `critic` on mean what they do in a recipe's `algorithm`.
    """

    loss: Callable[[Batch, float, Callable[[], Tensor]], Loss]
    temperature: float = 1.0
    needs_old_logprobs: bool = False
    needs_entropy_gradient: bool = False
    critic: Literal["head", "model"] | None = None
    critic_warmup: int = 0
    value_weight: float = 1.0
    value_clip: float = 0.5
    kl: float = 0.0
    kl_target: float | None = None
    kl_horizon: int = 1
    hindsight: float = 0.0
