"""Whole runs with video and audio, their controls, and T-GRPO."""

import asyncio
import base64
import io
import random
import wave

import peft
import pytest
import transformers
from PIL import Image

import worldloop
from tests.scripted_server import MODEL, ScriptedServer
from worldloop import Ending, Env, Episode, Message, Observation, Step, Turn, UsageError, Video, load_recipe
from worldloop.episode import Reply
from worldloop.rollout.noise import EpisodeNoise
from worldloop.runs.folder import RunFolder
from worldloop.training.temporal import TemporalBonus, bonus_cancels

SHORT = (
    "model.nano={width: 32, layers: 1, corpus: 8}",
    "stages=[{kind: sft, steps: 12, tasks: 4, lr: 1e-2}, {kind: rl, steps: 2, tasks: 3, group_size: 4, lr: 1e-4}]",
    "evaluation={episodes: 2, untrained: false, every: 0, greedy: false}",
)


def rl_rows(out):
    return [row for row in RunFolder(out).metrics() if (row["kind"], row["stage"]) == ("train", "rl")]


def test_nano_trains_on_both_kinds_with_their_controls_and_is_loaded_again(tmp_path):
    both, replay = "envs=[{name: motion, options: {size: 32}}, beeps]", "stages.rl.algorithm={name: grpo, replay: 8}"
    summary = worldloop.train(load_recipe("motion-nano", [*SHORT, both, replay]), tmp_path)
    assert max(row["parity_gap"] for row in rl_rows(tmp_path)) < 1e-4
    assert max(row["sampler_tokens"] for row in rl_rows(tmp_path)) < 12 * 100  # Four frames are 32 tokens.
    played = {name: row["episodes"] for name, row in summary["controls"].items()}
    assert played == {"constant": 4, "blank_images": 2, "shuffled_frames": 2, "muted_audio": 2}
    assert worldloop.evaluate("beeps", tmp_path, episodes=2).controls.keys() == {"constant", "muted_audio"}


def test_t_grpo_scores_shuffled_frames_trains_on_none_of_them_and_warns_that_its_bonus_cancels(tmp_path, caplog):
    worldloop.train(load_recipe("motion-nano", [*SHORT, "stages.sft.steps=50", "stages.rl.algorithm=t_grpo"]), tmp_path)
    rows = rl_rows(tmp_path)
    assert [row["episodes"] for row in rows] == [12, 12]
    assert (
        0
        < sum(row["reward_parts"]["temporal"] for row in rows)
        <= 0.3 * sum(row["success_rate"] for row in rows) + 1e-6
    )
    assert "temporal_bonus changed no advantage" in caplog.text


@pytest.mark.parametrize("recipe", ["motion-nano", "beeps-nano"])
def test_noise_reaches_video_and_is_warned_of_on_sound(recipe, tmp_path, caplog):
    worldloop.train(
        load_recipe(recipe, [*SHORT, "evaluation.controls=false", "stages.rl.algorithm.noise=500"]), tmp_path
    )
    assert ("noise did nothing" in caplog.text) == (recipe == "beeps-nano")


def test_each_frame_gets_noise_of_its_own_and_keeps_its_time():
    clean = Video([Image.new("RGB", (8, 8), "grey")] * 2, times=[0.5, 2])
    (noised,) = EpisodeNoise(500, 0).added(Message("user", Observation(clean))).content.parts
    assert noised.times == (0.5, 2) and len({frame.tobytes() for frame in (*noised.frames, clean.frames[0])}) == 3


def test_a_model_that_cannot_take_a_clip_is_refused_before_its_first_step(tiny_folder, tmp_path):
    with pytest.raises(UsageError, match="has audio, and this model reads only text and images"):
        worldloop.train(load_recipe("beeps-nano", [*SHORT, f"model={tiny_folder('nano')}"]), tmp_path)
    assert not RunFolder(tmp_path).metrics()


def test_a_loaded_audio_model_trains_with_an_adapter_and_is_exported(tiny_folder, tmp_path):
    model = transformers.AutoModelForMultimodalLM.from_pretrained(tiny_folder("qwen2_audio"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=r".*language_model.*q_proj"))
    recipe = load_recipe("beeps-nano", [*SHORT, "stages.sft.steps=1", "evaluation.controls=false"])
    worldloop.train(recipe, tmp_path / "run", model=model)
    worldloop.export(tmp_path / "run", tmp_path / "agent")
    assert "AutoModelForMultimodalLM" in (tmp_path / "agent/README.md").read_text()
    agent = worldloop.load_agent(tmp_path / "agent")
    agent.reset()
    assert agent.act(Observation(worldloop.Audio([0.1] * 8000))).text


def scored(accuracy, group=0, **rewards):
    turn = Turn(
        Observation(), Reply(""), rewards={"task": accuracy, **rewards}, results=(Step(Observation(), accuracy),)
    )
    return Episode("", 0, (turn,), Ending.TERMINATED, group=group)


@pytest.mark.parametrize("seed", range(20))
def test_the_temporal_bonus_follows_its_formula(seed):
    generator = random.Random(seed)
    ordered, shuffled = (generator.choices([0, 0.1, 0.5, 1], k=count) for count in (8, 4))
    expected = [0.3 if sum(ordered) / 8 >= 0.8 * sum(shuffled) / 4 and one > 0.1 else 0 for one in ordered]
    bonus = TemporalBonus(0.3, {0: sum(shuffled) / 4})
    assert [parts["temporal"] for parts in asyncio.run(bonus([*map(scored, ordered)]))] == expected
    assert asyncio.run(bonus([scored(1, group=1)])) == [{}]  # a group with no video


def test_the_bonus_cancels_only_where_nothing_else_varies():
    right, wrong = scored(1, temporal=0.3), scored(0)
    assert bonus_cancels([right, wrong, wrong])
    assert not bonus_cancels([right, wrong, scored(0, format=0.1)]) and not bonus_cancels([scored(1), wrong])


class Clips(Env):
    max_turns = 1

    def reset(self, seed):
        frames = [Image.new("RGB", (32, 32), colour) for colour in ("red", "lime", "blue")]
        return Observation(Video(frames, times=[0, 0.2, 0.5]), worldloop.Audio([0.5] * 4000, 8000), "What?")

    def step(self, action):
        return Step(Observation(), terminated=True)

    def expert(self):
        return "Colours."


def test_an_api_model_gets_timed_frames_and_a_wav_file():
    with ScriptedServer(lambda _: "Colours.") as server:
        worldloop.evaluate(Clips, MODEL, base_url=server.url, episodes=1)
    *frames, sound, _ = server.requests[0]["messages"][-1]["content"]
    assert [part["text"] for part in frames[::2]] == ["<0.00 seconds>", "<0.20 seconds>", "<0.50 seconds>"]
    pictures = [
        Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].split(",")[1]))) for part in frames[1::2]
    ]
    assert [picture.getpixel((0, 0)) for picture in pictures] == [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    with wave.open(io.BytesIO(base64.b64decode(sound["input_audio"]["data"]))) as file:
        assert (sound["input_audio"]["format"], file.getframerate(), file.getnframes()) == ("wav", 8000, 4000)
