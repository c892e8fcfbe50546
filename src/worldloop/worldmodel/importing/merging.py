"""Brings the rows of each run together, on the disk and not in memory, and gives each trajectory a unique id."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from pydantic import TypeAdapter

from worldloop.errors import RunError
from worldloop.records.values import MAX_CHARACTERS, TOO_LARGE
from worldloop.worldmodel.importing.run import Link, LoggedRun, Report
from worldloop.worldmodel.trajectory import Trajectory

_RUN = TypeAdapter(LoggedRun)
_COUNT_ID = "INSERT INTO ids VALUES (?, 1) ON CONFLICT DO UPDATE SET uses = uses + 1 RETURNING uses"
_TABLES = """
    CREATE TABLE rows (number INTEGER PRIMARY KEY, key TEXT, rank, place TEXT, run TEXT);
    CREATE INDEX rows_by_key ON rows (key, rank, number);
    CREATE TABLE outgrown (key TEXT PRIMARY KEY) WITHOUT ROWID;
"""


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """Opens a SQLite database in a temporary file, which is deleted even if the process is killed."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.OperationalError as error:
        raise RunError(f"cannot keep the rows in a temporary file: {error}; set TMPDIR to a folder with room") from None


def merged(rows: Iterable[tuple[str, LoggedRun]], report: Report) -> Iterator[tuple[str, LoggedRun]]:
    """Yields whole runs with their places, in the order of their rows."""
    with scratch_database() as database:
        database.executescript(_TABLES)
        for where, run in rows:
            _store(database, where, run)
        for number, place, stored in database.execute("SELECT number, place, run FROM rows ORDER BY number"):
            where, run = json.loads(place), _load(stored)
            if run.link and _is_superseded(database, number, run.link):
                report.merged += 1
            elif not run.link or run.link.kind != "part":
                yield where, run
            elif parts := _parts(database, run.link.key):
                yield where, _joined(parts)
            else:
                report.skip(where, TOO_LARGE, "the run that starts here; is the right field mapped to run?")


def _store(database: sqlite3.Connection, where: str, run: LoggedRun) -> None:
    key, rank, earlier = (run.link.key, run.link.rank, run.link.earlier) if run.link else (None, 0, ())
    row = key, rank, json.dumps(where), json.dumps(run, default=vars)
    database.execute("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?)", row)
    database.executemany("INSERT OR IGNORE INTO outgrown VALUES (?)", zip(earlier))


def _load(stored: str) -> LoggedRun:
    return _RUN.validate_python(json.loads(stored))


def _is_superseded(database: sqlite3.Connection, number: int, link: Link) -> bool:
    def first_with(key: str) -> int | None:
        row = database.execute("SELECT number FROM rows WHERE key = ? ORDER BY rank, number LIMIT 1", [key]).fetchone()
        return row and row[0]

    if database.execute("SELECT 1 FROM outgrown WHERE key = ?", [link.key]).fetchone():
        return True
    if first_with(link.key) == number:
        return False
    # Equal rows are a retry if the conversation was seen to grow. Otherwise they are runs that went the same way.
    return link.kind != "conversation" or any(map(first_with, link.earlier))


def _parts(database: sqlite3.Connection, key: str) -> list[LoggedRun]:
    """Returns a run's rows in order, or none if together they are too large."""
    parts: dict[str | int, LoggedRun] = {}
    characters = 0
    for (stored,) in database.execute("SELECT run FROM rows WHERE key = ? ORDER BY rank, number", [key]):
        if (characters := characters + len(stored)) > MAX_CHARACTERS:
            return []
        part = _load(stored)
        parts.setdefault((part.link and part.link.name) or len(parts), part)
    return list(parts.values())


def _joined(parts: list[LoggedRun]) -> LoggedRun:
    """Joins a run's rows, with all their tools, the first request and instructions, and the last verdict."""
    pieces = [part.trajectory for part in parts]
    tools: dict[str, Mapping[str, Any]] = {}
    for tool in (tool for piece in pieces for tool in piece.tools):
        tools.setdefault(tool["name"], tool)
    whole = replace(
        pieces[0],
        turns=tuple(turn for piece in pieces for turn in piece.turns),
        task=next((piece.task for piece in pieces if piece.task), ""),
        instructions=next((piece.instructions for piece in pieces if piece.instructions), ""),
        tools=tuple(tools.values()),
        task_id=next((piece.task_id for piece in pieces if piece.task_id), ""),
        success=next((piece.success for piece in reversed(pieces) if piece.success is not None), None),
    )
    return LoggedRun(
        whole,
        tuple(reason for part in parts for reason in part.left_out),
        split_value=next((part.split_value for part in parts if part.split_value), ""),
        opening=next((part.opening for part in parts if part.opening), ""),
    )


def with_unique_ids(trajectories: Iterable[Trajectory]) -> Iterator[Trajectory]:
    """Yields the trajectories with unique ids. The second with an id gets `-2` after it, and so on."""
    with scratch_database() as database:
        database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, uses INTEGER) WITHOUT ROWID")
        for trajectory in trajectories:
            name = _own_id(trajectory) or content_id(trajectory)
            while (uses := database.execute(_COUNT_ID, [name]).fetchone()[0]) > 1:
                name = f"{name}-{uses}"
            yield replace(trajectory, id=name)


def _own_id(trajectory: Trajectory) -> str:
    path = PureWindowsPath(trajectory.id)  # reads both kinds of slash
    return path.name if path.root else trajectory.id


def content_id(trajectory: Trajectory) -> str:
    digest = hashlib.sha256(trajectory.task.encode())
    for turn in trajectory.turns:
        digest.update(f"\0{turn.action}\0{turn.observation}".encode())
    return f"{trajectory.source}-{digest.hexdigest()[:12]}"
