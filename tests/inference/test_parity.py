"""The sampler, the learner's fast path and its plain path against each other, and against bare transformers."""

import pytest
import torch

from tests.games import as_episodes, converse, credit, gradient, learner, load_weights, noise, sampler, watch
from worldloop.episode import Message, Observation, Tokens
from worldloop.models.logprobs import logprobs
from worldloop.models.policy_model import FAST_PATH, NEED_TREE_ATTENTION
from worldloop.models.shared_prefix import plain_inputs
from worldloop.training.batch import make_batch, samples_of

SMOLVLM = pytest.param("smolvlm", marks=pytest.mark.hub)
VISION = ["nano", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "internvl", SMOLVLM]
NO_TREE = FAST_PATH - NEED_TREE_ATTENTION | {"episode_cache"}


def gap(network, batch, temperature=0.7, tokens=4096):
    return (logprobs(network, batch.all_samples, tokens, temperature) - batch.sampled_logprobs).abs().max().item()


def talk(model, **settings):
    return as_episodes(converse(model, images=model.policy.renderer.sees, **settings))


@pytest.mark.parametrize("name", [*VISION, "llama", "gpt2", "mistral", "qwen2", "qwen3"])
def test_sampler_and_learner_agree_before_and_after_an_update(network, name, record_property):
    net = network(name, **({} if name == "smolvlm" else {"freeze_vision": False}))
    assert net.capabilities == (NO_TREE if name == "qwen3_5" else FAST_PATH)
    model, trainer = sampler(net), learner(net, algorithm="grpo", lr=3e-4)
    before = credit(talk(model), trainer)
    assert len({len(sample.tokens) for sample in before.all_samples}) > 1
    assert all(len(sample.tokens.image_spans) == 2 * net.renderer.sees for sample in before.all_samples)
    gaps = [trainer.update(before, 0)["parity_gap"]]
    assert gap(net, before) > 1e-2, "the update must move the policy for the second half to mean anything"

    load_weights(model, 1)
    after = make_batch(talk(model))
    gaps.append(gap(net, after))
    net.enable(())
    gaps.append(gap(net, after))
    record_property("largest_gap", max(gaps))
    assert max(gaps) < 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("nano", {"freeze_vision": False}),
        ("nano", {"lora": {"rank": 4}}),
        ("qwen2_5_vl", {"freeze_vision": False}),
        ("qwen3_vl", {"freeze_vision": False}),
        ("qwen3_vl", {}),
        ("gemma3", {"freeze_vision": False}),
        ("gemma4", {}),
        ("internvl", {"freeze_vision": False}),
        ("mistral", {}),
        ("qwen2", {"lora": {"rank": 4}}),
        ("qwen3", {}),
        ("gpt2", {"lora": {"rank": 4}}),
        pytest.param("smolvlm", {}, marks=pytest.mark.hub),
    ],
)
def test_the_fast_paths_gradient_is_the_plain_paths(network, name, settings, record_property):
    net = network(name, **settings)
    trainer = learner(net, algorithm={"name": "bi_level_ppo", "entropy": 0.01})
    torch.nn.init.normal_(trainer.critic.head.weight, std=0.02, generator=torch.Generator().manual_seed(0))
    batch = credit(talk(sampler(net)), trainer)
    assert net.uses("tree_attention")
    fast = gradient(trainer, batch)
    net.enable(())
    plain = gradient(trainer, batch)
    record_property("relative_difference", difference := ((fast - plain).norm() / plain.norm()).item())
    assert plain.norm() > 1e-2
    assert difference < 1e-4


@pytest.mark.parametrize("name", ["nano", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "internvl"])
def test_batched_and_packed_rows_equal_each_row_alone_in_bare_transformers(network, name):
    net = network(name)
    batch = make_batch(talk(sampler(net)))
    allowed = [i for i in range(len(net.renderer.tokenizer)) if i not in net.renderer.media_ids]
    alone = []
    enabled = net.capabilities
    net.enable(())
    for sample in batch.all_samples:
        with torch.no_grad():
            logits = net.model(**plain_inputs(net, [sample.tokens], "right")).logits[0] / 0.7
        alone += [logits[t - 1, sample.tokens.ids[t]] - logits[t - 1, allowed].logsumexp(0) for t in sample.targets]
    for capabilities in (enabled, ()):
        net.enable(capabilities)
        torch.testing.assert_close(logprobs(net, batch.all_samples, 4096, 0.7), torch.stack(alone), atol=1e-4, rtol=0)


