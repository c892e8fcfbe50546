"""Checks a recipe against its files and environments before training. `train --dry-run` does only this."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from worldloop.algorithms.losses import custom_loss
from worldloop.concurrency import run_blocking
from worldloop.envs.loading import BUILT_IN, env_class
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Tasks, draw
from worldloop.episode import Ending, Episode, Reply, State, Turn
from worldloop.errors import UsageError, suggest
from worldloop.evaluation.held_out import check_rows
from worldloop.lazy import import_extra
from worldloop.models.loading import device_kind, load_on_meta
from worldloop.models.policy_model import PolicyModel
from worldloop.models.renderer import processor_errors
from worldloop.reasoning.states.text import TextState
from worldloop.recipes.loading import with_overrides
from worldloop.recipes.rewards import RewardSettings
from worldloop.recipes.schema import NANO, Recipe, Stage
from worldloop.rewards.compose import Rewards
from worldloop.rewards.custom import CustomReward, batch_arguments
from worldloop.rollout.agent import Agent
from worldloop.runs.trackers import check_trackers
from worldloop.training.distributed.ray_cluster import needs_of
from worldloop.training.distributed.rpc import torchruns_ranks
from worldloop.training.initial_model import outline_folder
from worldloop.training.memory_estimate import USABLE_SHARE, Lengths, MemoryEstimate, settings_that_fit
from worldloop.training.optimizers import optimizer_class
from worldloop.training.rl import RlStage
from worldloop.training.setup import sample_play
from worldloop.training.sft import SftStage
from worldloop.training.stage import TrainingStage
from worldloop.training.task_mix import TaskMix, count_steps, open_task_mix

log = logging.getLogger(__name__)

STAGE_KINDS: dict[str, type[TrainingStage]] = {"rl": RlStage, "sft": SftStage, "cpt": SftStage}
_PROBED_TASKS = 200
_PLAYED_EPISODES = 4


def dry_run(recipe: Recipe, ranks: int | None = None, gpu_memory: float | None = None) -> dict[str, Any]:
    """Checks a recipe and estimates its memory in bytes, with no weights read and nothing written.

    `ranks` are those that `torchrun` would start. Under it, all but the first return nothing. With `gpu_memory`, in
    GiB, the estimate is for a GPU, and says whether the recipe fits there or else which settings would.
    """
    cluster, (rank, started) = recipe.cluster, torchruns_ranks()
    if rank:
        return {}
    if ranks := ranks or (started if started > 1 else None):
        cluster.check_torchrun(ranks)
    if (kind := device_kind(recipe.model.device)) not in ("cpu", "cuda", "mps"):
        raise UsageError(f'there is no device "{recipe.model.device}"; use auto, cpu or cuda')
    if gpu_memory:
        recipe, kind = with_overrides(recipe, ["model.device=cuda"]), "cuda"
    check_parts(recipe, learners := ranks or cluster.learners or 1)
    inner = dry_run(recipe.inner(), ranks, gpu_memory) if recipe.world_model else None
    with tempfile.TemporaryDirectory() as scratch:
        has_table, episodes = run_blocking(_check_environments(recipe, Path(scratch)))
        folder = outline_folder(recipe, episodes, Path(scratch))
        policy = load_on_meta(recipe.model, recipe.memory, folder)
        if has_table and recipe.model.name != NANO:
            run_blocking(_check_tables(recipe, Path(scratch), policy))
        with processor_errors():
            lengths = Lengths.of(episodes, Agent.from_settings(recipe.agent), policy)
        lengths = lengths if lengths.sequence else Lengths(recipe.agent.max_context or 0)
        estimate = MemoryEstimate(recipe, policy, kind, learners, lengths)
        verdict = {"verdict": _verdict(estimate, gpu_memory, folder)} if gpu_memory else {}
    return {
        "device": kind,
        "dtype": str(policy.dtype).removeprefix("torch."),
        "parameters": sum(parameter.numel() for parameter in policy.model.parameters()),
        "trained_parameters": sum(parameter.numel() for parameter in policy.trainable().values()),
        "learners": estimate.ranks,
        "workers": cluster.workers,
        "ray": needs_of(recipe, {"GPU": 1} if kind == "cuda" else {}) if cluster.uses_ray else None,
        "episodes_played": len(episodes),
        "longest_sequence": estimate.longest,
        "loading": estimate.loading,
        "memory": _by_role(estimate),
        **verdict,
    } | ({"world_model": inner} if inner else {})


def _by_role(estimate: MemoryEstimate) -> dict[str, dict[str, int]]:
    devices = {"learner": estimate.learner(), "worker": estimate.worker()}
    return {role: parts | {"total": sum(parts.values())} for role, parts in devices.items() if parts}


def _verdict(estimate: MemoryEstimate, gibibytes: float, folder: Path | None) -> dict[str, Any]:
    usable, policies = int(gibibytes * 2**30 * USABLE_SHARE), {}

    def needed(recipe: Recipe) -> int:
        if (key := (str(recipe.model.lora), recipe.model.freeze_vision)) not in policies:
            policies[key] = load_on_meta(recipe.model.model_copy(update={"processor": {}}), recipe.memory, folder)
        changed = replace(estimate, recipe=recipe, policy=policies[key])
        return max(parts["total"] for parts in _by_role(changed).values())

    recipe = estimate.recipe
    policies[str(recipe.model.lora), recipe.model.freeze_vision] = estimate.policy
    most = needed(recipe)
    verdict = {"gpu_memory": gibibytes, "usable": usable, "needed": most, "fits": most <= usable}
    if verdict["fits"]:
        return verdict | {"settings": []}
    settings = settings_that_fit(recipe, estimate.ranks, estimate.longest, lambda other: needed(other) <= usable)
    return verdict | {"settings": settings}


async def _check_environments(recipe: Recipe, folder: Path) -> tuple[bool, list[Episode]]:
    """Returns whether one is a table, and a few scripted episodes of each.

    Those that may need the run's recording or world model are only looked up.
    """
    if not recipe.record and not recipe.world_model:
        async with EnvPool(folder) as pool:
            await count_steps(recipe, task_mix := await open_checked_tasks(recipe, pool))
            agent = Agent.from_settings(recipe.agent)
            played = [await sample_play(agent, tasks, pool, _PLAYED_EPISODES) for tasks in task_mix.trained]
        has_table = any(tasks.content_digest for tasks in (*task_mix.trained, *task_mix.scored))
        return has_table, [episode for episodes in played for episode in episodes]
    staged = [spec for stage in recipe.stages for spec in recipe.stage_specs(stage)]
    recorded = [recipe.record.env.spec()] if recipe.record else []
    for spec in (*recipe.env_specs(), *recipe.test_specs(), *staged, *recorded):
        env_class(spec.name, spec.options)
    return False, []


async def _check_tables(recipe: Recipe, folder: Path, policy: PolicyModel) -> None:
    async with EnvPool(folder) as pool:
        task_mix = await open_task_mix(recipe, pool)
        for tasks in dict.fromkeys((*task_mix.trained, *task_mix.scored)):
            await check_rows(tasks, Agent.from_settings(recipe.agent), pool, policy)


def check_parts(recipe: Recipe, ranks: int = 1) -> None:
    """Loads all that a recipe names, so that a missing file or extra shows before the first stage."""
    Rewards(recipe.rewards, training=True)
    check_trackers(recipe.logging)
    if recipe.model.quantization:
        import_extra("bitsandbytes", "bitsandbytes")
    for stage in recipe.stages:
        STAGE_KINDS[stage.kind].check(stage)
        if stage.optimizer == "adamw_8bit" and ranks > 1:
            raise UsageError(f"{stage.optimizer} cannot be sharded over ranks, as AdamW's state is; use adamw")
        if stage.optimizer == "whitened_muon" and not recipe.model.lora:
            log.warning("with no model.lora, whitened_muon is AdamW; check the rate of the stage %s", stage.name)
        optimizer_class(stage.optimizer)
        if stage.loss:
            custom_loss(stage.loss)


async def open_checked_tasks(recipe: Recipe, pool: EnvPool) -> TaskMix:
    """Opens the environments, and refuses a recipe that asks one for something that it does not have."""
    task_mix, agent = await open_task_mix(recipe, pool), Agent.from_settings(recipe.agent)
    known = sorted({*BUILT_IN, *(env.name for env in recipe.envs)})
    for name in (name for stage in recipe.stages for name in stage.env_defaults if name not in known):
        log.warning('env_defaults has options for "%s", which is no environment here; %s', name, suggest(name, known))
    for tasks in task_mix.trained:
        stages = [stage for stage, own in zip(recipe.stages, task_mix.by_stage, strict=True) if tasks in own]
        await _check_fit(recipe, stages, agent, tasks, pool)
    for tasks in (*task_mix.scored, *task_mix.chats):
        await tasks.first("test", 1)
        if recipe.evaluation.every:
            await tasks.first("validation", 1)
    for reward in map(CustomReward, recipe.rewards.own):
        if reward.needs_columns:
            reward.check_columns([await _columns_of(tasks, pool) for tasks in task_mix.trained])
    if recipe.rewards.process and not await _has_key_steps(task_mix):
        raise UsageError(
            "rewards.process looks for the reference's key steps, and no task that was tried has any; "
            "give the dataset a column named steps, or set rewards.process=0"
        )
    return task_mix


async def _columns_of(tasks: Tasks, pool: EnvPool) -> set[str]:
    """What the first tasks would give a reward in TRL's form."""
    names: set[str] = set()
    for task in await draw([tasks], 0, 0, _PLAYED_EPISODES, 1):
        async with pool.borrow(task.env) as handle:
            turn = Turn(await handle.reset(task.seed), Reply(""))
            episode = Episode("", 0, (turn,), Ending.TERMINATED, history=tuple(handle.env.history))
            names |= batch_arguments(replace(episode, reference=handle.env.reference)).keys()
    return names


