"""Where a simulator's episodes begin: a real environment's `reset`, logged trajectories, or one written task."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from worldloop.envs.base import Env, EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.terminal.env import Terminal
from worldloop.episode import Reference
from worldloop.errors import UsageError
from worldloop.reasoning.tool_calls import Tools
from worldloop.worldmodel.corpus import Corpus
from worldloop.worldmodel.domains import DOMAINS, domain_named
from worldloop.worldmodel.filters import tools_called
from worldloop.worldmodel.settings import SimulatorSettings, TaskSettings
from worldloop.worldmodel.trajectory import Trajectory


@dataclass(frozen=True)
class Start:
    """The beginning of a simulated episode: a trajectory with no turns yet, and the rules that it is played by."""

    trajectory: Trajectory
    key: str | None = None
    actions: Sequence[str] = ()
    max_turns: int = Env.max_turns
    actions_per_turn: int = Env.actions_per_turn
    separator: str = Env.separator
    strategy: str | None = None
    reference: Reference | None = None


@dataclass(frozen=True)
class Starts:
    """A simulator's tasks. `start` makes one from its seed, and `splits` lists the seeds of a finite set."""

    start: Callable[[int], Awaitable[Start]]
    splits: Mapping[str, Sequence[int]] | None = None


@asynccontextmanager
async def open_starts(settings: SimulatorSettings) -> AsyncIterator[Starts]:
    if settings.env:
        spec = EnvSpec(settings.env, settings.env_options)
        async with EnvPool() as pool:
            async with pool.borrow(spec) as handle:
                splits = await handle.splits()
            yield Starts(partial(_from_reset, spec, pool), splits)
    elif settings.data:
        corpus = Corpus(Path(settings.data).expanduser(), TaskSettings(), as_tasks=True)
        yield Starts(partial(_from_log, corpus, settings.tools), corpus.splits)
    else:
        yield Starts(partial(_from_settings, settings))


def tools_of(trajectory: Trajectory, fallback: Tools = ()) -> tuple[Mapping[str, Any], ...]:
    """Returns the log's own tool schemas, or else `fallback`, the inferred ones, or the bare names of those called."""
    if fallback and trajectory.tools_inferred:
        return tuple(fallback)
    called = [{"name": name, "parameters": {"type": "object"}} for name in sorted(tools_called(trajectory))]
    return tuple(trajectory.tools or fallback or (Terminal.tools if trajectory.domain == "terminal" else called))


async def _from_reset(spec: EnvSpec, pool: EnvPool, seed: int) -> Start:
    """Starts from a real environment's task. Its key is kept, so that a task held out there is held out here."""
    async with pool.borrow(spec) as handle:
        first, env = await handle.reset(seed), handle.env
        if first.media:
            raise UsageError(f"{spec.label} shows images, and a simulator needs text; set its view to text or tree")
        state, domain = await handle.initial_state() or first.text, domain_named(env.domain).name
        trajectory = Trajectory(str(seed), domain, (), first.text, env.instructions, tuple(env.tools), state)
        limits = env.max_turns, env.actions_per_turn, env.separator
        return Start(trajectory, await handle.task_key(), tuple(env.actions), *limits, env.strategy, env.reference)


async def _from_log(corpus: Corpus, tools: Tools, seed: int) -> Start:
    trajectory, _ = corpus.example(seed)
    said = [remark.text for remark in trajectory.remarks if remark.role == "user"]
    blank = replace(trajectory, turns=(), remarks=(), tools=tools_of(trajectory, tools), success=None)
    return Start(blank, trajectory.id, reference=Reference(fields={"user_messages": said}) if said else None)


async def _from_settings(given: SimulatorSettings, seed: int) -> Start:
    rules = DOMAINS[given.domain].texts("Actions")[0]
    return Start(Trajectory("task", given.domain, (), given.task or "", rules, tuple(given.tools), given.initial_state))
