"""Keys and values that outlive a forward call: one slot for each distinct prefix."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

PADDING = 0  # a slot that is never attended to, and the root of the prefix tree


class KVStore:
    """A prefix tree over tokens, whose nodes are rows of one tensor [slots, heads, size] for each layer's K and V."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.tensors: dict[tuple[int, int], Tensor] = {}
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self._children) + 1

    def claim(self, keys: Iterable[int], parent: int = PADDING) -> tuple[list[int], int]:
        """The slots of a sequence that follows `parent`, and how many were already claimed. Write the others."""
        slots, before = [], len(self._children)
        for key in keys:
            parent = self._children.setdefault((parent, key), len(self._children) + 1)
            slots.append(parent)
        return slots, len(slots) - (len(self._children) - before)

    def write(self, name: tuple[int, int], slots: Tensor, states: Tensor) -> Tensor:
        """Stores `states` [slots, heads, size], and gives the whole tensor."""
        old = self.tensors.get(name)
        if old is None or len(old) < len(self):
            self.tensors[name] = states.new_zeros((len(self) * 3 // 2, *states.shape[1:]), dtype=self.dtype)
            if old is not None:
                self.tensors[name][: len(old)] = old
        return self.tensors[name].index_copy_(0, slots, states.to(self.dtype))


def gather(tensor: Tensor, slots: Tensor) -> Tensor:
    """[rows, tokens, heads, size], for `slots` [rows, tokens]."""
    return tensor.index_select(0, slots.flatten()).unflatten(0, slots.shape)


class Exchange(Cache):  # type: ignore[misc]
    """Gives each attention layer whatever `swap` returns for its new states, all as [rows, tokens, heads, size]."""

    def __init__(self, swap: Callable[[tuple[int, int], Tensor], Tensor]) -> None:
        super().__init__(layers=[])
        self._swap = swap

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return (
            self._swap((layer, 0), keys.transpose(1, 2)).transpose(1, 2),
            self._swap((layer, 1), values.transpose(1, 2)).transpose(1, 2),
        )
