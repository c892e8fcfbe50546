"""Validation and tests during training. `evaluation/` has the command `eval`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from worldloop.envs.tasks import Split, Task, Tasks
from worldloop.episode import Episode
from worldloop.evaluation.controls import CONTROLS, score_controls
from worldloop.evaluation.held_out import watched
from worldloop.inference.engine import PolicyVersion
from worldloop.models.api.cache import usage_in
from worldloop.recipes.rewards import RewardSettings
from worldloop.rewards.compose import Rewards
from worldloop.rollout.scores import score_row, with_custom_parts
from worldloop.rollout.scripted import SCRIPTED
from worldloop.training.batch import Objective
from worldloop.training.chats import Scored, loss_figures, loss_row, with_losses
from worldloop.training.collector import Collector
from worldloop.training.rollout_worker import RolloutRequest
from worldloop.training.run_logger import Row, RunLogger, baseline_step, reward_row, stage_ends
from worldloop.training.sft import NllLoss
from worldloop.training.task_mix import TaskMix

_CHATS_AT_ONCE = 32


@dataclass(frozen=True)
class Evaluator:
    """Scores the policy on validation and test tasks during a run. It skips what the run has already logged."""

    collector: Collector
    task_mix: TaskMix
    logger: RunLogger

    async def validate(self) -> None:
        temperature = self.logger.recipe.evaluation.temperature
        await self._score("validation", self.task_mix.scored, "validation", temperature, self.task_mix.chats)

    async def test(self) -> None:
        step, recipe, mix = self.logger.step, self.logger.recipe, self.task_mix.scored
        settings, headline = recipe.evaluation, step in (baseline_step(recipe), stage_ends(recipe)[-1])
        if step == stage_ends(recipe)[-1]:
            await self._score_controls()
        ends = zip(recipe.stages, stage_ends(recipe), strict=True)
        taken = [stage for stage, end in ends if stage.steps and end <= step]
        can_reply = settings.untrained or any(stage.state_only_share < 1 for stage in taken)
        if headline or (can_reply and (not taken or taken[-1].test)):
            await self._score("test", mix, "test", settings.temperature, self.task_mix.chats)
        if headline and settings.greedy:
            await self._score("test_greedy", mix, "test", 0.0)
        if headline and self.task_mix.tested:
            await self._score("test_claimed", self.task_mix.mix, "test", settings.temperature)

    async def _score_controls(self) -> None:
        logger, recipe = self.logger, self.logger.recipe
        settings = recipe.evaluation
        wanted = not usage_in(logger.run.path) if settings.controls is None else settings.controls
        if not wanted or any(logger.has(f"control_{name}") for name in CONTROLS):
            return
        chosen = await self._first([tasks for tasks in self.task_mix.scored if not tasks.holds_chats], "test")

        async def play_ablated(tasks: Sequence[Task], ablation: str) -> Sequence[Episode]:
            request = RolloutRequest(
                tasks, PolicyVersion(logger.step), temperature=settings.temperature, ablation=ablation
            )
            return await add_custom_rewards(None, await self._play(request, tasks, "test"))

        async def add_custom_rewards(_: object, episodes: Sequence[Episode]) -> list[Episode]:
            return list(map(with_custom_parts, episodes, await self._rewarded(episodes, recipe.rewards)))

        agent, pool = self.collector.local_worker.agent, self.task_mix.pool
        rows = await score_controls(chosen, agent, pool, recipe.memory.concurrency, play_ablated, add_custom_rewards)
        for name, row in rows.items():
            logger.log(f"control_{name}", row)

    async def _rewarded(self, episodes: Sequence[Episode], settings: RewardSettings) -> list[Episode]:
        return await Rewards(settings, training=False, judge=self.collector.local_worker.agent.judge).compute_rewards(
            episodes
        )

    async def _play(self, request: RolloutRequest, tasks: Sequence[Task], split: Split) -> Sequence[Episode]:
        watcher = self.logger.watcher
        with watched(watcher, tasks, split):
            pending = await self.collector.submit(request, lambda _: watcher.advance())
            return (await pending()).episodes

    async def _first(self, mix: Sequence[Tasks], split: Split) -> list[Task]:
        settings = self.logger.recipe.evaluation
        count = settings.episodes if split == "test" else settings.validation_episodes
        return [task for tasks in mix for task in await tasks.first(split, count)]

    async def _score(
        self, kind: str, mix: Sequence[Tasks], split: Split, temperature: float | None, chats: Sequence[Tasks] = ()
    ) -> None:
        """Logs the scores of the environments that can be played, and the loss on `chats`, which may be the score."""
        logger, played = self.logger, [tasks for tasks in mix if not tasks.holds_chats]
        if logger.has(kind) or not (played or chats):
            return
        scored = await self._chat_losses(await self._first(chats, split), split) if chats else []
        if played:
            row = await self._played_row(kind, await self._first(played, split), split, temperature)
            row |= loss_figures(scored) if scored else {}
        else:
            row = loss_row(scored)
            logger.store(kind, [episode for episode, _ in scored])
        logger.log(kind, row | {"held_out": all(tasks.held_out for tasks in mix)})

    async def _chat_losses(self, chosen: Sequence[Task], split: Split) -> list[Scored]:
        logger, learner, scored = self.logger, self.collector.learner, list[Scored]()
        if not logger.step:  # A learner on many ranks has its weights only once a stage has begun.
            learner.begin_stage(logger.recipe.stages[0], Objective(partial(NllLoss, None)))
        with watched(logger.watcher, chosen, split):
            for start in range(0, len(chosen), _CHATS_AT_ONCE):
                some = chosen[start : start + _CHATS_AT_ONCE]
                request = RolloutRequest(some, PolicyVersion(logger.step), SCRIPTED["expert"])
                result = await self.collector.local_worker.run(request, lambda _: logger.watcher.advance())
                scored += with_losses(result.episodes, learner, logger.recipe.agent.max_context)
        logger.health.check_failures([episode for episode, _ in scored])
        return scored

    async def _played_row(self, kind: str, chosen: Sequence[Task], split: Split, temperature: float | None) -> Row:
        logger, recipe = self.logger, self.logger.recipe
        episodes = await self._play(
            RolloutRequest(chosen, PolicyVersion(logger.step), temperature=temperature), chosen, split
        )
        # Nothing before RL depends on its rewards, so that a sweep over them can share a warm start.
        rewards = recipe.rewards if logger.step >= baseline_step(recipe) else RewardSettings()
        rewarded = await self._rewarded(episodes, rewards)
        logger.health.check_failures(rewarded)
        logger.store(kind, rewarded)
        row = score_row(list(map(with_custom_parts, episodes, rewarded)))
        if rewards is recipe.rewards:
            row |= reward_row([episode for episode in rewarded if episode.trainable])
        return row
