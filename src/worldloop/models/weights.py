"""Named tensors in safetensors files."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from worldloop.errors import RunError, UsageError

POLICY_FILE = "policy.safetensors"
"""In a checkpoint: the policy's trainable weights."""


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    if broken := next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None):
        raise RunError(f"{broken} is not finite, and was not saved; lower the learning rate")
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read {path}: {error}. Remove its folder to go back to the one before") from None
