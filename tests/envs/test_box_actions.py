"""Gymnasium games with continuous actions."""

import asyncio

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from tests.games import Says, run_episodes, spec
from worldloop import UsageError, evaluate
from worldloop.envs.adapters.box_actions import BoxActions
from worldloop.episode import Reply
from worldloop.rollout.checks import check_env
from worldloop.rollout.scripted import SCRIPTED

GRID = Box(np.float32([[-0.4, 1], [-np.inf, 0]]), np.float32([[0.4, 3], [np.inf, 0.001]]))


def pendulum(*replies):
    game = spec("gym:Pendulum-v1", view="text", config={"max_episode_steps": len(replies)})
    (episode,) = run_episodes(Says(*replies), game, strategy="no_think")
    return episode


def true_rewards(seed, torques):
    game = gymnasium.make("Pendulum-v1")
    game.reset(seed=seed)
    return [game.step(np.float32([torque]))[1] for torque in torques]


def test_pendulum_gets_the_numbers_that_were_written_and_is_scored_by_its_return():
    episode = pendulum(*(f"<answer>{action}</answer>" for action in ("1.5", "[-2]", "\u22122.5e-1")))
    rewards = true_rewards(episode.seed, [1.5, -2, -0.25])
    assert [turn.reward for turn in episode.turns] == pytest.approx(rewards)
    assert all(turn.valid for turn in episode.turns) and not episode.success
    assert (episode.metric, episode.score) == ("return", pytest.approx(sum(rewards)))
    assert "shape (1,)" in episode.instructions and "torque: from -2.0 to 2.0" in episode.instructions
    assert episode.turns[0].observation.text.startswith("cos(angle): ")


def test_a_bad_action_is_invalid_and_does_not_escape_the_cost_of_its_step():
    actions = ("9", "-1e300", "nan", "inf", "1e999", "1, 1", "left", "")
    episode = pendulum(*(f"<answer>{action}</answer>" for action in actions), "no answer at all")
    assert [turn.reward for turn in episode.turns] == pytest.approx(true_rewards(episode.seed, [2, -2, *[0] * 7]))
    assert not any(turn.valid for turn in episode.turns)
    assert episode.turns[1].observation.text.startswith("Your action was out of range, so this was played: 2.0\n")


class Swings:
    async def generate(self, request):
        velocity = float(request.messages[-1].content.text.rpartition(" ")[2])
        return Reply(f"<answer>{1 if velocity >= 0 else -1}</answer>")


def test_the_mountain_car_succeeds_at_its_goal():
    (episode,) = run_episodes(Swings(), spec("gym:MountainCarContinuous-v0", view="text"), strategy="no_think")
    assert (episode.metric, episode.success) == ("success", True)
    assert episode.reward == pytest.approx(100 - 0.1 * len(episode.turns))


@pytest.mark.parametrize(
    ("space", "action", "played", "valid"),
    [
        (GRID, "[[0.4, 1], [-7e3, .001]]", [[0.4, 1], [-7000, 0.001]], True),
        (GRID, "-0.4 +3 0 0", [[-0.4, 3], [0, 0]], True),
        (GRID, "0.41, 0, 1e39, 0", [[0.4, 1], [np.finfo(np.float32).max, 0]], False),
        (GRID, "0, 2, 0", [[0, 1], [0, 0]], False),
        (GRID, "0, 2, 1_0, 0", [[0, 1], [0, 0]], False),
        (Box(1, 5, (2,), np.int64), "2, 5.0", [2, 5], True),
        (Box(1, 5, (2,), np.int64), "2, 2.5", [1, 1], False),
        (Box(-1, 1, ()), "0.5", 0.5, True),
    ],
)
def test_whatever_is_written_the_game_gets_an_action_of_its_space(space, action, played, valid):
    array, fault = BoxActions(space).read(action)
    assert space.contains(array) and np.array_equal(array, np.array(played, space.dtype)) and valid == (not fault)


@pytest.mark.parametrize("space", [GRID, Box(1, 5, (2,), np.int64), Box(1000, 1001, (1,))])
def test_samples_are_valid_and_varied(space):
    box = BoxActions(space)
    box.seed(0)
    samples = [box.sample() for _ in range(100)]
    assert len(set(samples)) > 20 and not any(box.read(sample)[1] for sample in samples)


def test_an_action_of_too_many_numbers_is_refused():
    with pytest.raises(UsageError, match="has 1,024 numbers, and only 1 to 256"):
        BoxActions(Box(0, 1, (32, 32)))


def test_random_play_covers_the_range():
    result = evaluate("gym:Pendulum-v1", "random", options={"view": "text"}, episodes=2)
    turns = [turn for episode in result.episodes for turn in episode.turns]
    counts, _ = np.histogram([float(turn.actions[0]) for turn in turns], bins=4, range=(-2, 2))
    assert counts.sum() == 400 and counts.min() > 70 and all(turn.valid for turn in turns)
    assert (result.scores.metric, result.scores.score) == ("return", pytest.approx(result.scores.mean_reward))


@pytest.mark.parametrize("name", ["gym:Pendulum-v1", "gym:MountainCarContinuous-v0"])
def test_the_real_games_pass_their_checks_with_images(name):
    findings = {one.check: one.status for one in asyncio.run(check_env(spec(name, config={"max_episode_steps": 3}), 2))}
    assert "fail" not in findings.values() and findings["random"] == findings["repeatable"] == "ok"


def test_games_on_several_threads_draw_what_one_draws_alone():
    def played(concurrency):
        game = spec("gym:Pendulum-v1", config={"max_episode_steps": 8})
        episodes = run_episodes(SCRIPTED["random"], game, range(16), concurrency=concurrency, strategy="no_think")
        return [turn.observation.fingerprint() for episode in episodes for turn in episode.turns]

    assert played(8) == played(1)
