"""Forks: a new run that goes on from another run's checkpoint, with a copy of its history up to there."""

import itertools
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from worldloop.errors import UsageError
from worldloop.recipes.changes import Change, changes_between
from worldloop.recipes.loading import dump_recipe
from worldloop.recipes.schema import Recipe
from worldloop.runs.files import atomically, damaged_file, encode, read_record, write_text
from worldloop.runs.folder import RunFolder

_WEIGHTS = ("model.name", "model.revision", "model.lora", "model.quantization", "model.freeze_vision", "model.nano")
_MADE_FIRST = ("record", "world_model")


def fork(source: Path, recipe: Recipe, run: RunFolder) -> None:
    """Makes `run` a fork of the checkpoint `source`, or of a run's last one. If it is that already, nothing changes."""
    parent, step = checkpoint_named(source, run)
    if run.checkpoints():
        if (held := run.noted("parent", {})).get("step") != step or held["run"] != str(parent.path):
            raise UsageError(f"{run.path} holds a run that is no fork of {source}; choose another --out")
        return
    if file := damaged_file(parent.checkpoint(step)):
        raise UsageError(f"{file} is damaged; fork from another checkpoint")
    changes = _checked_changes(parent, step, recipe)
    run.check_free_for("train")
    if run.path.exists() and any(run.path.iterdir()):
        raise UsageError(f"{run.path} is not empty; give a fork a new folder with --out")
    with branched(parent, step, run, recipe) as new:
        kept = {
            key: value for key, value in read_record(new.marker).items() if key in ("kind", "fixed", "given_models")
        }
        origin = {"run": str(parent.path), "step": step, "changes": list(map(str, changes))}
        write_text(new.marker, encode(kept | {"changes": [], "parent": origin}, indent=2))


def checkpoint_named(source: Path, run: RunFolder | None = None) -> tuple[RunFolder, int]:
    """The run that `source` lies in, and the checkpoint's step. A `run` that was forked from it keeps its step."""
    if not (parent := RunFolder.around(source)):
        raise UsageError(f"{source} is neither a run nor a checkpoint; name one such as runs/a/checkpoints/step-000300")
    steps = {parent.checkpoint(step).name: step for step in parent.checkpoints()}
    held = run.noted("parent", {}) if run else {}
    if held.get("run") == str(parent.path):  # The parent may have gone on since, and pruned that checkpoint.
        steps[parent.checkpoint(held["step"]).name] = last = held["step"]
    else:
        last = max(steps.values(), default=None)
    is_whole = source.resolve() in (parent.path, parent.model)
    if (step := last if is_whole else steps.get(source.resolve().name)) is None:
        fault = f"there is no checkpoint {source}"
        if source.resolve() == parent.initial_folder():
            fault = f"{source} holds only the model that the run began with, and is no checkpoint"
        raise UsageError(f"{fault}; the run has {', '.join(steps) or 'none'}")
    return parent, step


def _checked_changes(parent: RunFolder, step: int, recipe: Recipe) -> list[Change]:
    """What the fork changes. It cannot change what the checkpoint's weights are, or the stages that made them."""
    old, index = parent.recipe(), parent.progress(step).stage
    anew = f"To start a new run from these weights, leave --from out and set model.name={parent.checkpoint(step)}"
    if len(recipe.stages) <= index or recipe.stages[index].kind != old.stages[index].kind:
        stages = ", ".join(stage.name for stage in old.stages[: index + 1])
        raise UsageError(f"a fork's stages must begin as its parent's do, with {stages}.\n{anew}")
    alike = min(len(old.stages), len(recipe.stages))
    changes = changes_between(*(one.model_copy(update={"stages": one.stages[:alike]}) for one in (old, recipe)))
    uncounted = [f"stages.{at}.steps" for at, stage in enumerate(recipe.stages) if stage.passes]
    changes = [change for change in changes if change.key not in uncounted]
    fixed = tuple(f"{key}." for key in (*_WEIGHTS, *(f"stages.{at}" for at in range(index))))
    for change in changes:
        key = change.key.removeprefix("the length of ") + "."
        if key.startswith(fixed) or (key.partition(".")[0] in _MADE_FIRST and not change.allowed):
            raise UsageError(f"{change}, and the checkpoint at step {step} depends on that.\n{anew}")
    now, taken = recipe.stages[index], step - sum(stage.steps for stage in old.stages[:index])
    if not now.passes and now.steps < taken:
        raise UsageError(f"stage {now.name} has taken {taken} steps at the checkpoint, and cannot have {now.steps}")
    return changes + [Change("the length of stages", len(old.stages), len(recipe.stages))] * (
        len(old.stages) != len(recipe.stages)
    )


@contextmanager
def branched(parent: RunFolder, step: int, run: RunFolder, recipe: Recipe) -> Iterator[RunFolder]:
    """Leaves `run` as if it had stopped right after that step, before its evaluations there, once the block ends."""
    later = [parent.checkpoint(one) for one in parent.checkpoints() if one > step]
    own = [parent.summary_file, parent.report_file, parent.model, parent.tensorboard, parent.wandb, parent.versions]
    with atomically(run.path) as partial:
        copy_folder(parent.path, partial, {*later, *own})
        new = RunFolder(partial)
        rows = [row for row in parent.metrics() if row["step"] < step + (row["kind"] == "train")]
        write_text(new.metrics_file, "".join(map(encode, rows)))
        # Stages that are given in passes have their steps counted only in the parent's recipe.
        begun = parent.recipe().stages[: parent.progress(step).stage + 1]
        stages = [
            ours.model_copy(update={"steps": theirs.steps}) if theirs and ours.passes else ours
            for ours, theirs in itertools.zip_longest(recipe.stages, begun)
        ]
        write_text(new.recipe_file, dump_recipe(recipe.model_copy(update={"stages": stages})))
        new.episodes.drop_after(step)
        new.episodes.drop_evaluations(step)
        yield new


def copy_folder(source: Path, target: Path, without: Collection[Path] = ()) -> None:
    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in without or name.startswith(".")]

    shutil.copytree(source, target, ignore=left_out, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    """Weights are never written to again, so that a hard link will do, where the disk has them."""
    try:
        os.link(source, target) if source.endswith(".safetensors") else shutil.copy2(source, target)
    except OSError:
        shutil.copy2(source, target)
