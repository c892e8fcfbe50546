"""LoRA: which layers get an adapter, a base model in 4 bits, and merging an adapter into its base."""

import logging
from fnmatch import fnmatchcase
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from worldloop.errors import UsageError, suggest
from worldloop.lazy import import_extra
from worldloop.recipes.schema import LoraSettings

log = logging.getLogger(__name__)
# peft imports bitsandbytes, which then warns that it lacks a CPU kernel. `keep_trainable` turns that kernel off anyway.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

FOUR_BIT_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
"""For each weight: its 4 bits, an 8-bit scale for a block of 64, and a float32 scale for 256 of those."""


def add_lora(model: Any, trained: set[nn.Module], settings: LoraSettings, seed: int) -> Any:
    """Adds an adapter to the linear layers among the `trained` modules, and returns the peft model."""
    import peft  # slow to import

    modules = {name: module for name, module in model.named_modules() if module in trained}
    layers = [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    ]
    # A mixture of experts keeps all its experts' matrices in one tensor, which is no layer.
    experts = [
        f"{name}.{own}"
        for name, module in modules.items()
        for own, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and "expert" in name
    ]
    if settings.target_modules:
        for target in settings.target_modules:
            if not _matching([*layers, *experts], [target]):
                known = sorted({name.rpartition(".")[2] for name in (*layers, *experts)})
                raise UsageError(
                    f'model.lora.target_modules has "{target}", and no linear layer that may be trained has that name; '
                    f"{suggest(target, known)}"
                )
        layers, experts = (_matching(names, settings.target_modules) for names in (layers, experts))
    elif experts:
        names = " and ".join(sorted({".".join(name.split(".")[-2:]) for name in experts}))
        log.warning(
            "LoRA leaves this model's experts alone; to adapt them, name %s in model.lora.target_modules", names
        )
        experts = []
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=layers,
        target_parameters=experts or None,
        fan_in_fan_out=any(isinstance(modules[name], Conv1D) for name in layers),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return peft.get_peft_model(model, config)


def _matching(names: list[str], targets: list[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(f".{name}", f"*.{target}") for target in targets)]


def quantized_layers(model: Any) -> dict[str, nn.Linear]:
    """The layers that 4-bit LoRA stores in 4 bits: the text model's linear ones, but for the head and the adapters."""
    text = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and layer in text}
    return {name: layer for name, layer in layers.items() if ".lora_" not in name}


def four_bits(empty_model: Any, dtype: torch.dtype) -> Any:
    """transformers' settings for QLoRA's NF4 with double quantisation. `empty_model` need have no weights."""
    import_extra("bitsandbytes", "bitsandbytes")
    linear = {name for name, layer in empty_model.named_modules() if isinstance(layer, nn.Linear)}
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=sorted(linear - quantized_layers(empty_model).keys()),
    )


def keep_trainable(model: Any) -> None:
    """On a CPU with bfloat16, bitsandbytes would repack a layer at its first call, in a form with no backward pass."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def merged(adapter: Any) -> Any:
    """The base model with the adapter merged in. Its weights must be float32 already, or else be in 4 bits."""
    if not getattr(model := adapter.get_base_model(), "is_loaded_in_4bit", False):
        return adapter.merge_and_unload()
    # peft would round the sum to 4 bits again, which loses most of the update.
    dequantize = import_extra("bitsandbytes.functional", "bitsandbytes").dequantize_4bit
    updates = {
        layer.base_layer: layer.get_delta_weight("default") for layer in model.modules() if hasattr(layer, "lora_A")
    }
    model = adapter.unload()
    for name, layer in list(model.named_modules()):
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
            plain.weight = nn.Parameter(dequantize(layer.weight.data, state).float().cpu(), requires_grad=False)
            plain.bias = layer.bias
            model.set_submodule(name, plain)
        if layer in updates:
            weight = model.get_submodule(name).weight
            weight.data += updates[layer].detach().to(weight.device)
    model.hf_quantizer.remove_quantization_config(model)
    return model.cpu().float()
