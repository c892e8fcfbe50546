"""A bubblewrap sandbox: no network, none of the user's files, and limits on what a program may use."""

import asyncio
import json
import os
import select
import shutil
import signal
import stat
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from worldloop.errors import UsageError

HOME = "/home/user"

# Programs and their libraries. Not all of /usr, where /usr/local and /usr/src may hold the user's own work.
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share", "/bin", "/lib", "/lib64")
_ACCOUNTS = {
    "/etc/passwd": f"user:x:1000:1000::{HOME}:/bin/bash\n",
    "/etc/group": "user:x:1000:\n",
    "/etc/machine-id": "1" * 32 + "\n",  # which D-Bus needs
}
_VARIABLES = {"HOME": HOME, "USER": "user", "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "TERM": "linux"}
_NOBODY = 65534
_START_SECONDS = 30
_GRACE_SECONDS = 10
# Its arguments are the command, its seconds, and the descriptor for the home folder. The pipe keeps /dev/stdout whole.
_ONCE = """
tar -xf - 2>&1 || exit
export PYTHONDONTWRITEBYTECODE=1
timeout -s KILL "$2" bash -o pipefail -c 'bash -c "$1" 2>&1 | cat' bash "$1" </dev/null
code=$?
tar -cf - --hard-dereference . >&"$3"
exit $code
"""
_MAX_ENTRIES = 1000
_MAX_DEPTH = 16
_MAX_FILE_BYTES = 65536
_KEPT_BYTES = 2**20  # of each end of a command's output
_HOW_TO_GET_ONE = (
    "Install bubblewrap 0.8 or later (apt install bubblewrap, dnf install bubblewrap, or from conda-forge), on a Linux "
    "that allows unprivileged user namespaces. On macOS or Windows, use a Linux virtual machine or WSL 2"
)


@dataclass(frozen=True)
class Limits:
    """A sandbox's limits. `memory_mb` and `cpu_seconds` are per process, and `disk_mb` is for home and for /tmp."""

    memory_mb: int = 256
    cpu_seconds: int = 30
    processes: int = 32
    disk_mb: int = 16


class Sandbox:
    """A command that reads and writes `terminal`, which may be a socket, in a home folder that starts with `files`."""

    def __init__(
        self,
        command: Sequence[str],
        files: Mapping[str, str],
        limits: Limits,
        terminal: int,
        mounts: Sequence[str] = (),
    ) -> None:
        command = ["setsid", "--ctty", *command] if os.isatty(terminal) else command
        with ExitStack() as opened:
            report, reporter = os.pipe()
            self._report = os.fdopen(report, "rb")
            passed = {path: _in_memory(text.encode()) for path, text in {**_ACCOUNTS, **_at_home(files)}.items()}
            for descriptor in (reporter, *passed.values()):
                opened.callback(os.close, descriptor)
            copies = [word for path, fd in passed.items() for word in ("--perms", "0644", "--file", str(fd), path)]
            arguments = _arguments([*_read_only(mounts), *copies, "--info-fd", str(reporter)], limits, command)
            streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
            self._process = subprocess.Popen(arguments, pass_fds=[reporter, *passed.values()], **streams, **_identity())
        self._home: int | None = None

    def attach(self) -> None:
        """Opens the home folder from outside. Call it once the command runs, and before it gets any input."""
        select.select([self._report], [], [], _START_SECONDS)
        inside = json.loads(os.read(self._report.fileno(), 65536))["child-pid"]
        self._home = os.open(f"/proc/{inside}/root{HOME}", os.O_RDONLY | os.O_DIRECTORY)

    def files(self) -> dict[str, str]:
        """Returns the home folder's regular files. They are read from outside, so nothing inside can fake them."""
        found: dict[str, str] = {}
        seen = 0
        for folder, folders, names, descriptor in os.fwalk(dir_fd=self._home) if self._home is not None else ():
            for name in sorted(names)[: _MAX_ENTRIES - seen]:
                if (text := _read(name, descriptor)) is not None:
                    found[str(Path(folder, name))] = text
            if (seen := seen + 1 + len(names)) >= _MAX_ENTRIES:
                break
            folders[:] = sorted(folders) if folder.count("/") < _MAX_DEPTH else []
        return found

    def close(self) -> None:
        """Ends every process inside, since they share a process namespace whose first one dies with bwrap."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._report.close()
        if self._home is not None:
            os.close(self._home)


@dataclass(frozen=True)
class Finished:
    """A command's result. `archive` is the home folder afterwards, as a tar file that cannot be trusted.

    `skipped` counts the bytes that were dropped from the middle of a long `output`.
    """

    code: int
    output: bytes
    archive: bytes
    skipped: int = 0


async def run_once(
    command: str, archive: bytes, limits: Limits, seconds: float, mounts: Sequence[str] = ()
) -> Finished:
    """Runs a shell command in a sandbox of its own, whose home folder is the tar file. No process outlives the call."""
    with ExitStack() as opened:
        given, result = (opened.enter_context(os.fdopen(_in_memory(data), "rb")) for data in (archive, b""))
        pipe, output = map(opened.enter_context, map(os.fdopen, os.pipe(), ("rb", "wb")))
        script = ["bash", "-c", _ONCE, "bash", command, f"{seconds:g}", str(result.fileno())]
        process = await asyncio.create_subprocess_exec(
            *_arguments(_read_only(mounts), limits, script),
            stdin=given,
            stdout=output,
            stderr=subprocess.DEVNULL,
            pass_fds=[result.fileno()],
            **_identity(),
        )
        output.close()
        kept, size = bytearray(), 0
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds + _GRACE_SECONDS):
                    size = await read_ends(pipe, kept, 2 * limits.disk_mb * 2**20)
                    await process.wait()
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        code = await process.wait()
        result.seek(0)
        return Finished(code if code >= 0 else 128 - code, bytes(kept), result.read(), max(size - len(kept), 0))


async def read_ends(pipe: IO[bytes], kept: bytearray, most: int) -> int:
    """Reads a pipe's two ends into `kept`, and returns its size. Past `most` bytes it closes, which ends the writer."""
    reader, size = asyncio.StreamReader(), 0
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    with closing(transport):
        while chunk := await reader.read(min(_KEPT_BYTES, most - size)):
            kept += chunk
            size += len(chunk)
            del kept[_KEPT_BYTES:-_KEPT_BYTES]
    return size


def confined(
    command: Sequence[str], limits: Limits, mounts: Sequence[str], variables: Mapping[str, str]
) -> tuple[list[str], dict[str, Any]]:
    """The arguments and the settings of `Popen` that run a command in a sandbox, with these variables added."""
    return _arguments(_read_only(mounts), limits, command), _identity() | {"env": {**_VARIABLES, **variables}}


def _read_only(mounts: Sequence[str]) -> list[str]:
    return [word for path in mounts for word in ("--ro-bind", path, path)]


@cache
def require_sandbox(limits: Limits, mounts: tuple[str, ...] = ()) -> None:
    """Raises `UsageError`, with how to install one, unless a sandbox really starts here."""
    try:
        trial = subprocess.run(
            _arguments(_read_only(mounts), limits, ["bash", "-c", "true"]),
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_START_SECONDS,
            **_identity(),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"the sandbox does not start: {error}.\n{_HOW_TO_GET_ONE}") from None
    if trial.returncode:
        cause = trial.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UsageError(f"the sandbox does not start: {cause}.\n{_HOW_TO_GET_ONE}")


def _arguments(more: Sequence[str], limits: Limits, command: Sequence[str]) -> list[str]:
    if sys.platform != "linux" or not (bwrap := shutil.which("bwrap")):
        raise UsageError(f"what a model types runs only in a sandbox, and there is no bwrap here.\n{_HOW_TO_GET_ONE}")
    arguments = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--cap-drop", "ALL"]
    arguments += ["--uid", "1000", "--gid", "1000", "--hostname", "box", "--proc", "/proc", "--dev", "/dev"]
    for path in map(Path, (*_SYSTEM, "/etc/alternatives")):
        arguments += ["--symlink", str(path.readlink())] if path.is_symlink() else ["--ro-bind-try", str(path)]
        arguments.append(str(path))
    for folder in (HOME, "/tmp"):
        arguments += ["--size", str(limits.disk_mb * 2**20), "--tmpfs", folder]
    arguments += [*more, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", HOME]
    limited = [f"--as={limits.memory_mb * 2**20}", f"--cpu={limits.cpu_seconds}", f"--nproc={limits.processes}"]
    limited.append(f"--fsize={2 * limits.disk_mb * 2**20}")  # which bounds what is written to a passed descriptor
    # A job that was started in the background ignores Ctrl-C, and the programs inside would inherit that.
    return [*arguments, "prlimit", *limited, "--nofile=256", "--core=0", "env", "--default-signal", *command]


def _identity() -> dict[str, Any]:
    """Returns who the sandbox runs as. The kernel does not limit root's processes, so root runs it as nobody."""
    unprivileged = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    return {"env": _VARIABLES, "cwd": "/", "start_new_session": True, **unprivileged}


def _at_home(files: Mapping[str, str]) -> dict[str, str]:
    return {f"{HOME}/{path}": text for path, text in files.items()}


def _in_memory(content: bytes) -> int:
    descriptor = os.memfd_create("file")
    os.pwrite(descriptor, content, 0)
    return descriptor


def _read(name: str, folder: int) -> str | None:
    """Reads a regular file, but no link, which would lead to the host's files, and no pipe, which would not end."""
    try:
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except OSError:
        return None
    try:
        regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
        return os.read(descriptor, _MAX_FILE_BYTES).decode(errors="replace") if regular else None
    finally:
        os.close(descriptor)
