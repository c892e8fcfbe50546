"""The example servers, each in a process of its own on the loopback address."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

VAGEN, OPENENV = "examples/adapters/lamps_server.py", "examples/adapters/corridor_server.py"


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def serve(script, *arguments, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, script, str(port), *map(str, arguments)]
    server = Server(f"http://127.0.0.1:{port}", subprocess.Popen(command, env=os.environ | variables))
    try:
        deadline = time.monotonic() + 120
        while True:
            assert server.process.poll() is None and time.monotonic() < deadline, f"{script} did not start"
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        yield server
    finally:
        server.kill()
