"""Any Gymnasium environment with discrete or continuous actions."""

import contextlib
import enum
import importlib
import os
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from worldloop.envs.adapters.base import Adapter, claimed_success
from worldloop.envs.adapters.box_actions import BoxActions
from worldloop.envs.options import require_choice
from worldloop.episode import Observation, Step
from worldloop.errors import UsageError
from worldloop.lazy import import_extra
from worldloop.text import prompt

_RETURN = "return"
_UNLIMITED_TURNS = 50
_SAMPLED_ACTIONS = 16
_DESCRIPTION_CHARACTERS = 600
_HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",  # or else pygame swallows SIGTERM
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
_RENDERING = threading.Lock()  # Two threads that draw with pygame at once spoil each other's images.
# Gymnasium knows an id only once its package has been imported.
_PACKAGES = {"MiniGrid": "minigrid", "BabyAI": "minigrid", "MiniWorld": "miniworld", "ALE": "ale_py"}


@dataclass(frozen=True)
class Known:
    """What is known of a Gymnasium game.

    `actions` name its discrete actions, or the numbers of a continuous one. `fields` name its observation's parts, and
    `colours` its ANSI colours.
    """

    actions: Sequence[str] = ()
    success: str = "rewarded"
    fields: Sequence[str] = ()
    colours: Mapping[str, str] = field(default_factory=dict)

    def board(self, rendering: str) -> str:
        """Returns a rendering without its colours. Only they show where some things are, so those are listed."""
        text, marks = "", []
        active: list[str] = []
        for index, piece in enumerate(re.split(r"\x1b\[([\d;]*)m", rendering.lstrip("\n"))):
            if index % 2:
                active = [*active, *piece.split(";")] if piece.strip("0") else []
                continue
            *above, line = text.split("\n")
            place = f"line {len(above) + 1}, character {len(line) + 1}"
            names = [self.colours.get(code) or ("" if self.colours else f"colour {code}") for code in active if piece]
            marks += [f'{name}: "{piece}" at {place}' for name in names if name]
            text += piece
        return "\n".join([text.rstrip(), *marks])

    def values(self, observation: Any) -> str:
        if self.fields and isinstance(observation, list) and len(observation) == len(self.fields):
            return ", ".join(f"{name}: {value}" for name, value in zip(self.fields, observation, strict=True))
        return str(observation)


_CLIFF = Known(("up", "right", "down", "left"), "terminated")
_LAKE = Known(("left", "down", "right", "up"), colours={"41": "you"})
_GAMES = {
    "CliffWalking": _CLIFF,
    "CliffWalkingSlippery": _CLIFF,
    "FrozenLake": _LAKE,
    "FrozenLake8x8": _LAKE,
    "Taxi": Known(
        ("south", "north", "east", "west", "pickup", "dropoff"),
        colours={"43": "empty taxi", "42": "taxi with the passenger", "34": "passenger", "35": "destination"},
    ),
    "Blackjack": Known(("stick", "hit"), fields=("your sum", "dealer's card", "usable ace")),
    "CartPole": Known(("left", "right"), "truncated", ("position", "velocity", "angle", "angular velocity")),
    "MountainCar": Known(("left", "coast", "right"), "terminated", ("position", "velocity")),
    "MountainCarContinuous": Known(("force",), "terminated", ("position", "velocity")),
    "Pendulum": Known(("torque",), fields=("cos(angle)", "sin(angle)", "angular velocity")),
    "Acrobot": Known(("negative", "none", "positive"), "terminated"),
    "LunarLander": Known(("none", "left_engine", "main_engine", "right_engine")),
}


def known_game(name: str) -> Known:
    return _GAMES.get(re.sub(r"-v\d+$", "", name), Known())


