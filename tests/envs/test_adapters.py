import asyncio
import base64
import io
import json
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace

import gymnasium
import httpx2
import numpy as np
import pytest
from PIL import Image

from tests.env_servers import OPENENV, VAGEN, serve
from tests.envs.tools.playing import call, eventually, played
from tests.games import Says, noise, run_episodes, spec
from worldloop import Ending, UsageError, evaluate, load_recipe, train
from worldloop.envs.adapters import openenv, vagen
from worldloop.envs.adapters.base import read_seeds
from worldloop.envs.adapters.gym import known_game
from worldloop.envs.adapters.openenv import ActionSchema
from worldloop.envs.adapters.vagen import interleave
from worldloop.envs.pool import EnvPool
from worldloop.episode import Reply
from worldloop.recipes.rewards import RewardSettings
from worldloop.rewards.compose import Rewards
from worldloop.rollout.checks import check_env
from worldloop.runs.folder import RunFolder

LAMPS = "vagen:examples/adapters/lamps.py:Lamps"
ANSWERS = [f"<answer>{colour}</answer>" for colour in ("red", "green", "blue")]


def answers(*actions):
    return Says(*(f"<answer>{action}</answer>" for action in actions))


class Reads:
    """Plays the two example games well. `before_second` runs before any episode's second reply."""

    def __init__(self, before_second=lambda: None):
        self.before_second = before_second

    async def generate(self, request):
        if len(request.messages) > 2:
            self.before_second()
        seen = request.messages[-1].content
        if seen.images:
            return Reply(ANSWERS[np.asarray(seen.images[0])[32, 32].argmax()])
        return Reply(f"<answer>{seen.text.split()[-1].rstrip('.')}</answer>")


@pytest.fixture(scope="module")
def lamps():
    with serve(VAGEN, 3) as server:
        yield server


@pytest.fixture(scope="module")
def corridor():
    with serve(OPENENV) as server:  # one session, which is the package's default
        yield server


@pytest.fixture
def names(lamps, corridor):
    return {"class": LAMPS, "vagen": f"vagen:{lamps.url}", "openenv": f"openenv:{corridor.url}"}


def test_minigrid_is_played_by_its_own_names_and_shows_its_mission():
    path = answers("forward", "FORWARD", "1", "forward", "forward")
    (episode,) = run_episodes(path, spec("gym:MiniGrid-Empty-5x5-v0"), strategy="no_think")
    assert episode.success and episode.reward == pytest.approx(1 - 0.9 * 5 / 100)
    assert "left, right, forward" in episode.instructions and episode.env == "MiniGrid-Empty-5x5-v0"
    first = episode.turns[0].observation
    assert first.images[0].size == (160, 160) and first.text == "get to the green goal square"


def test_cliff_walking_succeeds_at_its_goal_though_no_reward_is_positive():
    path = answers("up", "jump", *["right"] * 11, "down")
    (episode,) = run_episodes(path, spec("gym:CliffWalking-v1", view="text"), strategy="no_think")
    assert (episode.success, episode.reward, [turn.valid for turn in episode.turns][:2]) == (True, -13, [True, False])
    assert episode.turns[0].observation.text.splitlines()[-1].split()[:2] == ["x", "C"]


def test_a_gym_time_limit_is_a_truncation_and_text_marks_what_colour_showed():
    game = spec("gym:FrozenLake-v1", view="text", config={"is_slippery": False, "max_episode_steps": 2})
    (episode,) = run_episodes(answers("left"), game, strategy="no_think")
    assert (episode.ending, episode.success) == (Ending.TRUNCATED, False)
    assert episode.turns[0].observation.text == 'SFFF\nFHFH\nFFFH\nHFFG\nyou: "S" at line 1, character 1'


