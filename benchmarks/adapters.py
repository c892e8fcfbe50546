"""Trains nano on five environments behind adapters.

python -m benchmarks adapters runs/adapters
"""

import argparse
import json
from pathlib import Path

from tests.env_servers import OPENENV, VAGEN, serve
from worldloop import load_recipe, train

ANSWERS = {"actions": [f"<answer>{colour}</answer>" for colour in ("red", "green", "blue")]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print("| Environment | Success before | After | Reward before | After | Errors |")
    with serve(VAGEN) as lamps, serve(OPENENV, 32) as corridor:
        envs = {
            "minigrid": {"name": "gym:MiniGrid-Empty-5x5-v0", "max_turns": 16},
            "cliff": {"name": "gym:CliffWalking-v1", "max_turns": 16, "options": {"view": "text"}},
            "openenv": {"name": f"openenv:{corridor.url}"},
            "vagen-class": {"name": "vagen:examples/adapters/lamps.py:Lamps", "options": ANSWERS},
            "vagen-server": {"name": f"vagen:{lamps.url}", "options": ANSWERS},
        }
        for name, env in envs.items():
            scale = ["rewards.task=0.01"] if name == "cliff" else []
            recipe = load_recipe("examples/adapters/nano.yaml", [f"envs=[{json.dumps(env)}]", *scale])
            tests = [row for row in train(recipe, folder / name)["tests"] if row["kind"] == "test"]
            cells = [f"{row[key]:.2f}" for key in ("success_rate", "mean_reward") for row in tests]
            print("|", " | ".join([name, *cells, str(sum(row["errors"] for row in tests))]), "|", flush=True)


if __name__ == "__main__":
    main()
