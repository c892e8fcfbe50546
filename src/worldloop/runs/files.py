"""Writes that a crash cannot leave half done and that replace no file of a user's, and reads that check a file."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from worldloop.errors import RunError, UsageError

FORMAT_VERSION = 1
PARTIAL = ".partial-"
CHECKSUMS = "checksums.json"


def check_out_file(
    path: Path, is_ours: Callable[[Path], bool], inputs: Iterable[Path] = (), flag: str = "--out"
) -> None:
    """Refuses an output file that would replace anything but the command's own earlier output."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give {flag} the name of a file")
    if path.exists() and any(one.exists() and path.samefile(one) for one in inputs):
        raise UsageError(f"{path} is also an input, and would be lost; choose another {flag}")
    if path.is_file() and path.stat().st_size and not is_ours(path):
        raise UsageError(
            f"{path} was not written by this command, and would be lost; remove it, or choose another {flag}"
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file, and the way on, when the disk refuses a write."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunError(f"cannot write {path}: {cause}. What was saved before is whole; fix it and run again") from error


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Returns a place to write a file or a folder, which becomes `path` only once all of it is on the disk."""
    partial = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if partial.is_dir():
                _give_weights_the_usual_mode(partial)
            for written in (*partial.rglob("*"), partial) if partial.is_dir() else (partial,):
                _sync(written)
            if partial.is_dir():
                remove(path)
            partial.replace(path)
            _sync(path.parent)
    finally:
        delete(partial)


def _give_weights_the_usual_mode(folder: Path) -> None:
    """safetensors writes for the owner alone, whatever the umask is, so that no server of another user could read."""
    for file in folder.rglob("*.safetensors"):
        if file.stat().st_nlink == 1:  # A hard link is another run's file too.
            with suppress(PermissionError):  # Some network disks have no modes.
                file.chmod(folder.stat().st_mode & 0o666)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


def append_line(path: Path, record: dict[str, Any]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(encode(record))


def write_checksums(folder: Path, pattern: str = "*") -> None:
    sums = {file.relative_to(folder).as_posix(): _sha256(file) for file in sorted(folder.rglob(pattern))}
    (folder / CHECKSUMS).write_text(encode({"sha256": sums}, indent=2), encoding="utf-8")


def damaged_file(folder: Path) -> Path | None:
    """A file that is missing or has changed since `write_checksums`. A folder with no checksums counts as whole."""
    try:
        sums = read_record(folder / CHECKSUMS)["sha256"] if (folder / CHECKSUMS).exists() else {}
    except UsageError:
        return folder / CHECKSUMS
    return next((folder / n for n in sums if not (folder / n).is_file() or _sha256(folder / n) != sums[n]), None)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_missing(source: Path, target: Path) -> None:
    """Copies the files that the folder `source` has and `target` lacks."""
    for path in sorted(source.rglob("*")):
        copy = target / path.relative_to(source)
        if not copy.exists() and (path.is_symlink() or path.is_file()):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy, follow_symlinks=False)


def remove(path: Path) -> None:
    """Renames first, so that half a folder never stands under its real name."""
    if path.exists():
        delete(path.replace(path.with_name(f"{PARTIAL}old-{os.getpid()}-{path.name}")))


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def encode(record: dict[str, Any], indent: int | None = None) -> str:
    """A record as JSON with its format's version, and a line end."""
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=indent) + "\n"


def decode(content: bytes, source: str) -> dict[str, Any]:
    try:
        record = json.loads(content)
        version = record.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{source} is damaged, or worldloop did not write it; restore it or remove it") from None
    if version != FORMAT_VERSION:
        raise UsageError(f"{source} has format version {version}, which this release cannot read; upgrade worldloop")
    return record


def read_record(path: Path) -> dict[str, Any]:
    return decode(path.read_bytes(), str(path))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """JSON Lines. A last line that a crash cut short is passed over."""
    *whole, rest = path.read_bytes().split(b"\n") if path.exists() else [b""]
    records = [decode(line, f"{path}:{number}") for number, line in enumerate(whole, start=1) if line.strip()]
    try:
        return [*records, decode(rest, str(path))]
    except UsageError:
        return records
