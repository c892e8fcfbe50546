"""What the training logs alone achieve on a benchmark's rows, and so how far a simulator can be trusted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from worldloop.reasoning.tool_calls import from_action
from worldloop.worldmodel.changes import apply_changes, changed_lines_f1, write_changes
from worldloop.worldmodel.corpus import NearestTurn
from worldloop.worldmodel.domains import DOMAINS
from worldloop.worldmodel.grounding import LoggedTurns
from worldloop.worldmodel.scoring import same
from worldloop.worldmodel.trajectory import Trajectory, state_before


@dataclass(frozen=True)
class Baselines:
    logs: LoggedTurns
    nearest: NearestTurn
    nearest_change: NearestTurn

    @classmethod
    def of(cls, training: Sequence[Trajectory]) -> Self:
        turns = ((turn.action, turn.observation) for one in training for turn in one.turns)
        changes = (
            (f"{before}\n{turn.action}", write_changes(before, turn.observation))
            for one in training
            if DOMAINS[one.domain].screen
            for before, turn in ((state_before(one, index), turn) for index, turn in enumerate(one.turns))
        )
        return cls(LoggedTurns.of(training), NearestTurn(turns), NearestTurn(changes))

    def figures(self, trajectory: Trajectory, index: int) -> dict[str, bool | float]:
        """Whether the turn's call is in the logs and is replayed, and whether each baseline is exactly right."""
        turn = trajectory.turns[index]
        replayed = self.logs.replay(trajectory.up_to(index), turn.action)
        return {
            "logged": self.logs.has(trajectory, turn.action),
            "replayed": replayed is not None,
            "replay_exact": replayed is not None and same(replayed.observation, turn.observation),
            "nearest_exact": same(self.nearest.output_for(turn.action), turn.observation),
        } | self._changes(trajectory, index)

    def _changes(self, trajectory: Trajectory, index: int) -> dict[str, float]:
        """Scores the changes of the training turn with the most similar screen and action, made to this screen."""
        if not DOMAINS[trajectory.domain].screen:
            return {}
        before, turn = state_before(trajectory, index), trajectory.turns[index]
        copied = apply_changes(before, self.nearest_change.output_for(f"{before}\n{turn.action}"))
        score = changed_lines_f1(before, copied, turn.observation)
        return {} if score is None else {"nearest_turn_changed_lines": score}


def baseline_measures(figures: Mapping[str, float], exact: float) -> dict[str, float]:
    """A row's measures, given whether the world model was right. A simulator asks it only what it cannot replay."""
    return {
        "logged_call_exact" if figures.get("logged") else "new_call_exact": exact,
        "replay_coverage": float(figures.get("replayed", False)),
        "replay_baseline": float(figures.get("replay_exact", False)),
        "nearest_turn_baseline": float(figures.get("nearest_exact", False)),
        "simulator_exact": float(figures.get("replay_exact", False)) if figures.get("replayed") else exact,
        **{name: figures[name] for name in figures.keys() & {"nearest_turn_changed_lines"}},
    }


def tool_of(action: str) -> str:
    return from_action(action).name or "(no tool)"
