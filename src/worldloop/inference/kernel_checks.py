"""Compares a GPU's attention kernels with the reference on a seeded prefix tree, at the shape of a model's heads.

This sees what a few tokens through the whole model would not: long paths, sliding windows and the backward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldloop.models import flash
from worldloop.models.attention import AttentionMetadata, Integers, QueryChunk, SlotTableMetadata, to_device

_SLOTS, _SHARED, _WINDOW = 1024, 70, 48


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int

    @classmethod
    def of(cls, config: Any) -> "Heads":
        queries = getattr(config, "num_attention_heads", None) or 1
        size = getattr(config, "head_dim", None) or config.hidden_size // queries
        return cls(queries, getattr(config, "num_key_value_heads", None) or queries, size)


def flash_error(heads: Heads, dtype: torch.dtype, device: torch.device, seed: int = 0) -> float:
    """The largest relative error of flash attention's outputs and gradients."""
    first, second, third = _paths(np.random.default_rng(seed), [130, 9, 200])
    runs = [QueryChunk(len(first), first, [range(20, 36)]), QueryChunk(1, second), QueryChunk(60, third)]
    states = _states(heads, sum(run.size for run in runs), dtype, device, seed)
    errors: list[float] = []
    for window in (None, _WINDOW):
        results = []
        for prefill, own_type in ((flash.kernels, dtype), (None, torch.float32)):
            queries, keys, values = inputs = [tensor.to(own_type, copy=True).requires_grad_() for tensor in states]
            metadata = AttentionMetadata(runs, _unchanged, device, prefill=prefill, two_way="sliding")
            with torch.enable_grad():
                output = metadata.attend(torch.nn.Module(), queries, keys, values, heads.size**-0.5, window)
                results.append([output, *torch.autograd.grad(output, inputs, states[0].to(own_type))])
        errors += map(_error, *results)
    return float(np.max(errors))


def decode_error(heads: Heads, dtype: torch.dtype, device: torch.device, seed: int = 0) -> float:
    """The largest relative error of the decoding kernel's outputs."""
    generator = np.random.default_rng(seed)
    paths = [*_paths(generator, generator.integers(0, 300, 3).tolist()), np.array([5])]
    lanes, table = generator.permutation(len(paths)), np.zeros((len(paths), _SHARED + 300), np.int32)
    for lane, path in zip(lanes, paths, strict=True):
        table[lane, : len(path)] = path
    on_device = [to_device(array, device) for array in (table, lanes, np.array(list(map(len, paths))))]
    queries, keys, values = _states(heads, len(paths), dtype, device, seed)
    errors, layer, scale = [], torch.nn.Module(), heads.size**-0.5
    for window in (None, _WINDOW):
        found = SlotTableMetadata(_unchanged, *on_device).attend(layer, queries, keys, values, scale, window)
        reference = AttentionMetadata([], _unchanged, device, paths)
        errors.append(
            _error(found, reference.attend(layer, queries.float(), keys.float(), values.float(), scale, window))
        )
    return float(np.max(errors))


def _paths(generator: np.random.Generator, own_lengths: Sequence[int]) -> list[Integers]:
    slots = generator.permutation(_SLOTS)
    return [np.concatenate([slots[:_SHARED], generator.choice(slots[_SHARED:], n, False)]) for n in own_lengths]


def _states(heads: Heads, queries: int, dtype: torch.dtype, device: torch.device, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    shapes = (queries, heads.queries), (_SLOTS, heads.keys), (_SLOTS, heads.keys)
    return [torch.randn(*shape, heads.size, generator=generator).to(device, dtype) for shape in shapes]


def _unchanged(_: torch.nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return keys, values


def _error(found: Tensor, expected: Tensor) -> float:
    """Of the token that is furthest off, against the root mean square over tokens."""
    gaps, sizes = ((x.detach().flatten(1).square().sum(1)) for x in (found.float() - expected, expected))
    return (gaps / sizes.clamp(min=sizes.mean())).max().sqrt().item()
