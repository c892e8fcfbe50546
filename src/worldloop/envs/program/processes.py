"""Runs a program's command, and ends every process that it started."""

import asyncio
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from worldloop.envs.child_process import ChildDied
from worldloop.envs.sandbox import read_ends
from worldloop.errors import EnvError
from worldloop.lazy import import_extra

MARK_VARIABLE = "WORLDLOOP_EPISODE"

_DRAIN_SECONDS = 2.0


class Crashed(EnvError):
    """The program raised an error, or its process did not exit with 0."""


def end_marked(mark: str) -> None:
    """Kills each process whose mark begins so. The variable is inherited also by one that leaves its process group."""
    psutil = import_extra("psutil", "program")
    killed: set[int] = set()
    while True:  # One may have started another meanwhile.
        count = len(killed)
        for pid in set(psutil.pids()) - killed:
            with suppress(psutil.Error, OSError):
                if (process := psutil.Process(pid)).environ().get(MARK_VARIABLE, "").startswith(mark):
                    process.kill()
                    killed.add(pid)
        if len(killed) == count:
            return


def watch() -> None:
    """The watchdog's own program. Its input closes when the job ends, even if the job was killed."""
    sys.stdin.read()
    end_marked(sys.argv[1])


@dataclass(frozen=True)
class Launcher:
    """Starts the processes of one job, each with a mark that begins with the job's."""

    mark: str

    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator["Launcher"]:
        import_extra("psutil", "program")
        command = [sys.executable, "-P", "-c", f"from {__name__} import watch; watch()", mark := secrets.token_hex(8)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, start_new_session=True) as watchdog:
            try:
                yield cls(mark)
            finally:
                watchdog.kill()

    async def run(self, command: Sequence[str], settings: Mapping[str, Any]) -> str:
        """Returns what the command printed: at most its first and its last MiB. `settings` are those of `Popen`."""
        mark, kept = f"{self.mark}-{secrets.token_hex(8)}", (bytearray(), bytearray())
        settings = {**settings, "env": {**settings["env"], MARK_VARIABLE: mark}, "start_new_session": True}
        with ExitStack() as stack:
            # asyncio would wait for pipes of its own to close, which a process that was left running prevents.
            pipes = [[stack.enter_context(end) for end in map(os.fdopen, os.pipe(), ("rb", "wb"))] for _ in kept]
            stack.callback(end_marked, mark)
            try:
                process = await asyncio.create_subprocess_exec(
                    *command, stdin=subprocess.DEVNULL, stdout=pipes[0][1], stderr=pipes[1][1], **settings
                )
            except OSError as error:
                raise EnvError(f"cannot start {command[0]}: {error.strerror}") from None
            readers = []
            for (pipe, written), content in zip(pipes, kept, strict=True):
                written.close()
                readers.append(asyncio.create_task(read_ends(pipe, content, sys.maxsize)))
            try:
                code = await process.wait()
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await asyncio.wait(readers, timeout=0.05)
                if not all(reader.done() for reader in readers):
                    end_marked(mark)
                    await asyncio.wait(readers, timeout=_DRAIN_SECONDS)
                for reader in readers:
                    reader.cancel()
                await asyncio.wait([*readers, asyncio.create_task(process.wait())])
        output, errors = (content.decode(errors="replace") for content in kept)
        if code:
            last = errors.strip().rpartition("\n")[2][:300]
            raise Crashed(f"the program {ChildDied(code)}" + f": {last}" * bool(last))
        return output
