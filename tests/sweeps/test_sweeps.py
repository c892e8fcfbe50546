import json
import shutil

import pytest

from tests.quick_runs import QUICK, final_weights, quick
from worldloop import RunError, UsageError, load_recipe, sweep, train
from worldloop.envs.tasks import split_of
from worldloop.recipes.loading import dump_recipe
from worldloop.runs.folder import RunFolder, SweepFolder
from worldloop.runs.watcher import Watcher
from worldloop.sweeps.grid import cells_of
from worldloop.sweeps.run import plan
from worldloop.sweeps.shared_stages import early_part

SMALL = ["envs=[{name: frozenlake, options: {tile: 8}}]", "evaluation.untrained=true", "evaluation.every=2"]
GRID = ["stages.rl.algorithm.name=ppo,turn_ppo", "rewards.format=0,0.5"]


class Steps(Watcher):
    """Lists the steps that are taken, and stops the sweep at the given one."""

    def __init__(self, stop_at=None):
        self.stages, self.stop_at = [], stop_at

    def row(self, row):
        if row["kind"] == "train":
            self.stages.append(row["stage"])
        if len(self.stages) == self.stop_at:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "small.yaml"
    path.write_text(dump_recipe(quick(*SMALL)))
    return path


@pytest.fixture(scope="module")
def swept(recipe, tmp_path_factory):
    """Stopped in the middle of the shared stage and of a later run, and then finished."""
    out, watchers = tmp_path_factory.mktemp("sweep"), [Steps(stop_at=3), Steps(stop_at=8), Steps()]
    for watcher in watchers[:2]:
        with pytest.raises(KeyboardInterrupt):
            sweep(recipe, GRID, out, seeds=1, watcher=watcher)
    return out, sweep(recipe, GRID, out, seeds=1, watcher=watchers[2]), watchers


def timeless(rows):
    return [{key: value for key, value in row.items() if not key.endswith("seconds")} for row in rows]


def test_a_warm_start_is_taken_once_and_a_stop_costs_only_the_step_in_progress(swept):
    _, comparison, watchers = swept
    assert [watcher.stages for watcher in watchers] == [["sft"] * 3, ["sft"] * 2 + ["rl"] * 6, ["rl"] * 11]
    assert [arm["name"] for arm in comparison["arms"]] == [
        f"algorithm={name},format={weight}" for name in ("ppo", "turn_ppo") for weight in (0, 0.5)
    ]
    assert all(arm["seeds"] == [0] and arm["rl_episodes"]["mean"] == 16 for arm in comparison["arms"])


def test_a_branched_run_is_the_run_that_train_makes(swept, recipe, tmp_path):
    branched, alone = RunFolder(swept[0] / "arms/algorithm=turn_ppo,format=0.5/seed-0"), RunFolder(tmp_path)
    train(load_recipe(recipe, ["stages.rl.algorithm.name=turn_ppo", "rewards.format=0.5"]), alone.path)
    assert final_weights(branched.path) == final_weights(alone.path)
    assert timeless(branched.metrics()) == timeless(alone.metrics())
    assert branched.episodes.load() == alone.episodes.load()
    assert branched.recipe() == alone.recipe() and branched.checkpoints() == alone.checkpoints()


def test_a_later_stages_options_shape_the_shared_model_as_they_do_that_of_a_run_alone(tmp_path):
    recipe = quick(SMALL[0], "stages.rl.env_defaults={frozenlake: {ice: 0.4}}")
    (path := tmp_path / "holes.yaml").write_text(dump_recipe(recipe))
    sweep(path, [], tmp_path / "sweep", seeds=1)
    train(recipe, tmp_path / "alone")
    (branched,) = (tmp_path / "sweep/arms").glob("*/seed-0")
    assert final_weights(branched) == final_weights(tmp_path / "alone")


