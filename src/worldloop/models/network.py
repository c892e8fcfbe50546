"""A transformers model as both the sampler and the learner call it."""

import copy
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from worldloop.errors import UsageError
from worldloop.models.chat import Chat
from worldloop.models.vision import ImageEncoder

_NEVER = -1e9  # not -inf, which would make the entropy NaN


class Network:
    """`dtype` is the type to compute in. `adapter` is the peft model around `model`, under LoRA."""

    def __init__(self, model: Any, chat: Chat, images: ImageEncoder, dtype: torch.dtype, adapter: Any = None) -> None:
        # Dropout would make the learner's log-probabilities differ from the sampler's.
        self.model = model.eval()
        self.chat, self.images, self.dtype, self.adapter = chat, images, dtype, adapter
        self.fast = False
        self.device: torch.device = model.device
        self.config = model.config.get_text_config()
        self.cache_argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._head = model.get_output_embeddings()
        vocabulary, self.width = self._head.weight.shape
        banned = {*chat.media_ids, *range(len(chat.tokenizer), vocabulary)}
        self._banned = torch.tensor(sorted(i for i in banned if 0 <= i < vocabulary), device=self.device).long()
        self._checkpointed = [module for module in model.modules() if hasattr(module, "_gradient_checkpointing_func")]

    def __call__(self, inputs: Mapping[str, Any], picks: Tensor, *, logits: bool = True) -> tuple[Tensor, Tensor]:
        """Logits [picks, vocabulary] and hidden states [picks, width]. `picks` index the flattened batch."""
        hidden = []

        def pick(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            hidden.append(arguments[0].flatten(0, 1).index_select(0, picks))
            return hidden[0][None] if logits else hidden[0][None, :0]

        # A hook, and not a call to the bare decoder, keeps whatever the model does to its logits afterwards.
        with self._head.register_forward_pre_hook(pick), self.autocast():
            for module in self._checkpointed:
                module.training = torch.is_grad_enabled()
            try:
                return self.model(**inputs).logits[0], hidden[0]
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

    def attention_mask(self, visible: Tensor) -> Tensor:
        """From booleans [rows, queries, keys] to the additive mask that every attention kernel takes."""
        mask = torch.zeros(visible.shape, dtype=self.dtype, device=self.device)
        return mask.masked_fill_(~visible, torch.finfo(self.dtype).min)[:, None]

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the trainable weights, in main memory."""
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.trainable().items()}

    @contextmanager
    def using(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """Runs with other values of the trainable weights."""
        parameters = self.trainable()
        own = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = snapshot[name].to(self.device)
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data = own[name]

    def clone(self) -> "Network":
        """A second network that shares this one's frozen weights."""
        frozen = {id(parameter): parameter for parameter in self.model.parameters() if not parameter.requires_grad}
        model = copy.deepcopy(self.model, frozen)
        images = self.images if self.images.frozen else ImageEncoder(model, self.chat, False, self.images.cache_bytes)
        twin = Network(model, self.chat, images, self.dtype)
        twin.fast = self.fast
        return twin


def copy_weights(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Loads saved tensors in place, or none of them if they do not fit."""
    for name in sorted(targets.keys() | saved.keys()):
        if name not in targets or name not in saved or targets[name].shape != saved[name].shape:
            raise UsageError(f"the checkpoint does not fit the model, at {name}; has the base model changed?")
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(saved[name])
