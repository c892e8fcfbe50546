"""Which environments an evaluation plays, and with what options."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from worldloop.envs.base import EnvSpec
from worldloop.envs.loading import SUITE, anchor, same_env, source_file
from worldloop.errors import UsageError, suggest
from worldloop.recipes.schema import EnvSettings, Recipe, labelled
from worldloop.recipes.validation import validate

log = logging.getLogger(__name__)

TABLES = frozenset({"data", "validation", "test"})
"""The options that name a table."""


def chosen_envs(
    env: str | Sequence[Any], options: Mapping[str, Any], limits: Mapping[str, Any], recipe: Recipe | None
) -> list[EnvSpec]:
    """The environments to evaluate. An option is for all, unless it begins with a label, as `navigation.size` does.

    `limits` are keys of a recipe's `envs`, such as `max_turns`. Those that are None are left as they are.
    """
    given = [env] if isinstance(env, str) else env
    if not given or not all(isinstance(one, str | dict) for one in given):
        raise UsageError("env must be a name such as frozenlake or path/to/file.py:Class, an Env class, or a Dataset")
    names = dict.fromkeys(name for one in given if isinstance(one, str) for name in _names_in(one))
    entries = [*({"name": name} for name in names), *(one for one in given if isinstance(one, dict))]
    limits = {key: value for key, value in limits.items() if value is not None}
    settings = [validate(EnvSettings, entry | limits, lambda _: "env") for entry in entries]
    specs = []
    for entry, spec in zip(
        entries, labelled([one.model_copy(update={"name": anchor(one.name)}) for one in settings]), strict=True
    ):
        trained = _as_trained(spec, entry["name"], recipe)
        # A table of its own takes the place of all the run's.
        kept = {key: value for key, value in trained.options.items() if not (key in TABLES and "data" in spec.options)}
        own = {key: getattr(spec, key) for key in entry if key not in ("name", "options")}
        specs.append(replace(trained, options={**kept, **spec.options}, **own))
    labels = [spec.label for spec in specs]
    for key in options:
        if (label := key.rpartition(".")[0]) and label not in labels:
            inner = f"{label}={{{key.rpartition('.')[2]}: VALUE}}"
            raise UsageError(
                f"the option {key} is for no environment here; {suggest(label, labels)}\n"
                f"A key inside an option is set as {inner}"
            )
    return [replace(spec, options={**spec.options, **_own(options, spec.label)}, **limits) for spec in specs]


def _names_in(name: str) -> Sequence[str]:
    file = source_file(name)
    pieces = [name] if file and file.is_file() else [piece.strip() for piece in name.split(",")]
    return [one for piece in pieces for one in (SUITE if piece == "suite" else [piece])]


def _own(options: Mapping[str, Any], label: str) -> dict[str, Any]:
    shared = {key: value for key, value in options.items() if "." not in key}
    return shared | {key.rpartition(".")[2]: value for key, value in options.items() if key.rpartition(".")[0] == label}


def _as_trained(spec: EnvSpec, name: str, recipe: Recipe | None) -> EnvSpec:
    """The run's own settings for that environment, which is found by its name or its label."""
    if recipe is None:
        return spec
    known = list({one.label: one for one in [*recipe.env_specs(), *recipe.test_specs()]}.values())
    own = [one for one in known if one.label == name] or [one for one in known if one.name == spec.name]
    own = own or [replace(one, name=spec.name) for one in known if same_env(one.name, name)]
    if len(own) > 1:
        raise UsageError(f"the run has {name} several times; choose from {', '.join(one.label for one in own)}")
    if not own:
        log.warning("the run was not trained on %s, so none of the run's options apply to it", name)
    return own[0] if own else spec
