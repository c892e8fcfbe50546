"""The interface of an inference engine, the state of a sequence that it samples, and the choice of each token."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from worldloop.episode import Reply, Tokens, TokenTrace
from worldloop.errors import NEW_RUN, ContextFull, RunError
from worldloop.models.attention import to_device
from worldloop.models.base import ANY_TOOL, Model, Request, Sampling
from worldloop.models.policy_model import PolicyModel
from worldloop.models.renderer import ChatRenderer, processor_errors
from worldloop.reasoning.tool_calls import Tools

ValueHead = Callable[[Tensor], Tensor]
_BLOCK = 128


@dataclass(frozen=True)
class PolicyVersion:
    """The policy's weights after `step` training steps.

    `served_as` is their name on a server that has loaded them. An engine that can read the hidden states may also give
    the values of `value_head`, which saves the learner a forward pass.
    """

    step: int = 0
    served_as: str = ""
    value_head: ValueHead | None = None


class Engine(Model, Protocol):
    """A model whose replies carry their token ids and log-probabilities, and whose weights follow the learner's."""

    computed_tokens: int
    """Tokens that this process has computed since the weights were loaded."""

    async def load_weights(self, version: PolicyVersion) -> None:
        """Samples from these weights from now on, and drops all that was computed from earlier ones."""

    async def sleep(self) -> None:
        """Frees the memory that the learner needs for its update."""

    async def wake(self) -> None:
        """Gets ready to generate again."""

    async def aclose(self) -> None:
        """Frees what the engine holds, for good."""


@dataclass(eq=False)
class SequenceState:
    """A reply that is being sampled. Its random stream is its own, so its tokens do not depend on its batch.

    `opening` is a start of the reply that was not sampled, and so is the end of its `context`.
    """

    context: Tokens
    sampling: Sampling
    max_tokens: int
    seed: int
    continues: bool = False
    episode: int = 0
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    done: bool = False
    opening: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.restart()

    @classmethod
    def asked_by(cls, request: Request, policy: PolicyModel) -> Self:
        with processor_errors():
            sampling, context = request.sampling, policy.renderer.encode(request.messages, request.tools)
            tool = request.required_tool
            opening = policy.renderer.call_opening(None if tool == ANY_TOOL else tool, request.tools) if tool else ()
        context, limit = context + Tokens(opening), policy.context_limit(sampling.max_context)
        if len(context) >= limit:
            raise ContextFull(f"the context has {len(context)} tokens, and the limit is {limit}")
        room = min(sampling.max_tokens, limit - len(context))
        return cls(context, sampling, room, request.seed, request.continues, request.episode, opening=opening)

    def as_reply(self, renderer: ChatRenderer, tools: Tools, version: int) -> Reply:
        trace = TokenTrace(self.context, tuple(self.ids), tuple(self.logprobs), tuple(self.values))
        text, calls = renderer.read(self.opening + trace.ids, tools)
        return Reply(text, renderer.prefill, not self.has_stopped(renderer), trace, version, calls, renderer.thinks)

    def written(self, renderer: ChatRenderer) -> str:
        return renderer.prefill + renderer.decode([*self.opening, *self.ids]) if self.ids else ""

    def has_stopped(self, renderer: ChatRenderer) -> bool:
        """Whether the latest token ends the reply, by itself or as the end of a stop string."""
        if self.ids[-1] in renderer.stop_ids:
            return True
        # A token is at least one byte. One more is decoded, since some tokenizers drop a first token's space.
        return any(stop in renderer.decode(self.ids[-len(stop.encode()) - 1 :]) for stop in self.sampling.stop)

    @property
    def rule(self) -> tuple[float, float, int | None]:
        """Sequences can share a batch if this is equal."""
        return self.sampling.temperature, self.sampling.top_p, self.sampling.top_k

    @property
    def length(self) -> int:
        """The most tokens that it may reach, context included."""
        return len(self.context) + self.max_tokens

    def restart(self) -> None:
        self.ids, self.logprobs, self.values, self.done = [], [], [], False
        self.random = random.Random(self.seed)


def extend(
    policy: PolicyModel,
    sequences: Sequence[SequenceState],
    logits: Tensor,
    values: Tensor | None = None,
    rows: Sequence[int] | None = None,
) -> None:
    """Adds a token to each sequence, from its row of logits [rows, vocabulary]. The sequences share one `rule`.

    This waits for the device once, to read the results.
    """
    sampling, own = sequences[0].sampling, policy.indices(range(len(sequences)) if rows is None else rows)
    distribution = policy.log_softmax(logits, sampling.temperature)
    if distribution.is_mps:  # which has no float64
        distribution, own, values = distribution.cpu(), own.cpu(), None if values is None else values.cpu()
    if sampling.temperature:
        uniform = to_device(np.array([sequence.random.random() for sequence in sequences]), own.device)
        chosen = draw(_truncate(distribution.exp(), sampling), own, uniform)
    else:
        chosen = distribution.argmax(-1)[own]
    # Top-k and top-p only steer the draw. What is recorded is the policy itself, as the learner computes it.
    results = [chosen, distribution[own, chosen], *([] if values is None else [values[own]])]
    tokens, logprobs, *estimates = torch.stack([result.double() for result in results]).tolist()
    if any(map(math.isnan, logprobs)):
        raise RunError(f"the model's outputs are not finite; if it is being trained, lower the learning rate {NEW_RUN}")
    for sequence, token, logprob, *value in zip(sequences, map(int, tokens), logprobs, *estimates, strict=True):
        sequence.ids.append(token)
        sequence.logprobs.append(logprob)
        sequence.values += value
        sequence.done = sequence.has_stopped(policy.renderer) or len(sequence.ids) == sequence.max_tokens


def draw(weights: Tensor, rows: Tensor, uniform: Tensor) -> Tensor:
    """[draws]: the token at which the cumulative sum of its row of `weights` [rows, vocabulary] passes `uniform`.

    It finds a block of tokens and then the token, since a cumulative sum over the whole vocabulary is slow.
    """
    vocabulary = weights.shape[1]
    blocks = nn.functional.pad(weights, (0, -vocabulary % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block, rest = _invert(blocks.sum(-1)[rows], uniform)
    # Weights that are not finite can lead anywhere, and the caller has to be able to look them up.
    return (block * _BLOCK + _invert(blocks[rows, block], rest)[0]).clamp_(max=vocabulary - 1)


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The column of `weights` [draws, columns] that each number in [0, 1) falls in, and how far into it."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    target = uniform.clamp(0, 1 - 1e-12)[:, None] * cumulative[:, -1:]
    column = torch.searchsorted(cumulative, target, right=True).clamp_(max=weights.shape[1] - 1)
    return column[:, 0], (1 - (cumulative.gather(1, column) - target) / weights.gather(1, column))[:, 0]


def _truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    if sampling.top_k is None and sampling.top_p == 1:
        return probabilities
    vocabulary = probabilities.shape[-1]
    likeliest, ids = probabilities.topk(min(sampling.top_k or vocabulary, vocabulary))
    mass_before = (likeliest.cumsum(-1) - likeliest) / likeliest.sum(-1, keepdim=True)
    return torch.zeros_like(probabilities).scatter_(-1, ids, likeliest * (mass_before < sampling.top_p))
