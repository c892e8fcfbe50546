"""Parses JSON values within limits, and looks inside them."""

import json
import re
from typing import Any

from pydantic import ValidationError

from worldloop.records.skips import Unusable
from worldloop.text import valid_unicode

MAX_CHARACTERS = 64_000_000
MAX_DEPTH = 100
TOO_LARGE = f"larger than {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"nested deeper than {MAX_DEPTH} levels"

STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse(text: str) -> Any:
    """Returns the value of JSON text, with valid Unicode in its strings, or raises `Unusable`."""
    if len(text) > MAX_CHARACTERS:
        raise Unusable(TOO_LARGE)
    try:
        value = json.loads(valid_unicode(text))
    except RecursionError:
        raise Unusable(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        line = f"its line {error.lineno}, " if error.lineno > 1 else ""
        raise Unusable("not valid JSON", f"{error.msg.removesuffix(' at')} at {line}column {error.colno}") from None
    except ValueError:
        raise Unusable("not valid JSON", "a number has too many digits") from None
    if _is_too_deep(value):
        raise Unusable(TOO_DEEP)
    if _ESCAPED_SURROGATE.search(text):
        return json.loads(valid_unicode(json.dumps(value, ensure_ascii=False)))
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for one in level for child in (one.values() if isinstance(one, dict) else one))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return False
    return True


def unpacked(value: Any) -> Any:
    """Returns the object or list that a string holds as JSON, or else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return parse(value)
        except Unusable:
            pass
    return value


def without_nulls(value: Any) -> Any:
    """Removes the nulls that Arrow gives an object for the keys that only other rows have."""
    if isinstance(value, dict):
        return {str(name): without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def find(value: Any, *paths: str) -> Any:
    """Returns the value at the first of the dotted paths, such as `choices.0.message`, that has one."""
    return next((found for path in paths if (found := _follow(value, path)) is not None), None)


def _follow(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    step, dot, rest = path.partition(".")
    if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
        return _follow(value[int(step)], rest) if dot else value[int(step)]
    return _follow(unpacked(value.get(step)), rest) if dot and isinstance(value, dict) else None


def first_fault(failure: ValidationError) -> str:
    """Returns the first validation error with its field, as in "turns.0.action: Field required"."""
    error = failure.errors()[0]
    return f"{'.'.join(map(str, error['loc']))}: {error['msg']}"