def test_a_text_view_names_what_only_colours_or_order_told_apart():
    game = gymnasium.make("Taxi-v4", render_mode="ansi").unwrapped
    game.reset(seed=0)
    game.s = game.encode(0, 0, 0, 3)  # the taxi is on its passenger at R, who wants to go to B
    assert set(known_game("Taxi-v4").board(game.render()).splitlines()[-3:]) == {
        'empty taxi: "R" at line 2, character 2',
        'passenger: "R" at line 2, character 2',
        'destination: "B" at line 6, character 8',
    }
    (episode,) = run_episodes(answers("stick"), spec("gym:Blackjack-v1", view="text"), strategy="no_think")
    assert episode.turns[0].observation.text == "your sum: 11, dealer's card: 10, usable ace: 0"


class Offset(gymnasium.Env):
    action_space, observation_space = gymnasium.spaces.Discrete(2, start=5), gymnasium.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return action, 0.0, True, False, {"is_success": action == 6}


def test_a_game_with_no_renderer_shows_its_observation_and_may_number_its_actions_from_anywhere():
    gymnasium.register("Offset-v0", Offset)
    (episode,) = run_episodes(answers("go"), spec("gym:Offset-v0", actions=["stay", "go"]), strategy="no_think")
    assert episode.success and episode.last_observation.text == "6"


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("gym:Pendulum-v1", {"actions": [0, 3]}, "within their bounds, and '3' is not"),
        ("gym:CliffWalkin-v1", {}, "CliffWalking"),
        ("gym:CliffWalking-v1", {"actions": ["a", "b"]}, "4 different names"),
        ("gym:CliffWalking-v1", {"veiw": "text"}, 'did you mean "view"'),
        ("CartPole-v1", {}, 'did you mean "gym:CartPole-v1"'),
        ("vagen:127.0.0.1:1", {}, "begins with http://"),
        ("gym:", {}, "names no environment"),
        ("openenv:file.py:Class", {}, "names no environment"),
        ("http://127.0.0.1:1", {}, "begins with its protocol"),
        ("vagen:http://me:hunter2@127.0.0.1:1", {}, "no credentials"),
        (LAMPS.removeprefix("vagen:"), {}, "name it as vagen:"),
        ("vagen:tests.games:Doors", {}, r"no system_prompt\(\)"),
        (LAMPS, {"seeds": {"train": "1-9", "test": "9-12", "validation": 20}}, "seed 9 in both"),
        (LAMPS, {"seeds": {"test": "9-1"}}, "ranges such as"),
        (LAMPS, {"seeds": {"test": "1-9999999999"}}, "more than 1,000,000"),
    ],
)
def test_a_mistake_names_its_cause(name, options, cause):
    with pytest.raises(UsageError, match=cause) as error:
        evaluate(name, "random", options=options, episodes=1)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("kind", ["class", "vagen"])
def test_vagens_get_the_whole_reply_keep_their_prompt_and_are_rewarded_once(kind, names):
    game = spec(names[kind], config={"rounds": 3, "format_reward": 0.5})
    episodes = run_episodes(Reads(), game, range(8), strategy="world_modeling")
    assert {episode.instructions for episode in episodes} == {
        "Name the lamp's colour 3 times, as in <answer>red</answer>."
    }
    assert [type(part) for part in episodes[0].turns[0].observation.parts] == [str, Image.Image, str]
    rewards = Rewards(RewardSettings(format=0.5, state=0.5, shaping="bonus", repetition=0.1), training=True)
    assert {(episode.success, episode.reward) for episode in asyncio.run(rewards.compute_rewards(episodes))} == {
        (True, 4.5)
    }
    (wordy,) = run_episodes(Says("I see. " + ANSWERS[0]), game)
    assert wordy.turns[0].actions == ("I see. " + ANSWERS[0],) and wordy.reward == 0


def test_a_server_shows_the_same_pixels_as_its_class_and_its_sessions_are_closed(names, lamps):
    local, remote = (run_episodes(Reads(), spec(names[kind]), range(20)) for kind in ("class", "vagen"))
    for one, other in zip(local, remote, strict=True):
        assert one.last_observation.fingerprint() == other.last_observation.fingerprint()
    assert httpx2.get(f"{lamps.url}/health").json()["sessions"] == []


