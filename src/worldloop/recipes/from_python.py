"""Turns the arguments of a call from Python into a recipe's data, with a name in place of each object."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from worldloop.envs.base import Env
from worldloop.errors import UsageError
from worldloop.objects import add_object
from worldloop.recipes.loading import RawRecipe, read_recipe
from worldloop.recipes.schema import Recipe
from worldloop.recipes.sections import Section
from worldloop.recipes.yaml_reader import MAX_DEPTH

RecipeSource = Recipe | Mapping[str, Any] | str | Path
_CHAT_COLUMNS = ({"messages"}, {"conversations"}, {"conversation"}, {"prompt", "completion"}, {"instruction", "output"})


class _Unnamed(str):
    """The environment of a table for which the caller named none."""


def is_table(value: Any) -> bool:
    datasets = sys.modules.get("datasets")  # A caller that has a table has imported it.
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict") if datasets else ()
    return isinstance(value, tuple(getattr(datasets, kind) for kind in kinds))


def as_data(value: Any, objects: dict[str, Any], key: object = None, depth: int = 0) -> Any:
    """A copy of some settings that holds only what JSON can. Anything else is added to `objects`."""
    if depth > MAX_DEPTH:
        raise UsageError(f"the recipe is nested deeper than {MAX_DEPTH} levels, or holds itself")
    if is_table(value):
        return add_object(objects, value)
    if isinstance(value, Section):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {name: as_data(inner, objects, name, depth + 1) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        items = [env_entry(item) for item in value] if key == "envs" else value
        return [as_data(item, objects, None, depth + 1) for item in items]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    return value if value is None or isinstance(value, str | int | float) else add_object(objects, value)


def env_entry(env: Any) -> Any:
    """One of `envs`, with a table as the `dataset` environment's option."""
    if is_table(env):
        return {"name": _Unnamed("dataset"), "options": {"data": env}}
    if isinstance(env, Mapping) and is_table(env.get("name")):
        return {**env, "name": _Unnamed("dataset"), "options": {"data": env["name"], **env.get("options", {})}}
    if isinstance(env, Env):
        raise UsageError(
            f"episodes run at once, each in an environment of its own; pass the class {type(env).__name__}, "
            "or a function that makes one, and not an instance"
        )
    if isinstance(env, list):
        raise UsageError("rows in a list are no environment; pass datasets.Dataset.from_list(rows)")
    return env


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def rewards_section(rewards: Any) -> Any:
    """A whole section as it is, or one that has only these custom rewards."""
    is_section = isinstance(rewards, Section) or (isinstance(rewards, Mapping) and "name" not in rewards)
    return rewards if is_section else {"custom": as_list(rewards)}


def read_arguments(recipe: RecipeSource, envs: Any, rewards: Any) -> tuple[RawRecipe, dict[str, Any]]:
    """The recipe with those two sections filled or replaced, and its objects by their names."""
    if not isinstance(recipe, Recipe | Mapping | str | os.PathLike):
        raise UsageError(f"a recipe is a Recipe, a dictionary, a name or a path, and not a {type(recipe).__name__}")
    objects: dict[str, Any] = {}
    raw = read_recipe(recipe if isinstance(recipe, str | os.PathLike) else as_data(recipe, objects))
    sections = {} if envs is None else {"envs": as_list(envs)}
    sections |= {} if rewards is None else {"rewards": rewards_section(rewards)}
    data = raw.data | as_data(sections, objects)
    _set_table_defaults(data, objects)
    return replace(
        raw, data=data, lines={k: v for k, v in raw.lines.items() if k[:1] and k[0] not in sections}
    ), objects


def table_options(options: Mapping[str, Any], has_custom_rewards: bool, strategy: str | None) -> dict[str, Any]:
    """With custom rewards only those count, and by default a table's prompts are shown as they are, as in TRL."""
    is_verbatim = strategy in (None, "raw") and not options.get("instructions")
    return {"check": "none", "verbatim": is_verbatim, **options} if has_custom_rewards else dict(options)


def _has_chat_columns(table: Any) -> bool:
    first = next(iter(table.values()), None) if isinstance(table, dict) else table
    return any(columns <= {*(getattr(first, "column_names", None) or ())} for columns in _CHAT_COLUMNS)


def _set_table_defaults(data: dict[str, Any], objects: Mapping[str, Any]) -> None:
    """Says how tables from Python are played, where the recipe does not. What is malformed is left to validation."""

    def inside(section: Any, key: str) -> Any:
        return section.get(key) if isinstance(section, dict) else None

    def tables_in(section: Any) -> list[dict[str, Any]]:
        envs = envs if isinstance(envs := inside(section, "envs"), list) else []
        return [env for env in envs if is_table(objects.get(str(inside(inside(env, "options"), "data"))))]

    is_custom = bool(inside(data.get("rewards"), "custom") or inside(data.get("rewards"), "own"))
    strategy, stages = inside(data.get("agent"), "strategy"), as_list(data.get("stages"))
    for section, users in (
        (data, [one for one in stages if not inside(one, "envs")]),
        *((one, [one]) for one in stages),
    ):
        is_supervised = all(inside(one, "kind") == "sft" and not inside(one, "teacher") for one in users)
        for table in (one for one in tables_in(section) if isinstance(one.get("name"), _Unnamed)):
            holds_chats = users and is_supervised and _has_chat_columns(objects[table["options"]["data"]])
            table["name"] = "chats" if holds_chats else "dataset"
    for table in (table for section in (data, data.get("evaluation"), *stages) for table in tables_in(section)):
        if table.get("name") == "dataset":
            table["options"] = table_options(table["options"], is_custom, strategy)
    asked = [table for table in tables_in(data) if table.get("name") != "chats"]
    if asked and asked == data["envs"] and isinstance(data.setdefault("agent", {}), dict):
        data["agent"].setdefault("strategy", "raw" if is_custom else "free_think")
