"""Advantage estimators.

Unless a docstring says otherwise, tensors are [episodes, tokens], and each run of true values in `mask` is one reply.
`values[e, i]` is the value of the prefix before token i. `bootstrap` [episodes] is the value of the state after each
episode: 0 unless the environment truncated it. Results are 0 outside the mask, and are not whitened.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from worldloop.episode import Episode
from worldloop.errors import UsageError
from worldloop.plugins import blamed_on, import_named

if TYPE_CHECKING:
    from worldloop.recipes.algorithm import AlgorithmSettings


@dataclass(frozen=True)
class Rollouts:
    """What an advantage estimator is given: a step's episodes as tensors.

    Each run of true values in `mask` is one reply, and a turn's reward is on its last token.

    Example:
        def centred(rollouts: Rollouts) -> Tensor:
            return (rollouts.totals - rollouts.totals.mean())[:, None] * rollouts.mask
    """

    episodes: Sequence[Episode]
    mask: Tensor
    """[episodes, tokens]"""
    rewards: Tensor
    """[episodes, tokens], less any KL penalty."""
    groups: Tensor
    """[episodes]: the number of each one's group."""
    values: Tensor
    """[episodes, tokens]: the critic's, or 0 with no critic."""
    bootstrap: Tensor
    """[episodes]: the value after an episode that the environment truncated."""

    @property
    def totals(self) -> Tensor:
        """[episodes]: R. Float64 keeps equal totals equal, whichever tokens their parts were placed on."""
        return self.rewards.double().sum(1).round(decimals=6).float()


TurnValue = Literal["last", "first"]


def turn_starts(mask: Tensor) -> Tensor:
    """True on the first token of each reply."""
    return mask.bool() & ~pad(mask.bool(), (1, -1))


def turn_ends(mask: Tensor) -> Tensor:
    """True on the last token of each reply, e_t."""
    return mask.bool() & ~pad(mask.bool(), (-1, 1))


def turn_value_mask(mask: Tensor, turn_value: TurnValue) -> Tensor:
    """True on the token of each reply whose value is the turn's value, U_t."""
    return turn_starts(mask) if turn_value == "first" else turn_ends(mask)


def _turn_index(mask: Tensor) -> Tensor:
    """[reply tokens]: each one's reply, counted over the whole batch."""
    return turn_starts(mask)[mask].cumsum(0) - 1


def _scatter(compact: Tensor, mask: Tensor) -> Tensor:
    return compact.new_zeros(mask.shape).masked_scatter(mask, compact)


def sum_onto_turn_ends(rewards: Tensor, mask: Tensor) -> Tensor:
    """Moves all of each reply's rewards onto its last token."""
    mask, ends = mask.bool(), turn_ends(mask)
    return _scatter(rewards.new_zeros(int(ends.sum())).index_add(0, _turn_index(mask), rewards[mask]), ends)


