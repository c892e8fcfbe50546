"""Attention over a prefix tree.

On the fast path a model gets one flat row of distinct tokens, with no padding. Only attention needs to know which
token follows which, so `AttentionMetadata` takes its place: it gathers the keys and values on each token's path.
The plan is the same on every device. The kernels here serve the CPU, and are the reference for a GPU's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

Integers = NDArray[np.int64]

Exchange = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a layer's new keys and values to all that paths may name, each as [tokens, heads, size]."""

TwoWay = Literal["all", "sliding"] | None
"""The layers in which an image's tokens attend to each other in both directions, as Gemma's do."""

IMPLEMENTATION = "worldloop"
_PIECE = 128  # queries: a longer run is cut up, so that its start need not look at the keys of its end
_CALL_COST = 16_384  # in pairs of a query and a key
_LARGEST_MASK = 2**18  # in such pairs
_BLOCK_KEYS = 32_768
_DECODED_KEYS = 131_072
_ALIGNMENT = 8  # On CUDA, torch copies a mask of any other width in every layer.


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies an array without waiting for the work that a GPU has been given, which takes pinned memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class Piece:
    """`count` queries, from `column` of the row on, which are the end of `path`. Unless `causal`, all see its end."""

    column: int
    count: int
    path: Integers
    causal: bool = True

    def within(self, window: int | None) -> "Piece":
        """Leaves out the keys that none of the queries sees."""
        return replace(self, path=self.path[-(self.count + window - 1) :]) if window else self


class Kernel(Protocol):
    """Attention for some of a row's queries."""

    @property
    def columns(self) -> Integers:
        """The query that each of its outputs belongs to."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Takes the whole row's queries, and all the keys and values. Everything is [tokens, heads, size]."""


PrefillKernels = Callable[[Sequence[Piece], int | None, int, torch.device], Iterator[Kernel]]
"""Makes the kernels for some pieces, given the sliding window, the size of a head and the device."""


class QueryChunk(NamedTuple):
    """A run of `size` neighbouring queries. `path` names all that the last one sees, and ends with these.

    `images` are the places in `path` of the images among the queries, where the model attends both ways in them.
    """

    size: int
    path: Integers
    images: Sequence[range] = ()


@dataclass(frozen=True)
class _Plan:
    """Kernels that compute a row between them. `places` has each token's place among their outputs, if not its own."""

    kernels: Sequence[Kernel]
    places: Tensor | None = None


