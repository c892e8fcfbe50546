"""The one rollout loop."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from worldloop.concurrency import all_of, first_of
from worldloop.endpoint.server import Endpoint
from worldloop.envs.pool import EnvHandle, EnvPool
from worldloop.envs.program.env import Program
from worldloop.envs.tasks import Task
from worldloop.episode import Ending, Episode, Observation, State, Step, TokenTrace, Turn, derive_seed
from worldloop.errors import NEW_RUN, ContextFull, EnvError, EpisodeError, PromptError, UsageError
from worldloop.models.base import Model, Request
from worldloop.reasoning.strategies import statement_accuracy
from worldloop.reasoning.tool_calls import flat_tools
from worldloop.rollout.agent import Agent, screen_size
from worldloop.rollout.noise import EpisodeNoise
from worldloop.rollout.programs import run_program
from worldloop.rollout.scripted import Demonstration, Scripted

log = logging.getLogger(__name__)

Actor = Model | Scripted


async def play(
    actor: Actor,
    tasks: Sequence[Task],
    agent: Agent,
    pool: EnvPool,
    *,
    concurrency: int = 256,
    lookahead: bool = False,
    on_episode: Callable[[Episode], None] = lambda _: None,
    spare: int = 0,
    noise: int = 0,
) -> list[Episode]:
    """Rolls out one episode for each task, in order. A failure of an environment or a server ends only its own.

    The `spare` groups that are slowest are cancelled, and left out. Half of each group sees images with `noise`.
    """
    slots = asyncio.Semaphore(concurrency)

    async def play_one(task: Task, place: int) -> Episode:
        async with slots:
            runner = _EpisodeRunner(
                actor, task, agent, EpisodeNoise(noise, task.stream) if noise and place % 2 else None
            )
            try:
                async with pool.borrow(task.env) as handle:
                    if isinstance(handle.env, Program):
                        episode = await run_program(actor, task, agent, handle, await pool.shared(Endpoint.open))
                    else:
                        episode = await runner.play(handle, lookahead)
            except EpisodeError as error:
                episode = runner.episode(Ending.FAILED, error=str(error))
        on_episode(episode)
        return episode

    grouped = [list(enumerate(group)) for _, group in itertools.groupby(tasks, lambda task: task.group)]
    if not spare:
        return await all_of([play_one(task, place) for group in grouped for place, task in group])

    async def play_group(group: Sequence[tuple[int, Task]]) -> list[Episode]:
        return await all_of([play_one(task, place) for place, task in group])

    groups = [play_group(group) for group in grouped]
    # A failure is often quick, and must not take the place of a group that can be learned from.
    played = await first_of(groups, len(groups) - spare, lambda group: any(one.trainable for one in group))
    return [episode for group in played for episode in group]


@dataclass(frozen=True)
class Outcome:
    """A turn's played actions and their `results`. `step` is the last of those, with the sum of their rewards."""

    actions: tuple[str, ...]
    results: tuple[Step, ...]
    step: Step


async def act(handle: EnvHandle, observation: Observation, actions: AsyncIterator[str]) -> Outcome:
    """Plays until an action is invalid or the episode ends. With no action, the turn is used up and invalid."""
    played: list[str] = []
    results: list[Step] = []
    async for action in actions:
        results.append(step := await handle.step(action))
        played.append(action)
        if not step.valid or step.terminated or step.truncated:
            break
    last = results[-1] if results else Step(observation, valid=False)
    return Outcome(tuple(played), tuple(results), replace(last, reward=sum((one.reward for one in results), 0.0)))


async def one_by_one(actions: Sequence[str]) -> AsyncIterator[str]:
    for action in actions:
        yield action


