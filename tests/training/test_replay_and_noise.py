import asyncio
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

import worldloop
from tests.quick_runs import LOTTERY, final_weights, quick
from tests.rollout.test_screens import Slides
from worldloop import Step, Watcher
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task
from worldloop.episode import Ending, Episode, Observation, Reply, Tokens, TokenTrace, Turn
from worldloop.inference.parity import local_engine
from worldloop.recipes.algorithm import AlgorithmSettings
from worldloop.recipes.schema import AgentSettings, MemorySettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.noise import NoiseSchedule, signal_share
from worldloop.rollout.play import play
from worldloop.runs.folder import RunFolder
from worldloop.training.batch import make_batch
from worldloop.training.replay_buffer import ReplayBuffer
from worldloop.training.rl import PolicyLoss


def batch_of(*advantages):
    """An episode for each advantage, with one token, which is its number."""
    traces = [TokenTrace(Tokens((0,)), (int(abs(one)),), (-1.0,)) for one in advantages]
    episodes = [Episode("", 0, (Turn(Observation(), Reply("", trace=one)),), Ending.TERMINATED) for one in traces]
    return episodes, replace(make_batch(episodes), advantages=torch.tensor(advantages).float())


def test_episodes_with_no_advantage_are_replaced_in_proportion_to_the_stored_ones():
    buffer = ReplayBuffer(2, alpha=2.0)
    assert not buffer.fill(*batch_of(9, 1, -3, 0), seed=0).off_policy  # The 9 leaves the buffer at once.
    filled = buffer.fill(*batch_of(5, *[0] * 1000), seed=0)
    drawn = Counter(filled.advantages.tolist())
    assert (
        filled.off_policy and drawn.keys() == {5, 1, -3} and drawn[5] == 1 and drawn[-3] == pytest.approx(900, abs=30)
    )
    assert [sample.tokens.ids[-1] for sample in filled.all_samples] == filled.advantages.abs().tolist()


class Rare(Slides):
    max_turns = 2

    def step(self, action):
        return Step(super().step(action).observation, reward=float(len(action) % 3 == 0))


class StopAtThree(Watcher):
    def row(self, row):
        if row["step"] == 3:
            self.stop()


def test_a_resumed_run_replays_and_noises_as_an_unbroken_one(tmp_path):
    algorithm = "{name: grpo, replay: 6, noise: 500, noise_midpoint: 3}"
    stages = f"stages=[{{kind: rl, steps: 6, tasks: 4, group_size: 2, lr: 1e-3, algorithm: {algorithm}}}]"
    recipe = quick(*LOTTERY, f"envs=[{{name: '{__file__}:Rare'}}]", stages, "evaluation.every=0")
    worldloop.train(recipe, tmp_path / "whole")
    assert worldloop.train(recipe, tmp_path / "parts", watcher=StopAtThree())["stopped"]
    worldloop.train(recipe, tmp_path / "parts")
    rows = {row["step"]: row for row in RunFolder(tmp_path / "parts").metrics() if row["kind"] == "train"}
    assert rows[1]["parity_gap"] < 1e-4 and "importance" in rows[4]
    assert final_weights(tmp_path / "parts") == final_weights(tmp_path / "whole")


def test_the_noise_has_the_papers_scales_and_schedule():
    scales = [(math.sqrt(signal_share(k)), math.sqrt(1 - signal_share(k))) for k in (500, 250)]
    assert scales == [pytest.approx((0.863, 0.505), abs=1e-3), pytest.approx((0.989, 0.147), abs=1e-3)]
    expected = [math.floor(500 * (1 - 1 / (1 + math.exp(-30 * (t - 40) / 60)))) for t in (0, 35, 40, 50)]
    assert [NoiseSchedule(500, 30, 40, 7, 60).at(7 + t) for t in (0, 35, 40, 50)] == expected


def test_half_of_a_group_is_sampled_on_noise_and_trained_on_the_clean_images_with_no_correction(network):
    engine = local_engine(network("nano"), MemorySettings())

    async def played():
        tasks = [Task(EnvSpec(f"{__file__}:Rare"), 0, 0, 5)] * 2
        async with EnvPool() as pool:
            agent = Agent.from_settings(AgentSettings(strategy="raw", max_tokens=3))
            return await play(engine, tasks, agent, pool, noise=900)

    clean, noised = episodes = asyncio.run(played())
    ours, theirs = (episode.turns[-1].reply.trace for episode in episodes)
    assert (clean.noised, noised.noised) == (False, True) and ours.logprobs != theirs.logprobs
    assert ours.context.image_spans == theirs.context.image_spans and len(ours.context.image_spans) == 2
    batch = make_batch(episodes)
    batch = replace(batch, advantages=torch.ones(len(batch.episodes)))
    logprobs = (batch.sampled_logprobs - math.log(2)).requires_grad_()
    loss = PolicyLoss(AlgorithmSettings(name="dapo"), 3, None, batch, 0.0, logprobs.detach)
    loss(torch.arange(len(logprobs)), logprobs, torch.zeros(len(logprobs))).backward()
    torch.testing.assert_close(-logprobs.grad * len(logprobs), torch.where(batch.episodes == 1, 1.0, 0.5))
