"""The training loop, and `train`, which starts it in this process, under `torchrun`, or on Ray."""

import asyncio
import logging
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from worldloop.concurrency import Interrupted, run_interruptibly, signals_ignored
from worldloop.envs.pool import EnvPool
from worldloop.errors import BudgetSpent, UsageError
from worldloop.evaluation.held_out import check_rows
from worldloop.inference.vllm_process import check_can_start
from worldloop.models.cpu import uncollected
from worldloop.objects import given
from worldloop.recipes.from_python import RecipeSource, read_arguments
from worldloop.recipes.schema import Recipe
from worldloop.rewards.compose import Rewards
from worldloop.runs.agent_file import AgentFile
from worldloop.runs.folder import RunFolder
from worldloop.runs.forks import fork
from worldloop.runs.notebook import progress_shown, shown_as_run
from worldloop.runs.watcher import Watcher, take_requests
from worldloop.training.distributed.ray_cluster import connected
from worldloop.training.distributed.rpc import Ranks, join_torchrun, torchruns_ranks
from worldloop.training.evaluator import Evaluator
from worldloop.training.initial_model import keep_given_model, update_given_model, with_model
from worldloop.training.preflight import STAGE_KINDS, check_parts, open_checked_tasks
from worldloop.training.run_logger import RunLogger, stage_ends
from worldloop.training.setup import ensure_initial_model, ensure_recording, fix_choices, open_processes
from worldloop.training.stage import RunContext, TrainingStage
from worldloop.training.task_mix import count_steps

log = logging.getLogger(__name__)


async def run_stage(stage: TrainingStage, evaluator: Evaluator) -> bool:
    """Takes the steps that a stage has left: collect, make the batch, update, log. False if the watcher stopped it."""
    recipe, learner, logger = stage.context.recipe, stage.context.learner, stage.context.logger
    every, last_step = recipe.evaluation.every, stage_ends(recipe)[-1]

    def validation_is_due() -> bool:
        return every > 0 and logger.step > 0 and (logger.step % every == 0 or logger.step == last_step)

    settings = stage.settings
    if logger.run.fixed().head_lr == "policy":
        settings = settings.model_copy(update={"critic_lr": settings.critic_lr or settings.lr})
    learner.begin_stage(settings, stage.objective)
    if logger.step > stage.start:
        stage.restore(logger.run.checkpoint(logger.step))
    logger.watcher.begin(stage.settings.name, stage.settings.steps, logger.step - stage.start)
    try:
        if validation_is_due():
            await evaluator.validate()
        for step in range(logger.step, stage.end):
            began = time.monotonic()
            episodes = await stage.collect(step)
            logger.health.check_step(episodes)
            sampled = time.monotonic()
            batch = stage.make_batch(episodes, step)
            metrics = learner.update(batch, step - stage.start) if batch else {}
            metrics |= {"sample_seconds": sampled - began, "learn_seconds": time.monotonic() - sampled}
            metrics |= stage.rollouts.metrics(step, on_workers=recipe.cluster.workers > 0)
            logger.log_step(stage.index, episodes, metrics, stage.context.rewards.state_dict())

            if validation_is_due():
                await evaluator.validate()
            requests, is_due = take_requests(logger.watcher), logger.step % recipe.logging.checkpoint_every == 0
            if requests or is_due or validation_is_due() or logger.step == stage.end:
                logger.store("train", stage.examples(episodes, batch))
                logger.save(stage.save)
            if "stop" in requests and logger.step < last_step:
                return False
        return True
    except (asyncio.CancelledError, UsageError, BudgetSpent):
        if learner.can_save and logger.step > stage.start:
            logger.save(stage.save)
        raise
    finally:
        logger.watcher.end()


async def run_stages(context: RunContext) -> dict[str, Any]:
    """Runs each stage that is left, with a test before the first and after each. Returns the run's summary."""
    logger, evaluator = context.logger, Evaluator(context.collector, context.task_mix, context.logger)
    if logger.step:
        log.info("resuming from step %d", logger.step)
        if logger.run.noted("parent", {}).get("step") == stage_ends(context.recipe)[-1]:
            log.warning("the fork has no steps left to take; raise the last stage's steps, or add a stage")
    else:
        for later in [stage for stage in context.recipe.stages if stage.steps][1:]:
            await STAGE_KINDS[later.kind].check_with_model(context, later)
        await evaluator.test()
    for index, settings in enumerate(context.recipe.stages):
        if index >= logger.progress.stage and settings.steps:
            if logger.step < stage_ends(context.recipe)[index] and "stop" in take_requests(logger.watcher):
                return logger.stop()  # It was asked for during a test.
            kind = STAGE_KINDS[settings.kind]
            async with kind.open_actor(context, settings) as actor:
                if not await run_stage(kind(context, index, actor), evaluator):
                    return logger.stop()
            await evaluator.test()
    return logger.finish(context.learner.gather_weights(logger.step))


