"""Images to the features that fill their placeholder tokens, with a cache."""

import itertools
import logging
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
import transformers
from cachetools import LRUCache
from PIL import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from worldloop.episode import ImageSpan
from worldloop.models.cpu import tower_weights
from worldloop.models.feature_cache import FeatureCache
from worldloop.models.renderer import ChatRenderer

log = logging.getLogger(__name__)

TOKEN_TYPE_KEYS = ("mm_token_type_ids", "token_type_ids")
_TEXT_KEYS = ("input_ids", "attention_mask", *TOKEN_TYPE_KEYS)
GPU_BATCH_TOKENS = 4096  # of placeholder tokens, which a frozen tower encodes at once

Tensors = dict[str, Tensor]


def pixel_inputs(processed: Tensors) -> Tensors:
    """The part of a processor's output that is about the images."""
    return {key: value for key, value in processed.items() if key not in _TEXT_KEYS}


def warn_of_small_images(config: Any, arguments: Mapping[str, Any], hub: Mapping[str, Any]) -> None:
    """Warns of a processor argument that scales images below the size that the model was trained at."""
    side = getattr(getattr(config, "vision_config", None), "image_size", None)
    if isinstance(side, int | list | tuple):
        own = side if isinstance(side, int) else min(side)
        sizes = [(key, arguments.get(key) or {}) for key in ("size", "max_image_size", "crop_size")]
        limits = {key: size if isinstance(size, int) else max(_lengths(size), default=own) for key, size in sizes}
        unit = "px"
    else:  # A tower with no fixed size, such as Qwen-VL's, has a limit on the area.
        default = transformers.AutoProcessor.from_pretrained(config.name_or_path, **hub).image_processor
        own = (default.to_dict().get("size") or {}).get("longest_edge") or 0
        size = arguments.get("size")
        limits = {"max_pixels": arguments.get("max_pixels") or own}
        limits["size"] = size.get("longest_edge") or own if isinstance(size, Mapping) else own
        unit = "pixels in all"
    if (smallest := limits[key := min(limits, key=limits.__getitem__)]) < own:
        log.warning(
            f"model.processor.{key} scales images down to {smallest:,} {unit}, and the model's own size is {own:,}. "
            "It may then see too little for RL to build on; compare its score with that on blanked images"
        )


def _lengths(size: Any) -> list[int]:
    return [length for length in (size.values() if isinstance(size, Mapping) else size) if isinstance(length, int)]


class ImageEncoder:
    """Caches features while the tower is frozen. While it is trained, only the processed pixels can be kept."""

    def __init__(
        self,
        model: Any,
        renderer: ChatRenderer,
        frozen: bool,
        cache_bytes: int,
        device: torch.device,
        on_disk: FeatureCache | None = None,
    ) -> None:
        self.frozen, self.cache_bytes, self.device = frozen, cache_bytes, device
        self._model, self._renderer, self._on_disk = model, renderer, on_disk
        self._cache: LRUCache[int, Tensors] = LRUCache(cache_bytes, lambda found: sum(x.nbytes for x in found.values()))
        self._grids: dict[tuple[int, int], Tensor] = {}
        self._returns_lists: bool | None = None  # A model takes features in the form that its tower gives them.

    def on(self, twin: Any) -> "ImageEncoder":
        """The encoder for a copy of the model. They share it if they share all the tower's weights."""
        if self.frozen and all(map(operator.is_, tower_weights(twin), tower_weights(self._model))):
            return self
        return ImageEncoder(twin, self._renderer, self.frozen, self.cache_bytes, self.device, self._on_disk)

    @cached_property
    def token_type_keys(self) -> list[str]:
        """The arguments by which the processor tells the model which tokens are an image's."""
        processed = self._renderer.process_images([[Image.new("RGB", (64, 64))]])
        return [key for key in TOKEN_TYPE_KEYS if key in processed]

    def clear(self) -> None:
        self._cache.clear()

    def grid(self, span: ImageSpan) -> Tensor:
        """[1, 3]: the image's patches in time, height and width, for multimodal positions."""
        if (size := span.image.size) not in self._grids:
            self._grids[size] = self._renderer.process_images([[span.image]])["image_grid_thw"]
        return self._grids[size]

    def outputs(self, image_spans: Sequence[ImageSpan], tokens: Tensor) -> Any:
        """The tower's output for `tokens`, which index the placeholder tokens of `image_spans`, laid end to end."""
        if self.frozen:
            table = torch.cat([cached["features"] for cached in self._cached(image_spans)], dim=1)
        else:
            runs = itertools.groupby(
                zip(image_spans, self._cached(image_spans), strict=True), lambda pair: pair[0].image.size
            )
            table = torch.cat([self._encode([pixels for _, pixels in run]) for _, run in runs], dim=1)
        if self._returns_lists is None:  # Everything so far came from the disk.
            self._prepare(image_spans[:1])
        first, *deeper = table.index_select(1, tokens)
        output = BaseModelOutputWithPooling(pooler_output=[first] if self._returns_lists else first)
        output.deepstack_features = [[layer] for layer in deeper]
        return output

    def _cached(self, image_spans: Sequence[ImageSpan]) -> list[Tensors]:
        found = {span: cached for span in image_spans if (cached := self._cache.get(span.digest))}
        for span in (span for span in image_spans if span not in found):
            if self._on_disk and (stored := self._on_disk.get(span, self.device)):
                found[span] = stored
        missing = sorted((span for span in image_spans if span not in found), key=lambda p: p.image.size)
        for (_, length), run in itertools.groupby(missing, lambda span: (span.image.size, span.length)):
            # On a CPU, cached features must not depend on the batch that made them, or a resumed run would drift.
            most = max(GPU_BATCH_TOKENS // length, 1) if self.device.type == "cuda" else 1
            limit = most if self.frozen else len(missing)
            while batch := list(itertools.islice(run, limit)):
                for span, tensors in zip(batch, self._prepare(batch), strict=True):
                    found[span] = {key: value.clone() for key, value in tensors.items()}
                    if self._on_disk:
                        self._on_disk.put(span, found[span])
        for span, tensors in found.items():
            with suppress(ValueError):  # They are larger than the whole cache.
                self._cache[span.digest] = tensors
        return [found[span] for span in image_spans]

    def _prepare(self, image_spans: Sequence[ImageSpan]) -> list[Tensors]:
        """What to cache for images of one size, each of which has an equal share of every tensor."""
        pixels = pixel_inputs(self._renderer.process_images([[span.image] for span in image_spans]))
        if self.frozen:
            with torch.no_grad():
                return [{"features": share} for share in self._encode([pixels]).chunk(len(image_spans), dim=1)]
        shares = zip(*(value.chunk(len(image_spans)) for value in pixels.values()), strict=True)
        return [dict(zip(pixels, share, strict=True)) for share in shares]

    def _encode(self, pixels: Sequence[Tensors]) -> Tensor:
        """[depths, tokens, width]. Qwen3-VL feeds features in at several depths; most models at one."""
        inputs = {key: torch.cat([one[key] for one in pixels]).to(self.device) for key in pixels[0]}
        output = self._model.base_model.get_image_features(**inputs, return_dict=True)
        self._returns_lists = not isinstance(output.pooler_output, Tensor)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack(
            [(depth if isinstance(depth, Tensor) else torch.cat(depth)).flatten(0, -2) for depth in depths]
        )
