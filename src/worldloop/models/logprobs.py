"""The learner's forward pass: log-probabilities and entropies of given tokens, a micro-batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from worldloop.episode import Tokens, TokenTrace
from worldloop.models.attention import Integers
from worldloop.models.policy_model import PolicyModel
from worldloop.models.shared_prefix import SharedPrefix, lay_out, pack, plain_inputs

CHUNK_LOGITS = {"cpu": 6 * 2**20, "cuda": 2**27, "mps": 2**25}


def read_distribution(distribution: Tensor, targets: Tensor, entropy_gradient: bool) -> tuple[Tensor, Tensor]:
    """The log-probabilities of `targets` [tokens] or [tokens, k], and the entropy, from all [tokens, vocabulary]."""
    spread = distribution if entropy_gradient else distribution.detach()
    found = distribution.gather(-1, targets if targets.ndim > 1 else targets[:, None])
    return found.view(targets.shape), -(spread.exp() * spread).sum(-1)


def distribution_of(policy: PolicyModel, hidden: Tensor, temperature: float) -> Tensor:
    """Log-probabilities [tokens, vocabulary], from the head alone."""
    cap = getattr(policy.config, "final_logit_softcapping", None)
    with policy.autocast():
        logits = policy.head(hidden)
        return policy.log_softmax((logits / cap).tanh() * cap if cap else logits, temperature)


def chunk_size(policy: PolicyModel) -> int:
    """The tokens whose logits are held at a time."""
    return max(CHUNK_LOGITS[policy.device.type] // len(policy.head.weight), 1)


def read_in_chunks(
    policy: PolicyModel, hidden: Tensor, targets: Tensor, temperature: float, entropy_gradient: bool
) -> tuple[Tensor, Tensor]:
    """What `read_distribution` gives, with the same gradient."""
    head, cap = policy.head, getattr(policy.config, "final_logit_softcapping", None)

    def read(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return read_distribution(distribution_of(policy, hidden, temperature), targets, entropy_gradient)

    def read_with_slope(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # For a frozen head W, d log p(y) / d hidden = (W[y] - E[W]) / T. That is small, so keep it and no logits.
        with torch.no_grad():
            distribution = distribution_of(policy, hidden, temperature)
            logprobs, probabilities = distribution.gather(-1, targets[:, None]).squeeze(1), distribution.exp()
            entropy = -distribution.mul_(probabilities).sum(-1)
            mean_row = probabilities.to(head.weight.dtype) @ head.weight
            slope = (head.weight[targets].float() - mean_row) / (temperature or 1.0)
        return logprobs + ((hidden - hidden.detach()) * slope).sum(-1), entropy

    def read_again_in_backward(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return checkpoint(read, hidden, targets, use_reentrant=False, preserve_rng_state=False)

    size, frozen = chunk_size(policy), not any(parameter.requires_grad for parameter in head.parameters())
    if not torch.is_grad_enabled():
        reader = read
    elif frozen and targets.ndim == 1 and not entropy_gradient and not cap:
        reader = read_with_slope
    else:
        reader = read if len(targets) <= size else read_again_in_backward
    count = -(-len(targets) // size) or 1
    logprobs, entropies = zip(*map(reader, hidden.chunk(count), targets.chunk(count)), strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


@dataclass(frozen=True)
class Sample:
    """A sequence, and the indices of its reply tokens. One with no `tokens` stands for another rank's."""

    tokens: Tokens
    targets: Integers

    @classmethod
    def of(cls, trace: TokenTrace) -> "Sample":
        return cls(trace.tokens, np.arange(len(trace.context), len(trace.context) + len(trace.ids)))


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward call. `index` places its reply tokens among those of all the samples."""

    index: Tensor
    target_ids: Tensor
    picks: Tensor  # where each reply token's predecessor is in the flattened rows
    inputs: Callable[[PolicyModel], dict[str, Any]]  # a function, since a second model encodes the images itself
    last_of: SharedPrefix | None = None

    def score(
        self, policy: PolicyModel, temperature: float, entropy_gradient: bool = False, others: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each reply token: its log-probability, the policy's entropy there, and the hidden state before it.

        With the ids of `others` [tokens, k], which depend on the context alone, the first is [tokens, 1 + k].
        """
        targets = self.target_ids if others is None else torch.cat([self.target_ids[:, None], others], 1)
        if policy.uses("chunked_logits"):
            hidden = self.hidden(policy)
            distinct, copies = self._distinct_tokens(policy)
            # Unlike indexing, index_select adds its gradients up in the same order on any number of CPU threads.
            states = hidden.index_select(0, distinct)
            found, entropy = read_in_chunks(policy, states, targets[distinct], temperature, entropy_gradient)
            return found.index_select(0, copies), entropy.index_select(0, copies), hidden
        logits, hidden = policy(self.inputs(policy), self.picks)
        return *read_distribution(policy.log_softmax(logits, temperature), targets, entropy_gradient), hidden

    def likeliest(self, policy: PolicyModel, temperature: float, count: int) -> Tensor:
        """[tokens, 2, count]: the log-probabilities and the ids of the likeliest tokens in each reply token's place."""
        if policy.uses("chunked_logits"):
            chunks = self.hidden(policy).split(chunk_size(policy))
            found = [distribution_of(policy, hidden, temperature).topk(count) for hidden in chunks]
        else:
            found = [policy.log_softmax(policy(self.inputs(policy), self.picks)[0], temperature).topk(count)]
        return torch.cat([torch.stack([values, ids.float()], 1) for values, ids in found])

    def hidden(self, policy: PolicyModel) -> Tensor:
        return policy(self.inputs(policy), self.picks, logits=False)[1]

    def _distinct_tokens(self, policy: PolicyModel) -> tuple[Tensor, Tensor]:
        """Replies that start alike share tokens. Returns one of each, and for each reply token which of those it is."""
        pairs = (self.picks * len(policy.head.weight) + self.target_ids).cpu().numpy()
        _, distinct, copies = np.unique(pairs, return_index=True, return_inverse=True)
        return policy.indices(distinct), policy.indices(copies)

    def finish(self) -> None:
        """Ends a micro-batch after its backward pass. The last one on a shared prefix runs that prefix's."""
        if self.last_of is not None:
            self.last_of.backward()


