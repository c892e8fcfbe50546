"""Images, video and audio to the features that fill their placeholder tokens, with a cache."""

import itertools
import logging
import operator
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
import transformers
from cachetools import LRUCache
from PIL import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from worldloop.episode import ImageSpan, kind_of
from worldloop.errors import RunError
from worldloop.models.cpu import tower_weights
from worldloop.models.feature_cache import FeatureCache
from worldloop.models.fused_layers import PatchedForwards
from worldloop.models.renderer import CACHED_SIZES, ChatRenderer

log = logging.getLogger(__name__)

TOKEN_TYPE_KEYS = ("mm_token_type_ids", "token_type_ids")
_TEXT_KEYS = ("input_ids", "attention_mask", *TOKEN_TYPE_KEYS)
_SECONDS_KEYS = ("second_per_grid_ts", "video_second_per_grid")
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
        self._shapes: LRUCache[Hashable, Tensors] = LRUCache(CACHED_SIZES)
        self._returns_lists: dict[str, bool] = {}  # A model takes features in the form that its tower gives them.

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

    def position_inputs(self, image_spans: Sequence[ImageSpan]) -> Tensors:
        """What multimodal positions depend on: each grid of patches, a video's seconds, and a sound's length."""
        found: dict[str, list[Tensor]] = {}
        for span in image_spans:
            if (shapes := self._shapes.get(span.image.size)) is None:
                processed = self._renderer.process_images([[span.image]])
                shapes = {key: one for key, one in processed.items() if key.endswith(("_grid_thw", *_SECONDS_KEYS))}
                if "feature_attention_mask" in processed:
                    shapes["audio_seqlens"] = processed["feature_attention_mask"].sum(-1)
                self._shapes[span.image.size] = shapes
            for key, value in shapes.items():
                found.setdefault(key, []).append(value)
        return {key: torch.cat(values) for key, values in found.items()}

    def features(self, image_spans: Sequence[ImageSpan], tokens: Tensor) -> Tensor:
        """[depths, tokens, width]. `tokens` index the placeholder tokens of `image_spans`, laid end to end."""
        pairs = list(zip(image_spans, self._cached(image_spans), strict=True))
        if self.frozen:
            return torch.cat([cached["features"] for _, cached in pairs], dim=1).index_select(1, tokens)
        runs = [list(run) for _, run in itertools.groupby(pairs, lambda pair: pair[0].image.size)]
        encoded = [self._encode(run[0][0], [pixels for _, pixels in run]) for run in runs]
        return torch.cat(encoded, dim=1).index_select(1, tokens)

    def outputs(self, image_spans: Sequence[ImageSpan], tokens: Tensor) -> Any:
        """Those features, in the form that the vision tower gives them."""
        first, *deeper = self.features(image_spans, tokens)
        if (kind := kind_of(image_spans[0].image)) not in self._returns_lists:  # All so far came from the disk.
            self._prepare(image_spans[:1])
        output = BaseModelOutputWithPooling(pooler_output=[first] if self._returns_lists[kind] else first)
        output.deepstack_features = [[layer] for layer in deeper]
        return output

    def _cached(self, image_spans: Sequence[ImageSpan]) -> list[Tensors]:
        found = {span: cached for span in image_spans if (cached := self._cache.get(span.digest))}
        for span in (span for span in image_spans if span not in found):
            if self._on_disk and (stored := self._on_disk.get(span, self.device)):
                found[span] = stored
        missing = sorted(
            (span for span in image_spans if span not in found), key=lambda p: (kind_of(p.image), p.image.size)
        )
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
        processed = self._renderer.process_images([[span.image] for span in image_spans])
        pixels = processed if kind_of(image_spans[0].image) == "audio" else pixel_inputs(processed)
        if self.frozen:
            with torch.no_grad():
                features = self._encode(image_spans[0], [pixels])
            return [{"features": share} for share in features.chunk(len(image_spans), dim=1)]
        shares = zip(*(value.chunk(len(image_spans)) for value in pixels.values()), strict=True)
        return [dict(zip(pixels, share, strict=True)) for share in shares]

    def _encode(self, like: ImageSpan, pixels: Sequence[Tensors]) -> Tensor:
        """[depths, tokens, width]. Qwen3-VL feeds features in at several depths; most models at one."""
        kind, model = kind_of(like.image), self._model.base_model
        inputs = {key: torch.cat([one[key] for one in pixels]).to(self.device) for key in pixels[0]}
        if kind == "audio":
            return self._encode_audio(inputs)[None]
        encode = model.get_video_features if "pixel_values_videos" in inputs else model.get_image_features
        output = encode(**{key: one for key, one in inputs.items() if key not in _SECONDS_KEYS}, return_dict=True)
        self._returns_lists[kind] = not isinstance(output.pooler_output, Tensor)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack(
            [(depth if isinstance(depth, Tensor) else torch.cat(depth)).flatten(0, -2) for depth in depths]
        )

    def _encode_audio(self, inputs: Tensors) -> Tensor:
        """Audio models have no method in common for this, so the model runs as far as the text model's input."""

        def stop(*_: Any, inputs_embeds: Tensor, **__: Any) -> Tensor:
            raise _Embedded(inputs_embeds)

        try:
            with PatchedForwards({self._model.get_decoder(): stop}):
                self._model.base_model(**inputs, position_ids=torch.zeros_like(inputs["input_ids"]))
        except _Embedded as embedded:
            return embedded.args[0][inputs["input_ids"] == self._renderer.placeholder_ids["audio"]]
        raise RunError("the model gives its text model no embeddings, so its audio cannot be encoded apart")


class _Embedded(Exception):
    """Ends a forward pass, with the embeddings that it has made."""
