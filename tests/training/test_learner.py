import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.games import (
    Doors,
    as_episodes,
    converse,
    credit,
    gradient,
    learner,
    load_weights,
    run_episodes,
    sampler,
    spec,
    watch,
)
from worldloop import RunError
from worldloop.models.attention import AttentionMetadata
from worldloop.models.logprobs import logprobs, micro_batches
from worldloop.recipes.schema import MemorySettings
from worldloop.training.batch import make_batch
from worldloop.training.learner import useful_tokens


def talk(net, **settings):
    return as_episodes(converse(sampler(net), images=net.renderer.sees, **settings))


def weights(net):
    return torch.cat([value.flatten() for value in net.snapshot().values()])


@pytest.mark.parametrize(
    "algorithm", ["grpo", "ppo", "turn_ppo", {"critic": "model", "kl": 0.1, "kl_in": "loss", "average": "episode"}]
)
def test_the_token_budget_never_changes_the_gradient(network, algorithm):
    net = network(freeze_vision=False)
    trainer = learner(net, algorithm=algorithm)
    batch = credit(talk(net), trainer)
    whole = gradient(trainer, batch)
    assert whole.norm() > 0.01
    torch.testing.assert_close(gradient(trainer, batch, tokens=1), whole, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("without", [[], ["lean_layers"]])
@pytest.mark.parametrize("tokens", [4096, 1])
def test_activation_checkpointing_recomputes_and_keeps_the_gradient(network, without, tokens):
    found = []
    for on in (False, True):
        net = network("qwen3_vl", memory=MemorySettings(activation_checkpointing=on), lora={"rank": 2}, without=without)
        trainer = learner(net, algorithm="grpo")
        batch = credit(talk(net), trainer)
        with mock.patch.object(
            AttentionMetadata, "attend", autospec=True, side_effect=AttentionMetadata.attend
        ) as attend:
            vector = gradient(trainer, batch, tokens)
        first_layer = attend.call_args_list[0].args[1]
        found.append((vector, sum(call.args[1] is first_layer for call in attend.call_args_list)))
        assert net.uses("tree_attention")
    torch.testing.assert_close(found[0][0], found[1][0])
    assert found[1][1] == 2 * found[0][1]


def test_the_sampler_gives_the_value_heads_values_and_saves_their_pass(network):
    net = network()
    trainer, model = learner(net), sampler(net)
    torch.nn.init.normal_(trainer.critic.head.weight, std=0.1)
    load_weights(model, 0, trainer.value_head)
    episodes = as_episodes(converse(model))
    calls = watch(net.model.get_input_embeddings(), torch.numel)
    batch = credit(episodes, trainer)
    assert calls == [] and batch.old_values.std() > 0.1
    torch.testing.assert_close(batch.old_values, trainer.values(batch.all_samples), atol=1e-5, rtol=0)


def test_imitation_is_the_mean_negative_log_likelihood_of_reply_tokens(network):
    net = network()
    batch = make_batch(talk(net, temperature=1.0))
    loss = learner(net, kind="sft").update(batch, 0)["loss"]
    assert loss == pytest.approx(-batch.sampled_logprobs.mean().item(), abs=1e-5)


@pytest.mark.parametrize("context", ["history", "turn"])
@pytest.mark.parametrize(
    ("algorithm", "first", "second"),
    [
        ({"name": "bi_level_ppo", "gamma_turn": 0.5}, 1 + 0.5 * 4, 4),
        ({"name": "turn_ppo", "gamma_turn": 0.5}, 1 + 0.5 * 4, 4),
        ({"name": "ppo"}, 5, 4),
        ({"name": "ppo", "reward_at": "episode"}, 5, 5),
    ],
)
def test_credit_crosses_turns_in_both_context_modes(network, context, algorithm, first, second):
    net = network()
    (episode,) = run_episodes(sampler(net), replace(spec(Doors), max_turns=2), context=context, max_tokens=3)
    turns = tuple(replace(turn, rewards={"task": paid}) for turn, paid in zip(episode.turns, (1, 4), strict=True))
    batch = credit([replace(episode, turns=turns)], learner(net, algorithm={**algorithm, "whiten": False}))
    assert len(batch.all_samples) == (1 if context == "history" else 2)
    assert batch.advantages.tolist() == [first] * 3 + [second] * 3


@pytest.mark.parametrize(("truncate", "expected"), [(True, 1 + 0.5 * 3), (False, 1)])
def test_only_a_truncated_episode_is_bootstrapped(network, truncate, expected):
    net = network()
    model = sampler(net)

    class Answering:
        async def generate(self, request):
            return replace(await model.generate(request), text="<answer>Right</answer>")

    episodes = run_episodes(Answering(), spec(Doors, truncate=truncate), lookahead=True, max_tokens=2)
    trainer = learner(net, algorithm={"gamma_turn": 0.5})
    trainer.critic.head.bias.data.fill_(3)
    assert credit(episodes, trainer).returns.tolist() == [expected] * 2


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4}}])
@pytest.mark.parametrize("name", ["ppo", "turn_ppo"])
def test_the_kl_is_to_the_policy_at_the_start_of_the_stage(network, settings, name):
    net = network(**settings)
    learner(net, kind="sft", lr=1e-2).update(make_batch(talk(net)), 0)
    start = network(**settings)
    start.model.load_state_dict(net.model.state_dict())
    trainer = learner(net, algorithm={"name": name, "kl": 0.5, "gamma_turn": 1.0, "whiten": False}, lr=1e-2)
    assert trainer.update(credit(talk(net), trainer), 0)["kl"] < 1e-8

    (episode,) = talk(net, seeds=[1])
    batch = credit([episode], trainer)
    kl = (batch.sampled_logprobs - logprobs(start, batch.all_samples, 4096, 0.7)).sum().item()
    assert abs(kl) > 0.05
    assert batch.returns[0].item() == pytest.approx(episode.reward - 0.5 * kl, abs=1e-4)


