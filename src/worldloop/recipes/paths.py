"""Makes a recipe's paths absolute, so that a run can be resumed and scored from any folder."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from worldloop.envs.loading import anchor
from worldloop.recipes.schema import NANO, Recipe

_NOT_FOLDERS = (NANO, "self", "expert", "random", "replay")
PATH_OPTIONS = {
    "svg": ("folder",),
    "dataset": ("data", "validation", "test", "image_folder"),
    "chats": ("data", "validation", "test", "image_folder"),
    "program": ("tasks", "validation", "test", "score", "function", "folder"),
    "mcp": ("tasks",),
    "swe": ("repo", "tasks"),
    "search": ("folder", "tasks"),
    "web": ("tasks",),
    "desktop": ("tasks",),
    "android": ("tasks",),
    "logs": ("data",),
    "next_observation": ("data",),
    "simulator": ("data", "logs", "rule"),
}
# Each with the environment that it plays by default.
_WRAPPERS = {"simulator": None, "perturbed": "mcp", "simulated_user": "simulator", "program": None}


def anchored(recipe: Recipe, folders: Sequence[Path]) -> Recipe:
    """A path is looked for in `folders`, those of the recipe and of any that it extends, then in the working folder."""
    data = recipe.model_dump()
    _anchor_recipe(data, folders)
    return Recipe.model_validate(data)


def relocated(data: Any, old: Path, new: Path) -> Any:
    """For a run that has moved from `old` to `new`: each path that is gone, and now lies at the same place from it."""
    if isinstance(data, dict):
        return {key: relocated(value, old, new) for key, value in data.items()}
    if isinstance(data, list):
        return [relocated(value, old, new) for value in data]
    if isinstance(data, str) and (found := re.fullmatch(r"(\w+:)?(/.*?)((?<=\.py):\w+)?", data)):
        moved = os.path.normpath(new / os.path.relpath(found[2], old))
        if not os.path.exists(found[2]) and os.path.exists(moved):  # noqa: PTH110
            return f"{found[1] or ''}{moved}{found[3] or ''}"
    return data


def _anchor_recipe(recipe: dict[str, Any], folders: Sequence[Path]) -> None:
    record = recipe["record"]
    _anchor_model(recipe, "model", folders)
    _anchor_model(recipe["rewards"], "judge", folders)
    for own in recipe["rewards"]["own"]:
        own["name"] = anchor(own["name"], folders)
    staged = [env for stage in recipe["stages"] for env in stage["envs"]]
    for env in [*recipe["envs"], *staged, *recipe["evaluation"]["envs"], *([record["env"]] if record else [])]:
        env["name"] = _anchored_env(env["name"], env["options"], folders)
    for stage in recipe["stages"]:
        for part in ("advantage", "filter"):
            if stage["algorithm"] and stage["algorithm"][part]:
                stage["algorithm"][part] = anchor(stage["algorithm"][part], folders)
        stage["loss"] = stage["loss"] and anchor(stage["loss"], folders)
        stage["documents"] = [_found(path, folders) for path in stage["documents"]]
        _anchor_model(stage, "teacher", folders)
    if record:
        _anchor_model(record, "model", folders)
    if recipe["world_model"]:
        _anchor_recipe(recipe["world_model"], folders)


def _anchored_env(name: str, options: dict[str, Any], folders: Sequence[Path]) -> str:
    """Anchors a built-in environment's options in place, and gives its name."""
    for key in (key for key in PATH_OPTIONS.get(name, ()) if isinstance(options.get(key), str)):
        options[key] = anchor(_found(options[key], folders), folders)
    if name in _WRAPPERS and isinstance(inner := options.get("env", _WRAPPERS[name]), str):
        nested = options.get("env_options")
        found = _anchored_env(inner, nested if isinstance(nested, dict) else {}, folders)
        options |= {"env": found} if "env" in options else {}
    for key in ("model", "judge", "user") if name in (*_WRAPPERS, "next_observation") else ():
        _anchor_model(options, key, folders)
        if isinstance(model := options.get(key), dict) and isinstance(model.get("prompts"), str):
            model["prompts"] = _found(model["prompts"], folders)
    if name == "program" and isinstance(command := options.get("command"), list) and not options.get("folder"):
        # It runs in the first of the folders that has a file which it names.
        named = (base for base in folders for word in command if _is_in(base, str(word)))
        options["folder"] = str(next(named, Path.cwd()).resolve())
    if name == "program" and isinstance(options.get("simulator"), dict):
        _anchored_env("simulator", options["simulator"], folders)
    if name == "svg" and isinstance(options.get("scorers"), dict):
        options["scorers"] = {anchor(scorer, folders): weight for scorer, weight in options["scorers"].items()}
    return anchor(name, folders)


def _is_in(folder: Path, word: str) -> bool:
    """Whether a word of a command names a file in the folder, or a Python module there."""
    names = (word, module := word.replace(".", "/"), f"{module}.py") if word[:1] not in ("", "/") else ()
    return any(os.path.exists(folder / name) for name in names if name[0] != "/")  # noqa: PTH110


def _anchor_model(section: dict[str, Any], key: str, folders: Sequence[Path]) -> None:
    model = section.get(key)
    if isinstance(model, dict) and not model.get("base_url"):
        _anchor_model(model, "name", folders)
    elif isinstance(model, str) and model not in _NOT_FOLDERS:
        found = _found(model, folders)
        section[key] = found if found != model and Path(found).is_dir() else model


def _found(name: str, folders: Sequence[Path]) -> str:
    places = [base / Path(name).expanduser() for base in (*folders, Path.cwd())]
    # Unlike Path.exists, it is simply false for a name that is too long.
    return next((str(place.resolve()) for place in places if os.path.exists(place)), name)  # noqa: PTH110
