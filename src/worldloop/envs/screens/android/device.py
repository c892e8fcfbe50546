"""An Android device over `adb`: its screen as AndroidWorld's elements, and AndroidWorld's actions as commands."""

import io
import json
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self
from xml.etree import ElementTree

from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from worldloop.episode import Screenshot
from worldloop.errors import EnvError, UsageError, first_line
from worldloop.reasoning.screen_actions import MAX_CHARACTERS, Size
from worldloop.reasoning.tool_calls import RESPOND

MAX_ELEMENTS = 500
MAX_TEXT = 1000  # characters that one action types

_DUMP = "/data/local/tmp/worldloop.xml"
_MAX_DUMP_BYTES = 2**23
_COMMAND_SECONDS = 60
_TRIES = 5
_FLAGS = ("checked", "checkable", "clickable", "focused", "long-clickable", "scrollable", "selected")
_TEXTS = {"text": "text", "content-desc": "content_description", "hint": "hint_text", "class": "class_name"}
_KEYS = {"keyboard_enter": 66, "navigate_back": 4, "navigate_home": 3}
_PACKAGE = re.compile(r"[A-Za-z]\w*(?:\.[A-Za-z]\w*)+", re.ASCII)
_WAYS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
_NEEDS = {"input_text": "text", "scroll": "direction", "swipe": "direction", "open_app": "app_name"} | {
    "status": "goal_status",
    "answer": "text",
}

Box = tuple[int, int, int, int]


class Action(BaseModel):
    """AndroidWorld's action."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    action_type: Literal[
        "click", "double_tap", "long_press", "input_text", "scroll", "swipe", "keyboard_enter", "navigate_back",
        "navigate_home", "open_app", "wait", "status", "answer", "unknown",
    ]  # fmt: skip
    index: int | None = None
    x: int | float | None = None
    y: int | float | None = None
    text: str | None = Field(None, max_length=MAX_TEXT)
    clear_text: bool | None = None
    direction: Literal["up", "down", "left", "right"] | None = None
    app_name: str | None = None
    goal_status: Literal["complete", "infeasible"] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.x is None) != (self.y is None) or None not in (self.index, self.x):
            raise ValueError("a target is an index, or else both x and y")
        if (needed := _NEEDS.get(self.action_type)) and getattr(self, needed) is None:
            raise ValueError(f"{self.action_type} needs {needed}")
        return self

    @classmethod
    def read(cls, action: str) -> Self:
        """Takes AndroidWorld's JSON, or a tool call. Raises `ValueError`, with words for the agent."""
        try:
            written = json.loads(action[:MAX_CHARACTERS])
        except (ValueError, RecursionError):
            raise ValueError(f"it is not a JSON object of at most {MAX_CHARACTERS} characters") from None
        if isinstance(written, dict) and isinstance(arguments := written.get("arguments"), dict):
            is_words = written.get("name") == RESPOND
            written = {**arguments, "action_type": written.get("name")}
            written = {"action_type": "answer", "text": arguments.get("content")} if is_words else written
        try:
            return cls.model_validate(written)
        except ValidationError as failure:
            error = failure.errors()[0]
            cause = error["msg"].removeprefix("Value error, ")
            raise ValueError("".join(f"{str(key)[:40]}: " for key in error["loc"][:1]) + cause) from None


