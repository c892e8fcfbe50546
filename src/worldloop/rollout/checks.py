"""Checks an environment against the interface, by playing it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from worldloop.envs.handle import EnvHandle, EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task, Tasks, split_of
from worldloop.episode import Episode, Representation
from worldloop.errors import EnvError, UsageError
from worldloop.reasoning.grid_state import GridState
from worldloop.recipes.schema import AgentSettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.rollout.scripted import SCRIPTED

_SEEDS = 20
_SPLIT_SEEDS = 200
_NONSENSE = ("", "no such action", "</answer> 1, ²\n√")

Status = Literal["ok", "note", "fail"]
Verdict = tuple[Status, str]


@dataclass(frozen=True)
class Finding:
    """A `note` names something optional that the environment lacks."""

    check: str
    status: Status
    detail: str


async def check_env(spec: EnvSpec) -> list[Finding]:
    async with EnvPool() as pool:
        await Tasks.open(spec, pool)
        async with pool.borrow(spec) as handle:
            declared = await handle.splits()
        seeds = list(declared["train"][:_SEEDS] if declared else range(_SEEDS))
        findings = []
        for name, check in _CHECKS.items():
            try:
                async with pool.borrow(spec) as handle:
                    findings.append(Finding(name, *await check(handle, seeds, pool)))
            except UsageError as error:
                findings.append(Finding(name, "fail", str(error)))
                break  # The later checks would trip over the same fault.
        return findings


async def _instructions(handle: EnvHandle, seeds: Sequence[int], _: EnvPool) -> Verdict:
    await handle.reset(seeds[0])
    if not handle.env.instructions.strip():
        return "fail", "instructions is empty; tell the agent the rules and its actions"
    return "ok", f"{handle.max_turns} turns, with up to {handle.actions_per_turn} actions in each"


async def _repeatable(handle: EnvHandle, seeds: Sequence[int], pool: EnvPool) -> Verdict:
    async def transcript(game: EnvHandle, seed: int, meddler: EnvHandle | None = None) -> list[object]:
        seen: list[object] = [(await game.reset(seed)).fingerprint(), await game.task_key()]
        generator = random.Random(seed)
        for _ in range(game.max_turns):
            if meddler:
                await meddler.reset(generator_of_others.choice(seeds))
            step = await game.step(str(generator.choice(list(game.env.actions or [await game.expert() or ""]))))
            seen.append((step.observation.fingerprint(), step.reward, step.terminated))
            if step.terminated or step.truncated:
                break
        return seen

    generator_of_others = random.Random(0)
    first = [await transcript(handle, seed) for seed in seeds]
    async with pool.borrow(handle.spec) as other:
        for seed, expected in reversed(list(zip(seeds, first, strict=True))):
            if await transcript(other, seed) != expected:
                return "fail", f"seed {seed} played out in two ways; draw from random.Random(seed), and reset all state"
            if await transcript(other, seed, meddler=handle) != expected:
                return (
                    "fail",
                    "resetting one instance changed another; keep state on self, and not in a class or module",
                )
    return "ok", f"{len(seeds)} seeds play out the same in a second instance, alone and interleaved"


async def _nonsense(handle: EnvHandle, seeds: Sequence[int], _: EnvPool) -> Verdict:
    accepted = False
    for action in _NONSENSE:
        await handle.reset(seeds[0])
        try:
            accepted |= (await handle.step(action)).valid
        except EnvError as error:
            return "fail", f"{error}, on the action {action!r}, which a model may well write"
    if accepted:
        return "note", "nonsense is taken as a valid action; return valid=False for it to forfeit the format reward"
    return "ok", "nonsense is refused with valid=False"


async def _state(handle: EnvHandle, seeds: Sequence[int], _: EnvPool) -> Verdict:
    await handle.reset(seeds[0])
    if (state := await handle.state()) is None:
        return "note", "no state(), so no WorldModeling Reward"
    kinds: list[Representation] = list(get_args(Representation))
    if isinstance(state, GridState) and not (state.board and state.legend):
        kinds.remove("symbolic")
    for seed in seeds:
        await handle.reset(seed)
        if problem := await _state_problem(handle, kinds):
            return "fail", f"on seed {seed}, {problem}"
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


async def _played(name: str, handle: EnvHandle, seeds: Sequence[int], pool: EnvPool) -> list[Episode]:
    tasks = [Task(handle.spec, seed, index, index) for index, seed in enumerate(seeds)]
    episodes = await play(SCRIPTED[name], tasks, Agent.from_settings(AgentSettings()), pool, concurrency=1)
    if error := next((episode.error for episode in episodes if episode.error), None):
        raise EnvError(error)
    return episodes


async def _expert(handle: EnvHandle, seeds: Sequence[int], pool: EnvPool) -> Verdict:
    await handle.reset(seeds[0])
    if await handle.expert() is None:
        return "note", "no expert(), so a warm start can use only random play"
    episodes = await _played("expert", handle, seeds, pool)
    if invalid := next((turn for episode in episodes for turn in episode.turns if not turn.valid), None):
        return "fail", f"step() refuses the expert's action {invalid.actions[-1]!r}"
    solved = sum(episode.success for episode in episodes)
    return "ok" if solved >= 0.9 * len(episodes) else "note", f"solves {solved} of {len(episodes)} tasks"


async def _random(handle: EnvHandle, seeds: Sequence[int], pool: EnvPool) -> Verdict:
    await handle.reset(seeds[0])
    if not handle.env.actions:
        return "note", "no `actions`, so no random play"
    episodes = await _played("random", handle, seeds, pool)
    return "ok", f"solves {sum(episode.success for episode in episodes)} of {len(episodes)} tasks"


async def _splits(handle: EnvHandle, seeds: Sequence[int], _: EnvPool) -> Verdict:
    if declared := await handle.splits():
        return "ok", "declares " + ", ".join(f"{len(tasks)} {split} tasks" for split, tasks in declared.items())
    keys: set[str] = set()
    for seed in range(_SPLIT_SEEDS):
        await handle.reset(seed)
        if (key := await handle.task_key()) is None:
            return "note", "no task_key(), so tasks are split by seed, and scores are labelled as not held out"
        keys.add(key)
        if seed >= len(seeds) and len(set(map(split_of, keys))) == 3:
            return "ok", f"{len(keys)} keys in the first {seed + 1} seeds, with some in each split"
    return "fail", f"only {len(keys)} keys in {_SPLIT_SEEDS} seeds, which leaves a split empty; declare splits()"


_CHECKS = {
    "instructions": _instructions,
    "repeatable": _repeatable,
    "bad actions": _nonsense,
    "state": _state,
    "expert": _expert,
    "random": _random,
    "held out": _splits,
}
