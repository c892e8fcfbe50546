"""Runs a benchmark, and saves what it prints beside its commit, its machine and its packages' versions.

For example: python -m benchmarks suite.baselines
Those that train take from minutes to hours, as docs/results.md says.
"""

import argparse
import ast
import json
import signal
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
    """Adds a line to `file` if the benchmark printed anything, even if it then failed. Returns its exit code."""
    run = {"command": [module, *arguments], "commit": commit(), "date": time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime())}
    file.parent.mkdir(parents=True, exist_ok=True)
    command, lines, started = [sys.executable, "-u", "-m", module, *arguments], [], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stdout:
                lines.append(line.rstrip("\n"))
                print(line, end="", flush=True)
        except KeyboardInterrupt:
            process.terminate()
    if lines and not {"-h", "--help"} & set(arguments):
        run |= {"seconds": round(time.monotonic() - started), "exit_code": process.returncode, "output": lines}
        run |= {"machine": machine("cpu")}
        with file.open("a", encoding="utf-8") as saved:
            saved.write(json.dumps(run) + "\n")
        progress(f"saved {file}")
    return process.returncode


def names() -> dict[str, str]:
    """The modules that can be run, and their docstrings' first lines. A peer's side is started by another benchmark."""
    folder, found = ROOT / "benchmarks", {}
    for file in set(folder.rglob("*.py")) - {folder / "__main__.py"}:
        source = file.read_text("utf-8")
        if "_side" not in file.stem and (file.stem == "__main__" or '"__main__"' in source):
            name = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__main__")
            found[name] = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
    return dict(sorted(found.items()))


if __name__ == "__main__":
    benchmarks = names()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="benchmarks:\n" + "\n".join(f"  {name}\n      {line}" for name, line in benchmarks.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--figures", type=Path, default=BUILD / "figures", help="the folder for NAME.jsonl")
    parser.add_argument("name", metavar="NAME", choices=benchmarks, help="one of the benchmarks below")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="all that follows NAME is the benchmark's own")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(record(f"benchmarks.{given.name}", given.arguments, given.figures / f"{given.name}.jsonl"))
