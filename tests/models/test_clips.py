"""Video and audio through real architectures: parity, gradients, and what a model can tell apart."""

import asyncio

import numpy as np
import pytest
import torch

from tests.games import as_episodes, credit, gradient, learner, noise, sampler, watch
from tests.tiny_models import SMOLVLM_128_PIXELS, load
from worldloop import Audio, Message, Observation, UsageError, Video
from worldloop.errors import PromptError
from worldloop.inference.parity import check_clips
from worldloop.models.base import Request, Sampling
from worldloop.models.logprobs import Sample, logprobs
from worldloop.training.batch import make_batch

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def video(seed, frames=4, fps=2):
    return Video([noise(100 * seed + index) for index in range(frames)], fps)


def audio(seed, seconds=0.5, rate=16_000):
    return Audio(np.sin(np.arange(int(seconds * rate)) / rate * 2000 * (1 + seed)), rate)


# What each turn of a conversation shows. Lengths and rates differ between conversations.
SHOWN = {
    "video": lambda seed, turn: [video(seed + turn, 2 + 2 * (seed % 2), fps=1 + seed)],
    "audio": lambda seed, turn: [audio(seed + turn, 0.3 + 0.2 * seed)],
    "mixed": lambda seed, turn: [noise(seed), video(seed)] if turn else [video(seed + 5), noise(7)],
    "all": lambda seed, turn: [video(seed), audio(seed), noise(seed)] if turn else [audio(seed + 1, 0.7)],
}


def conversations(net, shown, seeds=(0, 0, 1), turns=2):
    engine = sampler(net)

    async def one(index, seed):
        messages, replies = [], []
        for turn in range(turns):
            messages.append(Message("user", Observation("Well? " * (1 + seed), *SHOWN[shown](seed, turn))))
            request = Request(list(messages), Sampling(3, 0.7), 2 * index + turn, continues=True, episode=index)
            replies.append(await engine.generate(request))
            messages.append(Message("assistant", Observation(replies[-1].text), replies[-1].trace))
        return replies

    async def run():
        return await asyncio.gather(*(one(index, seed) for index, seed in enumerate(seeds)))

    return as_episodes(asyncio.run(run()))


def assert_fast_equals_plain(net, episodes, record_property):
    trainer = learner(net, algorithm="grpo")
    batch = credit(episodes, trainer)
    fast = gradient(trainer, batch, tokens=100).clone()
    net.enable(())
    gap = (logprobs(net, batch.all_samples, 4096, 0.7) - batch.sampled_logprobs).abs().max().item()
    trainer.optimizer.zero_grad()
    plain = gradient(trainer, batch)
    error = ((fast - plain).norm() / plain.norm()).item()
    record_property("gap, and the gradient's relative error", (gap, error))
    assert gap < 1e-4 and error < 1e-4


def reply_logprobs(net, clip):
    trace = net.renderer.demonstration([Message("user", Observation(clip, "What is it?"))], "A ball.")
    return logprobs(net, [Sample.of(trace)], 4096, 1.0)


@pytest.mark.parametrize(
    ("name", "shown", "frozen"),
    [
        ("qwen2_5_vl", "video", True),
        ("qwen2_5_vl", "mixed", False),
        ("qwen3_vl", "video", False),
        ("qwen3_vl", "mixed", True),
        ("qwen3_5", "video", True),
        ("qwen2_audio", "audio", True),
        ("qwen2_audio", "audio", False),
        ("qwen2_5_omni", "audio", True),
        ("qwen2_5_omni", "all", False),
    ],
)
def test_the_fast_path_gives_the_plain_paths_log_probabilities_and_gradient(
    network, name, shown, frozen, record_property
):
    net = network(name, freeze_vision=frozen)
    assert net.uses("image_cache") and net.uses("shared_prefixes") == (name != "qwen3_5")
    assert_fast_equals_plain(net, conversations(net, shown), record_property)


