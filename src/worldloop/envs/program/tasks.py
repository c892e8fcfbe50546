"""A program's options, and its tasks: the rows of a table, each as JSON."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from worldloop.envs.options import require, require_kind
from worldloop.envs.qa.images import looks_like_image
from worldloop.envs.tasks import split_named
from worldloop.errors import UsageError, suggest
from worldloop.records.skips import Skips
from worldloop.records.values import as_text

MAX_TASK_BYTES = 120_000
"""For a command. Linux takes no longer argument or variable than 128 KiB."""

_FIELD = re.compile(r"\{(\{[^{}]+\})\}|\{([^{}]+)\}")
_NOT_CONTENT = ("id", "uid", "uuid", "idx", "index", "task_id", "split")


@dataclass(frozen=True)
class Options:
    """The checked options of a program. docs/programs.md says what each does."""

    command: Sequence[Any] = ()
    function: str | None = None
    tasks: str | None = None
    validation: str | None = None
    test: str | None = None
    subset: str | None = None
    encoding: str | None = None
    score: str | None = None
    folder: str | None = None
    concurrency: int = 64
    max_tokens: int = 100_000
    sandbox: bool = False
    mounts: Sequence[str] = field(default_factory=list)
    simulator: Mapping[str, Any] | None = None
    env: str | None = None
    env_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("function", "tasks", "validation", "test", "subset", "encoding", "score", "folder", "env"):
            require_kind(name, getattr(self, name), str, "text")
        require_kind(
            "command", self.command, list | tuple, "a list, such as [python, agent.py], since no shell runs it"
        )
        object.__setattr__(self, "command", self.command or ())
        for word in self.command:
            require_kind("each word of command", word, str | int | float, 'text, with "{column}" in quotes')
        if bool(self.command) == bool(self.function):
            raise ValueError("set one of command, as [python, a.py], and function, as a.py:run, and the other to null")
        for name in ("simulator", "env_options"):
            require_kind(name, getattr(self, name), dict, "names with values")
        sources = [self.tasks or self.test or self.validation, self.simulator, self.env]
        if sum(map(bool, sources)) > 1:
            named = [name for name, own in zip(("tasks", "simulator", "env"), sources, strict=True) if own]
            raise ValueError(f"it has tasks from both {named[0]} and {named[1]}, perhaps by its run; set one to null")
        if not any(sources) or (self.env_options and not self.env):
            raise ValueError("give it its tasks by one of the options tasks (or test, to score all), simulator and env")
        if self.tool_env and (self.sandbox or self.score):
            raise ValueError("with simulator or env, that environment gives the reward; remove score and sandbox")
        require("concurrency", self.concurrency, 1, 10_000)
        require("max_tokens", self.max_tokens, 1, 10**9)
        require_kind("sandbox", self.sandbox, bool, "true or false")
        require_kind("mounts", self.mounts, list, "a list of paths")
        if (self.sandbox and self.function) or (self.mounts and not self.sandbox):
            raise ValueError("sandbox is for a command, and mounts are for a sandbox")

    @property
    def tool_env(self) -> tuple[str, Mapping[str, Any]] | None:
        """The environment whose tasks and tools the program gets, with its options."""
        if self.simulator:
            return "simulator", self.simulator
        return (self.env, self.env_options or {}) if self.env else None


@dataclass(frozen=True)
class ProgramTasks:
    """Each task as JSON text, with a `key` for its content. A task's seed is its index."""

    rows: Sequence[str]
    keys: Sequence[str]
    splits: Mapping[str, Sequence[int]]
    content_digest: str


def command_for(command: Sequence[Any], task: Mapping[str, Any]) -> list[str]:
    """`{column}` is that field of the task, and `{{name}}` is the text `{name}`. Other braces stay as they are."""

    def filled(found: re.Match[str]) -> str:
        if (name := found[2]) is None:
            return found[1] if found[1][1:-1] in task or found[1][1:-1].isidentifier() else found[0]
        if name not in task and name.isidentifier():
            raise ValueError(
                f'it has no column "{name}"; {suggest(name, task)}\nFor the text itself, write {{{found[0]}}}'
            )
        return as_text(task[name]) if name in task else found[0]

    return [_FIELD.sub(filled, str(word)) for word in command]


