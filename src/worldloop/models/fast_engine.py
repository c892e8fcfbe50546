"""Sampling that computes each distinct prefix once, within a batch and from turn to turn."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldloop.models.drafts import Draft, extend
from worldloop.models.inputs import Layout, Span, lay_out, position_ids, span_inputs
from worldloop.models.kv import PADDING, Exchange, KVStore, gather
from worldloop.models.network import Network
from worldloop.models.scoring import padded_batches

_PREFILL_SHARE = 4  # a prefill call takes this fraction of the batch's token budget, since it holds activations
_ROW_COST = 4  # in tokens


class FastEngine:
    def __init__(self, network: Network, cache_tokens: int) -> None:
        self.network, self.cache_tokens = network, cache_tokens
        self.forget()

    def forget(self) -> None:
        self.store = KVStore(self.network.dtype)

    async def complete(self, drafts: Sequence[Draft], max_tokens: int) -> None:
        if len(self.store) > self.cache_tokens:
            self.forget()
        number = {context: i for i, context in enumerate(dict.fromkeys(draft.context for draft in drafts))}
        layouts = [lay_out(self.network, context) for context in number]
        logits, paths = self._prefill(layouts, max(max_tokens // _PREFILL_SHARE, 1))
        rows = [number[draft.context] for draft in drafts]
        extend(self.network, drafts, logits[rows])
        if going := [(draft, row) for draft, row in zip(drafts, rows, strict=True) if not draft.done]:
            decoder = _Decoder(self, [(draft, layouts[row], paths[row]) for draft, row in going])
            while decoder.drafts:
                await asyncio.sleep(0)  # lets environments and interrupts through
                decoder.step()

    def forward(self, inputs: dict[str, Any], visible: Tensor, cache: Exchange, picks: Tensor) -> Tensor:
        network = self.network
        extra = {"attention_mask": network.attention_mask(visible), network.cache_argument: cache, "use_cache": True}
        return network(inputs | extra, picks)[0]

    def tensor(self, data: Any) -> Tensor:
        return torch.as_tensor(np.asarray(data, dtype=np.int64), device=self.network.device)

    @torch.no_grad()
    def _prefill(self, layouts: Sequence[Layout], max_tokens: int) -> tuple[Tensor, list[list[int]]]:
        """The logits after each context, and its slots. Only tokens that have no slot yet are computed."""
        paths, new = [], []
        for layout in layouts:
            path, known = self.store.claim(layout.keys.tolist())
            paths.append(path)
            new.append(range(min(known, len(path) - 1), len(path)))  # the last token is needed for its logits
        # The first context brings the shared prefix, and is far longer. Pieces of one width need little padding.
        widths = {min(width, max_tokens) for width in (32, *map(len, new))}
        width = min(sorted(widths), key=lambda w: sum(-(-len(tokens) // w) for tokens in new) * (w + _ROW_COST))
        pieces = [
            (Span(layout, start, min(start + width, tokens.stop)), path)
            for layout, tokens, path in zip(layouts, new, paths, strict=True)
            for start in tokens[::width]
        ]
        # A piece also gathers the KV of its whole context, which is cheaper than computing it, but not free.
        calls = padded_batches(pieces, lambda piece: max(width, piece[0].stop // (4 * _PREFILL_SHARE)), max_tokens)
        return torch.cat([self._compute(call) for call in calls]), paths

    def _compute(self, pieces: Sequence[tuple[Span, list[int]]]) -> Tensor:
        """Each layer stores before it reads, so a row can attend to tokens that another row of the call computes."""
        spans = [span for span, _ in pieces]
        width, longest = max(span.stop - span.start for span in spans), max(span.stop for span in spans)
        reads = self.tensor([path[: span.stop] + [PADDING] * (longest - span.stop) for span, path in pieces])
        sources = {
            slot: row * width + column
            for row, (span, path) in enumerate(pieces)
            for column, slot in enumerate(path[span.start : span.stop])
        }
        slots, tokens = self.tensor(list(sources)), self.tensor(list(sources.values()))

        def swap(name: tuple[int, int], states: Tensor) -> Tensor:
            return gather(self.store.write(name, slots, states.flatten(0, 1).index_select(0, tokens)), reads)

        queries = self.tensor([span.start for span in spans])[:, None] + self.tensor(range(width))
        visible = self.tensor(range(longest)) <= queries[:, :, None]
        lasts = [row * width + s.stop - s.start - 1 for row, s in enumerate(spans) if s.stop == len(s.layout.ids)]
        return self.forward(
            span_inputs(self.network, [[s] for s in spans]), visible, Exchange(swap), self.tensor(lasts)
        )


class _Decoder:
    """A batch of unfinished drafts. Contexts are aligned on the right, so all rows write the same column."""

    def __init__(self, engine: FastEngine, rows: Sequence[tuple[Draft, Layout, list[int]]]) -> None:
        self.engine = engine
        self.drafts = [draft for draft, _, _ in rows]
        self.parents = {draft: path[-1] for draft, _, path in rows}
        self.first_positions = {draft: int(layout.positions.max()) + 1 for draft, layout, _ in rows}
        self.axes = len(rows[0][1].positions)
        self.start = self.column = max(len(path) for _, _, path in rows)
        room = [PADDING] * max(draft.max_tokens - 1 for draft in self.drafts)
        slots = engine.tensor([[PADDING] * (self.start - len(path)) + path + room for _, _, path in rows])
        self.buffers = {name: gather(tensor, slots) for name, tensor in engine.store.tensors.items()}
        self.visible = slots != PADDING
        self.visible[:, self.start :] = True

    @torch.no_grad()
    def step(self) -> None:
        engine, count, column = self.engine, len(self.drafts), self.column

        def swap(name: tuple[int, int], states: Tensor) -> Tensor:
            self.buffers[name][:count, column : column + 1] = states
            return self.buffers[name][:count, : column + 1]

        positions = np.array(
            [[[self.first_positions[draft] + column - self.start] for draft in self.drafts]] * self.axes
        )
        inputs = {
            "input_ids": engine.tensor([draft.ids[-1:] for draft in self.drafts]),
            "position_ids": position_ids(engine.network, positions),
        }
        visible = self.visible[:count, None, : column + 1]
        extend(
            engine.network, self.drafts, engine.forward(inputs, visible, Exchange(swap), engine.tensor(range(count)))
        )
        self.column += 1
        if finished := [row for row, draft in enumerate(self.drafts) if draft.done]:
            self._keep([row for row in finished if self.drafts[row].continues])
            self._drop(finished)

    def _keep(self, rows: Sequence[int]) -> None:
        """Stores the replies' KV for the next turn."""
        store, width = self.engine.store, self.visible.shape[1]
        slots: list[int] = []
        sources: list[int] = []
        for row in rows:
            path, known = store.claim(self.drafts[row].ids[:-1], self.parents[self.drafts[row]])
            slots += path[known:]
            sources += range(row * width + self.start + known, row * width + self.column)
        if slots:
            to, source = self.engine.tensor(slots), self.engine.tensor(sources)
            for name, buffer in self.buffers.items():
                store.write(name, to, buffer.flatten(0, 1).index_select(0, source))

    def _drop(self, finished: Sequence[int]) -> None:
        """Moves the last unfinished rows into the gaps, which copies far less than closing them up."""
        count = len(self.drafts) - len(finished)
        gaps = [row for row in finished if row < count]
        movers = [row for row in range(count, len(self.drafts)) if not self.drafts[row].done]
        if gaps:
            to, source = self.engine.tensor(gaps), self.engine.tensor(movers)
            for tensor in (self.visible, *self.buffers.values()):
                tensor.index_copy_(0, to, tensor.index_select(0, source))
        for gap, mover in zip(gaps, movers, strict=True):
            self.drafts[gap] = self.drafts[mover]
        del self.drafts[count:]
