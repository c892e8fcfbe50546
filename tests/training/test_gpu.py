"""With `--device=cpu` these are rehearsed at tiny shapes, without the assertions that need a GPU or a long run."""

import gc
import time
from dataclasses import replace

import pytest
import torch

from benchmarks.race import sampling
from benchmarks.race.models import prepare
from tests.games import as_episodes, converse, credit, gradient, learner, load_weights, sampler
from tests.quick_runs import quick
from worldloop import evaluate, load_recipe, train
from worldloop.inference.parity import available
from worldloop.runs.folder import RunFolder
from worldloop.training.preflight import dry_run

pytestmark = pytest.mark.gpu


def train_rows(folder):
    return [row for row in RunFolder(folder).metrics() if row["kind"] == "train"]


@pytest.mark.parametrize("name", ["nano", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
@pytest.mark.parametrize(("dtype", "largest_gap"), [("float32", 1e-4), ("bfloat16", 0.2)])
def test_sampler_and_learner_agree(network, device, name, dtype, largest_gap, record_property, caplog):
    net = network(name, device=device, dtype=dtype, freeze_vision=False)
    assert net.uses("tree_attention") == (name != "qwen3_5")
    assert net.capabilities == available(net) or name == "qwen3_5", caplog.text
    model, trainer = sampler(net), learner(net, algorithm={"critic": "model", "kl": 0.01})
    for version in range(2):
        load_weights(model, version)
        gap = trainer.update(credit(as_episodes(converse(model)), trainer), 0)["parity_gap"]
        record_property(f"parity_gap_{version}", gap)
        assert gap < largest_gap
    assert {parameter.dtype for parameter in net.trainable().values()} == {torch.float32}


@pytest.mark.parametrize("settings", [[], ["model.lora.rank=2", "model.freeze_vision=true"]], ids=["whole", "lora"])
def test_a_run_trains_resumes_and_is_scored(tmp_path, device, settings):
    train(quick(f"model.device={device}", "stages.rl.steps=2", *settings), tmp_path)
    assert train(quick(f"model.device={device}", *settings), tmp_path)["steps"] == 8
    assert [row["step"] for row in train_rows(tmp_path)] == [*range(1, 9)]
    assert evaluate("frozenlake", tmp_path, device=device).scores.episodes == 3


def test_the_demo_learns(tmp_path, device, record_property):
    shorter = ["stages.warm_start.steps=10", "stages.warm_start.tasks=4", "stages.warm_start.warmup=2"]
    shorter += ["stages.rl.steps=1", "stages.rl.tasks=4", "evaluation={episodes: 2, validation_episodes: 2}"]
    settings = [f"model.device={device}", *shorter * (device == "cpu"), "evaluation.greedy=true"]
    summary = train(load_recipe("study", settings), tmp_path)  # The whole demo would not end in time.
    record_property("summary", summary)
    losses = [row["loss"] for row in train_rows(tmp_path) if row["stage"] == "warm_start"]
    assert losses[-1] < 0.8 * losses[0]
    if device == "cuda":
        assert summary["success_after"] > max(summary["success_before"], summary["success_before_greedy"]) + 0.3


@pytest.mark.parametrize("name", ["one-gpu", "vagen-full"])
def test_a_step_at_the_shape_of_qwen2_5_vl_3b_fits_its_estimate(
    tmp_path, tmp_path_factory, device, name, record_property
):
    shape, tasks = ("qwen2.5-vl-3b", 32) if device == "cuda" else ("qwen2.5-vl-tiny", 2)
    started = time.monotonic()
    model = prepare(shape, tmp_path_factory.getbasetemp(), device)
    record_property("model", {"shape": shape, "writing_seconds": time.monotonic() - started})
    settings = [f"model.name={model}", f"model.device={device}", "model.dtype=bfloat16", "agent.max_tokens=32"]
    settings += ["memory.kv_share=0"]  # or the pool would take memory that the run does not need
    settings += ["stages.rl.steps=1", f"stages.rl.tasks={tasks}", f"stages.rl.minibatch={tasks // 2}"]
    settings += [
        "stages.rl.algorithm.critic=head",
        "evaluation={episodes: 2, greedy: false, untrained: false, every: 0}",
    ]
    settings += ["envs=[{name: sokoban, options: {tile: 14}}]"] * (device == "cpu")
    recipe = load_recipe(name, settings)
    estimate = dry_run(recipe)["memory"]["learner"]["total"]
    if device == "cuda":
        if estimate > torch.cuda.get_device_properties(0).total_memory * 1.1:
            pytest.skip(f"needs about {estimate / 1e9:.0f} GB of GPU memory")
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    train(recipe, tmp_path)
    (row,) = train_rows(tmp_path)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else None
    record_property("step", row | {"estimate": estimate, "peak": peak})
    assert row["parity_gap_mean"] < 0.1 and row["grad_norm"] > 0 and not row["errors"]
    if device == "cuda":
        assert 0.4 < peak / estimate < 1.25


def test_sampling_at_the_shape_of_qwen2_5_vl_3b(tmp_path_factory, device, record_property):
    name, shape = (
        ("qwen2.5-vl-3b", sampling.SHAPES["cuda"])
        if device == "cuda"
        else ("qwen2.5-vl-tiny", sampling.Shape(2, 20, 4))
    )
    folder, rates = prepare(name, tmp_path_factory.getbasetemp(), device), {}
    for label in ("worldloop", "generate"):
        replies = getattr(sampling, label)(folder, shape, device, "bfloat16")
        replies(sampling.prompts_for(folder, replace(shape, prompts=2), 1))
        prompts, began = sampling.prompts_for(folder, shape, 0), time.monotonic()
        assert replies(prompts) == [shape.reply_tokens] * shape.prompts
        rates[label] = shape.prompts * shape.reply_tokens / (time.monotonic() - began)
        record_property(f"new tokens a second, {label}", rates[label])
    if device == "cuda":
        assert rates["worldloop"] > rates["generate"]


def test_a_model_in_four_bits_trains_with_the_8_bit_optimiser(network, device):
    pytest.importorskip("bitsandbytes")
    net = network("qwen2_5_vl", device=device, lora={"rank": 64}, quantization="4bit")
    trainer = learner(net, algorithm="grpo", optimizer="adamw_8bit")
    batch = credit(as_episodes(converse(sampler(net))), trainer)
    assert trainer.update(batch, 0)["parity_gap"] < 0.2
    assert torch.uint8 in {state["state1"].dtype for state in trainer.optimizer.state.values()}


def test_a_real_lack_of_memory_halves_the_budget(network, device, caplog):
    net = network("llama", device=device, dtype="float32")
    trainer, seeds = learner(net, algorithm="grpo", tokens=2**17), [0] * (256 if device == "cuda" else 4)
    episodes = as_episodes(converse(sampler(net), seeds=seeds, images=False, max_tokens=100, temperature=0.7))
    batch = credit(episodes, trainer)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    expected = gradient(trainer, batch, tokens=2**17).norm().item()
    assert expected > 0
    if device == "cpu":
        pytest.skip("the batch has a gradient, but only a GPU's memory can be capped")
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(peak / 2 / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert trainer.update(batch, 0)["grad_norm"] == pytest.approx(expected, rel=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of GPU memory; trying again" in caplog.text
