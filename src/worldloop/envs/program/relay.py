"""Runs inside a sandbox, with any Python: it passes a loopback port on to the endpoint's socket, and runs a command."""

import socket
import subprocess
import sys
import threading
from contextlib import suppress


def copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def relay(listener: socket.socket, socket_file: str) -> None:
    while True:
        client, endpoint = listener.accept()[0], socket.socket(socket.AF_UNIX)
        endpoint.connect(socket_file)
        for pair in ((client, endpoint), (endpoint, client)):
            threading.Thread(target=copy, args=pair, daemon=True).start()


if __name__ == "__main__":
    port, socket_file, folder, *command = sys.argv[1:]
    listener = socket.create_server(("127.0.0.1", int(port)))
    threading.Thread(target=relay, args=(listener, socket_file), daemon=True).start()
    sys.exit(subprocess.call(command, cwd=folder))
