"""Losses per token. Every tensor is [tokens]; the learner sums them under `token_weights`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from worldloop.errors import UsageError
from worldloop.plugins import blamed_on, import_named

Average = Literal["token", "episode", "constant"]
_SMALLEST_REST = 1e-6  # of a probability that is found by subtraction. Less than this is float32's rounding.


@dataclass(frozen=True)
class LossInputs:
    """What a custom loss is given: the reply tokens of one micro-batch. Every tensor is [tokens].

    Args:
        logprobs: The policy's log-probabilities, which carry the gradient.
        old_logprobs: Those before the step's first update. In a supervised stage, `logprobs` with no gradient.
        advantages: The estimator's advantages. In a supervised stage they are all 1.

    Example:
        def reinforce(tokens: LossInputs) -> Tensor:
            return -tokens.advantages * tokens.logprobs
    """

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor


def custom_loss(name: str) -> Callable[[LossInputs], Tensor]:
    """Loads a user's loss, which maps `LossInputs` to a loss for each token, and checks its results."""
    function = import_named(name, "loss", callable, "tokens")

    def checked(tokens: LossInputs) -> Tensor:
        with blamed_on(name):
            losses = function(tokens)
        if not isinstance(losses, Tensor) or losses.shape != tokens.logprobs.shape:
            raise UsageError(f"{name} must return a torch tensor with a loss for each token, and not their mean")
        if not losses.requires_grad:
            raise UsageError(f"{name} returned losses with no gradient; compute them from logprobs")
        return losses

    return checked


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, clip_low: float, clip_high: float
) -> Tensor:
    """PPO's -min(u A, clip(u, 1 - clip_low, 1 + clip_high) A), with u = pi / pi_old."""
    ratio = torch.exp(logprobs - old_logprobs)
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def cispo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, clip_low: float, clip_high: float
) -> Tensor:
    """CISPO's -sg(clip(u, 1 - clip_low, 1 + clip_high)) A log pi. Unlike in PPO, a clipped token keeps a gradient."""
    return -torch.exp(logprobs.detach() - old_logprobs).clamp(1 - clip_low, 1 + clip_high) * advantages * logprobs


def shared_log_ratios(log_ratios: Tensor, units: Tensor) -> Tensor:
    """The log of GSPO's ratio: each token gets the mean over the tokens that have its number in `units`."""
    _, members, sizes = units.unique(return_inverse=True, return_counts=True)
    return (log_ratios.new_zeros(len(sizes)).index_add(0, members, log_ratios) / sizes)[members]


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float) -> Tensor:
    """Half the larger squared error: of the value, or of the value held within `clip` of its old self."""
    held = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (held - returns) ** 2)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """k - ln k - 1, with k = pi_ref / pi."""
    log_k = reference_logprobs - logprobs
    return torch.expm1(log_k) - log_k


def top_k_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """[tokens]: KL(pi_ref || pi) over k tokens [tokens, k] and one class for all the others."""
    own, reference = (
        torch.cat([some, (1 - some.exp().sum(1, keepdim=True)).clamp(min=_SMALLEST_REST).log()], 1)
        for some in (logprobs.double(), reference_logprobs.double())
    )
    return (reference.exp() * (reference - own)).sum(1).float()


def adapted_kl_weight(weight: float, kl: float, target: float, share: float) -> float:
    """beta (1 + clip(KL / target - 1, -0.2, 0.2) n / horizon). `share` is n / horizon, and counts as 1 at most."""
    return weight * (1 + min(max(kl / target - 1, -0.2), 0.2) * min(share, 1))


def token_weights(mask: Tensor, episodes: Tensor, average: Average, constant: int = 1) -> Tensor:
    """Weights for a mean over the tokens in `mask`, or over episodes: of each one's mean, or its sum over `constant`.

    `episodes` holds each token's episode. The weights of an empty mask are 0.
    """
    weights = mask.float()
    if average == "token" or not len(weights):
        return weights / weights.sum().clamp(min=1)
    divisors = torch.bincount(episodes, weights)[episodes].clamp(min=1) if average == "episode" else constant
    return weights / divisors / max(len(episodes[mask].unique()), 1)
