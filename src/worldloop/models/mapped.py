"""A model whose weights stay in memory-mapped files, so that no process has to hold all of it.

The operating system reads a page when it is used, shares it between processes, and drops it when memory is short.
"""

import copy
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from worldloop.errors import RunError


def on_disk(tensor: Tensor, dtype: torch.dtype, folder: Path) -> Tensor:
    """Returns a copy that is backed by a file in `folder`. The file has no name, and goes when the copy does."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        try:  # Writing to a mapped page that the disk has no room for would kill the process.
            os.posix_fallocate(file.fileno(), 0, max(tensor.numel(), 1) * dtype.itemsize)
        except OSError as error:
            raise RunError(f"cannot keep the model's weights in {folder}: {error.strerror}") from None
        stored = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=dtype)
    return stored.view(tensor.shape).copy_(tensor.detach())


def copy_on_meta(model: Any, dtypes: dict[nn.Parameter, torch.dtype]) -> Any:
    """Returns a copy in which the weights that have an entry in `dtypes` are on `meta`. It shares the others."""
    weights = {
        id(weight): nn.Parameter(torch.empty_like(weight, dtype=dtypes[weight], device="meta"), weight.requires_grad)
        if weight in dtypes
        else weight
        for weight in model.parameters()
    }
    return copy.deepcopy(model, weights)


@contextmanager
def layer_by_layer(
    model: Any, layers: Iterable[nn.Module], device: torch.device, dtypes: dict[nn.Parameter, torch.dtype]
) -> Iterator[None]:
    """Lets a mapped model run with no gradient: each of `layers` is on the device only while it is called."""

    def bring(weights: Iterable[nn.Parameter], stack: ExitStack) -> None:
        for weight in weights:
            stack.callback(setattr, weight, "data", weight.data)
            with torch.inference_mode(False):
                weight.data = weight.data.to(device, dtypes[weight])

    with ExitStack() as stack, ExitStack() as running:
        # An adapter stays, since its values may be replaced for a while.
        streamed = {layer: [w for name, w in layer.named_parameters() if "lora_" not in name] for layer in layers}
        bring(set(model.parameters()).difference(*streamed.values()), stack)
        for layer in streamed:
            stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: bring(streamed[layer], running)))
            stack.enter_context(layer.register_forward_hook(lambda *_: running.close()))
        yield
