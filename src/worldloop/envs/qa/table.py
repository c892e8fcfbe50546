"""A dataset's checked rows and their splits, in an Arrow file that is read from the disk a row at a time."""

import hashlib
import json
import logging
import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from worldloop.envs.qa.answer_keys import choice_answers_of
from worldloop.envs.qa.cells import structure_of, text_of
from worldloop.envs.qa.clip_cells import KINDS, kind_named, may_be_clip
from worldloop.envs.qa.columns import ROLES, Columns, folded
from worldloop.envs.qa.images import looks_like_image
from worldloop.envs.qa.options import AFTER_READING, Options
from worldloop.envs.qa.rows import Entry, entry_of
from worldloop.envs.qa.sources import Row, files_of, fingerprints_of, rows_of
from worldloop.envs.tasks import Split
from worldloop.errors import RunError, UsageError, suggest
from worldloop.lazy import import_extra
from worldloop.records.skips import Skips, Unusable

log = logging.getLogger(__name__)

CODES: Mapping[Split | None, int] = {None: 0, "train": 0, "validation": 1, "test": 2}
_TRAIN, _VALIDATION, _TEST, _DROPPED = 0, 1, 2, -1
MAX_BAD_ROWS = 1000
_BATCH_BYTES = 2**22
_PROGRESS_ROWS = 100_000
_NAMED_ROWS = 5
_SAMPLED_ROWS = 1000
_STORED = ("where", "record", "fields", "images", "paths", "keys")


@dataclass(frozen=True)
class Table:
    """A table's checked rows.

    `rows` is a `datasets.Dataset`. For each row, `digests` names its prompt and `declared` has its split's code.
    `content_digest` names all their cells. `unread` are the columns that the prompts leave out.
    """

    rows: Any
    digests: np.ndarray
    declared: np.ndarray
    content_digest: str
    has_formulas: bool
    unread: Sequence[str]
    warnings: str


@dataclass
class _Findings:
    """What is learnt of a table as its rows go by. `content` is a sum of hashes, so that their order is no matter."""

    content: int = 0
    has_formulas: bool = False
    unread: dict[str, None] = field(default_factory=dict)
    warnings: Skips = field(default_factory=Skips)

    def add(self, entry: Entry) -> None:
        self.content += int.from_bytes(hashlib.blake2b(entry.content, digest_size=16).digest())
        self.has_formulas |= entry.check == "math"
        self.unread |= dict.fromkeys(entry.unread)
        for reason, detail in entry.warnings:
            self.warnings.skip(entry.where, reason, detail)

    def summary(self) -> list[Any]:
        """The last fields of a `Table`."""
        return [_hash([str(self.content)]), self.has_formulas, list(self.unread), _by_reason(self.warnings)]


def open_table(options: Options, read: Callable[[Skips], Iterator[Entry]] | None = None) -> Table:
    """Reads and checks every row, unless that has been done since the files last changed.

    `read` gives the valid rows, if they are not questions.
    """
    datasets = import_extra("datasets", "datasets")
    files = [str(file.resolve()) for file in files_of(options)]
    given = fingerprints_of(options)
    reading = {name: value for name, value in asdict(options).items() if name not in AFTER_READING}
    folder = Path(datasets.config.HF_DATASETS_CACHE, "worldloop", _hash([json.dumps(reading), *files, *given]))
    stamp = _hash([_reader_version(), *_states(files)])
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not (table := _load(folder, stamp)):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                table = _build(folder, stamp, options, read or partial(_entries, options))
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}; set HF_DATASETS_CACHE to another") from error
    name = options.data or options.test or options.validation
    if table.warnings:
        log.warning("%s has rows to look at:\n%s", name, table.warnings)
    unread = [column for column in table.unread if folded(column) not in map(folded, options.where)]
    if unread and "context" not in options.columns and not options.verbatim:
        log.warning(
            "%s has columns that the model is not shown: %s. To show those that its questions need, set the option "
            "columns to {context: [%s]}, or else to {context: null}",
            *(name, f"{', '.join(unread):.300}", unread[0]),
        )
    return table


