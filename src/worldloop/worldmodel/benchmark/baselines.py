"""What the training logs alone achieve on a benchmark's rows, and so how far a simulator can be trusted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from worldloop.reasoning.tool_calls import from_action
from worldloop.worldmodel.corpus import NearestTurn
from worldloop.worldmodel.grounding import LoggedTurns
from worldloop.worldmodel.scoring import same
from worldloop.worldmodel.trajectory import Trajectory


@dataclass(frozen=True)
class Baselines:
    logs: LoggedTurns
    nearest: NearestTurn

    @classmethod
    def of(cls, training: Sequence[Trajectory]) -> Self:
        turns = ((turn.action, turn.observation) for one in training for turn in one.turns)
        return cls(LoggedTurns.of(training), NearestTurn(turns))

    def figures(self, trajectory: Trajectory, index: int) -> dict[str, bool]:
        """Whether the turn's call is in the logs and is replayed, and whether each baseline is exactly right."""
        turn = trajectory.turns[index]
        replayed = self.logs.replay(trajectory.up_to(index), turn.action)
        return {
            "logged": self.logs.has(trajectory, turn.action),
            "replayed": replayed is not None,
            "replay_exact": replayed is not None and same(replayed.observation, turn.observation),
            "nearest_exact": same(self.nearest.output_for(turn.action), turn.observation),
        }


def baseline_measures(figures: Mapping[str, bool], exact: float) -> dict[str, float]:
    """A row's measures, given whether the world model was right. A simulator asks it only what it cannot replay."""
    return {
        "logged_call_exact" if figures.get("logged") else "new_call_exact": exact,
        "replay_coverage": float(figures.get("replayed", False)),
        "replay_baseline": float(figures.get("replay_exact", False)),
        "nearest_turn_baseline": float(figures.get("nearest_exact", False)),
        "simulator_exact": float(figures.get("replay_exact", False)) if figures.get("replayed") else exact,
    }


def tool_of(action: str) -> str:
    return from_action(action).name or "(no tool)"
