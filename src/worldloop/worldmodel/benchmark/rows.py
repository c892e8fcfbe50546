"""AgentWorldBench's files. Rows are written back with every field that they came with, and with no version."""

import json
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from worldloop.errors import UsageError
from worldloop.reasoning.strategies import without_label
from worldloop.records.json_files import read_records
from worldloop.records.skips import Skips, Unusable
from worldloop.runs.files import atomically
from worldloop.runs.folder import RunFolder
from worldloop.worldmodel.benchmark.baselines import Baselines
from worldloop.worldmodel.domains import domain_named
from worldloop.worldmodel.grounding import LoggedTurns
from worldloop.worldmodel.importing.formats import agentworld
from worldloop.worldmodel.prompting import Question, ask, observation_message
from worldloop.worldmodel.settings import Style
from worldloop.worldmodel.trajectory import Trajectory, parse_trajectory


class _Fields(BaseModel):
    task: str
    id: str | int
    system_str: str = ""
    prompt: list[str] | str
    response: list[str] | str
    current_prompt: str = ""
    turn_idx: int = Field(1, ge=1)
    logged_turns: list[tuple[str, str]] = []
    changes: bool = False
    gen: str | None = None
    failed: float | None = None
    baselines: dict[str, bool | float] | None = None
    total_score: float | None = Field(None, ge=0, le=5)


@dataclass(frozen=True)
class Row:
    """One question of a benchmark. `record` is the stored row, with the fields that predicting and judging add."""

    question: Question
    record: Mapping[str, Any]

    @property
    def trajectory(self) -> tuple[str, str]:
        return self.question.domain.name, str(self.record["id"])


@dataclass
class Benchmark:
    """A benchmark's rows, with the held-out trajectories that they were made from, if any."""

    rows: list[Row] = field(default_factory=list)
    trajectories: list[Trajectory] = field(default_factory=list)
    logs: LoggedTurns | None = None

    @cached_property
    def by_name(self) -> dict[tuple[str, str], Trajectory]:
        return {(one.domain, one.id): one for one in self.trajectories}


def read_benchmark(paths: Sequence[Path], style: Style, turns: int) -> Benchmark:
    """Reads files of rows or of trajectories. Up to `turns` turns of each test trajectory become rows."""
    benchmark, report, others = Benchmark(), Skips(), 0
    training: list[Trajectory] = []
    for record in (record for path in paths for file in _files_at(path) for record in read_records(file, report)):
        if not (isinstance(record.value, dict) and "turns" in record.value and "domain" in record.value):
            benchmark.rows.append(read_row(record.value, record.where))
        elif (trajectory := parse_trajectory(record.value, record.where)).own_split == "test":
            benchmark.trajectories.append(trajectory)
        else:
            others += 1
            training += [trajectory] * (trajectory.own_split == "train")
    baselines = Baselines.of(training)
    benchmark.logs = baselines.logs
    benchmark.rows += [row for one in benchmark.trajectories for row in _rows_of(one, style, turns, baselines)]
    report.require_none("fix it, since a score must cover every row")
    if not benchmark.rows:
        why = f": none of its {others} trajectories is in the test split, which takes one request in ten"
        why += ". Record 10 episodes or more, or import the file again with --test-share"
        raise UsageError(f"{paths[0]} has nothing to score{why if others else ''}")
    return benchmark


def read_row(record: Any, where: str) -> Row:
    try:
        row = _Fields.model_validate(record)
        prompts, responses = ([text] if isinstance(text, str) else text for text in (row.prompt, row.response))
        if (turn := row.turn_idx) > min(len(prompts), len(responses)):
            raise UsageError(f"turn_idx is {turn}, but the row has fewer prompts or responses")
        domain = domain_named(row.task.rpartition("/")[2].lower())
    except ValidationError as failure:
        error = failure.errors()[0]
        raise UsageError(
            f"{where} is not a row of a benchmark ({''.join(map(str, error['loc'][:1]))}: {error['msg']}); "
            "to score a model on logs, run `worldloop wm import` on them first"
        ) from None
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    messages = [_read_message(prompt) for prompt in prompts[:turn]]
    question = Question(
        domain,
        row.system_str,
        tuple(prompts[:turn]),
        tuple(responses[: turn - 1]),
        row.current_prompt or prompts[turn - 1],
        tuple(message.action for message in messages),
        messages[-1].state or (without_label(responses[turn - 2]) if turn > 1 else ""),
        without_label(responses[turn - 1]),
        messages[-1].instruction,
        tuple(row.logged_turns),
        row.changes,
    )
    return Row(question, record)


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomically(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row.record) + "\n" for row in rows)


def trajectories_in(rows: Sequence[Row]) -> list[Trajectory]:
    """Returns each trajectory, as far as its longest row shows it."""
    longest = {row.trajectory: row for row in sorted(rows, key=lambda row: len(row.record["response"]))}
    try:
        return [agentworld.read({**row.record, "id": name}).trajectory for (_, name), row in longest.items()]
    except (Unusable, ValidationError):
        raise UsageError(
            "drift needs lists of prompts that each have an **Action:** section, or trajectories"
        ) from None


def _read_message(prompt: str) -> agentworld.ActionMessage:
    try:
        return agentworld.read_message(prompt)
    except Unusable:
        return agentworld.ActionMessage("", "", prompt)


def _rows_of(trajectory: Trajectory, style: Style, most: int, baselines: Baselines) -> Iterator[Row]:
    count = len(trajectory.turns)
    for index in sorted(random.Random(trajectory.id).sample(range(count), min(most, count))):
        question = ask(trajectory, index, style, logs=baselines.logs)
        record = {
            "task": trajectory.domain,
            "id": trajectory.id,
            "system_str": question.system,
            "prompt": list(question.prompts),
            "response": [*question.responses, observation_message(question.truth)],
            "current_prompt": question.current_prompt,
            "turn_idx": len(question.prompts),
            "total_turns": count,
            "trajectory_turn": index + 1,  # which turn_idx is not, when the history is truncated
            "baselines": baselines.figures(trajectory, index),
        }
        optional = {"logged_turns": question.examples, "changes": question.changes}
        yield Row(question, record | {name: value for name, value in optional.items() if value})


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if found := sorted(path.glob("*_test.jsonl")) or [file for file in [RunFolder(path).recording] if file.exists()]:
        return found
    raise UsageError(f"{path} holds no file named DOMAIN_test.jsonl; name AgentWorldBench's folder, or a file")
