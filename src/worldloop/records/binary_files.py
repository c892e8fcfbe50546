"""Reads records from files that are not text: the rows of Parquet, and the JSON members of a zip archive."""

import json
import sys
import zipfile
from collections.abc import Callable, Iterator
from datetime import date, time
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from worldloop.errors import UsageError, first_line
from worldloop.lazy import import_extra
from worldloop.records.json_files import Record
from worldloop.records.skips import Skips, Unusable
from worldloop.records.values import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, parse, without_nulls

MAX_MEMBERS = 1_000_000
_BATCH = 64
_ZSTANDARD = 93
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, _ZSTANDARD)
_PIECE = 4096  # zipfile expands all the Zstandard data that it reads at once, so it is given little at a time


def parquet_records(path: Path, report: Skips) -> Iterator[Record]:
    """Yields each row as JSON would hold it, without the nulls that stand for the fields of other rows."""
    arrow, parquet = import_extra("pyarrow", "logs"), import_extra("pyarrow.parquet", "logs")
    number = 0
    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_BATCH):
                # As text, a time keeps the nanoseconds that datetime cannot hold.
                columns = [one.cast("string") if arrow.types.is_timestamp(one.type) else one for one in batch.columns]
                for row in arrow.record_batch(columns, names=batch.schema.names).to_pylist(maps_as_pydicts="strict"):
                    where = f"{path}, row {(number := number + 1)}"
                    try:
                        text = json.dumps(without_nulls(row), ensure_ascii=False, default=_as_json)
                        yield Record(parse(text), where, len(text))
                    except RecursionError:
                        report.skip(where, TOO_DEEP)
                    except Unusable as problem:
                        report.skip(where, problem.reason, problem.detail)
    except (arrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UsageError(f"{path} is damaged, or is not Parquet ({first_line(error)}); export it again") from None


def _as_json(value: Any) -> str | float:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Decimal):
        return float(value)
    return value.isoformat() if isinstance(value, date | time) else str(value)


def zip_records(path: Path, wanted: Callable[[str], bool], report: Skips) -> Iterator[Record]:
    """Yields the JSON in each wanted member, in the order of their names. Nothing is extracted to the disk."""
    try:
        with _open_zip(path) as archive:
            # Of the members with one name, the last one replaces the others.
            for name in sorted(filter(wanted, set(archive.namelist()))):
                try:
                    text = _member_text(archive, archive.getinfo(name))
                    yield Record(parse(text), f"{path}, {name}", len(text))
                except Unusable as problem:
                    report.skip(f"{path}, {name}", problem.reason, problem.detail)
    except UsageError:
        raise
    except Exception as error:  # Each copy of zipfile has errors of its own.
        raise UsageError(f"{path} is damaged, or is not a zip archive ({first_line(error)}); restore it") from None


def _open_zip(path: Path) -> zipfile.ZipFile:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if len(members) > MAX_MEMBERS:
        raise UsageError(f"{path} has over {MAX_MEMBERS:,} members; divide it into smaller logs")
    if sys.version_info < (3, 14) and any(member.compress_type == _ZSTANDARD for member in members):
        return import_extra("backports.zstd.zipfile", "logs").ZipFile(path)
    return zipfile.ZipFile(path)


def _member_text(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> str:
    """Returns a member's text. zipfile returns no more than the size that the archive states for it."""
    if member.file_size > MAX_CHARACTERS:
        raise Unusable(TOO_LARGE)
    if member.compress_type not in _METHODS:
        raise Unusable("compressed by a method other than Deflate or Zstandard")
    try:
        with archive.open(member) as file:
            return b"".join(iter(partial(file.read, _PIECE), b"")).decode("utf-8-sig")
    except Exception as error:  # Each decompressor has errors of its own.
        raise Unusable("a damaged member of an archive", first_line(error)) from None
