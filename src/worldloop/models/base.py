"""The interface that every model implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from worldloop.episode import Message, Reply
from worldloop.reasoning.tool_calls import Tools

ANY_TOOL = "*"


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. A temperature of 0 is greedy. A reply ends once it has written one of `stop`."""

    max_tokens: int = 200
    temperature: float = 0.7
    top_p: float = 1.0
    top_k: int | None = None
    max_context: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """A request for one reply. `seed` fixes the random choices, and the model may call `tools`.

    Two hints never change the reply: `continues`, that a later request may extend it, and `episode`, which is the
    same for all the requests of one episode. A reply that fails `is_valid` is still given, but never cached.
    With a `required_tool`, which is a name or `ANY_TOOL`, the reply is a call. An engine in this process gives `watch`
    a function that returns the reply so far.
    """

    messages: Sequence[Message]
    sampling: Sampling
    seed: int = 0
    continues: bool = False
    episode: int = 0
    tools: Tools = ()
    is_valid: Callable[[Reply], bool] | None = None
    required_tool: str | None = None
    watch: Callable[[Callable[[], str]], None] | None = None


class Model(Protocol):
    async def generate(self, request: Request) -> Reply:
        """Samples a reply, with a trace if the model can be trained. Raises `ContextFull` if there is no room."""
