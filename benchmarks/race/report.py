"""From steps to figures, and from figures to a table."""

import json
import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any


def summarise(steps: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Medians over the steps. Learning is all of a step that is not sampling."""
    seconds = [step["seconds"] for step in steps]
    return {
        "seconds": median(seconds),
        "range": [min(seconds), max(seconds)],
        "sample_seconds": median(step["sample_seconds"] for step in steps),
        "learn_seconds": median(step["seconds"] - step["sample_seconds"] for step in steps),
        "peak_gb": steps[-1]["peak_bytes"] / 1e9,
        "steps": list(steps),
    }


TIME_COLUMNS = ["Seconds a step", "Range", "Sampling", "Learning", "Peak GB"]


def time_cells(side: dict[str, Any]) -> list[str]:
    low, high = side["range"]
    seconds, sampling, learning = (f"{side[key]:.1f}" for key in ("seconds", "sample_seconds", "learn_seconds"))
    return [seconds, f"{low:.1f} to {high:.1f}", sampling, learning, f"{side['peak_gb']:.2f}"]


def machine(device: str) -> dict[str, Any]:
    # On Linux a process inherits its parent's peak memory, so one that starts a benchmark must not import these first.
    import torch
    import transformers

    cpus = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    return {
        "device": torch.cuda.get_device_name(device) if device != "cpu" else name[1] if name else platform.machine(),
        "cores": os.cpu_count(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def publish(rows: Sequence[Sequence[str]], figures: dict[str, Any], path: Path) -> None:
    """Prints a Markdown table and then the JSON, which is also saved."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(f"\n{json.dumps(figures)}")
    path.write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")
    progress(f"saved {path}")


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