class _EpisodeRunner:
    """Rolls out one episode."""

    def __init__(self, actor: Actor, task: Task, agent: Agent, noise: EpisodeNoise | None) -> None:
        self.actor, self.task, self.agent, self._noise = actor, task, agent, noise
        self.turns: list[Turn] = []
        self.observation = Observation()
        self.start = Episode(task.env.label, task.seed, (), Ending.FAILED, group=task.group)

    async def play(self, handle: EnvHandle, lookahead: bool) -> Episode:
        self.observation, env = await handle.reset(self.task.seed), handle.env
        if env.recorded_chat and not isinstance(self.actor, Scripted):
            raise UsageError(
                f"{handle.spec.label} has no score for a model's own replies; a run with an sft stage logs the "
                "held-out loss, and the environment dataset checks answers"
            )
        self.agent, state = self.agent.required_to_use(env.strategy), await handle.state()
        self.start = replace(
            self.start,
            task_key=await handle.task_key(),
            instructions=self.agent.instructions(handle, state),
            strategy=env.strategy,
            history=tuple(env.history),
            tools=handle.guard("tools", lambda: flat_tools(env.tools)),
            domain=env.domain,
            rules=env.instructions,
            initial_state=await handle.initial_state(),
            metric=env.metric,
            shaped=env.shaped,
            reference=env.reference,
            max_turns=handle.max_turns,
            chat=env.recorded_chat,
        )
        success, ending = False, Ending.TURN_LIMIT
        while len(self.turns) < handle.max_turns:
            try:
                step = await self._take_turn(handle, state)
            except (ContextFull, PromptError) as full:
                if row_name := getattr(env, "row_name", None):
                    log.warning("%s is skipped: %s", row_name(self.task.seed), full)
                elif isinstance(full, PromptError):
                    raise
                # With a history, one task may be too long where the others fit.
                elif not self.turns and not env.history:
                    raise UsageError(
                        f"the first turn does not fit: {full}; raise agent.max_context {NEW_RUN}"
                    ) from None
                ending = Ending.CONTEXT_LIMIT
                break
            state, success = self.turns[-1].state_after, success or step.success
            if step.terminated or step.truncated:
                ending = Ending.TERMINATED if step.terminated else Ending.TRUNCATED
                break
        trace = await self._look_ahead() if lookahead and ending is Ending.TRUNCATED else None
        episode = self.episode(ending, success=success, lookahead=trace)
        return self._noise.removed(episode) if self._noise else episode

    def episode(self, ending: Ending, **results: Any) -> Episode:
        return replace(self.start, turns=tuple(self.turns), ending=ending, last_observation=self.observation, **results)

    async def _take_turn(self, handle: EnvHandle, before: State | None) -> Step:
        agent, seed = self.agent, derive_seed(self.task.stream, len(self.turns))
        screen, relabelled = screen_size(self.turns, self.observation), tuple[str, ...]()
        if isinstance(self.actor, Scripted):
            demonstration = Demonstration(self.actor, agent, handle, seed, screen)
            outcome = await act(handle, self.observation, demonstration.actions())
            after = await _state_after(handle, before)
            reply = demonstration.reply(before, after)
            parsed = agent.strategy.parse(reply)
        else:
            continues = agent.window is None and len(self.turns) + 1 < handle.max_turns
            request, env = self._request(agent.sampling.max_tokens, seed, continues), handle.env
            reply, parsed, actions = await agent.decide(
                self.actor, request, handle.actions_per_turn, env.separator, bool(env.lenient)
            )
            to_play, record = one_by_one([agent.to_screen(one, screen) for one in actions]), None
            if agent.relabels and agent.can_relabel(handle, before):
                to_play = (record := Demonstration(Scripted(0.0), agent, handle, seed, screen)).following(actions)
            outcome = await act(handle, self.observation, to_play)
            after = await _state_after(handle, before)
            if record and outcome.step.valid:
                relabelled = record.relabelled(before, after)
        accuracy = handle.guard(
            "State.score", lambda: statement_accuracy(agent.strategy, parsed, before, after, agent.representation)
        )
        if agent.judge:
            accuracy |= await agent.judge.accuracy(agent.strategy, parsed, before, after, self.start.rules)
        step = outcome.step
        self.turns.append(
            Turn(
                self.observation,
                reply,
                parsed.fields,
                outcome.actions,
                parsed.well_formed,
                step.valid,
                before,
                after,
                accuracy,
                {"task": step.reward},
                outcome.results,
                relabelled=relabelled,
            )
        )
        self.observation = step.observation
        return step

    def _request(self, max_tokens: int, seed: int = 0, continues: bool = False) -> Request:
        messages = self.agent.messages(self.episode(Ending.TURN_LIMIT))
        messages = list(map(self._noise.added, messages)) if self._noise else messages
        sampling = replace(self.agent.sampling, max_tokens=max_tokens)
        return Request(messages, sampling, seed, continues, self.task.stream, self.agent.tools(self.start))

    async def _look_ahead(self) -> TokenTrace | None:
        try:
            return None if isinstance(self.actor, Scripted) else (await self.actor.generate(self._request(1))).trace
        except ContextFull:
            return None


async def _state_after(handle: EnvHandle, before: State | None) -> State | None:
    after = await handle.state()
    if (before is None) != (after is None):
        raise EnvError(f"{handle.spec.label}: state() must give a state at every turn or at none")
    return after
