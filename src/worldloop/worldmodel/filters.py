"""The training filters, which drop a trajectory's turns or mask them from the loss."""

import random
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from worldloop.reasoning.tool_calls import RESPOND
from worldloop.worldmodel.domains import DOMAINS
from worldloop.worldmodel.importing.run import parse_call
from worldloop.worldmodel.prompting import Question
from worldloop.worldmodel.settings import Filter
from worldloop.worldmodel.trajectory import Trajectory, state_before

_MALFORMED = re.compile(
    r"malformed|pars(?:e|ing) error|invalid (?:json|arguments?|param|tool)|missing required|validation error"
    r"|unknown (?:tool|function)",
    re.IGNORECASE,
)
KEPT = {"echo": 0.05, "boilerplate": 0.1, "transform": 0.5}
"""The fraction of each category's turns that keep their loss. In every other category, all do."""


def filtered(trajectory: Trajectory, without: Collection[Filter], dropped: Counter[str]) -> Trajectory | None:
    """Returns what the filters leave of a trajectory, and adds what each one dropped to `dropped`."""
    declared = {tool.get("name") for tool in trajectory.tools}
    if "undeclared_tools" not in without and declared and tools_called(trajectory) - declared:
        dropped["trajectories that call undeclared tools"] += 1
        return None
    turns, kept = trajectory.turns, []
    malformed = [False, *(t.status == "invalid" or bool(_MALFORMED.search(t.observation[:200])) for t in turns), False]
    for index, turn in enumerate(turns):
        before = state_before(trajectory, index)
        faults = {
            "no_action": not turn.action.strip(),
            "retry_loops": malformed[index + 1] and (malformed[index] or malformed[index + 2]),
            "unchanged": DOMAINS[trajectory.domain].screen and turn.observation.strip() == before.strip(),
        }
        if fault := next((name for name, found in faults.items() if found and name not in without), None):
            dropped[f"turns ({fault})"] += 1
        else:
            kept.append(turn)
    if len(kept) < (1 if "short" in without else 2):
        dropped["short trajectories"] += 1
        return None
    return replace(trajectory, turns=tuple(kept))


def tools_called(trajectory: Trajectory) -> set[str]:
    """Returns the names of the tools that were called. An answer to the user is no tool."""
    return {call[0] for turn in trajectory.turns if (call := parse_call(turn.action))} - {RESPOND}


def category(action: str, observation: str) -> str:
    a, o = (set(re.findall(r"\w+", text.lower())) for text in (action, observation))
    overlap, novelty = len(a & o) / max(len(a), 1), len(o - a) / max(len(o), 1)
    ratio = len(observation) / max(len(action), 1)
    conditions = {
        "echo": overlap >= 0.7 and novelty < 0.3,
        "boilerplate": overlap >= 0.5 and novelty < 0.5,
        "transform": novelty < 0.5 and ratio < 1,
        "expansion": overlap >= 0.5 and novelty >= 0.5 and ratio > 1.5,
        "retrieval": novelty >= 0.6 and ratio > 1,
        "action": novelty >= 0.5 and ratio <= 1,
    }
    return next((name for name, holds in conditions.items() if holds), "other")


def keeps_loss(question: Question, seed: str) -> bool:
    """Whether a turn stays in the loss. Only the output counts, since a terminal echoes every command."""
    return random.Random(seed).random() < KEPT.get(category(question.actions[-1], question.output), 1.0)
