"""Reads the rows of a file, a folder or a hub dataset, one at a time."""

import glob
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from worldloop.envs.qa.columns import ROLES, Columns
from worldloop.envs.qa.options import Options
from worldloop.envs.tasks import Split, split_named
from worldloop.errors import UsageError, first_line, suggest
from worldloop.lazy import import_extra
from worldloop.objects import is_object, object_named
from worldloop.records.csv_files import HEADER_WITHIN, NoHeader, read_rows
from worldloop.records.json_files import read_records
from worldloop.records.skips import Skips

log = logging.getLogger(__name__)

_CSV, _JSON, _PARQUET = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json"), (".parquet",)
_TABLES = (*_CSV, *_JSON, *_PARQUET)
_PARQUET_BATCH = 64


@dataclass(frozen=True)
class Row:
    """A row's cells by column, and its place.

    Its images' paths start from `folder`. Where commas do not separate the cells, they `may_be_european` decimals.
    In a row that Arrow has `padded`, an object has a null for each key that only other rows' objects have.
    """

    cells: Mapping[str, Any]
    where: str
    folder: Path
    split: Split | None
    may_be_european: bool = False
    padded: bool = False


@dataclass(frozen=True)
class Part:
    """A file, or one split of what `datasets` has opened. `name` is that of its split, if it has one."""

    name: str
    source: Any
    split: Split | None = None


def files_of(options: Options) -> list[Path]:
    """Returns the local files that the rows come from."""
    paths = [Path(name).expanduser() for name in (options.data, options.validation, options.test) if name]
    return [
        file for path in paths if path.exists() for file in (_tables_in(path, ".arrow") if path.is_dir() else [path])
    ]


def fingerprints_of(options: Options) -> list[str]:
    """Returns names for the content of the tables that were passed from Python."""
    names = filter(is_object, (options.data, options.validation, options.test))
    return [table._fingerprint for name in names for table in _given_tables(str(name)).values()]


def _given_tables(name: str) -> dict[str, Any]:
    """A `Dataset` or the splits of a `DatasetDict`, by their names."""
    given, datasets = object_named(name), import_extra("datasets", "datasets")
    if not isinstance(given, datasets.Dataset | datasets.DatasetDict):
        raise UsageError(
            f"a table must be a datasets.Dataset or DatasetDict, and not a {type(given).__name__}; "
            "make one with Dataset.from_list(list(rows)) or Dataset.from_pandas(frame)"
        )
    return dict(given) if isinstance(given, dict) else {"": given}


def rows_of(options: Options, skips: Skips) -> Iterator[Row]:
    """Yields every row. One whose image is another row's `index`, as in VLMEvalKit, gets that row's image."""
    for part in _chosen_parts(options):
        read = partial(_part_rows, part, options)
        shared = cache(partial(_shared_images, read))
        for row in read(skips):
            if (index := _image_index(row)) and index in shared():
                row = replace(row, cells={**row.cells, "image": shared()[index]})
            yield row


def _image_index(row: Row) -> str | None:
    image = row.cells.get("image")
    is_short = isinstance(image, str | int) and re.fullmatch(r"[\w-]{1,64}", str(image))
    return str(image) if "index" in row.cells and is_short and not (row.folder / str(image)).exists() else None


def _shared_images(read: Callable[[Skips], Iterator[Row]]) -> dict[str, Any]:
    """The images that other rows refer to, by index. Two passes keep the rest out of memory."""
    wanted = set(map(_image_index, read(Skips())))
    owners = (row.cells for row in read(Skips()) if row.cells.get("image") and not _image_index(row))
    return {str(cells["index"]): cells["image"] for cells in owners if str(cells.get("index")) in wanted}


def _part_rows(part: Part, options: Options, skips: Skips) -> Iterator[Row]:
    source = part.source
    if not isinstance(source, Path):
        yield from _loaded_rows(
            source, f"{options.data or options.test}, {part.name}".removesuffix(", "), Path(), part.split
        )
    elif _suffix(source) in _PARQUET:
        yield from _loaded_rows(source, str(source), source.parent, part.split)
    elif _suffix(source) in _JSON:
        for record in read_records(source, skips):
            for where, cells in _rows_inside(record.value, record.where, options):
                if isinstance(cells, dict):
                    yield Row(cells, where, source.parent, part.split)
                else:
                    skips.skip(where, "a record that is not a JSON object")
    else:
        yield from _csv_rows(source, part.split, options, skips)


def _rows_inside(value: Any, where: str, options: Options) -> list[tuple[str, Any]]:
    """A JSON value is one row, unless it holds rows by their ids, or one list of them, as `{"data": [...]}` does."""

    def is_row(cells: Any) -> bool:
        return isinstance(cells, dict) and _has_question(tuple(cells), options.header_columns.get("question"))

    if isinstance(value, dict) and not is_row(value):
        if any(map(is_row, value.values())) and all(isinstance(one, dict) for one in value.values()):
            return [(f"{where}, key {key}", cells) for key, cells in value.items()]
        if len(lists := [one for one in value.values() if isinstance(one, list) and one and is_row(one[0])]) == 1:
            return [(f"{where}, item {number}", cells) for number, cells in enumerate(lists[0], start=1)]
    return [(where, value)]


@lru_cache(maxsize=16)
def _has_question(names: tuple[str, ...], mapped: str | tuple[str, ...] | None) -> bool:
    return bool(Columns(names, {"question": mapped} if mapped else {}).found["question"])


