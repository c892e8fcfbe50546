"""Exports that are imported on first use, so that commands which need no torch start quickly."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(package: str, **submodules: str) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each keyword's name in that submodule of `package`."""

    def find(name: str) -> Any:
        if name not in submodules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{submodules[name]}"), name)

    return find