def test_a_later_sweep_adds_only_what_is_new(swept, recipe, tmp_path):
    out, steps = shutil.copytree(swept[0], tmp_path / "sweep"), Steps()
    grid = ["stages.rl.algorithm.name=ppo", "rewards.format=0", "stages.rl.lr=1e-3,2e-3"]
    comparison = sweep(recipe, grid, out, seeds=1, watcher=steps)
    assert steps.stages == ["rl"] * 4
    assert [arm["name"] for arm in comparison["arms"]][3:] == ["algorithm=turn_ppo,format=0.5", "lr=2e-3"]
    assert json.loads((out / "summary.json").read_text())["arms"] == comparison["arms"]
    with pytest.raises(UsageError, match=r"other settings: stages\.1\.minibatch was 2 and is now 1"):
        sweep(recipe, [*GRID, "stages.rl.minibatch=1"], out, seeds=1)


def test_a_new_seed_joins_the_arm_that_has_its_recipe_under_another_name(swept, recipe):
    cells = cells_of(recipe, ["stages.rl.algorithm.name=turn_ppo", "rewards.format=0"], 2)
    jobs = plan(cells, SweepFolder(swept[0]))
    assert [(job.arm, job.finished) for job in jobs] == [
        ("algorithm=turn_ppo,format=0", done) for done in (True, False)
    ]


def test_runs_after_an_edit_of_the_environment_share_nothing_with_those_before_and_the_table_says_so(recipe, tmp_path):
    game, steps = tmp_path / "game.py", Steps()
    grid = [f"envs=[{{name: '{game}:FrozenLake', options: {{tile: 8}}}}]", "stages.sft.steps=1", "stages.rl.steps=1"]
    game.write_text("from worldloop.envs import FrozenLake\n")
    before = sweep(recipe, [*grid, "stages.rl.lr=1e-3,2e-3"], tmp_path / "out", seeds=1)
    assert before["notes"] == []
    game.write_text("from worldloop.envs import FrozenLake  # edited\n")
    after = sweep(recipe, [*grid, "stages.rl.lr=1e-3,3e-3"], tmp_path / "out", seeds=1, watcher=steps)
    assert steps.stages == ["sft", "rl"]
    assert after["notes"] == ["These runs had 2 different versions of game.py: lr=1e-3 and lr=2e-3; lr=3e-3"]


def test_the_last_step_is_validated_whatever_its_number(recipe, tmp_path):
    train(load_recipe(recipe, ["stages.sft.steps=2", "stages.rl.steps=1"]), tmp_path)
    assert [row["step"] for row in RunFolder(tmp_path).metrics() if row["kind"] == "validation"] == [2, 3]


@pytest.mark.parametrize("dry", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("axis", "cause"),
    [
        ("envs.0.options.slipp=0,0.2", 'did you mean "slip"'),
        ("envs.0.options.slip=0,7", "slip=7: "),
        ("model=nano,./nothing", "nothing"),
    ],
)
def test_a_grid_that_cannot_run_is_refused_before_anything_is_written(cli, recipe, tmp_path, axis, cause, dry):
    code, _, message = cli("sweep", recipe, axis, "--out", tmp_path / "out", *dry)
    assert code == 2 and cause in message and not (tmp_path / "out").exists()


def test_a_generated_split_with_no_task_is_refused_before_any_training(recipe, tmp_path):
    keys = [next(key for key in map(str, range(99)) if split_of(key) == split) for split in ("train", "test")]
    (game := tmp_path / "game.py").write_text(
        "from worldloop.envs import FrozenLake\n"
        "class Two(FrozenLake):\n"
        "    def reset(self, seed):\n"
        f"        self.key = {keys}[seed % 2]\n"
        "        return super().reset(seed)\n"
        "    def task_key(self):\n"
        "        return self.key\n"
    )
    with pytest.raises(UsageError, match="has no validation task"):
        sweep(recipe, [f"envs=[{{name: '{game}:Two', options: {{view: text}}}}]"], tmp_path / "out", seeds=1)
    assert not (tmp_path / "out").exists()


