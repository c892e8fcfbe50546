"""Logs a run: its metrics, episodes and checkpoints, warnings about its health, and its summary."""

import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from worldloop.algorithms.filters import groups_of, has_spread
from worldloop.checkpoints import save_checkpoint
from worldloop.episode import LOSS, Episode
from worldloop.errors import EnvError
from worldloop.evaluation.controls import CONTROLS, control_figures
from worldloop.models.api.cache import usage_in
from worldloop.models.loading import export
from worldloop.models.policy_model import PolicyModel
from worldloop.recipes.schema import Recipe
from worldloop.rewards.functions import repetition
from worldloop.rollout.scores import score_row
from worldloop.runs.episodes import evenly
from worldloop.runs.files import (
    append_line,
    atomically,
    copy_missing,
    encode,
    read_record,
    remove,
    write_checksums,
    write_text,
)
from worldloop.runs.folder import RunFolder
from worldloop.runs.report import write_report
from worldloop.runs.trackers import open_trackers
from worldloop.runs.watcher import Watcher
from worldloop.training.collector import StepEpisodes

log = logging.getLogger(__name__)


_FEW_WELL_FORMED = 0.05
_RECENT_GROUPS = 40
_COLLAPSED = 0.9
_FEW_WITH_SPREAD = 0.05
Row = dict[str, Any]


def answer_of(episode: Episode) -> str:
    """All of an episode's actions, each as the environment read it."""
    played = [pair for turn in episode.turns for pair in zip(turn.actions, turn.results, strict=True)]
    return ", ".join(step.reading or action.strip() for action, step in played)


def most_frequent(answers: Sequence[str]) -> tuple[str, float]:
    """The most frequent answer, and its share."""
    ((answer, count),) = Counter(answers).most_common(1)
    return answer, count / len(answers)


class HealthChecks:
    """Stops a run in which too many episodes fail, and warns, once for each kind, of signs that it will not learn."""

    def __init__(self, max_failure_share: float) -> None:
        self.max_failure_share = max_failure_share
        self._warned: set[str] = set()
        self._recent: deque[tuple[list[str], int, bool]] = deque(maxlen=_RECENT_GROUPS)

    def check_step(self, episodes: StepEpisodes) -> None:
        self.check_failures(episodes.sampled)
        self.check_format(episodes.sampled)
        self.check_context(episodes.sampled)
        if episodes.rewarded and not episodes.kept:
            self.warn(
                "filtered",
                "a step learned nothing, since the filter kept no group: the tasks may be too easy or too hard; "
                "groups_kept in the metrics shows if this goes on",
            )

    def check_policy(self, episodes: Sequence[Episode], compares_episodes: bool) -> None:
        """Looks for a collapse in the latest groups of RL, of which `episodes` are one step's."""
        groups = groups_of(episodes)
        for group, spread in zip(groups, has_spread(groups), strict=True):
            self._recent.append(([answer_of(one) for one in group], sum(one.success for one in group), spread))
        if len(self._recent) < _RECENT_GROUPS:
            return
        answers = [answer for group, _, _ in self._recent for answer in group]
        (answer, share), solved = most_frequent(answers), sum(count for _, count, _ in self._recent) / len(answers)
        # Where one answer solves nearly every task, giving it is no collapse.
        if answer and share >= _COLLAPSED > solved:
            self.warn(
                "collapsed",
                f"the replies have collapsed to one answer: {share:.0%} of those to the last {_RECENT_GROUPS} tasks "
                f"are {answer!r:.60}, so a gain may be only that answer's share of the tasks. "
                "Lower the learning rate, add a KL term, and check that the model can see its images",
            )
        if (
            compares_episodes
            and (count := sum(spread for *_, spread in self._recent)) <= _FEW_WITH_SPREAD * _RECENT_GROUPS
        ):
            self.warn(
                "no spread",
                f"only {count} of the last {_RECENT_GROUPS} groups have any spread in their rewards, and the others "
                "give no gradient; the tasks may be too easy or too hard, or the temperature too low",
            )

    def check_failures(self, episodes: Sequence[Episode]) -> None:
        errors = [episode.error for episode in episodes if episode.error]
        if len(errors) > self.max_failure_share * len(episodes) or len(errors) == len(episodes):
            raise EnvError(
                f"{errors[0]}\n{len(errors)} of {len(episodes)} episodes failed, which is past max_failure_share. "
                "Fix the cause and run the same command to go on."
            )
        for error in errors:
            place = error.rpartition(" (")[2]
            self.warn(place, f"an episode failed, and is not trained on: {error}")

    def check_format(self, episodes: Sequence[Episode]) -> None:
        formed = [turn.well_formed for episode in episodes for turn in episode.turns]
        if sum(formed) < _FEW_WELL_FORMED * len(formed):
            self.warn(
                "format",
                f"only {sum(formed)} of {len(formed)} replies have a valid format, so RL has little to learn from; "
                "give it a longer sft stage first, or raise agent.max_tokens",
            )

    def check_context(self, episodes: Sequence[Episode]) -> None:
        if any(not episode.turns and not episode.error for episode in episodes):
            self.warn("unplayed", "some tasks do not fit in the context, and are not trained on; see context_limited")

    def warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", message)


