"""Faster decoder layers for Llama, Mistral and Qwen: fewer operations, and fewer saved activations.

They read the weights of the model's own layers. Other architectures run their own code.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm
from torch.utils.checkpoint import checkpoint

from worldloop.models.attention import AttentionMetadata

Forwards = Mapping[nn.Module, Callable[..., Tensor]]
Product = Callable[[Tensor], Sequence[Tensor]]
"""The outputs of several layers that take the same input."""
Multiply = Callable[[Tensor, tuple[Tensor, Tensor] | None], Tensor]
"""A packed layer's output, from its inputs and any adapter's matrices, which are [inputs, rank] and [rank, outputs]."""
_ADAPTER = "default"
_HALF_STEP = 2.0**-25  # what float16 may round off a number that is too small for its normal range
_KNOWN = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen2_5_VL", "Qwen3VLText")}
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class PatchedForwards:
    """A context that replaces some modules' `forward`. Hooks on the modules still run."""

    def __init__(self, forwards: Forwards) -> None:
        self._forwards = forwards
        self._replaced: dict[nn.Module, Any] = {}

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._forwards

    def __enter__(self) -> None:
        for module, forward in self._forwards.items():
            self._replaced[module] = vars(module).get("forward")
            vars(module)["forward"] = forward

    def __exit__(self, *_: object) -> None:
        while self._replaced:
            module, own = self._replaced.popitem()
            if own:
                vars(module)["forward"] = own
            else:
                del vars(module)["forward"]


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


class JoinedProduct:
    """Layers that take the same input, as one product with no gradient. It has their adapters as they are now."""

    def __init__(self, layers: Sequence[nn.Module], multiply: Multiply, dtype: torch.dtype) -> None:
        self._multiply, self._dtype = multiply, dtype
        self.sizes = [len(base_of(layer).weight) for layer in layers]
        self._adapter: tuple[Tensor, Tensor] | None = None
        if any(adapters := [_adapter(layer) for layer in layers]):
            down = torch.cat([down.detach() * scale for down, _, scale in filter(None, adapters)])
            ups = [
                adapter[1].detach().T if adapter else down.new_empty(0, size)
                for adapter, size in zip(adapters, self.sizes, strict=True)
            ]
            # With few rows, a CPU multiplies by a matrix twice as fast as by the transpose of one.
            self._adapter = down.T.contiguous().to(dtype), torch.block_diag(*ups).to(dtype)

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        output = self.whole(inputs)
        return output.split_with_sizes(self.sizes, 1) if self.sizes[1:] else [output]

    def whole(self, inputs: Tensor) -> Tensor:
        """The layers' outputs side by side."""
        if inputs.dtype != self._dtype:
            inputs = inputs.to(self._dtype)
        return self._multiply(inputs, self._adapter) if inputs.shape[0] else inputs.new_empty(0, sum(self.sizes))


class PackedWeights:
    """Weights in the form that is quickest to sample from. With few rows, reading them is most of a product's cost.

    In bfloat16, layers that take the same input are joined, and trained weights are cast once and not at each token.
    In float32 on an x86 CPU, frozen weights get FBGEMM's float16 layout, with float32 inputs and sums. That is done
    only if float16 holds their values, as it does those of a checkpoint that was saved in bfloat16.
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self._dtype = dtype
        self._frozen: dict[tuple[nn.Module, ...], Multiply | None] = {}

    def product(self, layers: Sequence[nn.Module]) -> Product:
        """The layers' product, with the weights as they are now. Layers that cannot be packed get the plain one."""
        bases, key = [base_of(layer) for layer in layers], tuple(layers)
        if key in self._frozen:
            multiply = self._frozen[key]
        else:
            multiply = _pack(bases) if self._dtype == torch.float32 else _join(bases, self._dtype)
            if not any(base.weight.requires_grad for base in bases):
                self._frozen[key] = multiply
        return JoinedProduct(layers, multiply, self._dtype) if multiply else plain_product(layers)


@torch.no_grad()
def _join(layers: Sequence[nn.Linear], dtype: torch.dtype) -> Multiply:
    weight, bias = (None if part is None else part.to(dtype) for part in _stacked(layers))
    assert weight is not None
    for layer, rows in zip(layers, weight.split([len(layer.weight) for layer in layers]), strict=True):
        if layers[1:] and not layer.weight.requires_grad and layer.weight.dtype == dtype:
            layer.weight.data = rows  # so that frozen weights are held once
    transposed = weight.T

    def multiply(inputs: Tensor, adapter: tuple[Tensor, Tensor] | None) -> Tensor:
        if adapter is None:
            return linear(inputs, weight, bias)
        # As in `_apply`, the sum is rounded once. Added to a rounded product, a small adapter's output would be lost.
        low, up = inputs @ adapter[0], adapter[1]
        return (low @ up if bias is None else torch.addmm(bias, low, up)).addmm_(inputs, transposed)

    return multiply


def _pack(layers: Sequence[nn.Linear]) -> Multiply | None:
    if "fbgemm" not in torch.backends.quantized.supported_engines or not all(map(_fits_float16, layers)):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(*_stacked(layers))

    def multiply(inputs: Tensor, adapter: tuple[Tensor, Tensor] | None) -> Tensor:
        output = torch.ops.quantized.linear_dynamic_fp16.default(inputs, packed)
        return output.addmm_(inputs @ adapter[0], adapter[1]) if adapter else output

    return multiply


