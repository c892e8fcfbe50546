"""What a run of the benchmark was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.race.workloads import Workload

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build"
TRL_PYTHON = BUILD / "trl-env" / "bin" / "python"


@dataclass(frozen=True)
class Options:
    """The command line's. `worldloop` and `trl` override each trainer's settings."""

    workloads: Sequence[Workload] = ()
    steps: int = 1
    device: str = "cpu"
    model: str | None = None
    only: Sequence[str] = ()
    worldloop: dict[str, Any] = field(default_factory=dict)
    trl: dict[str, Any] = field(default_factory=dict)
    out: Path = BUILD
    dtype: str = "float32"
    release: Path | None = None
