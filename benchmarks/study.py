"""Runs the sweeps that test the method, and prints their tables.

python -m benchmarks study runs/study

They go into one folder, so a recipe that several of them have is run once. Each gets a report of its own beside it.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import worldloop
from worldloop.runs.comparison import Row
from worldloop.runs.folder import RunFolder, SweepFolder
from worldloop.runs.report import write_report
from worldloop.sweeps.grid import cells_of

SWEEPS = {
    "strategies": ["agent.strategy=world_modeling,no_think,free_think,state_estimation,transition_modeling"],
    "representations": ["agent.representation=natural,structured,symbolic"],
    "credit": ["rewards.state+rewards.prediction=0,0.3", "stages.rl.algorithm.name=bi_level_ppo,ppo"],
    "algorithms": ["stages.rl.algorithm.name=bi_level_ppo,grpo,gigpo,turn_ppo"],
}


def compared(folder: Path, name: str, seeds: int) -> list[Row]:
    """One sweep's runs alone, under the names that this sweep has for them."""
    runs = [(run.recipe(), run.path) for run in SweepFolder(folder).runs()]
    with tempfile.TemporaryDirectory() as scratch:
        arms: dict[str, RunFolder] = {}
        for cell in cells_of("study", SWEEPS[name], seeds):
            source = next(path for recipe, path in runs if recipe == cell.recipe)
            arm = arms.setdefault(cell.arm, RunFolder(Path(scratch, cell.arm)))
            shutil.copytree(source, arm.path / source.name, ignore=shutil.ignore_patterns("checkpoints", "model"))
        comparison = write_report(list(arms.values()), folder / f"{name}.html")
    assert comparison is not None
    return comparison["arms"]


def mean(figure: Row | None) -> str:
    return f"{figure['mean']:.2f}" if figure else ""


def bounded(figure: Row | None, form: str) -> str:
    if not figure:
        return ""
    bounds = " to ".join(f"{bound:{form}}" for bound in figure["interval"] or ())
    return f"{figure['mean']:{form}}" + (f" ({bounds})" if bounds else "")


def line(arm: Row) -> str:
    cells = [
        arm["name"],
        mean(arm["before"]),
        f"{arm['validation']['mean']:.3f}",
        ", ".join(f"{value:.2f}" for value in arm["score"]["values"]),
        bounded(arm["score"], ".2f"),
        bounded(arm["difference"], "+.2f"),
        mean(arm["state_accuracy"]),
        mean(arm["prediction_accuracy"]),
    ]
    return f"| {' | '.join(cells)} |"


def print_table(name: str, arms: list[Row]) -> None:
    print(f"\n| {name} | Before | Validation | Test, by seed | Mean | Against the first | Stated | Predicted |")
    print("|---" * 8 + "|", *map(line, arms), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("sweeps", nargs="*", help=f"any of {', '.join(SWEEPS)}; all by default")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.sweeps) - set(SWEEPS):
        parser.error(f"there is no sweep {min(unknown)}")
    for name in arguments.sweeps or SWEEPS:
        worldloop.sweep("study", SWEEPS[name], arguments.out, seeds=arguments.seeds, jobs=arguments.jobs)
        print_table(name, compared(arguments.out, name, arguments.seeds))
