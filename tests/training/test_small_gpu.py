"""What lets a model train on a small GPU, and the other choices in loading and optimising it."""

import asyncio
import json
import math
import shutil

import peft
import pytest
import torch
import transformers

from tests.games import as_episodes, converse, credit, learner, sampler
from tests.quick_runs import LOTTERY, quick
from tests.tiny_models import load
from worldloop import UsageError, train
from worldloop.checkpoints import load_tensors
from worldloop.episode import Message, Observation, Reply
from worldloop.models.base import Request, Sampling
from worldloop.models.loading import export
from worldloop.models.logprobs import logprobs
from worldloop.runs.folder import RunFolder
from worldloop.training.batch import make_batch
from worldloop.training.preflight import dry_run

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def adapted_names(net):
    return {name.partition(".lora_")[0].rpartition(".")[2] for name in net.trainable()}


def test_target_modules_choose_the_layers_and_leave_a_frozen_tower_alone(network):
    net = network("nano", lora={"target_modules": ["q_proj", "mlp.down_proj"]}, freeze_vision=True)
    assert adapted_names(net) == {"q_proj", "down_proj"} and not any("vision" in name for name in net.trainable())
    net = network("nano", lora={"target_modules": ["layers.1.*"]}, freeze_vision=True)
    assert len(adapted_names(net)) == 7 and all(".layers.1." in name for name in net.trainable())
    with pytest.raises(UsageError, match=r'target_modules has "qproj".*did you mean "q_proj"'):
        network("llama", lora={"target_modules": ["qproj"]})


def test_experts_are_adapted_when_named_and_otherwise_there_is_a_warning(network, caplog, tmp_path):
    assert adapted_names(network("qwen3_moe", lora={})) == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert "leaves this model's experts alone" in caplog.text and "experts.gate_up_proj" in caplog.text
    net = network("qwen3_moe", lora={"rank": 2, "target_modules": ["experts.gate_up_proj", "experts.down_proj"]})
    trainer = learner(net, algorithm="grpo", lr=1e-2)
    batch = credit(as_episodes(converse(sampler(net), images=False)), trainer)
    assert trainer.update(batch, 0)["parity_gap"] < 1e-4 and all("experts" in name for name in net.trainable())
    trained = logprobs(net, batch.all_samples, 4096, 0.7)
    assert (trained - batch.sampled_logprobs).abs().max() > 1e-3
    export(net, tmp_path)
    torch.testing.assert_close(logprobs(load(tmp_path), batch.all_samples, 4096, 0.7), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen2", "qwen2_5_vl"])
def test_a_model_in_four_bits_trains_and_is_exported_as_it_was_trained(network, tiny_folder, tmp_path, name):
    net = network(name, lora={"rank": 4}, quantization="4bit")
    small = [name for name, weight in net.model.named_parameters() if weight.dtype == torch.uint8]
    assert len(small) == 2 * 7 and not any("visual" in name for name in small) and net.uses("tree_attention")
    trainer = learner(net, algorithm="grpo", lr=1e-2)
    batch = credit(as_episodes(converse(sampler(net), images=net.renderer.sees)), trainer)
    assert trainer.update(batch, 0)["parity_gap"] < 1e-4
    trained = logprobs(net, batch.all_samples, 4096, 0.7)
    assert (trained - batch.sampled_logprobs).abs().max() > 1e-2
    export(net, tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    settings = transformers.BitsAndBytesConfig(
        **json.loads((tmp_path / "adapter/quantization_config.json").read_text())
    )
    base = type(net.model).from_pretrained(tiny_folder(name), quantization_config=settings, dtype=torch.float32)
    assert [name for name, weight in base.named_parameters() if weight.dtype == torch.uint8] == [
        name.replace(".base_layer", "") for name in small
    ]
    torch.testing.assert_close(logprobs(load(tmp_path), batch.all_samples, 4096, 0.7), trained, atol=1e-4, rtol=0)


@pytest.mark.hub
def test_smollm2_in_four_bits_learns_and_its_adapter_loads_in_peft(tmp_path, record_property):
    net = load(
        SMOLLM, lora={"rank": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]}, quantization="4bit", fast=False
    )
    pairs = {"left": "Right", "right": "Left"}

    def prompt(word):
        return [Message("system", Observation("Play.")), Message("user", Observation(word))]

    def answers(model):
        rows = [torch.tensor([net.renderer.encode(prompt(word)).ids]) for word in pairs]
        return [net.renderer.tokenizer.decode(model(row).logits[0, -1].argmax()) for row in rows]

    replies = [[Reply(text, trace=net.renderer.demonstration(prompt(word), text))] for word, text in pairs.items()]
    trainer, batch = learner(net, kind="sft", lr=2e-3, group_size=1), make_batch(as_episodes(replies))
    assert answers(net.model) != list(pairs.values())
    losses = [trainer.update(batch, 0)["loss"]]
    while losses[-1] > 0.1 and len(losses) < 25:
        losses.append(trainer.update(batch, 0)["loss"])
    record_property("losses", losses)
    net.adapter.save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings, dtype=torch.float32)
    assert answers(loaded) == list(pairs.values())


