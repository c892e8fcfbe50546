"""The KL that is summed over the reference's likeliest tokens, against the sum over the whole vocabulary."""

import math
from dataclasses import replace

import pytest
import torch

from tests.games import as_episodes, converse, credit, gradient, learner, sampler
from tests.quick_runs import final_weights, quick
from worldloop import UsageError, load_recipe, train
from worldloop.algorithms.losses import top_k_kl
from worldloop.algorithms.presets import PRESETS
from worldloop.models.logprobs import micro_batches

TOP_K = {"name": "grpo", "average": "token", "kl": 0.1, "kl_estimator": "top_k"}


def test_the_other_tokens_count_as_one_class():
    policy, reference = torch.tensor([[0.2, 0.2], [0.5, 0.5]]), torch.tensor([[0.5, 0.4], [0.5, 0.5]])
    by_hand = 0.5 * math.log(0.5 / 0.2) + 0.4 * math.log(0.4 / 0.2) + 0.1 * math.log(0.1 / 0.6)
    assert top_k_kl(policy.log(), reference.log()).tolist() == pytest.approx([by_hand, 0], abs=1e-6)


def test_a_token_that_the_policy_never_samples_is_pulled_back():
    logits = torch.tensor([[0.0, 0.0, 0.0, -12.0]], requires_grad=True)
    top_k_kl(logits.log_softmax(-1), torch.full((1, 4), 0.25).log()).backward()
    assert logits.grad[0].tolist() == pytest.approx([1 / 12] * 3 + [-1 / 4], abs=1e-4)


def distributions(net, samples):
    (micro,) = micro_batches(net, samples, 10**6)
    return net.log_softmax(net(micro.inputs(net), micro.picks)[0], 0.7)[micro.index.argsort()]


@pytest.mark.parametrize("tokens", [4096, 1])
@pytest.mark.parametrize("settings", [{}, {"fast": False}, {"lora": {"rank": 2}}], ids=["fast", "plain", "lora"])
def test_the_gradient_is_that_of_the_whole_kl_with_its_own_weight_at_confident_tokens(
    network, monkeypatch, settings, tokens
):
    monkeypatch.setattr("worldloop.training.learner.LIKELIEST", 10**6)
    net = network("llama", **settings)
    episodes = as_episodes(converse(sampler(net), images=False))
    net.model.get_decoder().norm.weight.data *= 5  # so that the reference is confident of some tokens
    trainer = learner(net, algorithm=TOP_K | {"kl_confident": 0.7})
    samples = credit(episodes, trainer).all_samples
    reference, noise = distributions(net, samples).detach(), torch.Generator().manual_seed(0)
    for weight in net.trainable().values():
        weight.data += 0.02 * torch.randn(weight.shape, generator=noise)
    batch = credit(episodes, trainer)
    found = gradient(trainer, replace(batch, advantages=0 * batch.advantages), tokens)

    confident = reference.exp().max(1).values > 0.6
    assert 0.1 < confident.float().mean() < 0.9
    kl = torch.nn.functional.kl_div(distributions(net, samples), reference, log_target=True, reduction="none").sum(1)
    weights = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    expected = torch.cat([*map(torch.flatten, torch.autograd.grad((kl * (0.1 + 0.6 * confident)).mean(), weights))])
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert trainer.update(batch, 0)["kl"] == pytest.approx(kl.mean().item(), rel=1e-3)


def test_at_the_reference_it_adds_nothing_to_the_gradient(network):
    net = network(freeze_vision=False)
    episodes, found = as_episodes(converse(sampler(net))), []
    for algorithm in (TOP_K, TOP_K | {"kl": 0}):
        trainer = learner(net, algorithm=algorithm)
        found.append(gradient(trainer, credit(episodes, trainer)))
    assert (found[0] - found[1]).norm() < 1e-4 * found[1].norm()


def test_a_run_resumes_with_the_same_weights(tmp_path):
    setting = "stages.rl.algorithm={kl_coef: 0.1, kl_in: loss, kl_estimator: top_k, kl_confident: 0.5}"
    train(quick(setting), tmp_path / "whole")
    train(quick(setting, "stages.rl.steps=2"), tmp_path / "resumed")
    train(quick(setting), tmp_path / "resumed")
    assert final_weights(tmp_path / "whole") == final_weights(tmp_path / "resumed")


@pytest.mark.parametrize(
    ("algorithm", "mend"),
    [
        ("{kl_coef: 0.1, kl_in: reward, kl_estimator: top_k}", "set kl_in=loss"),
        ("{kl_coef: 0.1, kl_in: loss, kl_confident: 1}", "needs kl_estimator=top_k"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(algorithm, mend):
    with pytest.raises(UsageError, match=mend):
        quick(f"stages.rl.algorithm={algorithm}")


def test_a_recipe_with_this_kl_takes_any_preset_or_no_kl():
    for preset in [name for name in PRESETS if PRESETS[name].parts["advantage"] != "none"]:
        stage = load_recipe("frozenlake-smolvlm", [f"stages.first_moves.algorithm.name={preset}"]).stages[2]
        assert (stage.algorithm.kl, stage.algorithm.kl_in) == (0.08, "loss")
    assert not load_recipe("frozenlake-smolvlm", ["stages.first_moves.algorithm.kl_coef=0"]).stages[2].algorithm.kl
