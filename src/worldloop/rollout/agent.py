"""What a model is shown at each turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from PIL import Image

from worldloop.envs.pool import EnvHandle
from worldloop.episode import Episode, Message, Observation, Reply, Representation, State, Turn
from worldloop.errors import UsageError
from worldloop.models.base import Model, Request, Sampling
from worldloop.reasoning.screen_actions import Size, rescaled
from worldloop.reasoning.strategies import (
    REQUIRED_STRATEGIES,
    STATEMENT_FIELDS,
    STRATEGIES,
    VERBATIM,
    Parsed,
    Strategy,
    ToolCallStrategy,
)
from worldloop.reasoning.tool_calls import Tools
from worldloop.recipes.schema import AgentSettings
from worldloop.rewards.judge import StatementJudge
from worldloop.rollout.ablations import ABLATIONS
from worldloop.rollout.plans import Planner
from worldloop.text import prompt


@dataclass(frozen=True)
class Agent:
    """How a model plays. With a `window`, each turn stands alone with that many observations.

    The `judge` scores its statements about a state that is given in words. An `ablation` changes what the model is
    shown, as by blanking its images. It is shown only the last `images` of an episode, and gives points in its
    `coordinates`. `resize` gives an image's size after the model's processor. A `planner` chooses each reply from
    several. If it `relabels`, each turn is also written down as a demonstration of its actions.
    """

    strategy: Strategy
    representation: Representation
    window: int | None
    sampling: Sampling
    judge: StatementJudge | None = None
    ablation: str | None = None
    images: int | None = None
    coordinates: str | Sequence[int] = "screen"
    resize: Callable[[Size], Size] | None = None
    planner: Planner | None = None
    relabels: bool = False

    @classmethod
    def from_settings(cls, settings: AgentSettings) -> "Agent":
        return cls(
            STRATEGIES[settings.strategy],
            settings.representation,
            settings.window if settings.context == "turn" else None,
            Sampling(
                settings.max_tokens,
                settings.temperature,
                settings.top_p,
                settings.top_k,
                settings.max_context,
                tuple(settings.stop),
            ),
            images=settings.images,
            coordinates=settings.coordinates,
        )

    def on(self, model: Any) -> "Agent":
        """The agent for a model that is open. Without that, `resized` stands for the screen's own pixels."""
        if self.coordinates != "resized" or not hasattr(model, "generate"):
            return self
        if not hasattr(model, "policy"):
            raise UsageError("an API model's resizing is not known; give agent.coordinates as [WIDTH, HEIGHT]")
        return replace(self, resize=model.policy.renderer.resized)

    def to_screen(self, action: str, screen: Size | None) -> str:
        """Turns the points in the model's action into pixels of a `screen` of that size."""
        return rescaled(action, self._grid(screen), screen) if screen and self.coordinates != "screen" else action

    def from_screen(self, action: str, screen: Size | None) -> str:
        return rescaled(action, screen, self._grid(screen)) if screen and self.coordinates != "screen" else action

    def _grid(self, screen: Size) -> Size:
        if not isinstance(self.coordinates, str):
            return self.coordinates[0], self.coordinates[1]
        return self.resize(screen) if self.resize else screen

    def at(self, temperature: float) -> "Agent":
        return replace(self, sampling=replace(self.sampling, temperature=temperature))

    def required_to_use(self, strategy: str | None) -> "Agent":
        """An environment that names its strategy is shown its whole conversation, too."""
        return replace(self, strategy=REQUIRED_STRATEGIES[strategy], window=None) if strategy else self

    @property
    def makes_statements(self) -> bool:
        return any(field in self.strategy.fields for field in STATEMENT_FIELDS.values())

    @property
    def calls_tools(self) -> bool:
        return isinstance(self.strategy, ToolCallStrategy)

    def can_relabel(self, handle: EnvHandle, state: State | None) -> bool:
        """Whether a turn that begins in this state can be written down with true statements around its plan."""
        has_plan = any(field in self.strategy.fields for field in ("think", "reasoning"))
        return state is not None and has_plan and not (self.calls_tools or handle.env.strategy)

    def tools(self, episode: Episode) -> Tools:
        return episode.tools if self.calls_tools else ()

    def instructions(self, handle: EnvHandle, state: State | None) -> str:
        if self.calls_tools and not handle.env.tools:
            raise UsageError(
                f"the strategy tool_call needs tools, and {handle.spec.label} has none; "
                "give it `tools`, or choose another agent.strategy"
            )
        if self.calls_tools and self.window is not None:
            raise UsageError("the strategy tool_call answers each call in its conversation; set agent.context=history")
        parts = [handle.env.instructions, self.strategy.instructions(handle.actions_per_turn, handle.env.separator)]
        if state is not None and self.makes_statements:
            parts.append(handle.guard("State.guide", lambda: state.guide(self.representation)))
        return "\n".join(part.strip() for part in parts if part.strip())

    def messages(self, episode: Episode) -> list[Message]:
        """The conversation that asks for the episode's next reply."""
        messages = self._messages(episode)
        if self.images:
            messages = _with_last_images(messages, self.images)
        return list(map(self.shown, messages))

    def shown(self, message: Message) -> Message:
        return replace(message, content=ABLATIONS[self.ablation](message.content)) if self.ablation else message

    def read(
        self, reply: Reply, actions_per_turn: int, separator: str, lenient: bool
    ) -> tuple[Parsed, tuple[str, ...]]:
        """A reply's fields and its actions. A `lenient` environment gets the whole of one that has no action."""
        parsed = self.strategy.parse(reply)
        return parsed, self.strategy.actions(parsed, actions_per_turn, separator) or (reply.whole,) * lenient

    async def decide(
        self, model: Model, request: Request, actions_per_turn: int, separator: str, lenient: bool
    ) -> tuple[Reply, Parsed, tuple[str, ...]]:
        """The reply to play, and what `read` gives for it."""
        read = partial(self.read, actions_per_turn=actions_per_turn, separator=separator, lenient=lenient)
        planner = self.planner
        reply = await (planner.best(model, request, lambda one: read(one)[1]) if planner else model.generate(request))
        return reply, *read(reply)

    def _messages(self, episode: Episode) -> list[Message]:
        turns, observation = episode.turns, episode.last_observation or Observation()
        has_system = bool(episode.instructions) or episode.strategy != VERBATIM
        messages = [*[Message("system", Observation(episode.instructions))] * has_system, *episode.history]
        if self.window is not None:
            latest = [*(turn.observation for turn in turns), observation][-self.window :]
            return [*messages, Message("user", Observation(*(part for seen in latest for part in seen.parts)))]
        observations = [*(turn.observation for turn in turns), observation]
        messages.append(Message("user", observations[0]))
        for turn, seen in zip(turns, observations[1:], strict=True):
            reply = turn.reply
            messages.append(
                Message("assistant", Observation(reply.text), reply.trace, reply.calls, reply.reasoning_content)
            )
            messages += _tool_results(turn) or [Message("user", seen)]
        return messages


