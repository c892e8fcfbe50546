"""Video and audio, as parts of an observation, and their form in stored files."""

from __future__ import annotations

import base64
import io
import math
import wave
from collections.abc import Iterable, Sequence
from typing import Any

from worldloop.episode import Clip, Media, Observation, digest_of, from_png_base64, image_digest, png_base64

MAX_FRAMES = 768
MAX_AUDIO_SECONDS = 1800


class Video(Clip):
    """Frames with the times at which they are shown. It has no sound: put an `Audio` beside it.

    Args:
        frames: From 1 to 768 PIL images or uint8 arrays, of one size. They are copied, in RGB.
        fps: Frames a second, if they are evenly spaced.
        times: Or else each frame's time in seconds, from the video's start.
        duration: The video's length in seconds. By default, the last frame lasts as long as the others do on average.

    Example:
        Observation(Video(frames, fps=2), "Which way does it move?")
    """

    kind = "video"

    def __init__(
        self,
        frames: Iterable[Any],
        fps: float = 1.0,
        times: Sequence[float] | None = None,
        duration: float | None = None,
    ) -> None:
        parts = Observation(*frames)
        self.frames, count = parts.images, len(parts.parts)
        if not 0 < len(self.frames) == count <= MAX_FRAMES:
            raise ValueError(f"a Video takes from 1 to {MAX_FRAMES} frames, each an image or an array")
        if len({frame.size for frame in self.frames}) > 1 or 0 in self.frames[0].size:
            raise ValueError("a Video's frames must all have one size, and some pixels")
        if not 0 < fps < math.inf:
            raise ValueError(f"a Video's fps must be above 0, and is {fps}")
        self.times = tuple(index / fps for index in range(count)) if times is None else tuple(map(float, times))
        if len(self.times) != count or not all(a <= b for a, b in zip((0, *self.times), self.times, strict=False)):
            raise ValueError("a Video needs a time for each frame, in order, from 0 up")
        gap = (self.times[-1] - self.times[0]) / (count - 1) if count > 1 else 1 / fps
        self.duration = float(self.times[-1] + gap if duration is None else duration)
        if not (self.times[-1] <= self.duration < math.inf and self.duration > 0):
            raise ValueError("a Video's duration must be above 0, and reach its last frame")
        self.size, self.info = (self.frames[0].size, self.times, self.duration), {}
        self.digest = digest_of(repr((self.size, [*map(image_digest, self.frames)])).encode())

    def with_frames(self, frames: Iterable[Any]) -> Video:
        """Other frames at the same times."""
        return Video(frames, times=self.times, duration=self.duration)


class Audio(Clip):
    """A sound, which is kept as one channel of 16 bits.

    Args:
        samples: Floats from -1 to 1, or int16, for up to 30 minutes. Of two axes, the shorter is the channels.
        rate: Samples a second. A model whose processor has another rate gets it resampled.

    Example:
        Observation(Audio(samples, rate=16_000), "How many beeps are there?")
    """

    kind = "audio"

    def __init__(self, samples: Any, rate: int = 16_000) -> None:
        import numpy as np  # `import worldloop` does without it.

        if not 1000 <= rate <= 384_000 or rate != int(rate):
            raise ValueError(f"an Audio's rate must be a whole number from 1,000 to 384,000, and is {rate}")
        given = np.asarray(samples)
        if (given.dtype.kind != "f" and given.dtype != np.int16) or given.ndim not in (1, 2) or not given.size:
            raise ValueError("an Audio's samples must be floats from -1 to 1, or int16, along one axis or two")
        scaled = given.astype(np.float32) * (1 if given.dtype == np.int16 else 2**15)
        mono = scaled if scaled.ndim == 1 else scaled.mean(int(np.argmin(scaled.shape)))
        if not np.isfinite(mono).all() or len(mono) > MAX_AUDIO_SECONDS * rate:
            raise ValueError(f"an Audio's samples must be finite, and last at most {MAX_AUDIO_SECONDS} seconds")
        self.pcm: bytes = mono.round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()
        self.rate, self.duration = int(rate), len(mono) / rate
        self.size, self.info = (len(mono), self.rate), {}
        self.digest = digest_of(repr(self.size).encode() + self.pcm)

    @property
    def samples(self) -> Any:
        """A float32 array, from -1 to 1."""
        import numpy as np

        return np.frombuffer(self.pcm, "<i2").astype(np.float32) / 2**15

    def wav(self) -> bytes:
        with wave.open(file := io.BytesIO(), "wb") as written:
            written.setparams((1, 2, self.rate, 0, "NONE", ""))
            written.writeframes(self.pcm)
        return file.getvalue()


def media_record(media: Media, longest_side: int | None = None) -> dict[str, Any]:
    """JSON data. `size` is the one that the model saw, and pixels past `longest_side` are stored scaled down."""
    if isinstance(media, Audio):
        return {"wav": base64.b64encode(media.wav()).decode()}
    if isinstance(media, Video):
        frames = [media_record(frame, longest_side and longest_side // 2) for frame in media.frames]
        return {"frames": frames, "times": media.times, "duration": media.duration}
    assert not isinstance(media, Clip)
    stored = media.copy()
    stored.thumbnail((longest_side, longest_side) if longest_side else media.size)
    return {"png": png_base64(stored), "size": media.size}


def restored_media(record: dict[str, Any]) -> Media:
    if "frames" in record:
        return Video(map(restored_media, record["frames"]), times=record["times"], duration=record["duration"])
    if "png" in record:
        return from_png_base64(record["png"]).resize(record["size"])
    import numpy as np

    with wave.open(io.BytesIO(base64.b64decode(record["wav"]))) as file:
        return Audio(np.frombuffer(file.readframes(file.getnframes()), np.int16), file.getframerate())
