"""What comes before the first step: a recording, the model, and the processes of the cluster."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import asdict

import torch

from worldloop.checkpoints import restore_policy
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Tasks, draw
from worldloop.episode import Episode
from worldloop.errors import EnvError, UsageError
from worldloop.inference.loading import load_policy
from worldloop.inference.vllm_process import serve_arguments, serving
from worldloop.models.loading import compute_type, device_kind
from worldloop.models.policy_model import PolicyModel
from worldloop.recipes.schema import NANO, ModelSettings, Recipe, RecordSettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.rollout.scripted import Scripted
from worldloop.runs.files import encode, read_record, remove, write_text
from worldloop.runs.folder import Fixed, RunFolder
from worldloop.runs.watcher import Watcher
from worldloop.training.collector import Collector
from worldloop.training.distributed.rpc import Ranks
from worldloop.training.initial_model import write_initial_model
from worldloop.training.learner import Learner
from worldloop.training.memory_estimate import MemoryEstimate
from worldloop.training.rollout_worker import RolloutBackend, open_rollout_worker
from worldloop.training.task_mix import TaskMix
from worldloop.worldmodel.recording import record_into

log = logging.getLogger(__name__)

_PROGRAM_RUNS = 2
_FOR_SAMPLING = ("packed_weights", "episode_cache", "decode_kernel")
_UNCLAIMED_SHARE = 0.1  # of a GPU's memory: CUDA's own in two processes, and what vLLM takes beyond its share


async def ensure_recording(settings: RecordSettings, seed: int, run: RunFolder, watcher: Watcher) -> None:
    """Records the trajectories that a recipe asks for. A run that has a checkpoint keeps its recording."""
    made_with = {"seed": seed, "settings": settings.model_dump(mode="json")}
    recorded = run.recording.exists() and run.recording_record.exists()
    if recorded and (run.checkpoints() or made_with.items() <= read_record(run.recording_record).items()):
        return
    remove(run.recording_record)
    recording = await record_into(settings, run.recording, run.path, seed, watcher)
    log.info("recorded %d trajectories, with %d turns", recording.trajectories, recording.turns)
    if recording.errors:
        log.warning("%d episodes failed, and are not recorded: %s", recording.errors, recording.first_error)
    write_text(run.recording_record, encode(asdict(recording) | made_with, indent=2))


async def ensure_initial_model(recipe: Recipe, task_mix: TaskMix, run: RunFolder) -> None:
    if not run.checkpoints():
        agent, pool, count = Agent.from_settings(recipe.agent), task_mix.pool, recipe.model.nano.corpus
        mix = task_mix.trained if recipe.model.name == NANO else ()
        episodes = [episode for tasks in mix for episode in await sample_play(agent, tasks, pool, count)]
        write_initial_model(recipe, run, episodes)


def fix_choices(recipe: Recipe, run: RunFolder) -> None:
    """Records what is `Fixed` for a new run, for its other processes and for when it resumes."""
    kind = device_kind(recipe.model.device)
    if not run.checkpoints():
        run.fix(Fixed("epochs", _type_name(recipe.model, kind), "width"))
    elif (began := run.fixed().dtype) and began != (now := _type_name(_model_settings(recipe, run), kind)):
        log.warning("this run began in %s, for which this CPU has no instructions, and goes on in %s", began, now)


def _type_name(settings: ModelSettings, kind: str) -> str:
    return str(compute_type(settings, kind)).removeprefix("torch.")


def _model_settings(recipe: Recipe, run: RunFolder) -> ModelSettings:
    """The recipe's, with the type that the run began in wherever the device has instructions for it."""
    if recipe.model.dtype not in ("auto", "fastest"):
        return recipe.model
    dtype = {None: "auto", "float32": "float32", "bfloat16": "fastest"}[run.fixed().dtype]
    return recipe.model.model_copy(update={"dtype": dtype})


