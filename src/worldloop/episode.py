"""The records that every part of worldloop shares."""

from __future__ import annotations

import base64
import hashlib
import io
import json
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import Any, Literal

from PIL import Image

Representation = Literal["natural", "symbolic", "structured"]
SUCCESS = "success"
LOSS = "loss"
"""The metric of held-out chats, and the only one of which less is better."""
FROM_TABLE = "worldloop_from_table"
"""The key in an image's `info` that marks it as a table's, which later runs will show again."""


class Clip:
    """A `Video` or an `Audio`. Its number of tokens depends on its `size` alone, and `digest` names its content."""

    kind: str
    size: Hashable
    duration: float
    digest: int
    info: dict[str, Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Clip) and self.digest == other.digest

    def __hash__(self) -> int:
        return self.digest


Media = Image.Image | Clip


def kind_of(media: Media) -> str:
    return media.kind if isinstance(media, Clip) else "image"


@dataclass(frozen=True, init=False)
class Observation:
    """What an agent is shown: text, images, video and audio, in order.

    Args:
        *parts: Strings, PIL images, uint8 arrays, `Video` or `Audio`. Each image but a `Screenshot` is copied, in RGB.

    Example:
        Observation("You see", image, "What next?")
    """

    parts: tuple[str | Media, ...]

    def __init__(self, *parts: Any) -> None:
        kept = tuple(part if isinstance(part, str | Clip) else _as_rgb(part) for part in parts)
        object.__setattr__(self, "parts", kept)

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> tuple[Image.Image, ...]:
        return tuple(part for part in self.parts if isinstance(part, Image.Image))

    @property
    def media(self) -> tuple[Media, ...]:
        """Every part that is not text."""
        return tuple(part for part in self.parts if not isinstance(part, str))

    def fingerprint(self) -> tuple[str | int, ...]:
        """A hashable value that is equal for equal content."""
        return tuple(part if isinstance(part, str) else image_digest(part) for part in self.parts)


