"""From a model's name to something that replies: a server's model, a hub id, a folder, a run or its checkpoint."""

import difflib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from worldloop.errors import UsageError
from worldloop.models.api.model import open_api_model
from worldloop.models.base import Model
from worldloop.recipes.rewards import RewardJudgeSettings
from worldloop.recipes.schema import NANO, MemorySettings, ModelSettings
from worldloop.recipes.sources import ModelSource
from worldloop.rewards.judge import StatementJudge
from worldloop.rollout.play import Actor
from worldloop.rollout.scripted import SCRIPTED
from worldloop.runs.files import damaged_file
from worldloop.runs.folder import RunFolder


@asynccontextmanager
async def open_model(
    source: ModelSource, folder: Path | None, max_context: int | None = None, arguments: ModelSettings | None = None
) -> AsyncIterator[Model]:
    """Opens a model. An API model caches its replies and its count of tokens in the job's `folder`.

    The `processor` and `template` of `arguments` add to those of a model that is loaded here.
    """
    if source.base_url:
        async with open_api_model(source, folder) as model:
            yield model
    else:
        yield await _load(source, max_context, arguments or ModelSettings(name=source.name))


@asynccontextmanager
async def open_actor(
    source: ModelSource, folder: Path | None, max_context: int | None = None, arguments: ModelSettings | None = None
) -> AsyncIterator[Actor]:
    """A model, or else `expert` or `random`."""
    if not source.base_url and source.name in SCRIPTED:
        yield SCRIPTED[source.name]
        return
    if not source.base_url and not Path(source.name).exists():
        for meant in difflib.get_close_matches(source.name.lower(), SCRIPTED, n=1, cutoff=0.8):
            raise UsageError(f'unknown model "{source.name}"; did you mean "{meant}"?')
    async with open_model(source, folder, max_context, arguments) as model:
        yield model


@asynccontextmanager
async def open_statement_judge(
    settings: RewardJudgeSettings | None, folder: Path | None
) -> AsyncIterator[StatementJudge | None]:
    if settings is None:
        yield None
        return
    async with open_model(settings, folder) as model:
        yield StatementJudge(model, settings.max_tokens)


def cache_beside(out: Path) -> Path:
    """Where a job that has no folder of its own keeps an API model's replies."""
    return out.with_name(f"{out.name}.cache")


def run_of(source: ModelSource) -> RunFolder | None:
    """The run that a model's name lies in, checked to have those weights."""
    name = source.name
    run = None if source.base_url or name in SCRIPTED else RunFolder.around(Path(name))
    if run and not run.checkpoints() and not run.model.exists():
        raise UsageError(f"{name} holds no trained model; name a folder in which `worldloop train` has saved one")
    if run and not Path(name).exists():
        kept = ", ".join(run.checkpoint(step).name for step in run.checkpoints())
        raise UsageError(f"there is no {name}; the run's checkpoints are {kept}")
    return run


async def _load(source: ModelSource, max_context: int | None, arguments: ModelSettings) -> Model:
    run = run_of(source)
    if source.name == NANO and run is None:
        raise UsageError("nano has no weights until it is trained; run `worldloop train demo`, and name its folder")
    # Scripted actors and API models need no torch, which is slow to import.
    from worldloop.checkpoints import restore_policy
    from worldloop.inference.loading import load_policy
    from worldloop.inference.parity import local_engine

    recipe = run.recipe() if run else None
    settings = recipe.model if recipe else ModelSettings(name=source.name)
    added = {"processor": settings.processor | arguments.processor, "template": settings.template | arguments.template}
    settings = settings.model_copy(update={"device": source.device, **added})
    # A judge, a teacher or a simulator may share its GPU with a learner, and so must leave the free memory alone.
    memory = (recipe.memory if recipe else MemorySettings()).model_copy(update={"kv_share": 0.0})
    folder, checkpoint = _weights_of(run, Path(source.name)) if run else (None, None)
    if (source_folder := folder or checkpoint) and (file := damaged_file(source_folder)):
        raise UsageError(
            f"{file} is damaged; name another checkpoint, or run the same `worldloop train` to repair the run"
        )
    if run and checkpoint and settings.name == NANO:
        folder = run.initial_model
    policy = await load_policy(settings, memory, folder=folder, max_context=max_context, training=bool(checkpoint))
    if checkpoint:
        restore_policy(checkpoint, policy)
    return local_engine(policy, memory)


def _weights_of(run: RunFolder, named: Path) -> tuple[Path | None, Path | None]:
    """A whole model's folder, or else a checkpoint. An unfinished run stands for its last checkpoint."""
    if named.resolve() != run.path:
        return (None, named) if named.resolve().name.startswith("step-") else (named, None)
    if run.summary_file.exists() and run.model.exists():
        return run.model, None
    return None, run.checkpoint(run.checkpoints()[-1])
