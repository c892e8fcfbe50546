import json
import os
import subprocess
import sys

import pytest

from tests.games import Doors
from tests.quick_runs import QUICK


class Chatty(Doors):
    def reset(self, seed):
        print("pygame says hello")
        return super().reset(seed)


def test_eval_json_is_one_object_whatever_the_environment_prints(cli):
    code, out, err = cli("eval", "--env", f"{__file__}:Chatty", "--model", "expert", "--episodes", 7, "--json")
    scores = json.loads(out)
    assert [code, *(scores[key] for key in ("episodes", "success_rate", "mean_reward", "errors"))] == [0, 7, 1, 1, 0]
    assert "pygame says hello" in err


def test_eval_labels_scores_that_are_not_held_out(cli, tiny_folder):
    model = ["--model", tiny_folder("gpt2"), "--agent", "max_tokens=1", "--agent", "context=turn"]
    code, out, _ = cli("eval", "--env", "tests.games:GuessTheNumber", *model, "--episodes", 2)
    assert code == 0 and "0.000 (0.00-0.66)" in out and "Not held out" in out


def test_train_eval_and_view(cli, tmp_path):
    code, out, err = cli("train", "demo", *QUICK, "--out", tmp_path / "run", "--json")
    assert code == 0 and json.loads(out)["steps"] == 8 and "sft validation" in err
    assert cli("eval", "--env", "sokoban", "--model", "random", "--out", tmp_path / "eval")[0] == 0
    assert cli("view", tmp_path / "run", tmp_path / "eval", "--no-open", "--out", tmp_path / "both.html")[0] == 0
    assert "<title>worldloop: run, eval</title>" in (tmp_path / "both.html").read_text()
    assert cli("view", tmp_path / "run", "--no-open", "--out", tmp_path / "run/recipe.yaml")[0] == 2
    code, _, err = cli("eval", "--env", "sokoban", "--model", tmp_path / "run/checkpoints/step-8")
    assert code == 2 and "step-000008" in err
    code, _, err = cli("eval", "--env", "sokoban", "--model", "random", "--out", tmp_path / "run")
    assert code == 2 and "holds the results of `worldloop train`" in err


def test_play_by_hand(cli):
    code, out, _ = cli("play", "tests.games:GuessTheNumber", keys="1\nten\n13\n")
    assert code == 0 and "Higher." in out and out.endswith("Success. Total reward 1.\n")
    code, out, _ = cli("play", "frozenlake", keys="jump\n")
    assert code == 0 and "not a valid action" in out and "O _ O _" in out and "Stopped" in out


def test_a_recipe_prints_as_valid_json_on_an_ascii_terminal(tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("{model: nano, envs: [sokoban], stages: [{kind: sft, name: café, steps: 1, lr: 1}]}", "utf-8")
    command = [sys.executable, "-m", "worldloop", "list", str(recipe), "--json"]
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert json.loads(printed)["stages"][0]["name"] == "café"


def test_list_names_everything_and_prints_a_recipe(cli):
    listed = json.loads(cli("list", "--json")[1])
    assert list(listed["recipes"]) == [
        *("agentworld-sim", "beeps-nano", "chats-smollm", "dataset-smolvlm", "demo", "demo-sim", "eight-gpus"),
        *("frozenlake-nano", "frozenlake-smolvlm", "manipulation-nano", "many-machines", "mcp-nano", "mcp-sim"),
        *("mcp-warm-up", "miniwob-nano", "motion-nano", "motion-smolvlm", "navigation-nano", "one-gpu", "shapes-nano"),
        *("sokoban-nano", "starter", "study", "study-hard", "svg-nano", "vagen-base", "vagen-frozenlake", "vagen-full"),
        *("vagen-manipulation", "vagen-navigation", "vagen-sokoban", "vagen-svg"),
        *("wm-desktop", "wm-mcp", "wm-terminal"),
    ]
    assert list(listed["environments"]) == [
        *("frozenlake", "sokoban", "navigation", "manipulation", "svg"),
        *("dataset", "chats", "program", "shapes", "motion", "beeps", "terminal", "mcp", "swe", "search", "web"),
        *("desktop", "android", "miniwob", "perturbed"),
        *("simulated_user", "logs", "next_observation", "simulator"),
    ]
    assert {"grpo", "gspo"} <= listed["algorithms"].keys()
    assert "model: nano" in cli("list", "demo")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "dmeo", "--out", "run"], 'did you mean "demo"?'),
        (["train", "demo", "agent.temprature=1", "--out", "run"], 'did you mean "temperature"?'),
        (["train", "demo", "model=./no/such/model", "--out", "run"], 'unknown model "./no/such/model"'),
        (["train", "demo", "model.device=tpu", "--out", "run"], 'no device "tpu"'),
        (["eval", "--env", "frozenlake", "--model", "."], "holds no model"),
        (["eval", "--env", "frozenlake", "--model", "nano"], "no weights until it is trained"),
        (["eval", "--env", "tests.games:Doors", "-o", "fuse=1", "--model", "expert"], "the hinge broke"),
        (["eval", "--env", "tests.games:GuessTheNumber", "--model", "random"], "needs `actions`"),
        (["check-env", "tests.games:Doors", "-o", "fuse=1"], "the hinge broke"),
        (["eval", "--env", "frozenlake", "--model", "expret"], 'did you mean "expert"?'),
        (["train", "demo", "envs=[sokoban, sokoban]", "envs.sokoban.weight=2", "--out", "run"], "several items"),
        (["view", "."], "not a run folder"),
    ],
)
def test_a_mistake_exits_2_with_a_line_or_two(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    code, _, err = cli(*arguments)
    assert code == 2 and message in err and len(err.splitlines()) <= 2


@pytest.mark.parametrize("arguments", ["--help", "list", "check-env sokoban", "play sokoban"])
def test_quick_commands_never_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "worldloop", *arguments.split()]
    imports = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    assert "worldloop.cli" in imports and " torch" not in imports
