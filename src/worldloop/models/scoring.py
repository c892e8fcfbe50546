"""The learner's forward pass: log-probabilities of given tokens, a micro-batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from worldloop.episode import Tokens
from worldloop.models.inputs import Integers, lay_out, plain_inputs, span_inputs
from worldloop.models.network import Network
from worldloop.models.packing import Row, pack

Item = TypeVar("Item")


@dataclass(frozen=True)
class Sample:
    """A sequence, and the indices of its reply tokens."""

    tokens: Tokens
    targets: Integers


@dataclass(frozen=True)
class MicroBatch:
    """`index` places its reply tokens among those of all the samples, laid end to end."""

    index: Tensor
    target_ids: Tensor
    picks: Tensor  # where each reply token's predecessor is in the flattened rows
    inputs: Callable[[Network], dict[str, Any]]  # a function, since a second model encodes the images itself

    def score(self, network: Network, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """For each reply token: its log-probability, the whole policy there, and the hidden state before it."""
        logits, hidden = network({**self.inputs(network), "use_cache": False}, self.picks)
        policy = network.log_softmax(logits, temperature)
        return policy.gather(-1, self.target_ids[:, None])[:, 0], policy, hidden

    def hidden(self, network: Network) -> Tensor:
        return network({**self.inputs(network), "use_cache": False}, self.picks, logits=False)[1]


def padded_batches(items: Sequence[Item], length: Callable[[Item], int], max_tokens: int) -> Iterator[list[Item]]:
    """Runs of items that hold at most `max_tokens` when padded to their longest, or one longer item."""
    batch: list[Item] = []
    longest = 0
    for item in items:
        if batch and (len(batch) + 1) * max(longest, length(item)) > max_tokens:
            yield batch
            batch, longest = [], 0
        batch.append(item)
        longest = max(longest, length(item))
    if batch:
        yield batch


def micro_batches(network: Network, samples: Sequence[Sample], max_tokens: int) -> Iterator[MicroBatch]:
    """Each is one forward call. On the fast path samples share prefixes; on the plain path each has its own row."""
    if not samples:
        return
    offsets = np.cumsum([0, *(len(sample.targets) for sample in samples)])
    # Nothing is predicted from a sample's last token.
    fed = [Tokens(sample.tokens.ids[:-1], sample.tokens.pictures) for sample in samples]

    def assemble(places: dict[int, Integers], inputs: Callable[[Network], dict[str, Any]]) -> MicroBatch:
        columns = (
            [np.arange(offsets[i], offsets[i + 1]) for i in places],
            [np.array(samples[i].tokens.ids)[samples[i].targets] for i in places],
            [place[samples[i].targets - 1] for i, place in places.items()],
        )
        index, target_ids, picks = (torch.from_numpy(np.concatenate(column)).to(network.device) for column in columns)
        return MicroBatch(index, target_ids, picks, inputs)

    def packed(rows: list[Row]) -> MicroBatch:
        width = max(len(row.reach) for row in rows)
        places = {i: number * width + path for number, row in enumerate(rows) for i, path in row.paths.items()}
        return assemble(places, lambda network: _packed_inputs(network, rows, width))

    def plain(members: list[int]) -> MicroBatch:
        width = max(len(fed[i]) for i in members)
        places = {i: number * width + np.arange(width) for number, i in enumerate(members)}
        return assemble(places, lambda network: plain_inputs(network, [fed[i] for i in members], "right"))

    if network.fast:
        rows = pack([lay_out(network, tokens) for tokens in fed], max_tokens, network.width)
        rows.sort(key=lambda row: len(row.reach))
        yield from map(packed, padded_batches(rows, lambda row: len(row.reach), max_tokens))
    else:
        order = sorted(range(len(fed)), key=lambda i: len(fed[i]))
        yield from map(plain, padded_batches(order, lambda i: len(fed[i]), max_tokens))


def _packed_inputs(network: Network, rows: Sequence[Row], width: int) -> dict[str, Any]:
    reach = np.tile(np.arange(1, width + 1), (len(rows), 1))  # padding sees only itself
    for number, row in enumerate(rows):
        reach[number, : len(row.reach)] = row.reach
    columns = torch.arange(width, device=network.device)
    queries = columns[:, None]
    visible = (columns <= queries) & (queries < torch.from_numpy(reach).to(network.device)[:, None])
    return {**span_inputs(network, [row.spans for row in rows]), "attention_mask": network.attention_mask(visible)}


@torch.no_grad()
def per_token(
    network: Network, samples: Sequence[Sample], max_tokens: int, read: Callable[[MicroBatch], Tensor]
) -> Tensor:
    """[reply tokens]: what `read` gives for each micro-batch, in the samples' order."""
    result = torch.zeros(sum(len(sample.targets) for sample in samples), device=network.device)
    for micro in micro_batches(network, samples, max_tokens):
        result[micro.index] = read(micro)
    return result.cpu()


def logprobs(network: Network, samples: Sequence[Sample], max_tokens: int, temperature: float) -> Tensor:
    return per_token(network, samples, max_tokens, lambda micro: micro.score(network, temperature)[0])
