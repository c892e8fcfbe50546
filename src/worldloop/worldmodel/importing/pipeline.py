"""Imports agent logs, from finding their files to writing the trajectories."""

import dataclasses
import json
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from worldloop.errors import UsageError, suggest
from worldloop.runs.folder import RunFolder
from worldloop.worldmodel.importing.formats import BINARY_READERS, Fields, read_runs
from worldloop.worldmodel.importing.formats.mapped import Condition, check_mapping, option
from worldloop.worldmodel.importing.merging import merged, scratch_database, with_unique_ids
from worldloop.worldmodel.importing.privacy import Scrubber
from worldloop.worldmodel.importing.run import LoggedRun, Report, guess_domain, in_domain
from worldloop.worldmodel.importing.splits import BY_REQUEST, BY_RUN, TaskSplits, split_key
from worldloop.worldmodel.importing.tools import Schemas, ToolSets, calls_in, given_tools
from worldloop.worldmodel.trajectory import (
    DomainName,
    Trajectory,
    check_replaceable,
    parse_trajectory,
    write_trajectories,
)

log = logging.getLogger(__name__)

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", *BINARY_READERS)


def import_logs(
    paths: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    domain: DomainName | None = None,
    mapping: Mapping[str, str] | None = None,
    replace: Sequence[str] = (),
    secret: str | None = None,
    conversations: bool = False,
    where: str | Sequence[str] = (),
    split_by: str | None = None,
    test_share: float | None = None,
    tools: str | Path | Sequence[Mapping[str, Any]] | None = None,
) -> Report:
    """Turns agent logs into a file of trajectories, without the agent's reasoning and with keys masked.

    Args:
        paths: Logs, folders of logs, or run folders. Each record's format is recognised by its content.
        out: The JSON Lines file to write.
        domain: Replaces the domain that is guessed from each run's actions.
        mapping: For logs with one row per call, the field that holds each part, as in `{"tool": "call.name"}`.
        replace: The personal data to replace with pseudonyms: `email`, `phone`, or the names of fields.
        secret: Imports with the same secret get the same pseudonyms. By default they are new each time.
        conversations: Also keeps what the user and the agent say to each other after the first action.
        where: Conditions such as `type=tool` or `status!=error`. Only the records that meet them are read.
        split_by: Runs that share this field's value share a split. It may also be `request` or `run`. By default it
            is the log's task id, or else the request.
        test_share: The fraction of the tasks to put in the test split. By default a hash picks about one in ten.
        tools: Tool schemas, or a JSON file of them, for every run. By default a run keeps those in its log, or else
            gets the ones that are inferred from all the calls.

    Returns:
        The counts of `trajectories` and `turns`, with the records that were `skipped` by reason.

    Example:
        report = import_logs("logs/", "trajectories.jsonl", replace=["email", "phone"])
    """
    if domain and domain not in get_args(DomainName):
        raise UsageError(f'unknown domain "{domain}"; {suggest(domain, get_args(DomainName))}')
    if mapping:
        check_mapping(mapping)
    if test_share is not None and not 0 <= test_share < 1:
        raise UsageError(f"--test-share is {test_share}; give a fraction from 0 to below 1, such as 0.2")
    conditions = [Condition.parse(text) for text in ([where] if isinstance(where, str) else where)]
    schemas = () if tools is None else given_tools(tools)
    files = log_files(map(Path, [paths] if isinstance(paths, str | Path) else paths), Path(out))
    report = Report(unmatched=[option(name, field) for name, field in (mapping or {}).items()])
    report.unmatched += [condition.option for condition in conditions]
    scrubber = Scrubber(replace, secret, report)

    split_field = None if split_by in (BY_REQUEST, BY_RUN) else split_by
    fields = Fields(mapping or {}, conditions, split_field)
    rows = chain.from_iterable(read_runs(file, fields, report) for file in files)
    runs = _usable(merged(rows, report), domain, conversations, report)
    if schemas:
        runs = _with_tools(runs, schemas)
    if split_by or test_share is not None:
        runs = _checked_for_splitting(runs, split_field)
    keyed = ((split_key(run, split_by), scrubber.scrub(run.trajectory)) for run in runs)

    with scratch_database() as database:
        finished = with_unique_ids(_with_splits_and_tools(keyed, test_share, database, report))
        if (first := next(finished, None)) is None:
            raise UsageError(f"found no trajectory, so {out} was not written: {_why_nothing(report)}")
        write_trajectories(out, chain([first], finished))
    report.unmatched += [f"--replace {name}" for name in scrubber.never_found()]
    return report


