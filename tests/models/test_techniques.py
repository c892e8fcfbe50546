"""Each technique of the fast path saves what it claims to, and changes no result."""

from typing import get_args

import peft
import pytest
import torch
import transformers

from tests.games import as_episodes, converse, credit, gradient, learner, load_weights, logit_rows, sampler, watch
from tests.tiny_models import load
from worldloop.models.fused_layers import PackedWeights
from worldloop.models.loading import export
from worldloop.models.policy_model import FAST_PATH
from worldloop.recipes.schema import Technique

needs_fbgemm = pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs an x86 CPU")


def adapted(network, name="qwen2", **settings):
    """With an adapter that does something, which a new one does not."""
    net, generator = network(name, lora={"rank": 4}, **settings), torch.Generator().manual_seed(0)
    for parameter in net.trainable().values():
        torch.nn.init.normal_(parameter, std=0.03, generator=generator)
    return net


def step(net, algorithm="grpo", tokens=100):
    trainer = learner(net, algorithm=algorithm)
    batch = credit(as_episodes(converse(sampler(net), seeds=(0, 0, 0, 1), images=net.renderer.sees)), trainer)
    return batch, gradient(trainer, batch, tokens)


@pytest.mark.parametrize("without", [[], *([name] for name in get_args(Technique) if name in FAST_PATH)], ids=str)
def test_the_plain_paths_tokens_and_gradient_come_out_with_any_technique_off(network, without):
    net = adapted(network, without=without)
    assert net.capabilities == FAST_PATH - set(without)
    (batch, vector), (plain_batch, plain_vector) = step(net), step(adapted(network, fast=False))
    assert [sample.tokens for sample in batch.all_samples] == [sample.tokens for sample in plain_batch.all_samples]
    torch.testing.assert_close(batch.sampled_logprobs, plain_batch.sampled_logprobs, atol=1e-5, rtol=0)
    assert (vector - plain_vector).norm() < 1e-5 * plain_vector.norm()


@pytest.mark.parametrize("technique", ["kv_reuse", "shared_prompts", "shared_prefixes"])
def test_turning_a_way_of_sharing_off_computes_more_tokens(network, technique):
    totals = []
    for without in ([], [technique]):
        net = network("llama", without=without)
        embedded = watch(net.model.get_input_embeddings(), torch.numel)
        step(net)
        totals.append(sum(embedded))
    assert totals[1] > totals[0] + 50


@pytest.mark.parametrize("entropy", [0.0, 0.1])
@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4}}])
def test_logits_in_chunks_give_the_same_losses_and_gradient(network, monkeypatch, settings, entropy):
    net = network("llama", **settings)
    trainer = learner(net, algorithm={"name": "grpo", "entropy": entropy})
    batch = credit(as_episodes(converse(sampler(net), images=False)), trainer)
    monkeypatch.setattr("worldloop.models.logprobs.CHUNK_LOGITS", {"cpu": 5 * len(net.head.weight)})
    rows = logit_rows(net)
    chunked = gradient(trainer, batch), trainer.backward(batch, 4096)[0]
    assert max(rows) == 5
    net.enable(())
    torch.testing.assert_close(chunked[0], gradient(trainer, batch), atol=1e-6, rtol=1e-4)
    assert chunked[1] == pytest.approx(trainer.backward(batch, 4096)[0], abs=1e-5)


@needs_fbgemm
@pytest.mark.parametrize(
    ("dtype", "largest", "trained", "packed"),
    [
        (torch.bfloat16, 1.0, False, True),
        (torch.float32, 1.0, False, False),
        (torch.bfloat16, 2.0**17, False, False),
        (torch.bfloat16, 1.0, True, False),
    ],
)
def test_only_frozen_weights_that_float16_holds_are_packed(dtype, largest, trained, packed):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(64, 48).to(dtype).float().requires_grad_(trained), torch.randn(5, 64)
    layer.weight.data[0, 0] = largest
    product, expected = PackedWeights().product([layer]), layer(inputs)
    torch.testing.assert_close(product(inputs)[0], expected)
    layer.weight.data.zero_()
    assert torch.allclose(product(inputs)[0], expected, atol=1e-5) == packed, "only a packed product has its own copy"


def test_in_bfloat16_the_sampler_keeps_an_adapters_output_that_is_smaller_than_the_rounding():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["0"])
    layer = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(64, 512, False).bfloat16()))[0]
    down, up = layer.lora_A["default"].weight, torch.nn.init.normal_(layer.lora_B["default"].weight, std=2e-4)
    inputs = torch.randn(512, 64).bfloat16()
    with torch.no_grad():
        base, added = inputs.float() @ layer.weight.float().T, inputs.float() @ down.float().T @ up.float().T
        (output,) = PackedWeights(torch.bfloat16).product([layer])(inputs)
    assert added.abs().mean() < base.abs().mean() / 2**10
    kept = ((output - base) * added).sum() / added.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.05)


@needs_fbgemm
def test_packed_weights_follow_the_adapter_from_version_to_version(network):
    net = adapted(network)
    model, trainer = sampler(net), learner(net, algorithm="grpo", lr=1e-2)
    for version in range(2):
        load_weights(model, version)
        with torch.profiler.profile() as profile:
            episodes = as_episodes(converse(model, seeds=(0, 1), images=False))
        assert "quantized::linear_dynamic_fp16" in {event.name for event in profile.events()}
        assert trainer.update(credit(episodes, trainer), 0)["parity_gap"] < 1e-5


def test_lean_layers_save_fewer_activations(network):
    def saved_bytes(without):
        net, storages = adapted(network, "llama", without=without), {}
        trainer = learner(net, algorithm="grpo")
        batch = credit(as_episodes(converse(sampler(net), images=False)), trainer)

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            gradient(trainer, batch)
        return sum(storages.values())

    assert saved_bytes([]) < 0.9 * saved_bytes(["lean_layers"])


@pytest.mark.parametrize(("saved_in", "smaller"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_compact_tower_gives_the_same_bits_and_is_exported_whole(tiny_folder, tmp_path, saved_in, smaller):
    original = transformers.AutoModelForImageTextToText.from_pretrained(tiny_folder("qwen2_5_vl"), dtype=saved_in)
    original.save_pretrained(tmp_path / "base")
    transformers.AutoProcessor.from_pretrained(tiny_folder("qwen2_5_vl")).save_pretrained(tmp_path / "base")
    compact, wide = (load(tmp_path / "base", without=without) for without in ([], ["compact_tower"]))
    sizes = [sum(parameter.nbytes for parameter in net.model.parameters()) for net in (compact, wide)]
    assert (sizes[0] < sizes[1]) == smaller
    assert torch.equal(step(compact)[1], step(wide)[1])
    export(compact, tmp_path / "out")
    exported = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), original.float().state_dict(), rtol=0, atol=0)