async def run_recipe(recipe: Recipe, run: RunFolder, watcher: Watcher, ranks: Ranks | None) -> dict[str, Any]:
    """Checks a recipe, opens all that it needs, and runs it. The ranks after the first only follow its commands."""
    if ranks and ranks.rank:
        from worldloop.training.distributed.learner_group import follow

        await follow(ranks)
        return {}
    started = time.monotonic()
    check_parts(recipe, ranks.size if ranks else 1)
    check_can_start(recipe)
    if recipe.record or recipe.world_model:
        with run.claim("train"):
            run.set_aside_damaged()
            run.check_resumable(recipe)
            if recipe.record and not run.model.exists():
                await ensure_recording(recipe.record, recipe.seed, run, watcher)
            if recipe.world_model and not run.checkpoints() and not run.model.exists():
                inner = await run_recipe(recipe.inner(), RunFolder(run.world_model), watcher, ranks)
                if inner.get("stopped"):
                    return inner | {"steps": 0, "best_step": None}
    async with EnvPool(run.path) as pool:
        task_mix = await open_checked_tasks(recipe, pool)
        recipe = await count_steps(recipe, task_mix)
        with run.claim("train"):
            run.set_aside_damaged()
            run.check_resumable(recipe, counted=True)
            used = {tasks.spec.label: tasks for tasks in (*task_mix.trained, *task_mix.scored)}
            tables = {label: tasks.content_digest for label, tasks in used.items() if tasks.content_digest}
            run.check_tasks({label: tasks.fingerprint for label, tasks in used.items()}, tables)
            keep_given_model(recipe, run)
            summary = run.summary()
            if summary and run.model.exists() and summary["steps"] == stage_ends(recipe)[-1]:
                log.info("%s is finished; raise the last stage's steps to train it further", run.path)
                return summary
            fix_choices(recipe, run)
            await ensure_initial_model(recipe, task_mix, run)
            (await AgentFile.of(recipe, task_mix.mix, pool)).save(run.path)
            async with open_processes(recipe, run, task_mix, ranks) as collector:
                for tasks in used.values() if not run.checkpoints() else ():
                    await check_rows(tasks, collector.local_worker.agent, pool, collector.learner.policy)
                with RunLogger(recipe, run, watcher, started) as logger, uncollected():
                    rewards = Rewards(recipe.rewards, training=True, judge=collector.local_worker.agent.judge)
                    rewards.load_state_dict(logger.progress.rewards or {})
                    return await run_stages(RunContext(recipe, task_mix, collector, collector.learner, rewards, logger))


def train(
    recipe: RecipeSource,
    out: str | Path,
    *,
    watcher: Watcher | None = None,
    model: Any = None,
    processor: Any = None,
    envs: Any = None,
    rewards: Any = None,
    from_checkpoint: str | Path | None = None,
) -> dict[str, Any]:
    """Runs a recipe, or resumes it.

    Args:
        recipe: A `Recipe`, a dictionary, a built-in recipe's name or a YAML file. Objects may stand for names.
        out: The run's folder. If it holds an unfinished run of this recipe, that goes on from its last checkpoint.
        watcher: Is told of the progress and of each row of metrics, and can stop the run or have it save.
        model: A name, or a loaded transformers or peft model, which gets the trained weights at the end.
        processor: A loaded model's processor or tokenizer.
        envs: In place of the recipe's: names, `Env` classes, functions that make an `Env`, or `datasets.Dataset`s.
        rewards: In place of the recipe's: functions of an episode, functions in TRL's form, or `Reward`s.
        from_checkpoint: Makes `out` a fork, which goes on from another run's checkpoint with this recipe.

    Returns:
        The summary, as in `summary.json`. If the watcher stopped the run, only `stopped`, `steps` and `best_step`.
        Under `torchrun` every rank calls this, and all but the first get `{}`.

    Example:
        summary = worldloop.train(worldloop.load_recipe("demo", ["seed=1"]), "runs/demo")
    """
    objects: dict[str, Any] = {}
    if not isinstance(recipe, Recipe) or any(part is not None for part in (model, processor, envs, rewards)):
        raw, objects = read_arguments(recipe, envs, rewards)
        recipe = with_model(raw, objects, model, processor).validated()
    run, is_first = RunFolder(Path(out)), not torchruns_ranks()[0]
    with given(objects), progress_shown(watcher) as shown:
        if from_checkpoint and is_first:
            check_parts(recipe)
            fork(Path(from_checkpoint), recipe, run)
        try:
            summary = run_training(recipe, run, shown)
        except Interrupted:
            update_given_model(recipe, run)
            raise
        if is_first:
            update_given_model(recipe, run)
    return shown_as_run(summary, run.path) if run.recipe_file.exists() else summary


def run_training(recipe: Recipe, run: RunFolder, watcher: Watcher) -> dict[str, Any]:
    """Runs a recipe in the processes that it asks for."""
    ranks = join_torchrun(recipe)
    if ranks and ranks.rank:
        with signals_ignored():  # The first rank decides when to stop, and needs the others to save.
            return asyncio.run(run_recipe(recipe, run, watcher, ranks))
    with ranks or nullcontext(), connected(recipe) if recipe.cluster.uses_ray else nullcontext():
        if recipe.cluster.learners:
            from worldloop.training.distributed.ray_learners import on_ray

            return run_interruptibly(on_ray(run_recipe, recipe, run, watcher))
        return run_interruptibly(run_recipe(recipe, run, watcher, ranks))
