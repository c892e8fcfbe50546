"""How a caller follows a run as it goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

Request = Literal["save", "stop"]


class Watcher:
    """Follows a run as it goes. A subclass overrides `begin`, `advance`, `end` or `row`, and may call the others.

    Example:
        class StopWhenSolved(Watcher):
            def row(self, row):
                if row["kind"] == "validation" and row["score"] > 0.95:
                    self.stop()
    """

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        """A stage of `total` steps, or an evaluation of `total` episodes, has begun inside any that is open."""

    def advance(self) -> None:
        """One step or episode of the innermost activity is done."""

    def end(self) -> None:
        """The innermost activity is over."""

    def row(self, row: dict[str, Any]) -> None:
        """A row was added to the metrics."""

    def save(self) -> None:
        """Call this to have the run save a checkpoint after the current step."""
        vars(self).setdefault("_worldloop_requests", set()).add("save")

    def stop(self) -> None:
        """Call this to have the run save and stop after the current step. It can be resumed."""
        vars(self).setdefault("_worldloop_requests", set()).add("stop")

    def _take_requests(self) -> set[Request]:
        return vars(self).pop("_worldloop_requests", set())


def take_requests(watcher: Watcher) -> set[Request]:
    """What the watcher has asked for since the last call. Any object with the first four methods can watch."""
    return watcher._take_requests() if isinstance(watcher, Watcher) else set()


@contextmanager
def activity(watcher: Watcher, name: str, total: int, done: int = 0) -> Iterator[None]:
    watcher.begin(name, total, done)
    try:
        yield
    finally:
        watcher.end()
