"""Trains `nano` on each of the five tasks, and prints their table. It takes hours, and resumes.

python -m benchmarks suite.learned runs/five-tasks
"""

import argparse
from pathlib import Path

import worldloop
from worldloop.envs.loading import SUITE
from worldloop.runs.comparison import Row
from worldloop.runs.folder import RunFolder, runs_in
from worldloop.training.run_logger import baseline_step

COLUMNS = ("Task", "Seed", "Warm start", "Greedy", "After RL", "Greedy", "Blanked images", "Best fixed policy")


def cell(row: Row | None, interval: bool = False) -> str:
    if row is None:
        return ""
    return f"{row['score']:.3f}" + (" ({:.3f} to {:.3f})".format(*row["score_interval"]) if interval else "")


def line(task: str, run: RunFolder) -> str:
    summary, recipe = run.summary() or {}, run.recipe()
    tests = {(row["step"], row["kind"]): row for row in summary["tests"]}
    scores = [
        cell(tests.get((step, kind)), interval=kind == "test")
        for step in (baseline_step(recipe), summary["steps"])
        for kind in ("test", "test_greedy")
    ]
    controls = [cell(summary["controls"].get(name)) for name in ("blank_images", "constant")]
    return f"| {' | '.join([task, str(recipe.seed), *scores, *controls])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the runs")
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(SUITE)}; all by default")
    parser.add_argument("--seeds", type=int, default=2, help="runs of each task (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time (default: %(default)s)")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.tasks) - set(SUITE):
        parser.error(f"there is no task {min(unknown)}; choose from {', '.join(SUITE)}")
    print(f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|", sep="\n", flush=True)
    for task in arguments.tasks or SUITE:
        worldloop.sweep(f"{task}-nano", [], arguments.out / task, seeds=arguments.seeds, jobs=arguments.jobs)
        print(*(line(task, run) for run in runs_in(arguments.out / task)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
