"""The episodes and the predictions that a page holds, and how many there were in all."""

from collections import defaultdict
from collections.abc import Sequence

from worldloop.reasoning.screen_actions import points_in
from worldloop.runs.comparison import Row
from worldloop.runs.files import read_lines
from worldloop.runs.folder import RunFolder
from worldloop.runs.report.beliefs import marked_belief
from worldloop.runs.report.diffs import diff, with_marks

_STATEMENTS = {"state": ("observation", "state_before"), "prediction": ("prediction", "state_after")}


def episodes_of(run: RunFolder, metrics: Sequence[Row], summary: Row | None, most: int, most_bytes: int) -> Row:
    """A sample of the `episodes`, each with the number that its set `played`, and the steps of the sets `left_out`."""
    played = {(row["step"], row["kind"]): row.get("episodes") for row in metrics}
    if summary and "split" in summary:  # of `eval`
        played[0, summary["split"]] = summary["episodes"]
    episodes = [
        _annotated(episode) | {"played": played.get((episode["step"], episode["source"]))}
        for episode in run.episodes.sample(most, most_bytes)
    ]
    shown = {(episode["step"], episode["source"]) for episode in episodes}
    left_out: defaultdict[str, list[int]] = defaultdict(list)
    for step, source in run.episodes.sets():
        if (step, source) not in shown:
            left_out[source].append(step)
    return {"episodes": episodes, "left_out": left_out}


def _annotated(episode: Row) -> Row:
    """Adds each turn's differences from the truth. A world model's episode ends by showing the truth."""
    for turn in episode["turns"]:
        if episode.get("strategy") == "next_observation" and turn["results"]:
            turn["diff"] = with_marks(diff(turn["fields"].get("answer", ""), turn["results"][0]["text"]))
        if episode.get("domain") in ("os", "android", "web"):
            turn["clicks"] = [point for action in turn["actions"] for point in points_in(action)]
        turn["beliefs"] = {
            field: marked_belief(
                turn["fields"].get(field, ""), turn[truth] or "", turn["accuracy"][name], episode.get("synonyms", {})
            )
            for name, (field, truth) in _STATEMENTS.items()
            if name in turn["accuracy"]
        }
    return episode


def predictions_of(run: RunFolder, summary: Row | None, most: int, most_bytes: int) -> Row:
    """The worst of a benchmark's `predictions`, each one whole, and the count of all."""
    is_judged = bool(summary and summary.get("overall", {}).get("rubric"))
    rows: list[Row] = [
        row | {"line": line, "rank": _rank(row), "failure": _failure(row, is_judged)}
        for line, row in enumerate(read_lines(run.comparisons_file), start=1)
    ]
    kept: list[Row] = []
    for row in sorted(rows, key=lambda row: row["rank"])[:most]:
        prediction, truth = row.pop("prediction"), row.pop("truth")
        most_bytes -= len(prediction or "") + len(truth) + len(row["action"])
        if kept and most_bytes < 0:
            break
        kept.append(row | {"diff": with_marks(diff(prediction or "", truth))})
    return {"predictions": kept, "prediction_count": len(rows)}


def _rank(row: Row) -> list[float]:
    """Lower is worse: no prediction, and then by the judge's score if there is one, or else by similarity."""
    similarity = row["measures"]["similarity"]
    score = similarity if row["rubric"] is None else row["rubric"]
    return [float(row["prediction"] is not None), score, similarity, row["measures"]["exact"]]


def _failure(row: Row, is_judged: bool) -> str | None:
    """Why a row could not be scored. A wrong prediction is no failure."""
    if row["prediction"] is None:
        return "no prediction"
    return "no verdict from the judge" if is_judged and row["rubric"] is None else None
