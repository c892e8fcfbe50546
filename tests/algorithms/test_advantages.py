import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from worldloop.algorithms import bi_level_gae, group_advantages, masked_gae, turn_gae, whiten
from worldloop.algorithms.advantages import sum_onto_turn_ends

MASK = torch.tensor([[0, 1, 1, 1, 0, 0, 1, 1]]).bool()
VALUES = torch.tensor([[9.0, 1, 2, 3, 9, 9, 4, 5]])
REWARDS = torch.tensor([[0, -0.1, -0.1, 1, 0, 0, -0.1, 10]])


def estimate(name, rewards, values, mask, gamma_token=1.0, gamma_turn=0.95, lam=1.0, **more):
    if name == "masked":
        return masked_gae(rewards, values, mask, gamma=gamma_token, lam=lam, **more)
    if name == "turn":
        return turn_gae(rewards, values, mask, gamma_turn=gamma_turn, lam_turn=lam, **more)
    rates = {"gamma_token": gamma_token, "gamma_turn": gamma_turn, "lam_token": lam, "lam_turn": lam}
    return bi_level_gae(rewards, values, mask, **rates, **more)


@pytest.mark.parametrize(
    ("name", "rates", "advantages", "returns"),
    [
        ("masked", (1, 0.95, 1), [9.7, 8.8, 7.9, 5.9, 5], [10.7, 10.8, 10.9, 9.9, 10]),
        ("turn", (1, 0.95, 1), [7.5, 7.5, 7.5, 5, 5], [0, 0, 10.5, 0, 10]),
        ("bi_level", (1, 0.95, 1), [9.3, 8.4, 7.5, 5.9, 5], [10.3, 10.4, 10.5, 9.9, 10]),
        ("masked", (0.9, 0.5, 0.8), [3.454432, 3.8256, 4.48, 4, 5], [4.454432, 5.8256, 7.48, 8, 10]),
        ("turn", (0.9, 0.5, 0.8), [2.5, 2.5, 2.5, 5, 5], [0, 0, 5.5, 0, 10]),
        ("bi_level", (0.9, 0.5, 0.8), [2.428, 2.4, 2.5, 4, 5], [3.428, 4.4, 5.5, 8, 10]),
    ],
)
@pytest.mark.parametrize("mask_type", [torch.bool, torch.int64, torch.float32])
def test_vectors_from_vagens_own_functions(name, rates, advantages, returns, mask_type):
    found = estimate(name, REWARDS, VALUES, MASK.to(mask_type), *rates)
    assert found[0][MASK].tolist() == pytest.approx(advantages, abs=1e-5)
    assert found[1][MASK].tolist() == pytest.approx(returns, abs=1e-5)
    assert not found[0][~MASK].any() and not found[1][~MASK].any()


def test_returns_do_not_reset_at_observations():
    mask = torch.tensor([[1, 1, 0, 0, 1, 1]])
    _, returns = masked_gae(torch.tensor([[0.0, 0, 0, 0, 0, 1]]), torch.zeros(1, 6), mask, gamma=1, lam=1)
    assert returns.tolist() == [[1, 1, 0, 0, 1, 1]]


@pytest.mark.parametrize("name", ["masked", "turn", "bi_level"])
@pytest.mark.parametrize("hidden", [100.0, float("nan")])
def test_a_masked_value_changes_nothing(name, hidden):
    mask, rewards = torch.tensor([[1, 1, 0]]), torch.tensor([[0.0, 1, 0]])
    clean = estimate(name, rewards, torch.tensor([[0.2, 0.4, 0]]), mask, lam=0.5)
    torch.testing.assert_close(estimate(name, rewards, torch.tensor([[0.2, 0.4, hidden]]), mask, lam=0.5), clean)


def test_the_first_tokens_value_can_stand_for_the_turn():
    advantages, returns = estimate("turn", REWARDS, VALUES, MASK, turn_value="first")
    assert advantages[MASK].tolist() == pytest.approx([9.5, 9.5, 9.5, 6, 6])
    assert returns[MASK].tolist() == pytest.approx([10.5, 0, 0, 10, 0])


@pytest.mark.parametrize(("name", "last_return"), [("masked", 12), ("turn", 11.9), ("bi_level", 11.9)])
def test_a_truncated_episode_bootstraps(name, last_return):
    _, returns = estimate(name, REWARDS, VALUES, MASK, bootstrap=torch.tensor([2.0]))
    assert returns[0, -1] == pytest.approx(last_return)


def test_a_replys_kl_moves_onto_its_last_token():
    assert sum_onto_turn_ends(REWARDS, MASK)[0].tolist() == pytest.approx([0, 0, 0, 0.8, 0, 0, 0, 9.9])


def slow_bi_level(rewards, values, mask, gamma_token, gamma_turn, lam, turn_value):
    turns = [list(run) for on, run in itertools.groupby(range(len(mask)), mask.__getitem__) if on]
    result, next_value, next_advantage = [0.0] * len(mask), 0.0, 0.0
    for turn in reversed(turns):
        value = values[turn[0] if turn_value == "first" else turn[-1]]
        next_advantage = rewards[turn[-1]] + gamma_turn * next_value - value + gamma_turn * lam * next_advantage
        next_value = value
        result[turn[-1]] = next_advantage + value - values[turn[-1]]
        for i in reversed(turn[:-1]):
            result[i] = rewards[i] + gamma_token * values[i + 1] - values[i] + gamma_token * lam * result[i + 1]
    return result


@given(st.integers(0, 10_000), st.tuples(*[st.floats(0, 1)] * 3), st.sampled_from(["first", "last"]))
def test_bi_level_gae_matches_a_slow_version_on_ragged_batches(seed, rates, turn_value):
    generator = torch.Generator().manual_seed(seed)
    rewards, values = torch.randn(2, 4, 12, generator=generator, dtype=torch.float64)
    mask = torch.rand(4, 12, generator=generator) < torch.tensor([[0.0], [0.5], [0.8], [1.0]])
    advantages, _ = estimate("bi_level", rewards, values, mask, *rates, turn_value=turn_value)
    rows = zip(rewards.tolist(), values.tolist(), mask.tolist(), strict=True)
    expected = [slow_bi_level(*row, *rates, turn_value) for row in rows]
    torch.testing.assert_close(advantages, torch.tensor(expected, dtype=torch.float64))


def test_group_advantages_use_the_sample_deviation_of_each_group():
    found = group_advantages(torch.tensor([1.0, 10, 3, 30, 20]), torch.tensor([0, 1, 0, 1, 1]))
    assert found.tolist() == pytest.approx([-0.707106, -1, 0.707106, 1, 0], abs=1e-5)


def test_a_group_with_no_spread_has_no_advantage():
    assert group_advantages(torch.tensor([0.1, 0.1, 0.1, 5]), torch.tensor([0, 0, 0, 1])).tolist() == [0, 0, 0, 0]


def test_whitening_uses_reply_tokens_and_the_unbiased_variance():
    mask = torch.tensor([[1, 0], [1, 1]])
    assert whiten(torch.tensor([[1.0, 99], [2, 3]]), mask).flatten().tolist() == pytest.approx([-1, 0, 0, 1])
    assert whiten(torch.tensor([[4.0]]), torch.tensor([[1]])).item() == 0
