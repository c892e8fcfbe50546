"""Ways to take information out of what a model is shown, for controls and for T-GRPO."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from worldloop.clips import Audio, Video
from worldloop.episode import Observation, Screenshot

SHUFFLED_FRAMES = "shuffled_frames"


@dataclass(frozen=True)
class Ablation:
    """`change` replaces each part of one of the `types`. `words` name the result in a table of scores."""

    types: tuple[type, ...]
    change: Callable[[Any], Any]
    words: str

    def applies_to(self, seen: Observation) -> bool:
        return any(isinstance(part, self.types) for part in seen.parts)

    def __call__(self, seen: Observation) -> Observation:
        return Observation(*(self.change(part) if isinstance(part, self.types) else part for part in seen.parts))


def _grey(media: Image.Image | Video) -> Image.Image | Video:
    if isinstance(media, Video):
        return media.with_frames(map(_grey, media.frames))
    blank = Image.new("RGB", media.size, "grey")
    return Screenshot.of(blank) if isinstance(media, Screenshot) else blank


def _shuffled(video: Video) -> Video:
    """The times stay in order, since some processors write them into the prompt."""
    return video.with_frames(random.Random(video.digest).sample(video.frames, len(video.frames)))


ABLATIONS: Mapping[str, Ablation] = {
    "blank_images": Ablation((Image.Image, Video), _grey, "blanked images"),
    SHUFFLED_FRAMES: Ablation((Video,), _shuffled, "shuffled frames"),
    "muted_audio": Ablation((Audio,), lambda audio: Audio(0 * audio.samples, audio.rate), "muted audio"),
}