def test_jobs_run_side_by_side_and_one_that_fails_leaves_the_others(recipe, tmp_path):
    with pytest.raises(RunError, match=r"2 of 4 runs failed.*lr=1e30, seed \d: .*(finite|nan)"):
        sweep(recipe, ["stages.rl.lr=1e30,1e-3"], tmp_path, seeds=2, jobs=2)
    failed, sound = json.loads((tmp_path / "summary.json").read_text())["arms"]
    assert (failed["unfinished"], sound["seeds"]) == (2, [0, 1])
    assert len(list(tmp_path.glob("shared/*/run.json"))) == 2
    assert (tmp_path / "report.html").exists()


def test_agents_share_their_world_model_and_world_models_their_recording(tmp_path):
    small = [
        "world_model.model={name: nano, nano: {width: 32, layers: 1, corpus: 4}}",
        "world_model.record.episodes=30",
        "world_model.record.held_out=5",
        "world_model.stages=[{name: learn, kind: sft, steps: 2, tasks: 2, lr: 1e-3}]",
        "world_model.evaluation={episodes: 1, untrained: false, greedy: false, every: 0}",
        "model={name: nano, nano: {width: 32, layers: 1, corpus: 4}}",
        "envs=[{name: frozenlake, options: {view: text}}]",
        "stages=[{kind: sft, steps: 1, tasks: 2, lr: 1e-3}]",
        "evaluation={episodes: 1, greedy: false, every: 0}",
    ]
    steps = Steps()
    grid = [*small, "world_model.stages.learn.lr=1e-3,2e-3", "stages.sft.lr=1e-3,2e-3"]
    sweep("demo-sim", grid, tmp_path, seeds=1, watcher=steps)
    assert steps.stages == ["learn", "learn", "sft", "sft"] * 2
    assert len(list(tmp_path.glob("shared/*/run.json"))) == 2 and len(list(tmp_path.glob("shared/*/recording"))) == 3
    assert len(list(tmp_path.glob("arms/*/seed-0/world_model/model"))) == 4


@pytest.mark.parametrize(
    ("override", "shared"),
    [
        ("stages.rl.algorithm=reinforce_pp", True),
        ("stages.rl.steps=9", True),
        ("rewards.state=0", True),
        ("seed=1", False),
        ("stages.sft.lr=0.1", False),
        ("agent.representation=structured", False),
        ("stages.rl.envs=[sokoban]", False),  # they shape nano's vocabulary
    ],
)
def test_an_early_part_keeps_only_what_it_depends_on(override, shared):
    assert (early_part(quick(override)) == early_part(quick())) == shared


def test_an_early_rl_stage_depends_on_the_rewards():
    twice = "stages=[{name: a, kind: rl, steps: 1, lr: 1e-3}, {name: b, kind: rl, steps: 1, lr: 1e-3}]"
    assert early_part(quick(twice)) != early_part(quick(twice, "rewards.state=0"))
    assert early_part(early_part(quick(twice))) is None


def test_the_command_lists_a_grid_and_prints_a_finished_sweep(cli, swept, recipe):
    seeds = {"seeds": [5, 6], "to_do": [5, 6]}
    code, out, _ = cli("sweep", "demo", *QUICK, "seed=5", "stages.rl.lr=1,2", "--seeds", 2, "--dry-run", "--json")
    assert (code, json.loads(out)["arms"]) == (0, [{"name": f"lr={lr}", **seeds} for lr in (1, 2)])
    code, out, _ = cli("sweep", recipe, *GRID, "--seeds", 2, "--out", swept[0], "--dry-run", "--json")
    assert [arm["to_do"] for arm in json.loads(out)["arms"]] == [[1]] * 4
    code, out, _ = cli("sweep", recipe, *GRID, "--seeds", 1, "--out", swept[0], "--json")
    assert (code, json.loads(out)) == (0, swept[1])
    code, out, _ = cli("view", swept[0], "--no-open")
    assert code == 0 and "algorithm=ppo,format=0.5" in out
    code, _, message = cli("train", recipe, "--out", swept[0])
    assert code == 2 and "holds the results of `worldloop sweep`" in message