def test_a_terminated_evaluation_gives_its_sessions_back(lamps, tmp_path):
    def sessions():
        return httpx2.get(f"{lamps.url}/health").json()["sessions"]

    def stored():
        return sum(file.read_bytes().count(b"\n") for file in tmp_path.rglob("[!.]*.jsonl"))

    arguments = ["--env", f"vagen:{lamps.url}", "--model", "random", "-o", "actions=[red]", "--episodes", "5000"]
    with subprocess.Popen([sys.executable, "-m", "worldloop", "eval", *arguments, "--out", tmp_path]) as job:
        try:
            # By the time that ten episodes are stored, the server has refused the sessions past its three.
            eventually(lambda: job.poll() is not None or stored() >= 10)
            assert sessions()
        finally:
            job.terminate()
    assert (job.returncode, sessions()) == (143, [])


def test_the_example_server_reads_no_part_without_a_json_type(lamps):
    form = {"data": (None, json.dumps({"session_id": "any", "method": "close"}))}
    assert httpx2.post(f"{lamps.url}/call", files=form).status_code == 400


class Dice:
    """A VAGEN class that uses a global generator, in threads and in its constructor. Seed 99 hangs."""

    def __init__(self, config):
        self.generator = {"python": random, "numpy": np.random}[config["generator"]]
        self.generator.seed(0)

    def roll(self, seed=None):
        if seed is not None:
            self.generator.seed(seed)
        time.sleep(0.002)  # which lets another thread run
        return {"obs_str": str(self.generator.random())}

    async def reset(self, seed):
        await asyncio.sleep(600 * (seed == 99))
        return await asyncio.to_thread(self.roll, seed), {}

    async def step(self, action_str):
        return await asyncio.to_thread(self.roll), 0.0, False, {}

    async def system_prompt(self):
        return {"obs_str": "Roll."}

    async def close(self):
        pass


class Meeting(Dice):
    """Uses no global generator. A step succeeds, without `done`, once four instances are in a step."""

    async def reset(self, seed):
        return {"obs_str": "Wait."}, {}

    async def step(self, action_str):
        await self.barrier.wait()
        return {"obs_str": "Met."}, 1.0, False, {"success": True}


@pytest.mark.parametrize(("name", "reference"), [("python", random.Random), ("numpy", np.random.RandomState)])
def test_a_seed_plays_out_in_one_way_though_a_class_uses_the_global_generators(name, reference):
    game = replace(spec(f"vagen:{__name__}:Dice", config={"generator": name}), max_turns=3)
    for episode in run_episodes(Says("roll"), game, [1, 1, 2, 3] * 3):
        own = reference(episode.seed)
        assert [turn.observation.text for turn in episode.turns] == [str(own.random()) for _ in range(3)]


def test_a_reset_that_hangs_fails_no_episode_that_waits_for_it():
    game = replace(spec(f"vagen:{__name__}:Dice", config={"generator": "python"}), max_turns=1, timeout=0.5)
    assert [bool(episode.error) for episode in run_episodes(Says("roll"), game, [99, 99, 1])] == [True, True, False]


def test_steps_run_at_once_if_reset_leaves_the_global_generators_alone_and_success_ends_an_episode():
    Meeting.barrier = asyncio.Barrier(4)
    game = replace(spec(f"vagen:{__name__}:Meeting", config={"generator": "python"}), timeout=30)
    assert [(one.success, len(one.turns)) for one in run_episodes(Says("go"), game, range(4))] == [(True, 1)] * 4


def test_seed_lists_are_kept_in_their_order():
    result = evaluate(LAMPS, "random", options={"actions": ANSWERS, "seeds": {"train": "100-199", "test": [7, "1-2"]}})
    assert [episode.seed for episode in result.episodes] == [7, 1, 2] and result.held_out
    assert read_seeds({"train": "1-20", "test": 50}) == {
        "train": range(1, 19),
        "validation": range(19, 21),
        "test": [50],
    }


def test_placeholders_and_images_need_not_match_in_number():
    image = Image.new("RGB", (2, 2))
    assert interleave("a<image>you said <image>", [image]).parts == ("a", image, "you said <image>")
    assert interleave("a", [image, image]).parts == ("a", image, image)


