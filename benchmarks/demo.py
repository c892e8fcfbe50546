"""Runs the demo, or another FrozenLake recipe, on several seeds, and sets each beside a policy that is blind to holes.

python -m benchmarks demo runs/demo-seeds 0 1 2
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import worldloop
from worldloop.envs import FrozenLake


def blind_policy_wins(seed: int, vertical_first: bool = True) -> bool:
    """Walks straight at the goal, along one axis and then the other."""
    lake = FrozenLake(view="text")
    lake.reset(seed)
    down, right = (there - here for here, there in zip(lake.player, lake.goal, strict=True))
    moves = ["Down" if down > 0 else "Up"] * abs(down) + ["Right" if right > 0 else "Left"] * abs(right)
    return next(step for step in map(lake.step, moves if vertical_first else moves[::-1]) if step.terminated).success


def measure(recipe: str, folder: Path, seed: int) -> dict[str, float]:
    command = [sys.executable, "-m", "worldloop", "train", recipe, f"seed={seed}", "--json", "--out", str(folder)]
    summary = json.loads(subprocess.check_output(command))
    episodes = worldloop.evaluate("frozenlake", folder).episodes
    hard = [episode for episode in episodes if not blind_policy_wins(episode.seed)]
    # An agent that is just as blind, but turns the corner the other way, solves many of the hard boards.
    harder = [episode for episode in hard if not blind_policy_wins(episode.seed, vertical_first=False)]
    return {name: value for name, value in summary.items() if name != "tests"} | {
        "success_in_eval": fmean(episode.success for episode in episodes),
        "blind_policy": 1 - len(hard) / len(episodes),
        "boards_where_it_fails": len(hard),
        "success_where_it_fails": fmean(episode.success for episode in hard),
        "boards_where_both_orders_fail": len(harder),
        "success_where_both_orders_fail": fmean(episode.success for episode in harder),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--recipe", default="demo")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        print(json.dumps(measure(arguments.recipe, arguments.out / f"seed-{seed}", seed)), flush=True)
