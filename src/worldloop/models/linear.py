"""Quicker ways to the products of a model's linear layers. Inputs are [tokens, features]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

Product = Callable[[Tensor], Sequence[Tensor]]
"""The outputs of several layers that take the same input."""

_ADAPTER = "default"
_HALF_STEP = 2.0**-25  # what float16 may round off a number that is too small for its normal range


def base_of(layer: nn.Module) -> Any:
    """The layer under a LoRA adapter, or else the layer itself."""
    return getattr(layer, "base_layer", layer)


def _adapter(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    """LoRA's A, B and scale."""
    if base_of(layer) is layer:
        return None
    return layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight, layer.scaling[_ADAPTER]


def plain_product(layers: Sequence[nn.Module]) -> Product:
    parts = [(base_of(layer).weight, base_of(layer).bias, _adapter(layer)) for layer in layers]
    return lambda inputs: [_apply(inputs, *part) for part in parts]


def _apply(inputs: Tensor, weight: Tensor, bias: Tensor | None, adapter: tuple[Tensor, Tensor, float] | None) -> Tensor:
    if adapter is None:
        return linear(inputs, weight, bias)
    # peft scales and adds the adapter's output in passes of their own. Here the second product does the sum.
    down, up, scale = adapter
    output = linear(linear(inputs, down) * scale, up, bias)
    return output.addmm_(inputs.to(output.dtype), weight.T)


class PackedWeights:
    """Frozen weights in FBGEMM's float16 layout, with float32 inputs and sums, for sampling on an x86 CPU.

    With few rows, reading the weights is most of a product's cost, and this halves what is read. Layers are packed
    only if float16 holds their values, as it does those of a checkpoint that was saved in bfloat16.
    """

    def __init__(self) -> None:
        self._packed: dict[tuple[nn.Module, ...], Any] = {}

    def product(self, layers: Sequence[nn.Module]) -> Product:
        """With the adapters as they are now. Layers that cannot be packed get the plain product."""
        if (key := tuple(layers)) not in self._packed:
            self._packed[key] = _pack([base_of(layer) for layer in layers])
        if (packed := self._packed[key]) is None:
            return plain_product(layers)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        sizes = [len(base_of(layer).weight) for layer in layers]
        if adapters := [adapter for layer in layers if (adapter := _adapter(layer))]:
            down = torch.cat([down.detach() * scale for down, _, scale in adapters])
            up = torch.block_diag(*(up.detach().T for _, up, _ in adapters))

        def product(inputs: Tensor) -> Sequence[Tensor]:
            output = multiply(inputs, packed) if inputs.shape[0] else inputs.new_empty(0, sum(sizes))
            if adapters:
                output.addmm_(linear(inputs, down), up)
            return output.split_with_sizes(sizes, 1) if sizes[1:] else [output]

        return product


def _pack(layers: Sequence[nn.Linear]) -> Any:
    if "fbgemm" not in torch.backends.quantized.supported_engines or not all(map(_fits_float16, layers)):
        return None
    weight = torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)


def _fits_float16(layer: nn.Linear) -> bool:
    weight = layer.weight
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or weight.requires_grad:
        return False
    return all((rows.half().float() - rows).abs().max() <= _HALF_STEP for rows in weight.split(256))
