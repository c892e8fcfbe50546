"""TRL's settings for the race, and worldloop's variants. docs/performance.md says how TRL's were chosen."""

import json
from typing import Any, get_args

from benchmarks.race.workloads import SMOLLM, SMOLVLM, Workload
from worldloop.errors import UsageError, suggest
from worldloop.recipes.schema import Technique

_ON_A_GPU = ("flash_attention", "flash_tower", "decode_kernel", "cuda_graphs")


def variants(workload: Workload, device: str) -> dict[str, dict[str, Any]]:
    """Overrides for each technique that the workload can show, and for all. `slow` shows continuous batching."""
    idle = {
        "continuous_batching": True,
        "sampled_values": workload.algorithm == "grpo",
        "compact_tower": not workload.sees,
        "kv_reuse": workload.turns == 1,
        "episode_cache": True,
        **dict.fromkeys(_ON_A_GPU, device == "cpu"),
    }
    found = {name: {"model.without": f"[{name}]"} for name in get_args(Technique) if not idle.get(name)}
    found |= {"image_cache": {"memory.image_cache_mb": 0}} if workload.sees else {}
    return found | {"fast_path": {"model.fast": False}}


def for_trl(workload: Workload, device: str) -> dict[str, Any]:
    return {
        "route": "rollout_func" if _has_rollout_func(workload) else "own",
        "micro_batch": 1 if device == "cpu" else workload.group_size,
        "cache_implementation": "static" if device == "cpu" and workload.model == SMOLLM else None,
    }


def check_trl(workload: Workload, overrides: dict[str, Any]) -> None:
    allowed = {
        "route": ["own", "rollout_func"] if _has_rollout_func(workload) else ["own"],
        "micro_batch": [size for size in range(1, workload.episodes + 1) if workload.episodes % size == 0],
        "cache_implementation": ["static", None],
    }
    for key, value in overrides.items():
        if key not in allowed:
            raise UsageError(f'unknown key "{key}" for --trl; {suggest(key, allowed)}')
        if value not in allowed[key]:
            raise UsageError(f"on {workload.name} with {workload.model}, {key} is one of {json.dumps(allowed[key])}")


def _has_rollout_func(workload: Workload) -> bool:
    """rollout_func cannot pass images that are made during play, and ours knows no multimodal positions."""
    return workload.model == SMOLLM or (workload.model == SMOLVLM and workload.turns == 1)
