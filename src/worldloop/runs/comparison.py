"""Compares runs. Those that differ only in their seed are one arm, with a mean and an interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from worldloop.recipes.changes import substance_of, unseeded
from worldloop.recipes.schema import Recipe
from worldloop.runs.files import read_record
from worldloop.runs.folder import RunFolder
from worldloop.runs.settings import differing_settings, stored_recipe

Row = dict[str, Any]

_COSTS = ("rl_episodes", "seconds")


@dataclass(frozen=True)
class StoredRun:
    """A training run, as it was when it was read. `summary` is None until it has finished."""

    folder: RunFolder
    recipe: Recipe
    rows: Sequence[Row]
    summary: Row | None

    @cached_property
    def rl_stages(self) -> set[str]:
        return {stage.name for stage in self.recipe.stages if stage.kind == "rl"}

    @cached_property
    def tested_on(self) -> list[str]:
        return sorted(spec.name for spec in self.recipe.test_specs() or self.recipe.env_specs())

    @cached_property
    def metric(self) -> str | None:
        """That of its last test."""
        return next((row["metric"] for row in reversed(self.rows) if row["kind"] == "test"), None)

    def figures(self) -> dict[str, float | None]:
        """A finished run's figures. `validation_mean` is over RL, and so tells how soon it learned."""
        assert self.summary is not None
        tests = self.summary["tests"]
        sampled = [row for row in tests if row["kind"] == "test"]
        last, before = sampled[-1], [row for row in sampled[:-1] if row["stage"] not in self.rl_stages]
        greedy = [row for row in tests if row["kind"] == "test_greedy" and row["step"] == last["step"]]
        in_rl = [row for row in self.rows if row["stage"] in self.rl_stages]
        validations = [row["score"] for row in in_rl or self.rows if row["kind"] == "validation"]
        return {
            "score": last["score"],
            "before": before[-1]["score"] if before else None,
            "greedy": greedy[-1]["score"] if greedy else None,
            "validation": validations[-1] if validations else None,
            "validation_mean": fmean(validations) if validations else None,
            "state_accuracy": last["state_accuracy"],
            "prediction_accuracy": last["prediction_accuracy"],
            "rl_episodes": sum(row["episodes"] for row in in_rl if row["kind"] == "train"),
            "seconds": self.summary["seconds"],
        }


@dataclass(frozen=True)
class Arm:
    name: str
    runs: Sequence[StoredRun]

    @property
    def tested_on(self) -> list[str]:
        return self.runs[0].tested_on

    @property
    def metric(self) -> str | None:
        """That of the first run that has been tested."""
        return next((run.metric for run in self.runs if run.metric), None)


def arms_of(folders: Sequence[RunFolder]) -> list[Arm]:
    """Groups training runs into arms, in the order given. Folders of `eval` and `wm bench` are skipped."""
    groups: list[list[StoredRun]] = []
    for folder in (folder for folder in folders if folder.recipe_file.exists()):
        run = StoredRun(folder, stored_recipe(folder), folder.metrics(), folder.summary())
        if group := next((group for group in groups if _belongs(run, group)), None):
            group.append(run)
        else:
            groups.append([run])
    return [Arm(name, group) for name, group in zip(_names(groups), groups, strict=True)]


def _names(groups: Sequence[Sequence[StoredRun]]) -> list[str]:
    """Names that clash get more of their path, and then the settings in which they differ."""
    names = [_name(group) for group in groups]
    longer = short_names([_place(_lead(group)) for group in groups])
    names = [name if names.count(name) == 1 else other for name, other in zip(names, longer, strict=True)]
    # One arm's folder holds two groups if only some of its seeds were extended.
    for name in {name for name in names if names.count(name) > 1}:
        alike = [index for index, other in enumerate(names) if other == name]
        for index, settings in zip(alike, differing_settings([groups[at][0].recipe for at in alike]), strict=True):
            seeds = {"seeds": "+".join(str(run.recipe.seed) for run in groups[index])}  # if only their tables differ
            names[index] = ",".join([name, *(f"{key}={value}" for key, value in (settings or seeds).items())])
    return names


