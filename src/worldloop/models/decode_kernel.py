"""A Triton kernel for decoding: one query for each sequence, over the one-token slots that a table names.

A sequence's keys are split over several programs, so that few long sequences still fill the GPU. A second kernel
joins the splits by their log-sum-exps.
"""

# Triton reads these functions' source, and takes an annotation only on a constant.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 512  # enough for a few on each multiprocessor
_MOST_SPLITS = 32
_SMALLEST_TILE = 16  # of a matrix product
_TILE_BYTES = 16_384  # of keys at a time, so that the tiles fit in shared memory


@triton.jit
def attend_split(
    queries,
    keys,
    values,
    table,
    lanes,
    lengths,
    partial,
    scale,
    window,
    query_stride,
    query_head_stride,
    table_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """Writes [rows, query heads, splits, size + 1]: a split's weighted mean of the values, and its log-sum-exp."""
    row, head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(lengths + row).to(tl.int32)
    first = tl.maximum(length - window, 0)
    share = tl.cdiv(length - first, splits * KEY_TILE) * KEY_TILE
    start = first + split * share
    stop = tl.minimum(start + share, length)
    path = table + tl.load(lanes + row) * table_stride

    members, channels = tl.arange(0, GROUP_TILE), tl.arange(0, SIZE_TILE)
    own_heads, in_head = head * GROUP + members, channels[None, :] < SIZE
    in_group = (members[:, None] < GROUP) & in_head
    at = queries + row * query_stride + own_heads[:, None] * query_head_stride + channels[None, :]
    query = tl.load(at, mask=in_group, other=0.0)

    largest = tl.full([GROUP_TILE], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_TILE], tl.float32)
    weighted = tl.zeros([GROUP_TILE, SIZE_TILE], tl.float32)
    for tile in range(start, stop, KEY_TILE):
        places = tile + tl.arange(0, KEY_TILE)
        seen = places < stop
        slots = tl.load(path + places, mask=seen, other=0).to(tl.int64)
        offsets = (slots[:, None] * HEADS + head) * SIZE + channels[None, :]
        key = tl.load(keys + offsets, mask=seen[:, None] & in_head, other=0.0)
        value = tl.load(values + offsets, mask=seen[:, None] & in_head, other=0.0)
        scores = tl.where(seen[None, :], tl.dot(query, tl.trans(key), input_precision="ieee") * scale, float("-inf"))
        now_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, kept = tl.exp(scores - now_largest[:, None]), tl.exp(largest - now_largest)
        total = total * kept + tl.sum(weights, 1)
        weighted = weighted * kept[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        largest = now_largest

    # The total is at least 1 if the split has a key. If it has none, its log-sum-exp is -inf and so its weight is 0.
    total = tl.maximum(total, 1.0)
    results = partial + ((row * HEADS * GROUP + own_heads) * splits + split) * (SIZE + 1)
    tl.store(results[:, None] + channels[None, :], weighted / total[:, None], mask=in_group)
    tl.store(results + SIZE, largest + tl.log(total), mask=members < GROUP)


@triton.jit
def join_splits(partial, output, splits, SIZE: tl.constexpr, SIZE_TILE: tl.constexpr, SPLIT_TILE: tl.constexpr):
    """Writes [rows, query heads, size], with one program for each head of each row."""
    head, numbers, channels = tl.program_id(0), tl.arange(0, SPLIT_TILE), tl.arange(0, SIZE_TILE)
    results, exists = partial + (head * splits + numbers) * (SIZE + 1), numbers < splits
    sums = tl.load(results + SIZE, mask=exists, other=float("-inf"))
    means = tl.load(results[:, None] + channels[None, :], mask=exists[:, None] & (channels[None, :] < SIZE), other=0.0)
    weights = tl.exp(sums - tl.max(sums, 0))
    joined = tl.sum(means * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * SIZE + channels, joined.to(output.dtype.element_ty), mask=channels < SIZE)


def constants(heads: int, group: int, size: int, itemsize: int) -> tuple[dict[str, int], dict[str, int]]:
    """The compile-time arguments of `attend_split` and of `join_splits`, for so many key heads."""
    group_tile, size_tile = (max(triton.next_power_of_2(count), _SMALLEST_TILE) for count in (group, size))
    key_tile = min(max(_TILE_BYTES // (size_tile * itemsize), _SMALLEST_TILE), 64)
    head = {"SIZE": size, "SIZE_TILE": size_tile}
    split = {"HEADS": heads, "GROUP": group, "GROUP_TILE": group_tile, "KEY_TILE": key_tile}
    return head | split, head | {"SPLIT_TILE": _MOST_SPLITS}


class SlotTableKernel:
    """Query i sees the first `lengths[i]` slots of row `lanes[i]` of `table`, or the last `window` of them.

    Nothing here reads a tensor's values on the host, so a CUDA graph can capture it. Layers share the output's memory.
    """

    def __init__(self, table: Tensor, lanes: Tensor, lengths: Tensor, window: int | None) -> None:
        self.columns = np.arange(len(lanes))
        self._paths, self._window = (table, lanes, lengths), window or table.shape[1]
        self._buffers: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        (rows, query_heads, size), heads = queries.shape, keys.shape[1]
        if values.shape != keys.shape or queries.stride(2) != 1:
            raise NotImplementedError("the decoding kernel needs keys and values of one size, and dense heads")
        splits = min(max(_PROGRAMS // (rows * heads), 1), _MOST_SPLITS)
        if (shape := (rows, query_heads, splits, size + 1)) not in self._buffers:
            self._buffers[shape] = queries.new_empty(shape, dtype=torch.float32), queries.new_empty(queries.shape)
        partial, output = self._buffers[shape]
        of_split, of_join = constants(heads, query_heads // heads, size, keys.itemsize)
        strides = queries.stride(0), queries.stride(1), self._paths[0].stride(0)
        with torch.cuda.device_of(queries):  # Triton launches on the current GPU, which may be another model's.
            attend_split[rows, heads, splits](
                queries, keys, values, *self._paths, partial, scale, self._window, *strides, **of_split, num_stages=2
            )
            join_splits[(rows * query_heads,)](partial, output, splits, **of_join)
        return output
