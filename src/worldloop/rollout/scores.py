"""Scores of a set of episodes: success rates with intervals, pass@k and the majority vote."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean, stdev
from typing import Any

from worldloop.episode import SUCCESS, Ending, Episode
from worldloop.recipes.rewards import BUILT_IN_PARTS

CUSTOM_REWARD = "custom_reward"
_NOT_CUSTOM = {*BUILT_IN_PARTS} - {"model"}
_Z = 1.959964


@dataclass(frozen=True)
class Measure:
    """The mean of one of the environment's own figures, over the `count` steps that have it."""

    mean: float
    interval: tuple[float, float]
    count: int


@dataclass(frozen=True)
class Scores:
    """Scores with 95% intervals. A failed episode is one of the `errors`, and counts as unsolved.

    `mean_reward` is the environment's own. Accuracies are means over turns, in which a malformed reply scores 0.
    `score` is the mean of the environment's `metric`. Over several environments it is the mean of their scores, and
    `success_rate` leaves out those that have another metric. `by_category` has the score of each category of task.
    Episodes of one task are not taken to be independent. With no checked answer there is no `success_rate`, and the
    metric is `custom_reward`, or else the environment's `reward`.
    """

    episodes: int
    errors: int
    success_rate: float | None
    success_interval: tuple[float, float] | None
    mean_reward: float
    reward_interval: tuple[float, float]
    mean_turns: float
    well_formed: float | None
    state_accuracy: float | None
    prediction_accuracy: float | None
    cut_replies: int
    context_limited: int
    first_error: str | None
    measures: Mapping[str, Measure]
    metric: str
    score: float
    score_interval: tuple[float, float]
    by_category: Mapping[str, Measure]


def wilson_interval(successes: float, trials: float) -> tuple[float, float]:
    centre = successes + _Z**2 / 2
    radius = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4)
    return max((centre - radius) / (trials + _Z**2), 0.0), min((centre + radius) / (trials + _Z**2), 1.0)


def clustered_measure(clusters: Sequence[Sequence[float]], may_be_share: bool = True) -> Measure:
    """The mean of all the values, with an interval that takes only whole clusters to be independent."""
    values = [value for cluster in clusters for value in cluster]
    mean, count = fmean(values), len(clusters)
    spread = sum((sum(cluster) - mean * len(cluster)) ** 2 for cluster in clusters)
    variance = spread * count / max(count - 1, 1) / len(values) ** 2
    if not may_be_share or not all(0 <= value <= 1 for value in values):
        return Measure(mean, (mean - _Z * math.sqrt(variance), mean + _Z * math.sqrt(variance)), len(values))
    # Wilson's interval, for as many coin tosses as would vary so much, stays honest near 0 and 1.
    tosses = (
        count if variance < 1e-12 or (count == len(values) and set(values) <= {0, 1}) else mean * (1 - mean) / variance
    )
    return Measure(mean, wilson_interval(mean * tosses, tosses), len(values))


def by_task(episodes: Iterable[Episode]) -> list[list[Episode]]:
    found: defaultdict[tuple[str, int], list[Episode]] = defaultdict(list)
    for episode in episodes:
        found[episode.env, episode.seed].append(episode)
    return list(found.values())


def checked(episodes: Sequence[Episode]) -> Sequence[Episode]:
    """The episodes whose task has an answer to check, or all of them if none has."""
    scored = [episode for episode in episodes if not episode.reference or episode.reference.checked]
    # One that failed at its start has no reference, and says nothing about the table.
    return scored if any(episode.reference or episode.turns for episode in scored) else episodes


def with_custom_parts(sampled: Episode, rewarded: Episode) -> Episode:
    """The episode as it was sampled, with the parts that custom rewards and a judge gave it, for `score`."""
    parts = [{k: v for k, v in turn.rewards.items() if k not in _NOT_CUSTOM} for turn in rewarded.turns]
    turns = (replace(turn, rewards={**turn.rewards, **own}) for turn, own in zip(sampled.turns, parts, strict=True))
    return replace(sampled, turns=tuple(turns)) if any(parts) else sampled


def _part(episode: Episode, name: str) -> float:
    """The sum over turns of one part of the reward, or of all the custom ones."""
    parts = [item for turn in episode.turns for item in turn.rewards.items()]
    return sum(value for key, value in parts if (key != "task" if name == CUSTOM_REWARD else key == name))


def _custom_measures(episodes: Sequence[Episode]) -> dict[str, Measure]:
    names = sorted({name for episode in episodes for turn in episode.turns for name in turn.rewards} - {"task"})
    return {name: _over_tasks(episodes, partial(_part, name=name)) for name in [*names, *[CUSTOM_REWARD] * bool(names)]}


def _value(episode: Episode, metric: str) -> float:
    if _is_unchecked(episode):
        return _part(episode, CUSTOM_REWARD if metric == CUSTOM_REWARD else "task")
    return episode.score


def _is_unchecked(episode: Episode) -> bool:
    return episode.metric == SUCCESS and episode.reference is not None and not episode.reference.checked


def _over_tasks(episodes: Iterable[Episode], read: Callable[[Episode], float]) -> Measure:
    return clustered_measure([[read(episode) for episode in task] for task in by_task(episodes)])


