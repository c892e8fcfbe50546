"""Video and audio as parts of an observation, in tables, and in the generated tasks."""

import asyncio
import io
import json
import pickle
import wave
from pathlib import Path

import av
import datasets
import numpy as np
import pytest
from PIL import Image

from tests.envs.qa.test_dataset import _own_cache  # noqa: F401
from tests.games import noise
from worldloop import Audio, Observation, UsageError, Video
from worldloop.clips import media_record, restored_media
from worldloop.envs.qa.clip_tasks import Beeps, Motion
from worldloop.envs.qa.dataset import Dataset
from worldloop.rollout.ablations import ABLATIONS


def grey(level, size=(64, 48)):
    return Image.new("RGB", size, (level,) * 3)


def write_video(name, count=40, rate=10, codec="libx264", size=(64, 48), times=None, rotation=0):
    """Frame i has the grey level 5 i. `times` are in tenths of a second."""
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate=rate)
        stream.width, stream.height = size
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(count):
            frame = av.VideoFrame.from_image(grey(5 * index, size))
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return name


def write_tone(name, codec, rate=44_100, layout="stereo"):
    """A second of 440 Hz."""
    tone = (10_000 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)).astype(np.int16)
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(tone.repeat(1 + (layout == "stereo"))[None], "s16", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode()])
    return name


def first_observation(data, **options):
    async def run():
        async with Dataset.prepare({"data": data, **options}, None) as make:
            return make().reset(0)

    return asyncio.run(run())


def shown(cells, **options):
    Path("rows.jsonl").write_text(json.dumps({"question": "What happens?", "answer": "1", **cells}))
    return first_observation("rows.jsonl", **options)


def levels(video):
    return [round(frame.getpixel((9, 9))[0] / 5) for frame in video.frames]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9"), ("a.avi", "mpeg4")])
def test_a_video_file_gives_evenly_spaced_frames_with_their_true_times(name, codec):
    video, question = shown({"video": write_video(name, codec=codec)}, fps=1).parts
    assert (question, levels(video)) == ("What happens?", [5, 15, 25, 35])
    assert (video.times, video.duration) == ((0.5, 1.5, 2.5, 3.5), 4.0)


def test_a_frame_that_stays_on_the_screen_is_taken_once_with_the_time_at_which_it_came():
    (video,) = shown({"video": write_video("a.mkv", count=4, times=[0, 3, 34, 39])}, fps=1).media
    assert (levels(video), video.times) == ([1, 2], (0.3, 3.4))


def test_the_settings_limit_the_frames_and_their_pixels_and_a_phones_video_stands_upright():
    name = write_video("a.mp4", size=(128, 64), rotation=90)
    (video,) = shown({"video": name}, max_frames=2, frame_pixels=2048).media
    assert (video.times, video.frames[0].size) == ((1.0, 3.0), (32, 64))


def test_an_animated_gif_and_a_list_of_frames_are_videos():
    frames = [grey(50 * index) for index in range(4)]
    frames[0].save("a.gif", save_all=True, append_images=frames[1:], duration=500)
    names = [frame.save(name := f"{index}.png") or name for index, frame in enumerate(frames)]
    for cell in ("a.gif", names):
        (video,) = shown({"video": cell}).media
        assert (levels(video), video.times, video.duration) == ([0, 10, 20, 30], (0, 0.5, 1, 1.5), 2)


@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [
        ("a.wav", "pcm_s16le", "stereo"),
        ("a.flac", "flac", "mono"),
        ("a.mp3", "mp3", "stereo"),
        ("a.m4a", "aac", "mono"),
    ],
)
def test_a_sound_file_keeps_its_pitch_its_loudness_and_its_length(name, codec, layout):
    (audio,) = shown({"audio": write_tone(name, codec, layout=layout)}).media
    pitch = np.abs(np.fft.rfft(audio.samples)).argmax() / audio.duration
    assert (pitch, audio.duration, audio.samples.std()) == pytest.approx((440, 1, 10_000 / 2**15.5), rel=0.08)


