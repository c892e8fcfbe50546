"""What the loop asks of a stage, whether it is RL or supervised."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from worldloop.envs.tasks import Epochs
from worldloop.episode import Episode
from worldloop.recipes.schema import Recipe, Stage
from worldloop.rewards.compose import Rewards
from worldloop.rollout.noise import NoiseSchedule
from worldloop.rollout.play import Actor
from worldloop.training.batch import Batch, Objective
from worldloop.training.collector import Collector, RolloutSource, StepEpisodes
from worldloop.training.learner import Learner
from worldloop.training.rollout_worker import TaskSlice
from worldloop.training.run_logger import RunLogger, stage_ends
from worldloop.training.task_mix import TaskMix


@dataclass(frozen=True)
class RunContext:
    """The parts of a run that all its stages share."""

    recipe: Recipe
    task_mix: TaskMix
    collector: Collector
    learner: Learner
    rewards: Rewards
    logger: RunLogger


class TrainingStage(ABC):
    """The recipe's stage number `index`, which runs from step `start` to step `end` of the run.

    A step may draw tasks `resamples` more times, and rollouts may be submitted `ahead` steps early.
    """

    objective: Objective

    def __init__(
        self, context: RunContext, index: int, actor: Actor | None, resamples: int = 0, ahead: int = 0
    ) -> None:
        recipe = context.recipe
        self.context, self.index, self.settings = context, index, recipe.stages[index]
        self.agent, self.end = context.collector.local_worker.agent, stage_ends(recipe)[index]
        self.start, mix = self.end - self.settings.steps, context.task_mix.mix_of(index)
        in_epochs = context.logger.run.fixed().draw == "epochs"
        spare = self.settings.spare_tasks
        epochs = Epochs(self.start, self.settings.tasks + spare, resamples) if in_epochs else None
        size, part = self.settings.group_size, recipe.part_of(index)
        noise = None
        if (own := self.settings.algorithm) and own.noise:
            noise = NoiseSchedule(own.noise, own.noise_slope, own.noise_midpoint, self.start, self.settings.steps)
        relabel = bool(own and own.hindsight)
        tasks = partial(TaskSlice, mix, recipe.seed, size, part, epochs, spare=spare, noise=noise, relabel=relabel)
        self.rollouts = RolloutSource(context.collector, tasks, actor, ahead, self.end)

    @staticmethod
    @abstractmethod
    def check(settings: Stage) -> None:
        """Loads what the settings name, so that a mistake shows before the first stage and not after it."""

    @staticmethod  # noqa: B027
    async def check_with_model(context: RunContext, settings: Stage) -> None:
        """The same for what has to fit the policy, once that is loaded."""

    @staticmethod
    def open_actor(context: RunContext, settings: Stage) -> AbstractAsyncContextManager[Actor | None]:
        """Opens whoever rolls out the stage's episodes. None stands for the policy."""
        return nullcontext()

    @abstractmethod
    async def collect(self, step: int) -> StepEpisodes:
        """Gets a step's episodes, and chooses those to learn from."""

    @abstractmethod
    def make_batch(self, episodes: StepEpisodes, step: int) -> Batch | None:
        """The learner's batch, or None if there is nothing to learn."""

    def save(self, folder: Path) -> None:
        """Writes the learner, and whatever the stage keeps from step to step, into a checkpoint."""
        self.context.learner.save(folder)

    def restore(self, folder: Path) -> None:
        self.context.learner.restore(folder)

    def examples(self, episodes: StepEpisodes, batch: Batch | None) -> Sequence[Episode]:
        """The step's episodes that the report may show."""
        return episodes.kept
