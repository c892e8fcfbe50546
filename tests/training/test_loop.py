import json
import re
from pathlib import Path
from statistics import fmean, stdev

import peft
import pytest
import torch
import transformers

from tests.quick_runs import FLUENT, LOTTERY, quick
from worldloop import UsageError, evaluate, load_recipe, train
from worldloop.checkpoints import load_tensors
from worldloop.runs.folder import RunFolder
from worldloop.training.learner import Learner

DOORS = [
    "envs=[tests.games:Doors]",
    "agent={strategy: no_think, max_tokens: 4, temperature: 1.0}",
    "rewards={format: 0.1}",
    "stages.sft={kind: sft, steps: 80, tasks: 16, lr: 5e-3, lr_decay: 0.8, expert_share: 0.3}",
    "stages.rl={kind: rl, steps: 50, tasks: 16, group_size: 4, lr: 1e-3}",
    "evaluation={episodes: 100, untrained: false, every: 0}",
    "logging={}",
]


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "turn_ppo", "bi_level_ppo"])
def test_rl_raises_held_out_success(tmp_path, algorithm):
    summary = train(quick(*DOORS, f"stages.rl.algorithm={algorithm}"), tmp_path)
    assert summary["success_before"] < 0.72 and summary["success_after"] > 0.9


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    settings = [*FLUENT, "evaluation.every=10", "evaluation.validation_episodes=6"]
    train(quick(*settings, "evaluation.episodes=20", "logging.max_episodes=20"), out)
    return RunFolder(out)


def test_a_run_folder_holds_what_is_promised(finished):
    names = {"recipe.yaml", "metrics.jsonl", "summary.json", "episodes", "checkpoints", "model", "report.html"}
    assert names <= {path.name for path in finished.path.iterdir()}
    summary = json.loads(finished.summary_file.read_text())
    assert summary["format_version"] == 1 and summary["held_out"] and summary["episodes"] == 40
    assert 0 < summary["state_accuracy"] < 1 and 0 < summary["prediction_accuracy"] < 1
    assert [(row["stage"], row["kind"]) for row in summary["tests"]] == [
        (stage, kind) for stage in ("sft", "rl") for kind in ("test", "test_greedy")
    ]
    assert all(row["parity_gap"] < 1e-4 for row in finished.metrics() if (row["stage"], row["kind"]) == ("rl", "train"))


def test_a_stored_episode_has_the_advantages_that_it_was_trained_with(tmp_path):
    """GRPO gives every token of an episode (R - mean) / std, and here the whole of one group is stored."""
    group = ["stages.rl={kind: rl, steps: 1, tasks: 1, group_size: 6, lr: 1e-3, algorithm: grpo, minibatch: 3}"]
    train(quick(*LOTTERY, *group, "logging.sample_episodes=6"), tmp_path)
    stored = [one for one in RunFolder(tmp_path).episodes.load() if (one["step"], one["source"]) == (5, "train")]
    rewards = [sum(sum(turn["rewards"].values()) for turn in episode["turns"]) for episode in stored]
    assert len(stored) == 6 and stdev(rewards) > 0
    for episode, reward in zip(stored, rewards, strict=True):
        for turn in episode["turns"]:
            texts, advantages = zip(*turn["advantages"], strict=True)
            assert "".join(texts).removesuffix("<|end|>") == turn["reply"]
            assert advantages == pytest.approx([(reward - fmean(rewards)) / stdev(rewards)] * len(texts), abs=1e-3)
    *_, last = (row for row in RunFolder(tmp_path).metrics() if row["kind"] == "train")
    assert 0 < last["update_kl"] < 1


