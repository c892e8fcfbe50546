"""The folders of runs and sweeps: what is in them, who may write to them, and how a run is resumed."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from worldloop.episode import LOSS
from worldloop.errors import UsageError
from worldloop.recipes.changes import changes_between, code_of, substance_of
from worldloop.recipes.loading import dump_recipe, load_recipe
from worldloop.recipes.schema import Recipe
from worldloop.rollout.scores import CUSTOM_REWARD
from worldloop.runs.episodes import EpisodeStore
from worldloop.runs.files import PARTIAL, damaged_file, delete, encode, read_lines, read_record, remove, write_text

log = logging.getLogger(__name__)


_CONTENTS = (
    "recipe.yaml",
    "metrics.jsonl",
    "summary.json",
    "episodes",
    "checkpoints",
    "model",
    "worldloop_agent.json",
    "report.html",
    "recording",
    "versions",
    "finished.jsonl",
    "arms",
    "shared",
    "world_model",
    "comparisons.jsonl",
)


@dataclass(frozen=True)
class Progress:
    """Where a checkpoint stands. `stage` is the index of the stage whose optimiser it holds."""

    step: int = 0
    stage: int = 0
    seconds: float = 0.0
    rewards: dict[str, Any] | None = None


@dataclass(frozen=True)
class Fixed:
    """What is chosen when a run begins, and kept when it resumes. The defaults are for a run that did not record it.

    `draw` is how a finite environment's tasks are drawn, and `dtype` the type that the model computes in.
    `head_lr` is what a value head's default learning rate follows: the policy's rate, or the model's width.
    """

    draw: Literal["replacement", "epochs"] = "replacement"
    dtype: str | None = None
    head_lr: Literal["policy", "width"] = "policy"


class RunFolder:
    """The paths in a run's folder, and the checks that guard it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker = path / "run.json"
        self.recipe_file = path / "recipe.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.summary_file = path / "summary.json"
        self.report_file = path / "report.html"
        self.comparisons_file = path / "comparisons.jsonl"
        self.finished_file = path / "finished.jsonl"
        self.model = path / "model"
        self.initial_model = path / "checkpoints" / "initial"
        self.recording = path / "recording" / "trajectories.jsonl"
        self.recording_record = path / "recording" / "recording.json"
        self.world_model = path / "world_model"
        self.versions = path / "versions"
        self.tensorboard = path / "tensorboard"
        self.wandb = path / "wandb"
        self.episodes = EpisodeStore(path / "episodes")

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run that `path` is, or whose model or checkpoint it is."""
        path = path.resolve()
        roots = [path, *([path.parent] if path.name == "model" else [])]
        roots += [path.parent.parent] if path.parent.name == "checkpoints" else []
        return next((run for run in map(cls, roots) if run.marker.is_file()), None)

    def check_free_for(self, kind: str, names: Sequence[str] = ()) -> None:
        """Refuses a folder that is another command's, or a user's with any of a run's files or of `names` in it."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file; give --out a folder")
        if self.marker.exists():
            if (held := read_record(self.marker)["kind"]) != kind:
                raise UsageError(f"{self.path} holds the results of `worldloop {held}`; choose another --out")
        elif clash := [name for name in (*_CONTENTS, *names) if (self.path / name).exists()]:
            raise UsageError(f"{self.path} is not a run folder, and its {clash[0]} would be lost; choose another --out")

    @contextmanager
    def claim(self, kind: str, names: Sequence[str] = ()) -> Iterator[None]:
        """Holds the folder for the command `kind`. The system frees the lock if the process dies."""
        self.check_free_for(kind, names)
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(f"another run is using {self.path}; wait for it, or choose another --out") from None
        except OSError as error:
            raise UsageError(f"cannot use {self.path}: {error.strerror}; choose another --out") from None
        try:
            for leftover in [*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"*/{PARTIAL}*")]:
                delete(leftover)
            if not self.marker.exists():
                write_text(self.marker, encode({"kind": kind, "changes": []}, indent=2))
            yield
        finally:
            lock.release()

    def check_visible(self, viewer: str) -> None:
        """Checks that another process of the run, perhaps on another machine, can see the folder."""
        if not self.marker.is_file():
            raise UsageError(f"{viewer} cannot see {self.path}; put --out on a disk that all machines share")

    def recipe(self) -> Recipe:
        return load_recipe(self.recipe_file)

    def code(self) -> dict[str, str]:
        """Digests of the user's Python files, as they were when the run began."""
        return dict(read_record(self.marker).get("code", {}))

    def fixed(self) -> Fixed:
        return Fixed(**read_record(self.marker).get("fixed", {}))

    def fix(self, choices: Fixed) -> None:
        self.note(fixed=asdict(choices))

    def note(self, **fields: Any) -> None:
        """Adds to `run.json`."""
        write_text(self.marker, encode(read_record(self.marker) | fields, indent=2))

    def noted(self, name: str, default: Any) -> Any:
        return read_record(self.marker).get(name, default) if self.marker.is_file() else default

    def initial_folder(self) -> Path | None:
        """Where the model that the run began with is, if not under its own name."""
        return self.initial_model if self.initial_model.exists() else None

    def tables(self) -> dict[str, str]:
        """Digests of the content of the run's tables, by their environments' labels."""
        return dict(read_record(self.marker).get("tables", {}))

    def set_aside_damaged(self) -> None:
        """Renames a damaged model or last checkpoint, so that the run goes on from the last whole checkpoint."""
        steps, damaged = self.checkpoints(), {}
        while steps and (file := damaged_file(self.checkpoint(steps[-1]))):
            damaged[self.checkpoint(steps.pop())] = file
        if steps and (file := damaged_file(self.initial_model)):
            raise UsageError(f"{file} is damaged, and every checkpoint needs it; restore it, or choose another --out")
        if file := damaged_file(self.model):
            damaged[self.model] = file
        if damaged and not steps and (self.model in damaged or not self.model.exists()):
            raise UsageError(
                f"{next(iter(damaged.values()))} is damaged, and {self.path} has no whole checkpoint; "
                "restore it, or choose another --out"
            )
        for folder, file in damaged.items():
            remove(aside := folder.with_name(f"damaged-{folder.name}"))
            log.warning("%s is damaged, so its folder is set aside as %s", file, folder.rename(aside))

    def check_resumable(self, recipe: Recipe, counted: bool = False) -> None:
        """Refuses a recipe that would make this another run. Before anything has been saved, any will do.

        The length of a stage that is given in passes is checked only once its steps have been `counted`.
        """
        if not self.checkpoints():
            is_known = counted or not any(stage.passes for stage in recipe.stages)
            if (
                is_known
                and self.model.exists()
                and not (self.summary() and substance_of(self.recipe()) == substance_of(recipe))
            ):
                raise UsageError(
                    f"{self.path} has a trained model, and no checkpoint to go on from; choose another --out"
                )
            return
        old, progress = self.recipe(), self.progress()
        if refused := [change for change in changes_between(old, recipe) if not change.allowed_in(progress.stage)]:
            more = f", and {len(refused) - 3} more" if len(refused) > 3 else ""
            raise UsageError(
                f"{self.path} holds a run with other settings: {'; '.join(map(str, refused[:3]))}{more}.\n"
                "Step counts, memory, logging, the device, the cluster, time-outs, endpoints, token budgets and how "
                "often to validate may change. Choose another --out for a new run, "
                f"with --from {self.path} for a fork of this one, or train {self.recipe_file} to go on with it."
            )
        taken = progress.step
        for index, (before, now) in enumerate(zip(old.stages[: progress.stage + 1], recipe.stages, strict=False)):
            if (
                (counted or not now.passes)
                and now.steps != before.steps
                and (index < progress.stage or now.steps < taken)
            ):
                done = f"has taken {taken} steps" if index == progress.stage else f"ended after {before.steps} steps"
                raise UsageError(f"stage {now.name} in {self.path} {done}, and cannot have {now.steps}")
            taken -= before.steps

    def check_tasks(self, fingerprints: Mapping[str, str | None], tables: Mapping[str, str]) -> None:
        """Refuses to go on with other splits or other table content than the run began with."""
        record, now = read_record(self.marker), {"tasks": fingerprints, "tables": tables}
        is_new_fork = "parent" in record and "tasks" not in record
        if is_new_fork or (not self.checkpoints() and not self.model.exists()):
            self.note(**now)
        elif changed := [
            name for key in now for name, old in record.get(key, {}).items() if now[key].get(name, old) != old
        ]:
            raise UsageError(
                f"the tasks of {changed[0]} have changed since the run in {self.path} began. Put its data back, "
                f"or start a new run from its weights, with model.name={self.model} and another --out"
            )

    def begin(self, recipe: Recipe) -> None:
        """Records the recipe and any changes to it, and drops what was logged after the last checkpoint."""
        step = self.progress().step if self.checkpoints() else -1
        record, code = read_record(self.marker), code_of(recipe)
        if self.checkpoints():
            record["changes"] += [{"step": step, **asdict(change)} for change in changes_between(self.recipe(), recipe)]
            for name in (name for name, digest in self.code().items() if code.get(name, digest) != digest):
                log.warning("%s has been edited since the run in %s began", name, self.path)
            code |= self.code()
        write_text(self.marker, encode(record | {"code": code, "path": str(self.path.resolve())}, indent=2))
        write_text(self.recipe_file, dump_recipe(recipe))
        write_text(self.metrics_file, "".join(encode(row) for row in self.metrics() if row["step"] <= step))
        self.episodes.drop_after(step)
        self.episodes.folder.mkdir(exist_ok=True)

    def metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.metrics_file)

    def summary(self) -> dict[str, Any] | None:
        return read_record(self.summary_file) if self.summary_file.exists() else None

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> list[int]:
        """The steps that have one, in order."""
        numbers = [path.name.removeprefix("step-") for path in self.path.glob("checkpoints/step-*")]
        return sorted(int(number) for number in numbers if number.isdecimal())

    def progress(self, step: int | None = None) -> Progress:
        """The progress at a step's checkpoint, or else at the last one."""
        step = max(self.checkpoints(), default=None) if step is None else step
        return Progress() if step is None else Progress(**read_record(self.checkpoint(step) / "progress.json"))

    def best_step(self) -> int | None:
        """The kept checkpoint with the best validation score, or total reward if the recipe has a reward of its own.

        Where the score is a loss, the best is the lowest.
        """
        kept = self.checkpoints()
        rows = [row for row in self.metrics() if row["kind"] == "validation" and row["step"] in kept]
        if rows and all(row.get("metric") == LOSS and LOSS in row for row in rows):
            return max((-row[LOSS], row["step"]) for row in rows)[1]
        custom = [row for row in rows if CUSTOM_REWARD in row["measures"]]
        ranks = ((row["reward" if custom else "score"], row["mean_reward"], row["step"]) for row in custom or rows)
        return max(ranks, default=(None,))[-1]

    def prune_checkpoints(self, keep: int) -> None:
        best = self.best_step()
        for step in self.checkpoints()[:-keep]:
            if step != best:
                remove(self.checkpoint(step))


