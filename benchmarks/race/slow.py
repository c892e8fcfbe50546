"""When episodes end, if their environments sleep for uneven times and one of them is far slower than the rest."""

import asyncio
import random
import time
from dataclasses import replace
from typing import Any
from unittest import mock

from benchmarks.race.job import Forcing, Job
from benchmarks.race.options import Options
from benchmarks.race.report import machine, progress, publish
from benchmarks.race.runner import make_job
from benchmarks.race.workloads import REPLY_TOKENS, SMOLLM, Workload, observation
from benchmarks.race.worldloop_side import forced_extend
from worldloop import Env, Observation, Step
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task
from worldloop.inference import tree_engine
from worldloop.inference.loading import load_policy
from worldloop.inference.parity import local_engine
from worldloop.models.policy_model import FAST_PATH
from worldloop.recipes.schema import AgentSettings, MemorySettings, ModelSettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play

_WORKLOAD = Workload("slow", SMOLLM, sees=False, turns=3)
_UNEVEN_SECONDS, _SLOW_SECONDS = 2.0, 10.0
SCENES = {
    "no sleep": ({}, []),
    "uneven": ({"uneven": _UNEVEN_SECONDS}, []),
    "uneven, and one slow": ({"uneven": _UNEVEN_SECONDS, "slow": _SLOW_SECONDS}, []),
    "the same, without continuous_batching": (
        {"uneven": _UNEVEN_SECONDS, "slow": _SLOW_SECONDS},
        ["continuous_batching"],
    ),
}


class Sleepy(Env):
    """Each step blocks for up to `uneven` seconds, or for `slow` seconds in episode 0."""

    max_turns = _WORKLOAD.turns

    def __init__(self, rules: str, uneven: float = 0.0, slow: float = 0.0) -> None:
        self.instructions, self.uneven, self.slow = rules, uneven, slow

    def reset(self, seed: int) -> Observation:
        self.seed, self.turn, self.random = seed, 0, random.Random(seed)
        return Observation(observation(False, seed, 0, 0))

    def step(self, action: str) -> Step:
        time.sleep(self.slow if self.slow and self.seed == 0 else self.random.uniform(0, self.uneven))
        self.turn += 1
        return Step(Observation(observation(False, self.seed, 0, self.turn)))


async def measure(job: Job) -> dict[str, Any]:
    memory = MemorySettings()
    network = await load_policy(ModelSettings(name=job.folder, device=job.device), memory, training=False)
    agent = Agent.from_settings(AgentSettings(strategy="no_think", max_tokens=REPLY_TOKENS))
    results = {}
    for name, (sleeps, without) in SCENES.items():
        network.enable(FAST_PATH - set(without))
        spec = EnvSpec(f"{__name__}:Sleepy", {"rules": job.rules, **sleeps})
        tasks = [Task(spec, seed, seed, seed) for seed in range(_WORKLOAD.episodes)]
        ended, began = {}, time.perf_counter()

        def note(episode: Any, ended: dict[int, float] = ended, began: float = began) -> None:
            ended[episode.seed] = time.perf_counter() - began

        with mock.patch.object(tree_engine, "extend", forced_extend(Forcing(network.renderer.tokenizer))):
            async with EnvPool() as pool:
                await play(local_engine(network, memory), tasks, agent, pool, on_episode=note)
        results[name] = {"episode_0": ended.pop(0), "last_of_the_others": max(ended.values())}
        progress(f"{name}: {results[name]}")
    return results


def main(options: Options) -> None:
    results = asyncio.run(measure(make_job(replace(_WORKLOAD, model=options.model or _WORKLOAD.model), options)))
    rows = [["Steps", "Episode 0 ends, s", "The last of the other 15 ends, s"]]
    rows += [[name, *(f"{seconds:.1f}" for seconds in result.values())] for name, result in results.items()]
    publish(rows, {"machine": machine(options.device), "scenes": results}, options.out / "bench-slow.json")
