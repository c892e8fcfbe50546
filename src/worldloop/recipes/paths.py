"""Makes a recipe's paths absolute, so that a run can be resumed and scored from any folder."""

from pathlib import Path
from typing import Any

from worldloop.envs.loading import anchor
from worldloop.recipes.schema import NANO, Recipe

_NOT_FOLDERS = (NANO, "self", "expert", "random")


def anchored(recipe: Recipe, folder: Path) -> Recipe:
    """A path is looked for beside the recipe, in `folder`, and then in the working folder."""
    data = recipe.model_dump()
    _anchor_recipe(data, folder)
    return Recipe.model_validate(data)


def _anchor_recipe(recipe: dict[str, Any], folder: Path) -> None:
    record = recipe["record"]
    _anchor_model(recipe, "model", folder)
    _anchor_model(recipe["rewards"], "judge", folder)
    for env in [*recipe["envs"], *recipe["evaluation"]["envs"], *([record["env"]] if record else [])]:
        env["name"] = anchor(env["name"], folder)
        if env["name"] in ("next_observation", "simulator"):
            _anchor_options(env["options"], folder)
        if env["name"] == "svg":
            _anchor_svg(env["options"], folder)
    for stage in recipe["stages"]:
        stage["documents"] = [_found(path, folder) for path in stage["documents"]]
        _anchor_model(stage, "teacher", folder)
    if record:
        _anchor_model(record, "model", folder)
    if recipe["world_model"]:
        _anchor_recipe(recipe["world_model"], folder)


def _anchor_options(options: dict[str, Any], folder: Path) -> None:
    for key, place in (("data", _found), ("env", anchor), ("rule", anchor)):
        if isinstance(options.get(key), str):
            options[key] = place(options[key], folder)
    for key in ("model", "judge"):
        _anchor_model(options, key, folder)
    if isinstance(judge := options.get("judge"), dict) and isinstance(judge.get("prompts"), str):
        judge["prompts"] = _found(judge["prompts"], folder)


def _anchor_svg(options: dict[str, Any], folder: Path) -> None:
    if isinstance(options.get("folder"), str):
        options["folder"] = _found(options["folder"], folder)
    if isinstance(options.get("scorers"), dict):
        options["scorers"] = {anchor(name, folder): weight for name, weight in options["scorers"].items()}


def _anchor_model(section: dict[str, Any], key: str, folder: Path) -> None:
    model = section.get(key)
    if isinstance(model, dict) and not model.get("base_url"):
        _anchor_model(model, "name", folder)
    elif isinstance(model, str) and model not in _NOT_FOLDERS and Path(found := _found(model, folder)).is_dir():
        section[key] = found


def _found(name: str, folder: Path) -> str:
    places = [base / Path(name).expanduser() for base in (folder, Path.cwd())]
    return next((str(place.resolve()) for place in places if place.exists()), name)
