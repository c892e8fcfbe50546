"""Counts the episodes that RL needs to reach 0.85 on FrozenLake, and distils students in a fifth of them.

python -m benchmarks distillation runs/distillation
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.algorithms import train
from worldloop import load_recipe
from worldloop.runs.folder import RunFolder

RECIPE = str(Path(__file__).with_suffix(".yaml"))
TARGET = 0.85
WINDOW = 10  # steps, over which the success in training is averaged
TASKS_PER_STEP = 32


def rl_steps(run: Path) -> list[dict[str, Any]]:
    return [row for row in RunFolder(run).metrics() if row["kind"] == "train" and row["stage"] == "rl"]


def episodes_to_reach(steps: list[dict[str, Any]]) -> int:
    """The episodes before the first steps of RL that succeed as often as the target, on average."""
    for start in range(len(steps) - WINDOW + 1):
        if fmean(row["success_rate"] for row in steps[start : start + WINDOW]) >= TARGET:
            return sum(row["episodes"] for row in steps[:start])
    raise SystemExit(f"The teacher never reached {TARGET}.")


def student_stages(teacher: Path, episodes: int) -> str:
    """The warm start that the teacher's own RL began with, and then distillation alone."""
    warm_start = load_recipe(RECIPE).stages[0].model_dump(mode="json")
    distil = {"name": "distil", "kind": "rl", "steps": episodes // TASKS_PER_STEP, "teacher": str(teacher.resolve())}
    distil |= {"tasks_per_step": TASKS_PER_STEP, "ppo_epochs": 4}
    distil |= {"lr": 5e-4, "output_lr": 3e-3, "warmup": 5, "beta2": 0.95, "lr_decay": 0.9}
    distil |= {"algorithm": {"name": "grpo", "advantage": "none", "loss_aggregation": "token"}}
    return json.dumps([warm_start, distil])


def table(out: Path, seeds: list[int], overrides: list[str]) -> str:
    def row(name: str, summary: dict[str, float], episodes: int) -> str:
        keys = ("success_before", "success_after", "success_after_greedy", "success_blank_images")
        return f"| {name} | {episodes:,} | {' | '.join(f'{summary[key]:.3f}' for key in keys)} |"

    teacher = train(RECIPE, out / "teacher")
    steps = rl_steps(out / "teacher")
    needed = episodes_to_reach(steps)
    lines = [f"RL needs {needed:,} episodes.", "", "| | Episodes | Warm start | After | Greedy | Blanked |"]
    lines += ["|---|---|---|---|---|---|"]
    allowed = needed // 5 // TASKS_PER_STEP * TASKS_PER_STEP
    lines.append(row("Teacher", teacher, sum(step["episodes"] for step in steps)))
    for seed in seeds:
        settings = [f"stages={student_stages(out / 'teacher', allowed)}", "evaluation.every=0", f"seed={seed}"]
        student = train(RECIPE, out / f"student-{seed}", *settings, *overrides)
        lines.append(row(f"Student, seed {seed}", student, allowed))
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", help="Of the students' recipe, such as stages.distil.lr=2e-3.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="The teacher's is 0.")
    given = parser.parse_args()
    print(table(given.out, given.seeds, given.overrides))