def masked_gae(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float | Tensor, bootstrap: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """GAE from each reply token to the next, so that observations cost no discount. Returns (advantages, returns).

    Args:
        rewards, values, mask: [episodes, tokens]. `values[e, i]` is the value of the prefix before token i.
        gamma, lam: The discount and lambda from token to token. `lam` may be [episodes].
        bootstrap: [episodes], the value after each episode. By default 0.

    Example:
        advantages, returns = masked_gae(rollouts.rewards, rollouts.values, rollouts.mask, gamma=1.0, lam=0.95)
    """
    mask = mask.bool()
    advantages = torch.zeros_like(values)
    next_advantage = values.new_zeros(len(values))
    next_value = next_advantage if bootstrap is None else bootstrap
    for i in reversed(mask.any(0).nonzero().flatten().tolist()):
        delta = rewards[:, i] + gamma * next_value - values[:, i]
        next_advantage = torch.where(mask[:, i], delta + gamma * lam * next_advantage, next_advantage)
        next_value = torch.where(mask[:, i], values[:, i], next_value)
        advantages[:, i] = next_advantage
    return advantages.where(mask, 0), (advantages + values).where(mask, 0)


def length_lambda(mask: Tensor, alpha: float) -> Tensor:
    """[episodes]: VAPO's 1 - 1 / (alpha len), within [0, 1]."""
    return (1 - 1 / (alpha * mask.sum(1))).clamp(0, 1)


def reward_to_go(rewards: Tensor, mask: Tensor, *, gamma: float) -> Tensor:
    """The discounted sum of the rewards from each reply token on: GAE with no critic."""
    return masked_gae(rewards, torch.zeros_like(rewards), mask, gamma=gamma, lam=1.0)[0]


def turn_gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    *,
    gamma_turn: float,
    lam_turn: float,
    turn_value: TurnValue = "last",
    bootstrap: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """GAE from turn to turn, on the rewards at the replies' last tokens. Returns (advantages, returns).

    Every token of a reply has the turn's advantage. The turn's one return is at the token that has its value.

    Args:
        rewards, values, mask, bootstrap: As for `masked_gae`.
        gamma_turn, lam_turn: The discount and lambda from turn to turn.
        turn_value: Whether a turn's value is at its reply's `last` or `first` token.

    Example:
        advantages, returns = turn_gae(rollouts.rewards, rollouts.values, rollouts.mask, gamma_turn=0.95, lam_turn=1.0)
    """
    mask, valued = mask.bool(), turn_value_mask(mask, turn_value)
    turn_rewards = _scatter(rewards[turn_ends(mask)], valued)
    advantages, returns = masked_gae(turn_rewards, values, valued, gamma=gamma_turn, lam=lam_turn, bootstrap=bootstrap)
    return _scatter(advantages[valued][_turn_index(mask)], mask), returns


def bi_level_gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    *,
    gamma_token: float,
    gamma_turn: float,
    lam_token: float,
    lam_turn: float,
    turn_value: TurnValue = "last",
    bootstrap: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Turn GAE, then token GAE backwards inside each reply alone. Returns (advantages, returns).

    Args:
        gamma_token, lam_token: The discount and lambda inside a reply. The others are as for `turn_gae`.

    Example:
        bi_level_gae(rewards, values, mask, gamma_token=1.0, gamma_turn=0.95, lam_token=1.0, lam_turn=1.0)
    """
    mask, ends = mask.bool(), turn_ends(mask)
    _, turn_returns = turn_gae(
        rewards, values, mask, gamma_turn=gamma_turn, lam_turn=lam_turn, turn_value=turn_value, bootstrap=bootstrap
    )
    # The turn's return is A^turn + U_t, so this is A^turn itself when U_t is the last token's value.
    seeds = _scatter(turn_returns[turn_value_mask(mask, turn_value)], ends) - values
    deltas = rewards + gamma_token * pad(values, (-1, 1)) - values
    advantages = torch.zeros_like(values)
    advantage = values.new_zeros(len(values))
    for i in reversed(range(mask.shape[1])):
        advantage = torch.where(ends[:, i], seeds[:, i], deltas[:, i] + gamma_token * lam_token * advantage)
        advantages[:, i] = advantage
    return advantages.where(mask, 0), (advantages + values).where(mask, 0)


def _within_groups(rewards: Tensor, groups: Tensor, compare: Callable[[Tensor], Tensor]) -> Tensor:
    """All are [episodes]. A group with no spread gets 0."""
    advantages = torch.zeros_like(rewards)
    for group in groups.unique():
        members = rewards[groups == group]
        if members.max() > members.min():
            advantages[groups == group] = compare(members)
    return advantages


def group_advantages(rewards: Tensor, groups: Tensor) -> Tensor:
    """GRPO's (R - mean) / (sample std + 1e-6) within each group, or 0 in a group whose rewards are equal.

    Args:
        rewards, groups: [episodes], each episode's total reward and the number of its group.

    Example:
        group_advantages(rollouts.totals, rollouts.groups)[:, None] * rollouts.mask
    """
    return _within_groups(rewards, groups, lambda r: (r - r.mean()) / (r.std() + 1e-6))


def centred_advantages(rewards: Tensor, groups: Tensor) -> Tensor:
    """Dr. GRPO's R - mean within each group, all [episodes]."""
    return _within_groups(rewards, groups, lambda r: r - r.mean())


def leave_one_out(rewards: Tensor, groups: Tensor) -> Tensor:
    """RLOO's R - the mean of the group's others, all [episodes]."""
    return _within_groups(rewards, groups, lambda r: r - (r.sum() - r) / (len(r) - 1))


def step_advantages(rewards: Tensor, mask: Tensor, anchors: Tensor, *, gamma_turn: float) -> Tensor:
    """GiGPO's A_step: each turn's discounted return, standardised among those with its anchor. `anchors` is [turns]."""
    mask, ends = mask.bool(), turn_ends(mask)
    returns = reward_to_go(sum_onto_turn_ends(rewards.double(), mask), ends, gamma=gamma_turn)[ends]
    return _scatter(group_advantages(returns.round(decimals=6), anchors).to(rewards.dtype)[_turn_index(mask)], mask)


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Standardises `advantages` [episodes, tokens] over the reply tokens of the whole batch, which `mask` marks.

    Example:
        whiten(rollouts.rewards - rollouts.values, rollouts.mask)
    """
    kept = advantages[mask.bool()]
    if len(kept) < 2:
        return torch.zeros_like(advantages)
    return ((advantages - kept.mean()) * torch.rsqrt(kept.var() + 1e-8)).where(mask.bool(), 0)


@dataclass(frozen=True)
class Estimate:
    """An estimator's result, all [episodes, tokens]. The critic learns `returns` at the `valued` tokens, or at all."""

    advantages: Tensor
    returns: Tensor | None = None
    valued: Tensor | None = None


Estimator = Callable[[Rollouts, "AlgorithmSettings"], Estimate]


def _by_episode(compare: Callable[[Tensor, Tensor], Tensor]) -> Estimator:
    return lambda rollouts, _: Estimate(compare(rollouts.totals, rollouts.groups)[:, None] * rollouts.mask)


def _reward_to_go(rollouts: Rollouts, algorithm: "AlgorithmSettings") -> Estimate:
    return Estimate(reward_to_go(rollouts.rewards, rollouts.mask, gamma=algorithm.gamma_token))


def _gigpo(rollouts: Rollouts, algorithm: "AlgorithmSettings") -> Estimate:
    known: dict[object, int] = {}
    starts = [
        (episode.group, turn.observation.fingerprint()) for episode in rollouts.episodes for turn in episode.turns
    ]
    anchors = torch.tensor([known.setdefault(start, len(known)) for start in starts])
    by_step = step_advantages(rollouts.rewards, rollouts.mask, anchors, gamma_turn=algorithm.gamma_turn)
    by_episode = group_advantages(rollouts.totals, rollouts.groups)[:, None] * rollouts.mask
    return Estimate(by_episode + algorithm.step_weight * by_step)


def _masked_gae(rollouts: Rollouts, algorithm: "AlgorithmSettings") -> Estimate:
    def gae(lam: float | Tensor) -> tuple[Tensor, Tensor]:
        return masked_gae(
            rollouts.rewards,
            rollouts.values,
            rollouts.mask,
            gamma=algorithm.gamma_token,
            lam=lam,
            bootstrap=rollouts.bootstrap,
        )

    alpha = algorithm.lam_length
    found, returns = gae(length_lambda(rollouts.mask, alpha) if alpha else algorithm.lam_token)
    return Estimate(found, returns if algorithm.lam_critic is None else gae(algorithm.lam_critic)[1])


def _turn_gae(rollouts: Rollouts, algorithm: "AlgorithmSettings") -> Estimate:
    settings = algorithm.model_dump(include={"gamma_turn", "lam_turn", "turn_value"})
    # Turn GAE reads only each reply's last token, which would drop the rest of its KL.
    rewards = sum_onto_turn_ends(rollouts.rewards, rollouts.mask)
    found = turn_gae(rewards, rollouts.values, rollouts.mask, bootstrap=rollouts.bootstrap, **settings)
    return Estimate(*found, turn_value_mask(rollouts.mask, algorithm.turn_value))


def _bi_level_gae(rollouts: Rollouts, algorithm: "AlgorithmSettings") -> Estimate:
    settings = algorithm.model_dump(include={"gamma_turn", "lam_turn", "turn_value", "gamma_token", "lam_token"})
    return Estimate(
        *bi_level_gae(rollouts.rewards, rollouts.values, rollouts.mask, bootstrap=rollouts.bootstrap, **settings)
    )


BY_EPISODE = {"group": group_advantages, "centred": centred_advantages, "leave_one_out": leave_one_out}
"""The estimators that give all of an episode's tokens one advantage."""

_BUILT_IN: dict[str, Estimator] = {
    **{name: _by_episode(compare) for name, compare in BY_EPISODE.items()},
    "gigpo": _gigpo,
    "reward_to_go": _reward_to_go,
    "none": _by_episode(lambda totals, _: torch.zeros_like(totals)),
    "masked_gae": _masked_gae,
    "turn_gae": _turn_gae,
    "bi_level_gae": _bi_level_gae,
}


def estimator_named(name: str) -> Estimator:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    own = import_named(name, "estimator", callable, "rollouts")

    def checked(rollouts: Rollouts, _: "AlgorithmSettings") -> Estimate:
        with blamed_on(name):
            result = own(rollouts)
        found, shape = result if isinstance(result, tuple) else (result,), rollouts.mask.shape
        if len(found) not in (1, 2) or not all(isinstance(one, Tensor) and one.shape == shape for one in found):
            raise UsageError(
                f"{name} must return advantages, or (advantages, returns), as torch tensors shaped like the mask"
            )
        if not all(one[rollouts.mask].isfinite().all() for one in found):
            raise UsageError(f"{name} returned a value that is not finite; a group may hold just one episode")
        found_advantages, *returns = (one.detach().float() for one in found)
        return Estimate(found_advantages, returns[0] if returns else found_advantages + rollouts.values)

    return checked
