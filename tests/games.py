"""Small environments and stand-in players for the tests."""

import asyncio
import contextlib
import os
import random
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from worldloop import Ending, Env, Episode, Observation, Step, Turn
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task
from worldloop.episode import Message, Reply
from worldloop.inference.engine import PolicyVersion
from worldloop.inference.parity import local_engine
from worldloop.models.base import Request, Sampling
from worldloop.recipes.schema import AgentSettings, MemorySettings, Stage
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.training.batch import Objective
from worldloop.training.learner import Learner
from worldloop.training.rl import assign_credit, policy_objective
from worldloop.training.sft import NllLoss


def noise(seed, height=64, width=64):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def same_pixels(target, drawing):
    """A scorer for `svg` that needs no model."""
    return (np.asarray(target) == np.asarray(drawing)).all(2).mean()


class GuessTheNumber(Env):
    instructions = "I hold a number from 1 to 20. Guess it."

    def reset(self, seed):
        self.secret = random.Random(seed).randint(1, 20)
        return Observation("Your guess?")

    def step(self, action):
        if not action.isdecimal():
            return Step(Observation("That is not a number."))
        if int(action) == self.secret:
            return Step(Observation("Right."), reward=1.0, terminated=True, success=True)
        return Step(Observation("Higher." if int(action) < self.secret else "Lower."))


class Doors(Env):
    """One turn: name the door that the sign points to. With `fuse`, it raises on that share of its seeds."""

    instructions = "Answer with the door on the sign."
    actions = ("Left", "Right")
    max_turns = 1
    blocking = False

    def __init__(self, fuse=0.0, truncate=False):
        self.fuse, self.truncate = fuse, truncate

    def reset(self, seed):
        self.seed, generator = seed, random.Random(seed)
        self.door, self.broken = generator.choice(self.actions), generator.random() < self.fuse
        return Observation(self.door)

    def step(self, action):
        if self.broken:
            raise OSError("the hinge broke")
        won = action == self.door
        return Step(Observation("Done."), float(won), not self.truncate, self.truncate, success=won)

    def expert(self):
        return self.door

    def task_key(self):
        return str(self.seed)


class Lottery(Env):
    """Pays any reply by its letters, so that a model with random weights has something to learn.

    Each step takes `wait` seconds. The first process to find the file `trap` deletes it, and sends itself its signal.
    """

    instructions = "Say something."
    actions = ("yes", "no")
    max_turns = 2

    def __init__(self, wait=0.0, trap=None):
        self.wait, self.trap = wait, trap and Path(trap)

    def reset(self, seed):
        self.seed = seed
        return Observation("Go " * (1 + seed % 3), noise(seed))

    def step(self, action):
        time.sleep(self.wait)
        if self.trap:
            with contextlib.suppress(FileNotFoundError):
                os.kill(os.getpid(), int(self.trap.rename(self.trap.with_suffix(".sprung")).read_text()))
        return Step(Observation("Again."), reward=sum(action.encode(errors="replace")) % 5 / 5)

    def task_key(self):
        return str(self.seed)


class BrokenOnRankOne(Lottery):
    def step(self, action):
        if os.environ.get("RANK") == "1":
            raise OSError("this machine lacks a file")
        return super().step(action)


class Says:
    """A model that gives these replies in turn, and keeps what it was asked."""

    def __init__(self, *replies):
        self.replies, self.requests = replies, []

    async def generate(self, request):
        self.requests.append(request)
        return Reply(self.replies[(len(self.requests) - 1) % len(self.replies)])


def spec(env, **options):
    return EnvSpec(env if isinstance(env, str) else f"{env.__module__}:{env.__name__}", options)


def sampler(network, **memory):
    return local_engine(network, MemorySettings(**memory))


def load_weights(engine, step, value_head=None):
    asyncio.run(engine.load_weights(PolicyVersion(step, value_head=value_head)))


def run_episodes(player, env, seeds=(0,), lookahead=False, concurrency=256, **agent):
    """One episode for each seed. Equal seeds make a group."""

    async def run():
        tasks = [Task(env, seed, group=seed, stream=index) for index, seed in enumerate(seeds)]
        async with EnvPool() as pool:
            configured = Agent.from_settings(AgentSettings(**agent))
            return await play(player, tasks, configured, pool, lookahead=lookahead, concurrency=concurrency)

    return asyncio.run(run())


def converse(model, seeds=(0, 0, 1, 2), images=True, turns=2, **sampling):
    """The replies of several conversations of unequal length, with an image at each turn."""

    async def one(index, seed):
        messages, replies = [Message("system", Observation("Look at the lake."))], []
        for turn in range(turns):
            picture = [noise(10 * seed + turn, 64, 64 + 32 * (seed % 2))] if images else []
            messages.append(Message("user", Observation("Well? " * (1 + seed), *picture)))
            settings = Sampling(**{"max_tokens": 5 + 2 * seed, "temperature": 0.7, **sampling})
            request = Request(list(messages), settings, turns * index + turn, continues=True, episode=index)
            replies.append(await model.generate(request))
            messages.append(Message("assistant", Observation(replies[-1].text), replies[-1].trace))
        return replies

    async def run():
        return await asyncio.gather(*(one(index, seed) for index, seed in enumerate(seeds)))

    return asyncio.run(run())


def as_episodes(conversations):
    """With rewards that differ, in one group."""
    return [
        Episode(
            "talk",
            index,
            tuple(Turn(Observation(), reply, rewards={"task": index - turn / 2}) for turn, reply in enumerate(replies)),
            Ending.TURN_LIMIT,
        )
        for index, replies in enumerate(conversations)
    ]


def learner(network, temperature=0.7, tokens=4096, made=None, **stage):
    settings = Stage.model_validate({"kind": "rl", "steps": 1, "lr": 1e-3, "group_size": 2, **stage})
    made, sampling = made or Learner(network, tokens), Sampling(200, temperature)
    if settings.algorithm:
        made.begin_stage(settings, policy_objective(settings.algorithm, sampling, settings.loss))
    else:
        made.begin_stage(settings, Objective(partial(NllLoss, settings.loss)))
    return made


def credit(episodes, learner):
    return assign_credit(episodes, learner.stage.algorithm, learner)


def gradient(learner, batch, tokens=4096):
    """The whole batch's, as one vector."""
    learner.backward(batch.split(None, learner.policy.device)[0], tokens)
    parameters = [parameter for group in learner.optimizer.param_groups for parameter in group["params"]]
    return torch.cat([torch.zeros_like(p).flatten() if p.grad is None else p.grad.flatten() for p in parameters])


def watch(module, measure):
    """A list that gains `measure` of the module's input at each call."""
    seen = []
    module.register_forward_pre_hook(lambda _, arguments: seen.append(measure(arguments[0])))
    return seen


def logit_rows(network):
    """A list that gains the number of tokens at each call of the model's head."""
    seen = []
    network.head.register_forward_hook(lambda *call: seen.append(call[2].shape[-2]))
    return seen


def prefixes(sequences):
    return {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
