"""The one training loop."""

import asyncio
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Split, Tasks, draw
from worldloop.episode import Ending, Episode
from worldloop.errors import UsageError
from worldloop.evaluation import play_held_out, score_row
from worldloop.models.allocator import uncollected
from worldloop.models.budget import TokenBudget
from worldloop.models.network import Network
from worldloop.models.sampler import Sampler
from worldloop.recipes.schema import Recipe, Stage
from worldloop.rollout.agent import Agent
from worldloop.rollout.payment import Rewards
from worldloop.rollout.play import play
from worldloop.rollout.scripted import Scripted
from worldloop.runs.folder import RunFolder
from worldloop.runs.watcher import Watcher
from worldloop.training.batch import Batch, make_batch, tokenised
from worldloop.training.checkpoints import restore_learner, restore_policy
from worldloop.training.credit import assign_credit
from worldloop.training.health import Health
from worldloop.training.interrupts import Interrupted, cancel_on_signals
from worldloop.training.journal import Journal, reward_row
from worldloop.training.learner import Learner
from worldloop.training.preparation import check_fit, prepare_network
from worldloop.training.summary import baseline_step, stage_ends

log = logging.getLogger(__name__)


def train(recipe: Recipe, out: str | Path, *, watcher: Watcher | None = None) -> dict[str, Any]:
    """Runs a recipe into the folder `out`, or resumes it there, and gives its summary."""
    if not isinstance(recipe, Recipe):
        raise UsageError("train takes a Recipe; get one from worldloop.load_recipe")
    signals: list[int] = []
    try:
        return asyncio.run(_train(recipe, RunFolder(Path(out)), watcher or Watcher(), signals))
    except asyncio.CancelledError:
        raise Interrupted(signals[0]) from None


async def _train(recipe: Recipe, run: RunFolder, watcher: Watcher, signals: list[int]) -> dict[str, Any]:
    started = time.monotonic()
    agent = Agent.from_settings(recipe.agent)
    with cancel_on_signals(signals):
        async with EnvPool() as pool:
            mix = [await Tasks.open(spec, pool) for spec in recipe.env_specs()]
            for tasks in mix:
                await check_fit(recipe, agent, tasks, pool)
            with run.claim("train"):
                run.check_resumable(recipe)
                summary = run.summary()
                if summary and run.model.exists() and run.checkpoints()[-1:] == stage_ends(recipe)[-1:]:
                    log.info("%s is finished; raise the last stage's steps to train it further", run.path)
                    return summary
                network = await prepare_network(recipe, agent, mix, pool, run)
                journal = Journal(recipe, run, watcher, started)
                with uncollected():
                    return await Trainer(recipe, agent, network, mix, pool, journal).train()


