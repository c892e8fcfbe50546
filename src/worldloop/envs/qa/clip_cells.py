"""Reads the video or the sound that a table's cell holds or names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from worldloop.clips import Audio, Video
from worldloop.envs.qa.images import content_of, looks_like_image, open_image, source_of
from worldloop.episode import Clip
from worldloop.records.clip_files import MAX_BYTES, Decoding, read_audio, read_video
from worldloop.records.skips import Unusable

KINDS = ("video", "audio")
MAX_CLIPS = 16
_MAX_LISTED_FRAMES = 10_000
_FILE_NAMES = {
    "video": re.compile(r"\.(?:mp4|m4v|mov|mkv|webm|avi|mpe?g|flv|wmv)\W*$", re.IGNORECASE),
    "audio": re.compile(r"\.(?:wav|flac|mp3|m4a|aac|ogg|opus|aiff?)\W*$", re.IGNORECASE),
}


@dataclass(frozen=True)
class ClipSource:
    """A clip's file or bytes, or those of each of its frames. The `form` is `video`, `audio` or `frames`."""

    form: str
    sources: tuple[bytes | Path, ...]

    def contents(self) -> tuple[bytes, ...]:
        if self.form == "frames":
            return tuple(map(content_of, self.sources))
        return tuple(content_of(source, self.form, MAX_BYTES) for source in self.sources)

    def decoded(self, decoding: Decoding) -> Clip:
        """A file is decoded once for a group of episodes."""
        states = [one.stat().st_mtime_ns for one in self.sources if isinstance(one, Path) and one.is_file()]
        return _decoded(self, decoding, tuple(states))


def kind_named(cell: Any) -> str | None:
    """The kind of clip whose file a cell seems to name."""
    return next((kind for kind in KINDS if isinstance(cell, str) and _FILE_NAMES[kind].search(cell[-12:])), None)


def may_be_clip(cell: Any) -> bool:
    if isinstance(cell, list):
        return all(map(may_be_clip, cell[:1]))
    return cell in (None, "") or isinstance(cell, bytes | dict) or bool(kind_named(cell)) or looks_like_image(cell)


def clips_in(kind: str, listed: Sequence[Any], folder: Path) -> list[ClipSource]:
    """One for each item of a cell, unless the items are the frames of one video, or the samples of one sound."""
    if kind == "audio" and listed and isinstance(listed[0], int | float):
        raise Unusable("audio samples with no rate", 'write them as {"array": [...], "sampling_rate": 16000}')
    if kind == "video" and len(listed) > 1 and all(map(_is_frame, listed)):
        if len(listed) > _MAX_LISTED_FRAMES:
            raise Unusable(f"video of more than {_MAX_LISTED_FRAMES:,} listed frames")
        return [ClipSource("frames", tuple(source_of(one, folder) for one in listed))]
    clips = []
    for one in listed:
        if isinstance(one, list):
            clips += clips_in(kind, one, folder)
        elif kind == "audio" and isinstance(one, dict) and one.get("array") is not None:
            clips.append(ClipSource(kind, (_samples(one).wav(),)))
        elif one:
            clips.append(ClipSource(kind, (source_of(one, folder, kind),)))
    return clips


def _is_frame(cell: Any) -> bool:
    is_gif = isinstance(cell, str) and cell.lower().endswith(".gif")
    return not isinstance(cell, list) and not is_gif and looks_like_image(cell)


def _samples(cell: dict[str, Any]) -> Audio:
    try:
        return Audio([float(one) for one in cell["array"]], cell["sampling_rate"])
    except (KeyError, TypeError, ValueError):
        raise Unusable("audio that is not an array of floats from -1 to 1, with its sampling_rate") from None


@lru_cache(maxsize=8)
def _decoded(clip: ClipSource, decoding: Decoding, _states: tuple[int, ...]) -> Clip:
    names = [str(source) if isinstance(source, Path) else "" for source in clip.sources]
    if clip.form != "frames":
        return (read_video if clip.form == "video" else read_audio)(clip.contents()[0], decoding, names[0])
    decoding.check_length("video", duration := len(names) / decoding.fps, names[0])
    chosen = sorted({int(time * decoding.fps) for time in decoding.chosen_times(duration)})
    frames = [decoding.scaled(open_image(content_of(clip.sources[at]), names[at])) for at in chosen]
    if len({frame.size for frame in frames}) > 1:
        raise Unusable("video whose frames differ in size", names[0])
    return Video(frames, times=[at / decoding.fps for at in chosen], duration=duration)