NOT_SAMPLED: Row = {"success_rate": None, "success_interval": None, "well_formed": None, "measures": {}}
"""The figures that mean nothing for a chat's own replies."""


def stage_ends(recipe: Recipe) -> list[int]:
    """The step at which each stage ends."""
    return list(itertools.accumulate(stage.steps for stage in recipe.stages))


def baseline_step(recipe: Recipe) -> int:
    """The step whose scores are "before": where RL starts, or 0 in a recipe with none."""
    starts = [0, *stage_ends(recipe)]
    return next((start for stage, start in zip(recipe.stages, starts, strict=False) if stage.kind == "rl"), 0)


def summarise(recipe: Recipe, rows: Sequence[Row]) -> Row:
    tests = {(row["step"], row["kind"]): row for row in rows if row["kind"].startswith("test")}
    ends = stage_ends(recipe)
    before, after = baseline_step(recipe), ends[-1]

    def figure(step: int, name: str, kind: str = "test") -> Any:
        return tests.get((step, kind), {}).get(name)

    points = [
        ("untrained", 0),
        *((stage.name, end) for stage, end in zip(recipe.stages, ends, strict=True) if stage.steps),
    ]
    controls = {
        name: row for row in rows for name in CONTROLS if (row["step"], row["kind"]) == (after, f"control_{name}")
    }
    losses = {"loss_before": figure(0, LOSS), "loss_after": figure(after, LOSS)}
    return {
        "success_before": figure(before, "success_rate"),
        "success_before_greedy": figure(before, "success_rate", "test_greedy"),
        "success_after": figure(after, "success_rate"),
        "success_after_greedy": figure(after, "success_rate", "test_greedy"),
        "metric": figure(after, "metric"),
        "score_before": figure(before, "score"),
        "score_after": figure(after, "score"),
        **({} if losses["loss_after"] is None else losses),
        "success_claimed": figure(after, "success_rate", "test_claimed"),
        **control_figures(controls),
        "state_accuracy_before": figure(before, "state_accuracy"),
        "prediction_accuracy_before": figure(before, "prediction_accuracy"),
        "state_accuracy": figure(after, "state_accuracy"),
        "prediction_accuracy": figure(after, "prediction_accuracy"),
        "episodes": figure(after, "episodes"),
        "held_out": figure(after, "held_out"),
        "steps": after,
        "env_steps": dict(sum((Counter(row.get("env_steps")) for row in rows), Counter[str]())),
        "seed": recipe.seed,
        "tests": [
            {**tests[step, kind], "stage": name}
            for name, step in points
            for kind in ("test", "test_greedy", "test_claimed")
            if (step, kind) in tests
        ],
    }


def beside_training(recipe: Recipe, run: RunFolder) -> Row:
    """What the run's world model scored, the real steps that its data took, and what API models were asked."""
    figures: Row = {"served": served} if (served := usage_in(run.path)) else {}
    if recipe.record:
        figures["recorded_steps"] = read_record(run.recording_record)["turns_by_split"]
    if recipe.world_model and (inner := RunFolder(run.world_model).summary()):
        figures |= {"transition_accuracy": inner["success_after"], "recorded_steps": inner.get("recorded_steps")}
    return figures