def split_rows(digests: np.ndarray, declared: np.ndarray, wanted: np.ndarray) -> dict[str, Sequence[int]]:
    """Returns each split's `wanted` rows, ordered by digest, so that its first rows are a fair sample of it.

    A held-out split that was not declared is a tenth of the training rows, chosen by their content. No content is in
    two splits. A row's split never depends on which are wanted.
    """
    codes = declared.copy()
    for code in (_TEST, _VALIDATION):
        codes[(codes < code) & np.isin(digests, digests[codes == code])] = _DROPPED
    if dropped := int((codes == _DROPPED).sum()):
        log.warning("%d rows repeat a held-out question, and are left out so that it stays held out", dropped)
    undeclared = [code for code in (_TEST, _VALIDATION) if not (codes == code).any()]
    for code in undeclared:
        codes[(codes == _TRAIN) & (digests % 10 == code)] = code
    for code in (*undeclared, _TRAIN):  # Chance may leave a split of a small table empty.
        if not (codes == code).any():
            spare = [np.unique(digests[codes == other]) for other in (*undeclared, _TRAIN)]
            if len(largest := max(spare, key=len)) > 1:
                codes[(digests == largest[0]) & (codes != _DROPPED)] = code
    order = np.argsort(digests, kind="stable")
    return {
        split: array("q", order[((codes == code) & wanted)[order]].astype(np.int64).tobytes())
        for split, code in CODES.items()
        if split
    }


def matching(table: Table, where: Mapping[str, Any]) -> np.ndarray:
    """Returns for each row whether each column of `where` has one of the values given, in any letter case."""
    wanted = {
        folded(name): {text_of(one).casefold() for one in (value if isinstance(value, list) else [value])}
        for name, value in where.items()
    }
    seen: dict[str, str] = {}

    def matches(fields: str) -> bool:
        cells = json.loads(fields)
        seen.update((name, folded(name)) for name in cells if name not in seen)
        found = {seen[name]: cell for name, cell in cells.items()}
        return all(text_of(found.get(name)).casefold() in values for name, values in wanted.items())

    if not where:
        return np.ones(len(table.digests), bool)
    chunks = table.rows.data.column("fields").chunks
    result = np.fromiter((matches(fields) for chunk in chunks for fields in chunk.to_pylist()), bool)
    for name in where:
        if folded(name) not in seen.values():
            raise UsageError(f'where names no column "{name}"; {suggest(str(name), seen)}')
    if not result.any():
        raise UsageError(f"no row has {', '.join(f'{name} {value}' for name, value in where.items())}; change where")
    return result


def _load(folder: Path, stamp: str) -> Table | None:
    with suppress(OSError, ValueError, KeyError):
        rows = import_extra("datasets", "datasets").Dataset.from_file(str(folder / "rows.arrow"))
        if (folder / "stamp").read_text(encoding="utf-8") == stamp + _images_stamp(rows):
            summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
            return Table(rows, np.load(folder / "digests.npy"), np.load(folder / "declared.npy"), *summary)
    return None


def _build(folder: Path, stamp: str, options: Options, read: Callable[[Skips], Iterator[Entry]]) -> Table:
    datasets, skips = import_extra("datasets", "datasets"), Skips()
    text, content = datasets.Value("large_string"), datasets.Value("large_binary")
    lists = {"images": content, "paths": text, "keys": datasets.Value("uint64")}
    features = datasets.Features({name: datasets.List(lists[name]) if name in lists else text for name in _STORED})
    digests, declared, findings = array("Q"), array("b"), _Findings()
    with datasets.arrow_writer.ArrowWriter(features=features, path=str(folder / "rows.arrow")) as writer:
        for batch in _batches(read(skips)):
            writer.write_batch({name: [getattr(entry, name) for entry in batch] for name in _STORED})
            for entry in batch:
                digests.append(entry.digest)
                declared.append(CODES[entry.split])
                findings.add(entry)
        writer.finalize()
    name = options.data or options.test or options.validation
    if skips.skipped and not (options.skip_bad_rows and digests):
        raise UsageError(f"{name} has {_describe(skips)}\nFix them, or set skip_bad_rows=true")
    if not digests:
        raise UsageError(f"{name} has no rows")
    rows = datasets.Dataset.from_file(str(folder / "rows.arrow"))
    table = Table(rows, np.array(digests), np.array(declared), *findings.summary())
    if skips.skipped:  # With no stamp it is read again next time, when a missing image may be there.
        log.warning("%s has %s\nThey are left out.", name, _describe(skips))
    else:
        np.save(folder / "digests.npy", table.digests)
        np.save(folder / "declared.npy", table.declared)
        (folder / "summary.json").write_text(json.dumps(findings.summary()), encoding="utf-8")
        (folder / "stamp").write_text(stamp + _images_stamp(table.rows), encoding="utf-8")
    return table


def _entries(options: Options, skips: Skips) -> Iterator[Entry]:
    columns: Columns | None = None
    logged: set[str] = set()
    choice_answers = cache(lambda: choice_answers_of(islice(rows_of(options, Skips()), _SAMPLED_ROWS), options))

    def read(row: Row) -> Entry:
        nonlocal columns
        if columns is None or columns.names != list(row.cells):
            columns = _first_columns(row, options) if columns is None else _columns_of(row, options)
            if roles := {role for role, found in columns.found.items() if found} - logged:
                log.info("reading the %s%s", columns, f", from {row.where} on" * bool(logged))
                logged.update(roles)
        return entry_of(row, columns, options, choice_answers)

    return checked_entries(rows_of(options, skips), read, options, skips)


