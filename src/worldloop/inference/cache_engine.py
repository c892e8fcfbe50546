"""The engine for models that tree attention cannot serve: each episode keeps the model's own cache between turns.

A recurrent layer has one state for a whole sequence, and not one for each token, so only whole contexts are shared.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from cachetools import LRUCache
from torch import Tensor
from torch.nn.functional import pad

from worldloop.episode import Tokens
from worldloop.inference.engine import SequenceState, extend
from worldloop.inference.kv_cache import bytes_per_token
from worldloop.inference.scheduler import Scheduler
from worldloop.models.shared_prefix import Span, encoded_images, lay_out

_KV = ("keys", "values")  # [rows, heads, tokens, size]
_RECURRENT = ("conv_states", "recurrent_states")  # [rows, ...], or a dictionary of such tensors


@dataclass(frozen=True)
class _States:
    """A transformers cache for rows of `lengths` tokens, whose keys and values are padded on the left."""

    cache: Any
    lengths: list[int]

    def rows(self, chosen: Sequence[int]) -> "_States":
        """Returns a copy of some rows, which may repeat."""
        lengths = [self.lengths[row] for row in chosen]

        def select(name: str, tensor: Tensor) -> Tensor:
            return (tensor[:, :, -max(lengths) :] if name in _KV else tensor)[list(chosen)]

        return _States(_mapped(select, [self.cache]), lengths)

    @staticmethod
    def joined(parts: Sequence["_States"]) -> "_States":
        lengths = [length for part in parts for length in part.lengths]

        def join(name: str, *tensors: Tensor) -> Tensor:
            return torch.cat([pad(x, (0, 0, max(lengths) - x.shape[2], 0)) if name in _KV else x for x in tensors])

        longest = max(parts, key=lambda part: max(part.lengths))
        return _States(_mapped(join, [part.cache for part in parts], longest.cache), lengths)

    @property
    def nbytes(self) -> int:
        sizes: list[int] = []
        _mapped(lambda _, tensor: sizes.append(tensor.nbytes), [self.cache])
        return sum(sizes)


def _mapped(function: Callable[..., Any], caches: Sequence[Any], model: Any = None) -> Any:
    """Returns a cache whose states are `function` of the name and of the caches' states. The rest is `model`'s."""

    def apply(name: str, *states: Any) -> Any:
        if isinstance(states[0], dict):
            return {key: apply(name, *(state[key] for state in states)) for key in states[0]}
        return None if states[0] is None else function(name, *states)

    result = copy.copy(caches[0] if model is None else model)
    result.layers = [copy.copy(layer) for layer in result.layers]
    for index, layer in enumerate(result.layers):
        for name, own in vars(layer).items():
            if name in (*_KV, *_RECURRENT):
                vars(layer)[name] = apply(name, *(getattr(cache.layers[index], name) for cache in caches))
            else:
                vars(layer)[name] = copy.deepcopy(own)
    return result


class CacheEngine(Scheduler):
    """An engine that computes a turn's new tokens on its episode's cache, and decodes all replies in one batch."""

    def reset_cache(self) -> None:
        most = self.memory.cache_tokens * bytes_per_token(self.policy)
        self._kept: LRUCache[int, tuple[Tokens, _States]] = LRUCache(most, lambda kept: kept[1].nbytes)
        self._running: list[tuple[SequenceState, int]] = []  # with the position of the latest token
        self._states: list[_States] = []  # the running sequences', in their order

    async def step(self, new: Sequence[SequenceState], max_tokens: int) -> None:
        with torch.inference_mode():
            if self._running:
                self._decode()
            alike: dict[Tokens, list[SequenceState]] = {}
            for sequence in new:
                alike.setdefault(sequence.context, []).append(sequence)
            for group in alike.values():
                self._prefill(group)
            if len(self._states) > 1:
                self._states = [_States.joined(self._states)]
            if any(sequence.done for sequence, _ in self._running):
                self._retire()

    def _prefill(self, group: Sequence[SequenceState]) -> None:
        """Computes the context that some sequences share, from the longest of their episodes' kept states on."""
        policy, context = self.policy, group[0].context
        earlier = [states for tokens, states in self._pop(group) if context.startswith(tokens) and tokens != context]
        states = max(earlier, key=lambda states: states.lengths, default=None) or _States(self._empty_cache(), [0])
        layout, start = lay_out(policy, context), states.lengths[0]
        images = encoded_images(policy, [Span(layout, start, len(context))])
        outputs = self._call(states, layout.ids[None, start:], layout.positions[:, None, start:], images)
        self._extend(group, *outputs, [0] * len(group))
        self._states.append(_States(states.cache, [len(context)]).rows([0] * len(group)))
        self._running += [(sequence, int(layout.positions.max()) + 1) for sequence in group]

    def _decode(self) -> None:
        (states,), (sequences, positions) = self._states, zip(*self._running, strict=True)
        ids, axes = np.array([sequence.ids[-1:] for sequence in sequences]), 3 if self.policy.rope_index else 1
        self._extend(sequences, *self._call(states, ids, np.tile(np.array(positions)[:, None], (axes, 1, 1)), {}), None)
        self._states = [_States(states.cache, [length + 1 for length in states.lengths])]
        self._running = [(sequence, position + 1) for sequence, position in self._running]

    def _call(self, states: _States, ids: Any, positions: Any, images: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Adds `ids` [rows, tokens] at `positions` [axes, rows, tokens]. Returns the outputs at each row's end."""
        policy, (rows, tokens), lengths = self.policy, ids.shape, np.array(states.lengths)
        is_token = np.arange(-lengths.max(), tokens) >= -lengths[:, None]
        inputs = {
            "input_ids": policy.indices(ids),
            "position_ids": policy.indices(positions if policy.rope_index else positions[0]),
            "attention_mask": policy.indices(is_token),
            "use_cache": True,
            self._cache_argument: states.cache,
        }
        self.computed_tokens += ids.size
        return policy(inputs | images, policy.indices(np.arange(1, rows + 1) * tokens - 1))

    @cached_property
    def _cache_argument(self) -> str:
        """Its name changed in transformers 5.27."""
        return "cache" if "cache" in inspect.signature(self.policy.model.forward).parameters else "past_key_values"

    def _extend(self, group: Sequence[SequenceState], logits: Tensor, hidden: Tensor, rows: list[int] | None) -> None:
        value_head = self.version.value_head
        extend(self.policy, group, logits, value_head(hidden) if value_head else None, rows)

    def _retire(self) -> None:
        """Takes the replies that have ended out of the batch, and keeps their states if there may be a next turn."""
        (states,), unfinished = self._states, []
        for row, (sequence, _) in enumerate(self._running):
            if not sequence.done:
                unfinished.append(row)
            elif sequence.continues:
                with suppress(ValueError):  # They are larger than the whole cache.
                    self._kept[sequence.episode] = (
                        sequence.context + Tokens(tuple(sequence.ids[:-1])),
                        states.rows([row]),
                    )
        self._running = [self._running[row] for row in unfinished]
        self._states = [states.rows(unfinished)] if unfinished else []

    def _pop(self, group: Sequence[SequenceState]) -> Iterator[tuple[Tokens, _States]]:
        return (self._kept.pop(sequence.episode) for sequence in group if sequence.episode in self._kept)

    def _empty_cache(self) -> Any:
        cache = transformers.DynamicCache(config=self.policy.config)
        # A sliding layer's own cache drops keys by their column, which padding would shift. Its mask still slides.
        cache.layers = [
            transformers.DynamicLayer() if getattr(layer, "is_sliding", False) else layer for layer in cache.layers
        ]
        return cache