class Gym(Adapter):
    """A Gymnasium game. Where `info` does not say, `success` names the ending that counts as one."""

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        instructions: str | None = None,
        actions: Sequence[str] | None = None,
        seeds: Mapping[str, Any] | None = None,
        view: str | None = None,
        success: str | None = None,
    ) -> None:
        super().__init__(config, instructions, actions, seeds)
        self.known = known = known_game(self.target)
        self.success = success or known.success
        require_choice("success", self.success, ("rewarded", "terminated", "truncated"))
        require_choice("view", view or "image", ("image", "text"))
        self.game = _make(self.target, self.config, view)
        game, space = self.game.unwrapped, self.game.action_space
        self._box = None if hasattr(space, "n") else BoxActions(space, known.actions)
        if self._box and not success and known.success == "rewarded":  # Most continuous games have no goal to reach.
            self.metric = _RETURN
        self.max_turns = int(self.game.spec.max_episode_steps or getattr(game, "max_steps", 0) or _UNLIMITED_TURNS)
        about = instructions or prompt("envs", "gym", name=self.target, description=_description(game)).strip()
        self.instructions = about + "\n" + (self._set_up_box(self._box) if self._box else self._set_up_discrete())

    def _set_up_discrete(self) -> str:
        """Names the actions, and returns their instructions."""
        count = int(self.game.action_space.n)
        if self.actions and len({action.lower() for action in self.actions}) != count:
            raise ValueError(f"actions must give {count} different names, one for each of the game's actions in order")
        names = list(self.actions or _own_names(self.game.unwrapped) or self.known.actions)
        self.actions = tuple(names if len(names) == count else map(str, range(count)))
        self._numbers = {str(index): index for index in range(count)}
        self._numbers |= {name.lower(): index for index, name in enumerate(self.actions)}
        return prompt("envs", "action_list", actions=", ".join(self.actions))

    def _set_up_box(self, box: BoxActions) -> str:
        """Checks the actions that the user listed, and returns the instructions for all."""
        if wrong := [action for action in self.actions if box.read(action)[1]]:
            raise ValueError(f"actions must each be the game's numbers, within their bounds, and {wrong[0]!r} is not")
        # Every reply reaches `step`, since where rewards are costs, a turn that the game never took would earn most.
        self.lenient, self.separator, self._listed = True, ";", self.actions
        return box.instructions()

    def reset(self, seed: int) -> Observation:
        self.seen, self._return = self._observe(self.game.reset(seed=seed)[0]), 0.0
        if self._box:
            self._box.seed(seed)
            self._draw_actions(self._box)
        return self.seen

    def step(self, action: str) -> Step:
        if self._box:
            self._draw_actions(self._box)
            return self._play(*self._box.read(action))
        if (number := self._numbers.get(action.strip().lower())) is None:
            return Step(self.seen, valid=False)
        return self._play(number + int(self.game.action_space.start))

    def _draw_actions(self, box: BoxActions) -> None:
        """New draws before each choice let `random` cover the whole space."""
        self.actions = self._listed or tuple(box.sample() for _ in range(_SAMPLED_ACTIONS))

    def _play(self, action: Any, fault: str = "") -> Step:
        raw, reward, terminated, truncated, info = self.game.step(action)
        self.seen, self._return = self._observe(raw), self._return + float(reward)
        endings = {"rewarded": terminated and reward > 0, "terminated": terminated, "truncated": truncated}
        success, measures = claimed_success(info), {_RETURN: self._return} if self.metric == _RETURN else {}
        success = bool(endings[self.success] and not measures) if success is None else success
        seen = Observation(fault, *self.seen.parts) if fault else self.seen
        return Step(seen, float(reward), bool(terminated), bool(truncated), success, info, not fault, measures)

    def close(self) -> None:
        self.game.close()

    def _observe(self, raw: Any) -> Observation:
        mission = [raw["mission"]] if isinstance(raw, Mapping) and isinstance(raw.get("mission"), str) else []
        if self.game.render_mode == "rgb_array":
            with _RENDERING:
                return Observation(self.game.render(), *mission)
        if self.game.render_mode == "ansi":
            return Observation(self.known.board(str(self.game.render())), *mission)
        if hasattr(self.game.unwrapped, "pprint_grid"):
            return Observation(self.game.unwrapped.pprint_grid(), *mission)
        return Observation(self.known.values(_plain(raw)))


def _make(name: str, config: Mapping[str, Any], view: str | None) -> Any:
    for variable, value in _HEADLESS.items():
        os.environ.setdefault(variable, value)
    gymnasium = import_extra("gymnasium", "gym")
    if package := _PACKAGES.get(re.split("[-/]", name)[0]):
        try:
            importlib.import_module(package)
        except ImportError:
            raise UsageError(f"{package} is not installed; run: pip install {package}") from None
    try:
        with contextlib.closing(gymnasium.make(name, **config)) as probe:
            space, modes = probe.action_space, probe.metadata.get("render_modes", ())
    except gymnasium.error.Error as error:
        unknown = isinstance(error, gymnasium.error.NameNotFound | gymnasium.error.NamespaceNotFound)
        raise UsageError(f"{error}" + " A package's own id is written gym:package:ID." * unknown) from None
    if not isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.Box):
        raise UsageError(f"its actions are a {type(space).__name__} space, and only Discrete and Box can be played")
    if view == "image" and "rgb_array" not in modes:
        raise UsageError("it renders no images; set view=text")
    mode = next((mode for mode in (("ansi",) if view == "text" else ("rgb_array", "ansi")) if mode in modes), None)
    return gymnasium.make(name, **{**config, **({"render_mode": mode} if mode else {})})


def _own_names(game: Any) -> list[str]:
    if isinstance(names := getattr(game, "actions", None), enum.EnumMeta):
        return list(names.__members__)
    return list(game.get_action_meanings()) if hasattr(game, "get_action_meanings") else []


def _description(game: Any) -> str:
    """Returns the opening of the class's docstring, in whole sentences."""
    text = re.sub(r"\A\s*#+ *Description", "", type(game).__doc__ or "")
    opening = " ".join(re.split(r"\n\s*#", text)[0].split())
    return opening[: f"{opening} ".rfind(". ", 0, _DESCRIPTION_CHARACTERS) + 1] or opening[:_DESCRIPTION_CHARACTERS]


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return round(value, 4) if isinstance(value, float) else value
