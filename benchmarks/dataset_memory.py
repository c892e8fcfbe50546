"""The memory that a table of a million rows takes to open, in each format, and to open again.

python -m benchmarks dataset_memory
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet

PADDING = "A crate holds red and blue bricks, and a second crate is tipped into it. " * 6


def write(folder: Path, rows: int) -> None:
    with (folder / "rows.csv").open("w") as table, (folder / "rows.jsonl").open("w") as lines:
        table.write("question,answer\n")
        for number in range(rows):
            question = f"{PADDING}What is {number} plus 1?"
            table.write(f'"{question}",{number + 1}\n')
            lines.write(json.dumps({"question": question, "answer": number + 1}) + "\n")
    reader = pyarrow.csv.open_csv(folder / "rows.csv")
    with pyarrow.parquet.ParquetWriter(folder / "rows.parquet", reader.schema) as writer:
        for batch in reader:
            writer.write_batch(batch)


def measure(path: Path) -> str:
    """Peak memory leaves out pages of the mapped file, which the system takes back as it needs them."""
    options = ["--env", "dataset", "-o", f"data={path}", "--model", "expert", "--episodes", "200", "--json"]
    variables = os.environ | {"HF_DATASETS_CACHE": str(path.parent / "cache")}
    peak = 0
    command = [sys.executable, "-m", "worldloop", "eval", *options]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int(status.partition("RssAnon:")[2].split()[0]) if "RssAnon:" in status else 0)
            time.sleep(0.02)
        assert json.load(process.stdout)["success_rate"] == 1
    return f"{peak / 1024:.0f} MB"


if __name__ == "__main__":
    print("| File | Rows | Size | First time | Again |\n|---|---|---|---|---|")
    for count in (1_000, 1_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch), count)
            for file in sorted(Path(scratch).glob("rows.*")):
                size = f"{file.stat().st_size / 2**20:.1f} MB"
                print(f"| `{file.suffix}` | {count:,} | {size} | {measure(file)} | {measure(file)} |", flush=True)
