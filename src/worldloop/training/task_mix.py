"""The task mix: which environments each stage draws its tasks from, and which are scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Tasks
from worldloop.errors import UsageError
from worldloop.recipes.schema import Recipe, Stage
from worldloop.worldmodel.task import Replay


@dataclass(frozen=True)
class TaskMix:
    """A run's open environments: `mix` is the recipe's `envs`, `tested` its `evaluation.envs`, `by_stage` a stage's."""

    stages: Sequence[Stage]
    mix: Sequence[Tasks]
    tested: Sequence[Tasks]
    by_stage: Sequence[Sequence[Tasks]]
    pool: EnvPool

    @property
    def scored(self) -> Sequence[Tasks]:
        return self.tested or self.mix

    @property
    def trained(self) -> list[Tasks]:
        return list(dict.fromkeys(tasks for mix in self.by_stage for tasks in mix))

    @property
    def chats(self) -> list[Tasks]:
        """The chats whose held-out loss is logged: those among the scored environments, or else the trained ones."""
        scored, trained = ([tasks for tasks in mix if tasks.holds_chats] for mix in (self.scored, self.trained))
        return scored or trained

    def mix_of(self, index: int) -> list[EnvSpec]:
        """A `cpt` stage replays the trajectories that the others ask single turns of."""
        specs = [tasks.spec for tasks in self.by_stage[index]]
        if self.stages[index].kind != "cpt":
            return specs
        return [replace(spec, name=f"{Replay.__module__}:Replay") for spec in specs]


async def open_task_mix(recipe: Recipe, pool: EnvPool) -> TaskMix:
    mix = [await Tasks.open(spec, pool) for spec in recipe.env_specs()]
    tested = [await Tasks.open(spec, pool) for spec in recipe.test_specs()]
    by_stage = [[await Tasks.open(spec, pool) for spec in recipe.stage_specs(stage)] or mix for stage in recipe.stages]
    return TaskMix(recipe.stages, mix, tested, by_stage, pool)


async def count_steps(recipe: Recipe, task_mix: TaskMix) -> Recipe:
    """The recipe with the `steps` of each stage that is given in `passes`."""
    stages = list(recipe.stages)
    for index, stage in enumerate(stages):
        if not stage.passes:
            continue
        sizes, opened = [], {tasks.spec: tasks for tasks in task_mix.trained}
        for spec in task_mix.mix_of(index):
            tasks = opened.get(spec) or await Tasks.open(spec, task_mix.pool)
            if (size := await tasks.epoch_size(recipe.part_of(index))) is None:
                raise UsageError(
                    f"stage {stage.name} is given in passes, and {spec.label} generates its tasks without end; "
                    f"set stages.{stage.name}.steps"
                )
            sizes.append(size)
        steps = math.ceil(round(stage.passes * sum(sizes) / (stage.tasks + stage.spare_tasks), 6))
        stages[index] = stage.model_copy(update={"steps": max(steps, 1)})
    return recipe.model_copy(update={"stages": stages})