def micro_batches(
    policy: PolicyModel, samples: Sequence[Sample], max_tokens: int, *, prefixes: bool = True
) -> Iterator[MicroBatch]:
    """Splits samples into micro-batches. With tree attention they share prefixes in one row; else each has a row."""
    offsets = np.cumsum([0, *(len(sample.targets) for sample in samples)])
    offsets = offsets[[i for i, sample in enumerate(samples) if sample.tokens]]
    if not (samples := [sample for sample in samples if sample.tokens]):
        return
    # Nothing is predicted from a sample's last token.
    fed = [Tokens(sample.tokens.ids[:-1], sample.tokens.image_spans) for sample in samples]
    picks = [sample.targets - 1 for sample in samples]

    def assemble(places: dict[int, Integers]) -> tuple[Tensor, Tensor, Tensor]:
        index = np.concatenate([offsets[i] + np.arange(len(samples[i].targets)) for i in places])
        target_ids = [samples[i].tokens.ids[target] for i in places for target in samples[i].targets.tolist()]
        columns = np.concatenate([place[picks[i]] for i, place in places.items()])
        return policy.indices(index), policy.indices(target_ids), policy.indices(columns)

    if policy.uses("tree_attention"):
        layouts = [lay_out(policy, tokens) for tokens in fed]
        for shared, branches in pack(
            layouts, picks, max_tokens, share=policy.uses("shared_prefixes"), prefixes=prefixes
        ):
            prefix = SharedPrefix(shared)
            for branch in branches:
                places = {i: path - len(prefix) for i, path in branch.paths.items()}
                last_of = prefix if branch is branches[-1] else None
                yield MicroBatch(*assemble(places), partial(prefix.inputs, branch=branch), last_of)
        return
    order = sorted(range(len(fed)), key=lambda i: -len(fed[i]))
    while order:
        width = len(fed[order[0]])
        members, order = order[: max(max_tokens // width, 1)], order[max(max_tokens // width, 1) :]
        places = {i: number * width + np.arange(width) for number, i in enumerate(members)}
        yield MicroBatch(*assemble(places), partial(plain_inputs, rows=[fed[i] for i in members], padding="right"))


@torch.no_grad()
def per_token(
    policy: PolicyModel,
    samples: Sequence[Sample],
    batches: Iterable[MicroBatch],
    read: Callable[[MicroBatch], Tensor],
    shape: Sequence[int] = (),
) -> Tensor:
    """[reply tokens, *shape]: what `read` gives for each of the samples' micro-batches, in the samples' order."""
    result = torch.zeros(sum(len(sample.targets) for sample in samples), *shape, device=policy.device)
    for micro in batches:
        result[micro.index] = read(micro)
    return result


def logprobs(policy: PolicyModel, samples: Sequence[Sample], max_tokens: int, temperature: float) -> Tensor:
    batches = micro_batches(policy, samples, max_tokens)
    return per_token(policy, samples, batches, lambda micro: micro.score(policy, temperature)[0]).cpu()


def parity_is_lost(gaps: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether differences between log-probabilities are more than rounding explains."""
    return not (gaps.max() <= 1e-3 if dtype == torch.float32 else gaps.mean() <= 0.1)