class Trainer:
    """A run in progress."""

    def __init__(
        self, recipe: Recipe, agent: Agent, network: Network, mix: Sequence[Tasks], pool: EnvPool, journal: Journal
    ) -> None:
        self.recipe, self.agent, self.network = recipe, agent, network
        self.mix, self.pool, self.journal = mix, pool, journal
        self.sampler = Sampler(network, recipe.memory)
        self.budget = TokenBudget("memory.train_tokens", recipe.memory.train_tokens)
        self.health = Health(recipe.max_failure_share)
        self.rewards = Rewards(recipe.rewards, training=True)
        self.rewards.load_state_dict(journal.progress.rewards or {})

    async def train(self) -> dict[str, Any]:
        journal = self.journal
        if journal.step:
            log.info("resuming from step %d", journal.step)
            restore_policy(journal.run.checkpoint(journal.step), self.network)
        else:
            await self._test()
        for index, end in enumerate(stage_ends(self.recipe)):
            if index >= journal.progress.stage and self.recipe.stages[index].steps:
                await self._run_stage(index, end)
                await self._test()
        return journal.finish(self.network)

    async def _run_stage(self, index: int, end: int) -> None:
        stage, journal = self.recipe.stages[index], self.journal
        start = end - stage.steps
        learner = Learner(self.network, stage, self.budget, self.agent.sampling.temperature)
        if journal.step > start:
            restore_learner(journal.run.checkpoint(journal.step), learner)
        journal.watcher.begin(stage.name, stage.steps, journal.step - start)
        try:
            await self._validate()
            for step in range(journal.step, end):
                began = time.monotonic()
                played = await self._play(stage, step, learner)
                sampled = time.monotonic()
                episodes, batch = await self._make_batch(stage, played, learner)
                metrics = learner.update(batch, step - start)
                metrics |= {"sample_seconds": sampled - began, "learn_seconds": time.monotonic() - sampled}
                metrics |= {"sampler_tokens": self.sampler.engine.computed_tokens}

                journal.advance(index, self.rewards.state_dict())
                journal.log("train", score_row(played) | reward_row(episodes) | metrics)
                validated = await self._validate()
                if validated or journal.step == end or journal.step % self.recipe.logging.checkpoint_every == 0:
                    journal.store("train", episodes)
                    journal.save(learner)
        except (asyncio.CancelledError, UsageError):
            if learner.settled and journal.step > start:
                journal.save(learner)
            raise
        finally:
            journal.watcher.end()

    async def _play(self, stage: Stage, step: int, learner: Learner) -> list[Episode]:
        tasks = await draw(self.mix, self.recipe.seed, step, stage.tasks, stage.group_size)
        lookahead = stage.algorithm is not None and stage.algorithm.has_critic
        with self.sampler.serving(self.network, step, learner.value_head) as model:
            player = model if stage.algorithm else Scripted(stage.expert_share)
            concurrency = self.recipe.memory.concurrency
            episodes = await play(player, tasks, self.agent, self.pool, concurrency=concurrency, lookahead=lookahead)
        self.health.check_failures(episodes)
        self.health.check_format(episodes)
        return episodes

    async def _make_batch(self, stage: Stage, played: list[Episode], learner: Learner) -> tuple[list[Episode], Batch]:
        episodes = [episode for episode in played if episode.ending is not Ending.FAILED]
        if stage.algorithm:
            episodes = await self.rewards.pay(episodes)
            return episodes, assign_credit(episodes, stage.algorithm, learner)
        limit = self.network.context_limit(self.agent.sampling.max_context)
        fitted = [tokenised(episode, self.agent, self.network.chat, limit) for episode in episodes]
        if any(episode.ending is Ending.CONTEXT_LIMIT for episode in fitted):
            self.health.warn("long", f"some demonstrations are longer than {limit} tokens, and lose their last turns")
        if not (fitted := [episode for episode in fitted if episode.turns]):
            raise UsageError(f"no demonstration fits in {limit} tokens; raise agent.max_context")
        return fitted, make_batch(fitted)

    async def _validate(self) -> bool:
        """Scores the validation tasks, if that is due. True if it was."""
        step, settings = self.journal.step, self.recipe.evaluation
        if due := settings.every > 0 and step > 0 and step % settings.every == 0:
            await self._evaluate("validation", "validation", settings.validation_episodes, self.agent)
        return due

    async def _test(self) -> None:
        step, settings = self.journal.step, self.recipe.evaluation
        headline = step in (baseline_step(self.recipe), stage_ends(self.recipe)[-1])
        if step or headline or settings.untrained:
            await self._evaluate("test", "test", settings.episodes, self.agent)
        if headline and settings.greedy:
            await self._evaluate("test_greedy", "test", settings.episodes, self.agent.greedy())

    async def _evaluate(self, kind: str, split: Split, count: int, agent: Agent) -> None:
        journal, concurrency = self.journal, self.recipe.memory.concurrency
        if journal.has(kind):
            return
        with self.sampler.serving(self.network, journal.step) as model:
            episodes = await play_held_out(
                model, self.mix, split, count, agent, self.pool, concurrency, journal.watcher
            )
        self.health.check_failures(episodes)
        journal.store(kind, await Rewards(self.recipe.rewards, training=False).pay(episodes))
        journal.log(kind, score_row(episodes) | {"held_out": all(tasks.held_out for tasks in self.mix)})