def test_the_features_of_the_datasets_library_and_arrays_of_samples_are_read():
    files = {"video": write_video("a.mp4"), "audio": write_tone("a.wav", "pcm_s16le")}
    cells = {kind: [{"bytes": Path(name).read_bytes(), "path": name}] for kind, name in files.items()}
    table = datasets.Dataset.from_dict({"question": ["Hear <audio> and see <video> now."], "answer": ["1"], **cells})
    features = datasets.Features({**table.features, "video": datasets.Video(), "audio": datasets.Audio()})
    datasets.Dataset(table.data, info=datasets.DatasetInfo(features=features)).to_parquet("rows.parquet")
    parts = first_observation("rows.parquet").parts
    assert [getattr(part, "kind", part) for part in parts] == ["Hear", "audio", "and see", "video", "now."]
    (audio,) = shown({"audio": {"array": [0, 0.5, -0.5], "sampling_rate": 8000}}).media
    assert (audio.samples.tolist(), audio.rate) == ([0, 0.5, -0.5], 8000)


def test_a_message_may_name_its_own_video():
    content = [{"type": "text", "text": "Watch."}, {"type": "video", "video": write_video("a.mp4")}]
    text, video = shown({"question": [{"role": "user", "content": content}]}).parts
    assert (text, len(video.frames)) == ("Watch.", 8)


def test_a_column_that_only_says_where_a_row_came_from_is_not_read_as_a_video(caplog):
    grey(0).save("a.png")
    assert len(shown({"image": "a.png", "video": "missing.mp4"}).media) == 1
    assert "set columns to {video: video}" in caplog.text
    assert not shown({"video": "dQw4w9WgXcQ", "frames": 12, "audio": "yes"}).media
    both = shown({"image": "a.png", "video": write_video("a.mp4")}, columns={"video": "video"})
    assert len(both.media) == 2


@pytest.mark.parametrize(
    ("cells", "options", "words"),
    [
        ({"video": "missing.mp4"}, {}, "a video file that is missing"),
        ({"video": "cut.mp4"}, {}, "video that is damaged"),
        ({"video": "empty.mp4"}, {}, "video that is damaged"),
        ({"video": "playlist.mp4"}, {}, "video that is damaged, or in a format that is not read"),
        ({"video": "https://example.com/a.mp4"}, {}, "a video at a web address"),
        ({"video": "a.mp4"}, {"max_seconds": 3}, "video of more than 3 seconds"),
        ({"audio": "a.wav"}, {"max_seconds": 0.5}, "audio of more than 0.5 seconds"),
        ({"audio": "a.mp4"}, {}, "a file with no audio in it"),
        ({"video": "a.wav"}, {}, "a file with no video in it"),
        ({"audio": [0.1, 0.2]}, {"columns": {"audio": "audio"}}, "audio samples with no rate"),
        ({"question": "<video> What?", "video": ""}, {}, "a question with <video> and no video"),
    ],
)
def test_a_bad_file_is_named_as_a_bad_row(cells, options, words):
    content = Path(write_video("a.mp4")).read_bytes()
    write_tone("a.wav", "pcm_s16le")
    files = {"cut.mp4": content[:200], "empty.mp4": b"", "playlist.mp4": b"ffconcat version 1.0\nfile a.mp4\n"}
    for name, written in files.items():
        Path(name).write_bytes(written)
    with pytest.raises(UsageError, match=rf"rows.jsonl:1.*{words}"):
        shown(cells, **options)


