import asyncio
import random
from dataclasses import replace

import pytest

from tests.games import Doors, GuessTheNumber, spec
from tests.unruly import OneDisplay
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


class QuitsForAll(Doors):
    def __init__(self):
        super().__init__()
        QuitsForAll.running = True

    def step(self, action):
        return super().step(action if QuitsForAll.running else "nothing")

    def close(self):
        QuitsForAll.running = False


@pytest.fixture(autouse=True)
def _no_window(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_NO_SIGNAL_HANDLERS", "1")


def statuses(env, seeds=20, **limits):
    return {finding.check: finding.status for finding in asyncio.run(check_env(replace(spec(env), **limits), seeds))}


def test_workers_part_instances_that_would_share_a_display():
    assert statuses(OneDisplay, 3, workers=2)["independent"] == "ok"


def test_an_environment_with_one_instance_is_checked_without_a_second():
    found = statuses("frozenlake", 3, workers=1)
    assert (found["repeatable"], found["independent"], found["expert"]) == ("ok", "note", "ok")


@pytest.mark.needs("libosmesa6")
@pytest.mark.parametrize("env", ["navigation", "manipulation"])
def test_the_mujoco_environments_pass_every_check(env):
    assert set(statuses(env, 4, options={"size": 32}).values()) == {"ok"}


@pytest.mark.parametrize("env", ["frozenlake", "sokoban", "examples/key_and_door.py:KeyAndDoor"])
def test_the_shipped_environments_pass_every_check(env):
    assert set(statuses(env).values()) == {"ok"}


def test_what_is_optional_is_only_noted():
    assert set(statuses(GuessTheNumber).values()) == {"ok", "note"}


@pytest.mark.parametrize(
    ("env", "check"),
    [
        (IgnoresItsSeed, "repeatable"),
        (Shared, "independent"),
        (OneDisplay, "independent"),
        (QuitsForAll, "independent"),
        (Fragile, "bad actions"),
        (LiveState, "state"),
        (OneKey, "held out"),
    ],
)
def test_each_fault_fails_its_own_check(env, check):
    assert [name for name, status in statuses(env).items() if status == "fail"] == [check]
