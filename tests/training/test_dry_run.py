import json
import shutil

import pytest
import torch

from tests.games import as_episodes, converse, credit, learner, sampler
from tests.quick_runs import quick
from tests.tiny_models import load
from worldloop import load_recipe
from worldloop.models.logprobs import micro_batches
from worldloop.training.batch import make_batch
from worldloop.training.memory_estimate import MemoryEstimate
from worldloop.training.preflight import dry_run

STATE = ("trained weights", "gradients", "optimiser state")


@pytest.fixture
def weightless(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder("qwen2_5_vl"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    return f"model={{name: {tmp_path / 'model'}, device: cpu}}"


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_the_estimate_has_the_bytes_that_a_real_learner_holds(weightless, network, lora):
    recipe = quick(weightless, f"model.lora={json.dumps(lora)}", "stages.rl.algorithm.critic=model")
    parts = dry_run(recipe)["memory"]["learner"]
    trainer = learner(net := network("qwen2_5_vl", lora=lora), algorithm={"critic": "model"})
    trainer.update(credit(as_episodes(converse(sampler(net))), trainer), 0)
    trained = [parameter for group in trainer.optimizer.param_groups for parameter in group["params"]]
    moments = sum(value.nbytes for state in trainer.optimizer.state.values() for value in state.values())
    assert parts["frozen weights"] == sum(p.nbytes for p in net.model.parameters() if not p.requires_grad)
    assert parts["trained weights"] == sum(p.nbytes for p in trained) - (64 + 1) * 4  # less the value head
    assert parts["optimiser state"] == pytest.approx(moments, rel=0.11)  # the critic's unused head has none


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(tiny_folder, lora):
    net, kept = load(tiny_folder("qwen2"), lora=lora), {}
    samples = make_batch(as_episodes(converse(sampler(net), [0], images=False, turns=1, max_tokens=60))).all_samples
    (micro,) = micro_batches(net, samples, 4096)
    weights = {parameter.untyped_storage().data_ptr() for parameter in net.model.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        hidden = micro.hidden(net)
    estimate = MemoryEstimate(quick(), net, "cpu", 1).activations(len(samples[0].tokens))
    assert hidden.requires_grad
    assert estimate == pytest.approx(sum(size for place, size in kept.items() if place not in weights), rel=0.3)


def test_ranks_share_the_state_out_and_workers_take_the_sampler_over(weightless):
    alone = dry_run(quick(weightless))["memory"]["learner"]
    four = dry_run(quick(weightless), ranks=4)["memory"]["learner"]
    apart = dry_run(quick(weightless, "cluster={learners: 4, shard_over: 2, workers: 3}"))["memory"]
    assert [four[part] for part in STATE] == [alone[part] // 4 for part in STATE]
    assert [apart["learner"][part] for part in STATE] == [alone[part] // 2 for part in STATE]
    assert (four["sampler's weights"], apart["learner"]["sampler's weights"]) == (alone["trained weights"], 0)
    assert apart["worker"]["KV cache"] == (65536 + 32768) * 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, size, bytes


@pytest.mark.parametrize("name", ["one-gpu", "eight-gpus", "many-machines"])
def test_the_gpu_recipes_can_be_checked_with_no_gpu_and_no_cluster(weightless, tmp_path, name):
    estimate = dry_run(load_recipe(name, [f"model.name={tmp_path / 'model'}"]))
    assert (estimate["device"], estimate["dtype"]) == ("cuda", "bfloat16")
    assert estimate["learners"] == {"one-gpu": 1, "eight-gpus": 8, "many-machines": 16}[name]
    assert estimate["ray"] == {"eight-gpus": {"CPU": 8, "GPU": 8}, "many-machines": {"CPU": 128, "GPU": 16}}.get(name)


def test_the_estimate_follows_the_length_of_real_episodes(weightless):
    def estimate(tile, turns):
        processor = "model.processor={size: {shortest_edge: 784, longest_edge: 2000000}}"
        env = f"envs=[{{name: frozenlake, max_turns: {turns}, options: {{tile: {tile}}}}}]"
        agent = "agent={context: history, max_tokens: 50}"
        return dry_run(quick(weightless, processor, env, agent, "memory.micro_batch_tokens=1024"), gpu_memory=80)

    small, large = estimate(28, 3), estimate(252, 15)
    # An image of 1,008 px has 36 by 36 tokens, and one of 112 px has 4 by 4. A turn's template adds under 30.
    instructions = small["longest_sequence"] - 3 * (16 + 50)
    assert 0 < large["longest_sequence"] - instructions - 15 * (36 * 36 + 50) < 12 * 30
    for part in ("activations", "attention"):
        assert large["memory"]["learner"][part] > 5 * small["memory"]["learner"].get(part, 0)


@pytest.fixture
def seven_billion(weightless, tmp_path):
    """The shape of Qwen2.5-VL-7B's text model."""
    config = json.loads((file := tmp_path / "model/config.json").read_text())
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    text |= {"num_key_value_heads": 4, "vocab_size": 152064, "layer_types": ["full_attention"] * 28}
    file.write_text(json.dumps(config | {"text_config": config["text_config"] | text}))
    return weightless


@pytest.mark.parametrize(("gibibytes", "needed"), [(24, "model.lora.rank=16"), (12, "model.quantization=4bit")])
def test_the_settings_that_it_suggests_fit_and_are_all_needed(seven_billion, gibibytes, needed):
    verdict = dry_run(quick(seven_billion), gpu_memory=gibibytes)["verdict"]
    assert not verdict["fits"] and verdict["needed"] > 7.6e9 * 16 and needed in verdict["settings"]
    assert ("model.quantization=4bit" in verdict["settings"]) == (gibibytes == 12)
    assert dry_run(quick(seven_billion, *verdict["settings"]), gpu_memory=gibibytes)["verdict"]["fits"]
    assert not dry_run(quick(seven_billion, *verdict["settings"][1:]), gpu_memory=gibibytes)["verdict"]["fits"]


def test_ranks_that_do_not_sample_share_frozen_weights_out_and_load_a_layer_at_a_time(seven_billion):
    settings = [seven_billion, "model.device=cuda", "model.lora.rank=16"]
    sampling, served = (dry_run(quick(*settings, *more), ranks=8) for more in ([], ["cluster.workers=1"]))
    frozen = sampling["memory"]["learner"]["frozen weights"]
    assert served["memory"]["learner"]["frozen weights"] == frozen // 8
    assert served["loading"] < frozen / 5 and frozen < sampling["loading"]


def test_a_vllm_on_the_same_gpu_counts_and_need_not_be_installed(seven_billion):
    settings = [seven_billion, "model.lora.rank=16", "memory.activation_checkpointing=true"]
    alone, shared = (dry_run(quick(*settings, f"cluster.start_vllm={on}"), gpu_memory=24) for on in ("false", "true"))
    assert alone["verdict"]["fits"] and not shared["verdict"]["fits"]
    assert shared["memory"]["learner"]["vLLM"] > shared["memory"]["learner"]["frozen weights"]


def test_the_estimate_of_four_bit_weights_is_what_bitsandbytes_holds(tiny_folder):
    recipe = quick(
        f"model={{name: {tiny_folder('qwen2')}, device: cpu, lora: {{rank: 2}}, quantization: 4bit}}",
        "envs=[{name: frozenlake, options: {view: text}}]",
    )
    weights = load(tiny_folder("qwen2"), lora={"rank": 2}, quantization="4bit").model.parameters()
    held = sum(
        w.nbytes + (w.quant_state.absmax.nbytes if hasattr(w, "quant_state") else 0)
        for w in weights
        if not w.requires_grad
    )
    assert dry_run(recipe)["memory"]["learner"]["frozen weights"] == pytest.approx(held, rel=0.001)


def test_the_command_gives_a_verdict(cli):
    _, fits, _ = cli("train", "demo", "--dry-run", "--gpu-memory", "24")
    _, never, _ = cli("train", "demo", "--dry-run", "--gpu-memory", "0.001")
    assert "It fits on a GPU of 24 GiB" in fits and "does not fit" in never and "No setting makes it fit" in never


def test_under_torchrun_the_first_rank_estimates_for_them_all(weightless, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "1")
    assert dry_run(quick(weightless)) == {}
    monkeypatch.setenv("RANK", "0")
    assert dry_run(quick(weightless))["learners"] == 4


def test_the_command_prints_a_table_and_writes_nothing(cli, tmp_path):
    code, out, _ = cli("train", "demo-sim", "--dry-run", "--out", tmp_path / "run")
    assert code == 0 and out.count("The recipe is valid") == 2 and "total" in out and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dry-run", "envs.0.options.size=1"], "size"),
        (["--dry-run", "--ranks", "3", "cluster.shard_over=2"], "must divide torchrun's 3 ranks"),
        (["--dry-run", "model.device=gpu"], 'there is no device "gpu"'),
        (["--gpu-memory", "24", "--out", "nowhere"], "--gpu-memory is for --dry-run"),
        (["--dry-run", "--gpu-memory", "0"], "above 0"),
        (["--ranks", "2", "--out", "nowhere"], "--ranks is for --dry-run"),
        ([], "give the run a folder with --out"),
    ],
)
def test_a_mistake_is_named(cli, arguments, message):
    code, _, err = cli("train", "demo", *arguments)
    assert code == 2 and message in err
