"""A benchmark's scores, and their drift with depth. Intervals treat trajectories, and not rows, as independent."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from worldloop.rollout.scores import Measure, clustered_measure, mean_of
from worldloop.worldmodel.benchmark.baselines import baseline_measures, tool_of
from worldloop.worldmodel.benchmark.predicting import Answer, Predictor
from worldloop.worldmodel.benchmark.rows import Row
from worldloop.worldmodel.grounding import LoggedTurns
from worldloop.worldmodel.judge import DIMENSIONS
from worldloop.worldmodel.prompting import Question, ask, read_outcome, shown
from worldloop.worldmodel.scoring import measure
from worldloop.worldmodel.settings import Style
from worldloop.worldmodel.trajectory import Trajectory, Transition

_FIGURES = ("exact", "ignoring_metadata", "similarity")
_BY_TOOL = ("replay_coverage", "new_call_exact", "simulator_exact", "nearest_turn_baseline")


@dataclass(frozen=True)
class Scored:
    """A row with its scores. `rubric` is from 0 to 1, and None if the row has no verdict."""

    row: Row
    prediction: str | None
    measures: Mapping[str, float]
    rubric: float | None

    def for_report(self) -> dict[str, Any]:
        record, question = self.row.record, self.row.question
        return {
            "domain": question.domain.name,
            "id": str(record["id"]),
            "turn": record.get("trajectory_turn", len(question.prompts)),
            "action": question.actions[-1],
            "prediction": self.prediction,
            "truth": question.truth,
            "measures": self.measures,
            "rubric": self.rubric,
            "weaknesses": record.get("weaknesses"),
            "error": record.get("gen_error") or record.get("error_message"),
        }


def row_measures(question: Question, prediction: str | None) -> dict[str, float]:
    """Returns a row's judge-free scores. With no prediction they are all 0, even where the truth is empty."""
    measures = measure(question, prediction or "")
    failed = {name: 0.0 for name in measures if not name.endswith("_baseline")}
    return measures | failed if prediction is None else measures


def scored(row: Row) -> Scored:
    prediction, total = Answer(row.record.get("gen") or "").prediction, row.record.get("total_score")
    rubric = (float(total) - 1) / 4 if total and row.record.get("failed") == 0 else None
    measures, figures = row_measures(row.question, prediction), row.record.get("baselines")
    return Scored(
        row, prediction, measures | (baseline_measures(figures, measures["exact"]) if figures else {}), rubric
    )


