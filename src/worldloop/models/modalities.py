"""The kinds of media that a model takes, and the class of transformers that loads it."""

from collections.abc import Collection
from typing import Any

import transformers

PROCESSORS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
TEXT_ONLY = "AutoModelForCausalLM"
_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    TEXT_ONLY: "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}


def auto_class(config: Any, own_classes: Collection[str] = ()) -> str | None:
    """The name of the class of transformers that loads such a model, or None if worldloop cannot train it."""
    for name, mapping in _AUTO_CLASSES.items():
        if not config.is_encoder_decoder and (name in own_classes or type(config) in getattr(transformers, mapping)):
            return name
    return None


def placeholder_ids(processor: Any, config: Any) -> dict[str, int]:
    """The token that stands for each kind. Where a video has none of its own, its frames take the images'."""
    ids = {}
    for kind in (kind for kind, part in PROCESSORS.items() if hasattr(processor, part)):
        own = getattr(config, f"{kind}_token_id", None)
        if kind != "audio":
            ids[kind] = getattr(config, "image_token_id", -1) if own is None else own
        elif own is not None and getattr(config, "audio_config", None):
            ids[kind] = own
    return ids
