import asyncio
import json
from dataclasses import replace

import pytest
import yaml

from tests.quick_runs import final_weights
from tests.scripted_server import ScriptedServer, completion
from tests.worldmodel.logs import counting, verdict, write_counters
from worldloop import UsageError, evaluate, load_recipe, train
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Tasks, draw
from worldloop.errors import BudgetSpent
from worldloop.runs.folder import RunFolder
from worldloop.training.learner import Learner
from worldloop.worldmodel import Trajectory, Transition, read_trajectories, write_trajectories

TINY = {"name": "nano", "nano": {"width": 32, "layers": 1}}


@pytest.fixture
def recipe(tmp_path):
    write_counters(tmp_path / "logs.jsonl")

    def make(*stages, **options):
        data = {
            "model": TINY,
            "envs": [{"name": "next_observation", "options": {"data": "logs.jsonl", **options}}],
            "agent": {"max_tokens": 12},
            "stages": [{"steps": 1, "tasks": 4, "lr": 1e-3, **stage} for stage in stages],
            "evaluation": {"episodes": 3, "greedy": False, "every": 0},
            "logging": {"checkpoint_every": 1, "sample_episodes": 99},
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(data))
        return load_recipe(tmp_path / "recipe.yaml")

    return make


@pytest.fixture
def learned(monkeypatch):
    """For each episode that the learner is given: the text with a loss, and all its text."""
    seen, update = [], Learner.update

    def spy(self, batch, step):
        decode = self.policy.renderer.tokenizer.decode
        for (sample,) in batch.samples:
            seen.append((decode([sample.tokens.ids[index] for index in sample.targets]), decode(sample.tokens.ids)))
        return update(self, batch, step)

    monkeypatch.setattr(Learner, "update", spy)
    return seen


def test_three_stages_train_on_disjoint_trajectories_and_rl_on_one_turn_of_each(recipe, tmp_path):
    stages = [{"kind": "cpt", "share": 0.4}, {"kind": "sft", "share": 0.3}]
    stages += [{"kind": "rl", "share": 0.3, "algorithm": "gspo", "group_size": 2}]
    summary = train(recipe(*({**stage, "tasks": 30} for stage in stages)), tmp_path / "run")
    episodes = [episode for episode in RunFolder(tmp_path / "run").episodes.load() if episode["source"] == "train"]
    cpt, sft, rl = ({episode["task_key"] for episode in episodes if episode["step"] == step} for step in (1, 2, 3))
    assert min(map(len, (cpt, sft, rl))) > 3 and len(cpt | sft | rl) == len(cpt) + len(sft) + len(rl)
    assert cpt | sft | rl <= {f"count-{number}" for number in range(30)}
    assert len({(episode["task_key"], len(episode["history"])) for episode in episodes if episode["step"] == 3}) == len(
        rl
    )
    assert [row["stage"] for row in summary["tests"]] == ["untrained", "cpt", "sft", "rl"]
    assert "judge_free" in summary["tests"][-1]["measures"] and "rubric" not in summary["tests"][-1]["measures"]
    assert evaluate("next_observation", tmp_path / "run").scores.episodes == 3


def test_cpt_learns_observations_and_documents_and_keeps_masked_turns_as_context(recipe, tmp_path, learned):
    echo = Transition("note buy oat milk today", "saved note buy oat milk today")
    notes = Trajectory("notes", "text", (echo, Transition("count", "there is one entry")), split="train")
    held_out = [replace(notes, id=split, split=split) for split in ("validation", "test")]
    write_trajectories(tmp_path / "logs.jsonl", [notes, *held_out])
    (tmp_path / "manual.md").write_text("\ufeffQuokkas keep notes.\r\nDaily.")
    train(recipe({"kind": "cpt", "tasks": 1, "documents": ["manual.md"], "passages": 1}), tmp_path / "run")
    (trajectory, whole), (_, document) = learned
    assert trajectory == "**Environment Observation:**\nthere is one entry<|end|>"
    assert "saved note buy oat milk today" in whole
    assert document == "Quokkas keep notes.\nDaily."


def test_sft_learns_only_a_teachers_best_reply_and_only_if_it_passes(recipe, tmp_path, learned):
    def teacher(request):
        """Never right on the third turn. Otherwise right at one try in three."""
        tries.append(question := json.dumps(request["messages"]))
        wrong = "add 3" in request["messages"][-1]["content"] or tries.count(question) % 3 != 2
        reply = counting(request, error=wrong).partition("</think>")[2]
        return completion(reply, reasoning="guessing" if wrong else "adding up")

    tries = []
    with ScriptedServer(teacher) as server:
        stage = {"kind": "sft", "tasks": 8, "group_size": 3, "teacher": dict(server.source(concurrency=1))}
        summary = train(recipe(stage), tmp_path / "run")
    third = sum("add 3" in request["messages"][-1]["content"] for request in server.requests) // 3
    assert 0 < third < 8 and len(learned) == 8 - third
    assert all(target.startswith("<think>adding up</think>") for target, _ in learned)
    assert summary["served"]["scripted"]["requests"] == 24


