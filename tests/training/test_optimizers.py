"""Whitened Muon, against the dense formulas that it stands for, and in a run."""

import pytest
import torch

from tests.games import as_episodes, converse, credit, learner, sampler
from tests.quick_runs import LOTTERY, quick
from worldloop import train
from worldloop.checkpoints import load_tensors
from worldloop.runs.folder import RunFolder
from worldloop.training.optimizers import SKETCH_RANK, WhitenedMuon, orthogonalized, sketched, whitener
from worldloop.training.preflight import dry_run

MUON = [*LOTTERY, "stages.sft.steps=0", "stages.rl.optimizer=whitened_muon", "model.lora.rank=4"]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e20])
def test_orthogonalizing_gives_the_singular_vectors_product_at_any_scale(scale):
    left, _, right = torch.linalg.svd(matrix := noise(4, 50), full_matrices=False)
    torch.testing.assert_close(orthogonalized(matrix * scale), left @ right, atol=1e-3, rtol=0)


def test_a_sketch_keeps_the_largest_directions_of_the_second_moment():
    sketch, rows = noise(6, 20), noise(3, 20, seed=1)
    values, vectors = torch.linalg.eigh(sketch.T @ sketch + rows.T @ rows)
    found = sketched(sketch, rows)
    torch.testing.assert_close(found @ found.T, values[-6:].diag(), atol=1e-3, rtol=0)
    torch.testing.assert_close(found.T @ found, vectors[:, -6:] * values[-6:] @ vectors[:, -6:].T, atol=1e-3, rtol=0)


def test_whitening_multiplies_by_the_inverse_root_of_the_damped_second_moment():
    values = torch.tensor([2.0, 4.0, 30.0])
    sketch = values.sqrt()[:, None] * torch.linalg.qr(noise(10, 3)).Q.T
    floor = (46 - 36) / 10 + 2 / 2
    dense, vectors = torch.linalg.eigh(torch.eye(10) + sketch.T @ sketch / floor)
    matrix = noise(2, 10, seed=1)
    torch.testing.assert_close(
        whitener(sketch, torch.tensor(46.0))(matrix), matrix @ (vectors / dense.sqrt()) @ vectors.T
    )


@pytest.mark.parametrize("tall", [False, True])
def test_it_fits_inputs_with_a_large_common_part_where_adamw_is_slow_at_any_rate(tall):
    inputs, target = (
        20 * noise(1, 2 * SKETCH_RANK) + noise(512, 2 * SKETCH_RANK, seed=1),
        noise(2 * SKETCH_RANK, 4, seed=2),
    )
    target -= torch.outer(mean := inputs.mean(0), mean @ target) / (mean @ mean)

    def error_left(make, lr):
        weight = torch.nn.Parameter(torch.zeros_like(target if tall else target.T.contiguous()))
        optimizer = make(weight, lr)
        for batch in [*inputs.split(32)] * 3:
            (batch @ ((weight if tall else weight.T) - target)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return ((inputs @ ((weight if tall else weight.T) - target)).square().mean() / (inputs @ target).var()).item()

    adamw = min(error_left(lambda w, lr: torch.optim.AdamW([w], lr), lr) for lr in (0.003, 0.01, 0.03, 0.1, 0.3, 1))
    muon = error_left(lambda w, lr: WhitenedMuon([w], [w], lr=lr), 0.3)
    assert muon < 0.1 * adamw


def test_weights_that_are_no_adapters_take_adamws_steps():
    ours, theirs, adapter = (torch.nn.Parameter(noise(3, 5)) for _ in range(3))
    optimizers = WhitenedMuon([ours, adapter], [adapter], lr=0.1), torch.optim.AdamW([theirs], lr=0.1)
    for seed in range(3):
        ours.grad, theirs.grad, adapter.grad = noise(3, 5, seed=seed), noise(3, 5, seed=seed), torch.zeros(3, 5)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(adapter.data, noise(3, 5) * (1 - 0.1 * 0.01) ** 3)  # only the weight decay


def test_a_learner_gives_it_the_adapter_and_leaves_the_critics_head_to_adamw(network):
    net = network("llama", lora={"rank": 2})
    trainer = learner(net, algorithm="ppo", optimizer="whitened_muon", epochs=3)
    trainer.update(credit(as_episodes(converse(sampler(net), images=False)), trainer), 0)
    assert all("sketch" in trainer.optimizer.state[weight] for weight in net.trainable().values())
    assert all("exp_avg" in trainer.optimizer.state[weight] for weight in trainer.critic.trainable().values())


def test_a_run_resumes_with_its_state_and_a_fork_may_change_the_optimiser(tmp_path, caplog):
    train(quick(*MUON), tmp_path / "whole")
    train(quick(*MUON, "stages.rl.steps=2"), tmp_path / "parts")
    with caplog.at_level("INFO"):
        train(quick(*MUON, "stages.rl.optimizer=adamw"), tmp_path / "fork", from_checkpoint=tmp_path / "parts")
    assert "another optimiser's state" in caplog.text
    train(quick(*MUON), tmp_path / "parts")
    for file in ("policy.safetensors", "learner.safetensors"):
        whole, parts = (load_tensors(RunFolder(tmp_path / name).checkpoint(4) / file) for name in ("whole", "parts"))
        compared = [name for name in whole if not name.endswith("/sketch")]  # Its rows' signs are arbitrary.
        assert any(whole[name].any() for name in compared if "lora_B" in name)
        torch.testing.assert_close(
            {n: parts[n] for n in compared}, {n: whole[n] for n in compared}, atol=2e-5, rtol=1e-3
        )


def test_it_warns_without_an_adapter(caplog):
    dry_run(quick(*MUON[:-1]))
    assert "with no model.lora, whitened_muon is AdamW" in caplog.text


@pytest.mark.parametrize("settings", [MUON[:-1], [*MUON, "stages.rl.algorithm.critic_warmup=3"]])
def test_a_run_in_which_only_adamw_has_stepped_resumes_with_that_state(tmp_path, settings):
    def updates_after(steps):
        train(quick(*settings, f"stages.rl.steps={steps}"), tmp_path)
        state = load_tensors(RunFolder(tmp_path).checkpoint(steps) / "learner.safetensors")
        return state["optimizer/critic/value_head.weight/step"].item()

    first = updates_after(2)
    assert updates_after(4) == 2 * first > 0