def log_files(paths: Iterable[Path], out: Path) -> list[Path]:
    """Returns the files that `paths` name, each once, and checks that `out` may be written."""
    files = list({file.resolve(): file for path in paths for file in _files_at(path)}.values())
    if out.is_dir() or out.suffix == ".gz":
        raise UsageError(f"{out} is not the name of a plain file; give --out one such as trajectories.jsonl")
    check_replaceable(out, files)
    return files


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if not path.is_dir():
        raise UsageError(f"{path} is a pipe or a device; save the log to a file first")
    run = RunFolder(path)
    folder = run.episodes.folder if run.marker.is_file() else path
    if files := sorted(filter(_is_log, folder.rglob("[!.]*"))):
        return files
    raise UsageError(f"{folder} holds no file that ends in {', '.join(_SUFFIXES)}; name the logs themselves")


def _is_log(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_SUFFIXES) and path.is_file()


def _usable(
    runs: Iterable[tuple[str, LoggedRun]], domain: DomainName | None, conversations: bool, report: Report
) -> Iterator[LoggedRun]:
    """Yields the runs that have a turn, each in its domain, and counts them."""
    for where, run in runs:
        trajectory = run.trajectory
        for reason in run.left_out:
            report.skip(where, reason)
        if not conversations:
            for _ in (remark for remark in trajectory.remarks if remark.role == "user"):
                report.skip(where, "a user's message after the first action")
            trajectory = dataclasses.replace(trajectory, remarks=())
        if not trajectory.turns:
            report.skip(where, "a run in which no action has a result")
            continue
        if domain or not run.states_domain:
            trajectory = in_domain(trajectory, domain or guess_domain(trajectory))
        report.trajectories += 1
        report.turns += len(trajectory.turns)
        report.formats[trajectory.source or "trajectories"] += 1
        report.domains[trajectory.domain] += 1
        yield dataclasses.replace(run, trajectory=trajectory)


def _with_tools(runs: Iterable[LoggedRun], schemas: Schemas) -> Iterator[LoggedRun]:
    """Gives the schemas to each run that calls tools, and warns of the tools that they lack."""
    missing: set[str] = set()
    for run in runs:
        if called := {name for name, _ in calls_in(run.trajectory)}:
            missing |= called - {schema["name"] for schema in schemas}
            trajectory = dataclasses.replace(run.trajectory, tools=schemas, tools_inferred=False)
            run = dataclasses.replace(run, trajectory=trajectory)
        yield run
    if missing:
        log.warning("--tools lacks %.200s; training drops the runs that call those", ", ".join(sorted(missing)))


def _checked_for_splitting(runs: Iterable[LoggedRun], split_field: str | None) -> Iterator[LoggedRun]:
    """Yields the runs, and then says which of them the options for splitting did not reach."""
    stored = new = labelled = 0
    for run in runs:
        if run.trajectory.split:
            stored += 1
        else:
            new, labelled = new + 1, labelled + bool(run.split_value)
        yield run
    if stored:
        log.warning("%d runs keep the splits that they were stored with; import their logs to split them anew", stored)
    if split_field and new and not labelled:
        raise UsageError(f'--split-by: no run has the field "{split_field}"; name a field of the logs, request or run')
    if split_field and labelled < new:
        log.warning('%d runs have no field "%s", and are split by their task', new - labelled, split_field)


def _with_splits_and_tools(
    keyed: Iterable[tuple[str, Trajectory]], test_share: float | None, database: sqlite3.Connection, report: Report
) -> Iterator[Trajectory]:
    """Adds what depends on the whole import. Until the last run is read, the trajectories wait on the disk."""
    splits, tools = TaskSplits(database), ToolSets()
    database.execute("CREATE TABLE waiting (task BLOB, trajectory TEXT)")
    for key, trajectory in keyed:
        tools.add(trajectory)
        task = splits.add(key, trajectory.split, len(trajectory.turns))
        database.execute("INSERT INTO waiting VALUES (?, ?)", [task, json.dumps(trajectory, default=vars)])
    splits.settle(test_share)
    for task, stored in database.execute("SELECT task, trajectory FROM waiting ORDER BY rowid"):
        trajectory = parse_trajectory(json.loads(stored), "a temporary file")
        split = trajectory.split or splits.split(task)
        report.splits[split] += 1
        yield tools.complete(dataclasses.replace(trajectory, split=split))


def _why_nothing(report: Report) -> str:
    reasons = [
        f"{skipped.places[0]}: {reason}" + (f" ({skipped.count:,} in all)" if skipped.count > 1 else "")
        for reason, skipped in report.skipped.items()
    ]
    if report.filtered:
        reasons.insert(0, f"--where left out {report.filtered:,} records")
    return "; ".join(reasons[:2]) or "the input is empty"
