"""A loaded model that was passed from Python. A run trains a copy of it, and at the end only its weights change."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from worldloop.errors import UsageError
from worldloop.models.modalities import TEXT_ONLY, auto_class
from worldloop.models.policy_model import copy_weights

_ADAPTER_FILE, _FROZEN_FILE = "initial_adapter.safetensors", "frozen.json"
_NOT_PLAIN_LORA = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters", "lora_bias")
_SAMPLED_VALUES = 256


@dataclass(frozen=True, eq=False)
class GivenModel:
    """A transformers model, or a peft model around one, with its processor or tokenizer."""

    model: Any
    processor: Any

    @classmethod
    def checked(cls, model: Any, processor: Any = None) -> "GivenModel":
        """Without a `processor`, the one that the model was loaded from is used."""
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        if not isinstance(base, transformers.PreTrainedModel) or not base.can_generate():
            raise UsageError(
                "model must be a name, or a transformers causal LM or image-text model, or a peft model around one; "
                f"it is of the type {type(model).__name__}"
            )
        if any(weight.is_meta for weight in base.parameters()):
            raise UsageError("some of the model's weights are offloaded; load it without device_map, or pass its name")
        has_media = auto_class(base.config) not in (TEXT_ONLY, None)
        if processor is None:
            loader = transformers.AutoProcessor if has_media else transformers.AutoTokenizer
            try:
                processor = loader.from_pretrained(base.name_or_path)
            except Exception as error:  # The hub's client has many kinds of error.
                raise UsageError(
                    "pass the model's processor or tokenizer too, since none loads by the model's name"
                ) from error
        wanted = transformers.ProcessorMixin if has_media else transformers.PreTrainedTokenizerBase
        if not isinstance(processor, wanted):
            kind = "a processor, from AutoProcessor" if has_media else "a tokenizer, from AutoTokenizer"
            raise UsageError(f"this model's processor must be {kind}, and not a {type(processor).__name__}")
        return cls(model, processor)

    @property
    def base(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def settings(self, training: bool = True) -> dict[str, Any]:
        """The keys of a recipe's `model` that follow from the model itself."""
        adapted = {name: layer for name, layer in self.base.named_modules() if hasattr(layer, "base_layer")}
        own_code = {"trust_remote_code": True} if type(self.base).__module__.startswith("transformers_modules") else {}
        if self.model is self.base:
            if adapted:
                raise UsageError("the model has an adapter inside it; pass what peft.get_peft_model returned")
            if not any(weight.requires_grad for weight in self.base.parameters()) and training:
                raise UsageError("all the model's weights are frozen; call requires_grad_(True) on those to train")
            return {"lora": None, **own_code}
        config, *others = self.model.peft_config.values()
        if others or config.peft_type != "LORA":
            raise UsageError("a peft model must have one adapter, and that must be LoRA")
        unusual = [name for name in _NOT_PLAIN_LORA if getattr(config, name, None)] + ["bias"] * (config.bias != "none")
        if unusual:
            raise UsageError(f"only plain LoRA can be trained; leave {unusual[0]} out of the LoraConfig")
        if {*adapted.values()} & {self.base.get_input_embeddings(), self.base.get_output_embeddings()}:
            raise UsageError("the embeddings and the head cannot have an adapter; leave them out of target_modules")
        if any(layer.merged for layer in adapted.values()):
            raise UsageError("the adapter is merged into the model; call unmerge_adapter() first")
        text = set(self.base.get_decoder().modules())
        in_text = all(layer in text for layer in adapted.values())
        endings = {name.rpartition(".")[2] for name in adapted}
        # The short names will do if they name no other layer.
        named = [
            name
            for name, layer in self.base.named_modules()
            if name.rpartition(".")[2] in endings and (layer in text or not in_text)
        ]
        alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1.0)
        targets = sorted(endings) if named == list(adapted) else list(adapted)
        in_four_bits = {"quantization": "4bit"} if getattr(self.base, "is_loaded_in_4bit", False) else {}
        lora = {"rank": config.r, "alpha": alpha, "target_modules": targets}
        return {"lora": lora, "freeze_vision": in_text, **in_four_bits, **own_code}

    def save(self, folder: Path, *, weights: bool = True) -> None:
        """Writes a folder that a run can load. The adapter is kept apart, for `restore_given`."""
        self.processor.save_pretrained(folder)
        if not weights:
            self.base.config.save_pretrained(folder)
            return
        transformers.logging.disable_progress_bar()
        state = {name.replace(".base_layer", ""): value for name, value in self.base.state_dict().items()}
        self.base.save_pretrained(folder, state_dict={name: x for name, x in state.items() if ".lora_" not in name})
        own = self._weights()
        if adapter := {name: weight.detach().cpu() for name, weight in own.items() if ".lora_" in name}:
            save_file(adapter, folder / _ADAPTER_FILE)
        elif frozen := [name for name, weight in own.items() if not weight.requires_grad]:
            (folder / _FROZEN_FILE).write_text(json.dumps(frozen), encoding="utf-8")

    def digest(self) -> str:
        """Tells models apart by a sample of their weights. An adapter that changes nothing yet does not count."""
        weights, digest = self._weights(), hashlib.sha256()
        is_new = not any(weight.any() for name, weight in weights.items() if ".lora_B." in name)
        for name, weight in weights.items():
            if not (is_new and ".lora_" in name):
                sample = weight.detach().flatten()[:: max(weight.numel() // _SAMPLED_VALUES, 1)]
                digest.update(name.encode() + sample.cpu().float().contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]

    def take_weights(self, trained: Mapping[str, Tensor]) -> None:
        """Copies a checkpoint's weights into the model's own tensors, which keep their type and device."""
        copy_weights({name: weight for name, weight in self._weights().items() if name in trained}, trained)

    def _weights(self) -> dict[str, nn.Parameter]:
        """By the names that they have in a run, whose adapter is named `default`."""
        own = next(iter(getattr(self.model, "peft_config", None) or ["default"]))
        return {
            name.replace(f".{own}.weight", ".default.weight") if ".lora_" in name else name: weight
            for name, weight in self.base.named_parameters()
        }


def restore_given(model: Any, folder: Path) -> None:
    """Gives a model that was loaded from such a folder the adapter's weights, or the frozen layers, that it had."""
    weights = dict(model.named_parameters())
    if (folder / _ADAPTER_FILE).exists():
        adapter = {name: weight for name, weight in weights.items() if ".lora_" in name}
        copy_weights(adapter, load_file(folder / _ADAPTER_FILE))
    if (folder / _FROZEN_FILE).exists():
        for name in json.loads((folder / _FROZEN_FILE).read_bytes()):
            weights[name].requires_grad_(False)
