import asyncio
import copy
import pickle

import numpy as np
import pytest
from PIL import Image, ImageDraw

import worldloop
from tests.quick_runs import LOTTERY, quick
from tests.scripted_server import MODEL, ScriptedServer, completion
from worldloop import Env, Observation, Screenshot, Step, UsageError
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task
from worldloop.envs.tools.calls import tools_named
from worldloop.recipes.schema import AgentSettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.rollout.scripted import SCRIPTED
from worldloop.runs.folder import RunFolder


class Slides(Env):
    """Each turn has a screen of another colour."""

    domain, max_turns, tools, blocking = "os", 5, tools_named("pyautogui"), False

    def reset(self, seed):
        self.turn = 0
        return self.step("").observation

    def step(self, action):
        self.turn += 1
        image = Screenshot.of(Image.new("RGB", (200, 100), (40 * self.turn, 0, 0)))
        return Step(Observation(f"Slide {self.turn}.", image), reward=len(action) % 2)

    def expert(self):
        return "pyautogui.click(100, 25)"


class Uneven(Env):
    """Odd seeds never finish, and seed 0 fails at once."""

    async def reset(self, seed):
        await asyncio.sleep(1e6 if seed % 2 else 0.01 * seed)
        return Observation(str(1 / seed))

    def step(self, action):
        return Step(Observation(), terminated=True)

    def expert(self):
        return "go"


def test_a_screenshot_is_small_shared_and_reads_as_the_image():
    image = Image.new("RGB", (1280, 720), "white")
    ImageDraw.Draw(image).text((9, 9), "Hello", "black")
    shot = Screenshot.of(image)
    assert all(
        same is shot for same in (Screenshot.of(np.array(image)), copy.deepcopy(shot), *Observation(shot).images)
    )
    assert len(pickle.dumps(shot)) < 20_000 and Observation(shot).fingerprint() == Observation(image).fingerprint()
    assert np.array_equal(shot, image) and shot.resize((64, 36)) == image.resize((64, 36)) and shot.copy() == image
    with pytest.raises(TypeError, match="cannot be changed"):
        ImageDraw.Draw(shot)


def test_tool_calls_keep_all_the_text_and_the_last_images_and_their_points_reach_the_screen():
    agent = {"strategy": "tool_call", "images": 2, "coordinates": [1000, 1000]}
    with ScriptedServer(lambda _: completion(calls=[("click", {"x": 500, "y": 250})])) as server:
        given = {"base_url": server.url, "episodes": 1, "controls": False}
        (episode,) = worldloop.evaluate(Slides, MODEL, agent=agent, **given).episodes
        with pytest.raises(UsageError, match="resizing is not known"):
            worldloop.evaluate(Slides, MODEL, agent={"coordinates": "resized"}, **given)
    sent = [str(request["messages"]) for request in server.requests]
    assert [one.count("data:image") for one in sent] == [1, 2, 2, 2, 2] and sent[-1].count("is left out") == 3
    assert all(f"Slide {number}." in sent[-1] for number in range(1, 6)) and sent[-1].count('"x": 500') == 4
    assert episode.turns[0].actions == ('{"name": "click", "arguments": {"x": 100, "y": 25}}',)


def test_the_last_images_are_trained_on_as_they_were_sampled(tmp_path):
    agent = "agent={strategy: raw, max_tokens: 32, images: 2, coordinates: resized}"
    stages = "stages=[{kind: sft, steps: 1, tasks: 1, lr: 1e-2}, {kind: rl, steps: 1, tasks: 2, lr: 1e-3}]"
    worldloop.train(quick(*LOTTERY, f"envs=[{{name: '{__file__}:Slides'}}]", agent, stages), tmp_path)
    run = RunFolder(tmp_path)
    assert [row["parity_gap"] < 1e-4 for row in run.metrics() if "parity_gap" in row] == [True]
    turn = next(one for one in run.episodes.load() if one["source"] == "train")["turns"][0]
    assert (turn["reply"], turn["actions"]) == ("pyautogui.click(16, 8)", ["pyautogui.click(100, 25)"])  # of 32 by 32
    agent = worldloop.load_agent(tmp_path)
    agent.reset()
    assert agent._agent.to_screen("pyautogui.click(16, 8)", (200, 100)) == "pyautogui.click(103, 26)"


def test_qwens_resizing_is_its_processors(network):
    renderer = network("qwen2_5_vl").renderer
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    resizer = renderer.processor.image_processor
    limits = resizer.size["shortest_edge"], resizer.size["longest_edge"]
    assert renderer.resized((1280, 720))[::-1] == smart_resize(720, 1280, 2 * resizer.patch_size, *limits)


def test_spare_groups_that_are_slow_are_cancelled_and_a_failure_takes_no_groups_place():
    async def played():
        spec = EnvSpec(f"{__file__}:Uneven")
        tasks = [Task(spec, seed, seed, seed) for seed in (4, 1, 0, 2, 3) for _ in range(2)]
        async with EnvPool() as pool:
            return await play(SCRIPTED["expert"], tasks, Agent.from_settings(AgentSettings()), pool, spare=3)

    found = [(one.seed, one.trainable) for one in asyncio.run(played())]
    assert found == [(4, True)] * 2 + [(0, False)] * 2 + [(2, True)] * 2


def test_a_step_learns_from_as_many_groups_as_it_asks_for(tmp_path):
    worldloop.train(quick(*LOTTERY, "stages=[{kind: rl, steps: 2, tasks: 3, spare_tasks: 2, lr: 1e-3}]"), tmp_path)
    assert [row["learned_episodes"] for row in RunFolder(tmp_path).metrics() if row["kind"] == "train"] == [3, 3]