class RunLogger:
    """Writes all that goes into the run's folder.

    `progress` always describes the weights after a whole step. `started` is on the monotonic clock.
    """

    def __init__(self, recipe: Recipe, run: RunFolder, watcher: Watcher, started: float) -> None:
        run.begin(recipe)
        remove(run.summary_file)
        self.recipe, self.run, self.watcher = recipe, run, watcher
        self.progress, self.health = run.progress(), HealthChecks(recipe.max_failure_share)
        self._started = started - self.progress.seconds
        self._logged = {(row["step"], row["kind"]) for row in run.metrics()}

    def __enter__(self) -> Self:
        with ExitStack() as opened:
            self._trackers = open_trackers(self.recipe, self.run, opened)
            self._opened = opened.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._opened.__exit__(*failure)

    @property
    def step(self) -> int:
        return self.progress.step

    def log_step(self, stage: int, episodes: StepEpisodes, metrics: Row, reward_state: dict[str, Any]) -> None:
        """Counts a step as taken, and writes its row. `env_steps` are the actions that each environment was given."""
        self.progress = replace(self.progress, step=self.step + 1, stage=stage, rewards=reward_state)
        self.watcher.advance()
        steps: Counter[str] = Counter()
        for episode in episodes.sampled:
            steps[episode.env] += sum(len(turn.actions) for turn in episode.turns)
        row = (
            score_row(episodes.sampled, by_category=False)
            | reward_row(episodes.rewarded)
            | repetition(episodes.rewarded)
        )
        if all(episode.chat for episode in episodes.sampled):
            row |= NOT_SAMPLED | {"metric": LOSS, "score": metrics.get(LOSS), "score_interval": None}
        row |= {"env_steps": dict(steps), "learned_episodes": len(episodes.kept), **episodes.metrics}
        self.log("train", row | metrics)

    def has(self, kind: str) -> bool:
        """Whether this step has a row of that kind."""
        return (self.step, kind) in self._logged

    def log(self, kind: str, figures: dict[str, Any]) -> None:
        stage = self.recipe.stages[self.progress.stage].name if self.step else "untrained"
        row = {"step": self.step, "kind": kind, "stage": stage, "seconds": self._seconds(), **figures}
        append_line(self.run.metrics_file, row)
        self._logged.add((self.step, kind))
        for follow in (self.watcher.row, *self._trackers):
            follow(row)

    def store(self, source: str, episodes: Sequence[Episode]) -> None:
        """Keeps an evenly spaced sample, so that every environment of a mix is in it."""
        sample = evenly(episodes, self.recipe.logging.sample_episodes)
        self.run.episodes.save(self.step, source, sample, self.recipe.agent.representation)
        self.run.episodes.thin(self.recipe.logging.max_episodes)

    def save(self, write: Callable[[Path], None]) -> None:
        if self.step not in self.run.checkpoints():
            save_checkpoint(self.run.checkpoint(self.step), write, replace(self.progress, seconds=self._seconds()))
            self.run.prune_checkpoints(self.recipe.logging.keep_checkpoints)

    def stop(self) -> dict[str, Any]:
        """Ends a run that its watcher has stopped. It has no summary or exported model until it is finished."""
        write_report([self.run], self.run.report_file)
        return {"stopped": True, "steps": self.step, "best_step": self.run.best_step()}

    def finish(self, policy: PolicyModel) -> dict[str, Any]:
        with atomically(self.run.model) as partial:
            export(policy, partial)
            write_checksums(partial, "*.safetensors")
            copy_missing(self.run.model, partial)  # A user may have added files, such as a model card.
        summary = summarise(self.recipe, self.run.metrics())
        summary |= {"best_step": self.run.best_step(), "seconds": self._seconds()} | beside_training(
            self.recipe, self.run
        )
        summary |= {"parent": parent} if (parent := self.run.noted("parent", None)) else {}
        write_report([self.run], self.run.report_file, summary)
        # Last, since it marks the run as finished.
        write_text(self.run.summary_file, encode(summary, indent=2))
        return summary

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)


def reward_row(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The mean over episodes of the reward, in all and by part."""
    totals: Counter[str] = Counter()
    for episode in episodes:
        for turn in episode.turns:
            totals.update(turn.rewards)
    parts = {name: total / len(episodes) for name, total in totals.items()}
    return {"reward": sum(parts.values()), "reward_parts": parts}
