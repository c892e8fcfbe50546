"""A run's weights are never overwritten or trusted when damaged, and its tables are known by their content."""

import json
import shutil

import pytest
from PIL import Image

from tests.quick_runs import final_weights, quick
from worldloop import UsageError, evaluate, load_recipe, sweep, train
from worldloop.runs.folder import RunFolder
from worldloop.training.preflight import dry_run

ONE_TEST = "evaluation={episodes: 1, greedy: false, every: 0, untrained: false, controls: false}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(quick(ONE_TEST), out := tmp_path_factory.mktemp("finished"))
    return out


@pytest.fixture
def run(finished, tmp_path):
    return RunFolder(shutil.copytree(finished, tmp_path / "run"))


def zero_the_middle(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1000] = bytes(1000)
    file.write_bytes(content)


def test_a_finished_run_with_no_checkpoints_keeps_its_model(run, finished):
    shutil.rmtree(run.path / "checkpoints")
    assert train(quick(ONE_TEST), run.path) == RunFolder(finished).summary()
    for change in ("seed=1", "stages.rl.steps=5"):
        with pytest.raises(UsageError, match="has a trained model"):
            train(quick(ONE_TEST, change), run.path)
    assert final_weights(run.path) == final_weights(finished)


def test_a_damaged_checkpoint_gives_way_to_the_last_whole_one(run, finished, caplog):
    zero_the_middle(run.checkpoint(8) / "policy.safetensors")
    with pytest.raises(UsageError, match=r"policy\.safetensors is damaged"):
        evaluate("frozenlake", run.checkpoint(8))
    run.summary_file.unlink()
    train(quick(ONE_TEST), run.path)
    assert "damaged-step-000008" in caplog.text and final_weights(run.path) == final_weights(finished)


def test_a_damaged_model_is_exported_again(run, finished):
    (run.model / "model.safetensors").write_bytes(b"half")
    train(quick(ONE_TEST), run.path)
    assert final_weights(run.path) == final_weights(finished)


def test_a_run_with_nothing_whole_is_left_as_it_is(run):
    shutil.rmtree(run.model)
    for step in (steps := run.checkpoints()):
        (run.checkpoint(step) / "learner.safetensors").unlink()
    with pytest.raises(UsageError, match="no whole checkpoint"):
        train(quick(ONE_TEST), run.path)
    assert run.checkpoints() == steps


def test_a_damaged_initial_model_is_named(run):
    zero_the_middle(run.initial_model / "model.safetensors")
    with pytest.raises(UsageError, match=r"initial/model\.safetensors is damaged"):
        train(quick(ONE_TEST, "stages.rl.steps=5"), run.path)


def test_training_further_keeps_the_files_that_a_user_added_to_the_model(run, finished):
    (run.model / "notes").mkdir()
    for name in ("README.md", "notes/plot.txt"):
        (run.model / name).write_text("mine")
    train(quick(ONE_TEST, "stages.rl.steps=5"), run.path)
    assert (run.model / "README.md").read_text() == (run.model / "notes/plot.txt").read_text() == "mine"
    assert final_weights(run.path) != final_weights(finished)


def test_gif_replaces_its_own_animation_and_no_other(tmp_path, cli):
    arguments = "eval", "--env", "frozenlake", "--model", "expert", "--episodes", 1, "--gif"
    Image.new("RGB", (8, 8)).save(tmp_path / "picture.gif")
    (tmp_path / "text.gif").write_text("mine")
    for mine in list(tmp_path.glob("*.gif")):
        before = mine.read_bytes()
        for command in (arguments, ("play", "frozenlake", "--gif")):
            code, _, said = cli(*command, mine)
            assert code == 2 and "would be lost" in said and mine.read_bytes() == before
    assert [cli(*arguments, tmp_path / "ours.gif")[0] for _ in range(2)] == [0, 0]


def test_view_replaces_its_own_page_and_no_other(run, tmp_path, cli):
    (mine := tmp_path / "mine.html").write_text("<p>My notes</p>")
    code, _, said = cli("view", run.path, "--out", mine, "--no-open")
    assert code == 2 and "would be lost" in said and mine.read_text() == "<p>My notes</p>"
    assert cli("view", run.path, "--no-open")[0] == 0