def read_tasks(options: Options, scratch: Path) -> ProgramTasks:
    """Reads and checks every row. A cell of bytes is written to `scratch`, and the task gets that file's path."""
    import numpy as np  # These are slow to import.

    from worldloop.envs.qa.options import Options as TableOptions
    from worldloop.envs.qa.sources import rows_of
    from worldloop.envs.qa.table import CODES, split_rows

    named = [found[2] for word in options.command for found in _FIELD.finditer(str(word)) if found[2]]
    columns = {"question": next(filter(str.isidentifier, named), None)}
    table = TableOptions(
        options.tasks,
        options.validation,
        options.test,
        options.subset,
        columns,
        encoding=options.encoding,
        check="none",
    )
    rows, keys, declared, skips = list[str](), list[str](), list[int](), Skips()
    try:
        found = list(rows_of(table, skips))
    except UsageError as error:  # Its advice may be about the option `columns`, which only a dataset has.
        raise UsageError(str(error).partition("\nName the columns")[0]) from None
    if len(found) == 1 and _holds_columns(found[0].cells):
        raise UsageError(f'{found[0].where} holds columns, and not rows; save it as to_json(orient="records") does')
    for row in found:
        task = _with_files(row.cells, row.folder, scratch)
        rows.append(text := json.dumps(task, ensure_ascii=False, default=str))
        try:
            words = command_for(options.command, json.loads(text))
            if any("\0" in word for word in words):
                raise ValueError("an argument has a null character")
            if words and max(len(word.encode()) for word in (text, *words)) > MAX_TASK_BYTES:
                raise ValueError(f"it has more than {MAX_TASK_BYTES:,} bytes; give the path of a file with the rest")
        except ValueError as error:
            raise UsageError(f"{row.where} cannot be given to the command: {error}") from None
        content = {name: cell for name, cell in row.cells.items() if name.lower() not in _NOT_CONTENT} or row.cells
        keys.append(hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode()).hexdigest()[:16])
        declared.append(CODES[row.split or split_named(str(row.cells.get("split", "")))])
    skips.require_none("fix the row, or remove it")
    if not rows:
        raise UsageError(f"{options.tasks or options.test or options.validation} has no rows")
    digests = np.array([int(key, 16) for key in keys], np.uint64)
    splits = split_rows(digests, np.array(declared), np.ones(len(rows), bool))
    return ProgramTasks(rows, keys, splits, hashlib.sha256("".join(sorted(keys)).encode()).hexdigest()[:24])


def _holds_columns(cells: Mapping[str, Any]) -> bool:
    def is_column(cell: Any) -> bool:
        return isinstance(cell, list) or (isinstance(cell, dict) and all(str(key).isdecimal() for key in cell))

    lengths = {len(cell) if is_column(cell) else 0 for cell in cells.values()}
    return len(lengths) == 1 and lengths.pop() > 1


def _with_files(cell: Any, folder: Path, scratch: Path) -> Any:
    """The cell with a path for any bytes, and with images' paths made absolute."""
    if isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"}:  # as `datasets` stores a file
        cell = cell["bytes"] or cell["path"]
    if isinstance(cell, Mapping):
        return {name: _with_files(inner, folder, scratch) for name, inner in cell.items()}
    if isinstance(cell, list):
        return [_with_files(inner, folder, scratch) for inner in cell]
    if isinstance(cell, bytes):
        suffix = ".png" if cell.startswith(b"\x89PNG") else ".jpg" if looks_like_image(cell) else ""
        (file := scratch / (hashlib.sha256(cell).hexdigest()[:24] + suffix)).write_bytes(cell)
        return str(file)
    is_image = isinstance(cell, str) and len(cell) < 256 and looks_like_image(cell) and (folder / cell).is_file()
    return str((folder / cell).resolve()) if is_image else cell
