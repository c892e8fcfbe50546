"""What the runs of a sweep have in common is done once: recordings, world models, and all stages before the last.

A run that is branched off an early part ends with the weights that it would have reached alone.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from worldloop.concurrency import run_interruptibly
from worldloop.recipes.changes import code_of, substance_of
from worldloop.recipes.rewards import RewardSettings
from worldloop.recipes.schema import Recipe, Stage
from worldloop.runs.files import atomically
from worldloop.runs.folder import RunFolder
from worldloop.runs.forks import branched, copy_folder
from worldloop.runs.result_cache import key_of
from worldloop.runs.watcher import Watcher
from worldloop.training.loop import run_training
from worldloop.training.setup import ensure_recording

log = logging.getLogger(__name__)


class Stopped(Exception):
    """The watcher has stopped a run, and with it the sweep."""


def early_part(recipe: Recipe) -> Recipe | None:
    """The recipe up to its last stage, without any setting that has had no effect by then."""
    taken = [index for index, stage in enumerate(recipe.stages) if stage.steps]
    if len(taken) < 2:
        return None
    early, late = recipe.stages[: taken[-2] + 1], recipe.stages[taken[-2] + 1 :]
    # Later stages' kinds say where RL starts, and their environments shape nano's vocabulary.
    blanks = [
        Stage(kind=one.kind, name=one.name, envs=one.envs, env_defaults=one.env_defaults, steps=0, lr=1, group_size=2)
        for one in late
    ]
    pays_later = all(one.kind != "rl" for one in early) and any(one.kind == "rl" for one in late)
    rewards = RewardSettings(judge=recipe.rewards.judge) if pays_later else recipe.rewards
    return recipe.model_copy(update={"stages": [*early, *blanks], "rewards": rewards})


@dataclass(frozen=True)
class SharedStages:
    """Trains each early part once, in a run under `folder` named by a digest of it. Processes may share it."""

    folder: Path
    watcher: Watcher

    def train(self, recipe: Recipe, run: RunFolder) -> None:
        if not run.checkpoints():
            self._give_a_start(recipe, run)
        if run_training(recipe, run, self.watcher).get("stopped"):
            raise Stopped

    def _give_a_start(self, recipe: Recipe, run: RunFolder) -> None:
        if early := early_part(recipe):
            _branch(self._finished(early), run, recipe)
            return
        with run.claim("train"):
            if recipe.record:
                with self._place(key_of(recipe.seed, substance_of(recipe, "record") | code_of(recipe))) as source:
                    run_interruptibly(ensure_recording(recipe.record, recipe.seed, source, self.watcher))
                _copy(source.recording.parent, run.recording.parent)
            if recipe.world_model:
                _copy(self._finished(recipe.inner()).path, run.world_model)

    def _finished(self, recipe: Recipe) -> RunFolder:
        untracked = recipe.logging.model_copy(update={"tensorboard": False, "wandb": None})
        with self._place(key_of(substance_of(recipe) | code_of(recipe))) as run:
            if not run.summary():
                self.train(recipe.model_copy(update={"logging": untracked}), run)
        return run

    @contextmanager
    def _place(self, key: str) -> Iterator[RunFolder]:
        """Waits for any other job that is at work there. The system frees the lock if that one dies."""
        (self.folder / key[:12]).mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / f".{key[:12]}.lock"):
            yield RunFolder(self.folder / key[:12])


def _branch(early: RunFolder, run: RunFolder, recipe: Recipe) -> None:
    """Leaves `run` as if it had stopped right after the early part's last step, before its evaluations there."""
    with run.claim("train"):  # which refuses a folder with anything else in it
        step = early.progress().step
    log.info("its first %d steps are the shared ones", step)
    with branched(early, step, run, recipe):
        pass


def _copy(source: Path, target: Path) -> None:
    with atomically(target) as partial:
        copy_folder(source, partial)
