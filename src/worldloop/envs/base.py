"""The interface that every environment implements, and the settings from which one is made."""

import contextlib
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from worldloop.envs.names import label_of
from worldloop.envs.options import with_switches
from worldloop.episode import SUCCESS, Chat, Media, Message, Observation, Reference, State, Step
from worldloop.errors import EnvBusy, EnvError, RunError, UsageError, first_line, locate
from worldloop.objects import with_objects
from worldloop.plugins import is_interruption

DEFAULT_TIMEOUT = 300.0
DEFAULT_WORKER_RESETS = 1000
MAX_REWARD = 1e12  # so that sums of squares stay finite in float32


class Env(ABC):
    """An environment: a task that is played in turns. Write `instructions`, `reset` and `step`, plain or `async`.

    Example:
        class Coin(Env):
            instructions = "Answer heads or tails."

            def reset(self, seed: int) -> Observation:
                self.side = random.Random(seed).choice(["heads", "tails"])
                return Observation(f"The coin shows {self.side}.")

            def step(self, action: str) -> Step:
                right = action == self.side
                return Step(Observation(), reward=float(right), terminated=True, success=right)
    """

    instructions: str = ""
    """The rules, for the agent. Read after each `reset`."""
    max_turns: int = 10
    """The most replies in an episode."""
    actions_per_turn: int = 1
    """The most actions in a reply. With 1, the answer is never split."""
    fewest_actions: int = 1
    """The fewest actions that solve any task. There is a warning if the two limits above allow fewer."""
    most_actions: int | None = None
    """The actions that its longest tasks can need, if that is known. It has the same warning."""
    separator: str = ","
    """What stands between the actions of a reply."""
    actions: Sequence[str] = ()
    """The actions that `random` chooses from. Read before each choice."""
    blocking: bool = True
    """Whether plain methods run on a thread of their own, under a deadline. Turn it off if they never wait."""
    tools: Sequence[Mapping[str, Any]] = ()
    """For `tool_call`: each tool's name, description and parameters. Read after each `reset`."""
    strategy: str | None = None
    """The strategy that replies must follow, whatever the recipe says."""
    history: Sequence[Message] = ()
    """Messages that come before the first observation, and are never trained on. Read after each `reset`."""
    domain: str = "text"
    """The world-model domain of its recordings."""
    metric: str = SUCCESS
    """What an episode is scored by: its success, or the last value of one of its steps' `measures`."""
    reply_tokens: int | None = None
    """Tokens in a reply, for an evaluation in which neither a run nor the user says how many."""
    shaped: bool = False
    """True if its rewards already cover format and reasoning, so that a recipe's are not added to them."""
    lenient: bool = False
    """True if it looks for the answer itself, so that a reply with none in the strategy's form is played whole."""
    reference: Reference | None = None
    """The task's answer, key steps and category, for rewards and scores. Read after each `reset`."""
    most_instances: int | None = None
    """How many may be open at once, as where they share a server. Episodes then wait their turn."""
    recorded_chat: Chat | None = None
    """Set by `chats` at each `reset`: the conversation that a supervised stage learns, exactly as its file has it."""

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator["Maker"]:
        """Opens what all instances share, such as a model, and gives their maker. `folder` is the job's own."""
        arguments = with_objects(with_switches(cls, options))
        yield lambda: cls(**arguments)

    @abstractmethod
    def reset(self, seed: int) -> Observation | Awaitable[Observation]:
        """Starts the task that `seed` names."""

    @abstractmethod
    def step(self, action: str) -> Step | Awaitable[Step]:
        """Plays one action, which may be any text."""

    def close(self) -> Awaitable[None] | None:
        """Frees what the environment holds."""
        return None

    def state(self) -> State | Mapping[str, Any] | str | None:
        """The truth for the WorldModeling Reward: a `State`, (row, column) positions by name, or words for a judge."""
        return None

    def expert(self) -> str | None:
        """A good next action."""
        return None

    def explain(self) -> str | None:
        """The reasoning behind the expert's next action, for demonstrations."""
        return None

    def initial_state(self) -> str | None:
        """After `reset`: all that a world model needs to know, if the first observation does not show it."""
        return None

    def task_key(self) -> str | None:
        """Names the task's content after `reset`. Tasks with the same key are in the same split."""
        return None

    def splits(self) -> Mapping[str, Sequence[int]] | None:
        """For a finite environment: the seeds of its "train", "validation" and "test" tasks."""
        return None


Maker = Callable[[], Env | Awaitable[Env]]


@dataclass(frozen=True, eq=False)
class EnvSpec:
    """How to make an environment. `max_turns` and `actions_per_turn` replace the class's own.

    With `workers`, that many instances are open at most, each in a process of its own. A spec equals only itself, and
    its copies in other processes.
    """

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""
    weight: float = 1.0
    max_turns: int | None = None
    actions_per_turn: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    workers: int = 0
    worker_resets: int = DEFAULT_WORKER_RESETS
    _identity: uuid.UUID = field(default_factory=uuid.uuid4, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", self.label or label_of(self.name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EnvSpec) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


@contextlib.contextmanager
def named_failures(spec: EnvSpec, call: str) -> Iterator[None]:
    """Turns an error in an environment's code into an `EnvError`. A `RunError` stops the job, and so passes."""
    try:
        yield
    except RunError:
        raise
    except UsageError as error:
        kind = EnvBusy if isinstance(error, EnvBusy) else EnvError
        raise kind(f"{spec.label}: {str(error).removeprefix(f'{spec.label}: ')}") from error
    except BaseException as error:
        if is_interruption(error):
            raise
        if call in ("__init__", "prepare") and type(error) is ValueError and locate(error) == first_line(error):
            raise EnvError(f"{spec.label}: {error}") from error  # A built-in environment has refused an option.
        raise EnvError(f"{spec.label}: {call}() raised {locate(error)}") from error


def as_number(value: Any, limit: float) -> float | None:
    """Returns the value as a float, or None if it is not a single number from -limit to limit."""
    try:
        return float(value) if hasattr(value, "__float__") and abs(float(value)) <= limit else None
    except (TypeError, ValueError, OverflowError, RuntimeError):  # as arrays, tensors and huge integers raise
        return None


@dataclass
class CallTimer:
    """The start of a call to an environment, from which its timeout counts."""

    started: float = field(default_factory=time.monotonic)

    @contextlib.contextmanager
    def queued(self) -> Iterator[None]:
        """Marks a wait for other instances. The timeout starts after it, so that one hung call fails no others."""
        self.started = math.inf
        try:
            yield
        finally:
            self.started = time.monotonic()


CALL_TIMER: ContextVar[CallTimer] = ContextVar("call_timer")


class LazyObservation(Observation):
    """An image and a text. The image is rendered when it is first read, which most within a turn never are."""

    _draw: Callable[[], Image.Image]
    _text: str

    def __init__(self, draw: Callable[[], Image.Image], text: str) -> None:
        vars(self).update(_draw=draw, _text=text)

    @cached_property
    def parts(self) -> tuple[str | Media, ...]:
        return self._draw(), self._text

    @property
    def text(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Observation) and self.parts == other.parts

    def __repr__(self) -> str:
        return f"LazyObservation(text={self._text!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Observation, self.parts
