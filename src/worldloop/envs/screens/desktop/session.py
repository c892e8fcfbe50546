"""One running desktop, seen from outside its sandbox, and its screen as OSWorld's tables."""

import base64
import json
import shutil
import socket
import zlib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import BaseModel, ValidationError

from worldloop.envs.sandbox import Limits, Sandbox
from worldloop.envs.screens.inputs import Event, Key
from worldloop.episode import Screenshot
from worldloop.errors import EnvError, UsageError
from worldloop.reasoning.screen_actions import Size

PACKAGES = "xvfb xdotool openbox dbus at-spi2-core python3-pyatspi fonts-dejavu-core mousepad pcmanfm galculator"
MAX_ROWS = 300

_PROGRAMS = ("Xvfb", "xdotool", "openbox", "dbus-daemon", "python3")
_SETTINGS = ("/etc/fonts", "/etc/xdg/openbox", "/etc/xdg/libfm", "/etc/ld.so.cache", "/var/cache/fontconfig")
_START_SECONDS = 60.0
_TYPING_SECONDS = 60.0  # more than the longest action takes
_MAX_ANSWER_BYTES = 2**27
_ENTER = Key("Return", "Enter")
# GTK is idle while its timers run. A file dialog ignores Enter for 0.15 s after typing, and then shows its button as
# pressed for 0.25 s, twice.
_AFTER_TYPING, _AFTER_ENTER = 0.17, 0.55
_BUTTONS = {"left": "1", "middle": "2", "right": "3"}


class Element(BaseModel, frozen=True):
    """A row of the accessibility table. `box` is its left, top, width and height."""

    tag: str
    name: str
    text: str
    description: str
    box: tuple[int, int, int, int]
    editable: bool
    focused: bool
    selected: bool

    @property
    def centre(self) -> tuple[int, int]:
        return self.box[0] + self.box[2] // 2, self.box[1] + self.box[3] // 2

    @property
    def label(self) -> str:
        name, text = self.name.strip(), self.text.strip()
        return f"{name} ({text})" if name and text and name != text else name or text


class Screen(BaseModel, frozen=True):
    """The title of the `window` in front with its elements, and the titles of the `others`."""

    window: str
    others: list[str]
    elements: list[Element]
    pixels: str | None

    def table(self, form: str) -> str:
        """AutoGLM's four columns if the form is `compact`, and otherwise the seven of OSWorld's own agent."""
        rows: list[tuple[object, ...]]
        if form == "compact":
            rows = [("tag", "text", "position (center x & y)", "size (w & h)")]
            rows += [(one.tag, one.label, one.centre, one.box[2:]) for one in self.elements]
        else:
            rows = [("tag", "name", "text", "class", "description", "position (top-left x&y)", "size (w&h)")]
            rows += [(e.tag, e.name, e.text or '""', "", e.description, e.box[:2], e.box[2:]) for e in self.elements]
        lines = ["\t".join(one_line(str(cell)) for cell in row) for row in dict.fromkeys(rows)]
        titles = [f"Window: {one_line(self.window)}", *(f"Behind it: {one_line(title)}" for title in self.others)]
        return "\n".join([*titles, *lines[: MAX_ROWS + 1], *["..."] * (len(lines) > MAX_ROWS + 1)])


def one_line(text: str) -> str:
    """Also drops the direction marks that GTK puts inside times."""
    return "".join(filter(str.isprintable, text.replace("\n", "\\n").replace("\t", "\\t")))


def require_programs(more: Sequence[str]) -> None:
    """Names with a slash are looked for when they start, since they may be among a task's files or the mounts."""
    for name in (*_PROGRAMS, *more):
        if "/" not in name and not shutil.which(name, path="/usr/bin:/bin"):
            own = f"on Debian, the desktop needs: apt install {PACKAGES}"
            is_own = name in (*_PROGRAMS, *PACKAGES.split())
            raise UsageError(f"there is no /usr/bin/{name}; {own if is_own else 'a task launches it, so install it'}")


