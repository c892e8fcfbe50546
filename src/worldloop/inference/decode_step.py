"""The decoding step on a GPU: fixed shapes, slot tables that stay on the device, and CUDA graphs."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from worldloop.inference.kv_cache import KVCache, Row
from worldloop.models.attention import SlotTableMetadata, to_device
from worldloop.models.fused_layers import PatchedForwards
from worldloop.models.policy_model import PolicyModel

Outputs = tuple[Tensor, Tensor]
"""Logits [rows, vocabulary] and hidden states [rows, width]."""

_FEWEST_ROWS, _ROW_STEP = 8, 64
_PADDING = (0, 0, 0, 0, 1)  # a row that writes slot 0, and attends to it alone by lane 0


def padded_size(rows: int) -> int:
    """Batches have only a few sizes, since each needs a graph of its own."""
    return max(1 << (rows - 1).bit_length(), _FEWEST_ROWS) if rows <= _ROW_STEP else -(-rows // _ROW_STEP) * _ROW_STEP


class DecodeStep:
    """Computes the latest token of each row, with the decoding kernel.

    Each row has a lane of `table`, to which its path is copied once. After that the step adds each new slot itself.
    """

    def __init__(self, policy: PolicyModel, kv_cache: KVCache, forwards: PatchedForwards) -> None:
        self._policy, self._kv_cache, self._forwards = policy, kv_cache, forwards
        self.table = torch.zeros((1, 1), dtype=torch.int32, device=policy.device)
        self._lanes: dict[Row, int] = {}
        self._graphs: dict[int, CapturedStep] = {}
        self._capacity = kv_cache.capacity

    def __call__(self, rows: Sequence[Row]) -> Outputs:
        """The outputs hold until the next call."""
        self._assign_lanes(rows)
        known = [(row.token, row.position, row.path[-1], self._lanes[row], row.length) for row in rows]
        size = padded_size(len(rows))
        inputs = self._policy.indices(np.array(known + [_PADDING] * (size - len(rows))).T.copy())
        if self._capacity != self._kv_cache.capacity:  # The graphs refer to the tensors that it has outgrown.
            self._capacity, self._graphs = self._kv_cache.capacity, {}
        if self._policy.uses("cuda_graphs") and size not in self._graphs:
            self._graphs[size] = CapturedStep(self.run, inputs, next(iter(self._graphs.values()), None))
        logits, hidden = self._graphs.get(size, self.run)(inputs)
        return logits[: len(rows)], hidden[: len(rows)]

    def run(self, inputs: Tensor) -> Outputs:
        """What a graph captures. `inputs` [5, rows] are the rows' tokens, positions, slots, lanes and lengths.

        Running it again on the same inputs changes nothing.
        """
        policy, (ids, positions, slots, lanes, lengths) = self._policy, inputs.unbind()
        self.table[lanes, lengths - 1] = slots.int()
        metadata = SlotTableMetadata(partial(self._kv_cache.write, slots), self.table, lanes, lengths)
        arguments = {
            "input_ids": ids[None],
            "position_ids": positions.expand(3, 1, -1) if policy.rope_index else positions[None],
            "attention_metadata": metadata,
            "attention_mask": policy.no_mask,
        }
        return policy(arguments, torch.arange(len(ids), device=policy.device), forwards=self._forwards)

    def _assign_lanes(self, rows: Sequence[Row]) -> None:
        needed = len(rows) + 1, max(len(row.slots) for row in rows)
        if any(more > has for more, has in zip(needed, self.table.shape, strict=True)):
            shape = [max(has, 2 << more.bit_length()) for more, has in zip(needed, self.table.shape, strict=True)]
            self.table, self._lanes, self._graphs = self.table.new_zeros(shape), {}, {}
        self._lanes = {row: self._lanes[row] for row in rows if row in self._lanes}
        if new := [row for row in rows if row not in self._lanes]:
            self._lanes |= zip(new, sorted({*range(1, len(self.table))} - {*self._lanes.values()}), strict=False)
            places = [self._lanes[row] * self.table.shape[1] + np.arange(row.length) for row in new]
            slots = to_device(np.concatenate([row.path for row in new], dtype=np.int32), self.table.device)
            self.table.view(-1).index_copy_(0, self._policy.indices(np.concatenate(places)), slots)


class CapturedStep:
    """A step as a CUDA graph. Only one graph runs at a time, so it shares its memory with an `other`."""

    def __init__(self, run: Callable[[Tensor], Outputs], inputs: Tensor, other: "CapturedStep | None") -> None:
        self._inputs, self._graph = inputs.clone(), torch.cuda.CUDAGraph()
        run(self._inputs)  # This compiles the kernels, and allocates the KV cache outside the graph's memory.
        pool, stream = other._graph.pool() if other else None, _capture_stream(inputs.device)
        # Environments run in other threads, whose own calls of CUDA must not end the capture.
        with torch.cuda.device_of(inputs), torch.cuda.graph(self._graph, pool, stream, "thread_local"):
            self._outputs = run(self._inputs)

    def __call__(self, inputs: Tensor) -> Outputs:
        self._inputs.copy_(inputs)
        self._graph.replay()
        return self._outputs


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own is on whichever GPU captured first. Graphs that share memory must share their stream."""
    return torch.cuda.Stream(device)
