"""The policy: a transformers model as both the sampler and the learner call it, and their token budgets."""

import copy
import gc
import logging
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from worldloop.errors import NEW_RUN, RunError, UsageError
from worldloop.models import attention, flash
from worldloop.models.attention import Integers, to_device
from worldloop.models.fused_layers import FusedDecoderLayer, PackedWeights, PatchedForwards, known_layers
from worldloop.models.mapped import copy_on_meta, layer_by_layer, on_disk
from worldloop.models.renderer import ChatRenderer
from worldloop.models.vision import ImageEncoder
from worldloop.recipes.schema import Technique

log = logging.getLogger(__name__)


Result = TypeVar("Result")
Capability = Technique | Literal["tree_attention", "image_cache"]
"""An optimisation that a model may or may not allow. A recipe can turn off those that are a `Technique`."""

CUDA_PATH: frozenset[Capability] = frozenset({"flash_attention", "flash_tower", "decode_kernel", "cuda_graphs"})
FAST_PATH: frozenset[Capability] = frozenset({"tree_attention", "image_cache", *get_args(Technique)})
FAST_PATH -= CUDA_PATH | {"episode_cache"}
"""What a model gets on any device. One that cannot have tree attention gets `episode_cache` in its place."""
NEED_TREE_ATTENTION = (FAST_PATH | CUDA_PATH) - {
    "image_cache",
    "chunked_logits",
    "compact_tower",
    "kept_memory",
    "flash_tower",
}
AUDIO = "encoded_audio"
"""The key of encoded audio among a call's inputs. Unlike images and video, it has no argument in transformers."""
_NEVER = -1e9  # not -inf, which would make the entropy NaN
_SMALLEST = 64
SHRINK_THE_MODEL = f"set memory.activation_checkpointing=true, or use model.lora or a smaller model {NEW_RUN}"


