"""Rolls out a program: it runs with a key for the endpoint, and the calls that it makes become the episode's turns."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from worldloop.endpoint.server import Endpoint
from worldloop.endpoint.session import EpisodeSession, Recorded
from worldloop.envs.base import named_failures
from worldloop.envs.pool import EnvHandle
from worldloop.envs.program.env import Access, Program
from worldloop.envs.program.processes import Crashed
from worldloop.envs.tasks import Task
from worldloop.episode import SUCCESS, Ending, Episode, Message, ModelCall, Observation, Reply, Step, Turn
from worldloop.errors import EnvError, EpisodeError
from worldloop.models.base import Model, Request
from worldloop.reasoning.tool_calls import as_action, write_calls
from worldloop.rollout.agent import Agent
from worldloop.rollout.scripted import Scripted

CONSTANT_REPLY = "I do not know."


@dataclass(frozen=True)
class _Constant:
    """Stands in for a scripted actor, which knows no actions here."""

    text: str

    async def generate(self, request: Request) -> Reply:
        return Reply(self.text)


async def run_program(
    actor: Model | Scripted, task: Task, agent: Agent, handle: EnvHandle, endpoint: Endpoint
) -> Episode:
    """A crash or a time-out fails the episode. After a limit that the model has run into, either earns 0 instead."""
    await handle.reset(task.seed)
    program, spec = handle.env, handle.spec
    assert isinstance(program, Program)
    if isinstance(actor, Scripted) and actor.expert_share == 1:
        raise EnvError(f"{spec.label} has no expert; name a model")
    model = _Constant(actor.always or CONSTANT_REPLY) if isinstance(actor, Scripted) else actor
    limits = handle.max_turns, program.options.max_tokens
    session, last, error = EpisodeSession(model, agent.sampling, task.stream, *limits, agent.shown), None, None
    try:
        async with aclosing(session):
            with endpoint.admit(session) as key:
                output = await _output(program, Access(endpoint.port, endpoint.socket_file, key), session, spec.timeout)
        with named_failures(spec, "score"):
            last = await _outcome(program, output, spec.timeout)
    except EnvError as failure:
        error = f"{spec.label}: {str(failure).removeprefix(f'{spec.label}: ')}"
        if session.limit and isinstance(failure, Crashed):
            last, error = Step(Observation(str(failure)), terminated=True), None
    if last:
        last = replace(last, measures={**last.measures, "reached_limit": float(bool(session.limit))})
    if session.failure and not isinstance(session.failure, EpisodeError):
        raise session.failure
    if session.failure:
        error = str(session.failure)
    elif not (error or session.recorded or session.limit):
        error = (
            f"{spec.label}: the program got no reply from the model; have it use OPENAI_BASE_URL or ANTHROPIC_BASE_URL"
        )
    last = None if error or not session.recorded else last
    first = session.recorded[0].matched.messages[0] if session.recorded else None
    rules = first.content.text if first and first.role == "system" else ""
    return Episode(
        spec.label,
        task.seed,
        _turns(session.recorded, last),
        Ending.FAILED if error else session.limit or Ending.TERMINATED,
        bool(last and last.success),
        await handle.task_key(),
        task.group,
        rules,
        last.observation if last else Observation(),
        error=error,
        strategy=program.strategy,
        tools=tuple({tool["name"]: tool for one in session.recorded for tool in one.tools}.values()),
        domain=program.domain,
        rules=rules,
        metric="reward" if last and "reward" in last.measures else SUCCESS,
        reference=program.reference,
        max_turns=handle.max_turns,
    )


async def _output(program: Program, access: Access, session: EpisodeSession, seconds: float) -> Any:
    """The time limit leaves out the waits for the model, which depend on the other episodes."""
    began = time.monotonic()
    tasks = (running := asyncio.create_task(program.run(access)), asyncio.create_task(session.stopped.wait()))
    try:
        while not any(task.done() for task in tasks):
            if (left := seconds + session.seconds_waited - (time.monotonic() - began)) <= 0:
                raise Crashed(f"the program did not end in {seconds:g} s of its own time; raise its timeout")
            await asyncio.wait(tasks, timeout=max(left, 0.05), return_when=asyncio.FIRST_COMPLETED)
        if not running.done():
            raise Crashed("the program was stopped, since its calls are refused")
        return running.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _outcome(program: Program, output: Any, seconds: float) -> Step:
    try:
        return await asyncio.wait_for(program.outcome(output), seconds)
    except TimeoutError:
        raise EnvError(f"its score gave no answer in {seconds:g} s; raise its timeout") from None


def _turns(recorded: Sequence[Recorded], last: Step | None) -> tuple[Turn, ...]:
    """Depth first, so that each branch is one sequence to train on. The latest call is the last turn."""
    children: dict[int | None, list[Recorded]] = {}
    latest: dict[int, int] = {}
    for one in sorted(recorded, key=lambda one: -one.given.number):
        number, parent = one.given.number, one.matched.parent
        latest[number] = max([number, *(latest[child.given.number] for child in children.get(number, ()))])
        children.setdefault(parent.number if parent else None, []).append(one)
    turns: list[Turn] = []
    waiting: list[tuple[int | None, Recorded]] = []

    def put(index: int | None, number: int | None) -> None:
        own = sorted(children.get(number, ()), key=lambda one: -latest[one.given.number])
        waiting.extend((index, one) for one in own)

    put(None, None)
    while waiting:
        index, one = waiting.pop()
        turns.append(_turn(one, index, children.get(one.given.number, ()), is_first=not turns))
        put(len(turns) - 1, one.given.number)
    if last:
        turn = turns.pop()
        actions, results = (*turn.actions, turn.fields["answer"]), (*turn.results, last)
        turns.append(replace(turn, actions=actions, results=results, rewards={"task": last.reward}))
    return tuple(turns)


def _turn(one: Recorded, parent: int | None, children: Sequence[Recorded], is_first: bool) -> Turn:
    messages, answer = one.matched.messages, one.given.answer
    new = messages[one.matched.start + (is_first and messages[0].role == "system") :]
    played = list(zip(answer.calls.values(), _results(children[-1]), strict=False)) if children else []
    return Turn(
        Observation(*_parts(new)),
        one.reply,
        {"answer": "\n".join(filter(None, [answer.text, write_calls([*answer.calls.values()])]))},
        tuple(as_action(call) for call, _ in played),
        all(call.well_formed for call in one.reply.calls),
        rewards={"task": 0.0},
        results=tuple(Step(result) for _, result in played),
        call=ModelCall(messages, tuple(one.tools), one.given.number, parent, one.matched.start),
    )


def _results(child: Recorded) -> list[Observation]:
    """What came back for the parent's tool calls. A program may give a single result as a message of the user."""
    following, parent = child.matched.messages[child.matched.start :], child.matched.parent
    count = len(parent.answer.calls) if parent else 0
    return [one.content for one in following[:count] if one.role == "tool" or (count == 1 and one.role == "user")]


def _parts(messages: Sequence[Message]) -> Iterator[Any]:
    """The messages' content. Where there is more than the user's words or tools' results, each has its role."""
    is_plain = len({message.role for message in messages}) == 1
    for message in messages:
        yield from () if is_plain else [f"[{message.role}]"]
        yield from (*message.content.parts, *filter(None, [write_calls(message.calls)]))