async def load_initial_policy(recipe: Recipe, run: RunFolder, mapped: bool = False) -> PolicyModel:
    """The model as it was before the first step. The weights of a `mapped` one stay in their files."""
    settings, folder = _model_settings(recipe, run), run.initial_folder()
    if mapped or recipe.cluster.uses_vllm:  # It does not sample, and others read its weights under their own names.
        settings = settings.model_copy(update={"without": [*settings.without, "compact_tower", *_FOR_SAMPLING]})
    return await load_policy(
        settings,
        recipe.memory,
        folder=folder,
        seed=recipe.seed,
        max_context=recipe.agent.max_context,
        scratch=run.path if mapped else None,
    )


async def load_latest_policy(recipe: Recipe, run: RunFolder) -> PolicyModel:
    """The model as the last checkpoint has it."""
    policy = await load_initial_policy(recipe, run)
    for step in run.checkpoints()[-1:]:
        restore_policy(run.checkpoint(step), policy)
    return policy


async def sample_play(agent: Agent, tasks: Tasks, pool: EnvPool, count: int) -> list[Episode]:
    """Training episodes from whichever scripted actors the environment allows."""
    drawn = await draw([tasks], 0, 0, min(count, _PROGRAM_RUNS) if tasks.is_program else count, 1)
    episodes = await play(Scripted(0.5), drawn, agent, pool, concurrency=32)
    if not any(episode.instructions or episode.turns for episode in episodes):
        raise EnvError(episodes[0].error)
    return episodes


@asynccontextmanager
async def open_processes(
    recipe: Recipe, run: RunFolder, task_mix: TaskMix, ranks: Ranks | None
) -> AsyncIterator[Collector]:
    """Starts what `cluster` asks for. All processes load the model at once, and slow imports wait until needed."""
    async with AsyncExitStack() as stack:
        workers = weight_sync = None
        if recipe.cluster.workers:
            from worldloop.training.distributed.ray_workers import RayWorkers

            workers = await stack.enter_async_context(aclosing(RayWorkers(recipe, run)))
        learner: Learner
        if ranks:
            from worldloop.training.distributed import learner_group

            stack.enter_context(learner_group.followers_opened(ranks, recipe, run))
            learner = await learner_group.open_sharded(learner_group.LeadLearner, recipe, run, ranks)
        else:
            learner = Learner(await load_latest_policy(recipe, run), recipe.memory.train_tokens)
        policy = learner.policy
        if recipe.cluster.start_vllm:
            urls = [await stack.enter_async_context(_own_vllm(recipe, run, policy))]
            recipe = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"vllm": urls})})
        local = await stack.enter_async_context(open_rollout_worker(recipe, run, policy, task_mix.pool))
        local.reuse(task_mix.trained)
        backend: RolloutBackend = learner_group.RankRollouts(ranks, local) if ranks else local
        if recipe.cluster.vllm:
            from worldloop.inference.vllm import VllmWeightSync

            weight_sync = await stack.enter_async_context(aclosing(VllmWeightSync(recipe, policy, run.versions)))
            await weight_sync.check(policy)
        if workers:
            backend = await workers.serving(policy)
        yield Collector(backend, local, learner, weight_sync)


@asynccontextmanager
async def _own_vllm(recipe: Recipe, run: RunFolder, policy: PolicyModel) -> AsyncIterator[str]:
    """Runs vLLM in the memory that the learner does not keep between updates, and gives its address."""
    share = 1 - _UNCLAIMED_SHARE
    if policy.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(policy.device)
        to_come = MemoryEstimate(recipe, policy, "cuda", 1).between_updates() - torch.cuda.memory_allocated(
            policy.device
        )
        share = (free - max(to_come, 0)) / total - _UNCLAIMED_SHARE
    if share < _UNCLAIMED_SHARE:
        raise UsageError("the learner leaves no GPU memory for vLLM; use model.lora, or set cluster.start_vllm=false")
    dtype, context = str(policy.dtype).removeprefix("torch."), policy.context_limit(recipe.agent.max_context)
    if folder := run.initial_folder():
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"name": str(folder.resolve())})})
    arguments = serve_arguments(recipe, dtype, context, share, policy.renderer.sees and not policy.images.frozen)
    log.info("starting vLLM, whose log is %s", log_file := run.path / "vllm.log")
    async with serving(recipe, arguments, policy.device.index, log_file) as address:
        yield address
