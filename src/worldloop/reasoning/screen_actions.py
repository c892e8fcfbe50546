"""Actions on a screen: `pyautogui` calls, which are parsed and never run, and the points that an action names."""

import ast
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from worldloop.reasoning.tool_calls import RESPOND, to_json

MAX_CHARACTERS = 8192
MAX_CALLS = 32
WORDS = ("WAIT", "DONE", "FAIL")
"""OSWorld's actions that are no code."""

SIGNATURES: Mapping[str, Sequence[str]] = {
    "click": ("x", "y", "clicks", "interval", "button", "duration"),
    "doubleClick": ("x", "y", "interval", "button", "duration"),
    "tripleClick": ("x", "y", "interval", "button", "duration"),
    "rightClick": ("x", "y", "interval", "duration"),
    "middleClick": ("x", "y", "interval", "duration"),
    "moveTo": ("x", "y", "duration"),
    "dragTo": ("x", "y", "duration", "tween", "button"),
    "mouseDown": ("x", "y", "button", "duration"),
    "mouseUp": ("x", "y", "button", "duration"),
    "scroll": ("clicks", "x", "y"),
    "hscroll": ("clicks", "x", "y"),
    "write": ("message", "interval"),
    "typewrite": ("message", "interval"),
    "press": ("keys", "presses", "interval"),
    "hotkey": ("keys", "interval"),
    "keyDown": ("key",),
    "keyUp": ("key",),
    "sleep": ("seconds",),
    "click_at": ("x", "y"),  # the tool of `web`
    **dict.fromkeys(WORDS, ()),
}
"""Each function's parameters, in `pyautogui`'s order."""

Size = tuple[int, int]


@dataclass(frozen=True)
class GuiCall:
    """A function of `pyautogui` with its arguments, or one of `WORDS`."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def code(self) -> str:
        if self.name in WORDS:
            return self.name
        left, written = dict(self.arguments), list[str]()
        for name in SIGNATURES[self.name]:
            if name not in left:
                break
            value = left.pop(name)
            written += map(repr, value) if self.name == "hotkey" and isinstance(value, list) else [repr(value)]
            if name not in ("x", "clicks"):
                break
        module = {"sleep": "time.", "click_at": ""}.get(self.name, "pyautogui.")
        return f"{module}{self.name}({', '.join([*written, *(f'{key}={value!r}' for key, value in left.items())])})"

    def written(self, as_tool_call: bool) -> str:
        return to_json({"name": self.name, "arguments": self.arguments}) if as_tool_call else self.code


def read_calls(action: str) -> list[GuiCall]:
    """Parses code, or one tool call in JSON. For anything else it raises `ValueError`, with words for the agent."""
    if len(action) > MAX_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_CHARACTERS} characters")
    if (written := _json_object(action)) is not None:
        name, arguments = written.get("name"), written.get("arguments", {})
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError('a tool call needs a "name" and "arguments"')
        return [GuiCall("DONE") if name == RESPOND else _bound(name, [], arguments)]
    try:
        statements = ast.parse(action.strip().removeprefix("```python").strip("`").strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError("it is not Python code") from None
    calls = [_call_in(one) for one in statements if not _is_usual_import(one)]
    if not 0 < len(calls) <= MAX_CALLS:
        raise ValueError(f"it must have from 1 to {MAX_CALLS} calls")
    return calls


def points_in(action: str) -> list[tuple[float, float]]:
    """The points that an action clicks or moves to, whether it is code, a tool call or an Android action."""
    if (written := _json_object(action)) is not None:
        found = [] if written.get("name") == "scroll" else [written.get("arguments", written)]
    else:
        found = [call.arguments for call in calls_if_any(action) if call.name != "scroll"]
    return [(one["x"], one["y"]) for one in found if _has_point(one)]


def rescaled(action: str, old: Size, new: Size) -> str:
    """The action, with its points moved from an image of size `old` to the same places in one of size `new`."""

    def moved(arguments: Any) -> Any:
        if not _has_point(arguments):
            return arguments
        # A pixel's centre goes to the pixel that holds it, so that the edges stay inside.
        pairs = zip("xy", old, new, strict=True)
        return {**arguments, **{axis: math.floor((arguments[axis] + 0.5) * to / of) for axis, of, to in pairs}}

    if old == new:
        return action
    if (written := _json_object(action)) is not None:
        changed = written | {"arguments": moved(written["arguments"])} if "arguments" in written else moved(written)
        return action if changed == written else to_json(changed)
    calls = calls_if_any(action)
    changed = [replace(call, arguments=moved(call.arguments)) for call in calls]
    return action if changed == calls else "; ".join(call.code for call in changed)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e9


def _has_point(arguments: Any) -> bool:
    return isinstance(arguments, Mapping) and all(is_number(arguments.get(axis)) for axis in "xy")


def _json_object(action: str) -> dict[str, Any] | None:
    try:
        return value if isinstance(value := json.loads(action), dict) else None
    except (ValueError, RecursionError):
        return None


def calls_if_any(action: str) -> list[GuiCall]:
    try:
        return read_calls(action)
    except ValueError:
        return []


def _is_usual_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import) and all(one.name in ("pyautogui", "time") for one in statement.names)


def _call_in(statement: ast.stmt) -> GuiCall:
    match statement:
        case ast.Expr(ast.Name(word)) if word in WORDS:
            return GuiCall(word)
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(ast.Name("pyautogui" | "time"), name), given, named)):
            try:
                values = [ast.literal_eval(value) for value in given]
                arguments = {str(one.arg): ast.literal_eval(one.value) for one in named}
            except (ValueError, TypeError, RecursionError, MemoryError, OverflowError):
                raise ValueError("arguments must be plain numbers, strings and lists") from None
            return _bound(name, values, arguments)
    raise ValueError("only calls of pyautogui and time.sleep are allowed")


def _bound(name: str, values: list[Any], named: Mapping[str, Any]) -> GuiCall:
    if name not in SIGNATURES:
        raise ValueError(f"there is no function {name[:60]}")
    parameters = SIGNATURES[name]
    if values and isinstance(values[0], list | tuple):
        values = [*values[0], *values[1:]] if parameters[:1] == ("x",) else [list(values[0]), *values[1:]]
    elif values and name == "hotkey":
        values = [values]
    if len(values) > len(parameters) or not set(named) <= set(parameters[len(values) :]):
        raise ValueError(f"{name} takes {', '.join(parameters) or 'no arguments'}")
    return GuiCall(name, {**dict(zip(parameters, values, strict=False)), **named})
