import json

import pytest
import torch
from safetensors.torch import load_file

from tests.quick_runs import QUICK, final_weights, quick
from worldloop import Run, UsageError, train
from worldloop.training.preflight import dry_run

KEEP = ("logging.keep_checkpoints=8", "evaluation.controls=false")


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    train(quick(*KEEP), folder := tmp_path_factory.mktemp("parent"))
    return folder


def at(run, step):
    return run / "checkpoints" / f"step-{step:06d}"


def figures(run):
    return [{key: value for key, value in row.items() if "seconds" not in key} for row in Run(run).metrics]


def optimizer_steps(checkpoint, part):
    saved = load_file(checkpoint / "learner.safetensors")
    return {int(saved[name]) for name in saved if name.startswith(f"optimizer/{part}/") and name.endswith("/step")}


@pytest.mark.parametrize("step", [2, 4, 6])
def test_a_fork_with_no_change_ends_as_the_unbroken_run(parent, tmp_path, step):
    files = {path: path.read_bytes() for path in parent.rglob("*") if path.is_file()}
    summary = train(quick(*KEEP), tmp_path, from_checkpoint=at(parent, step))
    assert final_weights(tmp_path) == final_weights(parent) and figures(tmp_path) == figures(parent)
    assert summary["parent"] == {"run": str(parent), "step": step, "changes": []}
    assert {path: path.read_bytes() for path in parent.rglob("*") if path.is_file()} == files


def test_a_fork_goes_on_with_a_lower_rate_and_an_added_stage_and_resumes(parent, tmp_path, cli):
    stages = [stage.model_dump(mode="json") for stage in quick("stages.rl.lr=1e-5").stages]
    stages.append({"kind": "sft", "name": "more", "steps": 1, "tasks": 2, "lr": 1e-3})
    command = [
        "train",
        "demo",
        *QUICK,
        *KEEP,
        f"stages={json.dumps(stages)}",
        "--from",
        at(parent, 6),
        "--out",
        tmp_path,
    ]
    assert cli(*command)[0] == 0
    rates = [row["lr"] for row in Run(tmp_path).metrics if row["kind"] == "train"]
    assert rates[4:] == [1e-3, 1e-3, 1e-5, 1e-5, 1e-3]
    assert optimizer_steps(at(tmp_path, 8), "policy") == optimizer_steps(at(parent, 8), "policy") == {8}
    changes = ["stages.1.lr was 0.001 and is now 1e-05", "the length of stages was 2 and is now 3"]
    assert Run(tmp_path).summary["parent"]["changes"] == changes
    assert "is finished" in cli(*command)[2]
    with pytest.raises(UsageError, match="holds a run that is no fork of"):
        train(quick(*KEEP), tmp_path, from_checkpoint=at(parent, 5))


def test_state_that_does_not_fit_a_forks_settings_starts_anew(parent, tmp_path):
    changed = ["stages.rl.algorithm={critic: model}", "rewards.repetition=0", "envs=[frozenlake]"]
    train(quick(*KEEP, *changed), tmp_path, from_checkpoint=at(parent, 6))
    assert optimizer_steps(at(tmp_path, 8), "policy") == {8} and optimizer_steps(at(tmp_path, 8), "critic") == {4}


@pytest.mark.parametrize(
    ("step", "change", "message"),
    [
        (6, "model.lora.rank=2", "model.lora was None"),
        (6, "stages.sft.lr=1", "stages.0.lr was 0.01 and is now 1.0, and the checkpoint at step 6 depends on that"),
        (6, "stages.rl.steps=1", "has taken 2 steps at the checkpoint"),
        (6, "stages=[{kind: rl, steps: 1, lr: 1}]", "must begin as its parent's do, with sft, rl"),
        (9, "seed=0", "there is no checkpoint"),
    ],
)
def test_a_fork_that_contradicts_its_checkpoint_is_refused(parent, tmp_path, step, change, message):
    with pytest.raises(UsageError, match=message):
        train(quick(*KEEP, change), tmp_path / "fork", from_checkpoint=at(parent, step))
    assert not (tmp_path / "fork").exists()


def test_a_fork_replaces_no_file(parent, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="is not empty"):
        train(quick(*KEEP), tmp_path, from_checkpoint=parent)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_any_checkpoint_is_a_model(parent, tmp_path):
    recipe = quick(*KEEP, f"model={at(parent, 3)}", "stages=[{kind: sft, steps: 1, tasks: 2, lr: 1e-12}]")
    counted = dry_run(recipe)["parameters"]
    train(recipe, tmp_path)
    new, old = (load_file(folder / "policy.safetensors") for folder in (at(tmp_path, 1), at(parent, 3)))
    assert counted == sum(weight.numel() for weight in old.values())
    assert new and all(torch.allclose(weight, old[name], atol=1e-9) for name, weight in new.items())


def test_a_fork_with_no_steps_left_says_so(parent, tmp_path, caplog):
    train(quick(*KEEP, "stages.rl.lr=1e-5"), tmp_path, from_checkpoint=parent)
    assert "no steps left" in caplog.text
