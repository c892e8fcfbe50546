"""Runs the demo on several seeds, and sets each beside a policy that is blind to holes.

python benchmarks/demo.py runs/demo-seeds 0 1 2
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import worldloop
from worldloop.envs import FrozenLake


def blind_policy_wins(seed: int) -> bool:
    """Walks straight at the goal: along the column first, and then along the row."""
    lake = FrozenLake(view="text")
    lake.reset(seed)
    down, right = (there - here for here, there in zip(lake.player, lake.goal, strict=True))
    moves = ["Down" if down > 0 else "Up"] * abs(down) + ["Right" if right > 0 else "Left"] * abs(right)
    return next(step for step in map(lake.step, moves) if step.terminated).success


def measure(folder: Path, seed: int, overrides: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "worldloop", "train", "demo", f"seed={seed}", *overrides, "--json"]
    summary = json.loads(subprocess.check_output([*command, "--out", str(folder)]))
    episodes = worldloop.evaluate("frozenlake", folder).episodes
    hard = [episode for episode in episodes if not blind_policy_wins(episode.seed)]
    return {name: value for name, value in summary.items() if name != "tests"} | {
        "blind_policy": 1 - len(hard) / len(episodes),
        "boards_where_it_fails": len(hard),
        "success_where_it_fails": sum(episode.success for episode in hard) / len(hard),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        print(json.dumps(measure(arguments.out / f"seed-{seed}", seed, arguments.set)), flush=True)


if __name__ == "__main__":
    main()
