"""JSON values: the limits on them, and ways to look inside."""

import json
from typing import Any

from pydantic import ValidationError

from worldloop.records.skips import Unusable

MAX_CHARACTERS = 64_000_000
MAX_DEPTH = 100
TOO_LARGE = f"larger than {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"nested deeper than {MAX_DEPTH} levels"

STRING = r'"(?:[^"\\\n]++|\\.)*+"'


def parse(text: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise Unusable(TOO_LARGE)
    try:
        value = json.loads(text)
    except RecursionError:
        raise Unusable(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        line = f"its line {error.lineno}, " if error.lineno > 1 else ""
        raise Unusable("not valid JSON", f"{error.msg.removesuffix(' at')} at {line}column {error.colno}") from None
    except ValueError:
        raise Unusable("not valid JSON", "a number has too many digits") from None
    if _is_too_deep(value):
        raise Unusable(TOO_DEEP)
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for one in level for child in (one.values() if isinstance(one, dict) else one))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return False
    return True


def unpacked(value: Any) -> Any:
    """The object or list that a string spells, if it spells one. Logs often hold JSON inside JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return parse(value)
        except Unusable:
            pass
    return value


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def find(value: Any, *paths: str) -> Any:
    """What stands at the first of some dotted paths, such as `choices.0.message`, that leads anywhere."""
    return next((found for path in paths if (found := _follow(value, path)) is not None), None)


def _follow(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    step, dot, rest = path.partition(".")
    if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
        return _follow(value[int(step)], rest) if dot else value[int(step)]
    return _follow(unpacked(value.get(step)), rest) if dot and isinstance(value, dict) else None


def first_fault(failure: ValidationError) -> str:
    """The field and the fault, as in "turns.0.action: Field required"."""
    error = failure.errors()[0]
    return f"{'.'.join(map(str, error['loc']))}: {error['msg']}"