@pytest.mark.parametrize("critic", ["head", "model"])
def test_the_critic_learns_and_a_second_model_leaves_the_policy_alone(network, critic):
    net = network()
    trainer = learner(net, algorithm={"critic": critic, "value_clip": 10.0}, lr=3e-3)
    batch = credit(talk(net, seeds=range(3)), trainer)
    batch, before = replace(batch, advantages=0 * batch.advantages), weights(net)
    losses = [trainer.update(batch, 0)["value_loss"] for _ in range(25)]
    assert losses[-1] < losses[0] / 4
    assert torch.equal(weights(net), before) == (critic == "model")


@pytest.mark.parametrize(
    ("critic", "rates", "expected"),
    [
        ("head", {"lr": 1e-6}, None),
        ("head", {"lr": 0.02}, 0.02),
        ("head", {"lr": 1e-6, "critic_lr": 1e-5}, 1e-5),
        ("model", {"lr": 1e-6}, 1e-6),
    ],
)
def test_a_value_heads_default_rate_follows_its_width_and_a_second_models_does_not(network, critic, rates, expected):
    net = network()
    trainer = learner(net, algorithm={"critic": critic}, **rates)
    trainer.update(credit(talk(net), trainer), 0)
    moved = trainer.critic.head.weight.abs()  # It starts at 0, and Adam's first step is its rate.
    assert moved.max().item() == pytest.approx(expected or 0.1 / moved.numel(), rel=0.01)


def test_the_output_layer_can_have_a_learning_rate_of_its_own(network):
    net = network()
    batch, before = make_batch(talk(net)), net.snapshot()
    learner(net, kind="sft", lr=1e-4, output_lr=1e-2).update(batch, 0)
    moved = {name: (value - before[name]).abs().max().item() for name, value in net.snapshot().items()}
    assert moved.pop("lm_head.weight") == pytest.approx(1e-2, rel=0.01)  # Adam's first step is its rate
    assert max(moved.values()) == pytest.approx(1e-4, rel=0.01)


def test_small_updates_survive_bfloat16(network):
    moved = {}
    for dtype in ("float32", "bfloat16"):
        net = network("gpt2", dtype=dtype)
        batch = make_batch(talk(network("gpt2"), seeds=[0], max_tokens=2))
        trainer, before = learner(net, kind="sft", lr=1e-6), weights(net)
        for _ in range(100):
            trainer.update(batch, 0)
        moved[dtype] = weights(net) - before
        assert {value.dtype for state in trainer.optimizer.state.values() for value in state.values()} == {
            torch.float32
        }
    assert moved["float32"].abs().quantile(0.9) == pytest.approx(100 * 1e-6, rel=0.1)
    assert (moved["bfloat16"] - moved["float32"]).norm() < 0.2 * moved["float32"].norm()


