"""The program that runs the desktop inside the sandbox, on the system's Python. It imports nothing of worldloop.

It answers each line of JSON on its input with one on its output. Its arguments are the screen's width and height.
"""

import base64
import json
import os
import struct
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

_FRAME = Path("/tmp/Xvfb_screen0")
_FILE_TIME = 1_700_000_000
_QUIET_POLLS, _POLL_SECONDS = 4, 0.015
_MAX_NODES, _MAX_DEPTH, _MAX_TEXT = 2000, 64, 2000
_GTK = "[Settings]\ngtk-cursor-blink=false\ngtk-enable-animations=false\ngtk-overlay-scrolling=false\n"
_VARIABLES = {
    "DISPLAY": ":0",
    "GSETTINGS_BACKEND": "memory",
    "GTK_MODULES": "gail:atk-bridge",
    "GIO_USE_VFS": "local",
    "MALLOC_ARENA_MAX": "1",
    **{f"XDG_{name}": f"/tmp/{name.lower()}" for name in ("RUNTIME_DIR", "CONFIG_HOME", "CACHE_HOME", "DATA_HOME")},
}
_ROLES = frozenset(
    "alert canvas check-box combo-box entry icon image paragraph scroll-bar section slider static table-cell "  # noqa: SIM905
    "terminal text".split()
)
_ENDINGS = (
    "item",
    "button",
    "heading",
    "label",
    "searchbox",
    "textbox",
    "link",
    "textfield",
    "textarea",
    "menu",
    "tab",
)


def start(command: list[str], **settings: Any) -> "subprocess.Popen[bytes]":
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(command, **(quiet | settings))


def start_desktop(width: str, height: str) -> None:
    os.environ.update(_VARIABLES)
    Path(_VARIABLES["XDG_RUNTIME_DIR"]).mkdir(0o700)
    (gtk := Path(_VARIABLES["XDG_CONFIG_HOME"], "gtk-3.0")).mkdir(parents=True)
    (gtk / "settings.ini").write_text(_GTK)
    for path in (Path.home(), *Path.home().rglob("*")):  # A file manager shows these times.
        os.utime(path, (_FILE_TIME, _FILE_TIME))
    screen = ["-screen", "0", f"{width}x{height}x24", "-fbdir", "/tmp", "-displayfd", "1"]
    flags = ["-nolisten", "tcp", "-noreset", "-nocursor", "-extension", "GLX", "-s", "0", "-r"]
    server = start(["Xvfb", ":0", *screen, *flags], stdout=subprocess.PIPE)
    bus = start(["dbus-daemon", "--session", "--print-address"], stdout=subprocess.PIPE)
    assert server.stdout and bus.stdout
    if not server.stdout.readline():
        raise RuntimeError("Xvfb did not start")
    os.environ["DBUS_SESSION_BUS_ADDRESS"] = bus.stdout.readline().decode().strip()
    start(["openbox", "--sm-disable"])


def is_busy() -> bool:
    """Whether any other thread of the sandbox is running, or waits for a core."""
    for path in Path("/proc").glob("[0-9]*/task/*/stat"):
        with suppress(OSError):
            if path.parts[2] != str(os.getpid()) and path.read_text().rpartition(") ")[2][0] in "RD":
                return True
    return False


def wait_until_idle(deadline: float) -> None:
    """Unlike a fixed pause, this waits longer on a busy machine."""
    quiet = 0
    while quiet < _QUIET_POLLS and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        with suppress(OSError):  # A process may end while it is listed.
            quiet = 0 if is_busy() else quiet + 1


def pixels() -> bytes:
    """The screen as BGRX, from its XWD file, whose header has its own size first and the colours' count 20th."""
    frame = _FRAME.read_bytes()
    header = struct.unpack(">20I", frame[:80])
    return frame[header[0] + 12 * header[19] :]


