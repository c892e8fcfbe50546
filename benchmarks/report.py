"""Times the report of a run of 100,000 episodes, every one of them stored.

python -m benchmarks report RUN

The run is made by repeating the RL steps and episodes of a real one.
"""

import shutil
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from playwright.sync_api import sync_playwright

from worldloop.runs.files import encode, write_text
from worldloop.runs.folder import RunFolder
from worldloop.runs.report import write_report

EPISODES = 100_000


def lengthened(real: RunFolder, path: Path, per_step: int) -> RunFolder:
    run, steps = RunFolder(path), range(1, EPISODES // per_step + 1)
    run.episodes.folder.mkdir(parents=True)
    for file in (real.marker, real.recipe_file, real.summary_file):
        shutil.copy(file, path)
    rows = cycle(row for row in real.metrics() if "entropy" in row)
    write_text(run.metrics_file, "".join(encode(next(rows) | {"step": step}) for step in steps))
    stored = cycle(episode for episode in real.episodes.load() if "advantages" in episode["turns"][0])
    for step in steps:
        lines = (encode(episode | {"step": step}) for episode in islice(stored, per_step))
        (run.episodes.folder / f"step-{step:06d}-train.jsonl").write_text("".join(lines), encoding="utf-8")
    return run


if __name__ == "__main__":
    print("| Steps | The folder | Writing | The page | Opening |\n|---|---|---|---|---|")
    for per_step in (125, 4):
        with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
            run = lengthened(RunFolder(Path(sys.argv[1])), Path(scratch, "run"), per_step)
            size = sum(file.stat().st_size for file in run.path.rglob("*"))
            began = time.perf_counter()
            write_report([run], run.report_file)
            writing = time.perf_counter() - began
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            began = time.perf_counter()
            page.goto(run.report_file.as_uri())
            page.locator(".advantages").first.wait_for()
            opening, weight = time.perf_counter() - began, run.report_file.stat().st_size
        cells = f"{size / 1e6:,.0f} MB | {writing:.1f} s | {weight / 1e6:.1f} MB | {opening:.1f} s"
        print(f"| {EPISODES // per_step:,} | {cells} |")
