"""Each preset's loss, written from its definition with loops and nothing from worldloop.

An episode is a `Play`, with a list of tokens for each turn. Only `new` and `value` carry a gradient.
"""

from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, stdev

import torch


@dataclass
class Token:
    new: torch.Tensor
    value: torch.Tensor
    old: float
    reference: float
    old_value: float


@dataclass
class Play:
    group: int
    turns: list
    rewards: list
    states: list
    correct: bool

    @property
    def tokens(self):
        return [token for turn in self.turns for token in turn]

    def token_rewards(self, beta=0.0):
        return [
            (reward if token is turn[-1] else 0.0) - beta * (token.old - token.reference)
            for turn, reward in zip(self.turns, self.rewards, strict=True)
            for token in turn
        ]


def mean(terms):
    return sum(terms) / len(terms)


def clipped(u, advantage, low=0.2, high=0.2):
    return torch.minimum(u * advantage, u.clamp(1 - low, 1 + high) * advantage)


def surrogates(plays, advantages, high=0.2):
    """L(u, A) for each token of each play."""
    return [
        [clipped((token.new - token.old).exp(), a, high=high) for token, a in zip(play.tokens, row, strict=True)]
        for play, row in zip(plays, advantages, strict=True)
    ]


def flat(rows):
    return [item for row in rows for item in row]


def standardised(value, peers):
    return (value - fmean(peers)) / (stdev(peers) + 1e-6) if max(peers) - min(peers) > 1e-9 else 0.0


def whitened(rows):
    centre, spread = fmean(flat(rows)), stdev(flat(rows))
    return [[(a - centre) / (spread**2 + 1e-8) ** 0.5 for a in row] for row in rows]


def on_every_token(plays, advantage):
    """`advantage` takes a play's reward, and those of its whole group."""
    return [
        [advantage(sum(play.rewards), [sum(peer.rewards) for peer in plays if peer.group == play.group])]
        * len(play.tokens)
        for play in plays
    ]


def gae(rewards, values, gamma, lam):
    deltas = [r + gamma * after - now for r, now, after in zip(rewards, values, [*values[1:], 0.0], strict=True)]
    return [sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[i:])) for i in range(len(deltas))]


def value_loss(pairs):
    errors = []
    for token, target in pairs:
        held = token.old_value + (token.value - token.old_value).clamp(-0.5, 0.5)
        errors.append(0.5 * torch.maximum((token.value - target) ** 2, (held - target) ** 2))
    return mean(errors)


def grpo(plays, beta=0.0):
    per_play = []
    for play, row in zip(plays, surrogates(plays, on_every_token(plays, standardised)), strict=True):
        ks = [(token.reference - token.new).exp() for token in play.tokens]
        per_play.append(mean([term - beta * (k - k.log() - 1) for term, k in zip(row, ks, strict=True)]))
    return -mean(per_play)


def t_grpo(plays):
    """Its bonus is a reward, and is tested as one."""
    return grpo(plays, 0.04)


def dr_grpo(plays, constant):
    advantages = on_every_token(plays, lambda reward, group: reward - fmean(group))
    return -mean([sum(row) / constant for row in surrogates(plays, advantages)])


def rloo(plays):
    advantages = on_every_token(plays, lambda reward, group: reward - (sum(group) - reward) / (len(group) - 1))
    return -mean([mean(row) for row in surrogates(plays, advantages)])


def reinforce_pp(plays):
    to_go = [[sum(play.token_rewards(0.01)[i:]) for i in range(len(play.tokens))] for play in plays]
    return -mean(flat(surrogates(plays, whitened(to_go))))


def dapo(plays):
    return -mean(flat(surrogates(plays, on_every_token(plays, standardised), high=0.28)))


def cispo(plays):
    advantages = flat(on_every_token(plays, standardised))
    tokens = [token for play in plays for token in play.tokens]
    return -mean([min((t.new.detach() - t.old).exp(), 5) * a * t.new for t, a in zip(tokens, advantages, strict=True)])


def gspo(plays):
    ratios = [mean([token.new - token.old for token in play.tokens]).exp() for play in plays]
    advantages = on_every_token(plays, standardised)
    return -mean([clipped(ratio, row[0], 3e-4, 4e-4) for ratio, row in zip(ratios, advantages, strict=True)])


def gigpo(plays):
    def discounted(play, t):
        return sum(0.95**k * reward for k, reward in enumerate(play.rewards[t:]))

    advantages = []
    for play, by_episode in zip(plays, on_every_token(plays, standardised), strict=True):
        advantages.append([])
        for t, turn in enumerate(play.turns):
            peers = [
                discounted(peer, s)
                for peer in plays
                for s, state in enumerate(peer.states)
                if peer.group == play.group and state == play.states[t]
            ]
            advantages[-1] += [by_episode[0] + standardised(discounted(play, t), peers)] * len(turn)
    return -mean([mean(row) for row in surrogates(plays, advantages)])


def ppo(plays, lam=lambda play: 1.0, high=0.2):
    advantages, targets = [], []
    for play in plays:
        rewards, values = play.token_rewards(), [token.old_value for token in play.tokens]
        advantages.append(gae(rewards, values, 1.0, lam(play)))
        targets += [(token, sum(rewards[i:])) for i, token in enumerate(play.tokens)]
    return -mean(flat(surrogates(plays, whitened(advantages), high))) + value_loss(targets)


def turn_ppo(plays):
    advantages, targets = [], []
    for play in plays:
        by_turn = list(zip(play.turns, gae(play.rewards, [t[0].old_value for t in play.turns], 0.95, 1.0), strict=True))
        advantages.append([a for turn, a in by_turn for _ in turn])
        targets += [(turn[0], a + turn[0].old_value) for turn, a in by_turn]
    return -mean(flat(surrogates(plays, whitened(advantages)))) + value_loss(targets)


def bi_level_ppo(plays):
    advantages = []
    for play in plays:
        advantages.append([])
        for turn, a in zip(
            play.turns, gae(play.rewards, [t[-1].old_value for t in play.turns], 0.95, 1.0), strict=True
        ):
            inside = [a]
            for token, following in reversed(list(pairwise(turn))):
                inside.insert(0, following.old_value - token.old_value + inside[0])
            advantages[-1] += inside
    tokens = [token for play in plays for token in play.tokens]
    targets = [(token, a + token.old_value) for token, a in zip(tokens, flat(advantages), strict=True)]
    return -mean(flat(surrogates(plays, whitened(advantages)))) + value_loss(targets)


def vc_ppo(plays):
    return ppo(plays, lambda play: 0.95)


def vapo(plays):
    correct = [-token.new for play in plays if play.correct for token in play.tokens]
    loss = ppo(plays, lambda play: min(max(1 - 1 / (0.05 * len(play.tokens)), 0), 1), high=0.28)
    return loss + (0.1 * mean(correct) if correct else 0.0)
