"""Divides an import's tasks into splits, so that the runs of one task are never on both sides."""

import hashlib
import logging
import sqlite3

from worldloop.envs.tasks import Split, split_of
from worldloop.worldmodel.importing.merging import content_id
from worldloop.worldmodel.importing.run import LoggedRun

log = logging.getLogger(__name__)

BY_REQUEST, BY_RUN = "request", "run"
VALIDATION_SHARE = 0.1
_BY_NEED: tuple[Split, ...] = ("train", "test", "validation")
_TABLE = "CREATE TABLE tasks (digest BLOB PRIMARY KEY, split TEXT, stored INTEGER, short INTEGER) WITHOUT ROWID"
_ADD = """
    INSERT INTO tasks VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    split = CASE WHEN excluded.stored > stored THEN excluded.split ELSE split END,
    stored = max(stored, excluded.stored), short = min(short, excluded.short)
"""
# The training filters drop runs of one turn, so a task that has only those is the last to be moved.
_MOVE = """
    UPDATE tasks SET split = ? WHERE digest IN
    (SELECT digest FROM tasks WHERE split = ? AND NOT stored ORDER BY short * ?, digest LIMIT ?)
"""


def split_key(run: LoggedRun, split_by: str | None) -> str:
    """Returns what a run shares with the others that must be in its split."""
    trajectory = run.trajectory
    name = trajectory.id or content_id(trajectory)
    if split_by == BY_RUN:
        return f"{name}\0{content_id(trajectory)}"
    if split_by == BY_REQUEST:
        return trajectory.task or name
    if run.split_value:
        return f"{split_by}\0{run.split_value}"
    return f"task_id\0{trajectory.task_id}" if trajectory.task_id else run.opening or trajectory.task or name


class TaskSplits:
    """The split of each task, in a scratch database. Add every run, call `settle`, and then look them up."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute(_TABLE)

    def add(self, key: str, stored: Split | None, turns: int) -> bytes:
        """Adds a run and returns its task's digest. A task takes the first split that one of its runs was stored in."""
        digest = hashlib.sha256(key.encode()).digest()[:16]
        self._database.execute(_ADD, [digest, stored or split_of(key), bool(stored), turns < 2])
        return digest

    def settle(self, test_share: float | None) -> None:
        """Gives the test split its share of the new tasks, and a task to each split that chance left empty."""
        new, total = self._database.execute("SELECT total(NOT stored), count(*) FROM tasks").fetchone()
        if test_share is not None:
            tested = min(round(new * test_share), max(int(new) - 1, 0))
            self._database.execute("UPDATE tasks SET split = 'train' WHERE NOT stored")
            self._database.execute(_MOVE, ["test", "train", False, tested])
            self._database.execute(_MOVE, ["validation", "train", False, round(new * VALIDATION_SHARE)])
        for split in _BY_NEED:
            if split != "test" or test_share != 0:
                self._fill(split)
        if new and total == 1 and test_share != 0:
            log.warning(
                "all runs are of one task, or alike in --split-by, so there is no test split; give --split-by run"
            )

    def split(self, digest: bytes) -> Split:
        return self._database.execute("SELECT split FROM tasks WHERE digest = ?", [digest]).fetchone()[0]

    def _fill(self, empty: Split) -> None:
        """Moves a task into a split that has none, from one that can spare it or that is needed less."""
        query = "SELECT split, count(*), total(NOT stored) FROM tasks GROUP BY split ORDER BY 2 DESC, 1"
        counts = self._database.execute(query).fetchall()
        if any(split == empty for split, _, _ in counts):
            return
        for split, tasks, movable in counts:
            if movable and (tasks > 1 or _BY_NEED.index(split) > _BY_NEED.index(empty)):
                self._database.execute(_MOVE, [empty, split, True, 1])
                return
