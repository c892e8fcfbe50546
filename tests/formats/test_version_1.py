"""What format version 1 stored. Never write the files in `v1` again: a later release has to open them as they are."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file

from worldloop import evaluate, load_recipe, sweep, train
from worldloop.runs.folder import RunFolder
from worldloop.runs.report import write_report
from worldloop.training.learner import Learner
from worldloop.worldmodel import import_logs, read_trajectories

V1 = Path(__file__).with_name("v1")
ARM = "arms/lr=1e-3/seed-0"


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def holds(now, stored):
    """Whether all that was stored is still there. A later release may have added keys."""
    if isinstance(stored, dict):
        return all(holds(now[key], value) for key, value in stored.items() if key != "format_version")
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


@pytest.fixture
def run(tmp_path):
    return RunFolder(shutil.copytree(V1 / "sweep", tmp_path / "sweep") / ARM)


def test_the_recipe_metrics_and_episodes_open_whole(run):
    assert holds(run.recipe().model_dump(mode="json"), yaml.safe_load(run.recipe_file.read_text(encoding="utf-8")))
    assert holds(run.metrics(), lines(run.metrics_file)) and len(run.metrics()) == 46
    assert holds(run.episodes.load(), [one for path in sorted(run.episodes.folder.iterdir()) for one in lines(path)])
    write_report([run], run.report_file)
    assert '"advantages"' in run.report_file.read_text(encoding="utf-8")
    assert import_logs(run.path, run.path / "imported.jsonl").trajectories > 0


@pytest.mark.parametrize("part", ["", "model", "checkpoints/step-000042"])
def test_its_weights_say_what_they_said(run, part):
    stored = lines(run.episodes.folder / "step-000042-test_greedy.jsonl")
    played = evaluate("frozenlake", run.path / part, agent={"temperature": 0.0}).episodes
    said = [[turn.reply.text for turn in episode.turns] for episode in played]
    assert said == [[turn["reply"] for turn in episode["turns"]] for episode in stored]
    assert all("<answer>" in replies[0] for replies in said)


def test_the_run_resumes_with_its_optimiser_critic_and_reference(run):
    before, rows = (load_file(run.checkpoint(42) / "learner.safetensors"), run.metrics())
    assert train(load_recipe(run.recipe_file, ["stages.rl.steps=3"]), run.path)["steps"] == 43
    after = load_file(run.checkpoint(43) / "learner.safetensors")
    assert run.metrics()[: len(rows)] == rows
    assert {after[name].item() for name in after if name.endswith("/step")} == {3.0}
    references = [name for name in before if name.startswith("reference/")]
    assert references and all(torch.equal(before[name], after[name]) for name in references)
    moved = (after["critic/value_head.weight"] - before["critic/value_head.weight"]).abs().max()
    assert 0 < moved < before["critic/value_head.weight"].abs().max()


def test_the_sweep_has_nothing_left_to_run(run, monkeypatch):
    monkeypatch.delattr("worldloop.sweeps.shared_stages.run_training")
    folder = run.path.parents[2]
    assert holds(sweep(run.recipe_file, [], folder, seeds=1), json.loads((V1 / "sweep/summary.json").read_bytes()))


def test_the_trajectories_open_whole():
    stored = lines(V1 / "trajectories.jsonl")
    assert holds([asdict(one) for one in read_trajectories(V1 / "trajectories.jsonl")], stored)
    assert any(one["remarks"] for one in stored) and any(one["tools"] for one in stored)


def test_only_a_new_run_leaves_its_value_heads_rate_to_the_learner(run, tmp_path):
    recipe = load_recipe(run.recipe_file, ["stages.rl.steps=3"])
    for folder, expected in ((run.path, recipe.stages[-1].lr), (tmp_path / "new", None)):
        with mock.patch.object(Learner, "begin_stage", autospec=True, side_effect=Learner.begin_stage) as begin:
            train(recipe, folder)
        assert [call.args[1].critic_lr for call in begin.call_args_list if call.args[2].critic] == [expected]