class Screenshot(Image.Image):
    """A PIL image that is kept compressed, and cannot be changed. Equal ones are one object. Its `copy()` is plain.

    Example:
        Observation(Screenshot.of(image))
    """

    def __init__(self, size: tuple[int, int], compressed: bytes, digest: int) -> None:
        super().__init__()
        self._mode, self._size, self.readonly = "RGB", size, 1
        self.compressed, self.digest = compressed, digest

    @staticmethod
    def of(image: Any) -> Screenshot:
        """Takes a PIL image or a uint8 array."""
        digest = image_digest(image := _as_rgb(image))
        return _SCREENSHOTS.get(digest) or _screenshot(image.size, zlib.compress(image.tobytes(), level=1), digest)

    @property
    def im(self) -> Any:
        """Pillow reads the pixels through this."""
        return _decompressed(self.size, self.compressed).im

    @im.setter
    def im(self, _: Any) -> None:
        raise TypeError("a Screenshot cannot be changed; change its copy()")

    def load(self) -> Any:
        return self.im.pixel_access(True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _screenshot, (self.size, self.compressed, self.digest)


_SCREENSHOTS: weakref.WeakValueDictionary[int, Screenshot] = weakref.WeakValueDictionary()


def _screenshot(size: tuple[int, int], compressed: bytes, digest: int) -> Screenshot:
    return _SCREENSHOTS.setdefault(digest, Screenshot(size, compressed, digest))


@lru_cache(maxsize=4)
def _decompressed(size: tuple[int, int], compressed: bytes) -> Image.Image:
    return Image.frombytes("RGB", size, zlib.decompress(compressed))


def _as_rgb(part: Any) -> Image.Image:
    """An RGB copy, so that an environment may go on drawing on its canvas."""
    if isinstance(part, Screenshot):
        return part
    if not isinstance(part, Image.Image):
        if not hasattr(part, "__array_interface__"):
            raise TypeError(f"an Observation holds strings, images, Video and Audio, not {type(part).__name__}")
        if part.__array_interface__["typestr"] != "|u1":
            raise TypeError("an image array must have the type uint8, with values from 0 to 255")
        part = Image.fromarray(part)
    if part.mode.startswith(("I", "F")):  # Pillow would clip these at 255, which turns a 16-bit image white.
        values = part.convert("F")
        peak = 65535 if part.mode.startswith("I;16") else max(values.getextrema() or (0,))
        scale = 255 / next((white for white in (1, 255) if peak <= white), 65535)
        part = values.point(lambda value: value * scale + 0.5).convert("L")
    if part.has_transparency_data:
        part = Image.alpha_composite(Image.new("RGBA", part.size, "white"), part.convert("RGBA"))
    return part.convert("RGB")


def image_digest(image: Media) -> int:
    """A 62-bit name for the content of an RGB image, or of a clip."""
    if isinstance(image, Screenshot | Clip):
        return image.digest
    return digest_of(repr(image.size).encode() + image.tobytes())


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 2


def png_base64(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def from_png_base64(text: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(text)), formats=("PNG",))


def derive_seed(*parts: object) -> int:
    """A 31-bit seed that depends on `parts` alone, in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1


@dataclass(frozen=True)
class Step:
    """The result of one action.

    Args:
        observation: What the agent sees next.
        reward: The environment's own reward for the action.
        terminated: The task is over, so nothing more could be earned.
        truncated: The episode was stopped early, so a critic's value stands in for the rest.
        success: The task has been solved.
        info: Anything else. The trainer does not read it.
        valid: If false, the turn ends and forfeits the format reward.
        measures: Figures to average in the scores, each over the steps that have it.
        masked: The reply stays in the context of a supervised stage, but leaves its loss.
        reading: What an answer was taken to say, spelt the same for equal answers, so that a vote can count them.
        instruction: What a world model must be told to predict the step. The agent never sees it.

    Example:
        Step(Observation("Right."), reward=1.0, terminated=True, success=True)
    """

    observation: Observation
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    info: Mapping[str, Any] = field(default_factory=dict)
    valid: bool = True
    measures: Mapping[str, float] = field(default_factory=dict)
    masked: bool = False
    reading: str | None = None
    instruction: str = ""


@dataclass(frozen=True)
class Reference:
    """What is known of a task, for rewards and scores. The agent never sees it.

    Args:
        answer: The right answer.
        steps: The key steps of its reasoning, each as a list of spellings.
        category: Scores are also given for each category.
        fields: The other columns of its row.
        checked: If false, only a judge or a custom reward can score the task, and success rates leave it out.
        prompt: The question's own cell in its row: text, or a list of messages.

    Example:
        self.reference = Reference(answer="7", category="counting")
    """

    answer: str = ""
    steps: Sequence[Sequence[str]] = ()
    category: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    checked: bool = True
    prompt: Any = None


class State(ABC):
    """The truth about an environment at one moment, for the WorldModeling Reward. It must not change once made.

    Example:
        class Count(State):
            def __init__(self, n): self.n = n
            def describe(self, representation): return f"{self.n} are left"
            def score(self, statement, representation): return float(str(self.n) in statement.split())
    """

    @abstractmethod
    def describe(self, representation: Representation) -> str:
        """A statement that scores 1."""

    @abstractmethod
    def score(self, statement: str, representation: Representation) -> float:
        """How right `statement` is, from 0 to 1."""

    def guide(self, representation: Representation) -> str:
        """How to write a statement, for the agent's instructions. It must not give the truth away."""
        return ""

    def gist(self) -> str:
        """The few words of the truth that matter most. A demonstration's reasoning says them before each action."""
        return ""


@dataclass(frozen=True)
class ImageSpan:
    """An image, a video or a sound in a token sequence, where it fills `length` placeholder tokens."""

    image: Media = field(compare=False)
    digest: int
    length: int


@dataclass(frozen=True)
class Tokens:
    """Token ids, with the images that their placeholders stand for."""

    ids: tuple[int, ...]
    image_spans: tuple[ImageSpan, ...] = ()

    def __add__(self, other: Tokens) -> Tokens:
        return Tokens(self.ids + other.ids, self.image_spans + other.image_spans)

    def __len__(self) -> int:
        return len(self.ids)

    def startswith(self, other: Tokens) -> bool:
        return self.ids[: len(other)] == other.ids and self.image_spans[: len(other.image_spans)] == other.image_spans


@dataclass(frozen=True)
class TokenTrace:
    """A reply's ids and log-probabilities, with the exact context that they were sampled in.

    `values` are the critic's, before each token, if the sampler was given a value head.
    """

    context: Tokens
    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    values: tuple[float, ...] = ()

    @property
    def tokens(self) -> Tokens:
        return self.context + Tokens(self.ids)


@dataclass(frozen=True)
class Call:
    """A call of a tool. `arguments` is JSON text; a call that could not be read has no name, and all its text there.

    `extra_content` is JSON text that an API model attached to the call, and needs back on later turns.
    """

    name: str
    arguments: str
    extra_content: str | None = None

    @property
    def well_formed(self) -> bool:
        try:
            return bool(self.name) and isinstance(json.loads(self.arguments), dict)
        except (ValueError, RecursionError):
            return False


@dataclass(frozen=True)
class Message:
    """One message of a conversation. One with `calls` is followed by a `tool` message for each, in their order.

    Example:
        self.history = [Message("user", Observation("Hello.")), Message("assistant", Observation("Hi."))]
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: Observation
    trace: TokenTrace | None = None
    calls: tuple[Call, ...] = ()
    reasoning_content: str | None = None


@dataclass(frozen=True)
class Chat:
    """A conversation from a file. `replies` index the messages that have a loss, and `where` names its row."""

    messages: tuple[Message, ...]
    replies: tuple[int, ...]
    where: str


@dataclass(frozen=True)
class Reply:
    """What a model wrote. `prefill` is what its chat template wrote first, such as `<think>`.

    If it was offered tools, its `calls` have been taken out of `text`. A model that `thinks` natively may begin
    with a thought that nobody asked it for. `reasoning_content` is what an API model needs back on later turns.
    """

    text: str
    prefill: str = ""
    cut: bool = False
    trace: TokenTrace | None = None
    version: int = 0
    calls: tuple[Call, ...] = ()
    thinks: bool = False
    reasoning_content: str | None = None

    @property
    def whole(self) -> str:
        return self.prefill + self.text


@dataclass(frozen=True)
class ModelCall:
    """A program's call of the model. `number` is its place among the episode's calls, in the order of time.

    It continues the turn at the index `parent`, whose reply is message `start - 1`. A new conversation has no parent.
    """

    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...]
    number: int
    parent: int | None
    start: int


@dataclass(frozen=True)
class Turn:
    """One reply of the agent, and its effect.

    Args:
        observation: What the agent saw before it replied.
        reply: What it wrote, in `reply.text`.
        fields: The reply's parts by name, such as `answer`.
        actions: The actions that were played. `results` has a `Step` for each.
        accuracy: The scores of its `state` estimate and its `prediction`.
        rewards: Each reward's part, by name. `reward` is their sum.
        advantages: In a stored episode of RL, the text and the advantage of each of the reply's tokens.
        call: In a program's episode, the `messages` and `tools` of its call, and the `parent` turn that it continues.
        relabelled: While RL has `hindsight`, a true reply with the same actions, split around each of those.

    Example:
        invalid = sum(not turn.valid for turn in episode.turns)
    """

    observation: Observation
    reply: Reply
    fields: Mapping[str, str] = field(default_factory=dict)
    actions: tuple[str, ...] = ()
    well_formed: bool = True
    valid: bool = True
    state_before: State | None = None
    state_after: State | None = None
    accuracy: Mapping[str, float] = field(default_factory=dict)
    rewards: Mapping[str, float] = field(default_factory=dict)
    results: tuple[Step, ...] = ()
    advantages: tuple[tuple[str, float], ...] = ()
    call: ModelCall | None = None
    relabelled: tuple[str, ...] = ()

    @property
    def reward(self) -> float:
        return sum(self.rewards.values())


class Ending(StrEnum):
    """Why an episode ended."""

    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    TURN_LIMIT = "turn_limit"
    CONTEXT_LIMIT = "context_limit"
    FAILED = "failed"


@dataclass(frozen=True)
class Episode:
    """One rollout of one task.

    Args:
        env: The environment's label. `strategy` and the fields after it are copied from the environment.
        seed: What its `reset` was given.
        turns: The agent's turns, in order.
        ending: Why it ended. If it failed, `error` says how.
        group: Episodes of one group have the same task, and are compared with each other.
        instructions: The system prompt. `rules` are the environment's own part of it.
        lookahead: The context after a truncation, for the critic to value.
        noised: It was sampled on noised images, and its contexts now have the clean ones.

    Example:
        def brevity(episode: Episode) -> float:
            return -0.01 * len(episode.turns)
    """

    env: str
    seed: int
    turns: tuple[Turn, ...]
    ending: Ending
    success: bool = False
    task_key: str | None = None
    group: int = 0
    instructions: str = ""
    last_observation: Observation | None = None
    lookahead: TokenTrace | None = None
    error: str | None = None
    strategy: str | None = None
    history: tuple[Message, ...] = ()
    tools: tuple[Mapping[str, Any], ...] = ()
    domain: str = "text"
    initial_state: str | None = None
    rules: str = ""
    metric: str = SUCCESS
    shaped: bool = False
    reference: Reference | None = None
    max_turns: int = 1
    chat: Chat | None = None
    noised: bool = False

    @property
    def reward(self) -> float:
        """The sum of all parts of the reward, over all turns."""
        return sum(turn.reward for turn in self.turns)

    @property
    def trainable(self) -> bool:
        return bool(self.turns) and self.ending is not Ending.FAILED

    @property
    def length(self) -> int:
        """The tokens that were sampled, over all its turns."""
        return sum(len(turn.reply.trace.ids) for turn in self.turns if turn.reply.trace)

    @property
    def score(self) -> float:
        """Success, or else the last value of the measure that `metric` names. 0 if there is none, or it failed."""
        if self.metric == SUCCESS or self.ending is Ending.FAILED:
            return float(self.success)
        steps = [step for turn in self.turns for step in turn.results if self.metric in step.measures]
        return float(steps[-1].measures[self.metric]) if steps else 0.0