def by_tool(rows: Sequence[Scored], drifted: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns each tool's measures, with the most called first. `drifted` has more of them."""
    found: defaultdict[str, list[Scored]] = defaultdict(list)
    for one in (one for one in rows if one.row.record.get("baselines")):
        found[tool_of(one.row.question.actions[-1])].append(one)
    tools = {}
    for name in sorted(found, key=lambda name: -len(found[name])):
        measures = {key: asdict(value) for key, value in _measures(found[name], False).items() if key in _BY_TOOL}
        tools[name] = {"rows": len(found[name]), "measures": measures | dict(drifted.get(name, {}))}
    return tools


def summarise(rows: Sequence[Scored]) -> dict[str, Any]:
    """Returns the scores of each domain, and their mean as `overall`. `rubric` is None for rows with no judge."""
    judged = any("failed" in one.row.record for one in rows)
    by_domain: defaultdict[str, list[Scored]] = defaultdict(list)
    for one in sorted(rows, key=lambda one: one.row.trajectory):
        by_domain[one.row.question.domain.name].append(one)
    measures = {domain: _measures(members, judged) for domain, members in by_domain.items()}
    names = dict.fromkeys(name for found in measures.values() for name in found)
    overall = {name: mean_of([found[name] for found in measures.values() if name in found]) for name in names}
    return {
        "overall": _figures(rows, overall),
        "domains": {domain: _figures(by_domain[domain], found) for domain, found in measures.items()},
    }


def _measures(rows: Sequence[Scored], judged: bool) -> dict[str, Measure]:
    clusters: defaultdict[str, defaultdict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    for one in rows:
        for name, value in {**one.measures, **({"rubric": one.rubric or 0.0} if judged else {})}.items():
            clusters[name][one.row.trajectory].append(value)
    return {name: clustered_measure(list(found.values())) for name, found in clusters.items()}


def _figures(rows: Sequence[Scored], measures: Mapping[str, Measure]) -> dict[str, Any]:
    return {
        "rows": len(rows),
        "trajectories": len({one.row.trajectory for one in rows}),
        "no_prediction": sum(one.prediction is None for one in rows),
        "cut": sum(bool(one.row.record.get("gen_cut")) for one in rows),
        "measures": {name: asdict(found) for name, found in measures.items() if name != "rubric"},
        "rubric": _rubric(rows, measures["rubric"]) if "rubric" in measures else None,
    }


def _rubric(rows: Sequence[Scored], counted: Measure) -> dict[str, Any]:
    """Returns the rubric's scores from 0 to 100. `score` counts a failed row as 0, and `official` leaves it out."""
    valid = [one for one in rows if one.rubric is not None]
    given = {name: [one.row.record.get(name) for one in valid] for name in DIMENSIONS}
    numbers = {
        name: [value for value in values if isinstance(value, int | float) and value] for name, values in given.items()
    }
    return {
        "score": 100 * counted.mean,
        "interval": [100 * bound for bound in counted.interval],
        "failed": len(rows) - len(valid),
        "official": 100 * fmean(one.rubric or 0.0 for one in valid) if valid else None,
        "official_dimensions": {name: 25 * (fmean(values) - 1) for name, values in numbers.items() if values},
    }


async def drift(
    predictor: Predictor, real: Sequence[Trajectory], style: Style, depth: int, logs: LoggedTurns | None, replays: bool
) -> tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]:
    """Returns the accuracy at each depth when the model is fed its own predictions for the logged actions.

    Later turns may simply be harder, so each is also predicted from the true history. If it `replays`, the
    `logs` answer what they can, as in a simulator. It also returns each tool's accuracy on its own history.
    """
    pairs, rows = [(trajectory, trajectory) for trajectory in real], []
    tools: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for index in range(depth):
        if not (pairs := [(true, own) for true, own in pairs if index < len(true.turns)]):
            break
        asked = [*(true for true, _ in pairs), *(own for _, own in pairs)]
        questions = [ask(one, index, style, logs=logs) for one in asked]
        known = [replayed(logs, one, index, style) if logs and replays else None for one in asked]
        truths, answers = questions[: len(pairs)], await predictor.answer(questions, f"depth {index + 1}", known)
        arms = {"true_history": answers[: len(pairs)], "own_history": answers[len(pairs) :]}
        row: dict[str, Any] = {"depth": index + 1, "trajectories": len(pairs)}
        for arm, given in arms.items():
            scored = [row_measures(question, one.prediction) for question, one in zip(truths, given, strict=True)]
            row[arm] = {name: asdict(clustered_measure([[one[name]] for one in scored])) for name in _FIGURES}
            row[arm]["failed"] = sum(one.prediction is None for one in given)
            for (true, _), one in zip(pairs, scored, strict=True) if arm == "own_history" else ():
                tools[tool_of(true.turns[index].action)][true.id].append(one["exact"])
        rows.append(row)
        predicted = zip(pairs, arms["own_history"], strict=True)
        pairs = [
            (true, _with_prediction(own, index, answer.prediction or "", style)) for (true, own), answer in predicted
        ]
    return rows, {
        name: {"own_history_exact": asdict(clustered_measure([*own.values()]))} for name, own in tools.items()
    }


def replayed(logs: LoggedTurns, trajectory: Trajectory, index: int, style: Style) -> Answer | None:
    turn = logs.replay(trajectory.up_to(index), trajectory.turns[index].action)
    return None if turn is None else Answer(f"<predicted_observation>{shown(turn, style)}</predicted_observation>")


def _with_prediction(trajectory: Trajectory, index: int, prediction: str, style: Style) -> Trajectory:
    """Returns the trajectory with the prediction in place of the truth, also in the next turn's state."""
    turns = list(trajectory.turns)
    true = turns[index]
    stated = read_outcome(true.action, prediction) if style.outcomes else None
    own = stated or Transition(true.action, prediction, status="running")
    turns[index] = replace(own, state=true.state, instruction=true.instruction)
    if index + 1 < len(turns) and turns[index + 1].state:
        turns[index + 1] = replace(turns[index + 1], state=turns[index].observation)
    return replace(trajectory, turns=tuple(turns))
