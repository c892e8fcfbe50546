"""Trajectories, which world models learn from, and their JSON Lines file."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError

from worldloop.envs.tasks import Split, split_of
from worldloop.episode import Step
from worldloop.errors import UsageError
from worldloop.records.values import first_fault
from worldloop.runs.files import atomically, check_out_file, decode, encode

log = logging.getLogger(__name__)

DomainName = Literal["mcp", "search", "terminal", "swe", "web", "os", "android", "text"]
Status = Literal["running", "invalid", "ended", "solved"]

MAX_LINE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Transition:
    """One action, and the observation that it led to.

    Args:
        action: What the agent did. A tool call is JSON with a `name` and `arguments`.
        observation: What the environment answered.
        state: What the action was taken in, if the earlier turns do not show it.
        reward: The step's reward. Only a recording has it.
        status: `running`, `invalid`, `ended` or `solved`. Only a recording has it.
        instruction: Tells a world model how to treat this turn.
        source: In a simulator, whether the observation was `replayed` from the logs or `predicted`, or is `unknown`.

    Example:
        Transition('{"name": "get_order", "arguments": {"id": 7}}', '{"status": "shipped"}')
    """

    action: str
    observation: str
    state: str = ""
    reward: float | None = None
    status: Status | None = None
    instruction: str = ""
    source: Literal["replayed", "predicted", "unknown"] | None = None

    @classmethod
    def of(cls, action: str, step: Step) -> Self:
        """Returns the transition for an action and the step that a real environment answered it with."""
        status: Status = "running" if step.valid else "invalid"
        if step.terminated or step.truncated:
            status = "solved" if step.success else "ended"
        return cls(action, step.observation.text, "", step.reward, status, step.instruction)


@dataclass(frozen=True)
class Remark:
    """A message between the user and the agent, other than the request. `after` counts the turns before it."""

    after: int
    role: Literal["user", "assistant"]
    text: str


@dataclass(frozen=True)
class Trajectory:
    """One episode as the environment saw it, with none of the agent's reasoning.

    Args:
        id: Its name, which is unique in its file.
        domain: `mcp`, `search`, `terminal`, `swe`, `web`, `os`, `android` or `text`.
        turns: The actions, with their observations.
        task: The user's request, or the first observation.
        instructions: The agent's system prompt.
        tools: Schemas with a name, a description and parameters.
        initial_state: What the world held at the start, for the world model's system prompt.
        demonstrations: Examples, for that prompt.
        instruction: Tells the world model how to behave, in that prompt.
        system: A whole system prompt for the world model, in place of those parts.
        success: Whether the task was solved, or None if the log does not say.
        split: `train`, `validation` or `test`. By default, a hash of the task decides.
        source: The log format or the environment that it came from.
        rubric: What the end state must be like, for a simulator's judge.
        remarks: Later messages between the user and the agent.
        task_id: The log's name for the task, which its trials share.
        tools_inferred: Whether `tools` were gathered from the whole import, since the run's log did not list them.

    Example:
        Trajectory("one", "text", (Transition("open the door", "It is locked."),), task="Leave the room.")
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
    task_id: str = ""
    tools_inferred: bool = False

    def up_to(self, index: int) -> Self:
        """The trajectory before its turn `index`."""
        return replace(self, turns=self.turns[:index])

    @property
    def task_name(self) -> str:
        """What all runs of one task share."""
        return self.task_id or self.task or self.id

    @property
    def own_split(self) -> Split:
        """The split that it was recorded in, or else one that all runs of the same request share."""
        return self.split or split_of(self.task or self.id)


_READER = TypeAdapter(Trajectory)


@contextmanager
def trajectory_file(path: Path) -> Iterator[Callable[[Trajectory], object]]:
    """Yields a function that adds a trajectory to a JSON Lines file, which appears only once it is complete."""
    with atomically(path) as partial, partial.open("w", encoding="utf-8") as file:
        yield lambda trajectory: file.write(encode(asdict(trajectory)))


def write_trajectories(path: str | Path, trajectories: Iterable[Trajectory]) -> None:
    """Writes trajectories to a JSON Lines file, which appears only once it is complete.

    Args:
        path: The file to write or replace.
        trajectories: Any iterable, which is read one at a time.

    Example:
        write_trajectories("solved.jsonl", (one for one in read_trajectories("all.jsonl") if one.success))
    """
    with trajectory_file(Path(path)) as write:
        for trajectory in trajectories:
            write(trajectory)


def parse_trajectory(record: Mapping[str, Any], where: str) -> Trajectory:
    try:
        return _READER.validate_python(record)
    except ValidationError as failure:
        raise UsageError(f"{where}: {first_fault(failure)}") from None


def located_trajectories(path: Path) -> Iterator[tuple[int, Trajectory]]:
    """Yields each trajectory of a file, with the offset that `trajectory_at` takes."""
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
    """Streams the trajectories in a file.

    Args:
        path: A file that `import_logs`, `record` or `write_trajectories` wrote.

    Returns:
        An iterator, which raises `UsageError` at a line that is not a trajectory.

    Example:
        turns = sum(len(one.turns) for one in read_trajectories("trajectories.jsonl"))
    """
    return (trajectory for _, trajectory in located_trajectories(Path(path)))


def check_replaceable(out: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises `UsageError` if `out` is an input or holds anything but trajectories, and warns if it holds those."""
    check_out_file(out, _holds_trajectories, inputs)
    if out.exists():
        log.warning("%s will be replaced once the new file is whole; stop now to keep it", out)


def _holds_trajectories(path: Path) -> bool:
    try:
        return next(read_trajectories(path), None) is not None
    except UsageError:
        return False


def _parse_line(line: bytes, where: str) -> Trajectory:
    if b'"format_version"' not in line or b'"domain"' not in line:
        raise UsageError(f"{where} is not a trajectory; convert the file with `worldloop wm import`")
    return parse_trajectory(decode(line, where), where)


def state_before(trajectory: Trajectory, index: int) -> str:
    """What the environment showed when the action of turn `index` was taken."""
    turns = trajectory.turns
    return turns[index].state or (turns[index - 1].observation if index else trajectory.initial_state)
