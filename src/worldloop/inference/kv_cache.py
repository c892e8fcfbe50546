"""Keys and values that outlive a forward call: one slot for each distinct prefix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from worldloop.inference.engine import SequenceState
from worldloop.inference.kernel_checks import Heads
from worldloop.models.attention import Integers
from worldloop.models.policy_model import PolicyModel


def bytes_per_token(policy: PolicyModel) -> int:
    """The keys and values of one token, as if every layer had attention."""
    heads = Heads.of(policy.config)
    return policy.config.num_hidden_layers * 2 * heads.keys * heads.size * policy.dtype.itemsize


def pool_tokens(policy: PolicyModel, share: float) -> int:
    """The tokens that fit in a share of the GPU's free memory. On a CPU there is no pool."""
    if policy.device.type != "cuda" or not share:
        return 0
    torch.cuda.empty_cache()  # so that what the learner has freed counts
    return int(share * torch.cuda.mem_get_info(policy.device)[0] / bytes_per_token(policy))


class KVCache:
    """A prefix tree over tokens, whose nodes are rows of two tensors [slots, heads, size] for each layer.

    A slot is held by the tree, and by each sequence whose path has it. It is free when nothing holds it. A root is any
    negative number. Slot 0 is for padding. The tensors start with room for `reserved` slots, and grow if more are used.
    They grow past `limit` only if they have to.
    """

    def __init__(self, reserved: int = 0, limit: int = 0) -> None:
        self.capacity, self._limit = reserved + 1, limit + 1
        self._tensors: dict[nn.Module, list[Tensor]] = {}
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []
        self._top = 1
        self._holders = np.zeros(1, dtype=np.int64)
        self._last_used = np.zeros(1, dtype=np.int64)
        self._clock = 0

    def __len__(self) -> int:
        return len(self._children)

    @property
    def slots(self) -> int:
        """How many were ever in use at once."""
        return self._top - 1

    def take(self, count: int) -> list[int]:
        """Returns free slots, which the caller now holds."""
        reused = self._free[max(len(self._free) - count, 0) :]
        del self._free[len(self._free) - len(reused) :]
        start, self._top = self._top, self._top + count - len(reused)
        if self._top > len(self._holders):
            more = 0, 2 * self._top - len(self._holders)
            self._holders, self._last_used = np.pad(self._holders, more), np.pad(self._last_used, more)
        if self._top > self.capacity:
            self.capacity = min(2 * self._top, self._limit) if self._top <= self._limit else self._top * 3 // 2
        taken = [*reused, *range(start, self._top)]
        self._holders[taken] = 1
        return taken

    def hold(self, path: Integers) -> None:
        self._holders[path] += 1

    def release(self, path: Integers) -> None:
        self._holders[path] -= 1
        self._free += path[self._holders[path] == 0].tolist()

    def claim(self, keys: Sequence[int], root: int) -> tuple[Integers, int]:
        """Holds the slots of a sequence. Returns them, and how many were in the tree already. Write the others."""
        known, parent = [], root
        for key in keys:
            if (child := self._children.get((parent, key))) is None:
                break
            known.append(parent := child)
        path = np.array(known + self.take(len(keys) - len(known)), dtype=np.int64)
        self.hold(path[: len(known)])
        self.keep(path, keys[len(known) :], root)
        return path, len(known)

    def keep(self, path: Integers, keys: Sequence[int], root: int = -1) -> None:
        """Puts a path's last slots into the tree, by their `keys`. Where it has that prefix, its own slot stays."""
        kept = path.tolist()
        for index, key in enumerate(keys, len(path) - len(keys)):
            edge = kept[index - 1] if index else root, key
            if edge not in self._children:
                self._children[edge] = kept[index]
                self._holders[kept[index]] += 1
            kept[index] = self._children[edge]
        # The whole path is marked, so that no node is ever older than one below it.
        self._clock += 1
        self._last_used[kept] = self._clock

    def shrink(self, most: int) -> None:
        """Drops the branches that were used longest ago, down to `most` nodes that only the tree holds."""
        if len(self) <= most:
            return
        edges, slots = list(self._children), np.fromiter(self._children.values(), np.int64)
        spare = np.flatnonzero(self._holders[slots] == 1)
        # A parent enters the dictionary before its children, so among equals the deepest nodes go first.
        dropped = spare[np.argsort(-self._last_used[slots[spare]], kind="stable")[most:]]
        for index in dropped:
            del self._children[edges[index]]
        self.release(slots[dropped])

    def write(self, slots: Tensor, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores states [slots, heads, size], and gives the layer's whole tensors."""
        if layer not in self._tensors:
            self._tensors[layer] = [states.new_zeros((1, *states.shape[1:])) for states in (keys, values)]
        stored = self._tensors[layer]
        if stored[0].shape[0] < self.capacity:
            for index, old in enumerate(stored):
                stored[index] = old.new_empty((self.capacity, *old.shape[1:]))
                stored[index][: len(old)] = old
        return stored[0].index_copy_(0, slots, keys), stored[1].index_copy_(0, slots, values)


@dataclass(eq=False)
class Row:
    """Sequences whose contexts and replies so far are the same. `slots` are their path, and then room to add to it."""

    sequences: list[SequenceState]
    slots: Integers
    length: int  # of the path to its latest token
    position: int

    @property
    def path(self) -> Integers:
        return self.slots[: self.length]

    @property
    def token(self) -> int:
        return self.sequences[0].ids[-1]