class Reader:
    """Reads the accessibility tree of the window that is in front, and of its open menus."""

    def __init__(self) -> None:
        import_module("gi").require_version("Atspi", "2.0")
        self.atspi: Any = import_module("gi.repository.Atspi")
        self.error: type[Exception] = import_module("gi.repository.GLib").Error
        self.atspi.init()
        self.atspi.set_timeout(5000, 5000)

    def windows(self) -> list[Any]:
        found = []
        for application in self.children(self.atspi.get_desktop(0)):
            found += [window for window in self.children(application) if self.has(window, "SHOWING")]
        return found

    def screen(self) -> dict[str, Any]:
        windows = self.windows()
        menus = [one for one in windows if one.get_role_name() == "window"]
        frames = [one for one in windows if one not in menus]
        front = [one for one in frames if self.has(one, "ACTIVE")][-1:] or frames[-1:]
        pending, elements, seen = [(one, 0) for one in reversed(front + menus)], list[Any](), 0
        while pending and (seen := seen + 1) <= _MAX_NODES:
            node, depth = pending.pop()
            with suppress(self.error):  # It has just been destroyed.
                if (states := node.get_state_set()).contains(self.atspi.StateType.SHOWING):
                    elements += self.element(node, states)
                    below = self.children(node) if depth < _MAX_DEPTH else ()
                    pending += [(child, depth + 1) for child in reversed(list(below))]
        titles = [one.get_name() for one in frames if one not in front]
        return {"window": "".join(one.get_name() for one in front), "others": titles, "elements": elements}

    def element(self, node: Any, states: Any) -> Iterator[dict[str, Any]]:
        tag, kinds = node.get_role_name().replace(" ", "-"), self.atspi.StateType
        if not (tag in _ROLES or tag.startswith("document") or tag.endswith(_ENDINGS)):
            return
        name, editable = node.get_name() or "", states.contains(kinds.EDITABLE)
        text = self.atspi.Text.get_text(node, 0, -1)[:_MAX_TEXT] if "Text" in node.get_interfaces() else ""
        box = node.get_extents(self.atspi.CoordType.SCREEN)
        # OSWorld's rule would hide an empty field, which is just what an agent has to find.
        if (name or text or editable) and min(box.x, box.y) >= 0 and min(box.width, box.height) > 0:
            yield {
                **{"tag": tag, "name": name, "text": text, "description": node.get_description() or ""},
                **{"box": [box.x, box.y, box.width, box.height], "editable": editable},
                **{"focused": states.contains(kinds.FOCUSED), "selected": states.contains(kinds.SELECTED)},
            }

    def children(self, node: Any) -> Iterator[Any]:
        with suppress(self.error):
            yield from filter(None, map(node.get_child_at_index, range(min(node.get_child_count(), _MAX_NODES))))

    def has(self, node: Any, state: str) -> bool:
        return node.get_state_set().contains(getattr(self.atspi.StateType, state))


def launch(reader: Reader, command: list[str], deadline: float) -> None:
    before, program = len(reader.windows()), start(command)
    while len(reader.windows()) <= before:
        if program.poll() or time.monotonic() > deadline:
            raise RuntimeError(f"{command[0]} showed no window that has an accessibility tree")
        wait_until_idle(deadline)


def answer(reader: Reader, request: dict[str, Any]) -> dict[str, Any]:
    for command in request["launch"]:
        launch(reader, command, time.monotonic() + request["seconds"])
    for command in request["xdotool"]:
        if isinstance(command, list):
            start(["xdotool", *command]).wait()
        else:
            wait_until_idle(time.monotonic() + request["seconds"])
            time.sleep(command - _QUIET_POLLS * _POLL_SECONDS)
    deadline = time.monotonic() + request["seconds"]
    while True:  # until the tree and the pixels are of one moment
        wait_until_idle(deadline)
        shown = pixels()
        with suppress(reader.error):
            screen = reader.screen()
            if pixels() == shown or time.monotonic() > deadline:
                packed = base64.b64encode(zlib.compress(shown, 1)).decode() if request["pixels"] else None
                return screen | {"pixels": packed}
        if time.monotonic() > deadline:
            return {"window": "", "others": [], "elements": [], "pixels": None}


def main() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        start_desktop(*sys.argv[1:])
        reader = Reader()
        wait_until_idle(time.monotonic() + 30)
        print("{}", flush=True)
        for line in sys.stdin:
            print(json.dumps(answer(reader, json.loads(line))), flush=True)
    except Exception as error:
        print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    main()
