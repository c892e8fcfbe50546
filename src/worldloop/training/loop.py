"""The one training loop."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Split, Tasks, draw
from worldloop.episode import Ending, Episode
from worldloop.errors import EnvError, UsageError
from worldloop.evaluation import play_held_out, score_row
from worldloop.models.budget import TokenBudget
from worldloop.models.loading import export
from worldloop.models.network import Network
from worldloop.models.sampler import Sampler
from worldloop.recipes.schema import Recipe, Stage
from worldloop.rollout.agent import Agent
from worldloop.rollout.payment import Rewards
from worldloop.rollout.play import play
from worldloop.rollout.scripted import Scripted
from worldloop.runs.files import atomically, encode, remove, write_text
from worldloop.runs.folder import RunFolder
from worldloop.runs.report import write_report
from worldloop.runs.watcher import Watcher
from worldloop.training.batch import Batch, make_batch, tokenised
from worldloop.training.checkpoints import restore_learner, restore_policy, save_checkpoint
from worldloop.training.credit import assign_credit
from worldloop.training.interrupts import Interrupted, cancel_on_signals
from worldloop.training.learner import Learner
from worldloop.training.preparation import check_fit, prepare_network
from worldloop.training.summary import baseline_step, stage_ends, summarise

log = logging.getLogger(__name__)

_FEW_WELL_FORMED = 0.05


def train(recipe: Recipe, out: str | Path, *, watcher: Watcher | None = None) -> dict[str, Any]:
    """Runs a recipe into the folder `out`, or resumes it there, and gives its summary."""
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
                if summary and summary["steps"] == stage_ends(recipe)[-1] and run.model.exists():
                    log.info("%s is finished; raise the last stage's steps to train it further", run.path)
                    return summary
                network = await prepare_network(recipe, agent, mix, pool, run)
                run.begin(recipe)
                remove(run.summary_file)
                return await Trainer(recipe, agent, network, mix, pool, run, watcher, started).train()


class Trainer:
    """A run in progress. `progress` always describes the weights after a whole step."""

    def __init__(
        self,
        recipe: Recipe,
        agent: Agent,
        network: Network,
        mix: Sequence[Tasks],
        pool: EnvPool,
        run: RunFolder,
        watcher: Watcher,
        started: float,
    ) -> None:
        self.recipe, self.agent, self.network, self.mix, self.pool = recipe, agent, network, mix, pool
        self.run, self.watcher = run, watcher
        self.progress = run.progress()
        self.sampler = Sampler(network, recipe.memory)
        self.budget = TokenBudget("memory.train_tokens", recipe.memory.train_tokens)
        self.rewards = Rewards(recipe.rewards, training=True)
        self.rewards.load_state_dict(self.progress.rewards or {})
        self._started = started - self.progress.seconds
        self._scored = {(row["step"], row["kind"]) for row in run.metrics()}
        self._warned: set[str] = set()

    async def train(self) -> dict[str, Any]:
        if self.progress.step:
            log.info("resuming from step %d", self.progress.step)
            restore_policy(self.run.checkpoint(self.progress.step), self.network)
        else:
            await self._test()
        for index, end in enumerate(stage_ends(self.recipe)):
            if index >= self.progress.stage and self.recipe.stages[index].steps:
                await self._run_stage(index, end)
                await self._test()
        return self._finish()

    async def _run_stage(self, index: int, end: int) -> None:
        stage = self.recipe.stages[index]
        start = end - stage.steps
        learner = Learner(self.network, stage, self.budget, self.agent.sampling.temperature)
        if self.progress.step > start:
            restore_learner(self.run.checkpoint(self.progress.step), learner)
        self.watcher.begin(stage.name, stage.steps, self.progress.step - start)
        try:
            await self._validate()
            for step in range(self.progress.step, end):
                began = time.monotonic()
                played = await self._collect(stage, step)
                sampled = time.monotonic()
                episodes, batch = await self._make_batch(stage, played, learner)
                metrics = learner.update(batch, step - start)
                self.progress = replace(self.progress, step=step + 1, stage=index, rewards=self.rewards.state_dict())
                timing = {"sample_seconds": sampled - began, "learn_seconds": time.monotonic() - sampled}
                self._log("train", score_row(played) | _reward_parts(episodes) | metrics | timing)
                self.watcher.advance()
                if await self._validate() or step + 1 == end or (step + 1) % self.recipe.logging.checkpoint_every == 0:
                    self._store("train", episodes)
                    self._save(learner)
        except (asyncio.CancelledError, UsageError):
            if learner.settled and self.progress.step > start:
                self._save(learner)
            raise
        finally:
            self.watcher.end()

    async def _collect(self, stage: Stage, step: int) -> list[Episode]:
        tasks = await draw(self.mix, self.recipe.seed, step, stage.tasks, stage.group_size)
        player = self.sampler if stage.algorithm else Scripted(stage.expert_share)
        lookahead = stage.algorithm is not None and stage.algorithm.has_critic
        with self._sampling():
            episodes = await play(
                player, tasks, self.agent, self.pool, concurrency=self.recipe.memory.concurrency, lookahead=lookahead
            )
        self._check(episodes, trained_on=True)
        return episodes

    async def _make_batch(self, stage: Stage, played: list[Episode], learner: Learner) -> tuple[list[Episode], Batch]:
        episodes = [episode for episode in played if episode.ending is not Ending.FAILED]
        if stage.algorithm:
            episodes = await self.rewards.pay(episodes)
            return episodes, assign_credit(episodes, stage.algorithm, learner)
        limit = min(self.agent.sampling.max_context or self.network.max_context, self.network.max_context)
        fitted = [tokenised(episode, self.agent, self.network.chat, limit) for episode in episodes]
        if any(len(kept.turns) < len(whole.turns) for kept, whole in zip(fitted, episodes, strict=True)):
            self._warn_once("long", f"some demonstrations are longer than {limit} tokens, and lose their last turns")
        if not (fitted := [episode for episode in fitted if episode.turns]):
            raise UsageError(f"no demonstration fits in {limit} tokens; raise agent.max_context")
        return fitted, make_batch(fitted)

    async def _validate(self) -> bool:
        """Scores the validation tasks, if that is due. True if it did."""
        step, settings = self.progress.step, self.recipe.evaluation
        due = settings.every > 0 and step > 0 and step % settings.every == 0
        return due and await self._evaluate("validation", "validation", settings.validation_episodes, self.agent)

    async def _test(self) -> None:
        step, settings = self.progress.step, self.recipe.evaluation
        headline = step in (baseline_step(self.recipe), stage_ends(self.recipe)[-1])
        if step or headline or settings.untrained:
            await self._evaluate("test", "test", settings.episodes, self.agent)
        if headline and settings.greedy:
            await self._evaluate("test_greedy", "test", settings.episodes, self.agent.greedy())

    async def _evaluate(self, kind: str, split: Split, count: int, agent: Agent) -> bool:
        if (self.progress.step, kind) in self._scored:
            return False
        with self._sampling():
            episodes = await play_held_out(
                self.sampler, self.mix, split, count, agent, self.pool, self.recipe.memory.concurrency, self.watcher
            )
        self._check(episodes, trained_on=False)
        self._store(kind, await Rewards(self.recipe.rewards, training=False).pay(self._sample_of(episodes)))
        self._log(kind, score_row(episodes) | {"held_out": all(tasks.held_out for tasks in self.mix)})
        return True

    @contextlib.contextmanager
    def _sampling(self) -> Any:
        self.sampler.load_version(self.network, self.progress.step)
        try:
            yield
        finally:
            self.sampler.release()

    def _check(self, episodes: Sequence[Episode], *, trained_on: bool) -> None:
        errors = [episode.error for episode in episodes if episode.error]
        if len(errors) > self.recipe.max_failure_share * len(episodes) or len(errors) == len(episodes):
            raise EnvError(
                f"{errors[0]}\n{len(errors)} of {len(episodes)} episodes failed, which is past max_failure_share. "
                "Mend the environment and run the same command to go on."
            )
        for error in errors:
            self._warn_once(error.rpartition(" (")[2], f"an episode failed, and is not trained on: {error}")
        formed = [turn.well_formed for episode in episodes for turn in episode.turns]
        if trained_on and sum(formed) < _FEW_WELL_FORMED * len(formed):
            self._warn_once(
                "format",
                f"only {sum(formed)} of {len(formed)} replies are well formed, so RL has little to learn from; "
                "add an sft stage first, or raise agent.max_tokens",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

    def _log(self, kind: str, figures: dict[str, Any]) -> None:
        step = self.progress.step
        stage = self.recipe.stages[self.progress.stage].name if step else "untrained"
        row = {"step": step, "kind": kind, "stage": stage, "seconds": self._seconds(), **figures}
        self.run.log(row)
        self._scored.add((step, kind))
        self.watcher.row(row)

    def _sample_of(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Evenly spaced, so that every environment of a mix is among them."""
        count = min(self.recipe.logging.sample_episodes, len(episodes))
        return [episodes[index * len(episodes) // count] for index in range(count)]

    def _store(self, source: str, episodes: Sequence[Episode]) -> None:
        self.run.episodes.save(self.progress.step, source, self._sample_of(episodes), self.agent.representation)
        self.run.episodes.thin(self.recipe.logging.max_episodes)

    def _save(self, learner: Learner) -> None:
        if self.progress.step not in self.run.checkpoints():
            progress = replace(self.progress, seconds=self._seconds())
            save_checkpoint(self.run.checkpoint(progress.step), learner, progress)
            self.run.prune_checkpoints(self.recipe.logging.keep_checkpoints)

    def _finish(self) -> dict[str, Any]:
        with atomically(self.run.model) as partial:
            export(self.network, partial)
        summary = summarise(self.recipe, self.run.metrics()) | {
            "held_out": all(tasks.held_out for tasks in self.mix),
            "best_step": self.run.best_step(),
            "seconds": self._seconds(),
        }
        write_report([self.run], self.run.report_file, summary)
        # Last, since it marks the run as finished.
        write_text(self.run.summary_file, encode(summary, indent=2))
        return summary

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)


def _reward_parts(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The mean over episodes of what was paid, in all and by part."""
    totals: Counter[str] = Counter()
    for episode in episodes:
        for turn in episode.turns:
            totals.update(turn.rewards)
    parts = {name: total / len(episodes) for name, total in totals.items()}
    return {"reward": sum(parts.values()), "reward_parts": parts}
