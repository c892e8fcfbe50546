"""Lays token sequences out as a model's inputs, so that a prefix which they share is computed once.

Sorted sequences are a depth-first walk of their prefix tree, and a forward call takes a stretch of that walk. The
prefixes that several calls need run forward once before them, and backward once after them.
"""

import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from worldloop.episode import ImageSpan, Tokens, kind_of
from worldloop.errors import UsageError
from worldloop.models.attention import AttentionMetadata, Integers, QueryChunk
from worldloop.models.policy_model import AUDIO, PolicyModel
from worldloop.models.vision import TOKEN_TYPE_KEYS, pixel_inputs

States = dict[nn.Module, tuple[Tensor, Tensor]]

_TOKEN_TYPES = {"audio": 3, "video": 2, "image": 1}  # as transformers numbers them


def plain_inputs(policy: PolicyModel, rows: Sequence[Tokens], padding: Literal["left", "right"]) -> dict[str, Any]:
    """The model's arguments with one sequence to a row. The model works out its own positions and masks."""
    width = max(map(len, rows))
    ids = torch.full((len(rows), width), policy.renderer.end_id)
    mask = torch.zeros_like(ids)
    for index, row in enumerate(rows):
        columns = slice(0, len(row)) if padding == "right" else slice(width - len(row), width)
        ids[index, columns], mask[index, columns] = torch.tensor(row.ids), 1
    inputs, encoded = {"input_ids": ids, "attention_mask": mask}, {}
    token_types = torch.from_numpy(_token_types(policy, ids.numpy()))
    spans = [span for row in rows for span in row.image_spans]
    kinds = {kind_of(span.image) for span in spans}
    if policy.uses("image_cache") and "audio" not in kinds:  # `generate` cannot be given encoded audio.
        encoded = encoded_images(policy, [Span(lay_out(policy, row), 0, len(row)) for row in rows])
        if encoded and policy.rope_index:
            inputs |= policy.images.position_inputs(spans)
            inputs |= (
                {"mm_token_type_ids": token_types} if "mm_token_type_ids" in _parameters(policy.rope_index) else {}
            )
        elif encoded and policy.two_way:
            inputs |= dict.fromkeys(policy.images.token_type_keys, token_types)
    elif images := [[span.image for span in row.image_spans] for row in rows if row.image_spans]:
        if kinds >= {"image", "video"} and policy.renderer.placeholder_ids["video"] == policy.renderer.image_id:
            raise UsageError("this model's processor takes images or videos, and not both at once; set model.fast=true")
        processed = policy.renderer.process_images(images)
        inputs |= pixel_inputs(processed) | {key: token_types for key in TOKEN_TYPE_KEYS if key in processed}
    return {key: value.to(policy.device) for key, value in inputs.items()} | encoded


@dataclass(frozen=True)
class Layout:
    """A sequence as arrays. Two sequences share a prefix as far as their `keys` agree, images included."""

    ids: Integers  # [tokens]
    keys: Integers  # [tokens]
    positions: Integers  # [axes, tokens]: three axes for multimodal rotary positions, or else one
    image_tokens: Integers  # the indices of the placeholder tokens
    image_spans: tuple[ImageSpan, ...]
    two_way: Sequence[range] = ()  # the runs of placeholder tokens, if the model attends both ways within them


class Span(NamedTuple):
    layout: Layout
    start: int
    stop: int

    def queries(self, path: Integers) -> QueryChunk:
        """The span's tokens as queries. `path` names the sequence's tokens up to `stop`."""
        images = [image for image in self.layout.two_way if self.start <= image.start < self.stop]
        return QueryChunk(self.stop - self.start, path, images)


def prefix_keys(policy: PolicyModel, tokens: Tokens) -> Integers:
    """The ids, with a number for its image in place of each placeholder token."""
    keys, spans = np.array(tokens.ids, dtype=np.int64), tokens.image_spans
    if spans:
        keys[_token_types(policy, keys) > 0] = np.repeat([-1 - p.digest for p in spans], [p.length for p in spans])
    return keys


def _token_types(policy: PolicyModel, ids: Integers) -> Integers:
    """0 for text. Frames that take the images' placeholder count as images."""
    types, placeholders = np.zeros_like(ids), policy.renderer.placeholder_ids
    for kind in (kind for kind in _TOKEN_TYPES if kind in placeholders):
        types[ids == placeholders[kind]] = _TOKEN_TYPES[kind]
    return types


