"""Decodes video and audio files with `av`."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from worldloop.clips import Audio, Video
from worldloop.lazy import import_extra
from worldloop.records.skips import Unusable

MAX_BYTES = 1_000_000_000
MAX_SOURCE_PIXELS = 7680 * 4320
# Not all that FFmpeg knows: a playlist would have it open other files, or addresses.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,gif,apng,ogg,wav,flac,mp3,aac,aiff"
_KNOW_THEIR_LENGTH = {"mov", "matroska", "flv", "flac", "aiff"}  # For the others, FFmpeg may only estimate it.


@dataclass(frozen=True)
class Decoding:
    """How a table's clips are read. docs/video-audio.md says what each setting does."""

    fps: float
    max_frames: int
    frame_pixels: int
    max_seconds: float

    def chosen_times(self, duration: float) -> list[float]:
        """The middles of equal stretches of the video. Models that join frames in pairs need two."""
        count = min(max(round(duration * self.fps), 2), self.max_frames)
        return [(index + 0.5) * duration / count for index in range(count)]

    def scaled(self, frame: Image.Image) -> Image.Image:
        scale = min(math.sqrt(self.frame_pixels / (frame.width * frame.height)), 1)
        return frame.resize((max(int(frame.width * scale), 1), max(int(frame.height * scale), 1)))

    def check_length(self, kind: str, seconds: float, name: str) -> None:
        if seconds > self.max_seconds:
            raise Unusable(f"{kind} of more than {self.max_seconds:g} seconds", f"{name} (set max_seconds)".strip())


def read_video(content: bytes, decoding: Decoding, name: str = "") -> Video:
    """Takes the frames that are on the screen at the chosen times, upright, each with the time at which it appears."""
    with _opened(content, "video", name) as (container, stream):
        if stream.width * stream.height > MAX_SOURCE_PIXELS:
            raise Unusable(f"video of more than {MAX_SOURCE_PIXELS:,} pixels a frame", name)
        spans = _checked_spans(container, stream, content, name)  # A header's duration may be missing, or the sound's.
        start, unit = max(min(spans)[0], stream.start_time or 0), float(stream.time_base)
        duration = (max(spans)[1] - start) * unit
        decoding.check_length("video", duration, name)
    with _opened(content, "video", name) as (container, stream):
        wanted, shown = decoding.chosen_times(duration), dict[float, Image.Image]()
        frames = container.decode(stream)
        current, following = next(frames), next(frames, None)
        for time in wanted:
            while following is not None and (following.pts - start) * unit <= time:
                current, following = following, next(frames, None)
            upright = current.to_image().rotate(current.rotation, expand=True)
            shown[round(max(current.pts - start, 0) * unit, 3)] = decoding.scaled(upright)
        return Video(shown.values(), times=list(shown), duration=max(round(duration, 3), 0.001))


def read_audio(content: bytes, decoding: Decoding, name: str = "") -> Audio:
    """Takes a file's first sound track, which may be a video's."""
    with _opened(content, "audio", name) as (container, stream):
        _checked_spans(container, stream, content, name)
    with _opened(content, "audio", name) as (container, stream):
        resampler, pieces, count = import_extra("av", "av").AudioResampler("fltp", rate=stream.rate), [], 0
        for frame in container.decode(stream):
            pieces += [piece.to_ndarray().mean(0) for piece in resampler.resample(frame)]
            count += frame.samples
            decoding.check_length("audio", count / stream.rate, name)
        return Audio(np.concatenate(pieces), stream.rate)


def resampled(audio: Audio, rate: int) -> np.ndarray:
    """The samples at that rate."""
    if rate == audio.rate:
        return audio.samples
    av = import_extra("av", "av")
    frame = av.AudioFrame.from_ndarray(audio.samples[None], format="flt", layout="mono")
    frame.sample_rate, resampler = audio.rate, av.AudioResampler("flt", "mono", rate)
    return np.concatenate([piece.to_ndarray()[0] for one in (frame, None) for piece in resampler.resample(one)])


def _checked_spans(container: Any, stream: Any, content: bytes, name: str) -> list[tuple[int, int]]:
    """The start and the end of each of the stream's packets, which are read without being decoded.

    Refuses a file that holds clearly less than its header says. FFmpeg would read what is left without a word.
    """
    spans: dict[Any, list[tuple[int, int]]] = {stream: []}
    for packet in container.demux():
        if packet.pts is not None:
            spans.setdefault(packet.stream, []).append((packet.pts, packet.pts + (packet.duration or 0)))
    seconds = max((max(end for _, end in own) * one.time_base for one, own in spans.items() if own), default=0)
    promised_seconds = (container.duration or 0) / 1e6 * (container.format.name.split(",")[0] in _KNOW_THEIR_LENGTH)
    # WAV and AVI give their size. A writer that cannot seek leaves 0 there, or a huge number.
    promised_bytes = int.from_bytes(content[4:8], "little") * content.startswith(b"RIFF")
    if seconds < 0.9 * promised_seconds - 0.1 or len(content) / 0.9 < promised_bytes <= MAX_BYTES:
        raise Unusable(f"{stream.type} that is damaged, since its file ends early", name)
    return spans[stream]


@contextmanager
def _opened(content: bytes, kind: str, name: str) -> Iterator[tuple[Any, Any]]:
    av = import_extra("av", "av")
    try:
        options = {"format_whitelist": _CONTAINERS}
        with av.open(io.BytesIO(content), container_options=options, metadata_errors="ignore") as container:
            if not (streams := getattr(container.streams, kind)):
                raise Unusable(f"a file with no {kind} in it", name)
            yield container, streams[0]
    except Unusable:
        raise
    except (av.FFmpegError, ValueError, TypeError, AttributeError, StopIteration):  # The last four: an empty stream.
        raise Unusable(f"{kind} that is damaged, or in a format that is not read", name) from None