def short_names(paths: Sequence[Path]) -> list[str]:
    """As much of each path's end as tells it from the others."""
    every = [path.resolve().parts for path in paths]

    def name(own: tuple[str, ...]) -> str:
        others = [path for path in every if path != own]
        length = next((n for n in range(1, len(own)) if all(path[-n:] != own[-n:] for path in others)), len(own))
        return str(Path(*own[-length:]))

    return [name(path) for path in every]


def _place(run: StoredRun) -> Path:
    """The folder of its arm, as if that were right inside the sweep's."""
    path = run.folder.path.resolve()
    if not _arm_folder(run):
        return path
    return path.parent.parent.with_name(path.parent.name) if path.parent.parent.name == "arms" else path.parent


def _belongs(run: StoredRun, group: Sequence[StoredRun]) -> bool:
    """A sweep's arms stay apart even if they differ in nothing that should matter, such as `memory`."""
    arms = {_arm_folder(one) for one in (run, *group)} - {None}
    if len(arms) > 1 or any(run.recipe.seed == other.recipe.seed for other in group):
        return False
    tables, others = run.folder.tables(), group[0].folder.tables()
    if any(others.get(label, digest) != digest for label, digest in tables.items()):
        return False
    return unseeded(substance_of(run.recipe)) == unseeded(substance_of(group[0].recipe))


def _arm_folder(run: StoredRun) -> str | None:
    path = run.folder.path.resolve()
    return path.parent.name if path.name == f"seed-{run.recipe.seed}" else None


def _lead(group: Sequence[StoredRun]) -> StoredRun:
    """The run that a group is named after: a sweep's, if it has one."""
    return next(filter(_arm_folder, group), group[0])


def _name(group: Sequence[StoredRun]) -> str:
    names = [run.folder.path.resolve().name for run in group]
    listed = ", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"
    return _arm_folder(_lead(group)) or listed


def over_seeds(values: Sequence[float], low: float = -math.inf, high: float = math.inf) -> Row:
    """The mean, and Student's 95% interval for it, cut to what is possible. That takes values that differ."""
    from scipy.special import stdtrit  # slow to import

    is_finite, count, interval = all(map(math.isfinite, values)), len(values), None
    mean = fmean(values) if is_finite else math.nan
    if len(set(values)) > 1 and is_finite:
        reach = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
        interval = [max(mean - reach, low), min(mean + reach, high)]
    return {"mean": mean, "interval": interval, "values": list(values)}


def compare(arms: Sequence[Arm]) -> Row:
    """A row for each arm, from its finished runs. `difference` is from the first arm's score, seed by seed."""
    finished = [{run.recipe.seed: run.figures() for run in arm.runs if run.summary} for arm in arms]
    settings = differing_settings([arm.runs[0].recipe for arm in arms])
    keys = dict.fromkeys(key for own in settings for key in own)
    rows = []
    for arm, own, chosen in zip(arms, finished, settings, strict=True):
        seeds, first = sorted(own), finished[0]
        columns = {name: [own[seed][name] for seed in seeds] for name in (own[seeds[0]] if seeds else ())}
        paired = [(own[seed]["score"] or 0) - (first[seed]["score"] or 0) for seed in seeds if seed in first]
        comparable = own is not first and _same_test(arm, arms[0])
        shares = all(row["metric"] == "success" for run in arm.runs for row in run.rows if row["kind"] == "test")
        rows.append(
            {
                "name": arm.name,
                "settings": {key: chosen.get(key) for key in keys},
                "unset": [key for key in keys if key not in chosen],
                "seeds": seeds,
                "unfinished": len(arm.runs) - len(seeds),
                "difference": over_seeds(paired, *((-1, 1) if shares else ())) if paired and comparable else None,
            }
            | {name: _over_all(values, shares and name not in _COSTS) for name, values in columns.items()}
        )
    return {"arms": rows, "notes": [*_notes(arms), *_runs_left_out(arms)]}


