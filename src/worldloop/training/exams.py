"""When a run is validated and tested, and on what."""

from collections.abc import Sequence
from dataclasses import dataclass

from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Split, Tasks
from worldloop.evaluation.held_out import play_held_out, score_row
from worldloop.models.sampler import Sampler
from worldloop.rollout.agent import Agent
from worldloop.rollout.payment import Rewards
from worldloop.training.health import Health
from worldloop.training.journal import Journal
from worldloop.training.summary import baseline_step, stage_ends


@dataclass(frozen=True)
class Exams:
    """Scores are those of `tested`. If there are none, they are those of the `trained` environments."""

    agent: Agent
    sampler: Sampler
    trained: Sequence[Tasks]
    tested: Sequence[Tasks]
    pool: EnvPool
    journal: Journal
    health: Health

    async def validate(self) -> bool:
        """Scores the validation tasks, if that is due. True if it was."""
        step, settings = self.journal.step, self.journal.recipe.evaluation
        if due := settings.every > 0 and step > 0 and step % settings.every == 0:
            await self._score("validation", self.tested or self.trained, "validation", settings.temperature)
        return due

    async def test(self) -> None:
        step, recipe, mix = self.journal.step, self.journal.recipe, self.tested or self.trained
        settings, headline = recipe.evaluation, step in (baseline_step(recipe), stage_ends(recipe)[-1])
        if step or headline or settings.untrained:
            await self._score("test", mix, "test", settings.temperature)
        if headline and settings.greedy:
            await self._score("test_greedy", mix, "test", 0.0)
        if headline and self.tested:
            await self._score("test_claimed", self.trained, "test", settings.temperature)

    async def _score(self, kind: str, mix: Sequence[Tasks], split: Split, temperature: float | None) -> None:
        journal, recipe = self.journal, self.journal.recipe
        if journal.has(kind):
            return
        count = recipe.evaluation.episodes if split == "test" else recipe.evaluation.validation_episodes
        agent, concurrency = (
            self.agent if temperature is None else self.agent.at(temperature),
            recipe.memory.concurrency,
        )
        with self.sampler.serving(self.sampler.network, journal.step) as model:
            episodes = await play_held_out(model, mix, split, count, agent, self.pool, concurrency, journal.watcher)
        self.health.check_failures(episodes)
        journal.store(kind, await Rewards(recipe.rewards, training=False).pay(episodes))
        journal.log(kind, score_row(episodes) | {"held_out": all(tasks.held_out for tasks in mix)})
