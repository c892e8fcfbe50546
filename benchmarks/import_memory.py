"""Imports a large made-up log, and prints the peak memory of the process that did it.

python -m benchmarks import_memory --megabytes 1000
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

TURNS = 6
AT_ONCE = 200
MAPPING = "run=trace,tool=tool,arguments=input,observation=output"


def turns(run: int) -> Iterator[tuple[dict[str, str], str]]:
    draw = random.Random(run)
    for turn in range(TURNS):
        yield {"path": f"notes/{run}/{turn}.txt"}, draw.randbytes(1000).hex(" ", 4)


def conversation(run: int) -> Iterator[dict[str, Any]]:
    """A row for each request, which repeats all that came before."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"Read the notes of day {run}."}]
    for turn, (arguments, output) in enumerate(turns(run)):
        call = {"id": f"call_{turn}", "function": {"name": "read_file", "arguments": json.dumps(arguments)}}
        messages = [*messages, {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
        yield {"messages": messages}


def calls(run: int) -> Iterator[dict[str, Any]]:
    return ({"trace": run, "tool": "read_file", "input": given, "output": output} for given, output in turns(run))


def write_log(path: Path, size: float) -> int:
    """Runs of both kinds that need merging, with their rows interleaved. Gives the number of runs."""
    with path.open("w") as file:
        for first in count(0, AT_ONCE):
            if file.tell() >= size:
                break
            runs = [(calls if run % 2 else conversation)(run) for run in range(first, first + AT_ONCE)]
            file.writelines(json.dumps(row) + "\n" for rows in zip(*runs, strict=True) for row in rows)
    return first


def measure(megabytes: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        log, out = Path(folder, "log.jsonl"), Path(folder, "out.jsonl")
        runs = write_log(log, megabytes * 1e6)
        command = [sys.executable, "-m", "worldloop", "wm", "import", log, "--out", out, "--map", MAPPING, "--json"]
        report = json.loads(subprocess.check_output(command))
        if (report["trajectories"], report["turns"]) != (runs, runs * TURNS):
            raise SystemExit(f"wrote {runs} runs of {TURNS} turns, but imported {report}")
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {"input_mb": round(log.stat().st_size / 1e6), "trajectories": runs, "peak_mb": round(peak / 1e6)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=1000)
    print(json.dumps(measure(parser.parse_args().megabytes)))
