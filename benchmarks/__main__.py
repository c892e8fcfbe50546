"""Runs a benchmark, and saves what it prints beside its commit, its machine and its packages' versions.

python -m benchmarks suite.baselines
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.race.options import BUILD, ROOT
from benchmarks.race.report import machine, progress


def commit(checkout: Path = ROOT) -> str | None:
    """It ends in `-dirty` if a tracked file has changed since. A copy that is no git checkout has none."""
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.check_output(command, cwd=checkout, text=True).strip()


def record(module: str, arguments: Sequence[str], file: Path) -> int:
    """Adds a line to `file`, also for a benchmark that fails or is interrupted. Returns its exit code."""
    run = {"command": [module, *arguments], "commit": commit(), "date": time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime())}
    run |= {"machine": machine("cpu")}
    file.parent.mkdir(parents=True, exist_ok=True)
    command, lines, started = [sys.executable, "-u", "-m", module, *arguments], [], time.monotonic()
    with file.open("a", encoding="utf-8") as saved:
        try:
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                for line in process.stdout:
                    print(line, end="", flush=True)
                    lines.append(line.rstrip("\n"))
        finally:
            run |= {"seconds": round(time.monotonic() - started), "exit_code": process.returncode, "output": lines}
            saved.write(json.dumps(run) + "\n")
    progress(f"saved {file}")
    return process.returncode


def exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # of its parent
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--figures", type=Path, default=BUILD / "figures", help="the folder for NAME.jsonl")
    parser.add_argument("name", help="a module of benchmarks/, such as critic or suite.baselines")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the benchmark's own")
    given = parser.parse_args()
    if not exists(module := f"benchmarks.{given.name}"):
        parser.error(f'there is no benchmark "{given.name}"; docs/results.md has each one\'s command')
    sys.exit(record(module, given.arguments, given.figures / f"{given.name}.jsonl"))
