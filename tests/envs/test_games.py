import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.rooms import StoredRooms, store_levels
from benchmarks.suite.blind import HARD_LAKE, HARD_ROOM, pushes_greedily, safest_path
from tests.games import run_episodes, spec
from worldloop import evaluate
from worldloop.envs import FrozenLake, Sokoban
from worldloop.envs.grid import MOVES, shortest_path
from worldloop.rollout.scripted import SCRIPTED


def lake(**options):
    game = FrozenLake(view="text", **options)
    game.reset(0)
    game.player, game.goal, game.holes = (0, 0), (0, 2), {(1, 0)}
    return game


def room():
    game = Sokoban(view="text")
    game.floor = frozenset((1, column) for column in range(1, 5))
    game.player, game.boxes, game.targets = (1, 1), frozenset({(1, 2)}), frozenset({(1, 4)})
    return game


def test_the_goal_rewards_ten_and_the_edge_holds():
    game = lake()
    assert game.step("UP").observation.text == "P _ G _\nO _ _ _\n_ _ _ _\n_ _ _ _"
    assert game.step(" right ").reward == 0
    step = game.step("Right")
    assert (step.reward, step.terminated, step.success, step.observation.text[:7]) == (10, True, True, "_ _ √ _")


def test_a_hole_ends_the_episode():
    step = lake().step("Down")
    assert (step.reward, step.terminated, step.success) == (0, True, False)
    assert step.observation.text.splitlines()[1] == "X _ _ _"


def test_slipping_goes_sideways():
    game = lake(slip=1.0)
    game.player = (2, 2)
    game.step("Up")
    assert game.player in [(2, 1), (2, 3)]


def test_a_fifth_of_the_free_tiles_are_holes():
    game = FrozenLake(view="text")
    holes = sum(game.reset(seed).text.count("O") for seed in range(2000))
    assert holes / (2000 * 14) == pytest.approx(0.2, abs=0.015)


def test_sokoban_rewards_a_box_on_its_target_and_penalises_each_move():
    game = room()
    steps = [game.step(move) for move in ("Up", "Right", "Right")]
    assert [step.reward for step in steps] == pytest.approx([-0.1, -0.1, 10.9])
    assert steps[-1].success and steps[-1].observation.text.splitlines()[1] == "# _ _ P √ #"


def test_a_box_off_its_target_costs_one_and_walls_and_boxes_block():
    game = room()
    game.boxes, game.targets = frozenset({(1, 2), (1, 4)}), frozenset({(1, 2), (1, 1)})
    pushed, blocked = game.step("Right"), game.step("Right")
    assert pushed.reward == pytest.approx(-1.1)
    assert blocked.observation.text.splitlines()[1] == "# O S X X #"


@pytest.mark.parametrize("game", [lake(), room()])
def test_an_unknown_action_is_invalid_and_free(game):
    step = game.step("Jump")
    assert (step.valid, step.reward, step.terminated) == (False, 0, False)


def test_every_sokoban_level_takes_one_to_five_moves():
    episodes = run_episodes(SCRIPTED["expert"], spec("sokoban", view="text"), range(150))
    assert all(episode.success for episode in episodes)
    assert {sum(len(turn.actions) for turn in episode.turns) for episode in episodes} == {1, 2, 3, 4, 5}


def test_the_sokoban_expert_agrees_with_a_full_search_on_its_plan_and_off_it():
    game, generator, lost = Sokoban(view="text", boxes=2, min_solution=4, max_solution=8), random.Random(0), 0
    for seed in range(30):
        game.reset(seed)
        for _ in range(10):
            path = shortest_path((game.player, game.boxes), game._pushed, lambda one: one[1] == game.targets, 20)
            assert game.expert() == (path or ["Up"])[0]
            lost += path is None
            game.step(game.expert() if generator.random() < 0.7 else generator.choice(game.actions))
    assert 0 < lost < 150


def test_the_sokoban_expert_takes_a_room_of_plain_sets_and_follows_its_changes():
    game = room()
    game.floor, game.targets = set(game.floor), set(game.targets)
    assert game.expert() == "Right"
    game.floor.remove((1, 3))
    assert game.expert() == "Up"


def test_a_seed_names_the_sokoban_level_that_the_first_release_gave_it():
    board = Sokoban(view="text", boxes=2, max_solution=8).reset(3).text.replace(" ", "")
    assert board.split() == ["######", "#__#_#", "#P___#", "#_XO_#", "#_XO_#", "######"]


