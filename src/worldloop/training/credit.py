"""From rewarded episodes to a batch with advantages."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from worldloop.algorithms import advantages as estimators
from worldloop.episode import Episode, Trace
from worldloop.recipes.schema import AlgorithmSettings
from worldloop.training.batch import Batch, make_batch, samples_of, traces_of
from worldloop.training.learner import Learner


def assign_credit(episodes: Sequence[Episode], algorithm: AlgorithmSettings, learner: Learner) -> Batch:
    batch = make_batch(episodes)
    mask = _reply_mask(episodes)

    def spread(compact: Tensor) -> Tensor:
        return torch.zeros(mask.shape).masked_scatter(mask, compact)

    rewards = _place_rewards(episodes, mask, algorithm)
    if algorithm.kl:
        reference = learner.reference_logprobs(batch.all_samples)
        batch = replace(batch, reference_logprobs=reference)
        if algorithm.kl_in == "reward":
            rewards -= algorithm.kl * spread(batch.old_logprobs - reference)

    if algorithm.has_critic:
        values = _values([traces_of(episode) for episode in episodes], learner)
        advantages, returns, valued = _gae(algorithm, rewards, spread(values), mask, _bootstrap(episodes, learner))
        batch = replace(batch, old_values=values, returns=returns[mask], has_return=valued[mask])
    else:
        # Float64 keeps equal totals equal, whichever tokens their parts were placed on.
        groups = torch.tensor([episode.group for episode in episodes])
        totals = rewards.double().sum(1).round(decimals=6).float()
        advantages = estimators.group_advantages(totals, groups)[:, None] * mask
    if algorithm.whiten:
        advantages = estimators.whiten(advantages, mask)
    return replace(batch, advantages=advantages[mask])


def _reply_mask(episodes: Sequence[Episode]) -> Tensor:
    """[episodes, tokens], with one false in place of each observation."""
    rows = [[on for trace in traces_of(episode) for on in [False] + [True] * len(trace.ids)] for episode in episodes]
    width = max(map(len, rows))
    return torch.tensor([row + [False] * (width - len(row)) for row in rows])


def _place_rewards(episodes: Sequence[Episode], mask: Tensor, algorithm: AlgorithmSettings) -> Tensor:
    paid: list[float] = []
    for episode in episodes:
        if algorithm.reward_at == "episode":
            paid += [0.0] * (len(episode.turns) - 1) + [episode.reward]
        else:
            paid += [turn.reward for turn in episode.turns]
    return torch.zeros(mask.shape).masked_scatter(estimators.turn_ends(mask), torch.tensor(paid).float())


def _values(episodes: Sequence[Sequence[Trace]], learner: Learner) -> Tensor:
    """[reply tokens]: the sampler's values, or else those of a forward pass."""
    if all(trace.values for traces in episodes for trace in traces):
        return torch.tensor([value for traces in episodes for trace in traces for value in trace.values])
    return learner.values([sample for traces in episodes for sample in samples_of(traces)])


def _bootstrap(episodes: Sequence[Episode], learner: Learner) -> Tensor:
    """[episodes]: the value of the state at which the environment truncated each one, or 0."""
    cut = {index: episode.lookahead for index, episode in enumerate(episodes) if episode.lookahead}
    values = torch.zeros(len(episodes))
    values[list(cut)] = _values([[trace] for trace in cut.values()], learner)
    return values


def _gae(
    algorithm: AlgorithmSettings, rewards: Tensor, values: Tensor, mask: Tensor, bootstrap: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Advantages, returns, and the tokens at which the critic has a target."""
    if algorithm.advantage == "masked_gae":
        gamma, lam = algorithm.gamma_token, algorithm.lam_token
        return *estimators.masked_gae(rewards, values, mask, gamma=gamma, lam=lam, bootstrap=bootstrap), mask
    turn_level = algorithm.model_dump(include={"gamma_turn", "lam_turn", "turn_value"})
    if algorithm.advantage == "turn_gae":
        # Turn GAE reads only each reply's last token, which would drop the rest of its KL.
        rewards = estimators.sum_onto_turn_ends(rewards, mask)
        valued = estimators.turn_value_mask(mask, algorithm.turn_value)
        return *estimators.turn_gae(rewards, values, mask, bootstrap=bootstrap, **turn_level), valued
    token_level = algorithm.model_dump(include={"gamma_token", "lam_token"})
    return *estimators.bi_level_gae(rewards, values, mask, bootstrap=bootstrap, **turn_level, **token_level), mask
