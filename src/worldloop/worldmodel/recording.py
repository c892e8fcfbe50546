"""Records trajectories from rollouts in a real environment."""

import os
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from worldloop.concurrency import run_interruptibly
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Split, Task, Tasks, draw
from worldloop.episode import Episode
from worldloop.errors import EpisodeError, UsageError
from worldloop.model_loader import cache_beside, open_actor
from worldloop.recipes.schema import RecordSettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.rollout.scripted import Scripted
from worldloop.runs.watcher import Watcher, activity
from worldloop.worldmodel.domains import domain_named
from worldloop.worldmodel.trajectory import Trajectory, Transition, check_replaceable, trajectory_file

_CHUNK = 256  # episodes that are held in memory at once


@dataclass(frozen=True)
class Recording:
    """What `record` wrote. `turns` counts real steps. Failed episodes are `errors`, and are left out."""

    trajectories: int
    turns: int
    turns_by_split: dict[str, int]
    successes: int
    errors: int
    first_error: str | None


def record(settings: RecordSettings, out: str | Path, *, seed: int = 0, watcher: Watcher | None = None) -> Recording:
    """Rolls out a text environment, and writes each action with what it led to.

    Args:
        settings: The environment, the model that plays it, and the number of episodes.
        out: The JSON Lines file to write.
        seed: Chooses the training tasks.
        watcher: Is told of the progress.

    Returns:
        The counts of `trajectories`, `turns`, `successes` and `errors`.

    Example:
        record(RecordSettings(env="terminal", episodes=200), "terminal.jsonl")
    """
    named = [value for value in settings.env.options.values() if isinstance(value, str | Path)]
    check_replaceable(path := Path(out), map(Path, filter(os.path.isfile, map(os.path.expanduser, named))))
    return run_interruptibly(record_into(settings, path, None, seed, watcher or Watcher()))


async def record_into(
    settings: RecordSettings, out: Path, folder: Path | None, seed: int, watcher: Watcher
) -> Recording:
    """Does the work of `record`. Without a run's `folder`, an API model's replies are cached beside `out`."""
    turns: Counter[str] = Counter()
    successes: list[bool] = []
    errors: list[str] = []
    with trajectory_file(out) as write:
        async for split, episode in _episodes(settings, folder or cache_beside(out), seed, watcher):
            if episode.error:
                errors.append(episode.error)
            elif (trajectory := as_trajectory(episode, f"{episode.env}-{len(successes)}", split)).turns:
                write(trajectory)
                turns[split] += len(trajectory.turns)
                successes.append(episode.success)
        if not successes:
            raise EpisodeError(errors[0] if errors else "no reply held an action, so there is nothing to record")
    return Recording(len(successes), turns.total(), dict(turns), sum(successes), len(errors), next(iter(errors), None))


async def _episodes(
    settings: RecordSettings, folder: Path, seed: int, watcher: Watcher
) -> AsyncIterator[tuple[Split, Episode]]:
    agent = Agent.from_settings(settings.agent)
    async with EnvPool() as pool:
        source = await Tasks.open(settings.env.spec(), pool)
        async with pool.borrow(source.spec) as handle:
            if (await handle.reset((await draw([source], seed, 0, 1, 1))[0].seed)).media:
                raise UsageError(
                    f"{source.spec.label} shows images, and a language world model reads only text; "
                    "give the option view=text in the grid games, or view=tree in web, desktop, android and miniwob"
                )
        async with open_actor(settings.model, folder, settings.agent.max_context) as opened:
            actor = opened if settings.expert_share is None else Scripted(settings.expert_share)
            roll_out = partial(play, concurrency=settings.concurrency, on_episode=lambda _: watcher.advance())
            with activity(watcher, "record", settings.episodes):
                async for split, tasks in _tasks(source, settings, seed):
                    for episode in await roll_out(actor, tasks, agent, pool):
                        yield split, episode


async def _tasks(source: Tasks, settings: RecordSettings, seed: int) -> AsyncIterator[tuple[Split, Sequence[Task]]]:
    """Yields the tasks to record, by split. Held-out trajectories are on the environment's own held-out tasks."""
    held_out = settings.episodes // 10 if settings.held_out is None else settings.held_out
    left = settings.episodes
    splits: Sequence[Split] = ("test", "validation") if held_out else ()
    for split in splits:
        yield split, (tasks := await source.first(split, held_out))
        left -= len(tasks)
    for start in range(0, left, _CHUNK):
        # Steps below 0, so that these are not the very tasks that an agent with this seed trains on.
        yield "train", await draw([source], seed, -1 - start, min(_CHUNK, left - start), 1)


def as_trajectory(episode: Episode, name: str, split: Split) -> Trajectory:
    domain = domain_named(episode.domain)
    task = episode.turns[0].observation.text if episode.turns else ""
    turns = tuple(
        Transition.of(domain.format_action(action), step)
        for turn in sorted(episode.turns, key=lambda turn: turn.call.number if turn.call else 0)
        for action, step in zip(turn.actions, turn.results, strict=True)
        if not (turn.call and step.terminated)  # That is a program's output, and no tool's.
    )
    return Trajectory(
        name,
        domain.name,
        turns,
        task,
        episode.rules,
        episode.tools,
        episode.initial_state or task,
        success=episode.success,
        split=split,
        source=episode.env,
    )
