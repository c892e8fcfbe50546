"""From a model's name to something that replies: a server's model, a hub id, a folder, a run or its checkpoint."""

import difflib
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worldloop.errors import UsageError
from worldloop.models.api.model import open_api_model
from worldloop.models.base import Model
from worldloop.objects import is_object, object_named
from worldloop.recipes.algorithm import AlgorithmSettings
from worldloop.recipes.rewards import RewardJudgeSettings
from worldloop.recipes.schema import NANO, MemorySettings, ModelSettings
from worldloop.recipes.sources import ModelSource
from worldloop.rewards.judge import StatementJudge
from worldloop.rollout.plans import Planner, check_plans
from worldloop.rollout.play import Actor
from worldloop.rollout.scripted import SCRIPTED
from worldloop.runs.agent_file import AgentFile
from worldloop.runs.files import damaged_file
from worldloop.runs.folder import RunFolder
from worldloop.runs.forks import checkpoint_named

if TYPE_CHECKING:
    from worldloop.models.policy_model import PolicyModel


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
        yield await load_model(source, max_context, arguments or ModelSettings(name=source.name))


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


async def load_model(source: ModelSource, max_context: int | None, arguments: ModelSettings) -> Model:
    """Loads a model in this process."""
    run = run_of(source)
    if source.name == NANO and run is None:
        raise UsageError("nano has no weights until it is trained; run `worldloop train demo`, and name its folder")
    # Scripted actors and API models need no torch, which is slow to import.
    from worldloop.checkpoints import restore_policy
    from worldloop.inference.loading import load_policy
    from worldloop.inference.parity import local_engine

    recipe, exported = run.recipe() if run else None, AgentFile.inside(Path(source.name))
    settings = (
        recipe.model if recipe else ModelSettings(name=source.name, template=exported.template if exported else {})
    )
    added = {"processor": settings.processor | arguments.processor, "template": settings.template | arguments.template}
    settings = settings.model_copy(update={"device": source.device, **added})
    # A judge, a teacher or a simulator may share its GPU with a learner, and so must leave the free memory alone.
    memory = (recipe.memory if recipe else MemorySettings()).model_copy(update={"kv_share": 0.0})
    folder, checkpoint = _weights_of(run, Path(source.name)) if run else (None, None)
    with ExitStack() as stack:
        if is_object(source.name):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            settings = _save_given(settings, folder)
        has_parts = bool(checkpoint or (is_object(source.name) and settings.lora))
        policy = await load_policy(settings, memory, folder=folder, max_context=max_context, training=has_parts)
    if checkpoint:
        restore_policy(checkpoint, policy)
    return local_engine(policy, memory)


def check_planner(source: ModelSource, plans: int, choose: str, temperature: float) -> None:
    """Refuses plans that could not be sampled or chosen, before any model is loaded."""
    check_plans(plans, choose, temperature)
    if plans > 1 and not source.base_url and source.name in SCRIPTED:
        raise UsageError(f"{source.name} is no model, and has one plan; leave plans out")
    if plans > 1 and choose == "critic":
        _critic_of(source)


async def load_planner(source: ModelSource, model: Any, plans: int, choose: str) -> Planner | None:
    """What chooses among the `plans` replies of `model`, which was opened from `source`."""
    if plans == 1 or choose == "vote":
        return Planner(plans) if plans > 1 else None
    from worldloop.checkpoints import restore_critic
    from worldloop.inference.engine import PolicyVersion
    from worldloop.models.critic import Critic

    checkpoint, algorithm = _critic_of(source)
    if is_separate := algorithm.critic == "model":
        # A run's final model has its adapter merged in, and the second model's own adapter needs the base.
        stored = source.model_copy(update={"name": str(checkpoint)})
        model = await load_model(stored, None, ModelSettings(name=stored.name))
    restore_critic(checkpoint, critic := Critic(model.policy, is_separate))
    if not is_separate:
        await model.load_weights(PolicyVersion(value_head=critic.values))
    return Planner(plans, partial(critic.last_values, max_tokens=model.memory.train_tokens))


def _critic_of(source: ModelSource) -> tuple[Path, AlgorithmSettings]:
    """The checkpoint that holds a model's critic, and the algorithm that trained it."""
    fix = 'or vote, with --choose vote or choose="vote"'
    if not (run := run_of(source)) or not run.checkpoints():
        raise UsageError(f"{source.name} has no critic, which only a run's checkpoints keep; name a run, {fix}")
    checkpoint = run.checkpoint(step := checkpoint_named(Path(source.name))[1])
    stages = run.recipe().stages
    stage, *later = stages[run.progress(step).stage :]
    if not (algorithm := stage.algorithm) or not algorithm.has_critic:
        coming = [one.name for one in later if one.steps and one.algorithm and one.algorithm.has_critic]
        remedy = f"train until stage {coming[0]} has a checkpoint" if coming else "train with bi_level_ppo or ppo"
        if kept := [saved for saved in run.checkpoints() if stages[run.progress(saved).stage].name in coming]:
            remedy = f"name {run.checkpoint(kept[-1])}"
        raise UsageError(f"stage {stage.name} of {source.name} has no critic; {remedy}, {fix}")
    if algorithm.advantage == "turn_gae" and algorithm.turn_value == "first":
        raise UsageError(f"the run's critic values a turn before its plan; train with turn_value=last, {fix}")
    return checkpoint, algorithm


def _save_given(settings: ModelSettings, folder: Path) -> ModelSettings:
    """Writes a model that was passed from Python, so that a copy of it is used, and returns the copy's settings."""
    from worldloop.models.given import GivenModel

    model = found if isinstance(found := object_named(settings.name), GivenModel) else GivenModel.checked(found)
    own = ModelSettings.model_validate(dict(settings) | model.settings(training=False))
    model.save(folder)
    return own


def load_for_saving(path: Path) -> "PolicyModel":
    """A run's or a checkpoint's model, in float32 on the CPU, with no optimisation."""
    import torch

    from worldloop.checkpoints import restore_policy
    from worldloop.models.loading import assemble_policy

    run = run_of(ModelSource(name=str(path)))
    assert run is not None
    (folder, checkpoint), settings, cpu = _weights_of(run, path), run.recipe().model, torch.device("cpu")
    policy = assemble_policy(settings, MemorySettings(), folder, 0, bool(checkpoint), cpu, torch.float32)
    if checkpoint:
        restore_policy(checkpoint, policy)
    return policy


def _weights_of(run: RunFolder, named: Path) -> tuple[Path | None, Path | None]:
    """The model's folder, if it has one, and any checkpoint to lay over it. An unfinished run stands for its last."""
    if named.resolve() == run.path:
        is_finished = run.summary_file.exists() and run.model.exists()
        named = run.model if is_finished else run.checkpoint(run.checkpoints()[-1])
    if file := damaged_file(named):
        raise UsageError(
            f"{file} is damaged; name another checkpoint, or run the same `worldloop train` to repair the run"
        )
    return (run.initial_folder(), named) if named.resolve().name.startswith("step-") else (named, None)