def test_a_step_whose_replies_are_all_rejected_changes_nothing(recipe, tmp_path, learned, caplog):
    train(recipe({"kind": "sft", "group_size": 2, "teacher": "self"}), tmp_path / "run")
    assert learned == [] and "no valid episode of the teacher's reached 0.7" in caplog.text


def test_rl_pays_nine_tenths_of_the_rubric_and_resumes_after_a_spent_budget(recipe, tmp_path):
    stage = {"kind": "rl", "steps": 3, "tasks": 2, "group_size": 2, "algorithm": "gspo"}
    with ScriptedServer(lambda _: verdict(3)) as server:
        with pytest.raises(BudgetSpent):
            train(recipe(stage, judge=dict(server.source(token_budget=130, concurrency=1))), tmp_path / "run")
        assert RunFolder(tmp_path / "run").checkpoints() == [1]
        train(recipe(stage, judge=dict(server.source(token_budget=9999))), tmp_path / "run")
    assert len({json.dumps(request) for request in server.requests}) == len(server.requests) > 9
    rows = [row for row in RunFolder(tmp_path / "run").metrics() if row["kind"] == "train"]
    assert [row["reward"] for row in rows] == pytest.approx([0.9 * 0.5 + 0.1] * 3)


def test_a_slip_in_a_teachers_name_costs_no_earlier_stage(recipe, tmp_path, learned):
    with pytest.raises(UsageError, match='did you mean "expert"'):
        train(recipe({"kind": "cpt"}, {"kind": "sft", "teacher": "exprt"}), tmp_path / "run")
    learned.clear()
    train(recipe({"kind": "cpt"}, {"kind": "sft", "teacher": "expert"}), tmp_path / "run")
    assert [target.startswith("<think>") for target, _ in learned] == [True] * 4


def test_shares_part_the_tasks_of_any_environment():
    async def keys(part):
        async with EnvPool() as pool:
            tasks = await draw([await Tasks.open(spec, pool)], 0, 0, 200, 1, part)
            async with pool.borrow(spec) as handle:
                return {await handle.reset(task.seed) and await handle.task_key() for task in tasks}

    spec = EnvSpec("frozenlake", {"size": 3, "view": "text"})
    assert asyncio.run(keys((0, 0.5))) & asyncio.run(keys((0.5, 1))) == set()


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        ({"kind": "cpt", "documents": ["none.md"]}, {}, "there is no text in none.md"),
        ({"kind": "sft"}, {"data": "none.jsonl"}, "cannot read none.jsonl"),
        ({"kind": "sft"}, {"data": "recipe.yaml"}, "wm import"),
        ({"kind": "sft"}, {"data": None}, "data=FILE.jsonl"),
        ({"kind": "sft"}, {"outcomes": True}, "does not say how each turn ended"),
        ({"kind": "cpt", "teacher": "self"}, {}, "a cpt stage takes no teacher"),
    ],
)
def test_mistakes_are_named_before_a_folder_is_made(recipe, tmp_path, stage, options, message):
    with pytest.raises(UsageError, match=message):
        train(recipe(stage, **options), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_agent_trains_inside_its_own_world_model_with_no_real_step(tmp_path, monkeypatch):
    """The lake is small, so that a world model learns the form of an answer in seconds."""
    lake = "{view: text, size: 2, ice: 0.7}"
    settings = [
        f"world_model.record={{env: {{name: frozenlake, options: {lake}}}, model: random, episodes: 100, held_out: 4}}",
        "world_model.model.nano={width: 32, layers: 1}",
        "world_model.stages=[{kind: sft, steps: 50, tasks: 8, lr: 2e-2, beta2: 0.9}]",
        "world_model.evaluation={episodes: 4, greedy: false, every: 0}",
        "model.nano={width: 32, layers: 1}",
        f"envs.0.options.env_options={lake}",
        f"evaluation={{envs: [{{name: frozenlake, options: {lake}}}], episodes: 4, greedy: false, every: 0}}",
        "stages=[{kind: sft, expert_share: 0, steps: 2, tasks: 4, lr: 1e-2}, {kind: rl, steps: 1, tasks: 4, lr: 1e-3}]",
        "seed=3",
    ]
    run = RunFolder(tmp_path / "run")
    summary = train(load_recipe("demo-sim", settings), run.path)
    inner = RunFolder(run.world_model)
    assert summary["env_steps"].keys() == {"simulator"}
    assert summary["transition_accuracy"] == inner.summary()["success_after"] and inner.recipe().seed == 3
    assert sum(summary["recorded_steps"].values()) == sum(len(one.turns) for one in read_trajectories(inner.recording))
    played = {(episode["source"], episode["env"]) for episode in run.episodes.load()}
    assert played == {("train", "simulator"), ("test", "frozenlake"), ("test_claimed", "simulator")}
    assert summary["success_claimed"] is not None

    weights = final_weights(inner.path)
    monkeypatch.delattr("worldloop.worldmodel.recording._episodes")
    assert train(load_recipe("demo-sim", [*settings, "stages.rl.steps=2"]), run.path)["steps"] == 4
    assert final_weights(inner.path) == weights