def test_a_multipart_reply_keeps_every_byte_of_its_images():
    for seed in range(30):
        Image.fromarray(noise(seed)).save(png := io.BytesIO(), "PNG")
        body = b'--b\r\nContent-Type: application/json; charset=utf-8\r\n\r\n{"obs": "\xe2\x88\x9a"}\r\n'
        body += b"--b\r\nContent-Type: image/png\r\n\r\n" + png.getvalue() + b"\r\n--b--\r\n"
        data, (image,) = vagen.read_parts('multipart/mixed; boundary="b"', body)
        assert data == {"obs": "√"} and (np.asarray(image) == noise(seed)).all()
    with pytest.raises(UsageError, match="no JSON object"):
        vagen.read_parts("text/html", b"<html>")


def test_a_dropped_session_is_opened_again_at_reset_and_never_in_mid_episode(lamps):
    def drop(session):
        form = {"data": (None, json.dumps({"session_id": session, "method": "close"}), "application/json")}
        httpx2.post(f"{lamps.url}/call", files=form).raise_for_status()

    async def run():
        async with EnvPool() as pool, pool.borrow(spec(f"vagen:{lamps.url}")) as handle:
            drop(handle.env.session)
            assert (await handle.reset(1)).images
            drop(handle.env.session)
            with pytest.raises(UsageError, match="404"):
                await handle.step(ANSWERS[0])

    asyncio.run(run())


