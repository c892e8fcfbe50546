"""What an environment did: the record that world models learn from, and its file."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from worldloop.envs.tasks import Split, split_of
from worldloop.episode import Step
from worldloop.errors import UsageError
from worldloop.records.values import first_fault
from worldloop.runs.files import atomically, decode, encode

log = logging.getLogger(__name__)

DomainName = Literal["mcp", "search", "terminal", "swe", "web", "os", "android", "text"]
Status = Literal["running", "invalid", "ended", "solved"]

MAX_LINE_BYTES = 256 * 2**20


def status_of(step: Step) -> Status:
    if step.terminated or step.truncated:
        return "solved" if step.success else "ended"
    return "running" if step.valid else "invalid"


@dataclass(frozen=True)
class Transition:
    """One action and what came of it. Only a recording knows `reward` and `status`.

    `state` is what the action was taken in, if the earlier turns do not show it. `instruction` tells a world model
    how to treat this turn.
    """

    action: str
    observation: str
    state: str = ""
    reward: float | None = None
    status: Status | None = None
    instruction: str = ""


@dataclass(frozen=True)
class Remark:
    """Words between the user and the agent, other than the request. `after` counts the turns before them."""

    after: int
    role: Literal["user", "assistant"]
    text: str


@dataclass(frozen=True)
class Trajectory:
    """One run, with none of the agent's reasoning.

    `instructions` and `task` are what the agent was told: its rules, and the user's request or first observation.
    `initial_state`, `demonstrations` and `instruction` are for the world model. `system` replaces its whole system
    prompt. `tools` are schemas with a name, a description and parameters. `success` is None if the log does not say.
    `rubric` is what the end state must be like, for a simulator's judge.
    """

    id: str
    domain: DomainName
    turns: tuple[Transition, ...]
    task: str = ""
    instructions: str = ""
    tools: tuple[Mapping[str, Any], ...] = ()
    initial_state: str = ""
    demonstrations: str = ""
    instruction: str = ""
    system: str = ""
    success: bool | None = None
    split: Split | None = None
    source: str = ""
    rubric: str = ""
    remarks: tuple[Remark, ...] = ()

    @property
    def own_split(self) -> Split:
        """The split that it was recorded in. Otherwise, runs of the same request share one."""
        return self.split or split_of(self.task or self.id)


_READER = TypeAdapter(Trajectory)


@contextmanager
def trajectory_file(path: Path) -> Iterator[Callable[[Trajectory], object]]:
    """Gives a function that adds one to a JSON Lines file, which appears only once it is whole."""
    with atomically(path) as partial, partial.open("w", encoding="utf-8") as file:
        yield lambda trajectory: file.write(encode(asdict(trajectory)))


def write_trajectories(path: str | Path, trajectories: Iterable[Trajectory]) -> None:
    with trajectory_file(Path(path)) as write:
        for trajectory in trajectories:
            write(trajectory)


def parse_trajectory(record: Mapping[str, Any], where: str) -> Trajectory:
    try:
        return _READER.validate_python(record)
    except ValidationError as failure:
        raise UsageError(f"{where}: {first_fault(failure)}") from None


def located_trajectories(path: Path) -> Iterator[tuple[int, Trajectory]]:
    """Each trajectory of a file, with the offset that `trajectory_at` takes."""
    try:
        with path.open("rb") as file:
            offset = 0
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), start=1):
                if line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield offset, _parse_line(line, f"{path}:{number}")
                offset += len(line)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def trajectory_at(path: Path, offset: int) -> Trajectory:
    with path.open("rb") as file:
        file.seek(offset)
        return _parse_line(file.readline(MAX_LINE_BYTES), str(path))


def read_trajectories(path: str | Path) -> Iterator[Trajectory]:
    """Streams a file that `wm import` or `wm record` wrote."""
    return (trajectory for _, trajectory in located_trajectories(Path(path)))


def check_replaceable(out: Path) -> None:
    """Before a job that will write trajectories there."""
    if out.exists():
        try:
            next(read_trajectories(out), None)
        except UsageError:
            raise UsageError(f"{out} is not a file of trajectories, and would be lost; choose another --out") from None
        log.warning("%s will be replaced once the new file is whole; stop now to keep it", out)


def _parse_line(line: bytes, where: str) -> Trajectory:
    if b'"format_version"' not in line or b'"domain"' not in line:
        raise UsageError(f"{where} is not a trajectory; convert the file with `worldloop wm import`")
    return parse_trajectory(decode(line, where), where)
