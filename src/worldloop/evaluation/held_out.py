"""Plays and scores held-out tasks, for an evaluation or for a run's own tests."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Split, Tasks
from worldloop.episode import Episode
from worldloop.evaluation.resuming import Kept
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import Player, play
from worldloop.rollout.scores import by_env, score
from worldloop.runs.watcher import Watcher


async def play_held_out(
    player: Player,
    mix: Sequence[Tasks],
    split: Split,
    count: int,
    agent: Agent,
    pool: EnvPool,
    concurrency: int,
    watcher: Watcher,
    kept: Kept | None = None,
) -> list[Episode]:
    """The first `count` tasks of each environment's split. Those that have been `kept` are not played again."""
    tasks = [task for source in mix for task in await source.first(split, count)]
    earlier = [kept.get(task) if kept else None for task in tasks]
    open_tasks = [task for task, episode in zip(tasks, earlier, strict=True) if episode is None]

    def finish(episode: Episode) -> None:
        if kept:
            kept.put(episode)
        watcher.advance()

    watcher.begin(f"{split}, {mix[0].spec.label}" if len(mix) == 1 else split, len(tasks), len(tasks) - len(open_tasks))
    try:
        played = iter(await play(player, open_tasks, agent, pool, concurrency=concurrency, on_episode=finish))
    finally:
        watcher.end()
    return [episode or next(played) for episode in earlier]


def score_row(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The scores as a row of metrics. For a mix, each environment's are under `by_env`."""
    row = asdict(score(episodes))
    if len(envs := by_env(episodes)) > 1:
        row["by_env"] = {label: asdict(score(envs[label])) for label in sorted(envs)}
    return row
