"""The model that a run starts from, where that is neither on the hub nor in a model's folder.

It is then written to the run's own folder: nano, another run's checkpoint, or a model that was passed from Python.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from worldloop.checkpoints import POLICY_FILE, load_tensors
from worldloop.episode import Episode, Observation
from worldloop.errors import UsageError
from worldloop.model_loader import load_for_saving, run_of
from worldloop.models.given import GivenModel
from worldloop.models.loading import load_on_meta, save_merged
from worldloop.models.nano import build_nano
from worldloop.objects import add_object, is_given, is_object, object_named
from worldloop.reasoning.tool_calls import write_calls, written
from worldloop.recipes.loading import RawRecipe
from worldloop.recipes.schema import NANO, Recipe
from worldloop.recipes.sources import ModelSource
from worldloop.runs.files import atomically, remove, write_checksums
from worldloop.runs.folder import RunFolder


def with_model(raw: RawRecipe, objects: dict[str, Any], model: Any, processor: Any) -> RawRecipe:
    """The recipe with the arguments `model` and `processor`. A loaded model is checked, and added to `objects`."""
    section = model if isinstance(model, Mapping) else raw.data.get("model") or {}
    section = dict(section) if isinstance(section, Mapping) else {"name": section}
    name = section.get("name") if model is None or isinstance(model, Mapping) else model
    name = objects.pop(name, name) if isinstance(name, str) else name
    if isinstance(processor, Mapping):
        section["processor"], processor = dict(processor), None
    if name is None or isinstance(name, str | Path):
        if processor is not None:
            raise UsageError("a loaded processor goes with a loaded model; for a model's name, set model.processor")
        section |= {"name": str(name)} if name else {}
    else:
        own = GivenModel.checked(name, processor)
        settings = own.settings()
        if section.get("lora") and not settings["lora"]:
            raise UsageError(
                "worldloop adds no adapter to your model, and merges none into it; "
                "pass peft.get_peft_model(model, peft.LoraConfig(...)), or set model.lora to None"
            )
        section |= settings | {"name": add_object(objects, own, type(own.base).__name__), "revision": None}
    return replace(raw, data=raw.data | {"model": section})


def given_model(recipe: Recipe) -> GivenModel | None:
    return object_named(name) if is_object(name := recipe.model.name) and is_given(name) else None


def _parent(recipe: Recipe) -> RunFolder | None:
    """The run whose checkpoint the recipe names as its model. A finished run's `model` is a model's folder."""
    path = Path(recipe.model.name)
    if recipe.model.name == NANO or is_object(recipe.model.name) or (path / "config.json").exists():
        return None
    return run_of(ModelSource(name=recipe.model.name))


def keep_given_model(recipe: Recipe, run: RunFolder) -> None:
    """Writes a model that was passed from Python to a new run, or checks that it is the one of a run that goes on."""
    if not is_object(recipe.model.name):
        return
    if (model := given_model(recipe)) is None:
        if not run.initial_model.exists():
            object_named(recipe.model.name)  # which says what is missing
    elif not run.checkpoints():
        with atomically(run.initial_model) as partial:
            model.save(partial)
            write_checksums(partial)
        run.note(given_models=[model.digest()])
    elif model.digest() not in run.noted("given_models", ()):
        parent = run.noted("parent", {}).get("run")
        raise UsageError(
            f"the model has other weights than the run in {parent or run.path} began with or left in it; pass that "
            f"model, or {'leave from_checkpoint out and ' * bool(parent)}choose another folder for a new run"
        )


def update_given_model(recipe: Recipe, run: RunFolder) -> None:
    """Copies the last checkpoint's weights into the model that was passed from Python."""
    if (model := given_model(recipe)) and (steps := run.checkpoints()):
        known = run.noted("given_models", ())
        if model.digest() in known:
            model.take_weights(load_tensors(run.checkpoint(steps[-1]) / POLICY_FILE))
            run.note(given_models=[*dict.fromkeys([*known, model.digest()])])


def write_initial_model(recipe: Recipe, run: RunFolder, episodes: Sequence[Episode]) -> None:
    """For a run with no checkpoint. nano's vocabulary comes from the `episodes`."""
    if is_object(recipe.model.name):
        return
    remove(run.initial_model)  # An earlier try may have had another model.
    if recipe.model.name == NANO or _parent(recipe):
        with atomically(run.initial_model) as partial:
            if recipe.model.name == NANO:
                build_nano(partial, corpus_of(episodes), recipe.model.nano, recipe.seed)
            else:
                save_merged(load_for_saving(Path(recipe.model.name)), partial)
            write_checksums(partial)


def outline_folder(recipe: Recipe, episodes: Sequence[Episode], scratch: Path) -> Path | None:
    """For a dry run: a folder with the model's configuration and processor, if its name is not enough."""
    folder = scratch / "model"
    if recipe.model.name == NANO:
        build_nano(folder, corpus_of(episodes), recipe.model.nano, recipe.seed)
    elif is_object(recipe.model.name):
        object_named(recipe.model.name).save(folder, weights=False)
    elif parent := _parent(recipe):
        theirs = parent.recipe()
        policy = load_on_meta(theirs.model, theirs.memory, parent.initial_folder())
        GivenModel(policy.model, policy.renderer.processor).save(folder, weights=False)
    return folder if folder.exists() else None


def corpus_of(episodes: Sequence[Episode]) -> list[Observation]:
    """All that was seen and written, for nano's vocabulary."""
    return [content for episode in episodes for content in _contents(episode)]


def _contents(episode: Episode) -> list[Observation]:
    if episode.chat:
        texts = [*map(json.dumps, episode.tools), *(write_calls(message.calls) for message in episode.chat.messages)]
        return [*map(Observation, texts), *(message.content for message in episode.chat.messages)]
    texts = [episode.instructions, *map(json.dumps, episode.tools), *(written(turn.reply) for turn in episode.turns)]
    seen = [
        *(message.content for message in episode.history),
        *(turn.observation for turn in episode.turns),
        episode.last_observation,
    ]
    return [*map(Observation, texts), *filter(None, seen)]
