"""The kinds of media that a model takes, and the arguments in which its processor takes them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import transformers
from transformers.video_utils import VideoMetadata

from worldloop.clips import Audio, Video
from worldloop.episode import Clip, Media
from worldloop.errors import PromptError
from worldloop.records.clip_files import resampled

PROCESSORS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
TEXT_ONLY = "AutoModelForCausalLM"
_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    TEXT_ONLY: "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}
_TICKS = 1000  # a second. A processor takes a frame's time as its index in a video with a fixed rate.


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


def media_arguments(processor: Any, rows: Sequence[Sequence[Media]]) -> dict[str, Any]:
    """For a text in each row. A video's frames have been chosen already, and keep their times."""
    images = [[one for one in row if not isinstance(one, Clip)] for row in rows]
    arguments: dict[str, Any] = {"images": images} if any(images) else {}
    if any(videos := [[one for one in row if isinstance(one, Video)] for row in rows]):
        arguments["videos"] = [[list(video.frames) for video in row] for row in videos]
        arguments["video_metadata"] = [_metadata(video) for row in videos for video in row]
        arguments["do_sample_frames"] = False
    if sounds := [one for row in rows for one in row if isinstance(one, Audio)]:
        rate = arguments["sampling_rate"] = processor.feature_extractor.sampling_rate
        arguments["audio"] = [resampled(sound, rate) for sound in sounds]
        # Whisper's extractor would cut the rest off without a word.
        if (most := getattr(processor.feature_extractor, "n_samples", None)) and max(
            map(len, arguments["audio"])
        ) > most:
            raise PromptError(f"the model's processor takes at most {most / rate:g} seconds of audio at once")
    return arguments


def processed(processor: Any, texts: Sequence[str], rows: Sequence[Sequence[Media]]) -> dict[str, Any]:
    """The processor's tensors for a text with its media in each row."""
    tensors = dict(processor(text=list(texts), padding=True, return_tensors="pt", **media_arguments(processor, rows)))
    if "video_second_per_grid" in tensors:  # Qwen2.5-Omni's processor ignores the metadata, and assumes 2 a second.
        gaps = [one.duration / len(one.frames) for row in rows for one in row if isinstance(one, Video)]
        tensors["video_second_per_grid"] = torch.tensor(gaps) * processor.video_processor.temporal_patch_size
    return tensors


def _metadata(video: Video) -> VideoMetadata:
    ticks = [round(time * _TICKS) for time in video.times]
    total = max(round(video.duration * _TICKS), 1)
    return VideoMetadata(total_num_frames=total, fps=_TICKS, duration=video.duration, frames_indices=ticks)