def test_a_recurrent_model_loses_tree_attention_alone_and_encodes_each_image_once(network, caplog):
    net = network("qwen3_5")
    assert not net.uses("tree_attention") and net.uses("chunked_logits")
    assert "tree_attention is off" in caplog.text and "linear_attention" in caplog.text
    encoded = watch(net.model.model.visual.patch_embed, len)
    batch = make_batch(talk(sampler(net)))
    assert gap(net, batch) < 1e-4
    assert len(encoded) == len({span for sample in batch.all_samples for span in sample.tokens.image_spans})


def test_a_model_that_scales_its_logits_keeps_the_rest_of_the_fast_path(network, caplog):
    net = network("granite")
    assert net.capabilities == FAST_PATH - {"chunked_logits"} and "chunked_logits is off" in caplog.text
    batch = make_batch(talk(sampler(net)))
    net.enable(())
    assert gap(net, batch) < 1e-4


def test_the_start_up_check_catches_a_fast_path_that_is_wrong(network, caplog, monkeypatch):
    monkeypatch.setattr("worldloop.models.attention._additive", lambda hidden, dtype: (0 * hidden).to(dtype))
    assert network("nano").capabilities == NO_TREE
    assert "log-probabilities differ" in caplog.text


@pytest.mark.parametrize("sampling", [{"temperature": 0.6}, {"top_k": 2}, {"top_p": 0.3}])
def test_with_no_update_every_ratio_is_one(network, sampling):
    net = network()
    batch = make_batch(talk(sampler(net), **sampling))
    assert gap(net, batch, sampling.get("temperature", 0.7)) < 1e-5


@pytest.mark.parametrize("fast", [True, False])
def test_an_image_token_is_never_sampled(network, fast):
    net = network("qwen2_5_vl", fast=fast)
    head = net.model.get_output_embeddings()
    head.bias = torch.nn.Parameter(torch.zeros(head.out_features))
    head.bias.data[[net.renderer.image_id, -1]] = 50.0
    batch = make_batch(talk(sampler(net)))
    sampled = {sample.tokens.ids[t] for sample in batch.all_samples for t in sample.targets}
    assert not sampled & {net.renderer.image_id, head.out_features - 1}
    assert gap(net, batch) < 1e-4


@pytest.mark.parametrize("fast", [True, False])
def test_the_same_ids_with_another_image_score_differently(network, fast):
    net = network(fast=fast)
    traces = [net.renderer.demonstration([Message("user", Observation(noise(seed)))], "the lake") for seed in (1, 2)]
    assert traces[0].tokens.ids == traces[1].tokens.ids
    one, other = logprobs(net, [samples_of([trace])[0] for trace in traces], 4096, 1.0).chunk(2)
    assert (one - other).abs().max() > 1e-3


@pytest.mark.parametrize("freeze_vision", [True, False])
def test_no_cache_outlives_the_weights(network, freeze_vision):
    net = network(freeze_vision=freeze_vision)
    model, trainer = sampler(net), learner(net, algorithm="grpo", lr=1e-2)
    trainer.update(credit(talk(model), trainer), 0)
    load_weights(model, 1)
    fresh = network(freeze_vision=freeze_vision)
    fresh.model.load_state_dict(net.model.state_dict())
    torch.testing.assert_close(
        make_batch(talk(model)).sampled_logprobs, make_batch(talk(sampler(fresh))).sampled_logprobs
    )


def test_the_critic_does_not_see_the_token_that_it_values(network):
    net = network()
    trainer = learner(net)
    torch.nn.init.normal_(trainer.critic.head.weight)
    (sample,) = make_batch(talk(sampler(net), seeds=[1])).all_samples
    ids = list(sample.tokens.ids)
    ids[sample.targets[2]] = 5 + (ids[sample.targets[2]] == 5)
    changed = type(sample)(Tokens(tuple(ids), sample.tokens.image_spans), sample.targets)
    before, after = trainer.values([sample]), trainer.values([changed])
    torch.testing.assert_close(before[:3], after[:3])
    assert abs(before[3] - after[3]) > 1e-3
