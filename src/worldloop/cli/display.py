"""Live progress on a terminal, and a line now and then anywhere else."""

import time
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from worldloop.cli.console import as_text, errors
from worldloop.runs.watcher import Watcher

_SECONDS_BETWEEN_LINES = 15
_FIGURES = {"state_accuracy": "state", "prediction_accuracy": "prediction"}
_TRAINING_FIGURES = ("reward", "entropy", "kl", "update_kl", "teacher_kl")


class Display(Watcher):
    def __init__(self) -> None:
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.fields[figures]}", markup=False),
            console=errors,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not errors.is_terminal,
        )
        self._last_line = float("-inf")

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.live.stop()

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        self._bars.add_task(as_text(activity), total=total, completed=done, figures="")

    def advance(self) -> None:
        self._bars.advance(self._bars.task_ids[-1])

    def end(self) -> None:
        self._bars.remove_task(self._bars.task_ids[-1])

    def row(self, row: dict[str, Any]) -> None:
        # In an sft stage the scores are the demonstrator's, and only the loss says anything about the model.
        imitating = row["kind"] == "train" and not row.keys() & {"entropy", "retries"}
        shown = {"loss": "loss"} if imitating else {"score": row["metric"].replace("mixed", "score"), **_FIGURES}
        if row["kind"] != "train" and row["metric"] != "loss":  # Held-out chats have a loss beside any other score.
            shown |= {"loss": "loss"}
        figures = "  ".join(f"{label} {row[key]:.3f}" for key, label in shown.items() if row.get(key) is not None)
        if row["kind"] == "train" and not imitating and not errors.is_terminal:  # a bar has no room for these
            figures += "".join(f"  {key} {row[key]:.3g}" for key in _TRAINING_FIGURES if key in row)
            figures += f"  length {row['reply_length']:.1f}" if "reply_length" in row else ""
        figures += f"  errors {row['errors']}" if row["errors"] else ""
        if row["kind"] == "train":
            self._bars.update(self._bars.task_ids[-1], figures=as_text(figures))
            if errors.is_terminal or time.monotonic() - self._last_line < _SECONDS_BETWEEN_LINES:
                return
            self._last_line = time.monotonic()
        minutes, seconds = divmod(int(row["seconds"]), 60)
        errors.print(f"{minutes:3}:{seconds:02}  step {row['step']}  {row['stage']} {row['kind']}  {figures}")