def lay_out(policy: PolicyModel, tokens: Tokens) -> Layout:
    ids = np.array(tokens.ids, dtype=np.int64)
    types, positions = _token_types(policy, ids), np.arange(len(ids))[None]
    is_visual = (types > 0) & (types != _TOKEN_TYPES["audio"])
    edges = np.flatnonzero(np.diff(is_visual, prepend=False, append=False)).tolist() if policy.two_way else []
    if rope_index := policy.rope_index:
        known = policy.images.position_inputs(tokens.image_spans)
        known |= {"second_per_grids": known["video_second_per_grid"]} if "video_second_per_grid" in known else {}
        known |= {"mm_token_type_ids": torch.from_numpy(types)[None], "attention_mask": torch.ones(1, len(ids)).long()}
        wanted = {key: value for key, value in known.items() if key in _parameters(rope_index)}
        positions = rope_index(torch.from_numpy(ids)[None], **wanted)[0][:, 0].numpy()
    two_way = list(map(range, edges[::2], edges[1::2]))
    return Layout(ids, prefix_keys(policy, tokens), positions, np.flatnonzero(types), tokens.image_spans, two_way)


def _parameters(method: Any) -> Collection[str]:
    return _parameters_of(method.__func__)


@cache
def _parameters_of(function: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(function).parameters


def span_inputs(
    policy: PolicyModel, spans: Sequence[Span], metadata: AttentionMetadata, latest: Sequence[tuple[int, int]] = ()
) -> dict[str, Any]:
    """The model's arguments for one row: the `latest` (id, position) of each reply, and then the spans."""
    axes = 3 if policy.rope_index else 1
    latest_ids, latest_positions = np.array(latest, dtype=np.int64).reshape(-1, 2).T
    ids = [latest_ids, *(layout.ids[start:stop] for layout, start, stop in spans)]
    positions = [np.tile(latest_positions, (axes, 1)), *(layout.positions[:, a:b] for layout, a, b in spans)]
    position_ids = policy.indices(np.concatenate(positions, axis=1))
    return {
        "input_ids": policy.indices(np.concatenate(ids)[None]),
        "position_ids": position_ids[:, None] if axes > 1 else position_ids,
        "attention_metadata": metadata,
        "attention_mask": policy.no_mask,
        **encoded_images(policy, spans),
    }


def encoded_images(policy: PolicyModel, spans: Sequence[Span]) -> dict[str, Any]:
    """The arguments that give the model features for the spans' placeholder tokens, in place of pixels or samples."""
    renderer, stretches = policy.renderer, dict[str, list[tuple[ImageSpan, range]]]()
    for layout, start, stop in spans:
        first, last = layout.image_tokens.searchsorted((start, stop)).tolist()
        for span in layout.image_spans:
            if own := range(max(first, 0), min(last, span.length)):
                kind = kind_of(span.image)
                kind = "image" if renderer.placeholder_ids[kind] == renderer.image_id else kind
                stretches.setdefault(kind, []).append((span, own))
            first, last = first - span.length, last - span.length
    inputs: dict[str, Any] = {}
    for kind, found in stretches.items():
        distinct = list(dict.fromkeys(span for span, _ in found))
        offsets = dict(zip(distinct, itertools.accumulate((span.length for span in distinct), initial=0), strict=False))
        tokens = policy.indices(np.concatenate([offsets[span] + np.arange(own.start, own.stop) for span, own in found]))
        with policy.running():
            if kind == "audio":
                inputs[AUDIO] = policy.images.features(distinct, tokens)[0]
            else:
                inputs.setdefault("mm_encoder_outputs", {})[kind] = policy.images.outputs(distinct, tokens)
    return inputs


@dataclass(frozen=True)
class Pack:
    """One forward call. `paths` has each member's tokens, numbered through the shared prefix and then this row."""

    spans: list[Span]
    paths: dict[int, Integers]

    @property
    def runs(self) -> list[QueryChunk]:
        return [span.queries(path) for span, path in zip(self.spans, self.paths.values(), strict=True)]

    def __len__(self) -> int:
        return sum(span.stop - span.start for span in self.spans)


def pack(
    layouts: Sequence[Layout], picks: Sequence[Integers], max_tokens: int, *, share: bool = True, prefixes: bool = True
) -> Iterator[tuple[Pack, list[Pack]]]:
    """Trunks, each with the calls that lean on it. Each has at most `max_tokens`, or one longer sequence.

    `picks` are each sequence's tokens whose outputs are wanted. They stay out of the shared prefix, so that one call
    gives all of a sequence's. Without `prefixes` it is empty, and each call computes its own prefixes.
    """
    order = sorted(range(len(layouts)), key=lambda index: layouts[index].keys.tobytes())
    shared = [0] + [share * common_prefix(layouts[a].keys, layouts[b].keys) for a, b in itertools.pairwise(order)]
    nodes: dict[int, Integers] = {}
    path, count = np.zeros(0, dtype=np.int64), 0
    for member, common in zip(order, shared, strict=True):
        new = len(layouts[member].keys) - common
        nodes[member] = path = np.concatenate([path[:common], np.arange(count, count + new)])
        count += new
    picked, in_prefix = np.zeros((2, count), dtype=bool)
    for member in order:
        picked[nodes[member][picks[member]]] = True

    def family(prefix: dict[int, Integers], stretches: list[list[int]]) -> tuple[Pack, list[Pack]]:
        columns = np.full(count, -1)
        first = _number(layouts, prefix, columns, 0)
        return first, [_number(layouts, {i: nodes[i] for i in s}, columns.copy(), len(first)) for s in stretches]

    def holdable(member: int, length: int) -> Integers:
        return nodes[member][: np.append(picked[nodes[member][:length]], True).argmax()]

    # With several calls to come, the first one need not make room for what every sequence starts with.
    shared[0] = min(shared[1:], default=0) if count > max_tokens else 0
    prefix: dict[int, Integers] = {}
    stretches: list[list[int]] = []
    size = 0
    for member, common in zip(order, shared, strict=True):
        if stretches and size + len(nodes[member]) - common <= max(max_tokens, size):
            stretches[-1].append(member)
            size += len(nodes[member]) - common
            continue
        held = holdable(member, common if prefixes else 0)
        if (added := int((~in_prefix[held]).sum())) and prefix and in_prefix.sum() + added > max_tokens:
            yield family(prefix, stretches)
            prefix, stretches, in_prefix[:] = {}, [], False
        if added:
            prefix[member], in_prefix[held] = held, True
        stretches.append([member])
        size = len(nodes[member]) - len(held)
    yield family(prefix, stretches)


def common_prefix(a: Integers, b: Integers) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _number(layouts: Sequence[Layout], members: dict[int, Integers], columns: Integers, used: int) -> Pack:
    """Returns a column to each of the members' nodes that has none yet."""
    spans, paths = [], {}
    for member, nodes in members.items():
        start = int((columns[nodes] >= 0).sum())
        columns[nodes[start:]] = np.arange(used, used + len(nodes) - start)
        used += len(nodes) - start
        spans.append(Span(layouts[member], start, len(nodes)))
        paths[member] = columns[nodes]
    return Pack(spans, paths)


class SharedPrefix:
    """A prefix of several micro-batches. They attend to detached copies of its KV, where their gradients add up."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._computed: States = {}
        self._copies: dict[PolicyModel, States] = {}

    def __len__(self) -> int:
        return len(self._pack)

    def inputs(self, policy: PolicyModel, branch: Pack) -> dict[str, Any]:
        """The model's arguments for a micro-batch."""
        if policy not in self._copies:
            self._copies[policy] = self._forward(policy) if len(self) else {}
        copies = self._copies[policy]

        def after_prefix(layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            if not copies:
                return keys, values
            return torch.cat([copies[layer][0], keys]), torch.cat([copies[layer][1], values])

        return span_inputs(policy, branch.spans, policy.attention_metadata(branch.runs, after_prefix))

    def backward(self) -> None:
        """Carries the gradients that the copies gathered on to the weights."""
        pairs = [
            (computed, copy.grad)
            for copies in self._copies.values()
            for layer in copies
            for computed, copy in zip(self._computed[layer], copies[layer], strict=True)
            if copy.grad is not None
        ]
        if pairs:
            torch.autograd.backward([computed for computed, _ in pairs], [gradient for _, gradient in pairs])
        self._computed, self._copies = {}, {}

    def _forward(self, policy: PolicyModel) -> States:
        found: States = {}

        def keep(layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            found[layer] = keys, values
            return keys, values

        inputs = span_inputs(policy, self._pack.spans, policy.attention_metadata(self._pack.runs, keep))
        policy(inputs, policy.indices([]), logits=False)
        self._computed |= found
        copies = {layer: (_leaf(keys), _leaf(values)) for layer, (keys, values) in found.items()}
        found.clear()
        return copies


def _leaf(states: Tensor) -> Tensor:
    return states.detach().requires_grad_(states.requires_grad)
