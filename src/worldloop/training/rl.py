"""The RL stage: it rewards and filters groups of episodes, estimates their advantages, and has the policy loss."""

import itertools
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from worldloop.algorithms.advantages import Rollouts, estimator_named, turn_ends, whiten
from worldloop.algorithms.branches import estimate_over_branches
from worldloop.algorithms.filters import filter_of, groups_of, has_spread
from worldloop.algorithms.losses import (
    LossInputs,
    cispo_loss,
    clipped_policy_loss,
    custom_loss,
    kl_estimate,
    shared_log_ratios,
    token_weights,
    top_k_kl,
)
from worldloop.algorithms.off_policy import staleness, truncated_importance_weights
from worldloop.episode import Episode, TokenTrace, derive_seed
from worldloop.models.base import Sampling
from worldloop.models.renderer import ChatRenderer
from worldloop.recipes.algorithm import AlgorithmSettings
from worldloop.recipes.cluster import IMPORTANCE_CAP
from worldloop.recipes.schema import Stage
from worldloop.rewards.compose import penalties_of
from worldloop.rollout.play import Actor
from worldloop.rollout.scores import with_custom_parts
from worldloop.runs.episodes import evenly
from worldloop.training.batch import Batch, Loss, Objective, make_batch, samples_of, traces_of
from worldloop.training.collector import StepEpisodes
from worldloop.training.distillation import Teacher
from worldloop.training.hindsight import corrections_of
from worldloop.training.learner import Learner
from worldloop.training.replay_buffer import ReplayBuffer
from worldloop.training.run_logger import answer_of, most_frequent
from worldloop.training.stage import RunContext, TrainingStage
from worldloop.training.temporal import TemporalBonus, bonus_cancels, shuffled_accuracies

log = logging.getLogger(__name__)

CONFIDENT = 0.6  # the reference's largest probability, above which `kl_confident` applies


