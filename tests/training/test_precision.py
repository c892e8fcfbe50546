"""Rounding never reaches the clip, and a run computes in a type that suits its device."""

import json
from dataclasses import replace

import pytest
import torch

from tests.games import as_episodes, converse, credit, learner, sampler, watch
from tests.quick_runs import LOTTERY, quick
from tests.tiny_models import load
from worldloop import load_recipe, train
from worldloop.algorithms.presets import PRESETS
from worldloop.models.loading import compute_type
from worldloop.recipes.schema import ModelSettings
from worldloop.runs.folder import RunFolder
from worldloop.training.learner import Learner


@pytest.fixture(scope="module")
def coarse(tiny_folder):
    """A bfloat16 model whose attention and logits are so sharp that rounding passes PPO's clip, and its episodes."""
    net = load(tiny_folder("llama"), dtype="bfloat16")
    for name, parameter in net.trainable().items():
        parameter.data *= 24 if "q_proj" in name or "k_proj" in name else 20 if "lm_head" in name else 1
    return net, as_episodes(converse(sampler(net), images=False, max_tokens=12))


@pytest.mark.parametrize("context", ["history", "turn"])
@pytest.mark.parametrize("name", PRESETS)
def test_nothing_is_clipped_on_a_first_update_in_bfloat16(coarse, name, context):
    net, episodes = coarse
    if context == "turn":  # Contexts that do not extend each other make an episode several sequences.
        episodes = [replace(episode, turns=episode.turns[::-1]) for episode in episodes]
    trainer = learner(net, algorithm=name, tokens=128)
    batch = credit(episodes, trainer)
    with net.using(net.snapshot()):
        without_the_mend = trainer.backward(replace(batch, old_logprobs=batch.sampled_logprobs), 128)[0]
        metrics = trainer.update(batch, 10)
    assert without_the_mend["update_kl" if name == "cispo" else "clip_fraction"] > 0  # CISPO's cap is 5.
    assert metrics["clip_fraction"] == metrics["update_kl"] == 0 and metrics["grad_norm"] > 0


def test_later_mini_batches_and_epochs_have_the_learners_own_old_policy(coarse):
    net, episodes = coarse
    trainer = learner(net, algorithm="gspo", minibatch=2, epochs=2, lr=1e-30)
    with net.using(net.snapshot()):
        assert trainer.update(credit(episodes, trainer), 0)["clip_fraction"] == 0
        trainer = learner(net, algorithm="gspo", epochs=2, lr=1e-2)
        assert trainer.update(credit(episodes, trainer), 0)["clip_fraction"] > 0


def test_rounding_is_not_charged_as_kl_in_the_reward(coarse):
    net, episodes = coarse
    with_kl, without = (credit(episodes, learner(net, algorithm={"name": "reinforce_pp", "kl": kl})) for kl in (1, 0))
    assert torch.equal(with_kl.advantages, without.advantages)


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_one_update_a_step_takes_one_forward_pass(network, name):
    net = network("llama")
    episodes, trainer = as_episodes(converse(sampler(net), images=False)), learner(net, algorithm=name)
    calls = watch(net.model.get_input_embeddings(), torch.numel)
    trainer.update(credit([replace(episode, turns=episode.turns[::-1]) for episode in episodes], trainer), 0)
    assert len(calls) == 1


def with_instructions(monkeypatch, present):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: present)


@pytest.mark.parametrize("present", [True, False])
def test_the_pretrained_recipes_take_bfloat16_only_on_a_cpu_that_has_it(monkeypatch, present):
    with_instructions(monkeypatch, present)
    for name in ("frozenlake-smolvlm", "dataset-smolvlm", "wm-terminal"):
        assert compute_type(load_recipe(name).model, "cpu") == (torch.bfloat16 if present else torch.float32)
    assert compute_type(ModelSettings(name="any"), "cpu") == torch.float32


@pytest.mark.parametrize(
    ("began", "now", "recorded", "expected"),
    [
        (False, True, True, [torch.float32, torch.float32]),
        (False, True, False, [torch.float32, torch.float32]),
        (True, True, True, [torch.bfloat16, torch.bfloat16]),
        (True, False, True, [torch.bfloat16, torch.float32]),
    ],
)
def test_a_run_resumes_in_its_type_unless_the_cpu_lacks_it(
    monkeypatch, tmp_path, caplog, began, now, recorded, expected
):
    types, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, *rest: types.append(self.policy.dtype) or update(self, *rest))
    short = (*LOTTERY, "stages.sft.steps=0", "evaluation={episodes: 1, greedy: false, every: 0, controls: false}")
    with_instructions(monkeypatch, began)
    train(quick(*short, "stages.rl.steps=1", f"model.dtype={'fastest' if recorded else 'auto'}"), tmp_path)
    if not recorded:
        marker = RunFolder(tmp_path).marker
        marker.write_text(json.dumps({k: v for k, v in json.loads(marker.read_text()).items() if k != "fixed"}))
    with_instructions(monkeypatch, now)
    train(quick(*short, "stages.rl.steps=2", "model.dtype=fastest"), tmp_path)
    assert types == expected and ("goes on in float32" in caplog.text) == (began and not now)
