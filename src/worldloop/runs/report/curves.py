"""The report's charts, with few enough points to draw at once however long the runs are."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from worldloop.runs.comparison import Arm, Row, StoredRun
from worldloop.runs.episodes import evenly
from worldloop.runs.folder import RunFolder

_POINTS_ALONE, _POINTS_COMPARED = 200, 50
_SERIES = {"train": "line", "validation": "dots", "test": "tests"}


@dataclass(frozen=True)
class Chart:
    """One chart, of a metric or, with `part`, of that part of the reward. `shows` and `healthy` are its caption.

    A `share` runs from 0 to 1, and only a `supervised` one shows the steps of supervised stages.
    """

    title: str
    key: str
    shows: str
    healthy: str
    share: bool = False
    supervised: bool = False
    part: bool = False
    only: Callable[[Row], bool] = lambda _: True


class Reading(NamedTuple):
    """One logged value of a chart."""

    step: int
    value: float
    kind: str
    stage: str


_RISING = "rising, with the held-out points near the line"
LEARNING = (
    Chart(
        "Success",
        "success_rate",
        "The share of episodes that are solved",
        _RISING,
        share=True,
        only=lambda row: row["metric"] in ("success", "mixed"),
    ),
    Chart(
        "Score",
        "score",
        "The environment's own metric",
        _RISING,
        only=lambda row: row["metric"] not in ("success", "loss"),
    ),
    Chart("State accuracy", "state_accuracy", "How right the state estimates are", "above 0.7", share=True),
    Chart("Prediction accuracy", "prediction_accuracy", "How right the predicted states are", "above 0.7", share=True),
    Chart("Reward per episode", "reward", "The sum of all the reward's parts", _RISING),
    Chart("Supervised loss", "loss", "The loss on the demonstrations", "falling, and then level", supervised=True),
)
HEALTH = (
    Chart(
        "Entropy", "entropy", "How much the policy explores", "falling slowly, and above 0 until the score has risen"
    ),
    Chart(
        "KL of an update", "update_kl", "How far a step's updates move the policy", "under about 0.05, with no spike"
    ),
    Chart("Hindsight loss", "hindsight_nll", "The loss on the relabelled replies", "level or falling"),
    Chart("KL to the teacher", "teacher_kl", "How far the policy is from its teacher", "falling"),
    Chart("KL to the reference", "kl", "How far the policy is from the stage's start", "rising from 0, and then level"),
    Chart(
        "Parity gap",
        "parity_gap",
        "The largest difference between the learner's log-probabilities and the sampler's",
        "under 0.001 in float32",
    ),
    Chart(
        "Mean parity gap",
        "parity_gap_mean",
        "The mean difference between the learner's log-probabilities and the sampler's",
        "under 0.1 in bfloat16",
    ),
    Chart("Explained variance", "explained_variance", "How well the critic predicts returns", "above 0, and up to 1"),
    Chart(
        "Repeated statements",
        "repeated_statements",
        "The share of statements that are among the five most frequent",
        "well under 1",
        share=True,
    ),
    Chart(
        "Repeated and wrong",
        "stock_statements",
        "The share of statements that are among the five most frequent, and score under 0.7",
        "near 0, and not rising",
        share=True,
    ),
    Chart("Valid format", "well_formed", "The share of replies in a valid format", "above 0.9", share=True),
    Chart(
        "The most frequent answer",
        "top_answer_share",
        "The share of episodes that give it",
        "under 0.9, unless it solves the tasks",
        share=True,
    ),
    Chart(
        "Groups with spread",
        "groups_with_spread",
        "The share of groups whose rewards differ",
        "well above 0.05",
        share=True,
    ),
    Chart("Tokens in a reply", "reply_length", "The mean length of a reply", "well under agent.max_tokens"),
    Chart("Gradient norm", "grad_norm", "The norm before clipping", "level, with no spike to ten times its usual size"),
    Chart(
        "KL weight", "kl_weight", "The KL penalty's weight, which adapts to kl_target", "settling at a level above 0"
    ),
    Chart("Groups kept by the filter", "groups_kept", "The groups that a step learns from", "near tasks_per_step"),
)
_PENALTIES = ("repetition", "overlong")


def reward_charts(arms: Sequence[Arm]) -> list[Chart]:
    """A chart for each part of the reward that any of the runs has logged."""
    rows = (row for arm in arms for run in arm.runs for row in _rewarded(run))
    return [
        Chart(
            name,
            name,
            "This part's sum over an episode's turns, after weighting",
            "near 0, since it is a penalty" if name in _PENALTIES else "level or rising, in training and held out",
            part=True,
        )
        for name in dict.fromkeys(name for row in rows for name in row.get("reward_parts", ()))
    ]


def _rewarded(run: StoredRun) -> Iterator[Row]:
    """A supervised step's rewards are those of its demonstrations, and say nothing of the policy."""
    return (row for row in run.rows if row["kind"] != "train" or row["stage"] in run.rl_stages)


def stages_of(arms: Sequence[Arm]) -> list[str]:
    """The names of the stages that have taken a step."""
    return [
        *dict.fromkeys(row["stage"] for arm in arms for run in arm.runs for row in run.rows if row["kind"] == "train")
    ]