def _stacked(layers: Sequence[nn.Linear]) -> tuple[Tensor, Tensor | None]:
    weight = torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight
    return weight, None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])


def _fits_float16(layer: nn.Linear) -> bool:
    weight = layer.weight
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or weight.requires_grad:
        return False
    return all((rows.half().float() - rows).abs().max() <= _HALF_STEP for rows in weight.split(256))


def known_layers(model: nn.Module) -> list[nn.Module]:
    return [
        layer
        for layer in model.modules()
        if type(layer).__name__ in _KNOWN and type(base_of(layer.get_submodule("mlp.up_proj"))) is nn.Linear
    ]


class FusedDecoderLayer:
    """Takes the place of `layer.forward`."""

    def __init__(self, layer: Any, product: Callable[[Sequence[nn.Module]], Product] = plain_product) -> None:
        self._layer, attention, mlp = layer, layer.self_attn, layer.mlp
        self._qkv = product([attention.q_proj, attention.k_proj, attention.v_proj])
        self._out, self._down = product([attention.o_proj]), product([mlp.down_proj])
        self._gate_and_up, self._activation = product([mlp.gate_proj, mlp.up_proj]), mlp.act_fn.forward
        self._before_attention, self._before_mlp = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        head_norms = [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        self._head_norms = list(map(_norm, head_norms))
        self._head_size, self._scale = attention.head_dim, attention.scaling
        # Qwen's layers each say whether they slide. Mistral's all do, if its configuration has a window.
        self._window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))
        if isinstance(self._qkv, JoinedProduct):
            self._heads = [size // self._head_size for size in self._qkv.sizes]
            self._joined_norm = _joined_norm(head_norms, self._heads[:2]) if head_norms else None
        self._has_adapter = base_of(mlp.down_proj) is not mlp.down_proj

    def __call__(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention_metadata: AttentionMetadata,
        **_: Any,
    ) -> Tensor:
        run = self._forward
        if torch.is_grad_enabled() and self._layer.gradient_checkpointing:
            run = partial(_recomputed, run)
        cos, sin = attention_metadata.rotation(*position_embeddings)
        return run(hidden.squeeze(0), cos, sin, attention_metadata).unsqueeze(0)

    def _forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, attention_metadata: AttentionMetadata) -> Tensor:
        states = self._attention_inputs(self._before_attention(hidden), cos, sin)
        attended = attention_metadata.attend(self._layer, *states, self._scale, self._window)
        hidden = hidden + self._out(attended.flatten(1))[0]
        gate, up = self._gate_and_up(self._before_mlp(hidden))
        # Under LoRA activations are most of the memory, and these two are the widest and the cheapest to make again.
        cheap = self._has_adapter and torch.is_grad_enabled()
        return hidden + (_recomputed(self._gated, gate, up) if cheap else self._gated(gate, up))

    def _attention_inputs(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, as [tokens, heads, size]."""
        shape = hidden.shape[0], -1, self._head_size

        def rotated(states: Tensor) -> Tensor:
            return torch.addcmul(states * cos, states.roll(self._head_size // 2, -1), sin)

        if isinstance(self._qkv, JoinedProduct):  # The queries and the keys go through each operation together.
            *heads, value_heads = self._heads
            both, values = self._qkv.whole(hidden).view(shape).split_with_sizes([sum(heads), value_heads], 1)
            both = rotated(self._joined_norm(both) if self._joined_norm else both)
            queries, keys = (both if both.dtype == values.dtype else both.to(values.dtype)).split_with_sizes(heads, 1)
            return queries, keys, values
        queries, keys, values = (states.view(shape) for states in self._qkv(hidden))
        if self._head_norms:
            queries, keys = self._head_norms[0](queries), self._head_norms[1](keys)
        return rotated(queries), rotated(keys), values

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._down(self._activation(gate) * up)[0]


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon = module.weight, module.variance_epsilon

    def norm(states: Tensor) -> Tensor:
        # Under bfloat16 both passes take one kernel, since rounding would magnify a difference in the last bit.
        in_float32 = states.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if states.requires_grad and states.is_cpu and in_float32:
            return _RMSNorm.apply(states, weight, epsilon)
        return rms_norm(
            states if states.dtype == weight.dtype else states.to(weight.dtype), weight.shape, weight, epsilon
        )

    return norm


def _joined_norm(modules: Sequence[Any], heads: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """Normalises [tokens, heads, size], of which each module has so many heads."""
    weights = torch.cat(
        [module.weight.detach().expand(count, -1) for module, count in zip(modules, heads, strict=True)]
    )
    return lambda states: rms_norm(states, weights.shape[1:], None, modules[0].variance_epsilon) * weights


class _RMSNorm(torch.autograd.Function):
    """On a CPU torch has a fused backward pass only for layer norm, which differs by a term for the mean."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(states, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        context.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scale = context.saved_tensors
        wanted = [True, context.needs_input_grad[1], False]
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient.contiguous(),
            states.contiguous(),
            weight.shape,
            torch.zeros_like(scale),
            scale,
            weight,
            None,
            wanted,
        )
        return of_states.add_((gradient @ weight).unsqueeze(-1) * scale / len(weight)), of_weight, None