def checked_entries(
    rows: Iterable[Row], read: Callable[[Row], Entry], options: Options, skips: Skips
) -> Iterator[Entry]:
    """Yields what `read` makes of each row, and adds those that it refuses to `skips`."""
    for count, row in enumerate(rows, start=1):
        try:
            yield read(row)
        except Unusable as problem:
            skips.skip(row.where, problem.reason, problem.detail)
            if _count(skips) >= MAX_BAD_ROWS and not options.skip_bad_rows:
                return
        if count % _PROGRESS_ROWS == 0:
            log.info("checked %d rows", count)


def _columns_of(row: Row, options: Options) -> Columns:
    """A prompt that is shown verbatim takes nothing from the other columns, which are for custom rewards."""
    prompt = {"question": "prompt"} if "prompt" in row.cells else {}
    mapped = {**({**prompt, "choices": None} if options.verbatim else {}), **options.columns}
    usual = Columns(row.cells, mapped)
    # Beside images, or with cells of another form, a column named `video` often only says where a row came from.
    notes = [
        kind for kind in KINDS if usual.found["images"] or not may_be_clip(structure_of(usual.cell(kind, row.cells)))
    ]
    return Columns(row.cells, dict.fromkeys(notes) | mapped)


def _first_columns(row: Row, options: Options) -> Columns:
    """The first row's columns. A table that lacks one is refused at once, since every row would be bad."""
    columns = _columns_of(row, options)
    for name in columns.missing:
        raise UsageError(f'{row.where} has no column "{name}"; {suggest(name, columns.names)}')
    question = structure_of(columns.cell("question", row.cells))
    may_lack_answer = options.check == "none" or (isinstance(question, list) and len(question) > 1)
    needed = {"question": ["question"], "answer": [] if may_lack_answer else ["answer", "boxes"]}
    for role, roles in needed.items():
        if roles and not any(columns.found[one] for one in roles):
            raise UsageError(
                f"{row.where} has no column for the {role}, among {', '.join(columns.names):.200}.\n"
                f"Name it {ROLES[role][0]}, or set the option columns, as in {{{role}: NAME}}"
            )
    others = {name: cell for name, cell in row.cells.items() if not any(name in one for one in columns.found.values())}
    if not columns.found["images"] and "images" not in options.columns:
        for name in (name for name, cell in others.items() if looks_like_image(cell)):
            raise UsageError(
                f'{row.where}: the column "{name}" seems to hold images; '
                f"set the option columns to {{images: {name}}}, or to {{images: null}} to leave them out"
            )
    for name, cell in others.items():
        if (kind := kind_named(cell)) and not columns.found[kind] and kind not in options.columns:
            log.warning('the column "%s" seems to hold %s; to show it, set columns to {%s: %s}', name, kind, kind, name)
    return columns


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        if (size := size + len(entry.record) + len(entry.fields) + sum(map(len, entry.images))) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield from [batch] if batch else []


def _count(skips: Skips) -> int:
    return sum(skipped.count for skipped in skips.skipped.values())


def _describe(skips: Skips) -> str:
    count = _count(skips)
    return f"{count:,} bad row{'s' * (count > 1)}{' or more' * (count == MAX_BAD_ROWS)}:\n{_by_reason(skips)}"


def _by_reason(skips: Skips) -> str:
    lines = []
    for reason, skipped in skips.skipped.items():
        lines += [f"  {place}: {reason}" for place in skipped.places[:_NAMED_ROWS]]
        lines += [f"  and {skipped.count - _NAMED_ROWS:,} more with {reason}"] * (skipped.count > _NAMED_ROWS)
    return "\n".join(lines)


def _images_stamp(rows: Any) -> str:
    paths = (path for chunk in rows.data.column("paths").chunks for path in chunk.flatten().to_pylist())
    return _hash(_states(filter(None, paths)))


def _states(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        status = Path(path).stat()
        yield f"{path} {status.st_size} {status.st_mtime_ns}"


@cache
def _reader_version() -> str:
    """A hash of the code that reads tables, on which what is stored depends."""
    folders = ("envs/qa", "envs/chats", "records")
    code = [path for folder in folders for path in Path(__file__).parents[2].glob(f"{folder}/*.py")]
    return _hash(path.read_text(encoding="utf-8") for path in sorted(code))


def _hash(texts: Iterable[str]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for text in texts:
        digest.update(text.encode(errors="replace") + b"\0")
    return digest.hexdigest()
