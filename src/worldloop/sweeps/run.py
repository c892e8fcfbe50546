"""Runs a grid of recipes into one folder, here or in several processes, and compares them."""

import json
import logging
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from worldloop.concurrency import all_of, run_interruptibly
from worldloop.envs.child_process import Child, ChildDied, Parent
from worldloop.errors import RunError, UsageError
from worldloop.objects import given, pack_objects, receive_objects
from worldloop.recipes.changes import settings_of, unseeded
from worldloop.recipes.from_python import RecipeSource, read_arguments
from worldloop.recipes.schema import Recipe
from worldloop.runs.comparison import arms_of, compare
from worldloop.runs.files import encode, remove, write_text
from worldloop.runs.folder import RunFolder, SweepFolder
from worldloop.runs.notebook import progress_shown
from worldloop.runs.report import write_report
from worldloop.runs.watcher import Watcher, activity
from worldloop.sweeps.grid import Cell, cells_of
from worldloop.sweeps.shared_stages import SharedStages, Stopped
from worldloop.training.distributed.rpc import torchruns_ranks
from worldloop.training.initial_model import with_model
from worldloop.training.preflight import dry_run

log = logging.getLogger(__name__)

Failure = UsageError | RunError


@dataclass(frozen=True)
class SweepRun:
    recipe: Recipe
    run: Path
    shared: Path
    finished: bool

    @property
    def arm(self) -> str:
        return self.run.parent.name

    @property
    def name(self) -> str:
        return f"{self.arm}, seed {self.recipe.seed}"

    def do(self, watcher: Watcher) -> Failure | None:
        """Trains the run, and returns its failure if it has one, so that it does not stop the others."""
        try:
            SharedStages(self.shared, watcher).train(self.recipe, RunFolder(self.run))
        except (UsageError, RunError) as error:
            return error
        return None


def sweep(
    recipe: RecipeSource,
    grid: Sequence[str],
    out: str | Path,
    *,
    seeds: int = 3,
    jobs: int = 1,
    watcher: Watcher | None = None,
    model: Any = None,
    processor: Any = None,
    envs: Any = None,
    rewards: Any = None,
) -> dict[str, Any]:
    """Runs a recipe with each combination of some settings and several seeds, or resumes that.

    Args:
        recipe: As for `train`.
        grid: Each setting with its values, as `key=a,b,c`.
        out: The sweep's folder.
        seeds: Runs of each combination, from the recipe's seed on.
        jobs: Runs at a time, each in a process of its own.
        watcher: Is told of the progress.
        model: As for `train`, as are `processor`, `envs` and `rewards`. A loaded model is left as it is.

    Returns:
        The comparison of all the runs in `out`, those of earlier sweeps included.

    Example:
        arms = worldloop.sweep("demo", ["stages.rl.lr=1e-4,3e-4"], "runs/lr", seeds=2)["arms"]
    """
    if torchruns_ranks()[1] > 1:
        raise UsageError("a sweep does not run under torchrun; set cluster.learners in its place")
    if jobs < 1:
        raise UsageError(f"jobs must be 1 or more, not {jobs}")
    raw, objects = read_arguments(recipe, envs, rewards)
    cells = cells_of(with_model(raw, objects, model, processor), grid, seeds)
    with given(objects), progress_shown(watcher) as shown:
        return _sweep(cells, SweepFolder(Path(out)), jobs, shown)


def _sweep(cells: Sequence[Cell], folder: SweepFolder, jobs: int, watcher: Watcher) -> dict[str, Any]:
    plan(cells, folder)  # before anything is written
    with folder.claim("sweep"):
        planned = _jobs_for(cells, folder)
        folder.note_arms([job.arm for job in planned])
        if todo := [job for job in planned if not job.finished]:
            remove(folder.summary_file)
        log.info("%d of the sweep's %d runs are still to do", len(todo), len(cells))
        failures = _do_all(todo, min(jobs, len(todo)), watcher)
        summary = compare(arms_of(folder.runs()))
        if summary["arms"]:
            write_report([folder], folder.report_file)
            write_text(folder.summary_file, encode(summary, indent=2))
    for name, error in failures.items():
        kind = UsageError if isinstance(error, UsageError) else RunError
        raise kind(
            f"{len(failures)} of {len(cells)} runs failed, and the same command tries them again. {name}: {error}"
        )
    return summary


def plan(cells: Sequence[Cell], folder: SweepFolder) -> list[SweepRun]:
    """Checks the folder, and each arm that has runs left as `train --dry-run` does. Writes nothing."""
    folder.check_free_for("sweep")
    jobs = _jobs_for(cells, folder)
    for arm, job in {job.arm: job for job in jobs if not job.finished}.items():
        try:
            dry_run(job.recipe)
        except UsageError as error:
            raise UsageError(f"{arm}: {error}") from None
    return jobs


def _jobs_for(cells: Sequence[Cell], folder: SweepFolder) -> list[SweepRun]:
    """A recipe that the folder has already, under any name, is not run a second time, and a new seed joins its arm."""
    present = [(run.recipe(), run) for run in folder.runs() if run.recipe_file.exists()]
    arms = {_but_for_seeds(recipe): run.path.parent.name for recipe, run in present}
    jobs = []
    for cell in cells:
        own = next((run for recipe, run in present if settings_of(recipe) == settings_of(cell.recipe)), None)
        run = own or folder.run(arms.get(_but_for_seeds(cell.recipe), cell.arm), cell.recipe.seed)
        run.check_resumable(cell.recipe)
        jobs.append(SweepRun(cell.recipe, run.path, folder.shared, finished=bool(own and own.summary())))
    return jobs


def _but_for_seeds(recipe: Recipe) -> str:
    return json.dumps(unseeded(settings_of(recipe)), sort_keys=True)


def _do_all(todo: Sequence[SweepRun], processes: int, watcher: Watcher) -> dict[str, Failure]:
    failures: dict[str, Failure] = {}

    def finish(job: SweepRun, failure: Failure | None) -> None:
        if failure:
            failures[job.name] = failure
            log.warning("%s failed: %s", job.name, failure)
        else:
            log.info("%s is finished", job.name)
        watcher.advance()

    with activity(watcher, "runs", len(todo)), suppress(Stopped):
        if processes > 1:
            run_interruptibly(_in_children(todo, processes, finish))
        else:
            for job in todo:
                log.info("%s", job.name)
                finish(job, job.do(watcher))
    return failures


async def _in_children(
    todo: Sequence[SweepRun], count: int, finish: Callable[[SweepRun, Failure | None], None]
) -> None:
    waiting, threads = iter(todo), max(torch.get_num_threads() // count, 1)

    async def work() -> None:
        child = await Child.start(__name__)
        try:
            for job in waiting:
                child = child if child.alive else await Child.start(__name__)
                log.info("%s has begun", job.name)
                request = job, threads, pack_objects(job.recipe.model_dump())
                try:
                    finish(job, pickle.loads(await child.ask(pickle.dumps(request))))
                except ChildDied as death:
                    finish(job, RunError(f"its process {death}"))
        finally:
            await child.stop()

    await all_of([work() for _ in range(count)])


def main() -> None:
    """A child's life."""
    parent = Parent()
    while request := parent.receive():
        job, threads, objects = pickle.loads(request)
        receive_objects(objects)
        torch.set_num_threads(threads)
        logging.basicConfig(format=f"warning: {job.name}: %(message)s", force=True)
        parent.answer(pickle.dumps(job.do(Watcher())))
