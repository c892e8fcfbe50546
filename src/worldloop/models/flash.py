"""Variable-length flash attention, for prefill, training and the vision tower on CUDA. It needs no mask."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from worldloop.models.attention import Kernel, Piece, flat, prefill_kernels, to_device

TOWER_IMPLEMENTATION = "worldloop_flash"  # For a name with "flash" in it, a tower passes all its windows in one call.
_LARGEST_HEAD = 256
_GATHERED_KEYS = 2**18  # in one call
KEPT_COPIES = 4  # of the keys. Paths that share more than this gather them again in the backward pass.


class Sequences(NamedTuple):
    """Where each sequence of a flat row starts, with the row's length last, and the length of the longest."""

    bounds: Tensor
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Sequences":
        return cls(to_device(np.cumsum([0, *lengths], dtype=np.int32), device), max(lengths))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    of_queries: Sequences,
    of_keys: Sequences,
    scale: float | None,
    reach: tuple[int, int] = (-1, -1),
) -> Tensor:
    """Attends within each sequence. States are [tokens, heads, size], and a sequence's queries are its last tokens.

    `reach` is how many keys before and after its own a query sees, or -1 for all.
    """
    from torch.nn.attention.varlen import varlen_attn  # new in torch 2.10

    options = {}
    if (group := queries.shape[1] // keys.shape[1]) > 1:
        if _takes_groups(varlen_attn):
            options["enable_gqa"] = True
        else:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    shape = of_queries.bounds, of_keys.bounds, of_queries.longest, of_keys.longest
    return varlen_attn(queries, keys, values, *shape, scale=scale, window_size=reach, **options)  # type: ignore[arg-type, return-value]


@cache
def _takes_groups(function: Callable[..., object]) -> bool:
    """torch 2.11 wants as many key heads as query heads."""
    return "enable_gqa" in inspect.signature(function).parameters


def kernels(pieces: Sequence[Piece], window: int | None, head_size: int, device: torch.device) -> Iterator[Kernel]:
    """One call for all the causal pieces, unless they gather very many keys, and one for the others."""
    if head_size > _LARGEST_HEAD:  # as in Gemma 4's global layers
        yield from prefill_kernels(pieces, window, head_size, device)
        return
    for causal in (True, False):
        alike = [piece.within(window) for piece in pieces if piece.causal == causal]
        calls = np.cumsum([len(piece.path) for piece in alike]) // _GATHERED_KEYS
        reach = window - 1 if window else -1, 0 if causal else -1
        for _, call in itertools.groupby(zip(calls, alike, strict=True), lambda pair: pair[0]):
            yield _FlashBatch([piece for _, piece in call], reach, device)


class _FlashBatch:
    def __init__(self, pieces: Sequence[Piece], reach: tuple[int, int], device: torch.device) -> None:
        self.columns = np.concatenate([np.arange(piece.column, piece.column + piece.count) for piece in pieces])
        self._queries, self._reach = to_device(self.columns, device), reach
        self._keys = to_device(np.concatenate([piece.path for piece in pieces]), device)
        self._of_queries = Sequences.of([piece.count for piece in pieces], device)
        self._of_keys = Sequences.of([len(piece.path) for piece in pieces], device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        if torch.is_grad_enabled() and len(self._keys) > KEPT_COPIES * len(keys):
            return checkpoint(self._attend, queries, keys, values, scale, use_reentrant=False, preserve_rng_state=False)
        return self._attend(queries, keys, values, scale)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        queries = queries.index_select(0, self._queries)
        keys, values = keys.index_select(0, self._keys), values.index_select(0, self._keys)
        return attend(queries, keys, values, self._of_queries, self._of_keys, scale, self._reach)


def _attend_in_tower(
    layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attends within each image or window of a flat row. A tower that batches its images gets the usual attention."""
    if (bounds := options.get("cu_seq_lens_q")) is None:
        return sdpa_attention_forward(layer, queries, keys, values, attention_mask, **options)
    sequences = Sequences(bounds.int(), int(options["max_length_q"]))
    states = flat(queries.to(values.dtype), keys.to(values.dtype), values)
    return attend(*states, sequences, sequences, options.get("scaling"))[None], None


AttentionInterface.register(TOWER_IMPLEMENTATION, _attend_in_tower)
AttentionMaskInterface.register(TOWER_IMPLEMENTATION, sdpa_mask)
