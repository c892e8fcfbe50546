"""Checks of an environment's options."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from types import UnionType
from typing import Any, TypeVar

from worldloop.errors import UsageError, suggest

Read = TypeVar("Read")
SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
"""Words that are text in YAML 1.2, and that still stand for a boolean where one is expected."""


def as_switch(value: Any) -> Any:
    """The boolean that a word stands for, also inside a mapping. Anything else is returned as it is."""
    if isinstance(value, dict):
        return {key: as_switch(inner) for key, inner in value.items()}
    return SWITCHES.get(value.lower(), value) if isinstance(value, str) else value


def with_switches(taker: Callable[..., object], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with booleans for the words given to arguments whose default or annotation is a boolean."""
    known = inspect.signature(taker).parameters.values()
    switches = {one.name for one in known if isinstance(one.default, bool) or "bool" in str(one.annotation)}
    return {name: as_switch(value) if name in switches else value for name, value in options.items()}


def require(name: str, value: object, low: float, high: float) -> None:
    """Raises `ValueError` for an option outside its range. With whole-number bounds, it must be a whole number."""
    kinds = (int,) if isinstance(low, int) else (int, float)
    if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
        kind = "a whole number" if isinstance(low, int) else "a number"
        raise ValueError(f"{name} must be {kind} from {low} to {high}, not {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} cannot be {value!r}; {suggest(str(value), choices)}")


def require_kind(name: str, value: object, kind: type | UnionType, wording: str) -> None:
    """Raises `ValueError` for an option of the wrong type. None, which leaves it out, is accepted."""
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{name} must be {wording}, not {value!r}")


def read_options(kind: Callable[..., Read], options: Mapping[str, Any]) -> Read:
    require_known("it", kind, options)
    return kind(**with_switches(kind, options))


def require_known(name: str, taker: Callable[..., object], options: Iterable[str]) -> None:
    """Refuses an option for which `taker` has no argument."""
    known = inspect.signature(taker).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in known.values()):
        for option in options:
            outer, _, inner = str(option).partition(".")
            if inner and outer in known:
                raise UsageError(f'{name} has no option "{option}"; write it as {outer}={{{inner}: VALUE}}')
            if option not in known and str(option).partition(":")[0] in known:
                raise UsageError(f'{name} has no option "{option}"; put a space after the colon')
            if option not in known and option in ("timeout", "max_turns", "actions_per_turn", "workers"):
                flag = "--" + option.replace("_", "-")
                raise UsageError(f'{name} has no option "{option}"; in a recipe it stands beside options, or is {flag}')
            if option not in known:
                raise UsageError(f'{name} has no option "{option}"; {suggest(option, known)}')