class RlStage(TrainingStage):
    """Runs the kind `rl`."""

    def __init__(self, context: RunContext, index: int, actor: Actor | None) -> None:
        algorithm = context.recipe.stages[index].algorithm
        assert algorithm is not None
        super().__init__(context, index, actor, algorithm.retries, context.recipe.cluster.ahead)
        self.algorithm = algorithm
        self.objective = policy_objective(self.algorithm, self.agent.sampling, self.settings.loss)
        self._penalties = penalties_of(self.algorithm, self.agent.sampling.max_tokens)
        self._compares_episodes = algorithm.compares_episodes
        self._teacher: Teacher | None = None
        self._replay = ReplayBuffer(algorithm.replay, algorithm.replay_alpha) if algorithm.replay else None

    @staticmethod
    def check(settings: Stage) -> None:
        assert settings.algorithm is not None
        estimator_named(settings.algorithm.advantage)
        filter_of(settings.algorithm)
        if settings.algorithm.critic_warmup >= settings.steps > 0:
            log.warning("only the critic learns in stage %s; lower critic_warmup, or raise steps", settings.name)

    @staticmethod
    async def check_with_model(context: RunContext, settings: Stage) -> None:
        if settings.teacher:
            await Teacher.load(settings.teacher, context.learner, context.collector.local_worker.agent)

    async def collect(self, step: int) -> StepEpisodes:
        if self.settings.teacher and not self._teacher:
            self._teacher = await Teacher.load(self.settings.teacher, self.context.learner, self.agent)
        sampling = DynamicSampling(
            self.algorithm, self.settings.tasks, partial(self._compute_rewards, step), self.settings.spare_tasks
        )
        while groups := sampling.next_groups:
            await sampling.add(await self.rollouts.episodes(step, groups))
        episodes, health = sampling.result(), self.context.logger.health
        health.check_policy(episodes.rewarded, self._compares_episodes)
        if self.algorithm.noise and step == self.start and not any(one.noised for one in episodes.rewarded):
            health.warn("no noise", "noise did nothing in the stage's first step; it is added to images and video only")
        turns = (turn for episode in episodes.rewarded for turn in episode.turns)
        if self.algorithm.hindsight and step == self.start and not any(turn.relabelled for turn in turns):
            needs = "an environment with a state, a strategy that thinks in tags, and valid actions"
            health.warn("no hindsight", f"hindsight did nothing in the stage's first step; it needs {needs}")
        if self._teacher and episodes.kept:
            episodes = replace(episodes, teacher_ratios=(ratios := await self._teacher.log_ratios(episodes.kept)))
            if not self._teacher.score and not ratios.any():
                lack = "no task had a reference answer or a solved episode to show"
                health.warn("no demonstration", f"the teacher self taught nothing in a step, since {lack}")
        return replace(episodes, metrics={**episodes.metrics, **diversity_metrics(episodes.rewarded)})

    async def _compute_rewards(self, step: int, episodes: Sequence[Episode]) -> list[Episode]:
        context, weight = self.context, self.algorithm.temporal_bonus
        if not weight:
            return await context.rewards.compute_rewards(episodes, self._penalties)
        mix = context.task_mix.mix_of(self.index)
        shuffled = await shuffled_accuracies(episodes, mix, context.collector, step, context.recipe.seed)
        rewarded = await context.rewards.compute_rewards(episodes, [*self._penalties, TemporalBonus(weight, shuffled)])
        if not shuffled:
            context.logger.health.warn(
                "no video", "no task of a step begins with a video, so temporal_bonus did nothing"
            )
        elif self.algorithm.advantage == "group" and bonus_cancels([one for one in rewarded if one.trainable]):
            context.logger.health.warn(
                "bonus cancels",
                "temporal_bonus changed no advantage in a step: where a group has only two different rewards, dividing "
                "by their spread cancels it. Set advantage=centred, or add another reward that varies",
            )
        return rewarded

    def make_batch(self, episodes: StepEpisodes, step: int) -> Batch | None:
        if not episodes.kept:
            return None
        cap, is_stale = self.context.recipe.cluster.importance_cap, staleness(episodes.kept, step) > 0
        batch = assign_credit(episodes.kept, self.algorithm, self.context.learner, episodes.scale, cap, is_stale)
        if self.algorithm.hindsight:
            policy = self.context.learner.policy
            limit = policy.context_limit(self.agent.sampling.max_context)
            batch = replace(batch, corrections=[corrections_of(one, policy.renderer, limit) for one in episodes.kept])
        if self._replay:
            self._before_replay = batch
            return self._replay.fill(episodes.kept, batch, derive_seed("replay", self.context.recipe.seed, step))
        if (ratios := episodes.teacher_ratios) is None or not self.settings.teacher or batch.advantages is None:
            return batch
        return replace(
            batch, advantages=batch.advantages - self.settings.teacher.weight * ratios, teacher_ratios=ratios
        )

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self._replay:
            self._replay.save(folder)

    def restore(self, folder: Path) -> None:
        super().restore(folder)
        if self._replay:
            self._replay.restore(folder)

    def examples(self, episodes: StepEpisodes, batch: Batch | None) -> Sequence[Episode]:
        batch = self._before_replay if batch and self._replay else batch
        renderer, most = self.context.learner.policy.renderer, self.context.recipe.logging.sample_episodes
        return with_advantages(episodes.kept, batch, renderer, most) if batch else ()


class DynamicSampling:
    """DAPO's dynamic sampling: asks for further groups until `wanted` pass the filter, or the resamples run out."""

    def __init__(
        self,
        algorithm: AlgorithmSettings,
        wanted: int,
        compute_rewards: Callable[[Sequence[Episode]], Awaitable[list[Episode]]],
        spare: int = 0,
    ) -> None:
        self._algorithm, self._wanted, self._compute_rewards = algorithm, wanted, compute_rewards
        self._sampled: list[Episode] = []
        self._rewarded: list[Episode] = []
        self._resamples = 0
        self.next_groups = range(wanted + spare)

    async def add(self, episodes: Sequence[Episode]) -> None:
        """Takes the episodes of `next_groups`, and sets that to those still needed."""
        for before, after in zip(episodes, await self._compute_rewards(episodes), strict=True):
            self._sampled.append(
                with_custom_parts(before, after) if after.trainable else after
            )  # A judge may have failed it.
            if after.trainable:
                self._rewarded.append(after)
        groups, wanted, drawn = groups_of(self._rewarded), self._wanted, self.next_groups.stop
        self._kept = kept = list(itertools.compress(groups, filter_of(self._algorithm)(groups) if groups else ()))[
            :wanted
        ]
        if len(kept) == wanted or self._resamples == self._algorithm.retries or not groups:
            self.next_groups = range(0)
            return
        # As many as should fill the gap, at the rate so far.
        more = min(math.ceil((wanted - len(kept)) * drawn / len(kept)), wanted) if kept else wanted
        self.next_groups, self._resamples = range(drawn, drawn + more), self._resamples + 1

    def result(self) -> StepEpisodes:
        kept, scale, metrics = self._kept, 1.0, {}
        if kept and self._algorithm.filter == "variance":
            scale = math.sqrt(len(kept) / min(len(groups_of(self._rewarded)), self._wanted))
        if self._algorithm.filter:
            metrics = {
                "groups_played": len(groups_of(self._sampled)),
                "groups_kept": len(kept),
                "retries": self._resamples,
            }
        return StepEpisodes(self._sampled, self._rewarded, list(itertools.chain(*kept)), scale, metrics)


