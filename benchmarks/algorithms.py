"""Trains every preset from one warm start of `shapes-nano`, and prints their held-out accuracy. It resumes.

python -m benchmarks algorithms runs/algorithms
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from worldloop.algorithms.presets import PRESETS

RECIPE = "shapes-nano"
# The published alpha is for long replies. Those of nano have about 8 tokens, for which it makes lambda 0.
ROWS = {**{name: name for name in PRESETS}, "vapo_alpha_1": "{name: vapo, lam_length: 1.0}"}
ROWS |= {"grpo_replay": "{name: grpo, replay: 256}", "grpo_noise": "{name: grpo, noise: 500}"}


def train(recipe: str, out: Path, *overrides: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "worldloop", "train", recipe, *overrides, "--json", "--out", str(out)]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if run.returncode:
        raise SystemExit(f"{out}: {run.stderr[-2000:]}")
    print(f"finished {out}", file=sys.stderr, flush=True)
    return json.loads(run.stdout)


def table(out: Path, presets: list[str], seeds: list[int], jobs: int, overrides: list[str]) -> str:
    warm = train(RECIPE, out / "warm-start", *overrides, "stages.rl.steps=0")
    model = json.dumps({"name": str((out / "warm-start" / "model").resolve()), "freeze_vision": False})
    shared = [*overrides, f"model={model}", "stages.warm_start.steps=0"]
    shared += ["evaluation.every=0", "evaluation.controls=false"]  # The table shows neither.

    def one(preset: str, seed: int) -> dict[str, Any]:
        return train(RECIPE, out / f"{preset}-{seed}", *shared, f"stages.rl.algorithm={ROWS[preset]}", f"seed={seed}")

    with ThreadPoolExecutor(jobs) as pool:
        running = {(preset, seed): pool.submit(one, preset, seed) for seed in seeds for preset in presets}
    sampled, greedy = warm["success_after"], warm["success_after_greedy"]
    lines = [
        "| Preset | Sampled, by seed | Greedy, by seed | Gain | Episodes |",
        "|---|---|---|---|---|",
        f"| warm start | {sampled:.3f} | {greedy:.3f} | | |",
    ]
    for preset in presets:
        runs = [running[preset, seed].result() for seed in seeds]
        after = [[run[key] for run in runs] for key in ("success_after", "success_after_greedy")]
        cells = [", ".join(f"{value:.3f}" for value in values) for values in after]
        cells.append(f"{fmean(map(max, *after)) - max(sampled, greedy):+.3f}")
        cells.append(f"{fmean(sum(run['env_steps'].values()) for run in runs):,.0f}")
        lines.append(f"| `{preset}` | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", help="Of the recipe, such as stages.rl.steps=10.")
    parser.add_argument("--presets", nargs="+", default=list(ROWS), choices=list(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=2, help="Runs at once, on one thread each.")
    given = parser.parse_args()
    print(table(given.out, given.presets, given.seeds, given.jobs, given.overrides))