@pytest.mark.parametrize(
    ("name", "shown"), [("qwen2_5_vl", "video"), ("qwen2_audio", "audio"), ("qwen2_5_omni", "all")]
)
def test_the_models_own_generate_samples_what_the_fast_path_does(network, name, shown):
    fast, plain = (make_batch(conversations(network(name, fast=on), shown)) for on in (True, False))
    assert [one.tokens for one in fast.all_samples] == [one.tokens for one in plain.all_samples]
    torch.testing.assert_close(fast.sampled_logprobs, plain.sampled_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen2_5_omni"])
def test_the_order_of_frames_and_their_times_both_reach_the_model(network, name):
    net, clip = network(name), video(0)
    seen = reply_logprobs(net, clip)
    for other in (clip.with_frames(clip.frames[::-1]), video(0, fps=0.25)):
        assert (reply_logprobs(net, other) - seen).abs().max() > 1e-3
    assert torch.equal(reply_logprobs(net, video(0)), seen)


def test_the_prompt_has_the_true_times_of_frames_that_are_not_evenly_spaced(network):
    renderer, clip = network("qwen3_vl").renderer, Video(video(0).frames, times=[1, 2, 10, 31], duration=40)
    text = renderer.decode(renderer.encode([Message("user", Observation(clip))]).ids)
    assert "<1.5 seconds>" in text and "<20.5 seconds>" in text  # A pair of frames has the mean of their times.


@pytest.mark.parametrize("name", ["qwen2_audio", "qwen2_5_omni"])
def test_a_sound_reaches_the_model_at_its_own_pitch_whatever_its_rate(network, name):
    net = network(name)
    seen = reply_logprobs(net, audio(0))
    other, resampled = ((reply_logprobs(net, one) - seen).abs().max() for one in (audio(3), audio(0, rate=44_100)))
    assert other > 1e-3 and resampled < other / 5


def test_a_frozen_tower_encodes_each_distinct_sound_once(network):
    net = network("qwen2_audio")
    encoded, trainer = watch(net.model.base_model.audio_tower, len), learner(net, algorithm="grpo")
    gradient(trainer, credit(conversations(net, "audio"), trainer))
    assert sum(encoded) == 4  # two different conversations, of two turns


def test_a_sound_that_the_processor_would_cut_is_refused(network):
    with pytest.raises(PromptError, match="at most 2 seconds of audio"):
        reply_logprobs(network("qwen2_audio"), audio(0, seconds=2.1))


@pytest.mark.parametrize(
    ("name", "clip", "words"),
    [("nano", video(0), "has video, and this model reads only text and images"), ("qwen3_vl", audio(0), "has audio")],
)
def test_a_model_that_cannot_take_a_kind_of_clip_says_so(network, name, clip, words):
    with pytest.raises(UsageError, match=words):
        check_clips(network(name), [clip])


def test_the_check_finds_a_fast_path_that_loses_a_sound(network, monkeypatch):
    check_clips(net := network("qwen2_audio"), [audio(0)])
    features = net.images.features
    monkeypatch.setattr(net.images, "features", lambda *arguments: 0 * features(*arguments))
    with pytest.raises(UsageError, match=r"with audio, .* differ from the plain path's"):
        check_clips(net, [audio(0)])


@pytest.mark.hub
def test_smolvlm2_takes_video_on_the_fast_path(record_property):
    net = load(SMOLVLM2, processor=SMOLVLM_128_PIXELS, lora={"rank": 4})
    clip = Video(video(0).frames[:2], times=[3, 65], duration=70)
    text = net.renderer.decode(net.renderer.encode([Message("user", Observation(clip))]).ids)
    assert all(time in text for time in ("00:03", "01:05", "0:01:10"))
    assert (reply_logprobs(net, clip) - reply_logprobs(net, clip.with_frames(clip.frames[::-1]))).abs().max() > 1e-3
    assert_fast_equals_plain(net, conversations(net, "video", seeds=(0, 0), turns=1), record_property)