def diversity_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """How varied and how long the policy's replies are."""
    if not episodes:
        return {}
    groups, replies = groups_of(episodes), sum(len(episode.turns) for episode in episodes)
    metrics = {
        "top_answer_share": most_frequent([answer_of(episode) for episode in episodes])[1],
        "reply_length": sum(episode.length for episode in episodes) / replies,
    }
    return metrics | ({"groups_with_spread": fmean(has_spread(groups))} if len(groups) < len(episodes) else {})


class PolicyLoss(Loss):
    """PPO's clipped surrogate or a `custom` loss, with off-policy correction and the entropy, NLL and KL terms."""

    def __init__(
        self,
        algorithm: AlgorithmSettings,
        reply_tokens: int,
        custom: str | None,
        batch: Batch,
        kl_weight: float,
        current_logprobs: Callable[[], Tensor],
    ) -> None:
        super().__init__(batch, algorithm.average, algorithm.max_length or reply_tokens * batch.max_turns)
        self.algorithm, self.kl_weight, self._custom = algorithm, kl_weight, custom and custom_loss(custom)
        self._solved_weights = token_weights(batch.solved, batch.episodes, "token")
        # A micro-batch holds whole samples, but an episode that is several samples may lie in several micro-batches.
        spans_samples = algorithm.ratio == "episode" and len(batch.all_samples) > len(batch.samples)
        self._current = current_logprobs() if spans_samples and batch.old_logprobs is not None else None

    def __call__(self, index: Tensor, logprobs: Tensor, entropy: Tensor) -> Tensor:
        batch, algorithm = self.batch, self.algorithm
        assert batch.advantages is not None
        old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs[index]
        new, low, high = logprobs, algorithm.clip_low, algorithm.clip_high
        if algorithm.ratio != "token":
            # The shared ratio's value, with each token's own gradient. These add up to the shared ratio's gradient.
            new = old + self._shared_log_ratios(index, logprobs.detach() - old) + (logprobs - logprobs.detach())
        if self._custom:
            surrogate = self._custom(LossInputs(logprobs, old, batch.advantages[index]))
        else:
            formula = cispo_loss if algorithm.surrogate == "cispo" else clipped_policy_loss
            surrogate = formula(new, old, batch.advantages[index], clip_low=low, clip_high=high)
        importance = truncated_importance_weights(old, batch.sampler_logprobs(old, index), cap=batch.importance_cap)
        loss = self.term("policy_loss", importance * surrogate, index)

        ratio = (new.detach() - old).exp()
        self.term("clip_fraction", ((ratio < 1 - low) | (ratio > 1 + high)).float(), index)
        self.term("update_kl", kl_estimate(old, logprobs.detach()), index)
        loss = loss - algorithm.entropy * self.term("entropy", entropy, index)
        if batch.teacher_ratios is not None:
            self.term("teacher_kl", batch.teacher_ratios[index], index)
        if algorithm.nll:
            loss = loss + algorithm.nll * self.term("nll", -logprobs, index, self._solved_weights)
        if batch.reference_logprobs is not None:
            kl = self.term("kl", kl_estimate(logprobs, batch.reference_logprobs[index]), index)
            if algorithm.kl_in == "loss":
                loss = loss + self.kl_weight * kl
        return loss

    def other_tokens(self, index: Tensor) -> Tensor | None:
        likeliest = self.batch.reference_likeliest
        return None if likeliest is None else likeliest[index, 1].long()

    def of_other_tokens(self, index: Tensor, logprobs: Tensor) -> Tensor:
        assert self.batch.reference_likeliest is not None
        algorithm, reference = self.algorithm, self.batch.reference_likeliest[index, 0]
        kl = top_k_kl(logprobs, reference)
        self.term("kl", kl, index)
        scale = torch.where(
            reference[:, 0].exp() > CONFIDENT, (algorithm.kl_confident or algorithm.kl) / algorithm.kl, 1
        )
        return self.kl_weight * (scale * kl * self.weights[index]).sum()

    def _shared_log_ratios(self, index: Tensor, log_ratios: Tensor) -> Tensor:
        batch = self.batch
        units = batch.replies if self.algorithm.ratio == "turn" else batch.episodes
        if self._current is None or batch.old_logprobs is None:
            return shared_log_ratios(log_ratios, units[index])
        return shared_log_ratios(self._current - batch.old_logprobs, units)[index]


