import asyncio
import random

import pytest

from tests.games import Doors, GuessTheNumber, spec
from worldloop import Observation, State
from worldloop.rollout.checks import check_env


class IgnoresItsSeed(Doors):
    def reset(self, seed):
        return Observation(super().reset(seed).text, str(random.random()))


class Fragile(Doors):
    def step(self, action):
        return super().step(self.actions[self.actions.index(action)])


class Peeking(State):
    def __init__(self, game):
        self.game = game

    def describe(self, representation):
        return self.game.door

    def score(self, statement, representation):
        return float(statement == self.game.door)


class LiveState(Doors):
    def state(self):
        return Peeking(self)

    def step(self, action):
        step, self.door = super().step(action), "none"
        return step


class OneKey(Doors):
    def task_key(self):
        return "door"


class Shared(Doors):
    def reset(self, seed):
        observation = super().reset(seed)
        Shared.latest = self.door
        return observation

    def step(self, action):
        self.door = Shared.latest
        return super().step(action)


def statuses(env):
    return {finding.check: finding.status for finding in asyncio.run(check_env(spec(env)))}


@pytest.mark.parametrize("env", ["frozenlake", "sokoban", "examples/key_and_door.py:KeyAndDoor"])
def test_the_shipped_environments_pass_every_check(env):
    assert set(statuses(env).values()) == {"ok"}


def test_what_is_optional_is_only_noted():
    assert set(statuses(GuessTheNumber).values()) == {"ok", "note"}


@pytest.mark.parametrize(
    ("env", "check"),
    [
        (IgnoresItsSeed, "repeatable"),
        (Shared, "repeatable"),
        (Fragile, "bad actions"),
        (LiveState, "state"),
        (OneKey, "held out"),
    ],
)
def test_each_fault_fails_its_own_check(env, check):
    assert [name for name, status in statuses(env).items() if status == "fail"] == [check]
