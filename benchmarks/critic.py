"""Measures how much of the returns' variance any critic could explain, and how much a run's critic does.

python -m benchmarks critic runs/demo
"""

import argparse
import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Split
from worldloop.episode import Episode, Reply, derive_seed
from worldloop.model_loader import load_planner, open_model
from worldloop.models.base import Model, Request
from worldloop.recipes.sources import ModelSource
from worldloop.rewards.compose import Rewards
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.runs.folder import RunFolder
from worldloop.training.task_mix import open_task_mix

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class FirstReplies:
    """A model whose first reply in each episode is given, by the seed of its request."""

    model: Model
    replies: Mapping[int, Reply]

    async def generate(self, request: Request) -> Reply:
        return self.replies.get(request.seed) or await self.model.generate(request)


def explained(returns: Numbers, values: Numbers) -> tuple[float, float]:
    """The shares of the variance of `returns` [states, repeats] that the true values and `values` [states] explain."""
    total = returns.var(axis=0, ddof=1).mean()
    within, left = returns.var(axis=1, ddof=1).mean(), (returns - values[:, None]).var(axis=0, ddof=1).mean()
    return float(1 - within / total), float(1 - left / total)


def figures(returns: Numbers, values: Numbers) -> dict[str, object]:
    """The interval is a bootstrap's, over the states."""
    if not np.ptp(returns):
        raise SystemExit("every episode has the same return, so there is no variance to explain; raise --states")
    possible, found = explained(returns, values)
    draws = np.random.default_rng(0).integers(len(values), size=(1000, len(values)))
    drawn_possible, drawn_found = np.transpose([explained(returns[draw], values[draw]) for draw in draws])
    interval = np.quantile(drawn_found / drawn_possible, [0.025, 0.975]).round(3).tolist()
    return {"explainable": possible, "explained": found, "share": np.divide(found, possible), "interval": interval}


async def measure(folder: Path, split: Split, states: int, repeats: int) -> dict[str, dict[str, object]]:
    """Repeats episodes from each task's first observation, and then from after one first reply."""
    recipe, source = RunFolder(folder).recipe(), ModelSource(name=str(folder))
    agent, algorithm = Agent.from_settings(recipe.agent), recipe.stages[-1].algorithm
    async with EnvPool(folder) as pool, open_model(source, None) as model:
        planner = await load_planner(source, model, 2, "critic")
        assert algorithm and planner and planner.values
        chosen = await (await open_task_mix(recipe, pool)).mix[0].first(split, states)
        tasks = [replace(task, stream=derive_seed(task.stream, repeat)) for task in chosen for repeat in range(repeats)]

        async def returns_of(episodes: Sequence[Episode]) -> Numbers:
            rewarded = await Rewards(recipe.rewards, training=False).compute_rewards(episodes)
            totals = [sum(algorithm.gamma_turn**t * turn.reward for t, turn in enumerate(e.turns)) for e in rewarded]
            return np.array(totals).reshape(-1, repeats)

        free = await play(model, tasks, agent, pool)
        replies = [episode.turns[0].reply for episode in free[::repeats]]
        given = {derive_seed(task.stream, 0): replies[index // repeats] for index, task in enumerate(tasks)}
        continued = await play(FirstReplies(model, given), tasks, agent, pool)
        traces = [reply.trace for reply in replies if reply.trace]
        starts = [replace(one, ids=one.ids[:1], logprobs=one.logprobs[:1], values=one.values[:1]) for one in traces]
        return {
            "before_the_reply": figures(await returns_of(free), np.array(planner.values(starts))),
            "after_the_reply": figures(await returns_of(continued), np.array(planner.values(traces))),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--states", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=4)
    given = parser.parse_args()
    print(json.dumps(asyncio.run(measure(given.run, given.split, given.states, given.repeats))))
