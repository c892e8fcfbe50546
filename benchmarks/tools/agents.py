"""What perturbations and a warm-up give an agent, on the real MCP server with faults. Run again, it resumes.

python -m benchmarks tools.agents faults runs/agents --world-model runs/wm-mcp
python -m benchmarks tools.agents warm-up runs/agents
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

from worldloop import evaluate, load_recipe, train
from worldloop.runs.comparison import over_seeds
from worldloop.runs.folder import RunFolder
from worldloop.runs.watcher import Watcher

Arms = dict[str, Path]


class Stopwatch(Watcher):
    """Notes each step's processor time, which other jobs on the machine hardly change."""

    def __init__(self, out: Path) -> None:
        self.file, self.last = out / "processor-seconds.txt", time.process_time()

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        self.last = time.process_time()

    def row(self, row: dict) -> None:
        spent, self.last = time.process_time() - self.last, time.process_time()
        if row["kind"] == "train":
            with self.file.open("a") as file:
                print(row["step"], spent, file=file)


def run(recipe: str, out: Path, *overrides: str) -> Path:
    train(load_recipe(recipe, overrides), out, watcher=Stopwatch(out))
    return out


def faults(folder: Path, seed: int, world_model: Path) -> Arms:
    start = run("mcp-nano", folder / "warm-start", f"seed={seed}")
    rl = load_recipe("mcp-sim").stages[-1].model_dump_json()
    shared = [f"seed={seed}", f"model={start / 'model'}", "record=null", f"stages=[{rl}]"]
    shared.append(f"envs.simulator.options.model={world_model}")
    return {
        "The warm start": start,
        "RL in the simulator, without perturbations": run(
            "mcp-sim", folder / "plain", *shared, "envs.0.options.faults={}"
        ),
        "RL in the simulator, with them": run("mcp-sim", folder / "perturbed", *shared),
    }


def warm_up(folder: Path, seed: int, _: Path) -> Arms:
    """The control has the same recording, and as many more agent steps as the warm-up's seconds pay for."""
    warmed, agent = run("mcp-warm-up", folder / "warmed", f"seed={seed}"), load_recipe("mcp-warm-up").stages[-1]
    spent = step_seconds(warmed)
    longer = agent.model_copy(update={"steps": round(sum(spent) / fmean(spent[-agent.steps :]))})
    logs = json.dumps([{"name": "logs", "options": {"data": str(RunFolder(warmed).recording)}}])
    shared = [f"seed={seed}", "record=null", f"stages=[{longer.model_dump_json()}]", f"stages.agent.envs={logs}"]
    control = run("mcp-warm-up", folder / "control", *shared)
    print(f"Seed {seed}: {sum(spent):.0f} s with it, and {sum(step_seconds(control)):.0f} s for {longer.steps} steps")
    return {"Agent training alone, for as long": control, "With the warm-up": warmed}


def step_seconds(out: Path) -> list[float]:
    by_step = dict(line.split() for line in Stopwatch(out).file.read_text().splitlines())
    return list(map(float, by_step.values()))


def report(by_seed: list[Arms]) -> None:
    print("| Agent | With faults, by seed | Mean | Mean with no faults |\n|---|---|---|---|")
    scores = {}
    for arm in by_seed[0]:
        runs = [arms[arm] for arms in by_seed]
        tests = [[row for row in RunFolder(out).summary()["tests"] if row["kind"] == "test"][-1] for out in runs]
        scores[arm] = [row["success_rate"] for row in tests]
        cells = ["{:.3f} ({:.2f} to {:.2f})".format(row["success_rate"], *row["success_interval"]) for row in tests]
        calm = [
            evaluate("perturbed", out, options={"faults": {}}, agent={"temperature": 0.0}, controls=False)
            for out in runs
        ]
        means = f"{fmean(scores[arm]):.3f} | {fmean(one.scores.success_rate for one in calm):.3f}"
        print(f"| {arm} | {', '.join(cells)} | {means} |", flush=True)
    *_, control, treated = scores.values()
    gains = [after - before for before, after in zip(control, treated, strict=True)]
    if len(gains) > 1:
        gain = over_seeds(gains)
        print("The last row less the one above: {:+.3f} ({:+.3f} to {:+.3f})".format(gain["mean"], *gain["interval"]))


if __name__ == "__main__":
    comparisons = {"faults": faults, "warm-up": warm_up}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("out", type=Path)
    parser.add_argument("--world-model", type=Path, default=Path("runs/wm-mcp"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    compare, out = comparisons[given.comparison], given.out.resolve()
    report([compare(out / f"seed-{seed}", seed, given.world_model.resolve()) for seed in given.seeds])