@dataclass(frozen=True)
class Screen:
    """Each element has AndroidWorld's fields, without those that are empty or false."""

    size: Size
    elements: Sequence[Mapping[str, Any]]

    @classmethod
    def of(cls, dump: bytes) -> Self | None:
        """None if the dump failed, which `uiautomator` says only in its output."""
        said, found, rest = dump.partition(b"<?xml")
        if not found or b"ERROR" in said or b"<!DOCTYPE" in rest or len(dump) > _MAX_DUMP_BYTES:
            return None
        try:
            nodes = list(ElementTree.fromstring(found + rest).iter("node"))
            boxes = [_box(node) for node in nodes]
            size = max(box[2] for box in boxes), max(box[3] for box in boxes)
        except (ElementTree.ParseError, ValueError):
            return None
        elements = [
            _element(node, box)
            for node, box in zip(nodes, boxes, strict=True)
            if (not len(node) or node.get("content-desc") or node.get("scrollable") == "true")
            and box[0] < box[2]
            and box[1] < box[3]
        ]
        return cls(size, elements[:MAX_ELEMENTS])

    @property
    def text(self) -> str:
        lines = (json.dumps(element, ensure_ascii=False) for element in self.elements)
        return "\n".join(f"UI element {index}: {line}" for index, line in enumerate(lines))

    def index_of(self, words: str) -> int | None:
        names = ("text", "content_description", "hint_text", "resource_name")
        return next((at for at, one in enumerate(self.elements) if words in map(one.get, names)), None)

    def box_of(self, index: int) -> Box:
        if not 0 <= index < len(self.elements):
            raise ValueError("there is no element with that index")
        return self.elements[index]["bbox_pixels"]

    def target_of(self, action: Action, size: Size) -> tuple[int, int] | None:
        if action.index is not None:
            left, top, right, bottom = self.box_of(action.index)
            return (left + right) // 2, (top + bottom) // 2
        if action.x is None or action.y is None:
            return None
        if not (0 <= action.x < size[0] and 0 <= action.y < size[1]):
            raise ValueError("x and y must be a point on the screen")
        return int(action.x), int(action.y)


def _box(node: ElementTree.Element) -> Box:
    left, top, right, bottom = map(int, re.findall(r"-?\d{1,9}", node.get("bounds", "")))
    return left, top, right, bottom


def _element(node: ElementTree.Element, box: Box) -> dict[str, Any]:
    fields: dict[str, Any] = {name: node.get(attribute) for attribute, name in _TEXTS.items()}
    fields |= {"resource_name": node.get("resource-id"), "bbox_pixels": box}
    fields |= {f"is_{flag.replace('-', '_')}": node.get(flag) == "true" for flag in _FLAGS}
    fields["is_editable"] = node.get("class", "").endswith("EditText")
    disabled = {"is_enabled": False} if node.get("enabled") == "false" else {}
    return {name: value for name, value in fields.items() if value} | disabled