def charts_of(arms: Sequence[Arm], charts: Sequence[Chart]) -> list[Row]:
    """The charts' data. `series` has each arm's curves, and `zoomed` has them again for each of `stages_of`."""
    runs = [run for arm in arms for run in arm.runs]
    most = _POINTS_COMPARED if len(runs) > 1 else _POINTS_ALONE
    # Compared runs have their early stages in common as a rule, and those would squash the rest.
    first = min(map(_rl_start, runs)) if len(runs) > 1 else 0
    names, starts = stages_of(arms), {run.folder: _stage_starts(run) for run in runs}
    shared = [
        (step, name)
        for name, step in list(starts[runs[0].folder].items())[1:]
        if all(own.get(name) == step for own in starts.values())
    ]
    drawn = []
    for chart in charts:
        readings = {run.folder: _readings(run, chart) for run in runs}
        if any(readings.values()):
            whole = {
                run: [one for one in own if one.kind == "train" or one.step >= first] for run, own in readings.items()
            }
            zoomed = [{run: _within(own, name, starts[run]) for run, own in readings.items()} for name in names]
            series = _by_arm(whole, arms, most)
            # Most metrics are logged in one stage only, and their points need not be computed again.
            by_stage = [series if view == whole else _by_arm(view, arms, most) for view in zoomed]
            shown = {"title": chart.title, "shows": chart.shows, "healthy": chart.healthy, "share": chart.share}
            drawn.append(shown | {"series": series, "zoomed": by_stage, "stages": shared})
    return drawn


def not_finite(rows: Sequence[Row]) -> list[Row]:
    """Each metric that was ever NaN or infinite, with the first such step and their count. It need have no chart."""
    steps: defaultdict[str, set[int]] = defaultdict(set)
    for row in rows:
        for prefix, values in (("", row), ("reward_parts.", row.get("reward_parts", {}))):
            for name, value in values.items():
                if isinstance(value, float) and not math.isfinite(value):
                    steps[prefix + name].add(row["step"])
    return [{"name": name, "first": min(own), "count": len(own)} for name, own in steps.items()]


def _readings(run: StoredRun, chart: Chart) -> list[Reading]:
    return [
        Reading(row["step"], value, row["kind"], row["stage"])
        for row in run.rows
        if (value := (row.get("reward_parts", {}) if chart.part else row).get(chart.key)) is not None
        if row["kind"] in _SERIES and chart.only(row)
        if row["kind"] != "train" or (row["stage"] in run.rl_stages) != chart.supervised
    ]


def _within(readings: Sequence[Reading], stage: str, starts: dict[str, int]) -> list[Reading]:
    """A stage's readings, with the held-out ones from just before its first step."""
    before = starts.get(stage, 0) - 1
    return [one for one in readings if one.stage == stage or (one.step == before and one.kind != "train")]


def _by_arm(readings: dict[RunFolder, list[Reading]], arms: Sequence[Arm], most: int) -> list[Row]:
    return [_series([readings[run.folder] for run in arm.runs], most) for arm in arms]


def _series(seeds: Sequence[Sequence[Reading]], most: int) -> Row:
    """An arm's `line` of training, `dots` of validation and `tests`, and the steps with no finite value."""
    finite = [[one for one in own if math.isfinite(one.value)] for own in seeds]
    faults = sorted({one.step for own in seeds for one in own if not math.isfinite(one.value)})
    return {"faults": evenly(faults, most), "fault_count": len(faults)} | {
        name: _points([[one for one in own if one.kind == kind] for own in finite], most)
        for kind, name in _SERIES.items()
    }


def _points(seeds: Sequence[Sequence[Reading]], most: int) -> list[list[float]]:
    """Each seed is averaged over stretches of steps, and then the seeds that have reached a stretch are compared.

    A point is [step, mean, lowest seed, highest seed]. One that stands for several steps goes on with
    [first step, last step, minimum, maximum, the maximum's step], which are of single readings.
    """
    steps = sorted({one.step for own in seeds for one in own})
    size = math.ceil(len(steps) / most)
    index_of = {step: index // size for index, step in enumerate(steps)}
    stretches: defaultdict[int, defaultdict[int, list[Reading]]] = defaultdict(lambda: defaultdict(list))
    for seed, own in enumerate(seeds):
        for one in own:
            stretches[index_of[one.step]][seed].append(one)
    points = []
    for index, by_seed in sorted(stretches.items()):
        span = steps[index * size : (index + 1) * size]
        means = [fmean([one.value for one in own]) for own in by_seed.values()]
        point = [fmean(span), *(_rounded(figure(means)) for figure in (fmean, min, max))]
        if len(span) > 1:
            values = [(one.value, one.step) for own in by_seed.values() for one in own]
            highest, at = max(values)
            point += [span[0], span[-1], _rounded(min(values)[0]), _rounded(highest), at]
        points.append(point)
    return points


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _stage_starts(run: StoredRun) -> dict[str, int]:
    """Each stage's first step, in order."""
    starts: dict[str, int] = {}
    for row in run.rows:
        if row["kind"] == "train":
            starts.setdefault(row["stage"], row["step"])
    return starts


def _rl_start(run: StoredRun) -> int:
    return next((row["step"] - 1 for row in run.rows if row["stage"] in run.rl_stages), 0)
