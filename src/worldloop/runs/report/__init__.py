"""One self-contained HTML page for any number of runs."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment

from worldloop.runs.files import write_text
from worldloop.runs.folder import RunFolder

__all__: list[str] = []


def write_report(runs: Sequence[RunFolder], path: Path, summary: dict[str, Any] | None = None) -> None:
    """`summary` stands in for the file of a run that is about to write it."""
    names = [run.path.resolve().name for run in runs]
    data = [
        {
            "name": name if names.count(name) == 1 else str(run.path),
            "recipe": run.recipe_file.read_text(encoding="utf-8") if run.recipe_file.exists() else None,
            "summary": summary or run.summary(),
            "metrics": run.metrics(),
            "episodes": run.episodes.load(),
        }
        for name, run in zip(names, runs, strict=True)
    ]
    script = "\n".join(_asset(name) for name in ("dom.js", "charts.js", "episodes.js", "page.js"))
    # Text reaches the page only as JSON and through textContent. The policy lets no other script run, even so.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"sort_keys": False}
    template = environment.from_string(_asset("page.html"))
    write_text(path, template.render(runs=data, style=_asset("page.css"), script=script, script_digest=digest))


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
