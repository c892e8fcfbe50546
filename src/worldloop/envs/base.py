"""The interface that every environment implements."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from worldloop.episode import Observation, State, Step


class Env(ABC):
    """A task played in turns. Write `instructions`, `reset` and `step`; any method may be `async`."""

    instructions: str = ""
    """The rules, for the agent. Read after each `reset`."""
    max_turns: int = 10
    """The most replies in an episode."""
    actions_per_turn: int = 1
    """The most actions in a reply. With 1, the answer is never split."""
    separator: str = ","
    """What stands between the actions of a reply."""
    actions: Sequence[str] = ()
    """The actions that `random` chooses from. Read before each choice."""
    blocking: bool = True
    """Whether plain methods run on a thread of their own, under a deadline. Turn it off if they never wait."""

    @abstractmethod
    def reset(self, seed: int) -> Observation | Awaitable[Observation]:
        """Starts the task that `seed` names."""

    @abstractmethod
    def step(self, action: str) -> Step | Awaitable[Step]:
        """Plays one action, which may be any text."""

    def close(self) -> Awaitable[None] | None:
        """Frees what the environment holds."""
        return None

    def state(self) -> State | Mapping[str, Any] | None:
        """The truth for the WorldModeling Reward: a `State`, or (row, column) positions by name with a "player"."""
        return None

    def expert(self) -> str | None:
        """A good next action."""
        return None

    def task_key(self) -> str | None:
        """Names the task's content after `reset`. Tasks with the same key are in the same split."""
        return None

    def splits(self) -> Mapping[str, Sequence[int]] | None:
        """For a finite environment: the seeds of its "train", "validation" and "test" tasks."""
        return None
