import itertools
import math
import pickle
import subprocess
import sys
from random import Random

import numpy as np
import pytest

from benchmarks.suite.blind import DIRECTIONS, room_graph, route_wins
from benchmarks.suite.wrong_target import WrongTarget
from tests.games import run_episodes, spec
from worldloop import UsageError
from worldloop.envs import camera
from worldloop.envs.manipulation.env import Manipulation
from worldloop.envs.navigation import Navigation, scene
from worldloop.envs.navigation.furniture import KINDS
from worldloop.envs.navigation.rooms import Piece, Pose, Room, generate
from worldloop.episode import Observation, image_digest
from worldloop.rollout.scripted import SCRIPTED

pytestmark = pytest.mark.needs("libosmesa6")

KIND = {kind.name: kind for kind in KINDS}


def staged(pose, *pieces):
    """The first piece is the target."""
    game = Navigation(size=64)
    game.reset(0)
    game.room, game.target, game.pose = Room(6, 6, pieces, 0), pieces[0], pose
    game.steps = game.room.steps_to(pieces[0])
    game.scene = scene.Scene(game.room)
    return game


def columns_showing(game, name):
    """Where the image changes when a piece is taken away."""
    model, data = game.model, game.data
    body, images = model.body(name), []
    for depth in (0, -10):
        body.pos[2] = depth
        camera.load_mujoco().mj_kinematics(model, data)
        images.append(np.asarray(game._observe().images[0]))
    body.pos[2] = 0
    return np.nonzero((images[0] != images[1]).any(2))[1]


def test_moves_are_half_a_metre_from_where_one_faces_and_turns_are_right_angles():
    game = staged(Pose((5, 3), 0), Piece(KIND["lamp"], 2.75, 5.5, 2))
    places = []
    for action in ["move_ahead", "Move Left", "rotateright", "moveahead", "move_right", "move_back"]:
        assert game.step(action).observation.text.startswith("Your last action worked.")
        places.append(game.pose.position)
    assert places == [(2.75, 2.25), (2.25, 2.25), (2.25, 2.25), (2.75, 2.25), (2.75, 1.75), (2.25, 1.75)]
    assert (game.state().target.direction, round(game.state().target.distance, 2)) == ("left", 3.78)


def test_walls_furniture_and_the_neck_stop_a_move_which_is_still_valid():
    game = staged(Pose((0, 2), 0), Piece(KIND["lamp"], 5.5, 5.5, 2), Piece(KIND["fridge"], 0.4, 2.0, 3))
    for action in ("move_left", "move_ahead"):
        step = game.step(action)
        assert step.valid and "did not work" in step.observation.text and game.pose.cell == (0, 2)
    assert ["worked" in game.step("look_up").observation.text for _ in range(3)] == [True, True, False]
    assert not game.step("fly").valid


def test_success_is_coming_within_a_metre_and_a_half():
    game = staged(Pose((5, 6), 0), Piece(KIND["lamp"], 2.75, 5.5, 2))
    steps = [game.step("move_ahead") for _ in range(2)]  # to 1.75 m, and to 1.25 m
    assert [(step.reward, step.terminated, step.success) for step in steps] == [(0, False, False), (10, True, True)]


def test_the_image_is_100_degrees_wide_and_agrees_with_the_state():
    for facing, (east, north) in enumerate([(0, 1), (-1, 0), (0, -1), (1, 0)]):
        left = Piece(KIND["lamp"], 2.75 + 2 * east - 1.2 * north, 2.75 + 2 * north + 1.2 * east, 0)
        game = staged(Pose((5, 5), facing, 0), left)
        assert game.state().target.bearing == pytest.approx(math.degrees(math.atan(0.6)))
        assert columns_showing(game, "lamp").mean() == pytest.approx(
            31.5 - 32 * 0.6 / math.tan(math.radians(50)), abs=1
        )


def test_the_state_lists_only_what_shows_and_a_task_starts_with_its_target_in_view():
    game = Navigation(size=64)
    for seed in range(12):
        game.reset(seed)
        state = game.state()
        assert state.target.distance >= 3 and len(state.others) <= 5
        assert all(len(columns_showing(game, seen.name)) for seen in (state.target, *state.others))
    hidden = staged(Pose((5, 2), 0), *(Piece(KIND[name], 2.75, y, 2) for name, y in [("wardrobe", 3), ("stove", 5.5)]))
    assert hidden.state().others == ()


def test_no_piece_touches_another_or_leaves_the_room():
    for room in (generate(Random(seed)) for seed in range(200)):
        assert len({piece.kind.name for piece in room.pieces}) == len(room.pieces) >= 5
        for one, other in itertools.combinations(room.pieces, 2):
            assert (
                abs(one.x - other.x) > one.half[0] + other.half[0] or abs(one.y - other.y) > one.half[1] + other.half[1]
            )
        assert all(
            p.half[0] <= p.x <= room.width - p.half[0] and p.half[1] <= p.y <= room.depth - p.half[1]
            for p in room.pieces
        )


