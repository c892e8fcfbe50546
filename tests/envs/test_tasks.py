import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from tests.games import Doors, GuessTheNumber, spec
from worldloop import UsageError
from worldloop.envs import FrozenLake, Sokoban
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Tasks, draw


class TwoTasks(Doors):
    def task_key(self):
        return self.door


class FortyTasks(Doors):
    def task_key(self):
        return str(self.seed % 40)

    def reset(self, seed):
        return super().reset(seed % 40)


class Finite(Doors):
    def __init__(self, test=(8, 9)):
        super().__init__()
        self.test = test

    def splits(self):
        return {"train": range(6), "validation": [6, 7], "test": self.test}


def with_tasks(use, *specs):
    async def run():
        async with EnvPool() as pool:
            return await use(*[await Tasks.open(one, pool) for one in specs])

    return asyncio.run(run())


@pytest.mark.parametrize(("name", "game"), [("frozenlake", FrozenLake(view="text")), ("sokoban", Sokoban(view="text"))])
def test_no_board_is_in_two_splits(name, game):
    async def splits(tasks):
        return (
            await draw([tasks], 0, 0, 10_000, 1),
            await tasks.first("validation", 200),
            await tasks.first("test", 500),
        )

    boards = [[game.reset(task.seed).text for task in split] for split in with_tasks(splits, spec(name, view="text"))]
    assert len(set(boards[2])) == 500
    # Nor does one become the other when the player, or a box, moves.
    train, validation, test = ({board.translate(str.maketrans("PXS√", "__OO")) for board in split} for split in boards)
    assert not (train & test or train & validation or validation & test)


def test_without_a_key_seeds_are_split_and_not_called_held_out():
    async def use(tasks):
        seeds = [{task.seed for task in await tasks.first(split, 50)} for split in ("train", "test")]
        return tasks.held_out, seeds[0] & seeds[1]

    assert with_tasks(use, spec(GuessTheNumber)) == (False, set())


def test_declared_splits_are_used_as_they_are():
    async def use(tasks):
        return tasks.held_out, await tasks.first("test", 5), await draw([tasks], 0, 0, 100, 1)

    held_out, test, train = with_tasks(use, spec(Finite))
    assert held_out and [task.seed for task in test] == [8, 9] and {task.seed for task in train} == set(range(6))
    with pytest.raises(UsageError, match="seed 5 in both train and test"):
        with_tasks(use, spec(Finite, test=[5]))


def test_a_small_split_is_not_padded_with_repeats(caplog):
    found = with_tasks(lambda tasks: tasks.first("test", 100), spec(FortyTasks))
    assert 0 < len(found) == len({task.seed % 40 for task in found}) < 40
    assert f"only {len(found)} distinct test tasks" in caplog.text


def test_an_empty_split_is_an_error():
    with pytest.raises(UsageError, match="no test task"):
        with_tasks(lambda tasks: tasks.first("test", 1), spec(TwoTasks))


def test_environments_are_mixed_by_weight_and_groups_share_a_task():
    mix = replace(spec(Doors), weight=3), spec(GuessTheNumber)
    tasks = with_tasks(lambda *sources: draw(sources, 0, 0, 400, 2), *mix)
    assert Counter(task.env.label for task in tasks)["Doors"] / 800 == pytest.approx(0.75, abs=0.06)
    assert all(
        (a.env, a.seed) == (b.env, b.seed) and a.stream != b.stream
        for a, b in zip(tasks[::2], tasks[1::2], strict=True)
    )