async def _has_key_steps(task_mix: TaskMix) -> bool:
    for task in await draw(task_mix.trained, 0, 0, _PROBED_TASKS, 1):
        async with task_mix.pool.borrow(task.env) as handle:
            await handle.reset(task.seed)
            if handle.env.reference and handle.env.reference.steps:
                return True
    return False


async def _check_fit(recipe: Recipe, stages: Sequence[Stage], agent: Agent, tasks: Tasks, pool: EnvPool) -> None:
    label = tasks.spec.label
    if not tasks.held_out:
        log.warning("%s has no task_key() or splits(), so its scores are not held out", label)
    for stage in (stage for stage in stages if tasks.holds_chats and stage.steps):
        if stage.kind == "rl":
            raise UsageError(
                f"stage {stage.name} is RL, and {label} has replies to imitate but no reward; set its kind to sft, or "
                "give it `envs` of its own, such as a dataset with answers to check"
            )
        if stage.teacher or stage.expert_share < 1:
            raise UsageError(f"{label} has its own replies; remove teacher and expert_share from stage {stage.name}")
    shares = [stage.expert_share for stage in stages if stage.kind == "sft" and stage.steps and not stage.teacher]
    if shares and tasks.is_program:
        raise UsageError("a program has no expert; give the sft stage a teacher, or chats of its own in its envs")
    (task,) = await draw([tasks], recipe.seed, 0, 1, 1)
    async with pool.borrow(tasks.spec) as handle:
        await handle.reset(task.seed)
        agent, state = agent.required_to_use(handle.env.strategy), await handle.state()
        agent.instructions(handle, state)
        if not tasks.holds_chats:  # The recipe's rewards are for its other environments.
            _check_rewards(recipe.rewards, label, state, handle.env.shaped)
        relabels = any(stage.algorithm and stage.algorithm.hindsight for stage in stages)
        if relabels and not agent.can_relabel(handle, state):
            log.warning("hindsight will do nothing in %s; it needs state() and a strategy that thinks in tags", label)
        if state is None and shares and agent.makes_statements:
            raise UsageError(
                f"an sft stage writes true statements for {recipe.agent.strategy}, and {label} has no state(); "
                "define it, or set agent.strategy to free_think or no_think"
            )
        if any(share > 0 for share in shares) and await handle.expert() is None:
            raise UsageError(
                f"an sft stage needs an expert, and {label} has no expert(); set expert_share=0, or define it"
            )
        if any(share < 1 for share in shares) and not handle.env.actions:
            raise UsageError(f"random turns need a list to choose from, and {label} has no `actions`; define them")


def _check_rewards(rewards: RewardSettings, label: str, state: State | None, shaped: bool) -> None:
    rewards_statements = rewards.state or rewards.prediction
    if shaped:
        if rewards_statements or rewards.format:
            log.warning("%s rewards format and reasoning itself, so the recipe's rewards for them are left out", label)
    elif rewards_statements and state is None:
        raise UsageError(
            f"the WorldModeling Reward needs the true state, and {label} has no state(); "
            "define it, or set rewards.state and rewards.prediction to 0"
        )
    elif rewards_statements and isinstance(state, TextState) and rewards.judge is None:
        raise UsageError(
            f"{label} gives its state in words, which no rule can score; "
            "name a model in rewards.judge, or set rewards.state and rewards.prediction to 0"
        )