def test_one_set_names_the_target_and_the_other_never_names_any_furniture():
    base, need = Navigation("base", 16), Navigation("common_sense", 16)
    assert base.reset(3).text == f"Go to the {base.target.kind.name}."
    assert need.reset(3).text.removesuffix(" Go to what I need.") in base.target.kind.needs
    names = [f" {word}" for kind in KINDS for word in (kind.name, *kind.synonyms)]
    assert [text for kind in KINDS for text in kind.needs if any(name in text.lower() for name in names)] == []


def test_the_expert_arrives_and_a_random_walk_seldom_does():
    game = spec("navigation", size=16)
    solved = {name: sum(e.success for e in run_episodes(player, game, range(20))) for name, player in SCRIPTED.items()}
    assert solved["expert"] == 20 and solved["random"] < 6


def test_the_expert_steps_sideways_first_and_so_keeps_the_target_in_view():
    game, moves = staged(Pose((2, 2), 0), Piece(KIND["lamp"], 4.25, 5.25, 2)), []
    while not (moves.append(game.expert()) or game.step(moves[-1]).terminated):
        assert game.room.shows(game.target, game.pose)
    # From 3 m aside and 4 m ahead, no fewer moves come within 1.5 m than those that end 1 m aside and 1 m ahead.
    assert moves == ["move_right"] * 4 + ["move_ahead"] * 6


def test_only_the_images_that_are_read_are_rendered(monkeypatch):
    rendered = []
    monkeypatch.setattr(scene, "render", lambda *given: rendered.append(given) or camera.render(*given))
    (episode,) = run_episodes(SCRIPTED["expert"], spec("navigation", size=16), [3])
    assert all(turn.observation.images for turn in episode.turns)
    assert len(rendered) == len(episode.turns) < sum(len(turn.actions) for turn in episode.turns)


def test_an_observation_that_is_read_late_shows_its_own_room_and_pose():
    game, actions = Navigation(size=32), ["turn_left", "look_down", "turn_left"]
    at_once = [Observation(*game.reset(4).parts), *(Observation(*game.step(one).observation.parts) for one in actions)]
    late = [game.reset(4), *(game.step(one).observation for one in actions)]
    game.reset(5)
    assert late[::-1] == at_once[::-1] and at_once == late and late[0] != at_once[1]
    sent = pickle.loads(pickle.dumps(late))
    assert sent == at_once and {type(one) for one in sent} == {Observation}


def test_the_benchmarks_blind_route_wins_the_rooms_that_it_wins_in_the_game():
    route, game = [0] * 4 + [1] * 5 + [2] + [0] * 5 + [3] * 10, Navigation(size=16)

    def wins(seed):
        game.reset(seed)
        return any(game.step(f"move_{DIRECTIONS[way]}").success for way in route)

    won = [wins(seed) for seed in range(12)]
    assert [route_wins(route, *room_graph(range(seed, seed + 1))) for seed in range(12)] == won
    assert 0 < route_wins(route, *room_graph(range(12))) == sum(won) / 12 < 1


def test_another_process_draws_the_same_tasks_and_can_still_import_triton():
    script = (
        "import importlib.util\nfrom worldloop.episode import image_digest\n"
        "from worldloop.envs.navigation import Navigation\n"
        "from worldloop.envs.manipulation.env import Manipulation\n"
        "for game in Navigation(size=32), Manipulation(size=32):\n"
        "    game.reset(5); seen = game.step(game.expert()).observation\n"
        "    print(image_digest(seen.images[0]), len(seen.text), game.task_key())\n"
        "if importlib.util.find_spec('triton'): import triton"
    )

    expected = ""
    for game in Navigation(size=32), Manipulation(size=32):
        game.reset(9)
        game.reset(5)
        seen = game.step(game.expert()).observation
        expected += f"{image_digest(seen.images[0])} {len(seen.text)} {game.task_key()}\n"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == expected


def test_with_nothing_to_render_with_the_error_names_the_package(monkeypatch):
    monkeypatch.setattr(camera, "backend", lambda: None)
    with pytest.raises(UsageError, match="apt-get install libosmesa6"):
        camera.load_mujoco.__wrapped__()


def test_the_benchmarks_wrong_target_changes_only_the_name_in_the_task():
    real, wrong = Navigation("base", size=16), WrongTarget("base", size=16)
    for seed in range(10):
        seen, misnamed = real.reset(seed), wrong.reset(seed)
        others = {f"Go to the {piece.kind.name}." for piece in real.room.pieces} - {seen.text}
        assert misnamed.text in others and misnamed.images == seen.images and wrong.steps == real.steps