class SweepFolder(RunFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.shared = path / "shared"

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.path / "arms" / arm / f"seed-{seed}")

    def note_arms(self, arms: Sequence[str]) -> None:
        """Keeps the order in which they were first asked for."""
        self.note(arms=[*dict.fromkeys([*self.noted("arms", ()), *arms])])

    def runs(self) -> list[RunFolder]:
        arms = read_record(self.marker).get("arms", ()) if self.marker.is_file() else ()
        return [run for arm in arms for run in _runs_below(self.path / "arms" / arm)]


def runs_in(folder: Path) -> list[RunFolder]:
    """The run that a folder is, or those of a sweep, or those right inside it, as in one arm of a sweep."""
    if found := _found_in(folder):
        return found
    if RunFolder(folder).marker.is_file():
        raise UsageError(f"no run of the sweep in {folder} has begun")
    raise UsageError(f"{folder} is not a run folder, and has none inside; name one that was given to --out")


def _found_in(folder: Path) -> list[RunFolder]:
    own = RunFolder(folder)
    if not own.marker.is_file():
        return [run for inner in _runs_below(folder) for run in _found_in(inner.path)]
    return SweepFolder(folder).runs() if read_record(own.marker)["kind"] == "sweep" else [own]


def _runs_below(folder: Path) -> list[RunFolder]:
    return [RunFolder(marker.parent) for marker in sorted(folder.glob("[!.]*/run.json"))]
