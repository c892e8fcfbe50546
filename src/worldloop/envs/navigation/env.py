"""The `navigation` environment."""

import math
import re
from functools import partial
from random import Random
from typing import Any

from worldloop.envs.base import Env, LazyObservation
from worldloop.envs.camera import load_mujoco
from worldloop.envs.navigation.rooms import Piece, Pose, Room, generate
from worldloop.envs.navigation.scene import Scene
from worldloop.envs.options import require, require_choice, require_kind
from worldloop.episode import Observation, Step
from worldloop.reasoning.states.egocentric import Bearings, Sighting
from worldloop.text import prompt

_MOVES = {"move_ahead": 0, "move_left": 1, "move_right": 3, "move_back": 2}  # in quarter turns to the left
_TURNS = {"turn_left": 1, "turn_right": 3}
_LOOKS = {"look_up": 30, "look_down": -30}
_SPELLINGS = {action.replace("_", ""): action for action in (*_MOVES, *_TURNS, *_LOOKS)}
_SPELLINGS |= {"moveforward": "move_ahead", "rotateleft": "turn_left", "rotateright": "turn_right"}
_PITCHES = range(-75, 46)
_SETS = ("base", "common_sense")
_NEAREST_START = 3.0
_LONGEST_WALK = 18
_SIGHTINGS = 5


class Navigation(Env):
    """Walk to a piece of furniture in a generated room, seen in the first person."""

    max_turns = 5
    actions_per_turn = 5
    reply_tokens = 256
    actions = (*_MOVES, *_TURNS, *_LOOKS)
    blocking = False

    pose: Pose

    def __init__(self, tasks: str = "all", size: int = 256, in_view: bool = True) -> None:
        require_choice("tasks", tasks, ("all", *_SETS))
        require("size", size, 16, 1024)
        require_kind("in_view", in_view, bool, "true or false")
        self.tasks, self.size, self.in_view = tasks, size, in_view
        self.instructions = prompt("envs", "navigation")
        self.mujoco = load_mujoco()  # so that a missing renderer is reported before the first episode

    @property
    def model(self) -> Any:
        """The present room's `MjModel`."""
        return self.scene.compiled[0]

    @property
    def data(self) -> Any:
        """The present room's `MjData`."""
        return self.scene.compiled[1]

    def reset(self, seed: int) -> Observation:
        random = Random(seed)
        while not self._begin_in(generate(random), random):
            pass
        kind, chosen = self.target.kind, random.choice(_SETS)
        wording = f"navigation_{chosen if self.tasks == 'all' else self.tasks}"
        self.task = prompt("envs", wording, name=kind.name, need=random.choice(kind.needs))
        self.scene = Scene(self.room)
        return self._observe()

    def step(self, action: str) -> Step:
        known, before = _SPELLINGS.get(re.sub("[ _-]", "", action.strip().lower())), self.pose
        if known in _MOVES and (cell := before.beside(_MOVES[known])) in self.room.free:
            self.pose = before._replace(cell=cell)
        elif known in _TURNS:
            self.pose = before._replace(facing=(before.facing + _TURNS[known]) % 4)
        elif known in _LOOKS and before.pitch + _LOOKS[known] in _PITCHES:
            self.pose = before._replace(pitch=before.pitch + _LOOKS[known])
        won = self.steps[self.pose.cell] == 0
        seen = self._observe(prompt("envs", "navigation_failed" if self.pose == before else "navigation_worked"))
        return Step(seen, reward=10.0 * won, terminated=won, success=won, valid=known is not None)

    def state(self) -> Bearings:
        seen = [piece for piece in self.room.pieces if piece is not self.target and self.room.shows(piece, self.pose)]
        nearest = sorted((_sighting(piece, self.pose) for piece in seen), key=lambda one: one.distance)[:_SIGHTINGS]
        names = {piece.kind.name: piece.kind.synonyms for piece in self.room.pieces}
        return Bearings(_sighting(self.target, self.pose), tuple(nearest), names)

    def expert(self) -> str:
        """Of the shortest ways, it takes the one that keeps the target nearest to the middle of the image."""

        def cost(move: str) -> tuple[float, float]:
            after = self.pose._replace(cell=self.pose.beside(_MOVES[move]))
            return self.steps.get(after.cell, math.inf), abs(_sighting(self.target, after).bearing)

        return min(_MOVES, key=cost)

    def task_key(self) -> str:
        # The whole room: an agent that trains in one would learn its way to the other pieces too.
        layout = ", ".join(f"{piece.kind.name} {piece.x} {piece.y}" for piece in self.room.pieces)
        return f"{self.room.width} by {self.room.depth}: {layout}"

    def _begin_in(self, room: Room, random: Random) -> bool:
        """Chooses a target and a start. False if the room has no start for that target."""
        self.room, self.target = room, random.choice(room.pieces)
        self.steps = room.steps_to(self.target)
        poses = [
            (cell, facing)
            for cell, count in sorted(self.steps.items())
            if count <= _LONGEST_WALK
            for facing in range(4)
        ]
        while poses:
            self.pose = Pose(*poses.pop(random.randrange(len(poses))))
            far = math.dist(self.pose.position, (self.target.x, self.target.y)) >= _NEAREST_START
            if far and (not self.in_view or room.shows(self.target, self.pose)):
                return True
        return False

    def _observe(self, *notes: str) -> Observation:
        return LazyObservation(partial(self.scene.view, self.pose, self.size), " ".join([*notes, self.task]))


def _sighting(piece: Piece, pose: Pose) -> Sighting:
    ahead, left = pose.offset_to(piece.x, piece.y)
    return Sighting(piece.kind.name, math.hypot(ahead, left), math.degrees(math.atan2(left, ahead)))
