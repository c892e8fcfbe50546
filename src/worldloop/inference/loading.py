"""Loads a policy with the optimisations that pass their check, and picks the engine that samples from it."""

import logging
from pathlib import Path

import torch

from worldloop.inference.engine import Engine
from worldloop.inference.parity import enable_checked, local_engine
from worldloop.models.cpu import compact_tower, keep_freed_memory
from worldloop.models.loading import assemble_policy, compute_type, cpu_has_bfloat16, find_device
from worldloop.models.policy_model import PolicyModel
from worldloop.recipes.schema import MemorySettings, ModelSettings, Recipe

log = logging.getLogger(__name__)


async def load_policy(
    settings: ModelSettings,
    memory: MemorySettings,
    *,
    folder: Path | None = None,
    seed: int = 0,
    max_context: int | None = None,
    training: bool = True,
    scratch: Path | None = None,
) -> PolicyModel:
    """Loads the model that `settings` name, or the one in `folder`. With a `scratch` folder, it is memory-mapped."""
    device = find_device(settings.device)
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new shape, and nearly all are new.
    dtype = compute_type(settings, device.type)
    policy = assemble_policy(settings, memory, folder, seed, training, device, dtype, scratch)
    if policy.dtype == torch.bfloat16 and device.type == "cpu" and not cpu_has_bfloat16():
        log.warning("this CPU has no bfloat16 instructions, so float32 is far faster; set model.dtype=fastest")
    with policy.on_device():
        await enable_checked(policy, settings, memory, max_context)
    if policy.uses("compact_tower") and policy.renderer.placeholder_ids and policy.images.frozen:
        compact_tower(policy.model)
    if policy.uses("kept_memory") and device.type == "cpu":
        keep_freed_memory()
    return policy


def engine_for(recipe: Recipe, policy: PolicyModel) -> Engine:
    """The engine that a run's rollout workers sample from."""
    if not recipe.cluster.vllm:
        return local_engine(policy, recipe.memory)
    from worldloop.inference.vllm import VllmEngine  # The SDK is slow to import.

    return VllmEngine(recipe.cluster, policy)
