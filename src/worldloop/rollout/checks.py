"""Checks an environment against the interface, by playing it."""

import random
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, get_args

from worldloop.concurrency import all_of
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvHandle, EnvPool
from worldloop.envs.tasks import Task, Tasks, some_seeds, split_of
from worldloop.episode import SUCCESS, Episode, Representation
from worldloop.errors import EnvBusy, EnvError, UsageError
from worldloop.reasoning.states.grid import GridState
from worldloop.reasoning.states.text import TextState
from worldloop.recipes.schema import AgentSettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.rollout.programs import CONSTANT_REPLY
from worldloop.rollout.scripted import SCRIPTED

_SPLIT_SEEDS = 200
_MOST_STEPS = 10
_NONSENSE = ("", "no such action", "</answer> 1, ²\n√")

Status = Literal["ok", "note", "fail"]
Verdict = tuple[Status, str]


@dataclass(frozen=True)
class Finding:
    """The result of one check. A `note` names something optional that the environment lacks."""

    check: str
    status: Status
    detail: str


class _Subject:
    """The environment under check. `alone` is how each seed played out in one instance by itself."""

    def __init__(self, spec: EnvSpec, pool: EnvPool, seeds: Sequence[int]) -> None:
        self.spec, self.pool, self.seeds = spec, pool, seeds
        self.alone: dict[int, list[object]] = {}

    def borrow(self, *, wait: bool = True, keep: bool = True) -> AbstractAsyncContextManager[EnvHandle]:
        return self.pool.borrow(self.spec, wait=wait, keep=keep)


async def check_env(spec: EnvSpec, seeds: int = 20) -> list[Finding]:
    async with EnvPool() as pool:
        tasks = await Tasks.open(spec, pool)
        async with pool.borrow(spec) as handle:
            declared = await handle.splits()
        subject = _Subject(spec, pool, some_seeds(declared, seeds))
        findings = []
        for name, check in (_PROGRAM_CHECKS if tasks.is_program else _CHECKS).items():
            try:
                findings.append(Finding(name, *await check(subject)))
            except UsageError as error:
                findings.append(Finding(name, "fail", str(error)))
                break  # The later checks would trip over the same fault.
        return findings


async def _instructions(subject: _Subject) -> Verdict:
    async with subject.borrow() as handle:
        await handle.reset(subject.seeds[0])
        if handle.env.recorded_chat:
            return "ok", "each chat has its own system prompt, or none"
        if not handle.env.instructions.strip():
            return "fail", "instructions is empty; tell the agent the rules and its actions"
        return "ok", f"{handle.max_turns} turns, with up to {handle.actions_per_turn} actions in each"


async def _moves(game: EnvHandle, seed: int) -> AsyncIterator[object]:
    """What each call of one seeded play gave."""
    yield (await game.reset(seed)).fingerprint(), await game.task_key()
    generator = random.Random(seed)
    for _ in range(min(game.max_turns, _MOST_STEPS)):
        step = await game.step(str(generator.choice(list(game.env.actions or [await game.expert() or ""]))))
        yield step.observation.fingerprint(), round(step.reward, 5), step.terminated
        if step.terminated or step.truncated:
            return


async def _transcript(game: EnvHandle, seed: int) -> list[object]:
    return [seen async for seen in _moves(game, seed)]


async def _repeatable(subject: _Subject) -> Verdict:
    async with subject.borrow(keep=False) as handle:
        alone = {seed: await _transcript(handle, seed) for seed in subject.seeds}
    async with subject.borrow() as other:
        for seed in reversed(subject.seeds):
            if await _transcript(other, seed) != alone[seed]:
                return "fail", f"seed {seed} played out in two ways; draw from random.Random(seed), and reset all state"
    subject.alone = alone
    return "ok", f"{len(alone)} seeds play out the same in a second instance"


async def _independent(subject: _Subject) -> Verdict:
    if not subject.alone:
        return "note", "not tried, since play does not repeat"
    fix = "keep state on self, and not in a class, a module or one display; or else run it with workers"
    async with subject.borrow() as handle:
        try:
            async with subject.borrow(wait=False, keep=False) as other:
                fault = await _interference(handle, other, subject.alone)
            if not fault and await _transcript(handle, subject.seeds[0]) != subject.alone[subject.seeds[0]]:
                fault = "closing one instance changed another"
        except EnvBusy:
            return "note", "only one instance can be open at a time, so episodes are played one by one"
        except EnvError as error:
            raise EnvError(f"{error}, once a second instance had been used or closed; {fix}") from None
    return ("fail", f"{fault}; {fix}") if fault else ("ok", "two instances, in turns and at once, play as one alone")


async def _interference(one: EnvHandle, other: EnvHandle, alone: dict[int, list[object]]) -> str | None:
    seeds = list(alone)
    for index, pair in enumerate(zip(seeds, seeds[1:] + seeds[:1], strict=True)):
        if index % 2:  # on their own threads, as in training
            seen = await all_of([_transcript(one, pair[0]), _transcript(other, pair[1])])
        else:
            seen = await _in_turns([_moves(one, pair[0]), _moves(other, pair[1])])
        if seen != [alone[seed] for seed in pair]:
            return "playing one instance changed another"
    return None


async def _in_turns(plays: Sequence[AsyncIterator[object]]) -> list[list[object]]:
    seen: list[list[object]] = [[] for _ in plays]
    for _ in range(_MOST_STEPS + 1):
        for moves, own in zip(plays, seen, strict=True):
            if move := await anext(moves, None):
                own.append(move)
    return seen


