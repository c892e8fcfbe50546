"""The learner's weights, gradients and optimiser state, split by rows over ranks with FSDP2.

The sharded model is built on `meta`, and each rank then reads its own rows. A rank that also samples needs all the
weights on its device, so there the frozen ones stay whole, and the policy, the critic and the sampler share them.
"""

import gc
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from worldloop.checkpoints import POLICY_FILE, load_tensors, save_tensors, shard_path
from worldloop.episode import Tokens
from worldloop.errors import UsageError
from worldloop.models.logprobs import MicroBatch, Sample, micro_batches
from worldloop.models.mapped import on_disk
from worldloop.models.policy_model import PolicyModel, check_fit, local
from worldloop.recipes.schema import Recipe, Stage
from worldloop.training.batch import Batch, Objective
from worldloop.training.distributed.rpc import Ranks
from worldloop.training.learner import Learner


def owners(lengths: Sequence[int], ranks: int) -> list[int]:
    """Each sequence's rank. Neighbours stay together, since they share prefixes.

    No rank has more than an even share and one sequence.
    """
    ends = np.cumsum(lengths)
    return ((ends - np.divide(lengths, 2)) * ranks // sum(lengths)).astype(int).tolist()


def partition(samples: Sequence[Sample], ranks: int) -> list[list[Sample]]:
    """Splits samples over ranks. Each rank gets all of them, but only its own with their tokens."""
    owned = owners([len(sample.tokens) for sample in samples], ranks)
    absent = [Sample(Tokens(()), sample.targets) for sample in samples]
    return [[(samples if owner == rank else absent)[i] for i, owner in enumerate(owned)] for rank in range(ranks)]


def partition_batch(batch: Batch, minibatch: int | None, ranks: int) -> list[Batch]:
    """Splits a batch over ranks. Each mini-batch is balanced by itself, since the ranks meet at its end."""
    size = minibatch or len(batch.samples)
    parts = zip(*(_partition_episodes(own, size, ranks) for own in (batch.samples, batch.corrections)), strict=True)
    return [replace(batch, samples=samples, corrections=corrections) for samples, corrections in parts]


def _partition_episodes(episodes: Sequence[Sequence[Sample]], size: int, ranks: int) -> list[list[list[Sample]]]:
    parts = [list[Sample]() for _ in range(ranks)]
    for start in range(0, len(episodes), size):
        samples = [sample for episode in episodes[start : start + size] for sample in episode]
        for part, more in zip(parts, partition(samples, ranks), strict=True):
            part += more
    bounds = list(itertools.pairwise([0, *itertools.accumulate(map(len, episodes))]))
    return [[part[start:stop] for start, stop in bounds] for part in parts]


def imbalance(batches: Sequence[Batch]) -> float:
    """The busiest rank's tokens, over the mean."""
    loads = [sum(len(sample.tokens) for sample in batch.all_samples) for batch in batches]
    return max(loads) * len(loads) / sum(loads)


class _Root(nn.Module):
    """FSDP's root unit. One call runs a whole micro-batch, so the tower and the head may run in any way, or not."""

    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work().clone()


class ShardedLearner(Learner):
    """One rank's learner, which updates a sharded copy of `whole`. Unless it samples, `whole` is memory-mapped.

    Every rank makes the same calls of the same layers in the same order, so no prefix is shared between micro-batches.
    """

    def __init__(self, policy: PolicyModel, recipe: Recipe, ranks: Ranks) -> None:
        if torch.__version__ < "2.11":
            raise UsageError(f"torch {torch.__version__} is too old to train on many ranks; install 2.11 or later")
        super().__init__(policy, recipe.memory.train_tokens)
        self.whole, self.ranks, self._cluster, self.budget.fixed = policy, ranks, recipe.cluster, True
        self._roots: dict[PolicyModel, Any] = {}
        # The trained weights: whole and from a checkpoint, or this rank's rows from one stage to the next.
        self._saved: Mapping[str, Tensor] = {}
        self._carried: Mapping[str, Tensor] = {}
        self._writable: set[str] = set()

    def start_from(self, checkpoint: Path) -> None:
        """Takes the trained weights from a checkpoint, one at a time."""
        self._saved, trained = load_tensors(checkpoint / POLICY_FILE), self.whole.trainable()
        check_fit(trained, self._saved)
        for name in trained if self._reads_whole else ():
            self._set_whole(name, self._saved[name])

    @property
    def _reads_whole(self) -> bool:
        return not self.ranks.rank or self._cluster.learners_sample

    def _set_whole(self, name: str, value: Tensor) -> None:
        weight = self.whole.model.get_parameter(name)
        # Writing to the checkpoint's own mapping would copy it into memory, and in its lower precision.
        if self.whole.scratch and not self.whole.adapter and name not in self._writable:
            weight.data = on_disk(value, torch.float32, self.whole.scratch)
            self._writable.add(name)
        else:
            weight.data.copy_(value)

    @cached_property
    def _mesh(self) -> DeviceMesh:
        """Making it takes all ranks at once."""
        size, shards = self.ranks.size, self._cluster.shard_over or self.ranks.size
        mesh = init_device_mesh(self.ranks.kind, (size // shards, shards), mesh_dim_names=("copy", "shard"))
        for group in mesh.get_all_groups():
            group.set_timeout(timedelta(seconds=self._cluster.timeout))
        return mesh

    @cached_property
    def _shards(self) -> DeviceMesh:
        return self._mesh["shard"]

    @property
    def value_head(self) -> None:
        return None

    def begin_stage(self, stage: Stage, objective: Objective) -> None:
        self._carried = self.policy.snapshot() if self._roots else {}
        self._release()
        self.policy, self._roots = self.whole, {}
        gc.collect()  # FSDP's state refers to itself
        self.policy = self.whole.on_meta()
        super().begin_stage(stage, objective)
        self._carried = {}

    @torch.no_grad()
    def gather(self) -> None:
        """Brings `whole` up to date, on the ranks that read it."""
        shards: Mapping[str, Any] = self.policy.trainable() if self._roots else {}
        for name, shard in shards.items():
            tensor = shard.full_tensor()
            if self._reads_whole:
                self._set_whole(name, tensor)

    def _shard(self) -> None:
        critic = self.critic
        if critic and critic.is_separate and self.whole.scratch:
            critic.backbone = self.whole.on_meta()  # Frozen weights that are sharded cannot be shared.
        for model in dict.fromkeys([self.policy, critic.backbone if critic else self.policy]):
            empty = [name for name, weight in model.model.named_parameters() if weight.is_meta]
            self._roots[model] = self._fully_shard(model, [critic.head] if critic and critic.backbone is model else [])
            self._roots[model]._apply(lambda x, on=model.device: torch.empty_like(x, device=on) if x.is_meta else x)
            for name in empty:
                local(model.model.get_parameter(name)).copy_(self._initial_rows(name))

    def _initial_rows(self, name: str) -> Tensor:
        if name in self._carried:
            return self._carried[name]
        return self._rows(self._saved[name] if name in self._saved else self.whole.model.get_parameter(name).detach())

    def _micro_batches(self, samples: Sequence[Sample], max_tokens: int) -> Iterable[MicroBatch]:
        """A rank that has fewer than another fills up with micro-batches that have no loss."""
        own = list(micro_batches(self.policy, samples, max_tokens, prefixes=False))
        dist.all_reduce(most := torch.tensor(len(own)), dist.ReduceOp.MAX)
        filler = Sample(Tokens((self.policy.renderer.end_id,) * 2), np.zeros(0, np.int64))
        return own + list(micro_batches(self.policy, [filler], max_tokens)) * (int(most) - len(own))

    def _forward(self, model: PolicyModel, work: Callable[[MicroBatch], Tensor], micro: MicroBatch) -> Tensor:
        root = self._roots[model]
        result = root(lambda: work(micro))
        if not torch.is_grad_enabled():
            root.reshard()  # which is otherwise left to the backward pass
        return result

    def _sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def _norm(self, gradients: Sequence[Tensor]) -> Tensor:
        square = super()._norm(gradients).to(self._mesh.device_type).square()
        dist.all_reduce(square, group=self._shards.get_group())
        return square.sqrt()

    def _rows(self, whole: Tensor) -> Tensor:
        if not whole.ndim:
            return whole
        size = -(-len(whole) // self._shards.size())
        return whole[size * self._shards.get_local_rank() :][:size].clone()

    def _write(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        if dist.get_rank() < self._shards.size():  # the other ranks hold copies
            save_tensors(tensors, shard_path(path, dist.get_rank(), self._shards.size()))

    def _fully_shard(self, policy: PolicyModel, value_heads: Sequence[nn.Module]) -> Any:
        model, root = policy.model, _Root(policy.model, *value_heads)
        mesh = self._mesh if self._mesh["copy"].size() > 1 else self._shards
        shared = {parameter for parameter in model.parameters() if not parameter.is_meta}
        precision = MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False)
        for head in value_heads:
            fully_shard(head, mesh=mesh)
        for unit in (*policy.decoder_layers, root):
            fully_shard(unit, mesh=mesh, mp_policy=precision, ignored_params=shared)
        for unit in (module for module in root.modules() if isinstance(module, FSDPModule)):
            # The loss is weighted over all ranks already, so gradients are summed.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            else:  # before FSDP's own hook, which puts the shards back
                cast(nn.Module, unit).register_forward_hook(_zero_unused_gradients, prepend=True)
        # Or a rank with no image would reduce the first layer's gradients at another moment than the others do.
        model.get_input_embeddings().register_forward_hook(_with_gradient)
        policy.follow_sharding()
        return root


def _with_gradient(_: nn.Module, __: object, output: Tensor) -> Tensor:
    return output.requires_grad_().clone() if torch.is_grad_enabled() and not output.requires_grad else output


def _zero_unused_gradients(unit: nn.Module, _: object, output: Tensor | tuple[Tensor, ...]) -> None:
    """Starts the unit's backward pass from gradients of zero, so that all ranks reduce the same weights.

    It stands in for `set_reduce_scatter_unused_params`, which torch 2.11 lacks.
    """
    gathered = [weight for weight in unit.parameters() if weight.requires_grad and not isinstance(weight, DTensor)]

    def fill(_: Tensor) -> None:
        for weight in gathered:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    if (hidden := output[0] if isinstance(output, tuple) else output).requires_grad:
        hidden.register_hook(fill)
