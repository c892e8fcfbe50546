"""One self-contained HTML page for any number of runs."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment

from worldloop.runs.comparison import Row, arms_of, compare, folders_left_out, short_names
from worldloop.runs.files import write_text
from worldloop.runs.folder import RunFolder, runs_in
from worldloop.runs.report.curves import HEALTH, LEARNING, charts_of, not_finite, reward_charts, stages_of
from worldloop.runs.report.samples import episodes_of, predictions_of

MOST_EPISODES = 600
MOST_EPISODE_BYTES = 20_000_000
MOST_PREDICTIONS = 3000
MOST_PREDICTION_BYTES = 10_000_000
_SCRIPTS = ("dom.js", "address.js", "charts.js", "comparison.js", "predictions.js", "episodes.js", "page.js")


def write_report(folders: Sequence[RunFolder], path: Path, summary: Row | None = None) -> Row | None:
    """Returns the comparison, if there are several training runs. A sweep stands for all of its runs.

    `summary` stands in for the file of a run that is about to write it.
    """
    runs = list({run.path.resolve(): run for folder in folders for run in runs_in(folder.path)}.values())
    arms, finishing = arms_of(runs), runs[0]
    comparison = compare(arms) if sum(len(arm.runs) for arm in arms) > 1 else None
    left_out = folders_left_out(folders, runs, has_table=comparison is not None)
    if comparison:
        comparison["notes"] += left_out
    metrics = {run.folder: run.rows for arm in arms for run in arm.runs}
    # A run's world model shows its scores and episodes. Its steps would squash the curves, which its own report has.
    runs = [*(one for run in runs if (one := RunFolder(run.world_model)).marker.is_file()), *runs]
    data = {
        "runs": [
            {"name": name} | _run_data(run, metrics.get(run), summary if run is finishing else None, len(runs))
            for name, run in zip(short_names([run.path for run in runs]), runs, strict=True)
        ],
        "arms": [{"name": arm.name, "seeds": len(arm.runs)} for arm in arms],
        "stages": stages_of(arms),
        "comparison": comparison,
        "notes": [] if comparison else left_out,
        "learning": charts_of(arms, LEARNING) if arms else [],
        "rewards": charts_of(arms, reward_charts(arms)) if arms else [],
        "health": charts_of(arms, HEALTH) if arms else [],
    }
    script = "\n".join(map(_asset, _SCRIPTS))
    # Text reaches the page only as JSON and through textContent. The policy lets no other script run, even so.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = Environment(autoescape=True)
    environment.policies |= {"json.dumps_function": _as_json, "json.dumps_kwargs": {}}
    title = ", ".join(short_names([folder.path for folder in folders]))
    page = environment.from_string(_asset("page.html")).render(
        title=title, data=data, style=_asset("page.css"), script=script, script_digest=digest
    )
    write_text(path, page)
    return comparison


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>worldloop: " in file.read(1000)


def _run_data(run: RunFolder, metrics: Sequence[Row] | None, summary: Row | None, among: int) -> Row:
    """One of `among` runs, with its share of what a page can hold and still open at once."""
    rows, summary = run.metrics() if metrics is None else metrics, summary or run.summary()
    return {
        "recipe": run.recipe_file.read_text(encoding="utf-8") if run.recipe_file.exists() else None,
        "summary": summary,
        "tests": [row for row in rows if row["kind"].startswith("test")],
        "not_finite": not_finite(rows),
        **episodes_of(run, rows, summary, MOST_EPISODES // among, MOST_EPISODE_BYTES // among),
        **predictions_of(run, summary, max(MOST_PREDICTIONS // among, 1), MOST_PREDICTION_BYTES // among),
    }


def _as_json(data: Row) -> str:
    """JSON has no NaN or infinity, and a browser refuses a text with one. The page gets them as strings."""

    def spelt(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: spelt(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return list(map(spelt, value))
        return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value

    try:
        return json.dumps(data, allow_nan=False)
    except ValueError:
        return json.dumps(spelt(data))


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
