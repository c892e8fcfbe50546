"""Crosses the WorldModeling Reward and the GAE on harder lakes, with `free_think` beside them. It resumes.

python -m benchmarks study_hard runs/study-hard

Each strategy has one warm start, and the seeds choose RL's tasks and samples.
"""

import argparse
from pathlib import Path

import worldloop
from benchmarks.algorithms import train
from benchmarks.study import SWEEPS, print_table

RECIPE = "study-hard"
GRIDS = {"world_modeling": SWEEPS["credit"], "free_think": []}


def warm_start(out: Path, strategy: str) -> Path:
    """Trains the strategy's warm start, unless it is there, and returns its model."""
    train(RECIPE, out / strategy, f"agent.strategy={strategy}", "stages.rl.steps=0")
    return (out / strategy / "model").resolve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    for strategy, grid in GRIDS.items():
        settings = [f"agent.strategy={strategy}", "stages.warm_start.steps=0", *grid]
        model = warm_start(given.out, strategy)
        compared = worldloop.sweep(RECIPE, settings, given.out / "rl", seeds=given.seeds, jobs=given.jobs, model=model)
    # A sweep with no grid names its one arm after the recipe.
    print_table(RECIPE, [arm | {"name": arm["name"].replace(RECIPE, "free_think")} for arm in compared["arms"]])
