"""Checkpoints: all that the next step depends on, in safetensors files that may be split by rows over ranks.

There is no random state to save, since every draw comes from the seed and the step.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from worldloop.errors import NEW_RUN, RunError, UsageError
from worldloop.models.critic import Critic
from worldloop.models.policy_model import PolicyModel, copy_weights, local, sharded_like
from worldloop.runs.files import atomically, encode, write_checksums
from worldloop.runs.folder import Progress

POLICY_FILE = "policy.safetensors"
"""The policy's trainable weights."""
LEARNER_FILE = "learner.safetensors"
"""The optimiser's state, the critic and the reference."""

Parameters = Mapping[str, Mapping[str, nn.Parameter]]


def save_checkpoint(folder: Path, save_weights: Callable[[Path], None], progress: Progress) -> None:
    with atomically(folder) as partial:
        partial.mkdir()
        save_weights(partial)
        (partial / "progress.json").write_text(encode(asdict(progress)), encoding="utf-8")
        write_checksums(partial)


def restore_policy(folder: Path, policy: PolicyModel) -> None:
    copy_weights(policy.trainable(), load_tensors(folder / POLICY_FILE))


def restore_critic(folder: Path, critic: Critic) -> None:
    saved = load_tensors(folder / LEARNER_FILE)
    own = {name.removeprefix("critic/"): saved[name] for name in saved if name.startswith("critic/")}
    copy_weights(critic.trainable(), own)


def optimizer_tensors(optimizer: torch.optim.Optimizer, parts: Parameters) -> dict[str, Tensor]:
    """The optimiser's state, by names such as `optimizer/policy/lm_head.weight/exp_avg`."""
    return {
        f"optimizer/{part}/{name}/{key}": _storable(key, value)
        for part, parameters in parts.items()
        for name, parameter in parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def _storable(key: str, value: Tensor | int) -> Tensor:
    """bitsandbytes counts steps in an integer, and shares its quantisation maps between weights."""
    return torch.tensor(value) if isinstance(value, int) else value.clone() if key.startswith("qmap") else value


def restore_optimizer(
    optimizer: torch.optim.Optimizer, parts: Parameters, saved: Mapping[str, Tensor], rows: Callable[[Tensor], Tensor]
) -> None:
    """Loads what `optimizer_tensors` gave for these `parts`. `rows` picks this rank's part of a whole tensor."""
    for path in sorted(path for path in saved if path.startswith("optimizer/")):
        _, part, name, key = path.split("/")
        if part not in parts:
            continue
        parameter, value = parts[part][name], saved[path]
        state = optimizer.state[parameter]
        if key.startswith("exp_avg"):  # These are sharded as their weight is.
            state[key] = torch.empty_like(parameter)
            local(state[key]).copy_(rows(value))
        else:
            state[key] = value.item() if value.dtype == torch.int64 else sharded_like(parameter, value.clone())


def shard_path(path: Path, index: int, count: int) -> Path:
    return path if count == 1 else path.with_stem(f"{path.stem}-{index + 1:05d}-of-{count:05d}")


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    rows = {name: local(tensor).contiguous() for name, tensor in tensors.items()}
    if broken := next((name for name, tensor in rows.items() if not tensor.isfinite().all()), None):
        raise RunError(f"{broken} is not finite, and was not saved; lower the learning rate {NEW_RUN}")
    save_file(rows, path)


def load_tensors(path: Path) -> Mapping[str, Tensor]:
    """From the file, or from its shards. Each tensor is read when it is asked for."""
    shard = next(path.parent.glob(f"{path.stem}-*-of-{'[0-9]' * 5}{path.suffix}"), None)
    count = int(shard.stem[-5:]) if shard else 1
    return _Stored([shard_path(path, index, count) for index in range(count)])


class _Stored(Mapping[str, Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        self._files = []
        for path in paths:
            try:
                self._files.append(safe_open(path, "pt"))
            except (OSError, SafetensorError) as error:
                fix = "Remove its folder to go back to the one before"
                raise UsageError(f"cannot read {path}: {error}. {fix}") from None
        self._names = dict.fromkeys(self._files[0].keys())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        first, *others = (file.get_tensor(name) for file in self._files)
        return torch.cat([first, *others]) if others and first.ndim else first  # every rank has the same scalars

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
