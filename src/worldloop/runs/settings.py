"""The settings that runs were trained with, and those in which they differ."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from worldloop.envs.loading import BUILT_IN, env_class
from worldloop.errors import UsageError
from worldloop.recipes.changes import settings_of, unseeded
from worldloop.recipes.paths import relocated
from worldloop.recipes.schema import Recipe
from worldloop.recipes.validation import validate
from worldloop.recipes.yaml_reader import read_yaml
from worldloop.runs.files import read_record
from worldloop.runs.folder import RunFolder

# A stage's own environments are left out, since they take their options from the recipe's.
_ENV_OPTION = re.compile(r"((?:world_model\.)?(?:(?:evaluation\.)?envs\.\d+|record\.env))\.options\.(\w+)")


def stored_recipe(run: RunFolder) -> Recipe:
    """A run's recipe. Unlike `load_recipe`, this never takes a name for a path in the working folder."""
    source = str(run.recipe_file)
    data = read_yaml(run.recipe_file.read_bytes(), source).data
    if began_in := read_record(run.marker).get("path"):
        data = relocated(data, Path(began_in), run.path.resolve())
    return validate(Recipe, data, lambda _: source)


def differing_settings(recipes: Sequence[Recipe]) -> list[dict[str, Any]]:
    """Each recipe's values of the settings that differ, defaults included. It lacks the keys that it does not have.

    Two presets differ in their name alone, and not again in each of their parts.
    """
    given = [unseeded(settings_of(recipe)) for recipe in recipes]
    keys = dict.fromkeys(key for own in given for key in own)
    # An empty section, such as `lora: null`, is covered by the keys that another recipe has inside it.
    leaves = [key for key in keys if _differs(key, given) and not _is_empty_section(key, given)]
    full = [_with_defaults(recipe, own, leaves) for recipe, own in zip(recipes, given, strict=True)]
    return [{key: own[key] for key in leaves if key in own and _differs(key, full)} for own in full]


def _differs(key: str, settings: Sequence[Mapping[str, Any]]) -> bool:
    return any((key in own, own.get(key)) != (key in settings[0], settings[0].get(key)) for own in settings)


def _is_empty_section(key: str, settings: Sequence[Mapping[str, Any]]) -> bool:
    is_empty = all(own.get(key) in (None, [], {}) for own in settings)
    return is_empty and any(other.startswith(f"{key}.") for own in settings for other in own)


def _with_defaults(recipe: Recipe, given: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Adds the presets' parts, the steps that passes came to, and built-in environments' defaults for `keys`."""
    full = dict(given)
    for prefix, own in (("", recipe), ("world_model.", recipe.world_model)):
        for stage in own.stages if own else ():
            parts = stage.algorithm.model_dump(mode="json") if stage.algorithm else {}
            full |= {f"{prefix}stages.{stage.name}.algorithm.{name}": value for name, value in parts.items()}
            full[f"{prefix}stages.{stage.name}.steps"] = stage.steps
    for key in keys:
        if key not in full and (option := _ENV_OPTION.fullmatch(key)):
            defaults = _default_options(str(full.get(f"{option[1]}.name")))
            full |= {key: defaults[option[2]]} if option[2] in defaults else {}
    return full


def _default_options(name: str) -> dict[str, Any]:
    """Viewing a run must not run a user's code or load torch, so only the classes in `envs` are asked."""
    with suppress(UsageError, ImportError):
        if BUILT_IN.get(name, "").startswith("worldloop.envs."):
            parameters = inspect.signature(env_class(name, {})).parameters.values()
            return {one.name: one.default for one in parameters if isinstance(one.default, str | int | float | None)}
    return {}