def commands_of(action: Action, screen: Screen, size: Size, apps: Mapping[str, str]) -> list[list[Any]]:
    """The device's commands for an action, as lists of words. Raises `ValueError`, with words for the agent."""
    kind, point = action.action_type, screen.target_of(action, size)
    if kind in ("click", "double_tap", "long_press"):
        if not point:
            raise ValueError(f"{kind} needs an index, or x and y")
        taps = [["input", "tap", *point]] * (1 + (kind == "double_tap"))
        return [["input", "swipe", *point, *point, 1000]] if kind == "long_press" else taps
    if kind == "input_text":
        focus = [["input", "tap", *point], ["sleep", 1]] if point else []
        clear: list[list[Any]] = [["input", "keycombination", 113, 29], ["input", "keyevent", 67]]
        return [*focus, *(clear if action.clear_text else ()), *_typing(action.text or "")]
    if action.direction and kind in ("scroll", "swipe"):
        box = (0, 0, *size) if action.index is None or kind == "swipe" else screen.box_of(action.index)
        (right, down), centre = _WAYS[action.direction], ((box[0] + box[2]) // 2, (box[1] + box[3]) // 2)
        edges = [
            (
                centre[0] + sign * right * (box[2] - box[0] - 2) // 2,
                centre[1] + sign * down * (box[3] - box[1] - 2) // 2,
            )
            for sign in (-1, 1)
        ]
        # To scroll down, the finger moves up.
        return [["input", "swipe", *((*centre, *edges[0]) if kind == "scroll" else (*edges[0], *edges[1])), 500]]
    if kind == "open_app":
        known = {name.casefold(): package for name, package in apps.items()}
        package = known.get((action.app_name or "").casefold(), action.app_name or "")
        if not _PACKAGE.fullmatch(package) or (apps and package not in apps.values()):
            raise ValueError(f"the apps are {', '.join(apps)}" if apps else "app_name must be a package's name")
        return [["monkey", "-p", package, "-c", "android.intent.category.LAUNCHER", 1]]
    return [["input", "keyevent", _KEYS[kind]]] if kind in _KEYS else [["sleep", 1]] * (kind == "wait")


def _typing(text: str) -> list[list[Any]]:
    """Each line, and then Enter. `input text` reads %s as a space, so a % ends a command."""
    if not re.fullmatch(r"[ -~\n]*", text):
        raise ValueError("adb can type only ASCII")
    commands: list[list[Any]] = []
    for line in text.split("\n"):
        commands += [["input", "text", piece.replace(" ", "%s")] for piece in re.findall(r"[^%]*%|[^%]+", line)]
        commands.append(["input", "keyevent", _KEYS["keyboard_enter"]])
    return commands


class Device:
    """The device with this serial number. Every command names it, so that `adb` never picks one."""

    def __init__(self, adb: str, serial: str) -> None:
        if not shutil.which(adb):
            raise UsageError(f"there is no program {adb}; install it (apt install adb), or give its path as adb")
        self._command, self.serial = [adb, "-s", serial], serial
        try:
            self._run("get-state")
        except EnvError as error:
            raise UsageError(f"{error}; `adb devices` lists the serial numbers") from None

    def shell(self, command: str, *, must_succeed: bool = True) -> str:
        return self._run("shell", command, must_succeed=must_succeed).decode(errors="replace").replace("\r\n", "\n")

    def play(self, commands: Sequence[Sequence[Any]]) -> None:
        """A command may fail through the agent's own mistake, such as opening an app that is missing."""
        if commands:
            self.shell("; ".join(shlex.join(map(str, words)) for words in commands), must_succeed=False)

    def look(self, reads: int, pause: float, seconds: float) -> Screen:
        """The screen, once `reads` dumps in a row are equal. After `seconds`, the next one that works will do."""
        deadline, same, failures = time.monotonic() + seconds, list[Screen](), 0
        while True:
            # A dump that fails leaves the earlier file in place.
            command = f"rm -f {_DUMP} && uiautomator dump {_DUMP} 2>&1 && cat {_DUMP}"
            dump = self._run("exec-out", command, must_succeed=False)
            if screen := Screen.of(dump):
                same, failures = [*same, screen] if same[-1:] == [screen] else [screen], 0
                if len(same) >= reads or time.monotonic() > deadline:
                    return screen
            elif (failures := failures + 1) == _TRIES:
                said = dump[:200].decode(errors="replace").strip().partition("\n")[0]
                raise EnvError(f"{self.serial} gave no screen in {_TRIES} tries: {said!r}")
            time.sleep(pause)

    def screenshot(self) -> Screenshot:
        try:
            return Screenshot.of(Image.open(io.BytesIO(self._run("exec-out", "screencap -p")), formats=("PNG",)))
        except OSError:
            raise EnvError(f"{self.serial} gave no screenshot; the app may forbid them") from None

    def _run(self, *words: str, must_succeed: bool = True) -> bytes:
        try:
            done = subprocess.run(
                [*self._command, *words], capture_output=True, stdin=subprocess.DEVNULL, timeout=_COMMAND_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise EnvError(f"adb failed on {self.serial}: {first_line(error)}") from None
        said = (done.stderr or done.stdout)[:200].decode(errors="replace").strip().partition("\n")[0]
        # adb's own errors must never be read as a command's output.
        if done.returncode and (must_succeed or done.stderr.startswith((b"adb: ", b"error: "))):
            raise EnvError(f"adb {' '.join(words)[:60]} failed on {self.serial}: {said!r}")
        return done.stdout