def test_the_8_bit_optimiser_has_a_quarter_of_the_state_and_resumes(tmp_path):
    settings = [*LOTTERY, "stages.sft.steps=0", "stages.rl.optimizer=adamw_8bit", "model.nano.width=128"]
    train(quick(*settings), tmp_path / "whole")
    train(quick(*settings, "stages.rl.steps=2"), tmp_path / "parts")
    train(quick(*settings), tmp_path / "parts")
    whole, parts = (RunFolder(tmp_path / name).checkpoint(4) for name in ("whole", "parts"))
    weights, state = (load_tensors(whole / f"{name}.safetensors") for name in ("policy", "learner"))
    # The environment's threads can change which requests share a call, and so the last bits. A step moves 1e-3.
    resumed = load_tensors(parts / "policy.safetensors")
    assert torch.cat([(resumed[name] - weight).flatten() for name, weight in weights.items()]).abs().mean() < 5e-6
    moments = sum(tensor.nbytes for name, tensor in state.items() if name.endswith(("state1", "state2")))
    assert moments < 0.3 * 2 * sum(tensor.nbytes for tensor in weights.values())


def test_a_cosine_schedule_falls_to_nothing_unless_lr_decay_says_otherwise(network):
    net = network("llama")
    batch = make_batch(as_episodes(converse(sampler(net), seeds=[0], images=False)))
    for settings, floor in (({}, 0.0), ({"lr_decay": 0.9}, 0.1)):
        trainer = learner(net, kind="sft", steps=6, lr=1e-4, lr_schedule="cosine", **settings)
        shares = [floor + (1 - floor) * share for share in (1, 0.75, 0.5, (2 - math.sqrt(3)) / 4)]
        assert [trainer.update(batch, step)["lr"] / 1e-4 for step in (0, 2, 3, 5)] == pytest.approx(shares)


@pytest.mark.parametrize(("name", "fast"), [("llama", True), ("llama", False), ("qwen3_5", True)])
def test_a_reply_ends_with_its_stop_string_and_is_not_counted_as_cut(network, name, fast):
    net = network(name, fast=fast)
    net.renderer.stop_ids = frozenset()

    def reply(*stop):
        request = Request([Message("user", Observation("Hi"))], Sampling(60, stop=stop), seed=1)
        return asyncio.run(sampler(net).generate(request))

    whole = reply()
    end = next(i for i in range(8, 60) if (stop := net.renderer.decode(whole.trace.ids[i - 2 : i])).isascii())
    stopped = reply("never written", stop)
    assert whole.cut and not stopped.cut and stopped.trace.ids == whole.trace.ids[:end] and stopped.text.endswith(stop)


def test_a_models_own_code_runs_only_when_asked_for(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    shutil.copytree(tiny_folder("llama"), folder := tmp_path / "own")
    (folder / "own.py").write_text(
        f"import pathlib\nimport transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(UsageError, match=r"set model\.trust_remote_code=true"):
        load(folder)
    assert not (tmp_path / "ran").exists()
    assert type(load(folder, trust_remote_code=True).model).__name__ == "Model" and (tmp_path / "ran").exists()


def test_a_revision_chooses_the_files_and_is_named_in_the_adapter(tiny_folder, tmp_path, monkeypatch):
    """The hub's own client reads its cache, with no network."""
    cached = tmp_path / "models--someone--tiny"
    (cached / "refs").mkdir(parents=True)
    for branch, name, commit in (("main", "llama", "a" * 40), ("v2", "qwen2", "b" * 40)):
        shutil.copytree(tiny_folder(name), cached / "snapshots" / commit)
        (cached / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load("someone/tiny", fast=False).config.model_type == "llama"
    export(load("someone/tiny", revision="v2", lora={}, fast=False), tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "qwen2"
    assert json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())["revision"] == "v2"
    with pytest.raises(UsageError, match='at the revision "v3"'):
        load("someone/tiny", revision="v3")
    with pytest.raises(UsageError, match="revision is for a model on the hub"):
        load(tiny_folder("llama"), revision="v2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.quantization=4bit"], "add an adapter"),
        (["model.quantization=4bit", "model.lora.rank=2", "cluster.start_vllm=true"], "other weights than the 4-bit"),
        (["stages.rl.optimizer=adamw_8bit", "cluster.learners=2"], "cannot be sharded"),
        (["agent.stop=['']"], "each stop string has 1 to 64"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        dry_run(quick(*settings))
