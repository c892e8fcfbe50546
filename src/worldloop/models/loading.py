"""Loads any transformers causal LM or multimodal model, and saves one back."""

import contextlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from worldloop.errors import UsageError, first_line
from worldloop.models.cpu import widen_tower
from worldloop.models.feature_cache import FeatureCache
from worldloop.models.given import restore_given
from worldloop.models.lora import add_lora, four_bits, keep_trainable, merged
from worldloop.models.modalities import TEXT_ONLY, auto_class
from worldloop.models.policy_model import PolicyModel
from worldloop.models.renderer import ChatRenderer
from worldloop.models.vision import ImageEncoder, warn_of_small_images
from worldloop.recipes.schema import NANO, MemorySettings, ModelSettings

log = logging.getLogger(__name__)

LARGEST_FILE = "5GB"  # of saved weights. Writing a file takes as much memory.
_OWN_CODE = "needs Python code of its own; if you have read it and trust it, set model.trust_remote_code=true"


def load_on_meta(settings: ModelSettings, memory: MemorySettings, folder: Path | None = None) -> PolicyModel:
    """The model with its chat template and the shapes of its weights, which are neither read nor downloaded."""
    dtype = compute_type(settings, device_kind(settings.device))
    return assemble_policy(settings, memory, folder, 0, True, torch.device("meta"), dtype)


def device_kind(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return name.partition(":")[0]


def compute_type(settings: ModelSettings, kind: str) -> torch.dtype:
    if settings.dtype in ("auto", "fastest"):
        low_precision = kind == "cuda" or (settings.dtype == "fastest" and cpu_has_bfloat16())
        return torch.bfloat16 if low_precision else torch.float32
    return getattr(torch, settings.dtype)


def cpu_has_bfloat16() -> bool:
    # oneDNN's own answer would not do: it also says yes where it only emulates the type with AVX-512.
    return torch.cpu._is_avx512_bf16_supported()


def assemble_policy(
    settings: ModelSettings,
    memory: MemorySettings,
    folder: Path | None,
    seed: int,
    training: bool,
    device: torch.device,
    dtype: torch.dtype,
    scratch: Path | None = None,
) -> PolicyModel:
    """With a `scratch` folder, the weights stay memory-mapped, and only the model's buffers go to the device."""
    stored = torch.float32 if training and not settings.lora else dtype
    if settings.revision and (settings.name == NANO or Path(settings.name).is_dir()):
        raise UsageError(f"model.revision is for a model on the hub, and {settings.name} is not one; remove it")
    hub = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    quantizes = bool(settings.quantization and training)
    loading = _Loading(settings.processor, hub, "auto" if scratch else stored, device, quantizes)
    model, processor = _from_pretrained(str(folder or settings.name), loading)
    eos = model.generation_config.eos_token_id
    renderer = ChatRenderer(processor, model.config, eos if isinstance(eos, list) else [eos], settings.template)
    if renderer.sees and settings.processor:
        warn_of_small_images(model.config, settings.processor, hub)

    frozen_vision = settings.name != NANO if settings.freeze_vision is None else settings.freeze_vision
    text_only = renderer.placeholder_ids and frozen_vision
    trained = [model.get_decoder(), model.get_output_embeddings()] if text_only else [model]
    model.requires_grad_(False)
    for part in trained if training and not settings.lora else ():
        part.requires_grad_(True)
    modules = {module for part in trained for module in part.modules()}
    adapter = add_lora(model, modules, settings.lora, seed) if settings.lora and training else None
    if adapter is not None and model.name_or_path == model.config.name_or_path:
        adapter.peft_config["default"].revision = settings.revision  # so that the saved adapter names its exact base
    if folder and training and device.type != "meta":
        restore_given(model, folder)
    if memory.activation_checkpointing and training:
        if not model.supports_gradient_checkpointing:
            raise UsageError(
                f"{settings.name} has no activation checkpointing; turn memory.activation_checkpointing off"
            )
        # The newer name is not in every release of transformers that will do.
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})

    frozen, cache_bytes = frozen_vision or not training, memory.image_cache_mb * 2**20
    on_disk = FeatureCache(model, processor, dtype, memory.image_disk_mb) if frozen and memory.image_disk_mb else None
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    for buffer in model.buffers() if scratch else ():
        buffer.data = buffer.data.to(device)
    images = ImageEncoder(model if scratch else model.to(device), renderer, frozen, cache_bytes, device, on_disk)
    return PolicyModel(model, renderer, images, dtype, adapter, scratch)


def export(policy: PolicyModel, folder: Path) -> None:
    """Saves a folder that plain transformers loads. An adapter is saved too, and then merged into `policy`."""
    if policy.adapter is not None:
        save_adapter(policy, folder / "adapter")
    save_merged(policy, folder)


def save_adapter(policy: PolicyModel, folder: Path) -> None:
    policy.adapter.save_pretrained(folder, save_embedding_layers=False)
    if quantization := getattr(policy.model.config, "quantization_config", None):
        quantization.to_json_file(folder / "quantization_config.json")