def test_a_key_comes_from_the_environment_and_is_never_stored(monkeypatch, tmp_path):
    with serve(VAGEN, GYM_API_KEY="sesame") as server:
        with pytest.raises(UsageError, match="GYM_API_KEY"):
            evaluate(f"vagen:{server.url}", "random")
        monkeypatch.setenv("GYM_API_KEY", "sesame")
        assert not evaluate(
            f"vagen:{server.url}", "random", options={"actions": ANSWERS}, episodes=2, out=tmp_path
        ).scores.errors
    assert not any(b"sesame" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_many_episodes_share_an_openenv_server_that_takes_one_connection(names):
    episodes = run_episodes(Reads(), spec(names["openenv"], config={"length": 2}), range(12), strategy="no_think")
    assert {(episode.success, episode.reward, len(episode.turns)) for episode in episodes} == {(True, 1, 2)}
    assert episodes[0].rules == "Follow the signs to the exit. A wrong step loses.\nYour actions are: west, east."
    assert [episode.turns[0].actions[0] for episode in episodes] == [
        random.Random(seed).choices(["west", "east"])[0] for seed in range(12)
    ]


def test_an_action_outside_an_openenv_schema_is_the_agents_mistake(names):
    wrong = answers("north", '{"direction": "east", "fly": 1}')
    (episode,) = run_episodes(wrong, replace(spec(names["openenv"]), max_turns=2), strategy="no_think")
    assert episode.error is None and [turn.valid for turn in episode.turns] == [False, False]
    assert "direction: Input should be 'west' or 'east'" in episode.turns[1].observation.text


def test_two_sets_of_options_take_turns_at_one_connection(names):
    async def run():
        async with EnvPool() as pool:
            for length in (1, 2):
                async with pool.borrow(spec(names["openenv"], config={"length": length})) as handle:
                    assert "exit" in (await handle.reset(0)).text

    asyncio.run(run())


def test_an_openenv_servers_tools_are_listed_and_called():
    with serve("tests/openenv_tools_server.py") as server:
        name, own_form = f"openenv:{server.url}", json.dumps({"tool_name": "add", "arguments": {"a": 1, "b": 1}})
        actions = [call("add", a=2, b=3), own_form, "add(4, 4)", "swatch()", call("add", a="x"), "fly()", "respond('')"]
        _, steps = played(name, actions)
        (episode,) = run_episodes(answers("add(1, 2)"), replace(spec(name), max_turns=1), strategy="no_think")
    assert [step.observation.text for step in steps[:3]] == ["5", "2", "8"]
    assert steps[3].observation.images[0].size == (3, 2) and steps[-1].terminated
    assert [step.valid for step in steps] == [True, True, True, True, False, False, True]
    assert episode.tools[0]["parameters"]["required"] == ["a", "b"] and "Adds two numbers." in episode.instructions


def test_answers_follow_the_schema():
    number = ActionSchema(
        {"properties": {"metadata": {}, "n": {"type": "integer", "minimum": 1, "exclusiveMaximum": 4}}}
    )
    assert (number.choices(), number.read("2"), number.read("NaN")) == (("1", "2", "3"), {"n": 2}, {"n": "NaN"})
    text = ActionSchema({"properties": {"say": {"type": "string"}, "loud": {"type": "boolean"}}, "required": ["say"]})
    assert (text.read("12"), text.read('{"say": "a", "loud": true}')) == ({"say": "12"}, {"say": "a", "loud": True})
    pair = ActionSchema({"properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}, "required": ["x", "y"]})
    assert (pair.read('{"x": 1, "y": 2}'), pair.read("1, 2")) == ({"x": 1, "y": 2}, None)


def test_an_openenv_observation_shows_its_images_as_images():
    Image.fromarray(noise(0)).save(png := io.BytesIO(), "PNG")
    fields = {
        "frame": base64.b64encode(png.getvalue()).decode(),
        "screen": noise(1).tolist(),
        "lives": 0,
        "board": [[1]],
    }
    seen = openenv._observation({**fields, "metadata": {"secret": 1}})
    assert seen.text == "lives: 0\nboard: [[1]]"
    assert [(np.asarray(image) == noise(seed)).all() for seed, image in enumerate(seen.images)] == [True, True]


@pytest.mark.parametrize(("adapter", "script"), [("vagen", VAGEN), ("openenv", OPENENV)])
def test_a_server_that_freezes_or_dies_in_mid_episode_is_a_counted_failure(adapter, script):
    with serve(script, 4) as server:
        game = replace(spec(f"{adapter}:{server.url}"), timeout=1.5)
        (frozen,) = run_episodes(Reads(lambda: os.kill(server.process.pid, signal.SIGSTOP)), game, strategy="no_think")
        assert frozen.ending is Ending.FAILED and "step() gave no answer in 1.5 s" in frozen.error
        os.kill(server.process.pid, signal.SIGCONT)
        episodes = run_episodes(Reads(server.kill), replace(game, timeout=60), range(6), strategy="no_think")
    assert {episode.ending for episode in episodes} == {Ending.FAILED} and any(episode.turns for episode in episodes)
    assert all("is the server running?" in episode.error for episode in episodes)


@pytest.mark.parametrize("kind", ["class", "vagen", "openenv", "gym:MiniGrid-Empty-5x5-v0", "gym:CliffWalking-v1"])
def test_each_passes_its_checks_and_trains_with_no_glue(kind, names, tmp_path):
    env = {"name": names.get(kind, kind), "max_turns": 2}
    env["options"] = {"actions": ANSWERS} if kind in ("class", "vagen") else {}
    assert "fail" not in {one.status for one in asyncio.run(check_env(replace(spec(kind), **env), 3))}
    warm = 15 if env["options"] else 1  # VAGEN's pay nothing until the format is right
    stages = f"stages=[{{kind: sft, expert_share: 0, steps: {warm}, tasks: 2, lr: 0.01}}, "
    stages += "{kind: rl, steps: 2, tasks: 4, lr: 1e-4}]"
    small = ["model.nano={width: 32, layers: 1}", "evaluation={episodes: 2, untrained: false, greedy: false}", stages]
    summary = train(load_recipe("examples/adapters/nano.yaml", [f"envs=[{json.dumps(env)}]", *small]), tmp_path)
    *_, last = (row for row in RunFolder(tmp_path).metrics() if row["kind"] == "train")
    assert (
        summary["steps"] == warm + 2 and (last["errors"], last["learned_episodes"]) == (0, 4) and last["grad_norm"] > 0
    )