def write_table(path, answer="1", extra=()):
    splits = ["test", "validation"] * 2 + ["train"] * 6
    rows = [{"question": f"Row {n}?", "answer": answer, "split": split} for n, split in enumerate(splits)]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in [*rows, *extra]))
    return path


def on_table(path, *overrides, **options):
    envs = f"envs={json.dumps([{'name': 'dataset', 'options': {'data': str(path), **options}}])}"
    stages = "stages=[{kind: rl, steps: 1, tasks: 2, group_size: 2, lr: 1e-4, algorithm: grpo}]"
    return quick(envs, "agent={strategy: raw, max_tokens: 2}", "rewards={task: 1}", stages, ONE_TEST, *overrides)


def test_a_table_may_move_but_its_answers_may_not_change(tmp_path):
    table = write_table(tmp_path / "project/rows.jsonl")
    train(on_table(table), tmp_path / "project/run")
    project = table.parent.rename(tmp_path / "moved")
    assert evaluate("dataset", project / "run").scores.episodes == 1
    assert train(load_recipe(project / "run/recipe.yaml", ["stages.rl.steps=2"]), project / "run")["steps"] == 2
    assert train(on_table(write_table(tmp_path / "copy.jsonl"), "stages.rl.steps=3"), project / "run")["steps"] == 3
    with pytest.raises(UsageError, match="the tasks of dataset have changed"):
        train(on_table(write_table(tmp_path / "copy.jsonl", answer="22"), "stages.rl.steps=4"), project / "run")


def test_a_change_to_any_column_stops_training_and_is_named_by_eval(tmp_path, caplog):
    table = write_table(tmp_path / "rows.jsonl", extra=[{"question": "More?", "answer": "1", "want": {"a": 1, "b": 2}}])
    train(on_table(table), tmp_path / "run")
    write_table(table, extra=[{"want": {"b": 2, "a": 1}, "question": "More?", "answer": "1"}])
    evaluate("dataset", tmp_path / "run", controls=False)
    assert "has changed" not in caplog.text
    write_table(table, extra=[{"question": "More?", "answer": "1", "want": 90}])
    with pytest.raises(UsageError, match="the tasks of dataset have changed"):
        train(on_table(table, "stages.rl.steps=2"), tmp_path / "run")
    evaluate("dataset", tmp_path / "run", controls=False)
    assert "the table of dataset has changed" in caplog.text


def test_seeds_that_had_different_tables_are_not_averaged(tmp_path):
    train(on_table(write_table(tmp_path / "rows.jsonl")), tmp_path / "first")
    sweep(tmp_path / "first/recipe.yaml", [], tmp_path / "sweep", seeds=1)
    write_table(tmp_path / "rows.jsonl", extra=[{"question": "New?", "answer": "2", "split": "train"}])
    comparison = sweep(tmp_path / "first/recipe.yaml", [], tmp_path / "sweep", seeds=2)
    assert [arm["seeds"] for arm in comparison["arms"]] == [[0], [1]]
    assert len({arm["name"] for arm in comparison["arms"]}) == 2 and "the table of dataset" in comparison["notes"][0]


@pytest.mark.parametrize("stage", ["{kind: rl, group_size: 2, algorithm: grpo,", "{kind: sft,"])
@pytest.mark.parametrize("fault", ["context", "processor"])
def test_a_row_that_the_model_cannot_take_is_named_at_the_start_or_skipped(tmp_path, tiny_folder, caplog, fault, stage):
    Image.new("RGB", (900, 2)).save(tmp_path / "thin.png")
    bad = {"question": "word " * 200} if fault == "context" else {"question": "Thin?", "image": "thin.png"}
    table = write_table(tmp_path / "rows.jsonl", extra=[bad | {"answer": "1", "split": "train"}])
    settings = [f"model={tiny_folder('qwen2_5_vl')}", "agent.max_context=500"]
    settings.append(f"stages=[{stage} passes: 1, tasks: 1, lr: 1e-4}}]")
    with pytest.raises(UsageError, match=r"rows\.jsonl:11: "):
        dry_run(on_table(table, *settings))
    with pytest.raises(UsageError, match=rf"rows\.jsonl:11: .*{fault}.*skip_bad_rows"):
        train(on_table(table, *settings), tmp_path / "refused")
    assert not RunFolder(tmp_path / "refused").metrics()
    assert train(on_table(table, *settings, skip_bad_rows=True), tmp_path / "skipped")["steps"] == 7
    assert "is skipped" in caplog.text or "are longer than 500 tokens" in caplog.text