def test_running_out_of_memory_in_mid_step_halves_the_budget_and_gives_the_same_gradient(network, caplog):
    net = network()
    trainer = learner(net, algorithm="grpo", tokens=256)
    batch = credit(talk(net, seeds=range(6)), trainer)
    expected, calls = gradient(trainer, batch).norm().item(), []

    def fail_the_second_call(*_):
        calls.append(1)
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    net.model.register_forward_pre_hook(fail_the_second_call)
    assert trainer.update(batch, 0)["grad_norm"] == pytest.approx(expected, rel=1e-4)
    assert "trying again with memory.micro_batch_tokens=128" in caplog.text


def test_a_non_finite_loss_changes_no_weight(network):
    net = network()
    trainer, before = learner(net), weights(net)
    batch = credit(talk(net), trainer)
    with pytest.raises(RunError, match="not finite"):
        trainer.update(replace(batch, advantages=batch.advantages * math.inf), 0)
    assert torch.equal(weights(net), before)


def test_a_gap_from_the_sampler_is_logged_and_warned_of(network, caplog):
    net = network()
    trainer = learner(net)
    batch = credit(talk(net), trainer)
    assert trainer.update(replace(batch, sampled_logprobs=batch.sampled_logprobs + 0.1), 0)[
        "parity_gap"
    ] == pytest.approx(0.1, abs=1e-4)
    assert "from the sampler's" in caplog.text


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5"])
def test_lora_trains_in_float32_over_a_bfloat16_model(network, name):
    net = network(name, dtype="bfloat16", lora={"rank": 2}, memory=MemorySettings(activation_checkpointing=True))
    trainer, before = learner(net, algorithm={"critic": "model", "kl": 0.01}), weights(net)
    metrics = trainer.update(credit(talk(net, seeds=(0, 1)), trainer), 0)
    assert net.uses("tree_attention") == (name != "qwen3_5") and metrics["parity_gap_mean"] < 0.05
    assert before.dtype == torch.float32 and not torch.equal(weights(net), before)
    assert net.model.get_input_embeddings().weight.dtype == torch.bfloat16


@pytest.mark.parametrize("tokens", [4096, 1])
def test_gspo_has_the_gradient_of_its_formula(network, tokens):
    net = network("llama")
    trainer = learner(net, algorithm="gspo")
    episodes = talk(net, turns=1)
    batch = credit(episodes, trainer)
    # Ratios inside, above and below the clip range, under advantages of both signs.
    shifts, advantages = torch.tensor([1e-4, -0.1, 0.1, 0.1]), torch.tensor([1.0, 2.0, -1.0, 0.5])
    wobble = torch.cat([torch.linspace(-1, 1, n) * (n > 1) for n in batch.episodes.bincount().tolist()])
    old = batch.sampled_logprobs + shifts[batch.episodes] + wobble
    batch = replace(batch, sampled_logprobs=old, old_logprobs=old, advantages=advantages[batch.episodes])
    found = gradient(trainer, batch, tokens)

    net.enable(())
    trainer.optimizer.zero_grad()
    for index, (sample,) in enumerate(batch.samples):
        (micro,) = micro_batches(net, [sample], 4096)
        ratio = (micro.score(net, 0.7)[0] - old[batch.episodes == index]).mean().exp()
        (-min(ratio * advantages[index], ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantages[index]) / 4).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in net.trainable().values()])
    assert expected.norm() > 0.01
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("width", "layers", "kind", "expected"), [(576, 30, "cpu", 512), (96, 3, "cpu", 4096), (576, 30, "cuda", 4096)]
)
def test_on_a_cpu_a_large_model_gets_small_micro_batches(width, layers, kind, expected):
    config = SimpleNamespace(hidden_size=width, num_hidden_layers=layers)
    assert (useful_tokens(4096, config, kind), useful_tokens(100, config, kind)) == (expected, 100)
