"""Finds an environment's class from its name, its file or its module."""

import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from worldloop.envs.base import Env, Maker
from worldloop.envs.names import ADAPTERS, FORMS, check_address, is_address, split_adapter
from worldloop.envs.options import require_known
from worldloop.errors import UsageError, suggest
from worldloop.objects import is_object, with_objects
from worldloop.plugins import import_named

BUILT_IN: Mapping[str, str] = {
    "frozenlake": "worldloop.envs.frozenlake:FrozenLake",
    "sokoban": "worldloop.envs.sokoban:Sokoban",
    "navigation": "worldloop.envs.navigation.env:Navigation",
    "manipulation": "worldloop.envs.manipulation.env:Manipulation",
    "svg": "worldloop.envs.svg.env:Svg",
    "dataset": "worldloop.envs.qa.dataset:Dataset",
    "chats": "worldloop.envs.chats.env:Chats",
    "program": "worldloop.envs.program.env:Program",
    "shapes": "worldloop.envs.qa.shapes:Shapes",
    "motion": "worldloop.envs.qa.clip_tasks:Motion",
    "beeps": "worldloop.envs.qa.clip_tasks:Beeps",
    "terminal": "worldloop.envs.terminal.env:Terminal",
    "mcp": "worldloop.envs.tools.mcp.env:Mcp",
    "swe": "worldloop.envs.tools.swe.env:Swe",
    "search": "worldloop.envs.tools.search.env:Search",
    "web": "worldloop.envs.tools.web.env:Web",
    "desktop": "worldloop.envs.screens.desktop.env:Desktop",
    "android": "worldloop.envs.screens.android.env:Android",
    "miniwob": "worldloop.envs.screens.miniwob:MiniWob",
    "perturbed": "worldloop.envs.tools.faults:Perturbed",
    "simulated_user": "worldloop.worldmodel.user:SimulatedUser",
    "logs": "worldloop.worldmodel.logged:Logs",
    "next_observation": "worldloop.worldmodel.task:NextObservation",
    "simulator": "worldloop.worldmodel.simulator:Simulator",
}
SUITE = ("sokoban", "frozenlake", "navigation", "manipulation", "svg")


def env_class(name: str, options: Mapping[str, Any]) -> type[Env]:
    """Returns the class for `frozenlake`, `gym:ID` or `file.py:Class`, and checks that it takes `options`."""
    adapter, target = split_adapter(name)
    if adapter:
        return _adapted(adapter, target)
    found = _import_class(BUILT_IN.get(name, name))
    if inspect.getattr_static(found, "prepare") is inspect.getattr_static(Env, "prepare"):  # or else it checks its own
        require_known(name, found, options)
    return found


def _adapted(adapter: str, target: str) -> type[Env]:
    if adapter != "gym" and re.fullmatch(r"[^/]*:\d+/?", target):
        raise UsageError(f"a server's address begins with http:// or https://, as in {adapter}:http://localhost:8000")
    if is_address(target):
        try:
            check_address(target, "a server's address")
        except ValueError as error:
            raise UsageError(str(error)) from None
    if not target or (found := ADAPTERS[adapter].get("server" if is_address(target) else "local")) is None:
        raise UsageError(f"{adapter}:{target} names no environment; write one of {FORMS}")
    return type(adapter, (_import_class(found),), {"target": target})


def anchor(name: str, folders: Sequence[Path] = ()) -> str:
    """Returns `name` with a file's path made absolute: from the first of `folders` that has it, or the working one."""
    adapter, target = split_adapter(name)
    if adapter:
        return f"{adapter}:{anchor(target, folders)}"
    source, _, attribute = name.rpartition(":")
    if not source.endswith(".py"):
        return name
    path = Path(source).expanduser()
    found = next((folder / path for folder in folders if (folder / path).exists()), path)
    return f"{found.resolve()}:{attribute}"


def same_env(one: str, other: str) -> bool:
    """Whether two names may be of one environment, whose file or server has moved."""

    def essence(name: str) -> tuple[str, str]:
        adapter, target = split_adapter(name)
        return adapter, "" if is_address(target) else Path(target).name

    return essence(one) == essence(other)


def source_file(name: str) -> Path | None:
    """Returns the user's file that a name points into, if there is one."""
    source = split_adapter(name)[1].rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def _import_class(name: str) -> type[Env]:
    if is_address(name):
        raise UsageError(f"a server's name begins with its protocol; write one of {FORMS}")
    if name.endswith((".jsonl", ".json", ".csv", ".parquet")):
        raise UsageError(
            f"a file is the option data of dataset or chats, as {{name: chats, options: {{data: {name}}}}}"
        )
    if ":" not in name and not name.endswith(".py"):
        if re.search(r"-v\d+$", name):
            raise UsageError(f'unknown environment "{name}"; did you mean "gym:{name}"?')
        raise UsageError(
            f'unknown environment "{name}", and your own is written file.py:Class; {suggest(name, BUILT_IN)}'
        )
    found = import_named(name, "class", lambda value: _is_env(value) and value is not Env)
    _refuse_gymnasium(found)
    if is_object(name) and callable(found) and not isinstance(found, type):
        return type("Factory", (_Factory,), {"name": name, "make": staticmethod(found)})
    if not _is_env(found) and hasattr(found, "system_prompt"):
        raise UsageError(f"{name} looks like one of VAGEN's environments; name it as vagen:{name}")
    if not _is_env(found):
        raise UsageError(
            f"{name} must be a subclass of worldloop.Env{', or a function that makes one' * is_object(name)}"
        )
    if inspect.isabstract(found):
        raise UsageError(f"{name} must define {' and '.join(sorted(found.__abstractmethods__))}")
    return found


class _Factory(Env):
    """Stands for a function that makes environments. It is only prepared, and has no instances of its own."""

    name: str
    make: Callable[..., Any]

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        try:
            inspect.signature(cls.make).bind(**options)
        except TypeError as error:
            raise UsageError(f"{cls.name} is called with the environment's options: {error}") from None
        made: list[Env] = []

        def checked() -> Env:
            if not isinstance(env := cls.make(**with_objects(dict(options))), Env):
                _refuse_gymnasium(env)
                raise UsageError(f"{cls.name} must return a worldloop.Env, and not {type(env).__name__}")
            if any(env is other for other in made):
                raise UsageError(f"{cls.name} must make a new environment at each call, since episodes run at once")
            made[:] = [env]
            return env

        yield checked


def _refuse_gymnasium(value: object) -> None:
    if not isinstance(value, type) and hasattr(value, "action_space") and hasattr(value, "unwrapped"):
        raise UsageError(
            f"a Gymnasium environment is named by its id, as gym:{getattr(getattr(value, 'spec', None), 'id', 'ID')}"
        )


def _is_env(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Env)