def test_the_best_and_the_last_checkpoints_are_kept_and_episodes_are_capped(finished):
    validations = [row for row in finished.metrics() if row["kind"] == "validation"]
    assert [row["step"] for row in validations] == [10, 20, 30, 40, 50, 60, 64]
    best = max(validations, key=lambda row: (row["success_rate"], row["mean_reward"], row["step"]))["step"]
    assert finished.checkpoints() == sorted({best, 63, 64}) and finished.summary()["best_step"] == best
    steps = [episode["step"] for episode in finished.episodes.load()]
    assert len(steps) == 20 and min(steps) < 20 and max(steps) == 64


@pytest.mark.parametrize("inside", ["", "model", "checkpoints/step-000064"])
def test_eval_repeats_the_runs_own_score(finished, inside):
    expected = finished.summary()["tests"][-2]["by_env"]["sokoban"]
    found = evaluate("sokoban", finished.path / inside).summary()
    assert found["episodes"] == 20 and found["state_accuracy"] > 0
    for name in ("success_rate", "mean_reward", "state_accuracy"):
        assert found[name] == pytest.approx(expected[name])


def test_the_model_loads_and_answers_with_plain_transformers(finished):
    model = transformers.AutoModelForImageTextToText.from_pretrained(finished.model)
    processor = transformers.AutoProcessor.from_pretrained(finished.model)
    (episode,) = evaluate("frozenlake", finished.path, episodes=1, agent={"temperature": 0}).episodes
    messages = [
        {"role": "system", "content": [{"type": "text", "text": episode.instructions}]},
        {"role": "user", "content": [{"type": "image", "image": episode.turns[0].observation.images[0]}]},
    ]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert tuple(model.generate(**inputs, max_new_tokens=44)[0].tolist()) == episode.turns[0].reply.trace.tokens.ids


def test_a_lora_run_saves_a_merged_model_and_its_adapter(tmp_path, tiny_folder):
    base = tiny_folder("llama")
    train(
        quick(*DOORS, f"model={{name: {base}, lora: {{rank: 2}}}}", "stages.sft.steps=3", "stages.rl.steps=1"), tmp_path
    )
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[1, 2, 3]])
    merged, adapted = load(tmp_path / "model"), peft.PeftModel.from_pretrained(load(base), tmp_path / "model/adapter")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert (merged(ids).logits - load(base)(ids).logits).abs().max() > 0.01
    assert all("lora" in name for name in load_tensors(tmp_path / "checkpoints/step-000004/policy.safetensors"))


def test_the_example_puzzle_gets_the_world_modeling_reward_and_a_held_out_split(tmp_path):
    small = [
        "stages.sft.steps=80",
        "stages.sft.lr=1e-2",
        "stages.rl.steps=1",
        "stages.rl.tasks=16",
        "evaluation.episodes=4",
    ]
    summary = train(load_recipe("examples/key_and_door.yaml", [*small, "model.nano={width: 32, layers: 1}"]), tmp_path)
    (row,) = [row for row in RunFolder(tmp_path).metrics() if (row["stage"], row["kind"]) == ("rl", "train")]
    assert summary["held_out"] and row["state_accuracy"] > 0 and row["reward_parts"]["state"] < 0


