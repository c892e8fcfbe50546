"""The engine that computes each distinct prefix once, within a batch and from turn to turn."""

import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from worldloop.episode import Tokens
from worldloop.inference.decode_step import DecodeStep, Outputs
from worldloop.inference.engine import SequenceState, extend
from worldloop.inference.kv_cache import KVCache, Row, pool_tokens
from worldloop.inference.scheduler import Scheduler
from worldloop.models.attention import Integers, QueryChunk
from worldloop.models.fused_layers import PatchedForwards
from worldloop.models.shared_prefix import Layout, Span, common_prefix, lay_out, prefix_keys, span_inputs

_PREFILL_SHARE = 16  # a call reads this fraction of the batch's token budget, since those tokens hold activations


@dataclass
class _Prompt:
    """A context that is computed as far as `done`, and the sequences that wait for it."""

    layout: Layout
    path: Integers
    done: int
    sequences: list[SequenceState]


@dataclass
class _Prefill:
    """The parts of contexts that one call computes. Each `finished` prompt has its last token's place among them."""

    spans: list[Span] = field(default_factory=list)
    runs: list[QueryChunk] = field(default_factory=list)
    finished: list[tuple[_Prompt, int]] = field(default_factory=list)
    tokens: int = 0


class TreeEngine(Scheduler):
    """An engine with a KV cache over a prefix tree. Each step decodes every unfinished reply, and prefills a chunk."""

    _most_slots = 0

    def reset_cache(self) -> None:
        self.kv_cache = KVCache()
        self._prompts: deque[_Prompt] = deque()
        self._rows: list[Row] = []
        self._keys: dict[SequenceState, Integers] = {}
        self._forwards: PatchedForwards | None = None
        self._decode_step: DecodeStep | None = None
        self._pool = 0

    @property
    def room(self) -> int:
        return self._pool or super().room

    def sizes(self, sequences: Sequence[SequenceState]) -> Iterator[int]:
        """Each distinct token of the contexts counts once, and each reply at its longest."""
        contexts: list[Integers] = []
        total = 0
        for sequence in sequences:
            total += sequence.length
            if self.policy.uses("shared_prompts"):
                if sequence not in self._keys:
                    self._keys[sequence] = prefix_keys(self.policy, sequence.context)
                # Among sorted contexts, the one that shares most is a neighbour.
                keys = self._keys[sequence]
                place = bisect.bisect(contexts, keys.tobytes(), key=np.ndarray.tobytes)
                total -= max((common_prefix(keys, x) for x in contexts[max(place - 1, 0) : place + 1]), default=0)
                contexts.insert(place, keys)
            yield total

    async def step(self, new: Sequence[SequenceState], max_tokens: int) -> None:
        if self._forwards is None:
            self._allocate(max_tokens)
        if new:
            self._add_prompts(new)
        prefill = self._schedule_prefill(max(max_tokens // _PREFILL_SHARE, 1))
        with torch.inference_mode():
            self._sample(prefill)
        self._update_rows([prompt for prompt, _ in prefill.finished])
        self._most_slots = max(self._most_slots, self.kv_cache.slots)

    def _allocate(self, max_tokens: int) -> None:
        """Makes the weights to sample from, and then the KV pool in the memory that they leave."""
        policy, memory = self.policy, self.memory
        self._forwards = policy.for_sampling()
        # A budget that has been halved for lack of memory halves the pool too.
        pool = pool_tokens(policy, memory.kv_share) * max_tokens // memory.sample_tokens
        self._pool = max(pool, max_tokens) if pool else 0
        if self._pool or policy.device.type == "cuda":
            # It starts with room for the largest rollout so far and a little more.
            self.kv_cache = KVCache(max(min(self._most_slots * 5 // 4, self._pool), max_tokens), self._pool)
        if policy.uses("decode_kernel"):
            self._decode_step = DecodeStep(policy, self.kv_cache, self._forwards)

    def _add_prompts(self, sequences: Sequence[SequenceState]) -> None:
        shares, kv_cache = self.policy.uses("shared_prompts"), self.kv_cache
        if not self.policy.uses("kv_reuse"):
            kv_cache.shrink(0)
        elif self._pool:  # Earlier turns keep what the running sequences cannot need.
            groups = [row.sequences for row in self._rows] + [prompt.sequences for prompt in self._prompts]
            running = [sequence for group in groups for sequence in group]
            kv_cache.shrink(max(self._pool - max(self.sizes([*running, *sequences])), 0))
        alike: dict[tuple[int, Tokens], list[SequenceState]] = {}
        for sequence in sequences:
            alike.setdefault((-1 if shares else -1 - abs(sequence.episode), sequence.context), []).append(sequence)
        for (root, context), group in alike.items():
            layout = lay_out(self.policy, context)
            path, known = kv_cache.claim(layout.keys.tolist(), root)
            # The last token is computed in any case, for its logits.
            self._prompts.append(_Prompt(layout, path, min(known, len(path) - 1), group))
        if not self._pool:
            kv_cache.shrink(self.memory.cache_tokens)

    def _schedule_prefill(self, room: int) -> _Prefill:
        """Takes up to `room` tokens from the contexts that wait, and the rest of an image that has to stay whole."""
        prefill = _Prefill()
        while self._prompts and prefill.tokens < room:
            prompt = self._prompts[0]
            start, stop = prompt.done, min(prompt.done + room - prefill.tokens, len(prompt.path))
            prompt.done = next((image.stop for image in prompt.layout.two_way if stop in image[1:]), stop)
            prefill.spans.append(span := Span(prompt.layout, start, prompt.done))
            prefill.runs.append(span.queries(prompt.path[: prompt.done]))
            prefill.tokens += prompt.done - start
            if prompt.done == len(prompt.path):
                prefill.finished.append((self._prompts.popleft(), prefill.tokens - 1))
        return prefill

    def _sample(self, prefill: _Prefill) -> None:
        """Adds a token to each row's sequences, and to those whose context ends in `prefill`."""
        rows, outputs = self._rows, []
        if self._decode_step and rows:
            outputs.append(self._decode_step(rows))
        if prefill.runs or not outputs:
            outputs.append(self._call([] if outputs else rows, prefill))
        self.computed_tokens += len(rows) + prefill.tokens
        if groups := [row.sequences for row in rows] + [prompt.sequences for prompt, _ in prefill.finished]:
            logits, hidden = map(torch.cat, zip(*outputs, strict=True)) if outputs[1:] else outputs[0]
            value_head = self.version.value_head if self.policy.uses("sampled_values") else None
            sequences = [sequence for group in groups for sequence in group]
            own_rows = [index for index, group in enumerate(groups) for _ in group]
            extend(self.policy, sequences, logits, value_head(hidden) if value_head else None, own_rows)

    def _call(self, rows: Sequence[Row], prefill: _Prefill) -> Outputs:
        """Computes the rows' latest tokens and the prefill in one call of the model."""
        policy, decoding = self.policy, [row.path for row in rows]
        picks = [*range(len(rows)), *(len(rows) + last for _, last in prefill.finished)]
        # Each layer stores before it reads, so a token can attend to others that the same call computes.
        written = [
            np.array([path[-1] for path in decoding], np.int64),
            *(run.path[-run.size :] for run in prefill.runs),
        ]
        write = partial(self.kv_cache.write, policy.indices(np.concatenate(written)))
        metadata = policy.attention_metadata(prefill.runs, write, decoding)
        inputs = span_inputs(policy, prefill.spans, metadata, [(row.token, row.position) for row in rows])
        return policy(inputs, policy.indices(picks), forwards=self._forwards)

    def _update_rows(self, started: Sequence[_Prompt]) -> None:
        """Adds rows for the replies that started, and moves each row on by the tokens that its sequences drew."""
        for prompt in started:
            slots = np.pad(prompt.path, (0, max(sequence.max_tokens for sequence in prompt.sequences)))
            self._rows.append(Row(prompt.sequences, slots, len(prompt.path), int(prompt.layout.positions.max())))
        self._rows = [branch for row in self._rows for branch in self._branches(row)]
        for row, slot in zip(self._rows, self.kv_cache.take(len(self._rows)), strict=True):
            row.slots[row.length] = slot
            row.length, row.position = row.length + 1, row.position + 1

    def _branches(self, row: Row) -> list[Row]:
        """Splits a row by its sequences' latest tokens, and leaves out those that ended."""
        by_token: dict[int, list[SequenceState]] = {}
        for sequence in row.sequences:
            if not sequence.done:
                by_token.setdefault(sequence.ids[-1], []).append(sequence)
                continue
            self._keys.pop(sequence, None)
            if sequence.continues:  # The next turn will need the reply's KV.
                self.kv_cache.keep(row.path, sequence.ids[:-1])
        if not by_token:
            self.kv_cache.release(row.path)
            return []
        row.sequences, *others = by_token.values()
        for _ in others:
            self.kv_cache.hold(row.path)
        return [row, *(Row(group, row.slots.copy(), row.length, row.position) for group in others)]