class Session:
    """A desktop whose home folder starts with `home`. What it answers is not trusted, since the agent acts inside."""

    def __init__(self, home: Mapping[str, str], size: Size, limits: Limits, mounts: Sequence[str]) -> None:
        self._size = size
        source = files(__package__).joinpath("inside.py").read_text(encoding="utf-8")
        self._socket, theirs = socket.socketpair()
        self._answers = self._socket.makefile("rb")
        with theirs:
            mounts = [*(path for path in _SETTINGS if Path(path).exists()), *mounts]
            command = ["python3", "-I", "-c", source, *map(str, size)]
            self.sandbox = Sandbox(command, home, limits, theirs.fileno(), mounts)
        try:
            self._answer(_START_SECONDS)
            self.sandbox.attach()
        except BaseException:
            self.close()
            raise

    def launch(self, commands: Sequence[Sequence[str]], pixels: bool) -> Screen:
        return self._ask({"launch": commands, "xdotool": [], "pixels": pixels, "seconds": _START_SECONDS})

    def play(self, events: Sequence[Event], pixels: bool, seconds: float) -> Screen:
        """Plays the events, and waits for up to `seconds` until the applications are idle."""
        return self._ask({"launch": [], "xdotool": list(_commands(events)), "pixels": pixels, "seconds": seconds})

    def screenshot(self, screen: Screen) -> Screenshot:
        width, height = self._size
        try:
            pixels = zlib.decompressobj().decompress(base64.b64decode(screen.pixels or ""), 4 * width * height)
            return Screenshot.of(Image.frombytes("RGB", self._size, pixels, "raw", "BGRX"))
        except (ValueError, zlib.error):
            raise EnvError("the desktop gave no screenshot") from None

    def close(self) -> None:
        self.sandbox.close()
        self._answers.close()
        self._socket.close()

    def _ask(self, request: Mapping[str, Any]) -> Screen:
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            seconds = _TYPING_SECONDS + request["seconds"] * (1 + len(request["launch"]))
            return Screen.model_validate(self._answer(seconds))
        except (OSError, ValidationError):
            raise EnvError("the desktop has stopped") from None

    def _answer(self, seconds: float) -> Any:
        self._socket.settimeout(seconds)
        try:
            answer = json.loads(line := self._answers.readline(_MAX_ANSWER_BYTES))
        except OSError:
            raise EnvError(f"the desktop gave no answer in {seconds:g} s") from None
        except (ValueError, RecursionError):
            raise EnvError(f"the desktop has stopped. {one_line(line[:200].decode(errors='replace'))}") from None
        if isinstance(answer, dict) and "error" in answer:
            raise EnvError(f"the desktop failed: {one_line(str(answer['error']))[:200]}")
        return answer


def _commands(events: Sequence[Event]) -> Iterator[list[str] | float]:
    """xdotool's arguments, and the seconds to pause once the applications are idle.

    `type` takes all that follows it as text, and so ends a command.
    """
    chain: list[str] = []
    # A character that is not on the keyboard has a key for one delay, and is lost if a busy program reads it later.
    typed = sum(len(event.value) for event in events if event.kind == "type")
    slow = str(min(max(10_000 // max(typed, 1), 40), 250))  # milliseconds
    for event in events:
        value = event.value
        if event.kind == "move":
            chain += ["mousemove", *map(str, value), "sleep", "0.03"]  # A button must first notice the pointer.
        elif event.kind in ("down", "up"):
            chain += [f"mouse{event.kind}", _BUTTONS[value[0]]]
        elif event.kind == "wheel":
            for notches, back, on in ((value[0], "6", "7"), (value[1], "4", "5")):
                chain += ["mousedown", button := on if notches > 0 else back, "mouseup", button] * abs(notches)
        elif event.kind in ("key_down", "key_up"):
            chain += [event.kind.replace("_", ""), value.keysym]
        elif event.kind == "sleep":
            chain += ["sleep", f"{value:f}"]
        else:
            typing, text = ["type", "--delay", "4" if value.isascii() else slow, "--"], value.removesuffix("\n")
            yield from ([*chain, *typing, text.replace("\n", "\r")], _AFTER_TYPING)
            chain = ["key", _ENTER.keysym] * (text != value)
    if chain:
        yield chain
    if any(event.value == _ENTER or (event.kind == "type" and "\n" in event.value) for event in events):
        yield _AFTER_ENTER
