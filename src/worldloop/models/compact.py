"""Keeps a frozen vision tower's matrices in bfloat16 where that loses nothing, and widens each as it is used."""

from typing import Any

import torch
from torch import Tensor, nn


class _CompactLinear(nn.Linear):
    stored: nn.Parameter

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.stored.float()


def compact_tower(model: Any) -> None:
    """Only for layers that no gradient passes through: autograd would keep the widened copies."""
    text = {*model.get_decoder().modules(), model.get_output_embeddings()}
    for layer in model.modules():
        if type(layer) is not nn.Linear or layer in text:
            continue
        if layer.weight.dtype == torch.float32 and not layer.weight.requires_grad:
            stored = layer.weight.detach().bfloat16()
            if torch.equal(stored.float(), layer.weight):
                del layer.weight
                layer.__class__, layer.stored = _CompactLinear, nn.Parameter(stored, requires_grad=False)


def widen_tower(model: Any) -> None:
    """Undoes `compact_tower`."""
    for layer in model.modules():
        if isinstance(layer, _CompactLinear):
            weight = nn.Parameter(layer.weight, requires_grad=False)
            del layer.stored
            layer.__class__ = nn.Linear  # type: ignore[assignment]
            layer.register_parameter("weight", weight)
