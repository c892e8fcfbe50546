"""How collection scales where environments wait 200 ms a step."""

import tempfile
from pathlib import Path
from statistics import fmean

from tests.quick_runs import LOTTERY, quick
from tests.ray_nodes import ray_nodes
from worldloop import train
from worldloop.runs.folder import RunFolder

EPISODES, STEPS = 24, 4
SETTINGS = (
    "model.nano={width: 96, layers: 3}",
    "envs.0.options.wait=0.2",
    "memory.concurrency=1",
    f"stages=[{{kind: rl, steps: {STEPS}, tasks: {EPISODES}, lr: 1e-4}}]",
    "evaluation={episodes: 4, greedy: false, every: 0}",
)


def seconds_per_step(address: str, workers: int) -> list[float]:
    with tempfile.TemporaryDirectory() as out:
        train(quick(*LOTTERY, *SETTINGS, f"cluster={{address: '{address}', workers: {workers}}}"), out)
        return [row["sample_seconds"] for row in RunFolder(Path(out)).metrics() if row["kind"] == "train"]


if __name__ == "__main__":
    with ray_nodes(2, 2) as address:
        measured = {workers: seconds_per_step(address, workers) for workers in (1, 4)}
    for workers, seconds in measured.items():
        each = ", ".join(f"{one:.2f}" for one in seconds)
        print(f"| {workers} | {each} | {EPISODES / fmean(seconds):.2f} | {fmean(measured[1]) / fmean(seconds):.2f} |")
