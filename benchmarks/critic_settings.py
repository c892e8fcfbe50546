"""Changes one of the critic's settings at a time, on the harder lakes, and measures what each critic explains.

python -m benchmarks critic_settings runs/study-hard

It shares the warm start of `study_hard`, and resumes.
"""

import argparse
import asyncio
import json
from pathlib import Path

from benchmarks.algorithms import train
from benchmarks.critic import measure
from benchmarks.study_hard import RECIPE, warm_start
from worldloop.runs.folder import RunFolder

CHANGES: dict[str, dict[str, object]] = {
    "base": {},
    "the-policys-rate": {"stages.rl.critic_lr": 2e-4},
    "the-default-rate": {"stages.rl.critic_lr": "null"},
    "weight-1": {"stages.rl.algorithm.value_weight": 1},
    "weight-30": {"stages.rl.algorithm.value_weight": 30},
    "no-warm-up": {"stages.rl.algorithm.critic_warmup": 0},
    "returns-of-10": {"rewards.task": 1, "rewards.format": 0.5},
    "second-model": {"stages.rl.algorithm.critic": "model", "stages.rl.critic_lr": 1e-3},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("changes", nargs="*", default=CHANGES, help=f"any of {', '.join(CHANGES)}; all by default")
    given = parser.parse_args()
    if unknown := set(given.changes) - set(CHANGES):
        parser.error(f"there is no change {min(unknown)}; choose from {', '.join(CHANGES)}")
    model = json.dumps({"name": str(warm_start(given.out, "world_modeling")), "freeze_vision": False})
    shared = {"model": model, "stages.warm_start.steps": 0, "evaluation.episodes": 1}
    for name in given.changes:
        folder, settings = given.out / "critic" / name, shared | CHANGES[name]
        train(RECIPE, folder, *(f"{key}={value}" for key, value in settings.items()))
        last = [row for row in RunFolder(folder).metrics() if row["kind"] == "validation"][-1]
        scores = {"change": name, "success": last["score"], "prediction_accuracy": last["prediction_accuracy"]}
        print(json.dumps(scores | asyncio.run(measure(folder, "validation", 400, 4))), flush=True)
