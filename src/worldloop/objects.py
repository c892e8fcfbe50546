"""Python objects that stand in a recipe in place of names.

A recipe is data, so it holds such an object's name, as `object:Label`. The objects are kept here while a job runs,
and go to its other processes as pickles.
"""

import hashlib
import inspect
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import cloudpickle

from worldloop.errors import UsageError, first_line

Packed = Mapping[str, bytes | UsageError]
"""Each object's pickle, or the reason why it has none."""

_PREFIX = "object:"
_of_job: ContextVar[Mapping[str, Any]] = ContextVar("objects")
_received: dict[str, bytes | UsageError] = {}
_unpickled: dict[str, Any] = {}


def is_object(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(rf"{_PREFIX}\w+", name) is not None


def add_object(objects: dict[str, Any], value: Any, label: str = "") -> str:
    """Returns the object's name, under which it is now among `objects`."""
    if known := next((name for name, other in objects.items() if other is value), None):
        return known
    inner = value.func if isinstance(value, partial) else value
    label = re.sub(r"\W", "", label or getattr(inner, "__name__", None) or type(inner).__name__)
    names = (_PREFIX + label + f"_{number}" * (number > 1) for number in range(1, len(objects) + 2))
    objects[name := next(name for name in names if name not in objects)] = value
    return name


@contextmanager
def given(objects: Mapping[str, Any]) -> Iterator[None]:
    """Makes the objects known by their names, for the block and the tasks that it starts."""
    token = _of_job.set({**_of_job.get({}), **objects})
    try:
        yield
    finally:
        _of_job.reset(token)


def is_given(name: str) -> bool:
    return name in _of_job.get({}) or name in _received


def object_named(name: str) -> Any:
    if name in _of_job.get({}):
        return _of_job.get()[name]
    if name not in _received:
        raise UsageError(f"{name} stands for an object that was passed from Python; pass it again, in the same place")
    if isinstance(content := _received[name], UsageError):
        raise content
    if name not in _unpickled:
        try:
            _unpickled[name] = pickle.loads(content)
        except Exception as error:
            raise UsageError(f"{name} cannot be rebuilt in another process: {first_line(error)}") from error
    return _unpickled[name]


def with_objects(data: Any) -> Any:
    """Settings with each object in place of its name."""
    if isinstance(data, dict):
        return {key: with_objects(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(with_objects, data))
    return object_named(data) if is_object(data) and is_given(data) else data


def objects_in(data: Any) -> list[str]:
    """The names in some settings that stand for objects which this process has."""
    if isinstance(data, Mapping | list):
        return [name for item in (data.values() if isinstance(data, Mapping) else data) for name in objects_in(item)]
    return [data] if is_object(data) and is_given(data) else []


def pack_objects(data: Any) -> Packed:
    """The objects that some settings name. One that has no pickle is an error only in a process that needs it."""

    def packed(name: str) -> bytes | UsageError:
        try:
            return cloudpickle.dumps(_of_job.get()[name]) if name in _of_job.get({}) else _received[name]
        except Exception as error:
            return UsageError(
                f"{name} cannot be sent to another process: {first_line(error)}. "
                "Open files, locks and connections inside it, or run without workers"
            )

    return {name: packed(name) for name in dict.fromkeys(objects_in(data))}


def receive_objects(packed: Packed) -> None:
    """Makes what another process has packed known to all threads of this one."""
    _received.update(packed)
    _unpickled.clear()


def source_digest(name: str) -> str | None:
    """A digest of a function's or a class's source, if it has any."""
    try:
        return hashlib.sha256(inspect.getsource(object_named(name)).encode()).hexdigest()[:12]
    except (OSError, TypeError):
        return None
