"""The rollout worker, which runs episodes in one process, and the requests and results that it exchanges."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Epochs, Part, Task, Tasks, draw
from worldloop.episode import Episode
from worldloop.inference.engine import Engine, PolicyVersion
from worldloop.inference.loading import engine_for
from worldloop.model_loader import open_statement_judge
from worldloop.models.policy_model import PolicyModel
from worldloop.recipes.schema import Recipe
from worldloop.rollout.agent import Agent
from worldloop.rollout.noise import NoiseSchedule
from worldloop.rollout.play import Actor, play
from worldloop.rollout.scripted import Scripted
from worldloop.runs.folder import RunFolder

OnEpisode = Callable[[Episode], None]


@dataclass(frozen=True)
class TaskSlice:
    """Some groups of a step's training tasks. Drawing them takes resets, and so is left to the worker."""

    mix: Sequence[EnvSpec]
    seed: int
    group_size: int
    part: Part
    epochs: Epochs | None
    step: int
    groups: range
    spare: int = 0
    noise: NoiseSchedule | None = None
    relabel: bool = False

    def cut(self, part: slice) -> "TaskSlice":
        """Those of its groups, with their share of the `spare` ones."""
        before, through = (self.spare * bound // len(self.groups) for bound in (part.start, part.stop))
        return replace(self, groups=self.groups[part], spare=through - before)


@dataclass(frozen=True)
class RolloutRequest:
    """Tasks to roll out with one `version` of the policy, or with another `actor`."""

    tasks: Sequence[Task] | TaskSlice
    version: PolicyVersion
    actor: Actor | None = None
    temperature: float | None = None
    lookahead: bool = False
    ablation: str | None = None

    @property
    def can_be_sent(self) -> bool:
        """A teacher model stays in the process that opened it."""
        return self.actor is None or isinstance(self.actor, Scripted)

    def split(self, count: int) -> list["RolloutRequest"]:
        """Up to `count` even parts, in order. A group stays whole, since its episodes share a prompt."""
        tasks = self.tasks
        size = len(tasks.groups if isinstance(tasks, TaskSlice) else tasks)
        bounds = sorted({size * number // count for number in range(count + 1)})
        cuts = itertools.starmap(slice, itertools.pairwise(bounds))
        parts = [tasks.cut(cut) if isinstance(tasks, TaskSlice) else tasks[cut] for cut in cuts]
        return [replace(self, tasks=part, version=replace(self.version, value_head=None)) for part in parts]


@dataclass(frozen=True)
class RolloutResult:
    episodes: Sequence[Episode] = ()
    sampler_tokens: int = 0
    workers_lost: int = 0

    def __add__(self, other: "RolloutResult") -> "RolloutResult":
        tokens, lost = self.sampler_tokens + other.sampler_tokens, self.workers_lost + other.workers_lost
        return RolloutResult([*self.episodes, *other.episodes], tokens, lost)

    def from_process(self, place: str) -> "RolloutResult":
        """Adds the process's name to each error, since a fault may be one machine's alone."""
        episodes = [replace(one, error=f"{place}: {one.error}") if one.error else one for one in self.episodes]
        return replace(self, episodes=episodes)


PendingResult = Callable[[], Awaitable[RolloutResult]]


class RolloutBackend(Protocol):
    """Where rollouts run: on this process's worker, on the learner's ranks, or on Ray's workers."""

    def submit(self, request: RolloutRequest, on_episode: OnEpisode) -> PendingResult:
        """The episodes come in the tasks' order. Only Ray's workers begin before the result is awaited."""


class RolloutWorker:
    """Runs rollouts in this process, with its own environments and an engine."""

    def __init__(self, agent: Agent, pool: EnvPool, engine: Engine, concurrency: int) -> None:
        self.agent, self.pool, self.engine, self._concurrency = agent, pool, engine, concurrency
        self._opened: dict[EnvSpec, Tasks] = {}

    def reuse(self, opened: Iterable[Tasks]) -> None:
        """Reuses task sets that are already open."""
        self._opened |= {tasks.spec: tasks for tasks in opened}

    def submit(self, request: RolloutRequest, on_episode: OnEpisode) -> PendingResult:
        return partial(self.run, request, on_episode)

    async def run(self, request: RolloutRequest, on_episode: OnEpisode = lambda _: None) -> RolloutResult:
        wanted = request.tasks
        agent = replace(
            self.agent, ablation=request.ablation, relabels=isinstance(wanted, TaskSlice) and wanted.relabel
        )
        roll_out = partial(
            play,
            tasks=await self._draw(wanted) if isinstance(wanted, TaskSlice) else wanted,
            agent=agent if request.temperature is None else agent.at(request.temperature),
            pool=self.pool,
            concurrency=self._concurrency,
            lookahead=request.lookahead,
            on_episode=on_episode,
        )
        if isinstance(wanted, TaskSlice):
            roll_out = partial(roll_out, spare=wanted.spare, noise=wanted.noise.at(wanted.step) if wanted.noise else 0)
        if request.actor:
            return RolloutResult(await roll_out(request.actor))
        await self.engine.wake()
        try:
            await self.engine.load_weights(request.version)
            return RolloutResult(await roll_out(self.engine), self.engine.computed_tokens)
        finally:
            await self.engine.sleep()

    async def _draw(self, wanted: TaskSlice) -> Sequence[Task]:
        self.reuse([await Tasks.open(spec, self.pool) for spec in wanted.mix if spec not in self._opened])
        mix = [self._opened[spec] for spec in wanted.mix]
        return await draw(mix, wanted.seed, wanted.step, wanted.groups, wanted.group_size, wanted.part, wanted.epochs)


@asynccontextmanager
async def open_rollout_worker(
    recipe: Recipe, run: RunFolder, policy: PolicyModel, pool: EnvPool | None = None
) -> AsyncIterator[RolloutWorker]:
    async with AsyncExitStack() as stack:
        pool = pool or await stack.enter_async_context(EnvPool(run.path))
        judge = await stack.enter_async_context(open_statement_judge(recipe.rewards.judge, run.path))
        engine = await stack.enter_async_context(aclosing(engine_for(recipe, policy)))
        agent = replace(Agent.from_settings(recipe.agent), judge=judge).on(engine)
        yield RolloutWorker(agent, pool, engine, recipe.memory.concurrency)
