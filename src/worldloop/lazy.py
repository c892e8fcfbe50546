"""Imports on first use, so that commands which need no torch start quickly, and extras stay optional."""

import re
import shlex
from collections.abc import Callable
from importlib import import_module
from typing import Any

from worldloop.errors import UsageError


def lazy_exports(package: str, **submodules: str) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each keyword's name in that submodule of `package`."""

    def find(name: str) -> Any:
        if name not in submodules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{submodules[name]}"), name)

    return find


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UsageError(f"{module} is not installed; run: pip install {shlex.join(_packages_of(extra))}") from None


def _packages_of(extra: str) -> list[str]:
    """By their own names, so that the command works however worldloop was installed, and from any folder."""
    from importlib.metadata import PackageNotFoundError, requires  # slow to import

    try:
        marked = [requirement.partition(";") for requirement in requires("worldloop") or ()]
    except PackageNotFoundError:  # a checkout that is only on the path
        marked = []
    return [name.strip() for name, _, marker in marked if extra in re.split("['\"]", marker)] or [f".[{extra}]"]
