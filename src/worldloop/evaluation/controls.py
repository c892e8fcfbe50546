"""Controls that expose a false gain: the best policy that ignores what it sees, and the model with an ablation."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.program.env import Program
from worldloop.envs.tasks import Task
from worldloop.episode import Episode
from worldloop.errors import EnvError, UsageError
from worldloop.rollout.ablations import ABLATIONS
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.rollout.programs import CONSTANT_REPLY
from worldloop.rollout.scores import score, score_row
from worldloop.rollout.scripted import SCRIPTED, Scripted

log = logging.getLogger(__name__)

Row = dict[str, Any]

CONTROLS = ("constant", *ABLATIONS)
MOST_CANDIDATES = 10


class _Unsampled(Episode):
    """A constant's episode. A reward of its length would count no tokens, and give a score that no model can reach."""

    @property
    def length(self) -> int:
        raise UsageError("a reward counts sampled tokens, and a constant has none")


async def score_controls(
    tasks: Sequence[Task],
    agent: Agent,
    pool: EnvPool,
    concurrency: int,
    play_ablated: Callable[[Sequence[Task], str], Awaitable[Sequence[Episode]]],
    add_custom_rewards: Callable[[EnvSpec, list[Episode]], Awaitable[list[Episode]]],
) -> dict[str, Row]:
    """The scores of each control that applies, by its name. `play_ablated` has the model play with an ablation.

    The constant's row names its `policy`. In a mix, each environment has a best one of its own.
    """
    policies, constant, ablated = [], list[Episode](), {name: list[Task]() for name in ABLATIONS}
    for spec in dict.fromkeys(task.env for task in tasks):
        own = [task for task in tasks if task.env == spec]
        actors, ablations = await _survey(own, pool)
        for name in ablations:
            ablated[name] += own
        scripted = replace(agent, judge=None)
        played = {name: await play(one, own, scripted, pool, concurrency=concurrency) for name, one in actors.items()}
        try:
            for name, episodes in played.items():
                if score(episodes).success_rate is None:  # With no checked answer, the custom rewards are the score.
                    played[name] = await add_custom_rewards(spec, [_Unsampled(**vars(one)) for one in episodes])
        except UsageError as error:
            log.warning("%s has no constant control: %s", spec.label, error)
            continue
        # A program may crash on a reply that it does not expect, and that is no score.
        if played := {name: each for name, each in played.items() if not all(one.error for one in each)}:
            policies.append(best := max(played, key=lambda name: score(played[name]).score))
            constant += map(_without_statements, played[best])
    rows = {}
    if constant:
        rows["constant"] = score_row(constant, by_category=False) | {"policy": "; ".join(policies)}
    for name in (name for name in ablated if ablated[name]):
        rows[name] = score_row(await play_ablated(ablated[name], name), by_category=False)
    return rows


def control_figures(controls: Mapping[str, Row]) -> Row:
    """What a summary says of them."""
    names = ("constant", "blank_images", *controls)
    return {f"success_{name}": controls.get(name, {}).get("success_rate") for name in names} | {"controls": controls}


async def _survey(tasks: Sequence[Task], pool: EnvPool) -> tuple[dict[str, Scripted], set[str]]:
    """The fixed policies to try on one environment's tasks, by name, and the ablations that change a task's start."""
    answers: Counter[str] = Counter()
    actions: Counter[str] = Counter()
    ablations: set[str] = set()
    for task in tasks:
        try:
            async with pool.borrow(task.env) as handle:
                seen = await handle.reset(task.seed)
                ablations |= {name for name, ablation in ABLATIONS.items() if ablation.applies_to(seen)}
                if handle.max_turns == 1 and (reference := handle.env.reference) and reference.answer:
                    answers[reference.answer] += 1
                if isinstance(handle.env, Program):
                    answers[CONSTANT_REPLY] = 1
                    ablations |= {"blank_images"} if handle.env.has_images else set()
                actions.update(map(str, handle.env.actions))
        except EnvError:  # The model's own episodes have shown and counted it.
            continue
    actors = {
        f"always {action}": Scripted(0.0, always=action)
        for action, _ in (answers or actions).most_common(MOST_CANDIDATES)
    }
    return actors | ({"random": SCRIPTED["random"]} if actions and not answers else {}), ablations


def _without_statements(episode: Episode) -> Episode:
    """A scripted actor's statements are copied from the truth, and so their accuracy means nothing."""
    return replace(episode, turns=tuple(replace(turn, accuracy={}) for turn in episode.turns))
