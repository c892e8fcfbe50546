"""Turns `pyautogui` calls into the events of a mouse and a keyboard, which a desktop or a browser then plays."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from worldloop.reasoning.screen_actions import WORDS, GuiCall, Size, is_number, read_calls
from worldloop.text import valid_unicode

MAX_EVENTS = 256
MAX_TEXT = 1000  # characters that one action types
_SHORTEST_INTERVAL = 0.2  # seconds. Models write shorter ones by habit, which would use up MAX_SLEEP.
MAX_SLEEP = 5.0  # seconds in one action
WAIT_SECONDS = 1.0

# By pyautogui's name: X's name, and the browser's.
_KEYS = {
    "enter": ("Return", "Enter"),
    "tab": ("Tab", "Tab"),
    "space": ("space", "Space"),
    "backspace": ("BackSpace", "Backspace"),
    "delete": ("Delete", "Delete"),
    "insert": ("Insert", "Insert"),
    "esc": ("Escape", "Escape"),
    "home": ("Home", "Home"),
    "end": ("End", "End"),
    "pageup": ("Prior", "PageUp"),
    "pagedown": ("Next", "PageDown"),
    "ctrl": ("Control_L", "Control"),
    "shift": ("Shift_L", "Shift"),
    "alt": ("Alt_L", "Alt"),
    "win": ("Super_L", "Meta"),
    "capslock": ("Caps_Lock", "CapsLock"),
    **{way: (way.title(), f"Arrow{way.title()}") for way in ("up", "down", "left", "right")},
    **{f"f{number}": (f"F{number}",) * 2 for number in range(1, 13)},
}
_SYNONYMS = {
    **{"return": "enter", "\n": "enter", "\t": "tab", " ": "space", "escape": "esc", "del": "delete"},
    **{"pgup": "pageup", "pgdn": "pagedown", "command": "win", "option": "alt"},
    **{name + side: name for name in ("ctrl", "shift", "alt", "win") for side in ("left", "right")},
}
_BUTTONS = {"left": "left", "primary": "left", "middle": "middle", "right": "right", "secondary": "right"}
_CLICKS = {"doubleClick": 2, "tripleClick": 3}


@dataclass(frozen=True)
class Key:
    """A key, by its X keysym and by its name in a browser."""

    keysym: str
    browser: str


@dataclass(frozen=True)
class Event:
    """`value` is a point for `move`, a button's name and its click's count for `down` and `up`, the notches right and
    down for `wheel`, a `Key`, the text to `type`, or the seconds to `sleep`."""

    kind: Literal["move", "down", "up", "wheel", "key_down", "key_up", "type", "sleep"]
    value: Any


def read_events(action: str, screen: Size) -> tuple[list[Event], str | None]:
    """An action's events, and the `DONE` or `FAIL` that ends it. Raises `ValueError`, with words for the agent."""
    events, verdict = list[Event](), None
    for call in read_calls(action):
        if call.name in ("DONE", "FAIL"):
            verdict = call.name
            break
        events += _events_of(call, screen)
        if len(events) > MAX_EVENTS:
            raise ValueError(f"it makes more than {MAX_EVENTS} events")
    if sum(len(event.value) for event in events if event.kind == "type") > MAX_TEXT:
        raise ValueError(f"it types more than {MAX_TEXT} characters")
    if sum(event.value for event in events if event.kind == "sleep") > MAX_SLEEP:
        raise ValueError(f"it sleeps for more than {MAX_SLEEP:g} seconds")
    return events, verdict


def _events_of(call: GuiCall, screen: Size) -> Iterator[Event]:
    name, given = call.name, {key: value for key, value in call.arguments.items() if value is not None}
    if not is_number(interval := given.get("interval", 0)) or interval < 0:
        raise ValueError("interval must be a number of seconds")
    pause = [Event("sleep", interval)] if interval >= _SHORTEST_INTERVAL else []
    if name in WORDS or name == "sleep":
        if not is_number(seconds := given.get("seconds", WAIT_SECONDS)) or seconds < 0:
            raise ValueError("sleep takes a number of seconds")
        yield Event("sleep", seconds)
    elif name in ("write", "typewrite") and isinstance(message := given.get("message"), str):
        if not all(character.isprintable() or character in "\n\t" for character in message):
            raise ValueError("the text has a character that cannot be typed")
        for piece in valid_unicode(message) if pause else [valid_unicode(message)]:
            yield from (Event("type", piece), *pause)
    elif name in ("write", "typewrite", "press"):
        for key in _keys(given.get("message", given.get("keys"))) * _count(given.get("presses", 1), "presses"):
            yield from (Event("key_down", key), Event("key_up", key), *pause)
    elif name == "hotkey":
        yield from (Event("key_down", key) for key in _keys(given.get("keys")))
        yield from (Event("key_up", key) for key in reversed(_keys(given.get("keys"))))
    elif name in ("keyDown", "keyUp"):
        yield from (Event("key_down" if name == "keyDown" else "key_up", key) for key in _keys(given.get("key")))
    else:
        yield from _mouse_events(name, given, screen)


def _mouse_events(name: str, given: dict[str, Any], screen: Size) -> Iterator[Event]:
    moves = []
    if "x" in given or "y" in given or name in ("moveTo", "dragTo"):
        point = given.get("x"), given.get("y")
        if not all(is_number(at) and 0 <= at < side for at, side in zip(point, screen, strict=True)):  # type: ignore[operator]
            raise ValueError("x and y must be a point on the screen")
        moves.append(Event("move", (int(given["x"]), int(given["y"]))))
    default = {"rightClick": "right", "middleClick": "middle"}.get(name, "left")
    if not (button := _BUTTONS.get(str(given.get("button", default)))):
        raise ValueError("the button must be left, middle or right")
    if name == "dragTo":
        yield from (Event("down", (button, 1)), *moves, Event("up", (button, 1)))
        return
    yield from moves
    if name in ("scroll", "hscroll"):
        if not is_number(notches := given.get("clicks", "")):
            raise ValueError("scroll takes a number of clicks")
        notches = int(max(-50, min(notches, 50)))  # Models that learned on Windows ask for hundreds.
        yield Event("wheel", (0, -notches) if name == "scroll" else (notches, 0))
    elif name in ("mouseDown", "mouseUp"):
        yield Event("down" if name == "mouseDown" else "up", (button, 1))
    elif name != "moveTo":
        for count in range(1, _count(given.get("clicks", _CLICKS.get(name, 1)), "clicks") + 1):
            yield from (Event("down", (button, count)), Event("up", (button, count)))


def _count(value: Any, name: str) -> int:
    if not isinstance(value, int) or not 0 < value <= MAX_EVENTS // 2:
        raise ValueError(f"{name} must be a whole number from 1 to {MAX_EVENTS // 2}")
    return value


def _keys(names: Any) -> list[Key]:
    return [_key(name) for name in (names if isinstance(names, list) else [names])]


def _key(name: Any) -> Key:
    if isinstance(name, str) and (known := _SYNONYMS.get(name.lower(), name.lower())) in _KEYS:
        return Key(*_KEYS[known])
    if isinstance(name, str) and len(name) == 1 and name.isascii() and name.isprintable():
        return Key(name if name.isalnum() else hex(ord(name)), name)
    raise ValueError(f"there is no key {str(name)[:30]!r}")
