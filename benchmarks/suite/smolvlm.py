"""A few real steps of each task's `vagen-*` recipe, cut down to SmolVLM-256M with LoRA on a CPU."""

import argparse
import json
from pathlib import Path

from worldloop import load_recipe, train
from worldloop.envs.loading import SUITE
from worldloop.runs.folder import RunFolder

STAGES = [
    {"kind": "sft", "steps": 20, "tasks": 1, "lr": 1.5e-3, "warmup": 2, "lr_decay": 0.5},
    {"kind": "rl", "steps": 3, "tasks": 3, "lr": 3e-5, "algorithm": "bi_level_ppo"},
]


def overrides(task: str) -> list[str]:
    small = load_recipe("frozenlake-smolvlm")
    settings = {
        "model": small.model.model_dump(),
        "memory": small.memory.model_dump(),
        "envs": [task],
        "agent.context": "turn",
        "stages": STAGES,
        "evaluation": {"episodes": 2, "untrained": False, "greedy": False, "every": 0},
    }
    # svg has no state for a warm start to describe.
    settings |= {"agent.strategy": "no_think", "agent.max_tokens": 300} if task == "svg" else {}
    settings |= {"agent.max_tokens": 260} if task == "manipulation" else {}
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", default=SUITE)
    arguments = parser.parse_args()
    print("| Task | Warm-start loss | Well formed in RL | RL's gradient norms | Largest parity gap | Errors |")
    for task in arguments.tasks:
        train(load_recipe(f"vagen-{task}", overrides(task)), arguments.folder / task)
        rows = RunFolder(arguments.folder / task).metrics()
        warm, rl = ([row for row in rows if (row["kind"], row["stage"]) == ("train", name)] for name in ("sft", "rl"))
        cells = [task, f"{warm[0]['loss']:.2f} to {warm[-1]['loss']:.2f}"]
        cells += [", ".join(f"{row[key]:.2f}" for row in rl) for key in ("well_formed", "grad_norm")]
        cells += [f"{max(row['parity_gap'] for row in rl):.1e}", str(sum(row["errors"] for row in rows))]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