def _same_test(one: Arm, other: Arm) -> bool:
    return one.tested_on == other.tested_on and one.metric == other.metric


def _runs_left_out(arms: Sequence[Arm]) -> list[str]:
    """Names each run that is missing from the table's scores, or from its differences."""
    runs = [run for arm in arms for run in arm.runs]
    names = dict(zip((run.folder for run in runs), short_names([run.folder.path for run in runs]), strict=True))
    unfinished = [names[run.folder] for run in runs if not run.summary]
    notes = [f"Left out of the table's scores, as unfinished: {', '.join(unfinished)}"] if unfinished else []
    for arm in arms[1:]:
        seeds = {run.recipe.seed for run in arms[0].runs if run.summary}
        finished = [run for run in arm.runs if run.summary]
        if finished and seeds and not _same_test(arm, arms[0]):
            notes.append(f"{arm.name} has no difference from the first row, which had another test")
        elif unpaired := [names[run.folder] for run in finished if run.recipe.seed not in seeds]:
            reason = "as the first row has no finished run of that seed"
            notes.append(f"Left out of the difference from the first row, {reason}: {', '.join(unpaired)}")
    return notes


def folders_left_out(given: Sequence[RunFolder], runs: Sequence[RunFolder], has_table: bool = True) -> list[str]:
    """Names what lies in the `given` folders and has no row in the table, or no place on a page without one.

    `runs` are all that were found in those folders.
    """
    found = {folder for run in runs for folder in (run.path.resolve(), *run.path.resolve().parents)}
    reasons: dict[Path, str] = {}
    for run in (run for run in runs if not run.recipe_file.exists()):
        if read_record(run.marker)["kind"] == "train":
            reasons[run.path] = "not yet begun"
        elif has_table:
            reasons[run.path] = "not training runs (see Scores)"
    for folder in given:
        inner = [] if folder.marker.is_file() else sorted(folder.path.glob("[!.]*/"))
        for path in (folder.path, *inner):
            if (marker := RunFolder(path).marker).is_file():
                arms = (path / "arms" / name for name in read_record(marker).get("arms", ()))
                reasons |= {one: "not yet begun" for one in (path, *arms) if one.resolve() not in found}
            elif path.resolve() not in found and any(any(path.glob("*/" * depth + marker.name)) for depth in (1, 2)):
                reasons[path] = "holding runs that lie too deep (name such a folder itself)"
    names = dict(zip(reasons, short_names(list(reasons)), strict=True))
    place = "the table" if has_table else "this page"
    return [
        f"Left out of {place}, as {reason}: {', '.join(names[path] for path in reasons if reasons[path] == reason)}"
        for reason in dict.fromkeys(reasons.values())
    ]


def _over_all(values: Sequence[float | None], share: bool) -> Row | None:
    present = [value for value in values if value is not None]
    return over_seeds(present, *((0, 1) if share else ())) if len(present) == len(values) else None


def _inputs(run: StoredRun) -> dict[str, str]:
    return run.folder.code() | {f"the table of {label}": digest for label, digest in run.folder.tables().items()}


def _notes(arms: Sequence[Arm]) -> list[str]:
    """What would make the table mislead."""
    versions: dict[str, dict[str, list[str]]] = {}
    for arm in arms:
        code = {run.recipe.seed: _inputs(run) for run in arm.runs}
        for seed, files in code.items():
            for name, digest in files.items():
                mixed = any(other.get(name, digest) != digest for other in code.values())
                user = f"seed {seed} of {arm.name}" if mixed else arm.name
                versions.setdefault(name, {}).setdefault(digest, []).append(user)
    metrics = {arm.name: arm.metric for arm in arms if arm.metric}
    named = "; ".join(f"{metric} for {name}" for name, metric in metrics.items())
    return [f"These scores are of different metrics: {named}"] * (len(set(metrics.values())) > 1) + [
        f"These runs had {len(users)} different versions of {name}: "
        + "; ".join(" and ".join(dict.fromkeys(names)) for names in users.values())
        for name, users in versions.items()
        if len(users) > 1
    ]
