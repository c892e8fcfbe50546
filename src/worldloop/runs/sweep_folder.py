"""A sweep's folder: a run for each arm and seed, and the early stages that they share."""

from collections.abc import Sequence
from pathlib import Path

from worldloop.errors import UsageError
from worldloop.runs.files import encode, read_record, write_text
from worldloop.runs.folder import RunFolder


class SweepFolder(RunFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.shared = path / "shared"

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.path / "arms" / arm / f"seed-{seed}")

    def note_arms(self, arms: Sequence[str]) -> None:
        """Keeps the order in which they were first asked for."""
        record = read_record(self.marker)
        write_text(self.marker, encode(record | {"arms": [*dict.fromkeys([*record.get("arms", ()), *arms])]}, indent=2))

    def runs(self) -> list[RunFolder]:
        arms = read_record(self.marker).get("arms", ()) if self.marker.is_file() else ()
        return [run for arm in arms for run in _runs_below(self.path / "arms" / arm)]


def runs_in(folder: Path) -> list[RunFolder]:
    """The run that a folder is, or those of a sweep, or those right inside it, as in one arm of a sweep."""
    if found := _found_in(folder):
        return found
    if RunFolder(folder).marker.is_file():
        raise UsageError(f"no run of the sweep in {folder} has begun")
    raise UsageError(f"{folder} is not a run folder, and has none inside; name one that was given to --out")


def _found_in(folder: Path) -> list[RunFolder]:
    own = RunFolder(folder)
    if not own.marker.is_file():
        return [run for inner in _runs_below(folder) for run in _found_in(inner.path)]
    return SweepFolder(folder).runs() if read_record(own.marker)["kind"] == "sweep" else [own]


def _runs_below(folder: Path) -> list[RunFolder]:
    return [RunFolder(marker.parent) for marker in sorted(folder.glob("[!.]*/run.json"))]