def save_merged(policy: PolicyModel, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Merges any adapter into `policy`, and saves it in float32, or in `dtype`."""
    model = policy.model
    policy.enable(())
    widen_tower(model)
    if policy.adapter is not None or policy.scratch:
        # In bfloat16 the merge would round most of a small update away.
        for weight in (weight for weight in model.parameters() if weight.is_floating_point()):
            weight.data = policy.on_cpu(weight, torch.float32)
    if policy.adapter is not None:
        model = merged(policy.adapter)
    model.generation_config.eos_token_id = sorted(policy.renderer.stop_ids)
    (model.to(dtype) if dtype else model).save_pretrained(folder, max_shard_size=LARGEST_FILE)
    policy.renderer.processor.save_pretrained(folder)


def saved_type(settings: ModelSettings, folder: Path | None) -> torch.dtype:
    """The type that a model's files hold its weights in."""
    source, revision = str(folder or settings.name), settings.revision
    while base := _base_of_adapter(source, revision):
        source, revision = base, None
    hub = {"revision": revision, "trust_remote_code": settings.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(source, **hub)
    return config.dtype or config.get_text_config().dtype or torch.float32


def find_device(name: str) -> torch.device:
    name = device_kind(name) if name == "auto" else name
    kind, _, number = name.partition(":")
    if name == "mps" and torch.backends.mps.is_available():
        return torch.device("mps", 0)
    if name == "cpu" or (kind == "cuda" and (number or "0") in map(str, range(torch.cuda.device_count()))):
        return torch.device(name)
    raise UsageError(f'there is no device "{name}" here (CUDA devices: {torch.cuda.device_count()}); use auto or cpu')


@dataclass(frozen=True)
class _Loading:
    """How to load a model: the arguments of its `processor` and for the `hub`, and how to keep its weights."""

    processor: Mapping[str, Any]
    hub: Mapping[str, Any]
    dtype: torch.dtype | Literal["auto"]
    device: torch.device
    quantizes: bool = False


def _from_pretrained(source: str, loading: _Loading) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()
    hub = loading.hub
    if base := _base_of_adapter(source, hub["revision"]):
        return _from_adapter(source, base, loading)
    try:
        config = transformers.AutoConfig.from_pretrained(source, **hub)
    except Exception as error:  # The hub's client has many kinds of error.
        if "trust_remote_code" in str(error):
            raise UsageError(f"{source} {_OWN_CODE}") from error
        if (Path(source) / "model" / "config.json").exists():
            raise UsageError(f"{source} is a run's folder; name the model in it, {Path(source) / 'model'}") from error
        if Path(source).is_dir():
            raise UsageError(f"{source} holds no model that transformers knows: {first_line(error)}") from error
        revision = f' at the revision "{hub["revision"]}"' if hub["revision"] else ""
        raise UsageError(
            f'unknown model "{source}"{revision}: it is not a folder, and the hub did not give it. '
            "Check the spelling, your connection and your access. An API model needs its base URL.\n"
            + first_line(error)
        ) from error
    # Of Qwen2.5-Omni, only the part that writes text is loaded.
    part = {"config": (config := config.thinker_config)} if hasattr(config, "thinker_config") else {}
    own_classes = (getattr(config, "auto_map", None) or {}) if hub["trust_remote_code"] else {}
    if not (class_name := auto_class(config, own_classes)):
        raise UsageError(f"{source} is a {config.model_type} model; choose a causal LM or an image-text model")
    model_class = getattr(transformers, class_name)
    processor_class = transformers.AutoTokenizer if class_name == TEXT_ONLY else transformers.AutoProcessor

    def without_weights() -> Any:
        with torch.device("meta"):
            return model_class.from_config(config, dtype=loading.dtype, trust_remote_code=hub["trust_remote_code"])

    try:
        processor = processor_class.from_pretrained(source, **hub, **loading.processor)
        if loading.device.type == "meta":
            model = without_weights()
            with contextlib.suppress(OSError):  # a model need not have one
                model.generation_config = transformers.GenerationConfig.from_pretrained(
                    source, revision=hub["revision"]
                )
            return model, processor
        # By default transformers swaps in kernels from the hub, which need a network and may have no backward pass.
        arguments = {**hub, **part, "dtype": loading.dtype, "use_kernels": False}
        if not loading.quantizes:
            return model_class.from_pretrained(source, **arguments), processor
        assert isinstance(loading.dtype, torch.dtype)
        arguments |= {"quantization_config": four_bits(without_weights(), loading.dtype), "device_map": loading.device}
        keep_trainable(model := model_class.from_pretrained(source, **arguments))
        return model, processor
    except UsageError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{source} {_OWN_CODE}") from error
        raise UsageError(f"cannot load the model {source}: {first_line(error)}") from error


def _base_of_adapter(source: str, revision: str | None) -> str | None:
    """The model that a peft adapter's folder or hub id was made for, or None if `source` is no adapter."""
    if (Path(source) / "config.json").exists():
        return None
    try:
        file = transformers.utils.find_adapter_config_file(source, revision=revision)
    except Exception:  # Loading it as a model will say what is wrong with the name.
        return None
    base = file and json.loads(Path(file).read_bytes()).get("base_model_name_or_path")
    if file and base in (None, "", source):
        raise UsageError(f"{file} names no other model as its base; set base_model_name_or_path in it")
    return base


def _from_adapter(source: str, base: str, loading: _Loading) -> tuple[Any, Any]:
    """The base model with the adapter merged in. An adapter that is trained on it names `source` as its base."""
    import peft  # slow to import

    if loading.quantizes:
        raise UsageError(f"{source} is an adapter, which 4 bits would round away; name a model that has it merged in")
    try:
        config = peft.PeftConfig.from_pretrained(source, revision=loading.hub["revision"])
        model, processor = _from_pretrained(base, replace(loading, hub={**loading.hub, "revision": config.revision}))
        if (Path(source) / "tokenizer_config.json").exists():  # Fine-tuning may have changed the chat template.
            processor = type(processor).from_pretrained(source, **loading.processor)
        if loading.device.type != "meta":
            model = peft.PeftModel.from_pretrained(model, source, revision=loading.hub["revision"]).merge_and_unload()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot load the adapter {source} on {base}: {first_line(error)}") from error
    model.name_or_path = source
    return model, processor
