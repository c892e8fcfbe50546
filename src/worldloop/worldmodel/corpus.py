"""A file of trajectories as training data, and the baseline that copies its most similar turn."""

import itertools
import logging
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import get_args

from worldloop.envs.tasks import Split
from worldloop.errors import UsageError
from worldloop.runs.folder import RunFolder
from worldloop.worldmodel.domains import DOMAINS, strings_in
from worldloop.worldmodel.filters import filtered
from worldloop.worldmodel.grounding import LoggedTurns
from worldloop.worldmodel.settings import TaskSettings
from worldloop.worldmodel.trajectory import Trajectory, located_trajectories, trajectory_at

log = logging.getLogger(__name__)

_MAX_BASELINE_TURNS = 200_000


def file_named(data: str | None, folder: Path | None) -> Path:
    """Returns the file in the option `data`, or else the recording of the run in `folder`."""
    if data:
        return Path(data).expanduser()
    if folder is None or not RunFolder(folder).recording.exists():
        raise UsageError("it needs trajectories; give it the option data=FILE.jsonl, or give the recipe a `record`")
    return RunFolder(folder).recording


class Corpus:
    """Numbered examples, each a trajectory and one of its turns. Only their offsets in the file are in memory.

    With `whole`, each trajectory is one example. With `as_tasks`, none is filtered, and they need no turns.
    """

    def __init__(self, path: Path, settings: TaskSettings, *, whole: bool = False, as_tasks: bool = False) -> None:
        self.path, self.settings, self._as_tasks, whole = path, settings, as_tasks, whole or as_tasks
        self.dropped: Counter[str] = Counter()
        self._examples: list[tuple[int, int]] = []
        self.splits: Mapping[str, list[int]] = {split: [] for split in get_args(Split)}
        for offset, stored in located_trajectories(path):
            if settings.outcomes and any(turn.status is None for turn in stored.turns):
                raise UsageError(f"{path} does not say how each turn ended; record it, or set outcomes to false")
            if trajectory := self._cleaned(stored, self.dropped):
                for index in [0] if whole else self._turns_to_predict(trajectory):
                    self.splits[trajectory.own_split].append(len(self._examples))
                    self._examples.append((offset, index))
        empty = [split for split, numbers in self.splits.items() if not numbers]
        if empty and not (as_tasks and self._examples):
            lost = f" (the filters dropped {self._losses()})" if self.dropped else ""
            raise UsageError(
                f"{path} has no {empty[0]} trajectory{lost}. About one request in ten is held out for validation "
                'and one for the test; add more, or give some lines a "split"'
            )
        for split in ("validation", "test"):
            random.Random(0).shuffle(self.splits[split])  # so that the first few are a fair sample of a sorted file
        if self.dropped and not whole:
            log.info("%s: the filters dropped %s", path.name, self._losses())

    def example(self, number: int) -> tuple[Trajectory, int]:
        offset, index = self._examples[number % len(self._examples)]
        trajectory = self._cleaned(trajectory_at(self.path, offset), Counter())
        if trajectory is None or index >= max(len(trajectory.turns), 1):
            raise UsageError(f"{self.path} has changed since the job began; run it again")
        return trajectory, index

    @cached_property
    def logs(self) -> LoggedTurns | None:
        return LoggedTurns.of_file(self.path) if self.settings.grounding else None

    @cached_property
    def nearest(self) -> "NearestTurn":
        training = (found for _, found in located_trajectories(self.path) if found.own_split == "train")
        turns = (
            (turn.action, output)
            for trajectory in training
            for turn in trajectory.turns
            if (output := DOMAINS[trajectory.domain].output(turn.action, turn.observation))
        )
        return NearestTurn(itertools.islice(turns, _MAX_BASELINE_TURNS))

    def _cleaned(self, trajectory: Trajectory, dropped: Counter[str]) -> Trajectory | None:
        """Applies the training filters. Held-out trajectories are scored as they are."""
        if self._as_tasks:
            return trajectory
        if trajectory.own_split != "train":
            return trajectory if trajectory.turns else None
        return filtered(trajectory, self.settings.without, dropped)

    def _turns_to_predict(self, trajectory: Trajectory) -> list[int]:
        output = DOMAINS[trajectory.domain].output
        turns = [
            index
            for index, turn in enumerate(trajectory.turns)
            if self.settings.silent_turns or output(turn.action, turn.observation).strip()
        ]
        if not turns or (self.settings.turns == "all" and trajectory.own_split == "train"):
            return turns
        return [random.Random(trajectory.id).choice(turns)]

    def _losses(self) -> str:
        return ", ".join(f"{count} {what}" for what, count in self.dropped.items())


class NearestTurn:
    """Finds the output of the most similar action, by the cosine of TF-IDF weighted words and punctuation."""

    def __init__(self, turns: Iterable[tuple[str, str]]) -> None:
        outputs: defaultdict[frozenset[str], Counter[str]] = defaultdict(Counter)
        for action, output in turns:
            outputs[_terms(action)][output] += 1
        self._outputs = [seen.most_common(1)[0][0] for seen in outputs.values()]
        self._holders: defaultdict[str, list[int]] = defaultdict(list)
        for index, terms in enumerate(outputs):
            for term in terms:
                self._holders[term].append(index)
        self._weights = {term: math.log(1 + len(outputs) / len(held)) ** 2 for term, held in self._holders.items()}
        self._norms = [math.sqrt(math.fsum(self._weights[term] for term in terms)) for terms in outputs]

    def output_for(self, action: str) -> str:
        products: defaultdict[int, float] = defaultdict(float)
        for term in sorted(_terms(action) & self._weights.keys()):
            for index in self._holders[term]:
                products[index] += self._weights[term]
        best = max(products, key=lambda index: products[index] / self._norms[index], default=None)
        return "" if best is None else self._outputs[best]


def _terms(action: str) -> frozenset[str]:
    return frozenset(term for text in strings_in(action) for term in re.findall(r"\w+|[^\w\s]+", text.lower()))