@pytest.mark.parametrize(
    ("kind", "name", "codec"),
    [
        ("video", "a.mkv", "libx264"),
        ("video", "a.webm", "libvpx-vp9"),
        ("video", "a.avi", "mpeg4"),
        ("video", "a.flv", "flv"),
        ("audio", "a.wav", "pcm_s16le"),
        ("audio", "a.aiff", "pcm_s16be"),
    ],
)
def test_a_file_that_ends_early_is_a_bad_row(kind, name, codec):
    content = Path(write_video(name, codec=codec) if kind == "video" else write_tone(name, codec)).read_bytes()
    assert shown({kind: name}).media
    Path(f"cut-{name}").write_bytes(content[: len(content) * 7 // 10])
    with pytest.raises(UsageError, match="its file ends early"):
        shown({kind: f"cut-{name}"})


def test_a_wav_file_that_was_written_to_a_pipe_is_whole():
    content = Path(write_tone("a.wav", "pcm_s16le")).read_bytes()
    size, unknown = content.index(b"data") + 4, b"\xff" * 4
    Path("piped.wav").write_bytes(content[:4] + unknown + content[8:size] + unknown + content[size + 4 :])
    assert shown({"audio": "piped.wav"}).media[0].duration == 1


def test_equal_questions_about_different_videos_are_different_tasks():
    rows = [{"question": "What?", "answer": "1", "video": write_video(f"{count}.mp4", count)} for count in (5, 6)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    async def keys():
        async with Dataset.prepare({"data": "rows.jsonl"}, None) as make:
            return {make().ask(seed).name for seed in range(2)}

    assert len(asyncio.run(keys())) == 2


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Video([]), "from 1 to 768 frames"),
        (lambda: Video(["a.mp4"]), "each an image or an array"),
        (lambda: Video([noise(0), noise(0, 8, 8)]), "one size"),
        (lambda: Video([noise(0)] * 2, times=[2, 1]), "in order"),
        (lambda: Video([noise(0)] * 2, times=[1, 5], duration=3), "reach its last frame"),
        (lambda: Audio([]), "floats from -1 to 1"),
        (lambda: Audio(np.arange(5)), "floats from -1 to 1"),
        (lambda: Audio([float("nan")]), "finite"),
        (lambda: Audio([0.0], rate=0), "rate"),
    ],
)
def test_a_clip_that_makes_no_sense_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_clips_come_back_whole_from_json_and_from_another_process():
    video, audio = Video([noise(0), noise(1)], times=[0.5, 2], duration=3), Audio([[0.5, 0], [0, 0], [-1, -1]], 8000)
    with wave.open(io.BytesIO(audio.wav())) as file:
        assert np.frombuffer(file.readframes(9), np.int16).tolist() == [8192, 0, -32768]
    for clip in (video, audio):
        assert restored_media(json.loads(json.dumps(media_record(clip)))) == clip == pickle.loads(pickle.dumps(clip))
    assert Observation(video).fingerprint() != Observation(video.with_frames(video.frames[::-1])).fingerprint()


def centre(frame, axis):
    """The ball's place along an axis, as an angle, since it wraps around."""
    weights = (np.asarray(frame).min(2) < 200).sum(axis)
    return (weights * np.exp(2j * np.pi * np.arange(len(weights)) / len(weights))).sum()


def test_a_rule_that_follows_the_ball_solves_motion_and_falls_to_chance_on_shuffled_frames():
    env, right = Motion(), {"whole": 0, "shuffled": 0}
    for seed in range(400):
        seen = env.reset(seed)
        for name, (video, _) in (("whole", seen.parts), ("shuffled", ABLATIONS["shuffled_frames"](seen).parts)):
            first, second = (centre(frame, int(env.actions[0] == "up")) for frame in video.frames[:2])
            right[name] += env.actions[int(np.angle(second / first) > 0)] == env.expert()
    assert right["whole"] == 400 and 160 < right["shuffled"] < 240


def test_counting_loud_stretches_solves_beeps_and_a_muted_sound_is_the_same_for_every_task():
    env, muted = Beeps(), set()
    for seed in range(100):
        seen = env.reset(seed)
        loud = np.abs(seen.media[0].samples).reshape(-1, 160).max(1) > 0.12
        assert np.count_nonzero(np.diff(loud.astype(int), prepend=0) == 1) == int(env.expert())
        muted.add(ABLATIONS["muted_audio"](seen))
    assert len(muted) == 1
