"""Loads what users name as `file.py:name` or `package.module:name`, and reports their errors by that name."""

import asyncio
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from worldloop.episode import derive_seed
from worldloop.errors import RunError, UsageError, locate, suggest
from worldloop.objects import is_object, object_named


def import_named(name: str, kind: str, fits: Callable[[object], bool], argument: str | None = None) -> Any:
    """Returns what `path/to/file.py:name` or `package.module:name` names, or an object that was passed from Python.

    `fits` picks what to suggest in its place. With `argument`, it must be a function that takes that one argument.
    """
    found = object_named(name) if is_object(name) else _attribute(name, kind, fits)
    if argument:
        require_call(name, found, argument)
    return found


def _attribute(name: str, kind: str, fits: Callable[[object], bool]) -> Any:
    source, _, attribute = name.rpartition(":")
    if name.endswith(".py") or not source:
        raise UsageError(f'"{name}" names no {kind}; write it as {name}:{"ClassName" if kind == "class" else "name"}')
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise UsageError(f"cannot load {name}: there is no file {source}")
    try:
        is_file = source.endswith(".py")
        module = _run_file(Path(source).expanduser().resolve()) if is_file else importlib.import_module(source)
    except BaseException as error:
        if is_interruption(error):
            raise
        raise UsageError(f"cannot load {name}: {locate(error)}") from error
    if (found := getattr(module, attribute, None)) is None:
        others = [key for key, value in vars(module).items() if fits(value)]
        raise UsageError(f'{source} has no {kind} "{attribute}"; {suggest(attribute, others)}')
    return found


def require_call(name: str, function: Any, argument: str, options: Iterable[str] = ()) -> None:
    """Refuses a function that cannot be called with one positional argument and these keyword options."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(argument, **dict.fromkeys(options))
    except TypeError as error:
        call = ", ".join([argument, *(f"{option}=..." for option in options)])
        raise UsageError(f"{name} must be a function that takes ({call}): {error}") from None
    except ValueError:  # Some built-in functions have no signature.
        pass


def is_interruption(error: BaseException) -> bool:
    """Whether the job is being stopped. `sys.exit` or a leaked `CancelledError` in a user's code is only an error."""
    if not isinstance(error, asyncio.CancelledError):
        return isinstance(error, KeyboardInterrupt | GeneratorExit)
    try:
        return bool((task := asyncio.current_task()) and task.cancelling())
    except RuntimeError:  # This thread has no event loop.
        return False


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Reports an error in a user's estimator, reward, filter or loss under its name."""
    try:
        yield
    except (UsageError, RunError):
        raise
    except BaseException as error:
        if is_interruption(error):
            raise
        raise UsageError(f"{name} raised {locate(error)}") from error


@cache
def _run_file(path: Path) -> ModuleType:
    _search_in(path.parent)  # As for a script, the file may import its neighbours.
    spec = importlib.util.spec_from_file_location(f"{_package_of(path)}.worldloop_env_{derive_seed(str(path))}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _package_of(path: Path) -> str:
    """Returns the package for a file's relative imports. Its `__init__.py` runs only if the file imports from it."""
    root = path.parent
    # A folder inside a package needs no __init__.py of its own.
    while outer := next((folder for folder in root.parents[:2] if (folder / "__init__.py").is_file()), None):
        root = outer
    package = ".".join(path.parent.relative_to(root.parent).parts)
    if root.name.isidentifier() and (root / "__init__.py").is_file():
        _search_in(root.parent)
        found = importlib.util.find_spec(root.name)
        if found and found.origin and Path(found.origin).parent.resolve() == root:
            return package
    # The folder cannot be imported by its own name, which another package may have.
    alias = ModuleType(f"worldloop_folder_{derive_seed(str(root.parent))}")
    alias.__path__ = [str(root.parent)]
    return f"{sys.modules.setdefault(alias.__name__, alias).__name__}.{package}"


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
