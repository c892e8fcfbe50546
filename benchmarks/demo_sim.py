"""Training inside a world model against training in the real game.

python -m benchmarks demo_sim runs/sim 0 1 2

Every run is scored in the real game, on the same held-out boards. Finished runs are not run again.
"""

import argparse
import itertools
import json
import shutil
from pathlib import Path

from worldloop import load_recipe, train
from worldloop.runs.folder import RunFolder

REAL_SHARE = 0.1


def real_steps(summary: dict) -> int:
    """Those that the world model learned from, and those that the agent played."""
    return (summary.get("recorded_steps") or {}).get("train", 0) + summary["env_steps"].get("frozenlake", 0)


def compare(folder: Path, seed: int, mixed: bool) -> dict[str, dict]:
    def run(name: str, *overrides: str) -> dict:
        return train(load_recipe("demo-sim", [f"seed={seed}", *overrides]), folder / name)

    recipe = load_recipe("demo-sim")
    simulated, real = recipe.envs[0].model_dump(), recipe.evaluation.envs[0].model_dump()
    only_real = ["world_model=null", f"envs={json.dumps([real])}", "evaluation.envs=[]"]
    results = {"simulated": run("simulated"), "real": run("real", *only_real)}
    if not mixed:
        return results

    if not (folder / "mixed").exists():
        shutil.copytree(folder / "simulated" / "world_model", folder / "mixed" / "world_model")
    mix = [simulated | {"weight": 1 - REAL_SHARE}, real | {"weight": REAL_SHARE}]
    results["real plus simulated"] = run("mixed", f"envs={json.dumps(mix)}")

    # The full real run shows how many RL steps use up as many real steps.
    rows = [row for row in RunFolder(folder / "real").metrics() if row["kind"] == "train"]
    spent = itertools.accumulate(row["env_steps"]["frozenlake"] for row in rows)
    steps = 1 + sum(total < real_steps(results["real plus simulated"]) for total in spent) - recipe.stages[0].steps
    results["real, at equal real steps"] = run("equal", *only_real, f"stages.rl.steps={steps}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--mixed", action="store_true", help="also compare at an equal number of real steps")
    arguments = parser.parse_args()
    print("| Seed | Trained in | Real steps | Before | After (95%) | Gain | Claimed | Transitions right | Minutes |")
    for seed in arguments.seeds:
        for name, summary in compare(arguments.folder / f"seed-{seed}", seed, arguments.mixed).items():
            before, after = max(summary["success_before"], summary["success_before_greedy"]), summary["success_after"]
            low, high = [row for row in summary["tests"] if row["kind"] == "test"][-1]["success_interval"]
            inside = [summary.get(key) for key in ("success_claimed", "transition_accuracy")]
            cells = [seed, name, f"{real_steps(summary):,}", f"{before:.3f}", f"{after:.3f} ({low:.2f}-{high:.2f})"]
            cells += [f"{after - before:.3f}", *("" if figure is None else f"{figure:.3f}" for figure in inside)]
            print("|", " | ".join(map(str, [*cells, f"{summary['seconds'] / 60:.1f}"])), "|", flush=True)


if __name__ == "__main__":
    main()
