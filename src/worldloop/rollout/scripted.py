"""Players that look at the environment itself: the expert, a random walker, and mixtures of the two."""

import random
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from worldloop.envs.pool import EnvHandle
from worldloop.episode import Reply, State
from worldloop.errors import EnvError
from worldloop.reasoning.screen_actions import Size
from worldloop.reasoning.tool_calls import from_action, response_text
from worldloop.rollout.agent import Agent
from worldloop.text import prompt

_MARK = "\0"


@dataclass(frozen=True)
class Scripted:
    """Plays a share of its turns as the expert, and the rest at random. Or else it `always` plays one action."""

    expert_share: float
    always: str | None = None


class Demonstration:
    """One scripted turn. It is played first, and then written down with true statements."""

    def __init__(
        self, player: Scripted, agent: Agent, handle: EnvHandle, seed: int, screen: Size | None = None
    ) -> None:
        self.agent, self.handle, self._screen = agent, handle, screen
        self._random, self._always = random.Random(seed), player.always
        self._is_expert = self._random.random() < player.expert_share
        self._moves: list[tuple[State | None, str]] = []
        self._reasons: list[str] = []

    async def actions(self) -> AsyncIterator[str]:
        """Yields the turn's actions, each chosen after the one before has been played."""
        most = self.handle.actions_per_turn
        for _ in range(most if self._is_expert or self._always else self._random.randint(1, most)):
            state, action = await self.handle.state(), await self._choose()
            # Words for the user make a reply of their own.
            speaks = self.agent.calls_tools and self._words_in(action) is not None
            if speaks and self._moves:
                return
            self._moves.append((state, self.agent.from_screen(action, self._screen)))
            if self._is_expert and (reason := await self.handle.explain()):
                self._reasons.append(reason)
            yield action
            if speaks:
                return

    async def following(self, actions: Sequence[str]) -> AsyncIterator[str]:
        """Yields a model's actions in place of the player's own."""
        for action in actions:
            self._moves.append((await self.handle.state(), action))
            yield self.agent.to_screen(action, self._screen)

    def reply(self, before: State | None, after: State | None) -> Reply:
        if self.agent.calls_tools:
            return self._write_calls()
        return self.handle.guard("State.describe", lambda: self._write(before, after))

    def relabelled(self, before: State | None, after: State | None) -> tuple[str, ...]:
        """The reply's text, split around each action in its plan. It is empty if the strategy has no plan."""
        parts = self.handle.guard("State.describe", lambda: self._write(before, after, _MARK)).text.split(_MARK)
        return tuple(parts) if len(parts) > 1 and len(parts) % 2 else ()

    async def _choose(self) -> str:
        handle = self.handle
        if self._always:
            return self._always
        if self._is_expert:
            if (action := await handle.expert()) is None:
                kind = f" for {one.category}" if (one := handle.env.reference) and one.category else ""
                raise EnvError(
                    f"{handle.spec.label}: expert() gave no action{kind}; define it, or give a file's task a solution, "
                    "or play without an expert"
                )
            return action
        if not handle.env.actions:
            raise EnvError(f"{handle.spec.label}: random play needs `actions`, the list to choose from")
        return str(self._random.choice(list(handle.env.actions)))

    def _words_in(self, action: str) -> str | None:
        if not (call := from_action(action)).well_formed:
            raise EnvError(
                f"{self.handle.spec.label}: for tool_call, expert() and `actions` must give JSON text "
                f'with a "name" and "arguments", not {action[:80]!r}'
            )
        return response_text(call)

    def _write_calls(self) -> Reply:
        words = self._words_in(self._moves[0][1])
        text = self.agent.strategy.write({"think": " ".join(self._reasons), "answer": words or ""})
        return Reply(text, calls=tuple(from_action(action) for _, action in self._moves) if words is None else ())

    def _write(self, before: State | None, after: State | None, mark: str = "") -> Reply:
        representation = self.agent.representation
        answer = f"{self.handle.env.separator} ".join(action for _, action in self._moves)
        walk = [(state.gist() if state else "", mark + action + mark) for state, action in self._moves]
        if self._reasons or self.handle.env.strategy:
            plan = " ".join(self._reasons)
        elif all(gist for gist, _ in walk):
            # Walking through the plan puts each choice beside the fact that it should depend on, where RL finds it.
            plan = ". ".join(prompt("reasoning", "move", gist=gist, action=action) for gist, action in walk)
        else:
            plan = prompt("reasoning", "plan", actions=mark + answer + mark)
        fields = {"reasoning": plan, "think": plan, "answer": answer}
        for field, truth in (("observation", before), ("prediction", after)):
            fields[field] = truth.describe(representation) if truth and self.agent.makes_statements else ""
        return Reply(self.agent.strategy.write(fields))


SCRIPTED = {"expert": Scripted(1.0), "random": Scripted(0.0)}