class PolicyModel:
    """A transformers model with its chat renderer, its image encoder and the optimisations that it allows.

    `dtype` is the type to compute in. Under LoRA, `adapter` is the peft model around `model`. With a `scratch`
    folder, the weights are memory-mapped in the checkpoint's own type, and copies of them are files in that folder.
    """

    def __init__(
        self,
        model: Any,
        renderer: ChatRenderer,
        images: ImageEncoder,
        dtype: torch.dtype,
        adapter: Any = None,
        scratch: Path | None = None,
    ) -> None:
        self.scratch = scratch
        # Dropout would make the learner's log-probabilities differ from the sampler's.
        self.model = model.eval()
        self.renderer, self.images, self.dtype, self.adapter = renderer, images, dtype, adapter
        self.device = images.device
        self.config = model.config.get_text_config()
        self.head = model.get_output_embeddings()
        # Only a model with multimodal rotary positions has one.
        self.rope_index = getattr(model.base_model, "get_rope_index", None)
        # transformers passes a 4D mask on as it is, and so builds none of its own.
        self.no_mask = torch.zeros((1, 1, 1, 1), dtype=dtype, device=self.device)
        vocabulary, self.width = self.head.weight.shape
        banned = {*renderer.media_ids, *range(len(renderer.tokenizer), vocabulary)}
        self.banned_ids = sorted(i for i in banned if 0 <= i < vocabulary)
        self._banned = self.indices(self.banned_ids)
        self._checkpointed = [module for module in model.modules() if hasattr(module, "_gradient_checkpointing_func")]
        self.two_way = _two_way(model.config)
        self._tower_config = getattr(model.config, "vision_config", None)
        self._own_attention = self.config._attn_implementation
        self._own_tower_attention = getattr(self._tower_config, "_attn_implementation", None)
        self._layers = known_layers(model.get_decoder())
        self._packed = PackedWeights(dtype)
        self.enable(())

    @property
    def decoder_layers(self) -> list[nn.Module]:
        return [layer for layer in self.model.get_decoder().modules() if isinstance(layer, GradientCheckpointingLayer)]

    def enable(self, capabilities: Collection[Capability]) -> None:
        """Uses these optimisations and no others. With none, the model runs its own code on raw pixels."""
        self.capabilities = frozenset(capabilities)
        if not self.uses("tree_attention"):
            self.capabilities -= NEED_TREE_ATTENTION
        implementation = attention.IMPLEMENTATION if self.uses("tree_attention") else self._own_attention
        self.config._attn_implementation_internal = implementation
        in_tower = flash.TOWER_IMPLEMENTATION if self.uses("flash_tower") else self._own_tower_attention
        if self._tower_config and self._tower_config._attn_implementation != in_tower:
            self._tower_config._attn_implementation_internal = in_tower
            self.images.clear()  # or the start-up check would compare features with themselves
        self._fused = PatchedForwards(
            {layer: FusedDecoderLayer(layer) for layer in self._layers if self.uses("lean_layers")}
        )

    def follow_sharding(self) -> None:
        """A sharded layer's weights exist only while it runs, so they have to be looked up at each call."""
        layers = self._layers if self.uses("lean_layers") else []
        self._fused = PatchedForwards({layer: partial(_fused_call, layer) for layer in layers})

    def uses(self, capability: Capability) -> bool:
        return capability in self.capabilities

    def attention_metadata(
        self, runs: Sequence[attention.QueryChunk], exchange: attention.Exchange, decoding: Sequence[Integers] = ()
    ) -> attention.AttentionMetadata:
        prefill = flash.kernels if self.uses("flash_attention") else None
        return attention.AttentionMetadata(runs, exchange, self.device, decoding, prefill=prefill, two_way=self.two_way)

    def for_sampling(self) -> PatchedForwards:
        """The quickest layers for calls with no gradient. They hold for as long as the weights stay as they are."""
        if not self.uses("packed_weights"):
            return self._fused
        head, layers = self._packed.product([self.head]), self._layers if self.uses("lean_layers") else []
        forwards = {layer: FusedDecoderLayer(layer, self._packed.product) for layer in layers}
        return PatchedForwards({**forwards, self.head: lambda hidden: head(hidden.squeeze(0))[0].unsqueeze(0)})

    def __call__(
        self, inputs: Mapping[str, Any], picks: Tensor, *, logits: bool = True, forwards: PatchedForwards | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits [picks, vocabulary] and hidden states [picks, width]. `picks` index the flattened batch."""
        hidden = []

        def pick(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            hidden.append(arguments[0].flatten(0, 1).index_select(0, picks))
            return hidden[0][None] if logits else hidden[0][None, :0]

        arguments = {"use_cache": False, **inputs}
        audio = self._with_audio(inputs["input_ids"], arguments.pop(AUDIO)) if AUDIO in inputs else nullcontext()
        # A hook, and not a call to the bare decoder, keeps whatever the model does to its logits afterwards.
        with self.head.register_forward_pre_hook(pick), audio, self.running(), forwards or self._fused:
            return self.model(**arguments).logits.squeeze(0), hidden[0]

    def _with_audio(self, ids: Tensor, features: Tensor) -> AbstractContextManager[Any]:
        """Puts the features [tokens, width] in place of the embeddings of the audio's placeholder tokens."""

        def place(_: nn.Module, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embeddings, is_audio = named["inputs_embeds"], ids == self.renderer.placeholder_ids["audio"]
            placed = embeddings.masked_scatter(is_audio[..., None], features.to(embeddings.dtype))
            return arguments, named | {"inputs_embeds": placed}

        return self.model.get_decoder().register_forward_pre_hook(place, with_kwargs=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for a call of the model or of its tower: its type, and activation checkpointing."""
        for module in self._checkpointed:
            # A fused layer checkpoints itself. transformers would recompute it with the layer's own code.
            module.training = torch.is_grad_enabled() and module not in self._fused
        try:
            with self.autocast():
                yield
        finally:
            for module in self._checkpointed:
                module.training = False

    def context_limit(self, wanted: int | None) -> int:
        """The most tokens in a sequence: the model's own limit, or a lower one that is wanted."""
        own = getattr(self.config, "max_position_embeddings", None) or sys.maxsize
        return min(wanted or own, own)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def log_softmax(self, logits: Tensor, temperature: float) -> Tensor:
        """The policy [tokens, vocabulary], on both sides. It never gives an image's token."""
        scaled = logits.float() / (temperature or 1.0)
        return scaled.index_fill_(-1, self._banned, _NEVER).log_softmax(-1)

    def indices(self, values: Any) -> Tensor:
        return to_device(np.asarray(values, dtype=np.int64), self.device)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the trainable weights, or of this rank's rows of them, in CPU RAM."""
        return {name: local(parameter).to("cpu", copy=True) for name, parameter in self.trainable().items()}

    @contextmanager
    def using(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """Runs with other values of the trainable weights."""
        rows = {name: local(parameter) for name, parameter in self.trainable().items()}
        own = {name: tensor.clone() for name, tensor in rows.items()}
        try:
            copy_weights(rows, snapshot)
            yield
        finally:
            copy_weights(rows, own)

    def clone(self) -> "PolicyModel":
        """A second policy that shares this one's frozen weights."""
        frozen = {id(parameter): parameter for parameter in self.model.parameters() if not parameter.requires_grad}
        return self._twin(lambda: copy.deepcopy(self.model, frozen))

    def on_meta(self) -> "PolicyModel":
        """A second policy with no values in its weights. It shares the frozen ones, if they are on the device."""
        empty = {
            weight: dtype for weight, dtype in self._stored_types().items() if weight.requires_grad or self.scratch
        }
        return self._twin(lambda: copy_on_meta(self.model, empty))

    def on_device(self) -> AbstractContextManager[None]:
        """A context in which the policy can be called with no gradient, even if its weights are memory-mapped."""
        if not self.scratch:
            return nullcontext()
        return layer_by_layer(self.model, self.decoder_layers, self.device, self._stored_types())

    def on_cpu(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """A weight's values in CPU RAM, or in a file if the weights are memory-mapped."""
        if self.scratch and weight.dtype != dtype:
            return on_disk(weight, dtype, self.scratch)
        return weight.detach().to("cpu", dtype)

    def _stored_types(self) -> dict[nn.Parameter, torch.dtype]:
        frozen = self.dtype if self.adapter else torch.float32
        return {weight: torch.float32 if weight.requires_grad else frozen for weight in self.model.parameters()}

    def _twin(self, copied: Callable[[], Any]) -> "PolicyModel":
        capabilities = self.capabilities
        self.enable(capabilities & {"flash_tower"})
        model = copied()
        twin = PolicyModel(model, self.renderer, self.images.on(model), self.dtype)
        twin._own_tower_attention = self._own_tower_attention
        for policy in (self, twin):
            policy.enable(capabilities)
        return twin


def _two_way(config: Any) -> attention.TwoWay:
    if config.model_type == "gemma3":
        return "all"
    return "sliding" if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision" else None


def _fused_call(layer: nn.Module, *arguments: Any, **options: Any) -> Tensor:
    # FSDP hooks the output, and the hook of a view would be lost in a later change in place.
    return FusedDecoderLayer(layer)(*arguments, **options).clone()


def local(tensor: Tensor) -> Tensor:
    """A view of the rows that this rank holds, which are all of them unless the tensor is sharded."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gathered(tensor: Tensor) -> Tensor:
    """The whole tensor. If it is sharded, every rank must ask for it at once."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def sharded_like(weight: Any, whole: Tensor) -> Tensor:
    """`whole`, on the weight's device, and split by rows if the weight is."""
    if not hasattr(weight, "placements") or not whole.ndim:
        return whole.to(weight.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)


@dataclass
class TokenBudget:
    """A limit on the tokens in a batch, which halves when the GPU runs out of memory.

    It is `fixed` on many ranks, where one cannot start again while the others go on.
    """

    setting: str
    tokens: int
    fixed: bool = False

    def halve(self) -> None:
        """Halves the budget. Call it outside the `except` block, whose traceback holds the failed work's tensors."""
        if self.fixed:
            raise RunError(f"out of GPU memory with {self.setting}={self.tokens}; lower it, or {SHRINK_THE_MODEL}")
        if self.tokens <= _SMALLEST:
            raise RunError(f"out of GPU memory, even with {self.setting}={self.tokens}; {SHRINK_THE_MODEL}")
        self.tokens //= 2
        gc.collect()
        torch.cuda.empty_cache()
        log.warning("out of GPU memory; trying again with %s=%d", self.setting, self.tokens)

    def run(self, work: Callable[[int], Result]) -> Result:
        """Calls `work` with the budget until it fits."""
        while True:
            try:
                return work(self.tokens)
            except torch.OutOfMemoryError:
                pass
            self.halve()


def check_fit(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name in sorted(targets.keys() | saved.keys()):
        if name not in targets or name not in saved or targets[name].shape != saved[name].shape:
            raise UsageError(f"the checkpoint does not fit the model, at {name}; has the base model changed?")


def copy_weights(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Loads saved tensors in place, or none of them if they do not fit."""
    check_fit(targets, saved)
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(saved[name])
