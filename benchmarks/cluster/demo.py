"""The demo on a Ray cluster of two nodes, with a worker and then a learner killed on the way.

python -m benchmarks cluster.demo runs/ray-demo [key=value ...]
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.ray_nodes import ray_nodes
from worldloop.runs.folder import RunFolder

KILLS = {"rollout worker 1": 1515, "learner rank 1": 1555}  # after which step; RL is steps 1,501 to 1,620
INTO_THE_STEP = 0.3  # seconds


def kill_on_the_way(run: RunFolder, processes: dict[str, int]) -> None:
    for name, step in KILLS.items():
        while not run.metrics_file.exists() or f'"step": {step},' not in run.metrics_file.read_text()[-20_000:]:
            time.sleep(0.1)
        time.sleep(INTO_THE_STEP)
        os.kill(processes[name], signal.SIGKILL)
        print(f"Killed {name} in step {step + 1}", flush=True)


def train(command: list[str], processes: dict[str, int]) -> None:
    with subprocess.Popen(command, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            print(line, end="", flush=True)
            processes |= {name: int(number) for name, number in re.findall(r"^(.+) is process (\d+)", line)}
    print(f"It exited with {job.returncode}", flush=True)


def main(out: Path, overrides: list[str]) -> None:
    run, processes = RunFolder(out), {}
    if out.exists():
        sys.exit(f"{out} exists; name a new folder")
    with ray_nodes(2, 2) as address:
        cluster = f"cluster={{address: '{address}', learners: 2, workers: 2}}"
        command = [sys.executable, "-m", "worldloop", "train", "demo", cluster, *overrides, "--out", str(out)]
        threading.Thread(target=kill_on_the_way, args=(run, processes), daemon=True).start()
        train(command, processes)
        train(command, processes)
    rows = [row for row in run.metrics() if row["kind"] == "train"]
    print(
        "Each step once:",
        [row["step"] for row in rows] == [*range(1, sum(one.steps for one in run.recipe().stages) + 1)],
    )
    print("Episodes in an RL step:", {row["episodes"] for row in rows if row["stage"] == "rl"})
    print("Steps that lost a worker:", [row["step"] for row in rows if row["workers_lost"]])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