class AttentionMetadata:
    """The row is one token for each of the `decoding` paths, and then the `runs`.

    `prefill` makes other kernels for the runs than the reference.
    """

    def __init__(
        self,
        runs: Sequence[QueryChunk],
        exchange: Exchange,
        device: torch.device,
        decoding: Sequence[Integers] = (),
        *,
        prefill: PrefillKernels | None = None,
        two_way: TwoWay = None,
    ) -> None:
        self._runs, self._exchange, self._device, self._decoding = runs, exchange, device, decoding
        self._prefill, self._two_way = prefill or prefill_kernels, two_way
        self._plans: dict[tuple[int | None, int], _Plan] = {}
        self._rotation: tuple[Tensor, Tensor] | None = None

    @property
    def windows(self) -> set[int | None]:
        """The sliding windows of the layers that have attended so far."""
        return {window for window, _ in self._plans}

    def rotation(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotary factors as [tokens, 1, size], with the sign of the swapped halves already in the sine."""
        if self._rotation is None:
            first, second = sin.chunk(2, -1)
            self._rotation = cos.transpose(0, 1), torch.cat([-first, second], -1).transpose(0, 1)
        return self._rotation

    def attend(
        self, layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        """Everything is [tokens, heads, size]. With a `window`, a token sees that many keys, its own included."""
        if keys.dtype != values.dtype:  # under autocast, rotary positions bring them back to float32
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        keys, values = self._exchange(layer, keys, values)
        if (kind := (window, keys.shape[2])) not in self._plans:
            self._plans[kind] = self._plan(*kind)
        plan = self._plans[kind]
        outputs = [kernel.attend(queries, keys, values, scale) for kernel in plan.kernels]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output if plan.places is None else output.index_select(0, plan.places)

    def _plan(self, window: int | None, head_size: int) -> _Plan:
        two_way = self._two_way == "all" or (self._two_way == "sliding" and window is not None)
        pieces = list(_pieces(self._runs, len(self._decoding), two_way))
        kernels = [
            *decode_kernels([path[-window:] if window else path for path in self._decoding], self._device),
            *self._prefill(pieces, window, head_size, self._device),
        ]
        columns = np.concatenate([kernel.columns for kernel in kernels])
        # A kernel that pads its queries repeats a column, and any of those outputs will do.
        places = np.unique(columns, return_index=True)[1]
        in_order = np.array_equal(places, np.arange(len(columns)))
        return _Plan(kernels, None if in_order else to_device(places, self._device))


class SlotTableMetadata(AttentionMetadata):
    """The row is one token for each of the `lanes`, which are rows of a table of slots that stays on the device."""

    def __init__(self, exchange: Exchange, table: Tensor, lanes: Tensor, lengths: Tensor) -> None:
        super().__init__((), exchange, table.device)
        self._paths = table, lanes, lengths

    def _plan(self, window: int | None, head_size: int) -> _Plan:
        from worldloop.models.decode_kernel import SlotTableKernel  # Triton is not on every platform.

        return _Plan([SlotTableKernel(*self._paths, window)])


def _pieces(runs: Sequence[QueryChunk], column: int, two_way: bool) -> Iterator[Piece]:
    """Cuts the runs where an image that is attended to both ways starts or ends."""
    for count, path, images in runs:
        start = len(path) - count
        ends = [(end, causal) for image in images for end, causal in ((image.start, True), (image.stop, False))]
        for stop, causal in [*(ends if two_way else ()), (len(path), True)]:
            if stop > start:
                yield Piece(column, stop - start, path[:stop], causal)
                column, start = column + stop - start, stop


def prefill_kernels(pieces: Sequence[Piece], window: int | None, _: int, device: torch.device) -> Iterator[Kernel]:
    parts = [part.within(window) for piece in pieces for part in _cut(piece)]
    short = [part for part in parts if part.count * len(part.path) <= _LARGEST_MASK]
    yield from (_PrefillBatch(group, window, device) for group in _alike(short))
    yield from (_LongPiece(part, window, device) for part in parts if part.count * len(part.path) > _LARGEST_MASK)


def decode_kernels(paths: Sequence[Integers], device: torch.device, column: int = 0) -> Iterator[Kernel]:
    """For one new token on each path. A batch gathers its paths' keys, and so is halved until they are few enough."""
    if len(paths) > 1 and len(paths) * max(map(len, paths)) > _DECODED_KEYS:
        half = len(paths) // 2
        yield from decode_kernels(paths[:half], device, column)
        yield from decode_kernels(paths[half:], device, column + half)
    elif paths:
        yield _DecodeBatch(paths, column, device)


def _cut(piece: Piece) -> Iterator[Piece]:
    count, path = piece.count, piece.path
    # Each part gathers its own keys, so the number of parts must not grow with the length.
    parts = max(count // max(_PIECE, len(path) // 4), 1) if piece.causal else 1
    for part in range(parts):
        start, stop = count * part // parts, count * (part + 1) // parts
        yield Piece(piece.column + start, stop - start, path[: len(path) - count + stop], piece.causal)


def _alike(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Groups of pieces for which padding to one shape costs less than another call would."""
    group: list[Piece] = []
    queries = keys = 0
    for piece in sorted(pieces, key=lambda piece: (len(piece.path), piece.count)):
        apart = len(group) * queries * keys + piece.count * len(piece.path) + _CALL_COST
        queries, keys = max(queries, piece.count), len(piece.path)
        if group and ((len(group) + 1) * queries * keys > apart or (len(group) + 1) * keys > _BLOCK_KEYS):
            yield group
            group, queries = [], piece.count
        group.append(piece)
    if group:
        yield group


def _padded(paths: Sequence[Integers], multiple: int = 1) -> tuple[Integers, Integers]:
    """The paths as the rows of a table, and their lengths. Padding names token 0, and is masked."""
    lengths = np.fromiter(map(len, paths), np.int64)
    table = np.zeros((len(paths), -(-lengths.max() // multiple) * multiple), dtype=np.int64)
    table[np.arange(table.shape[1]) < lengths[:, None]] = np.concatenate(paths)
    return table, lengths


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden, -torch.inf)


def _masked_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    if values.is_cuda or values.dtype == torch.float32:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    # On a CPU the backward pass is several times slower in bfloat16. Passes with no gradient must round the same way.
    with torch.autocast(values.device.type, enabled=False):
        output = scaled_dot_product_attention(queries.float(), keys.float(), values.float(), mask.float(), scale=scale)
    return output.to(values.dtype)


class _PrefillBatch:
    """Pieces that are padded to one shape, for one call of torch's attention."""

    def __init__(self, pieces: Sequence[Piece], window: int | None, device: torch.device) -> None:
        table, lengths = _padded([piece.path for piece in pieces], _ALIGNMENT if device.type == "cuda" else 1)
        columns, counts, causal = np.array([(piece.column, piece.count, piece.causal) for piece in pieces]).T
        self._rows, self._width = len(pieces), int(counts.max())
        offsets = np.minimum(np.arange(self._width), counts[:, None] - 1)  # padding repeats the last query
        positions, self.columns = (lengths - counts)[:, None] + offsets, (columns[:, None] + offsets).ravel()
        seen = np.stack(
            [positions - (window or table.size), np.where(causal[:, None], positions, lengths[:, None] - 1)]
        )
        self._queries, self._keys, self._seen = (to_device(x, device) for x in (self.columns, table.ravel(), seen))
        self._masks: dict[int, Tensor] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        heads, group = keys.shape[1], queries.shape[1] // keys.shape[1]
        keys, values = (
            states.index_select(0, self._keys).unflatten(0, (self._rows, -1)).transpose(1, 2)
            for states in (keys, values)
        )
        # Query heads that share a key head become more queries of that head, so that no key is copied for them.
        queries = queries.index_select(0, self._queries).view(self._rows, self._width, heads, group, -1)
        if group not in self._masks:
            before_first, last = self._seen.repeat_interleave(group, 2)[:, :, None, :, None]
            places = torch.arange(keys.shape[2], device=keys.device)
            self._masks[group] = _additive((places <= before_first) | (places > last), values.dtype)
        queries = queries.transpose(1, 2).flatten(2, 3)
        output = _masked_attention(queries, keys, values, self._masks[group], scale)
        return output.unflatten(2, (self._width, group)).transpose(1, 2).reshape(-1, heads * group, values.shape[-1])


class _LongPiece:
    """A piece whose mask would take too much memory.

    With the queries in reverse order, whether query i sees key j depends only on i + j. So the mask is a view of one
    row of numbers, and takes memory in proportion to the length.
    """

    def __init__(self, piece: Piece, window: int | None, device: torch.device) -> None:
        self.columns = piece.column + piece.count - 1 - np.arange(piece.count)
        distances = len(piece.path) - 1 - np.arange(piece.count + len(piece.path))
        hidden = (piece.causal & (distances < 0)) | (distances >= (window or len(piece.path)))
        self._queries, self._keys, self._hidden = (to_device(x, device) for x in (self.columns, piece.path, hidden))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        queries = queries.index_select(0, self._queries).unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
        keys, values = (
            states.index_select(0, self._keys).transpose(0, 1)[:, None].expand(-1, queries.shape[1], -1, -1)
            for states in (keys, values)
        )
        mask = _additive(self._hidden, values.dtype).as_strided((len(self._queries), len(self._keys)), (1, 1))
        if mask.is_cuda:  # whose kernel reads aligned rows
            mask = mask.contiguous()
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale).permute(2, 0, 1, 3).flatten(1, 2)


class _DecodeBatch:
    """One new token on each path. Reading keys is what costs here, so the prefix that all paths share is read once."""

    def __init__(self, paths: Sequence[Integers], column: int, device: torch.device) -> None:
        table, lengths = _padded(paths)
        self.columns, self._rows = np.arange(column, column + len(paths)), slice(column, column + len(paths))
        self._shared = min(int(np.append((table == table[0]).all(0), False).argmin()), int(lengths.min()) - 1)
        self._table, self._shared_slots = table[:, self._shared :], to_device(table[0, : self._shared], device)
        padding = np.arange(self._shared, table.shape[1]) >= lengths[:, None]
        self._mask = _additive(to_device(padding[:, None], device), torch.float32) if padding.any() else None
        self._indices: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        rows, shared, (_, heads, size) = len(self.columns), self._shared, keys.shape
        group = queries.shape[1] // heads
        own, bags, starts = self._own_rows(heads, group, keys.device)
        queries = (queries[self._rows].float() * scale).view(rows, heads, group, size)
        queries = queries.transpose(0, 1).flatten(1, 2).contiguous()
        own_keys = keys.view(-1, size).index_select(0, own).view(heads * rows, -1, size)
        own_scores = _scores(queries.view(-1, group, size), own_keys.mT).view(heads, rows, group, -1)
        if self._mask is not None:
            own_scores += self._mask
        shared_scores = _scores(queries, keys.index_select(0, self._shared_slots).permute(1, 2, 0))
        weights = torch.cat([shared_scores, own_scores.flatten(1, 2)], -1).softmax(-1).to(values.dtype)
        # A weighted sum of table rows needs no copy of them.
        own_weights = weights[..., shared:].flatten()
        output = embedding_bag(bags, values.flatten(0, 1), starts, mode="sum", per_sample_weights=own_weights)
        output = output.view(heads, rows * group, -1)
        output.baddbmm_(weights[..., :shared], values.index_select(0, self._shared_slots).transpose(0, 1))
        return output.view(heads, rows, -1).transpose(0, 1).reshape(rows, heads * group, -1)

    def _own_rows(self, heads: int, group: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Indices into [slots * heads, size] for each key head; then for each query head, and where those start."""
        if (heads, group) not in self._indices:
            own = self._table * heads + np.arange(heads)[:, None, None]
            bags = own.repeat(group, axis=1)
            arrays = own.ravel(), bags.ravel(), np.arange(0, bags.size, bags.shape[-1])
            own_rows, bag_rows, starts = (to_device(array, device) for array in arrays)
            self._indices[heads, group] = own_rows, bag_rows, starts
        return self._indices[heads, group]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In float32, as the learner's kernel keeps them. They can be in the hundreds, where bfloat16 has no fractions."""
    if keys.dtype == torch.float32:
        return torch.bmm(queries, keys)
    with torch.autocast(keys.device.type, enabled=False):
        return torch.bmm(queries, keys.float())


def _attend(
    layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls, with [rows, heads, tokens, size]. Without a plan it is the usual attention."""
    if (metadata := options.get("attention_metadata")) is None:
        return sdpa_attention_forward(layer, queries, keys, values, attention_mask, **options)
    if options.get("s_aux") is not None:
        raise NotImplementedError("the model has attention sinks")
    scale = options.get("scaling") or queries.shape[-1] ** -0.5
    return metadata.attend(layer, *flat(queries, keys, values), scale, options.get("sliding_window"))[None], None


def flat(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return queries.squeeze(0).transpose(0, 1), keys.squeeze(0).transpose(0, 1), values.squeeze(0).transpose(0, 1)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