def _chosen_parts(options: Options) -> list[Part]:
    own = _parts(options.data, options.subset) if options.data else []
    chosen: list[Part] = []
    named: dict[Split, str | None] = {"test": options.test, "validation": options.validation}
    for split, name in named.items():
        if not name:
            continue
        if not (found := [part for part in own if part.name == name]):
            if not Path(name).expanduser().exists() and own and not re.search("[/.:]", name):
                raise UsageError(f'{options.data} has no split "{name}"; {suggest(name, {one.name for one in own})}')
            found = _parts(name, options.subset)
            found = [part for part in found if split_named(part.name) == split] or found
        chosen += [Part(part.name, part.source, split) for part in found]
    rest = [part for part in own if not any(part.source == one.source for one in chosen)]
    if len(names := {part.name for part in own}) == 1 and not split_named(min(names)):
        return chosen + rest
    known = [Part(part.name, part.source, split_named(part.name)) for part in rest if split_named(part.name)]
    if rest and not known and not chosen:
        raise UsageError(
            f"{options.data} has the splits {', '.join(sorted(names))}; say which to score with the option test"
        )
    for part in rest:
        if not split_named(part.name):
            log.warning("%s is left out, since it is named as no split", part.name or part.source)
    return chosen + [part for part in known if part.split and not named.get(part.split)]


def _parts(name: str, subset: str | None) -> list[Part]:
    if is_object(name):
        tables = _given_tables(name).items()
        if any(table.format["type"] == "custom" for _, table in tables):
            raise UsageError(f"{name} has a transform, which would not be applied; use map in its place")
        return [Part(str(split), table.with_format(None).to_iterable_dataset()) for split, table in tables]
    path = Path(name).expanduser()
    if path.is_file():
        if _suffix(path) not in (*_TABLES, ".txt"):
            raise UsageError(f"{name} is not CSV, JSON Lines or Parquet; save it as one of them, named to match")
        return [Part("", path)]
    saved = (path / "dataset_dict.json").exists() or (path / "state.json").exists()
    if path.is_dir() and not saved and not subset:
        return _folder_parts(path)
    if not path.is_dir() and (_suffix(path) in _TABLES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        raise UsageError(f"there is no file {name}; a hub dataset is named as owner/name")
    datasets = import_extra("datasets", "datasets")
    try:
        loaded = datasets.load_from_disk(path) if saved else datasets.load_dataset(name, subset, streaming=True)
    except Exception as error:  # The hub's client has many kinds of error.
        raise UsageError(f"cannot open the dataset {name}: {first_line(error)}") from error
    parts = loaded.items() if isinstance(loaded, dict) else [("", loaded)]
    return [Part(str(split), part.to_iterable_dataset() if saved else part) for split, part in parts]


def _folder_parts(folder: Path) -> list[Part]:
    """A folder's tables, each with the split that is named by the words in its path, as in `data/test-0.parquet`."""
    parts = []
    for file in _tables_in(folder):
        words = re.findall("[A-Za-z]+", str(file.relative_to(folder)))
        parts.append(Part(next((word for word in reversed(words) if split_named(word)), ""), file))
    if not parts:
        raise UsageError(f"the folder {folder} holds no CSV, JSON Lines or Parquet file")
    return parts


def _tables_in(folder: Path, *others: str) -> list[Path]:
    visible = (path for path in folder.rglob("*") if not any(one[0] == "." for one in path.relative_to(folder).parts))
    return sorted(path for path in visible if _suffix(path) in (*_TABLES, *others) and path.is_file())


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _csv_rows(path: Path, split: Split | None, options: Options, skips: Skips) -> Iterator[Row]:
    def is_header(cells: Sequence[str]) -> bool:
        if options.columns.get("question", "") is None:  # Any columns will do.
            return sum(map(bool, cells)) > 1 or (len(cells) == 1 and cells[0].isidentifier())
        found = Columns(cells, options.header_columns).found
        return bool(found["question"]) and (options.check == "none" or sum(map(bool, cells)) > 1)

    try:
        for record, delimiter in read_rows(path, is_header, skips, options.encoding):
            yield Row(record.value, record.where, path.parent, split, delimiter != ",")
    except NoHeader as missing:
        names = options.header_columns.get("question") or ROLES["question"]
        wanted = names if isinstance(names, str) else " or ".join(names)
        raise UsageError(
            f"{path} has no header with a column named {wanted} in its first {HEADER_WITHIN} lines"
            + (f"; it has {', '.join(missing.cells):.200}.\n" if missing.cells else ".\n")
            + f"Name the columns with the option columns, as in {options.columns_example}"
        ) from None


def _loaded_rows(source: Any, name: str, folder: Path, split: Split | None) -> Iterator[Row]:
    datasets = import_extra("datasets", "datasets")
    try:
        if isinstance(source, Path):
            source = datasets.IterableDataset.from_parquet(glob.escape(str(source)), batch_size=_PARQUET_BATCH)
        features = source.features or {}
        labels = {column: kind.names for column, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
        for number, cells in enumerate(source.decode(False) if features else source, start=1):
            cells |= {column: dict(enumerate(names)).get(cells[column]) for column, names in labels.items()}
            yield Row(cells, f"{name}, row {number}", folder, split, padded=True)
    except Exception as error:
        raise UsageError(f"cannot read {name}: {first_line(error)}") from error