def test_a_custom_reward_is_the_score_where_no_answer_is_checked(tmp_path, cli):
    (tmp_path / "worse.py").write_text("def reward(episode): return 1 - episode.turns[0].reply.version / 10\n")
    settings = [f"rewards.custom=[{{name: '{tmp_path}/worse.py:reward'}}]", "stages.rl.steps=3", "evaluation.every=1"]
    summary = train(on_table(write_table(tmp_path / "rows.jsonl"), *settings, check="none"), tmp_path / "run")
    assert (summary["best_step"], summary["success_after"], summary["metric"]) == (1, None, "custom_reward")
    assert (summary["score_before"], summary["score_after"]) == (1, pytest.approx(0.7))
    code, printed, _ = cli("eval", "--env", "dataset", "--model", tmp_path / "run")
    assert code == 0 and "custom_reward (95%)" in printed and "1.000" in printed and "success" not in printed


def test_a_constant_earns_the_custom_reward_too_and_is_not_compared_with_a_success_rate(tmp_path, cli):
    (tmp_path / "flat.py").write_text("def reward(episode): return 1.5\n")
    settings = [f"rewards.custom=[{{name: '{tmp_path}/flat.py:reward'}}]", "evaluation.controls=true"]
    summary = train(on_table(table := write_table(tmp_path / "rows.jsonl"), *settings, check="none"), tmp_path / "own")
    scored = evaluate("dataset", tmp_path / "own", samples=2)
    assert summary["controls"]["constant"]["score"] == scored.controls["constant"]["score"] == 1.5
    assert not [name for name in scored.scores.measures if "@" in name]
    train(on_table(table), tmp_path / "checked")
    printed = cli("view", tmp_path / "own", tmp_path / "checked", "--out", tmp_path / "a.html", "--no-open", "--json")[
        1
    ]
    assert [arm["difference"] for arm in json.loads(printed)["arms"]] == [None, None]
    assert "custom_reward for own; success for checked" in printed


def test_a_reward_of_length_leaves_the_constant_out(tmp_path, caplog):
    (tmp_path / "short.py").write_text("def reward(episode): return -episode.length\n")
    settings = [f"rewards.custom=[{{name: '{tmp_path}/short.py:reward'}}]", "evaluation.controls=true"]
    summary = train(on_table(write_table(tmp_path / "rows.jsonl"), *settings, check="none"), tmp_path / "run")
    assert "constant" not in summary["controls"] and "a constant has none" in caplog.text


@pytest.mark.parametrize(
    "parameters", ["completions, key, **columns", "prompts, completions, key", "completion_ids, *, key, **kw"]
)
def test_a_reward_of_a_batch_that_needs_a_missing_column_is_refused_before_training(tmp_path, parameters):
    (tmp_path / "trl.py").write_text(f"def reward({parameters}): return [0]\n")
    with pytest.raises(UsageError, match='takes "key", and the tasks have no such column'):
        dry_run(quick(f"rewards.custom=[{{name: '{tmp_path}/trl.py:reward'}}]"))


def test_the_best_checkpoint_follows_an_environments_own_metric(tmp_path):
    run = RunFolder(tmp_path)
    rows = [
        {"step": step, "score": score, "success_rate": 0, "mean_reward": step} for step, score in ((1, 0.9), (2, 0.4))
    ]
    run.metrics_file.write_text(
        "".join(json.dumps({"format_version": 1, "kind": "validation", "measures": {}, **row}) + "\n" for row in rows)
    )
    for step in (1, 2):
        run.checkpoint(step).mkdir(parents=True)
    assert run.best_step() == 1


def test_control_characters_in_a_users_text_do_not_reach_the_terminal(tmp_path, cli):
    row = {"question": "Q?", "answer": "1", "category": "\x1b[2J\x1b]0;title\x07\x9b"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    _, printed, _ = cli("eval", "--env", "dataset", "-o", f"test={tmp_path}/rows.jsonl", "--model", "expert")
    _, _, said = cli("train", "no\x1b[2Jrecipe")
    assert r"\x1b[2J" in printed and r"\x1b[2J" in said and not set("\x1b\x07\x9b") & set(printed + said)
