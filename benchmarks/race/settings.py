"""Each trainer's settings for the race. docs/performance.md has the trials that chose TRL's."""

from typing import Any

from benchmarks.race.workloads import SMOLLM, SMOLVLM, Workload


def for_worldloop(workload: Workload, device: str) -> dict[str, Any]:
    """Overrides of the recipe. Micro-batches are about as large as TRL's peak memory leaves room for."""
    return {"memory.train_tokens": 768 if workload.turns > 1 else 224} if device == "cpu" else {}


def for_trl(workload: Workload, device: str) -> dict[str, Any]:
    # rollout_func cannot pass images that are made during play, and ours knows no multimodal positions.
    own_rollout = workload.model == SMOLLM or (workload.model == SMOLVLM and workload.turns == 1)
    return {
        "route": "rollout_func" if own_rollout else "own",
        "micro_batch": 1 if device == "cpu" else workload.group_size,
        "cache_implementation": "static" if device == "cpu" else None,
    }