def policy_objective(algorithm: AlgorithmSettings, sampling: Sampling, custom: str | None = None) -> Objective:
    return Objective(
        partial(PolicyLoss, algorithm, sampling.max_tokens, custom),
        sampling.temperature,
        needs_old_logprobs=True,
        needs_entropy_gradient=bool(algorithm.entropy),
        critic=algorithm.critic if algorithm.has_critic else None,
        **algorithm.model_dump(
            include={"critic_warmup", "value_weight", "value_clip", "kl", "kl_target", "kl_horizon", "hindsight"}
        ),
    )


def assign_credit(
    episodes: Sequence[Episode],
    algorithm: AlgorithmSettings,
    learner: Learner,
    scale: float = 1.0,
    importance_cap: float = IMPORTANCE_CAP,
    off_policy: bool = False,
) -> Batch:
    """Makes a batch with advantages. `off_policy` says that older weights sampled some of the episodes."""
    batch = replace(make_batch(episodes), importance_cap=importance_cap, off_policy=off_policy)
    mask = _reply_mask(episodes)

    def spread(compact: Tensor) -> Tensor:
        return torch.zeros(mask.shape).masked_scatter(mask, compact)

    rewards = _place_rewards(episodes, mask, algorithm)
    if algorithm.kl and algorithm.kl_estimator == "top_k":
        batch = replace(batch, reference_likeliest=learner.reference_likeliest(batch.all_samples))
    elif algorithm.kl:
        reference = learner.reference_logprobs(batch.all_samples)
        batch = replace(batch, reference_logprobs=reference)
        if algorithm.kl_in == "reward":
            # The advantages depend on pi_old here, so it cannot wait for the update's own forward pass.
            old = learner.logprobs(batch.all_samples)
            batch = replace(batch, old_logprobs=old)
            rewards -= learner.kl_weight * spread(old - reference)

    values, bootstrap = torch.zeros(mask.shape), torch.zeros(len(episodes))
    if learner.critic:
        values = spread(_values([traces_of(episode) for episode in episodes], learner))
        bootstrap = _bootstrap(episodes, learner)
    groups = torch.tensor([episode.group for episode in episodes])
    rollouts = Rollouts(episodes, mask, rewards, groups, values, bootstrap)
    of_programs = any(turn.call for episode in episodes for turn in episode.turns)
    estimate = (estimate_over_branches if of_programs else estimator_named(algorithm.advantage))(rollouts, algorithm)
    if learner.critic and estimate.returns is not None:
        valued = mask if estimate.valued is None else estimate.valued
        batch = replace(batch, old_values=values[mask], returns=estimate.returns[mask], has_return=valued[mask])
    advantages = whiten(estimate.advantages, mask) if algorithm.whiten else estimate.advantages
    return replace(batch, advantages=scale * advantages[mask])


def with_advantages(episodes: Sequence[Episode], batch: Batch, renderer: ChatRenderer, most: int) -> list[Episode]:
    """Some of a batch's episodes, with each token's text and advantage, for the report."""
    assert batch.advantages is not None
    shown = []
    for index in evenly(range(len(episodes)), most):
        advantages = iter(batch.advantages[batch.episodes == index].tolist())
        turns = [
            replace(turn, advantages=tuple((piece, round(next(advantages), 4)) for piece in renderer.pieces(trace.ids)))
            if (trace := turn.reply.trace)
            else turn
            for turn in episodes[index].turns
        ]
        shown.append(replace(episodes[index], turns=tuple(turns)))
    return shown


def _reply_mask(episodes: Sequence[Episode]) -> Tensor:
    """[episodes, tokens], with one false in place of each observation."""
    rows = [[on for trace in traces_of(episode) for on in [False] + [True] * len(trace.ids)] for episode in episodes]
    width = max(map(len, rows))
    return torch.tensor([row + [False] * (width - len(row)) for row in rows])


def _place_rewards(episodes: Sequence[Episode], mask: Tensor, algorithm: AlgorithmSettings) -> Tensor:
    rewards: list[float] = []
    for episode in episodes:
        if algorithm.reward_at == "episode":
            rewards += [0.0] * (len(episode.turns) - 1) + [episode.reward]
        else:
            rewards += [turn.reward for turn in episode.turns]
    return torch.zeros(mask.shape).masked_scatter(turn_ends(mask), torch.tensor(rewards).float())


def _values(episodes: Sequence[Sequence[TokenTrace]], learner: Learner) -> Tensor:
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