def test_stored_rooms_are_the_levels_of_their_seeds(tmp_path):
    store_levels(path := tmp_path / "levels.json", count=2)
    stored, generated = StoredRooms(str(path)), Sokoban(**HARD_ROOM)
    for seed in range(2):
        assert stored.reset(seed + 2).fingerprint() == generated.reset(seed).fingerprint()
        assert (stored.task_key(), stored.expert()) == (generated.task_key(), generated.expert())


def test_the_frozenlake_expert_never_falls_in():
    episodes = run_episodes(SCRIPTED["expert"], spec("frozenlake", view="text"), range(300))
    assert all(episode.success or len(episode.turns) == 3 for episode in episodes)
    assert sum(episode.success for episode in episodes) >= 297


@pytest.mark.parametrize(("name", "options"), [("frozenlake", HARD_LAKE), ("sokoban", HARD_ROOM)])
def test_the_harder_settings_take_as_many_moves_as_they_say(name, options):
    episodes = run_episodes(SCRIPTED["expert"], replace(spec(name, view="text", **options), max_turns=5), range(10))
    lengths = [sum(len(turn.actions) for turn in episode.turns) for episode in episodes]
    assert all(episode.success for episode in episodes)
    assert options["min_solution"] == min(lengths) < max(lengths) <= options["max_solution"]


@pytest.mark.parametrize(("name", "options"), [("frozenlake", {}), ("sokoban", {"max_solution": 7})])
@pytest.mark.parametrize(("max_turns", "warns"), [(1, True), (2, False)])
def test_too_few_turns_for_any_solution_are_pointed_out(name, options, max_turns, warns, caplog):
    evaluate(name, "expert", options={"min_solution": 6, **options}, max_turns=max_turns, episodes=1)
    assert ("each needs 6 actions or more" in caplog.text) == warns


@pytest.mark.parametrize("name", ["frozenlake", "sokoban"])
@pytest.mark.parametrize(("max_solution", "warns"), [(7, True), (6, False)])
def test_too_few_turns_for_the_longest_solution_are_pointed_out(name, max_solution, warns, caplog):
    evaluate(name, "expert", options={"max_solution": max_solution}, max_turns=2, episodes=1)
    assert (f"can need {max_solution} actions, and max_turns=2 allows 6" in caplog.text) == warns


@pytest.mark.parametrize(
    ("options", "warns"), [({"size": 8}, True), ({}, False), ({"size": 3, "max_solution": 20}, False)]
)
def test_a_lakes_size_decides_whether_the_usual_turns_are_enough(options, warns, caplog):
    evaluate("frozenlake", "expert", options=options, episodes=1)
    assert ("can need" in caplog.text) == ("(--max-turns) to 5 or more" in caplog.text) == warns


@pytest.mark.parametrize("game", [FrozenLake, Sokoban])
def test_a_reversed_range_of_solutions_names_both_options(game):
    with pytest.raises(ValueError, match="min_solution is above max_solution, which is 6"):
        game(min_solution=9, max_solution=6)


def test_a_lake_that_cannot_exist_is_refused():
    with pytest.raises(ValueError, match="no lake that takes 3 moves"):
        FrozenLake(size=2, min_solution=3).reset(0)


def test_the_safest_path_goes_round_the_likeliest_hole():
    lakes = [{(0, 1)}, {(0, 1)}, {(1, 1)}, {(0, 1), (1, 1), (2, 1)}]
    crossed, cells = safest_path(3, (0, 0), (0, 2), lakes)
    assert crossed == 3 and (2, 1) in cells


def test_greedy_pushes_solve_a_corridor_and_fail_where_the_nearest_push_is_a_dead_end():
    game = room()
    assert pushes_greedily(game, list(MOVES))
    # Pushed right, the box stands against the right wall with no floor above it. It has to go down first.
    game.floor = frozenset({(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (2, 2)})
    game.player, game.boxes, game.targets = (1, 0), frozenset({(1, 1)}), frozenset({(2, 2)})
    assert game.expert() == "Up" and not pushes_greedily(game, list(MOVES))


@pytest.mark.parametrize("game", [FrozenLake(tile=16), Sokoban(tile=16)])
def test_images_carry_no_text_and_tell_all_boards_apart(game):
    seen = {game.reset(seed).fingerprint(): tuple(game.board()) for seed in range(100)}
    assert len(set(seen.values())) == len(seen) > 90
    assert game.reset(0).text == "" and game.reset(0).images[0].size == (16 * game.size,) * 2


def test_a_seed_names_the_same_task_in_every_process():
    code = "from worldloop.envs import *; print([game().reset(7).fingerprint() for game in (FrozenLake, Sokoban)])"
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": salt})
        for salt in "12"
    }
    assert len(outputs) == 1