def _measures(episodes: Sequence[Episode]) -> dict[str, Measure]:
    found: defaultdict[str, defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for index, task in enumerate(by_task(episodes)):
        for step in (step for episode in task for turn in episode.turns for step in turn.results):
            for name, value in step.measures.items():
                found[name][index].append(float(value))
    return {name: clustered_measure(list(clusters.values())) for name, clusters in found.items()}


def _categories(episodes: Sequence[Episode]) -> dict[str, Measure]:
    found: defaultdict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        if episode.reference and episode.reference.category is not None:
            found[episode.reference.category].append(episode)
    return {name: _over_tasks(found[name], partial(_value, metric=_metric(found[name]))) for name in sorted(found)}


def by_env(episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    found: defaultdict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        found[episode.env].append(episode)
    return dict(found)


def _metric(episodes: Sequence[Episode]) -> str:
    """That of one environment's episodes. One that failed at its start never learned it."""
    if any(map(_is_unchecked, episodes)):
        return CUSTOM_REWARD if _custom_measures(episodes) else "reward"
    return next((episode.metric for episode in episodes if episode.metric != SUCCESS), SUCCESS)


def mean_of(measures: Sequence[Measure]) -> Measure:
    """The mean of independent means. On each side, the intervals' reaches add up as standard errors do."""
    mean, count = fmean(measure.mean for measure in measures), len(measures)
    below, above = (math.hypot(*(one.interval[side] - one.mean for one in measures)) / count for side in (0, 1))
    return Measure(mean, (mean - below, mean + above), sum(measure.count for measure in measures))


def score(episodes: Sequence[Episode], by_category: bool = True) -> Scores:
    """Scores episodes as they were rolled out, with the environment's own reward and any custom parts."""
    turns = [turn for episode in episodes for turn in episode.turns]
    rewards = [_part(episode, "task") for episode in episodes]
    envs = [checked(own) for own in by_env(episodes).values()]
    metrics = {_metric(own) for own in envs}
    solvable = [episode for own in envs if _metric(own) == SUCCESS for episode in own] or episodes
    success = _over_tasks(solvable, lambda episode: float(episode.success))
    has_answers = not all(any(map(_is_unchecked, own)) for own in envs)
    headline = mean_of([_over_tasks(own, partial(_value, metric=_metric(own))) for own in envs])
    means = [fmean(_part(episode, "task") for episode in task) for task in by_task(episodes)]
    radius = _Z * stdev(means) / math.sqrt(len(means)) if len(means) > 1 else 0.0
    return Scores(
        episodes=len(episodes),
        errors=sum(episode.ending is Ending.FAILED for episode in episodes),
        success_rate=success.mean if has_answers else None,
        success_interval=success.interval if has_answers else None,
        mean_reward=fmean(rewards),
        reward_interval=(fmean(rewards) - radius, fmean(rewards) + radius),
        mean_turns=len(turns) / len(episodes),
        well_formed=_mean(turn.well_formed for turn in turns),
        state_accuracy=_mean(turn.accuracy.get("state") for turn in turns),
        prediction_accuracy=_mean(turn.accuracy.get("prediction") for turn in turns),
        cut_replies=sum(turn.reply.cut for turn in turns),
        context_limited=sum(episode.ending is Ending.CONTEXT_LIMIT for episode in episodes),
        first_error=next((episode.error for episode in episodes if episode.error), None),
        measures=_measures(episodes) | _custom_measures(episodes),
        metric=metrics.pop() if len(metrics) == 1 else "mixed",
        score=headline.mean,
        score_interval=headline.interval,
        by_category=_categories(checked(episodes)) if by_category else {},
    )


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def score_row(episodes: Sequence[Episode], by_category: bool = True) -> dict[str, Any]:
    """The scores as a row of metrics. For a mix, each environment's are under `by_env`."""
    row = asdict(score(episodes, by_category))
    if len(envs := by_env(episodes)) > 1:
        row["by_env"] = {label: asdict(score(envs[label], by_category)) for label in sorted(envs)}
    return row


def pass_at(samples: int, solved: int, k: int) -> float:
    """The chance that k of the samples, drawn at random, hold a solved one: 1 - C(n - c, k) / C(n, k)."""
    return 1 - math.comb(samples - solved, k) / math.comb(samples, k)


def majority_vote(task: Sequence[Episode]) -> float:
    """Whether the most frequent answer is right. A tie earns its share, and a reply with no answer has no vote."""
    votes: defaultdict[str, list[bool]] = defaultdict(list)
    for episode in task:
        steps = episode.turns[-1].results if episode.turns and episode.ending is not Ending.FAILED else ()
        if steps and steps[-1].reading is not None:
            votes[steps[-1].reading].append(episode.success)
    most = max(map(len, votes.values()), default=0)
    return fmean(fmean(alike) for alike in votes.values() if len(alike) == most) if votes else 0.0


def over_samples(episodes: Sequence[Episode], samples: int) -> Mapping[str, Measure]:
    """pass@k at each power of two and at `samples`. The vote is left out where no task has an answer to count."""
    tasks = by_task(checked(episodes))
    found = {
        f"pass@{k}": clustered_measure([[pass_at(len(task), sum(one.success for one in task), k)] for task in tasks])
        for k in sorted({2**power for power in range(samples.bit_length())} | {samples})
    }
    answered = any(step.reading is not None for one in episodes for turn in one.turns for step in turn.results)
    if answered or any(episode.reference for episode in episodes):
        found[f"majority@{samples}"] = clustered_measure([[majority_vote(task)] for task in tasks])
    return found