async def _nonsense(subject: _Subject) -> Verdict:
    accepted = False
    for action in _NONSENSE:
        try:
            async with subject.borrow() as handle:
                await handle.reset(subject.seeds[0])
                accepted |= (await handle.step(action)).valid and not (handle.env.shaped or handle.env.lenient)
        except EnvError as error:
            return "fail", f"{error}, on the action {action!r}, which a model may well write"
    if accepted:
        return "note", "nonsense is taken as a valid action; return valid=False for it to forfeit the format reward"
    return (
        "ok",
        "it answers nonsense itself"
        if handle.env.shaped or handle.env.lenient
        else "nonsense is refused with valid=False",
    )


async def _state(subject: _Subject) -> Verdict:
    async with subject.borrow() as handle:
        await handle.reset(subject.seeds[0])
        if (state := await handle.state()) is None:
            return "note", "no state(), so no WorldModeling Reward"
        kinds: list[Representation] = list(get_args(Representation))
        if isinstance(state, GridState) and not (state.board and state.legend):
            kinds.remove("symbolic")
        for seed in subject.seeds:
            await handle.reset(seed)
            if problem := await _state_problem(handle, kinds):
                return "fail", f"on seed {seed}, {problem}"
    if isinstance(state, TextState):
        return "ok", "in words, so the WorldModeling Reward needs rewards.judge"
    return "ok", f"true statements score 1 in {', '.join(kinds)}"


async def _state_problem(handle: EnvHandle, kinds: Sequence[Representation]) -> str | None:
    if (state := await handle.state()) is None:
        return "state() gave None, which it must do always or never"
    said = handle.guard("State.describe", lambda: {kind: state.describe(kind) for kind in kinds})
    if action := await handle.expert() or next(iter(handle.env.actions), None):
        await handle.step(str(action))
    if handle.guard("State.describe", lambda: {kind: state.describe(kind) for kind in kinds}) != said:
        return "a state changed after it was returned; give it copies of the game's data"
    scores = handle.guard("State.score", lambda: {kind: state.score(said[kind], kind) for kind in kinds})
    wrong = next((kind for kind in kinds if not 0.999 <= scores[kind] <= 1), None)
    return wrong and f"the true {wrong} statement {said[wrong]!r} scores {scores[wrong]:.2f}, and not 1"


async def _played(name: str, subject: _Subject) -> list[Episode]:
    tasks = [Task(subject.spec, seed, index, index) for index, seed in enumerate(subject.seeds)]
    subject.pool.keeps_images = False  # Those of long episodes would take gigabytes, and no later check reads them.
    episodes = await play(SCRIPTED[name], tasks, Agent.from_settings(AgentSettings()), subject.pool, concurrency=1)
    if error := next((episode.error for episode in episodes if episode.error), None):
        raise EnvError(error)
    return episodes


def _result(episodes: Sequence[Episode]) -> str:
    if (metric := episodes[0].metric) == SUCCESS:
        return f"solves {sum(episode.success for episode in episodes)} of {len(episodes)} tasks"
    return f"has a {metric} of {fmean(episode.score for episode in episodes):.3f} on {len(episodes)} tasks"


async def _expert(subject: _Subject) -> Verdict:
    async with subject.borrow() as handle:
        await handle.reset(subject.seeds[0])
        if await handle.expert() is None:
            return "note", "no expert(), so a warm start can use only random play"
    episodes = await _played("expert", subject)
    if invalid := next((turn for episode in episodes for turn in episode.turns if not turn.valid), None):
        return "fail", f"step() refuses the expert's action {invalid.actions[-1]!r}"
    return "ok" if fmean(episode.score for episode in episodes) >= 0.9 else "note", _result(episodes)


async def _random(subject: _Subject) -> Verdict:
    async with subject.borrow() as handle:
        await handle.reset(subject.seeds[0])
        if not handle.env.actions:
            return "note", "no `actions`, so no random play"
    return "ok", _result(await _played("random", subject))


async def _splits(subject: _Subject) -> Verdict:
    keys: set[str] = set()
    async with subject.borrow() as handle:
        if declared := await handle.splits():
            counts = ", ".join(f"{len(tasks)} {split} tasks" for split, tasks in declared.items())
            return "ok" if all(map(len, declared.values())) else "note", f"declares {counts}"
        for seed in range(_SPLIT_SEEDS):
            await handle.reset(seed)
            if (key := await handle.task_key()) is None:
                return "note", "no task_key(), so tasks are split by seed, and scores are labelled as not held out"
            keys.add(key)
            if seed >= len(subject.seeds) and len(set(map(split_of, keys))) == 3:
                return "ok", f"{len(keys)} keys in the first {seed + 1} seeds, with some in each split"
    return "fail", f"only {len(keys)} keys in {_SPLIT_SEEDS} seeds, which leaves a split empty; declare splits()"


async def _program(subject: _Subject) -> Verdict:
    task, agent = Task(subject.spec, subject.seeds[0], 0, 0), Agent.from_settings(AgentSettings())
    (episode,) = await play(SCRIPTED["random"], [task], agent, subject.pool)
    setting = f'with "{CONSTANT_REPLY}" as every reply'
    if episode.error:
        return "fail", f"{setting}: {episode.error}"
    return "ok", f"{setting}, calls: {len(episode.turns)}, tools: {len(episode.tools)}, reward: {episode.reward:g}"


_PROGRAM_CHECKS = {"runs": _program, "held out": _splits}
_CHECKS = {
    "instructions": _instructions,
    "repeatable": _repeatable,
    "independent": _independent,
    "bad actions": _nonsense,
    "state": _state,
    "expert": _expert,
    "random": _random,
    "held out": _splits,
}
