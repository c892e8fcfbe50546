"""In a notebook: live progress, and HTML for a run, an evaluation and an episode."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment
from PIL import Image

from worldloop.episode import Episode
from worldloop.errors import UsageError
from worldloop.models.api.openai_format import data_url
from worldloop.runs.episodes import evenly
from worldloop.runs.folder import RunFolder
from worldloop.runs.watcher import Request, Watcher, take_requests

Row = dict[str, Any]
_SECONDS_BETWEEN_UPDATES = 0.5
_MOST_POINTS = 200
_LARGEST_IMAGE = 256


class Run:
    """A run's folder, finished or not. It shows itself in a notebook.

    Example:
        steps = [row for row in worldloop.Run("runs/demo").metrics if row["kind"] == "train"]
    """

    def __init__(self, path: str | Path) -> None:
        self.path, self._folder = Path(path), RunFolder(Path(path))
        if not self._folder.recipe_file.exists():
            raise UsageError(f"{path} is not a run's folder; name one that was given to train")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        return self._folder.metrics()

    @property
    def summary(self) -> dict[str, Any] | None:
        """`summary.json`, or None until the run has finished."""
        return self._folder.summary()

    @property
    def checkpoints(self) -> list[Path]:
        """The folders of the checkpoints that it keeps, in order."""
        return list(map(self._folder.checkpoint, self._folder.checkpoints()))

    def _repr_html_(self) -> str:
        rows = self.metrics
        tests = [(f"step {row['step']}, {row['kind']}".replace("_", ", ", 1), row) for row in rows if _is_test(row)]
        steps, is_finished = max((row["step"] for row in rows), default=0), self.summary is not None
        return _macros().run(str(self.path), steps, is_finished, tests, _curves(rows))


class _ShownSummary(dict[str, Any]):
    run: Run

    def _repr_html_(self) -> str:
        return self.run._repr_html_()


def shown_as_run(summary: Row, path: Path) -> Row:
    """In a notebook, a dictionary that shows its run."""
    if not summary or _shell() is None:
        return summary
    shown = _ShownSummary(summary)
    shown.run = Run(path)
    return shown


def scores_html(title: str, rows: Sequence[tuple[str, Mapping[str, Any]]], episode: Episode | None) -> str:
    return _macros().evaluation(title, rows, episode)


@contextmanager
def progress_shown(watcher: Watcher | None) -> Iterator[Watcher]:
    """The watcher for a job that was called from Python. In a notebook it also shows the progress, for the block."""
    if watcher is not None and (isinstance(watcher, type) or not callable(getattr(watcher, "row", None))):
        raise UsageError(f"watcher must be an instance of a subclass of worldloop.Watcher, and not {watcher!r:.80}")
    if (shell := _shell()) is None:
        yield watcher or Watcher()
        return
    shell.display_formatter.formatters["text/html"].for_type(Episode, lambda episode: _macros().episode(episode))
    progress = _Progress(watcher or Watcher())
    try:
        yield progress
    finally:
        progress.display.update({"text/html": ""}, raw=True)


class _Progress(Watcher):
    """Shows a bar for each open activity and the curves so far, and passes everything on to the `inner` watcher."""

    def __init__(self, inner: Watcher) -> None:
        from IPython.display import display

        self._inner, self._shown_at = inner, 0.0
        self._bars: list[Row] = []
        self._rows: list[Row] = []
        self.display = display({"text/html": ""}, raw=True, display_id=True)

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        self._bars.append({"name": activity, "total": total, "done": done})
        self._show(at_once=True)
        self._inner.begin(activity, total, done)

    def advance(self) -> None:
        self._bars[-1]["done"] += 1
        self._show()
        self._inner.advance()

    def end(self) -> None:
        self._bars.pop()
        self._inner.end()

    def row(self, row: Row) -> None:
        is_another_run = self._rows and row["step"] < self._rows[-1]["step"]
        self._rows = [*([] if is_another_run else self._rows), row]
        self._show(at_once=row["kind"] != "train")
        self._inner.row(row)

    def _take_requests(self) -> set[Request]:
        return take_requests(self._inner)

    def _show(self, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._shown_at > _SECONDS_BETWEEN_UPDATES:
            self.display.update({"text/html": str(_macros().progress(self._bars, _curves(self._rows)))}, raw=True)
            self._shown_at = time.monotonic()


def _shell() -> Any:
    """IPython's shell, if this is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def _is_test(row: Row) -> bool:
    return row["kind"].startswith(("test", "control"))


def _curves(rows: Sequence[Row]) -> list[Row]:
    """The loss of supervised steps, the reward of RL's, and the validation score, as points from 0 to 100."""
    steps = [row for row in rows if row["kind"] == "train"]
    sources = [
        ("loss", "loss", [row for row in steps if "entropy" not in row]),
        ("reward", "reward", [row for row in steps if "entropy" in row]),
        ("validation score", "score", [row for row in rows if row["kind"] == "validation"]),
    ]
    curves = []
    for title, key, own in sources:
        if len(points := evenly([(row["step"], row[key]) for row in own if key in row], _MOST_POINTS)) > 1:
            (first, *_, last), values = zip(*points, strict=True)
            low, high = min(values), max(values)
            scaled = (((x - first) / (last - first or 1), (high - y) / (high - low or 1)) for x, y in points)
            line = " ".join(f"{100 * x:.1f},{100 * y:.1f}" for x, y in scaled)
            curves.append(
                {"title": title, "line": line, "steps": (first, last), "range": (low, high), "now": values[-1]}
            )
    return curves


def _data_address(image: Image.Image) -> str:
    small = image.copy()
    small.thumbnail((_LARGEST_IMAGE, _LARGEST_IMAGE))
    return data_url(small)


@cache
def _macros() -> Any:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["data_address"] = _data_address
    return environment.from_string(files(__package__).joinpath("notebook.html").read_text(encoding="utf-8")).module
