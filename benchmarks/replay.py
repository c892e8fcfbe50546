"""Replay and grounding on tau-bench's airline logs, and the cost of a lookup among 100,000 turns."""

import argparse
import json
import re
import resource
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from worldloop.recipes.sources import source_of
from worldloop.worldmodel import BenchSettings, Trajectory, bench, import_logs, read_trajectories, write_trajectories
from worldloop.worldmodel.grounding import LoggedTurns
from worldloop.worldmodel.simulator import GROUNDING_TOKENS


def replayed(runs: Sequence[Trajectory], folds: Sequence[int]) -> dict[str, int]:
    """Holds out each fold in turn. A plain lookup gives a call's most frequent answer, whatever came before it."""
    counts: Counter[str] = Counter()
    for fold in set(folds):
        training = [run for run, own in zip(runs, folds, strict=True) if own != fold]
        logs, lookup = LoggedTurns.of(training), defaultdict(Counter)
        for turn in (turn for run in training for turn in run.turns):
            lookup[turn.action][turn.observation] += 1
        for run in (run for run, own in zip(runs, folds, strict=True) if own == fold):
            for index, turn in enumerate(run.turns):
                found, plain = logs.replay(run.up_to(index), turn.action), lookup[turn.action].most_common(1)
                counts.update(calls=1, lookup_answers=bool(plain), replay_answers=bool(found))
                counts.update(lookup_right=bool(plain) and plain[0][0] == turn.observation)
                counts.update(replay_right=bool(found) and found.observation == turn.observation)
    return {name: int(count) for name, count in counts.items()}


def copies(runs: Sequence[Trajectory], turns: int) -> Iterator[Trajectory]:
    """The logs again and again, each time with other ids, so that few turns are equal."""
    for number in range(-(-turns // sum(len(run.turns) for run in runs))):

        def renamed(text: str, number: int = number) -> str:
            return re.sub(r'"([A-Z0-9]{6}|[a-z_]+_\d+)"', rf'"\g<1>{number}"', text)

        for run in runs:
            changed = [
                replace(one, action=renamed(one.action), observation=renamed(one.observation)) for one in run.turns
            ]
            yield replace(run, id=f"{run.id}-{number}", turns=tuple(changed), split="train")


def timed(runs: Sequence[Trajectory], file: Path) -> dict[str, float]:
    write_trajectories(file, copies(runs, 100_000))
    began, times, turns = time.perf_counter(), [], 0
    logs, built = LoggedTurns.of_file(file), time.perf_counter() - began
    for number, run in enumerate(read_trajectories(file)):
        turns += len(run.turns)
        for index, turn in enumerate(run.turns if number % 50 == 0 else ()):
            began = time.perf_counter()
            logs.replay(run.up_to(index), turn.action)
            logs.context(turn.action, GROUNDING_TOKENS)
            times.append(1000 * (time.perf_counter() - began))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    figures = {"mean_ms": sum(times) / len(times), "longest_ms": max(times), "peak_mb": megabytes}
    return {"turns": turns, "lookups": len(times), "index_seconds": built, **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("logs", type=Path, help="tau-bench's historical_trajectories/gpt-4o-airline.json")
    parser.add_argument("--time", action="store_true", help="time lookups")
    parser.add_argument("--model", help="also score this world model on each fold of tasks")
    parser.add_argument("--grounding", type=int, default=GROUNDING_TOKENS, help="its tokens of logged turns")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        import_logs([options.logs], file := Path(scratch, "logs.jsonl"))
        runs, seen = list(read_trajectories(file)), Counter()
        tasks = sorted({run.task_name for run in runs})
        by_task = [tasks.index(run.task_name) % 5 for run in runs]
        trials = [seen.update([run.task_name]) or seen[run.task_name] for run in runs]
        print(json.dumps({"by_trial": replayed(runs, trials), "by_task": replayed(runs, by_task)}))
        if options.time:
            print(json.dumps(timed(runs, Path(scratch, "many.jsonl"))))
        for fold in range(5) if options.model else ():
            split = [
                replace(run, split="test" if own == fold else "train") for run, own in zip(runs, by_task, strict=True)
            ]
            write_trajectories(file, split)
            limits = {"temperature": 0.0, "max_tokens": 1024, "turns": 1000, "grounding": options.grounding}
            summary = bench(
                [file], Path(scratch, f"{fold}"), BenchSettings(model=source_of(options.model, None, {}), **limits)
            )
            print(json.dumps({"fold": fold, **summary["overall"]["measures"]["simulator_exact"]}))
