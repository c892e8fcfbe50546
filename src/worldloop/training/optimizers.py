"""The optimisers that a stage can choose, and whitened Muon, which is for LoRA's matrices."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from worldloop.lazy import import_extra
from worldloop.models.policy_model import gathered, sharded_like
from worldloop.recipes.schema import LoraSettings

SKETCH_RANK = 48
_SKETCH_DECAY = 0.98
_MOMENTUM = 0.9
_DAMPING = 1e-4  # as a share of the largest eigenvalue
_RMS = 0.2  # of an update at a learning rate of 1, before whitening. It is about AdamW's.


def optimizer_class(name: str, adapters: Collection[Tensor] = ()) -> Callable[..., torch.optim.Optimizer]:
    if name == "adamw_8bit":
        return import_extra("bitsandbytes", "bitsandbytes").optim.AdamW8bit
    if name == "whitened_muon":
        return partial(WhitenedMuon, matrices=adapters)
    return partial(torch.optim.AdamW, fused=True)


def state_for_each_weight(name: str, lora: LoraSettings | None) -> float:
    """The optimiser's state, as a multiple of the trained weights' bytes."""
    if name == "whitened_muon" and lora:
        return 1 + SKETCH_RANK / lora.rank
    return 0.5 if name == "adamw_8bit" else 2


def is_adapter(weight_name: str) -> bool:
    return ".lora_" in weight_name


def can_restore(name: str, state_names: Collection[str]) -> bool:
    """Whether each weight's saved state is of the kind that this optimiser keeps for it."""

    def key(weight: str) -> str:
        if name == "whitened_muon" and is_adapter(weight):
            return "sketch"
        return "state1" if name == "adamw_8bit" else "exp_avg"

    weights = {state.rpartition("/")[0] for state in state_names}
    return {f"{weight}/{key(weight)}" for weight in weights} <= set(state_names)


class WhitenedMuon(torch.optim.AdamW):
    """Muon for the `matrices`, in coordinates that whiten the longer side of each. Other weights get AdamW.

    A pretrained model's activations share a few large directions, whatever its input is. Those fill each entry of the
    gradient, so AdamW's updates mostly shift the outputs for all inputs alike.
    """

    def __init__(self, groups: Any, matrices: Collection[Tensor], **adamw: Any) -> None:
        super().__init__(groups, fused=True, **adamw)
        self._matrices = set(matrices)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._matrices and weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    gradient = gathered(weight.grad)
                    if gradient.any():  # LoRA's first matrix has no gradient while its second is zero.
                        self._update(weight, gradient, group["lr"])
                    weight.grad = None  # so that AdamW passes over it
        super().step()

    def _update(self, weight: Tensor, gradient: Tensor, lr: float) -> None:
        """On many ranks, each works out the whole update, and keeps its own rows of that and of the state."""
        is_tall = weight.shape[0] > weight.shape[1]
        gradient = gradient.T if is_tall else gradient
        width = gradient.shape[1]
        state = {key: gathered(value) for key, value in self.state[weight].items()}
        if not state:
            shapes = {"momentum": gradient.shape, "sketch": (SKETCH_RANK, width), "trace": ()}
            state = {key: gradient.new_zeros(shape) for key, shape in shapes.items()}
        state["sketch"] = sketched(state["sketch"] * _SKETCH_DECAY**0.5, gradient / gradient.norm())
        whiten = whitener(state["sketch"], state["trace"].mul_(_SKETCH_DECAY).add_(1))
        nesterov = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        update = whiten(orthogonalized(whiten(nesterov)))
        weight.sub_(sharded_like(weight, update.T if is_tall else update), alpha=lr * _RMS * width**0.5)
        self.state[weight] = {key: sharded_like(weight, value) for key, value in state.items()}


def sketched(sketch: Tensor, rows: Tensor) -> Tensor:
    """[k, n]: orthogonal rows S, shortest first, such that SᵀS is closest to sketchᵀsketch + rowsᵀrows."""
    stacked = torch.cat([sketch, rows])
    return torch.linalg.eigh(stacked @ stacked.T).eigenvectors[:, -len(sketch) :].T @ stacked


def whitener(sketch: Tensor, trace: Tensor) -> Callable[[Tensor], Tensor]:
    """Multiplies [r, n] by (I + SᵀS / floor)^(-1/2). The floor stands for the eigenvalues that the sketch left out."""
    values = sketch.square().sum(1).clamp(min=1e-12)
    left_out = (trace - values.sum()).clamp(min=0) / sketch.shape[1] + values[0] / 2
    floor = left_out.clamp(min=_DAMPING * values[-1])
    shrink = (1 - (floor / (values + floor)).sqrt()) / values
    return lambda matrix: matrix - (matrix @ sketch.T * shrink) @ sketch


def orthogonalized(matrix: Tensor) -> Tensor:
    """[r, n] with its singular values set to 1, but for those that are far below the largest."""
    matrix = matrix / matrix.abs().max()  # A tiny gradient's square would round to zero.
    values, vectors = torch.linalg.eigh(matrix @ matrix.T)
    return (vectors * (values.clamp(min=0) + _DAMPING * values[-1]).rsqrt()) @ vectors.T @ matrix
