"""The learner: it updates the policy, and owns the current stage's optimiser, critic and reference."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from worldloop.algorithms.losses import adapted_kl_weight, clipped_value_loss
from worldloop.algorithms.off_policy import effective_sample_share, truncated_importance_weights
from worldloop.checkpoints import (
    LEARNER_FILE,
    POLICY_FILE,
    load_tensors,
    optimizer_tensors,
    restore_optimizer,
    save_tensors,
)
from worldloop.errors import NEW_RUN, RunError
from worldloop.inference.engine import ValueHead
from worldloop.models.critic import Critic
from worldloop.models.logprobs import MicroBatch, Sample, micro_batches, parity_is_lost, per_token
from worldloop.models.policy_model import SHRINK_THE_MODEL, PolicyModel, TokenBudget, copy_weights, local
from worldloop.recipes.schema import Stage
from worldloop.training.batch import Batch, Loss, Objective
from worldloop.training.optimizers import can_restore, is_adapter, optimizer_class

log = logging.getLogger(__name__)

LIKELIEST = 16  # of the reference's tokens, over which `kl_estimator: top_k` sums
# About the most that an update moves a value head's output. With far less, the shared layers bend to fit the returns.
_VALUE_STEP = 0.1
_CPU_TOKENS = 512
_CPU_HIDDEN_STATES = 2**23  # numbers, over all layers. A micro-batch keeps about 70 bytes for each.


def useful_tokens(budget: int, config: Any, device_kind: str) -> int:
    """The tokens in a micro-batch. On a CPU a large model gains no speed from a large one, which only takes memory."""
    if device_kind != "cpu":
        return budget
    return min(budget, max(_CPU_TOKENS, _CPU_HIDDEN_STATES // (config.hidden_size * config.num_hidden_layers)))


class Learner:
    """Updates `policy` in place, on one device. `distributed/fsdp.py` overrides the last methods for many ranks.

    `can_save` is false from a step's first change to the weights until its last.
    """

    def __init__(self, policy: PolicyModel, micro_batch_tokens: int) -> None:
        self.policy = policy
        tokens = useful_tokens(micro_batch_tokens, policy.config, policy.device.type)
        self.budget = TokenBudget("memory.micro_batch_tokens", tokens)

    def begin_stage(self, stage: Stage, objective: Objective) -> None:
        """Starts a new optimiser, and a critic and a reference if the objective needs them."""
        self._release()
        self.stage, self.objective, self.can_save = stage, objective, True
        self._kl_weight = torch.tensor(objective.kl, dtype=torch.float64)
        self.critic = Critic(self.policy, objective.critic == "model") if objective.critic else None
        self._shard()
        self.reference = self.policy.snapshot() if objective.kl else {}
        self._parts = {"policy": self.policy.trainable(), "critic": self.critic.trainable() if self.critic else {}}
        own, output = self._parts["policy"].values(), set(self.policy.head.parameters())
        head_lr = _VALUE_STEP / self.policy.width if objective.critic == "head" else 0.0
        rates = [
            ([parameter for parameter in own if parameter not in output], stage.lr),
            ([parameter for parameter in own if parameter in output], stage.output_lr or stage.lr),
            (list(self._parts["critic"].values()), stage.critic_lr or max(stage.lr, head_lr)),
        ]
        groups = [{"params": parameters, "peak_lr": rate} for parameters, rate in rates if parameters]
        adapters = [weight for part in self._parts.values() for name, weight in part.items() if is_adapter(name)]
        optimizer = optimizer_class(stage.optimizer, adapters)
        self.optimizer = optimizer(groups, betas=(0.9, stage.beta2), weight_decay=stage.weight_decay)

    @property
    def value_head(self) -> ValueHead | None:
        """The critic, if it reads the policy's own hidden states, so that the sampler can give its values."""
        return self.critic.values if self.critic and not self.critic.is_separate else None

    @property
    def kl_weight(self) -> float:
        return self._kl_weight.item()

    def values(self, samples: Sequence[Sample]) -> Tensor:
        """The critic's values [reply tokens]."""
        assert self.critic is not None
        return self.budget.run(partial(self._per_token, self.critic.backbone, self.critic.forward, samples)).cpu()

    def logprobs(self, samples: Sequence[Sample]) -> Tensor:
        return self.budget.run(partial(self._logprobs, samples)).cpu()

    def unscaled_logprobs(self, samples: Sequence[Sample]) -> Tensor:
        """The log-probabilities at a temperature of 1, whatever the stage's is."""
        read = partial(self._per_token, self.policy, lambda micro: micro.score(self.policy, 1.0)[0], samples)
        return self.budget.run(read).cpu()

    def reference_logprobs(self, samples: Sequence[Sample]) -> Tensor:
        with self.policy.using(self.reference):
            return self.budget.run(partial(self._logprobs, samples)).cpu()

    def reference_likeliest(self, samples: Sequence[Sample]) -> Tensor:
        """[reply tokens, 2, k]: the log-probabilities and the ids of the reference's likeliest tokens."""
        policy, count = self.policy, min(LIKELIEST, len(self.policy.head.weight))
        read = partial(MicroBatch.likeliest, policy=policy, temperature=self.objective.temperature, count=count)
        with policy.using(self.reference):
            return self.budget.run(partial(self._per_token, policy, read, samples, shape=(2, count))).cpu()

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        """Takes the stage's step number `step`, counted from 0, and returns its metrics."""
        objective = self.objective
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * _schedule(self.stage, step)
        metrics = {"lr": self.optimizer.param_groups[0]["lr"], "reply_tokens": len(batch.episodes)}
        frozen = step < objective.critic_warmup
        first, *later = batch.split(self.stage.minibatch, self.policy.device)
        later = [self._with_old_logprobs(minibatch) for minibatch in later]
        # The first update's own forward pass gives pi_old, so that its ratios are exactly 1 in any precision.
        losses, logprobs = self.budget.run(partial(self.backward, replace(first, old_logprobs=None)))
        minibatches = [replace(first, old_logprobs=logprobs), *later]
        if objective.needs_old_logprobs:
            old = torch.cat([one.old_logprobs for one in minibatches if one.old_logprobs is not None]).cpu()
            metrics |= self._gap_from_sampler(batch, old)
        totals = [self._optimizer_step(losses, frozen)]
        for minibatch in (minibatches * self.stage.epochs)[1:]:
            totals.append(self._optimizer_step(self.budget.run(partial(self.backward, minibatch))[0], frozen))
        metrics |= {name: fmean(total[name] for total in totals) for name in totals[0]} | _explained_variance(batch)
        if objective.kl_target and not frozen:
            metrics["kl_weight"] = self.kl_weight
            share = len(batch.samples) / objective.kl_horizon
            self._kl_weight.fill_(adapted_kl_weight(self.kl_weight, metrics["kl"], objective.kl_target, share))
        self.can_save = True
        return metrics

    def backward(self, batch: Batch, max_tokens: int) -> tuple[dict[str, float], Tensor]:
        """Leaves the batch's gradient on the weights. Returns the losses, and each token's log-probability."""
        self.optimizer.zero_grad()
        objective, critic = self.objective, self.critic
        loss = objective.loss(batch, self.kl_weight, partial(self._logprobs, batch.all_samples, max_tokens))
        logprobs = torch.zeros_like(batch.sampled_logprobs)

        def policy_loss(micro: MicroBatch) -> Tensor:
            others = loss.other_tokens(micro.index)
            scores = micro.score(self.policy, objective.temperature, objective.needs_entropy_gradient, others)
            found, entropy, hidden = scores
            own = found if others is None else found[:, 0]
            logprobs[micro.index] = own.detach()
            total = loss(micro.index, own, entropy)
            if others is not None:
                total = total + loss.of_other_tokens(micro.index, found[:, 1:])
            if critic and not critic.is_separate:
                return total + value_loss(loss, objective, micro.index, critic.values(hidden))
            return total

        # A second model has a pass of its own, so that only one model's activations are held at a time.
        passes = [(self.policy, policy_loss)]
        if critic and critic.is_separate:
            passes.append(
                (critic.backbone, lambda micro: value_loss(loss, objective, micro.index, critic.forward(micro)))
            )
        for micro in self._micro_batches(batch.all_samples, max_tokens):
            for model, work in passes:
                total = self._forward(model, work, micro)
                loss.totals["loss"] += total.item()
                total.backward()
            micro.finish()
        if objective.hindsight:
            loss.totals["hindsight_nll"] = self._learn_corrections(batch, max_tokens)
            loss.totals["loss"] += objective.hindsight * loss.totals["hindsight_nll"]
        totals = self._sum(torch.tensor(list(loss.totals.values()), dtype=torch.float64))
        return dict(zip(loss.totals, totals.tolist(), strict=True)), self._sum(logprobs)

    def save(self, folder: Path) -> None:
        self._write(self._parts["policy"], folder / POLICY_FILE)
        self._write(self._own_weights() | optimizer_tensors(self.optimizer, self._parts), folder / LEARNER_FILE)

    def restore(self, folder: Path) -> None:
        """Loads everything but the policy's weights, however many ranks saved it.

        A fork may have another critic, KL term or optimiser than the checkpoint. Such a part starts anew.
        """
        saved, own, fitting = load_tensors(folder / LEARNER_FILE), self._own_weights(), {"policy"}
        for part in dict.fromkeys(name.partition("/")[0] for name in own):
            ours, theirs = ([name for name in names if name.startswith(f"{part}/")] for names in (own, saved))
            if set(ours) == set(theirs):
                copy_weights({name: own[name] for name in ours}, {name: self._rows(saved[name]) for name in ours})
                fitting.add(part)
            else:
                name = {"kl": "KL weight", "reference": "reference for the KL"}.get(part, part)
                log.info("the checkpoint has no such %s, so that starts anew", name)
        states = [name for name in saved if name.startswith("optimizer/")]
        if not can_restore(self.stage.optimizer, states):
            log.info("the checkpoint has another optimiser's state, so that starts anew")
        else:
            restore_optimizer(
                self.optimizer, {part: self._parts[part] for part in fitting & {*self._parts}}, saved, self._rows
            )

    def _learn_corrections(self, batch: Batch, max_tokens: int) -> float:
        """Adds their gradient. Returns their NLL, divided by the number of the batch's reply tokens."""

        def nll(micro: MicroBatch) -> Tensor:
            return -micro.score(self.policy, 1.0)[0].sum() / len(batch.episodes)

        total = 0.0
        for micro in self._micro_batches([one for episode in batch.corrections for one in episode], max_tokens):
            found = self._forward(self.policy, nll, micro)
            (self.objective.hindsight * found).backward()
            micro.finish()
            total += found.item()
        return total

    def _release(self) -> None:
        """Frees what the last stage held, before the next one allocates its own."""
        for name in ("optimizer", "critic", "reference", "_parts"):
            vars(self).pop(name, None)

    def _own_weights(self) -> dict[str, Tensor]:
        parts: dict[str, Mapping[str, Tensor]] = {"critic": self._parts["critic"], "reference": self.reference}
        if self.objective.kl_target:
            parts["kl"] = {"weight": self._kl_weight}
        return {f"{part}/{name}": local(value) for part, values in parts.items() for name, value in values.items()}

    def _with_old_logprobs(self, batch: Batch) -> Batch:
        if not self.objective.needs_old_logprobs or batch.old_logprobs is not None:
            return batch
        return replace(batch, old_logprobs=self.budget.run(partial(self._logprobs, batch.all_samples)))

    def _logprobs(self, samples: Sequence[Sample], max_tokens: int) -> Tensor:
        policy, temperature = self.policy, self.objective.temperature
        return self._per_token(policy, lambda micro: micro.score(policy, temperature)[0], samples, max_tokens)

    def _per_token(
        self,
        model: PolicyModel,
        read: Callable[[MicroBatch], Tensor],
        samples: Sequence[Sample],
        max_tokens: int,
        shape: Sequence[int] = (),
    ) -> Tensor:
        batches = self._micro_batches(samples, max_tokens)
        return self._sum(per_token(model, samples, batches, partial(self._forward, model, read), shape))

    def _optimizer_step(self, losses: dict[str, float], frozen: bool) -> dict[str, float]:
        """Clips and applies the gradient that `backward` left, and adds its norm to the losses."""
        policy, critic = (list(part.values()) for part in self._parts.values())
        for parameter in policy if frozen else ():
            parameter.grad = None  # so that the optimiser passes over it
        norms = []
        for model in [policy, critic] if self.critic and self.critic.is_separate else [policy + critic]:
            norm = self._norm([local(parameter.grad) for parameter in model if parameter.grad is not None])
            nn.utils.clip_grads_with_norm_(model, self.stage.grad_clip, norm)
            norms.append(norm.item())
        if not all(map(math.isfinite, [losses["loss"], *norms])):
            raise RunError(
                f"the loss or its gradient is not finite; check the rewards, or lower the learning rate {NEW_RUN}"
            )
        self.can_save = False
        try:
            self.optimizer.step()
        except torch.OutOfMemoryError:
            raise RunError(f"the optimiser's state does not fit in GPU memory; {SHRINK_THE_MODEL}") from None
        self.optimizer.zero_grad()
        return losses | {"grad_norm": norms[0]}

    def _gap_from_sampler(self, batch: Batch, old_logprobs: Tensor) -> dict[str, float]:
        sampled = batch.sampler_logprobs(old_logprobs)
        if batch.off_policy:
            weights = truncated_importance_weights(old_logprobs, sampled, cap=batch.importance_cap)
            return {"importance": weights.mean().item(), "effective_share": effective_sample_share(weights)}
        gaps = (old_logprobs - sampled).abs()
        if parity_is_lost(gaps, self.policy.dtype):
            log.warning("the learner's log-probabilities are up to %.2g from the sampler's", gaps.max())
        return {"parity_gap": gaps.max().item(), "parity_gap_mean": gaps.mean().item()}

    def gather_weights(self, steps: int) -> PolicyModel:
        """The whole policy, with the weights after the `steps` steps that have been taken."""
        return self.policy

    def _shard(self) -> None:
        """Spreads the weights over the ranks, before an optimiser is made for them."""

    def _micro_batches(self, samples: Sequence[Sample], max_tokens: int) -> Iterable[MicroBatch]:
        return micro_batches(self.policy, samples, max_tokens)

    def _forward(self, model: PolicyModel, work: Callable[[MicroBatch], Tensor], micro: MicroBatch) -> Tensor:
        """Runs `work`, which alone may read the model's weights."""
        return work(micro)

    def _sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks."""
        return tensor

    def _norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    def _rows(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor."""
        return whole

    def _write(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        save_tensors(tensors, path)


def value_loss(loss: Loss, objective: Objective, index: Tensor, values: Tensor) -> Tensor:
    """A micro-batch's share of the critic's loss, averaged as the policy's `loss` is."""
    batch = loss.batch
    assert batch.old_values is not None and batch.returns is not None and batch.has_return is not None
    errors = clipped_value_loss(values, batch.old_values[index], batch.returns[index], clip=objective.value_clip)
    return objective.value_weight * loss.term("value_loss", errors, index, loss.weights_over(batch.has_return))


def _schedule(stage: Stage, step: int) -> float:
    rise = min((step + 1) / stage.warmup, 1.0) if stage.warmup else 1.0
    if stage.lr_schedule == "cosine":
        return rise * (1 - stage.lr_decay * (1 - math.cos(math.pi * step / stage.steps)) / 2)
    return rise * (1 - stage.lr_decay * step / stage.steps)


def _explained_variance(batch: Batch) -> dict[str, float]:
    """The share of the returns' variance that the critic explained, before the update."""
    if batch.returns is None or batch.old_values is None:
        return {}
    returns, values = batch.returns[batch.has_return], batch.old_values[batch.has_return]
    if len(returns) < 2 or returns.var() == 0:
        return {}
    return {"explained_variance": 1 - ((returns - values).var() / returns.var()).item()}
