"""Advantages for episodes whose turns form a tree, as a program's calls do."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch.nn.utils.rnn import pad_sequence

from worldloop.algorithms.advantages import BY_EPISODE, Estimate, Rollouts, estimator_named, turn_starts
from worldloop.episode import Episode

if TYPE_CHECKING:
    from worldloop.recipes.algorithm import AlgorithmSettings


def branches_of(episode: Episode) -> list[list[int]]:
    """The turns on the way to each turn that no other continues. The branch of the last turn comes first."""
    paths: list[list[int]] = []
    for index, turn in enumerate(episode.turns):
        parent = turn.call.parent if turn.call else index - 1 if index else None
        paths.append([*(() if parent is None else paths[parent]), index])
    continued = {turn for path in paths for turn in path[:-1]}
    return [path for path in reversed(paths) if path[-1] not in continued]


def estimate_over_branches(rollouts: Rollouts, algorithm: "AlgorithmSettings") -> Estimate:
    """Runs the estimator along each branch, and gives a turn the mean over the branches that it is on.

    The last turn's reward is the episode's outcome, and comes at the end of every branch. Any other turn's reward
    counts only for its own branches. So a return never passes through the calls of an unrelated conversation.
    """
    estimator, trees = estimator_named(algorithm.advantage), [branches_of(one) for one in rollouts.episodes]
    if algorithm.advantage in BY_EPISODE or all(len(tree) == 1 for tree in trees):
        return estimator(rollouts, algorithm)
    turn_of = (turn_starts(rollouts.mask).cumsum(1) - 1).where(rollouts.mask, -1)
    advantages, returns, valued, counts = torch.zeros(4, *rollouts.mask.shape)
    for rank in range(max(map(len, trees))):
        # Each episode has one row, so that its group is compared as it is. One with fewer branches repeats its first.
        paths = [tree[rank if rank < len(tree) else 0] for tree in trees]
        along, columns = _along(rollouts, paths, turn_of, algorithm.reward_at == "episode")
        found, counted = estimator(along, algorithm), along.mask & torch.tensor([[rank < len(t)] for t in trees])
        parts = (found.advantages, found.returns, along.mask if found.valued is None else found.valued, along.mask)
        for total, part in zip((advantages, returns, valued, counts), parts, strict=True):
            if part is not None:
                total.scatter_add_(1, columns, part.float() * counted)
    counts = counts.clamp(min=1)
    return Estimate(advantages / counts, None if found.returns is None else returns / counts, valued > 0)


def _along(
    rollouts: Rollouts, paths: list[list[int]], turn_of: torch.Tensor, whole_reward: bool
) -> tuple[Rollouts, torch.Tensor]:
    """The rollouts cut down to one path each, and the columns that their tokens come from. Column 0 is a gap."""
    gap = torch.zeros(1, dtype=torch.long)
    rows = [
        torch.cat([piece for turn in path for piece in (gap, (own == turn).nonzero().flatten())])
        for own, path in zip(turn_of, paths, strict=True)
    ]
    columns, episodes = pad_sequence(rows, batch_first=True), []
    mask, rewards, values = (one.gather(1, columns) for one in (rollouts.mask, rollouts.rewards, rollouts.values))
    for index, (episode, path) in enumerate(zip(rollouts.episodes, paths, strict=True)):
        episodes.append(replace(episode, turns=tuple(episode.turns[turn] for turn in path)))
        if path[-1] != len(episode.turns) - 1:
            rewards[index, len(rows[index]) - 1] += episode.reward if whole_reward else episode.turns[-1].reward
    return replace(rollouts, episodes=episodes, mask=mask, rewards=rewards, values=values), columns
