import math

import pytest
import torch

from worldloop.algorithms.losses import clipped_policy_loss, clipped_value_loss, kl_estimate, token_weights


def test_the_ratio_is_clipped_only_where_that_lowers_the_objective():
    logprobs = torch.tensor([2.0, 2.0, 0.5, 0.5]).log().requires_grad_()
    loss = clipped_policy_loss(logprobs, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), clip_low=0.2, clip_high=0.28)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.28, 2, -0.5, 0.8])
    assert logprobs.grad.tolist() == pytest.approx([0, 2, -0.5, 0])


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    loss = clipped_value_loss(torch.tensor([2.0, -2]), torch.zeros(2), torch.tensor([2.0, 2]), clip=0.5)
    assert loss.tolist() == [0.5 * 1.5**2, 0.5 * 4**2]


def test_the_kl_estimate():
    found = kl_estimate(torch.tensor([0.25, 0.5]).log(), torch.tensor([0.5, 0.5]).log())
    assert found.tolist() == pytest.approx([2 - math.log(2) - 1, 0])


@pytest.mark.parametrize(("average", "expected"), [("token", 0.65), ("episode", 1.25)])
def test_micro_batches_add_up_to_the_whole_steps_mean(average, expected):
    losses, episodes = torch.tensor([2.0] * 100 + [0.5] * 900), torch.tensor([0] * 100 + [1] * 900)
    weights = token_weights(torch.ones(1000, dtype=torch.bool), episodes, average)
    assert sum((losses * weights)[part].sum() for part in (slice(100), slice(100, None))) == pytest.approx(expected)


@pytest.mark.parametrize("average", ["token", "episode"])
def test_masked_tokens_leave_the_denominator(average):
    episodes = torch.zeros(30, dtype=torch.long)
    assert token_weights(torch.arange(30) >= 5, episodes, average).tolist() == pytest.approx([0] * 5 + [1 / 25] * 25)
    assert token_weights(torch.zeros(30, dtype=torch.bool), episodes, average).tolist() == [0] * 30
