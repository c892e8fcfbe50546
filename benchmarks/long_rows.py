"""Times `wm bench` on one long row, from reading it to writing the report.

The figures are CPU seconds, without the imports. Every seventh line of the prediction is wrong.
"""

import json
import tempfile
import time
from pathlib import Path

from worldloop.worldmodel import BenchSettings, bench

SIZES = (500, 5_000, 50_000)
KINDS = {
    "Terminal, 2 lines that repeat": ("terminal", 2),
    "Terminal, 150 lines that repeat": ("terminal", 150),
    "Screen, 150 lines that repeat": ("android", 150),
    "Screen, no line repeats": ("android", max(SIZES)),
}


def seconds(domain: str, period: int, size: int) -> float:
    before, truth = ([f"{word} {number % period} is ready" for number in range(size)] for word in ("job", "item"))
    prediction = [line if number % 7 else "retrying" for number, line in enumerate(truth)]
    row = {
        "task": domain,
        "id": 1,
        "prompt": ["start", "wait"],
        "response": ["\n".join(before), "\n".join(truth)],
        "turn_idx": 2,
        "gen": "\n".join(prediction),
    }
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "rows.jsonl")).write_text(json.dumps(row) + "\n", encoding="utf-8")
        began = time.process_time()
        bench([data], Path(scratch, "out"), BenchSettings())
        return time.process_time() - began


if __name__ == "__main__":
    seconds("terminal", 2, 10)  # The first call imports modules.
    print("| Row | " + " | ".join(f"{size:,} lines" for size in SIZES) + " |\n|---|" + "---|" * len(SIZES))
    for name, kind in KINDS.items():
        print(f"| {name} | " + " | ".join(f"{seconds(*kind, size):.2f} s" for size in SIZES) + " |")