def screen_size(turns: Sequence[Turn], latest: Observation) -> Size | None:
    """The size of the last image that the agent has been shown."""
    seen = (latest, *(turn.observation for turn in reversed(turns)))
    return next((one.images[-1].size for one in seen if one.images), None)


def _with_last_images(messages: Sequence[Message], most: int) -> list[Message]:
    """Puts a note in place of each earlier image. Replies that were sampled with such an image lose their ids."""
    dropped = sum(len(message.content.images) for message in messages) - most
    if dropped <= 0:
        return list(messages)
    kept, seen, note = [], 0, prompt("reasoning", "image_left_out")
    for message in messages:
        parts: list[object] = []
        for part in message.content.parts:
            seen += isinstance(part, Image.Image)
            parts.append(note if isinstance(part, Image.Image) and seen <= dropped else part)
        # A reply's ids come with its own context, which is this one only if no image has come since.
        trace = message.trace if seen == dropped + most else None
        kept.append(replace(message, content=Observation(*parts), trace=trace))
    return kept


def _tool_results(turn: Turn) -> list[Message]:
    """One for each call, whether it was played or not."""
    calls = turn.reply.calls
    results = [step.observation for step in turn.results[: len(calls)]]
    for call in calls[len(results) :]:
        results.append(Observation(prompt("reasoning", "call_skipped" if call.well_formed else "call_malformed")))
    return [Message("tool", result) for result in results]
