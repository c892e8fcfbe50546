"""What each family of models gets, on tiny models of the real architectures."""

from pathlib import Path

import pytest
import torch

from tests.games import as_episodes, converse, credit, gradient, learner, noise, prefixes, sampler, watch
from tests.tiny_models import load
from worldloop.episode import Message, Observation
from worldloop.models.attention import AttentionMetadata
from worldloop.models.fused_layers import known_layers
from worldloop.models.logprobs import logprobs
from worldloop.models.policy_model import FAST_PATH
from worldloop.models.shared_prefix import Span, encoded_images, lay_out
from worldloop.recipes.schema import MemorySettings
from worldloop.training.batch import make_batch

FAMILIES = {
    "llama": "Llama, SmolLM2",
    "mistral": "Mistral, with a sliding window",
    "qwen2": "Qwen2, Qwen2.5",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3 MoE",
    "granite": "Granite",
    "gpt2": "GPT-2",
    "gpt_oss": "gpt-oss",
    "nano": "SmolVLM, `nano`",
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_5": "Qwen3.5",
    "gemma3": "Gemma 3",
    "gemma4": "Gemma 4",
    "internvl": "InternVL",
}


def test_the_table_in_the_docs_is_what_the_start_up_check_finds(network):
    rows = [
        "| Family | State kept between turns | Shared prefixes | Image cache | Chunked logits | Lean layers |",
        "|---|---|---|---|---|---|",
    ]
    for name, family in FAMILIES.items():
        net = network(name)
        gets = [
            net.uses("kv_reuse") or net.uses("episode_cache"),
            net.uses("shared_prefixes"),
            net.uses("image_cache") if net.renderer.sees else None,
            net.uses("chunked_logits"),
            net.uses("lean_layers") and bool(known_layers(net.model.get_decoder())),
        ]
        rows.append(f"| {family} | {' | '.join({True: 'yes', False: 'no', None: '-'}[one] for one in gets)} |")
    table = "\n".join(rows)
    assert table in (Path(__file__).parents[2] / "docs/models.md").read_text(), f"docs/models.md needs:\n{table}"


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "gemma4", "gpt_oss"])
def test_over_five_turns_no_earlier_token_is_computed_again(network, name, record_property):
    net = network(name)
    net.renderer.stop_ids = frozenset([net.renderer.end_id, *range(30)])  # Replies end at different steps.
    computed = watch(net.model.get_input_embeddings(), torch.numel)
    conversations = converse(engine := sampler(net), seeds=(0, 0, 1, 2), images=net.renderer.sees, turns=5)
    fed = [replies[-1].trace.tokens.ids[:-1] for replies in conversations]
    # The first two conversations have one prompt.
    assert len(prefixes(fed)) <= sum(computed) <= sum(map(len, fed)) - len(conversations[0][0].trace.context)
    assert engine.computed_tokens == sum(computed)
    batch = make_batch(as_episodes(conversations))
    net.enable(())
    record_property(
        "gap", gap := (logprobs(net, batch.all_samples, 4096, 0.7) - batch.sampled_logprobs).abs().max().item()
    )
    assert gap < 1e-4


@pytest.mark.parametrize(("name", "memory"), [("qwen3_5", {"cache_tokens": 1}), ("gemma3", {"sample_tokens": 48})])
def test_a_budget_that_drops_states_or_would_split_an_image_changes_nothing(network, name, memory):
    net = network(name)
    found, expected = (make_batch(as_episodes(converse(sampler(net, **budget)))) for budget in (memory, {}))
    torch.testing.assert_close(found.sampled_logprobs, expected.sampled_logprobs, atol=1e-4, rtol=0)


def test_gemmas_images_matter_in_both_directions_and_the_check_would_notice(network, monkeypatch, caplog):
    monkeypatch.setattr("worldloop.models.policy_model._two_way", lambda _: None)
    assert not network("gemma3").uses("tree_attention") and "log-probabilities differ" in caplog.text


def test_a_window_that_only_a_mask_applies_turns_tree_attention_off(network, monkeypatch, caplog):
    attend = AttentionMetadata.attend
    monkeypatch.setattr(AttentionMetadata, "attend", lambda *arguments: attend(*arguments[:6]))
    assert network("mistral").capabilities & FAST_PATH == {
        "image_cache",
        "chunked_logits",
        "compact_tower",
        "kept_memory",
    }
    assert "only a mask makes its attention slide" in caplog.text


@pytest.mark.parametrize("name", ["qwen2_5_vl", "nano"])
def test_a_trained_tower_is_checkpointed(tiny_folder, name):
    def run(checkpointing):
        net = load(tiny_folder(name), MemorySettings(activation_checkpointing=checkpointing), freeze_vision=False)
        tokens, kept = net.renderer.encode([Message("user", Observation(noise(0, 128, 128)))]), {}
        weights = {weight.data_ptr() for weight in net.model.parameters()}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            features = encoded_images(net, [Span(lay_out(net, tokens), 0, len(tokens))])
        trainer = learner(net, algorithm="grpo")
        vector = gradient(trainer, credit(as_episodes(converse(sampler(net))), trainer))
        assert features and not any(module.training for module in net.model.modules())
        return sum(size for place, size in kept.items() if place not in weights), vector

    (kept, vector), (all_kept, expected) = run(True), run(False)
    assert kept < 0.75 * all_kept
    torch.testing.assert_close(vector, expected)