def test_a_warning_says_when_almost_no_reply_is_well_formed(tmp_path, caplog):
    train(quick("stages.sft.steps=0", "stages.rl.steps=2"), tmp_path)
    assert caplog.text.count("replies have a valid format") == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["envs=[tests.games:Doors]"], r"WorldModeling Reward needs the true state, and Doors has no state\(\)"),
        ([*DOORS, "agent.strategy=world_modeling"], "an sft stage writes true statements"),
        ([*DOORS, "envs=[tests.games:GuessTheNumber]", "stages.sft.expert_share=1"], "has no expert"),
        (["envs=[examples/key_and_door.py:KeyAndDoor]", "agent.representation=symbolic"], "a board and a legend"),
        (["envs.0.options.size=1"], "frozenlake: size must be a whole number from 2 to 16, not 1"),
    ],
)
def test_a_recipe_that_does_not_fit_its_environment_is_refused_before_training(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        train(quick(*overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_failed_episodes_are_counted_and_left_out_of_the_gradient(tmp_path, caplog):
    settings = ["envs.0.options.fuse=0.2", "max_failure_share=0.9", "stages.sft.steps=5", "stages.rl.steps=0"]
    train(quick(*DOORS, *settings), tmp_path)
    rows = [row for row in RunFolder(tmp_path).metrics() if row["kind"] == "train"]
    assert sum(row["errors"] for row in rows) > 0
    assert all(row["reply_tokens"] == 4 * (16 - row["errors"]) for row in rows)
    assert caplog.text.count("the hinge broke") == 1


def test_too_many_failures_stop_the_run_with_a_checkpoint(tmp_path):
    with pytest.raises(UsageError, match=r"step\(\) raised OSError: the hinge broke \(.*games.py:\d+\)\n\d of 16"):
        train(quick(*DOORS, "envs.0.options.fuse=0.15", "stages.sft.steps=100"), tmp_path)
    run = RunFolder(tmp_path)
    assert run.checkpoints() == [run.metrics()[-1]["step"]]


def test_a_folder_with_someone_elses_files_is_left_alone(tmp_path):
    Path(tmp_path / "recipe.yaml").write_text("mine")
    with pytest.raises(UsageError, match="not a run folder"):
        train(quick(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_share_of_the_demonstrations_is_learned_only_up_to_the_stated_state(tmp_path, monkeypatch):
    learned, update = [], Learner.update

    def watched(learner, batch, step):
        for samples in batch.samples:
            learned.append(
                [learner.policy.renderer.decode([one.tokens.ids[t] for t in one.targets]) for one in samples]
            )
        return update(learner, batch, step)

    monkeypatch.setattr(Learner, "update", watched)
    stage = "stages=[{kind: sft, steps: 2, tasks: 20, lr: 1e-3, state_only_share: 0.5}]"
    train(quick(stage, "agent={strategy: world_modeling, max_tokens: 4}"), tmp_path)
    starts = [replies for replies in learned if "<answer>" not in replies[0]]
    assert len(learned) == 40 and 10 < len(starts) < 30
    for (reply,) in starts:
        assert re.fullmatch(r"\s*<think><observation>[^<]*(goal|target): [a-z ]+</observation>(<reasoning>)?", reply), (
            reply
        )
    with pytest.raises(UsageError, match="state_only_share needs a stated state"):
        quick(stage, "agent.strategy=no_think", "rewards={state: 0, prediction: 0}")


@pytest.mark.parametrize(("untrained", "tested"), [("true", [0, 1, 2, 3, 4]), ("false", [2, 3, 4])])
def test_a_model_that_has_learned_only_states_counts_as_untrained(tmp_path, untrained, tested):
    shares = {"sight": 1, "mixed": 0.5, "whole": 0}.items()
    stages = [f"{{name: {name}, kind: sft, steps: 1, lr: 1e-3, state_only_share: {share}}}" for name, share in shares]
    stages = f"stages=[{', '.join(stages)}, {{kind: rl, steps: 1, tasks: 2, lr: 1e-3}}]"
    recipe = quick(stages, "agent={strategy: world_modeling, max_tokens: 4}", f"evaluation.untrained={untrained}")
    assert [row["step"] for row in train(recipe, tmp_path)["tests"] if row["kind"] == "test"] == tested


def test_a_stage_can_skip_its_test_unless_the_gain_is_measured_there(tmp_path):
    kinds = [("sft", "false"), ("sft", "false"), ("rl", "true"), ("rl", "false"), ("rl", "false")]
    stages = [f"{{name: s{i}, kind: {k}, steps: 1, tasks: 2, lr: 1e-3, test: {t}}}" for i, (k, t) in enumerate(kinds)]
    summary = train(quick(f"stages=[{', '.join(stages)}]", "evaluation.untrained=true"), tmp_path)
    assert [row["step"] for row in summary["tests"] if row["kind"] == "test"] == [0, 2, 3, 5]
