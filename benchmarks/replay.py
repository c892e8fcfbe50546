"""Replay and grounding on tau-bench's airline logs, and the cost of a lookup among 100,000 turns."""

import argparse
import asyncio
import json
import random
import re
import resource
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import worldloop
from worldloop.model_loader import open_model
from worldloop.recipes.schema import AgentSettings
from worldloop.recipes.sources import source_of
from worldloop.rollout.agent import Agent
from worldloop.runs.result_cache import CachedResults, identity
from worldloop.runs.watcher import Watcher
from worldloop.worldmodel import Trajectory, import_logs, read_trajectories, write_trajectories
from worldloop.worldmodel.benchmark.metrics import row_measures
from worldloop.worldmodel.benchmark.predicting import Answer, Predictor
from worldloop.worldmodel.grounding import CHARACTERS_PER_TOKEN, LoggedTurns
from worldloop.worldmodel.prompting import Question, ask
from worldloop.worldmodel.settings import Style
from worldloop.worldmodel.simulator import GROUNDING_TOKENS
from worldloop.worldmodel.trajectory import state_before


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


def in_folds(runs: Sequence[Trajectory], folds: Sequence[int], fold: int) -> list[Trajectory]:
    return [replace(run, split="test" if own == fold else "train") for run, own in zip(runs, folds, strict=True)]


def fits(answer: str, options: argparse.Namespace) -> bool:
    return len(answer) <= options.max_tokens * CHARACTERS_PER_TOKEN


def trained(runs: Sequence[Trajectory], style: Style, options: argparse.Namespace) -> str:
    """Gives the model a LoRA adapter from those calls of the runs whose answers fit. Two of them are held out."""
    calls = [
        replace(run, id=f"{run.id}-{at}", turns=(replace(turn, state=state_before(run, at)),), split="train")
        for run in runs
        for at, turn in enumerate(run.turns)
        if turn.observation and fits(turn.observation, options)
    ]
    calls[:2] = replace(calls[0], split="validation"), replace(calls[1], split="test")
    write_trajectories(data := options.out / "training.jsonl", calls)
    task = {"data": str(data), "reasoning": False, "without": ["short"], **style.model_dump()}
    recipe = {
        "model": {"name": options.model, "dtype": "fastest", "lora": {"rank": 16}},
        "envs": [{"name": "next_observation", "options": task}],
        "agent": {"max_tokens": options.max_tokens},
        "stages": [{"kind": "sft", "steps": options.train, "tasks_per_step": 4, "lr": 5e-4, "lr_decay": 0.8}],
        "evaluation": {"episodes": 1, "untrained": False, "greedy": False, "controls": False, "every": 0},
    }
    worldloop.train(recipe, options.out / "run")
    return str(options.out / "run")


async def answered(name: str, questions: Sequence[Question], options: argparse.Namespace) -> list[Answer]:
    source = source_of(name, None, {})
    agent = Agent.from_settings(AgentSettings(max_tokens=options.max_tokens, temperature=0.0))
    async with open_model(source, options.out) as model:
        predictor = Predictor(model, identity(source), agent, CachedResults(options.out / "progress.jsonl"), Watcher())
        return await predictor.answer(questions, "predict", [None] * len(questions))


def predicted(runs: Sequence[Trajectory], folds: Sequence[int], options: argparse.Namespace) -> None:
    """Scores the model on a random sample of the calls that replay does not answer, and prints each reply."""
    style, questions, model = Style(history=options.history, grounding=options.grounding), [], options.model
    if options.train:  # It learns the tools from their calls, and their schemas would be most of each prompt.
        runs = [replace(run, tools=()) for run in runs]
        model = trained([run for run, own in zip(runs, folds, strict=True) if own not in options.folds], style, options)
    for fold in sorted(set(folds)):
        split = in_folds(runs, folds, fold)
        logs = LoggedTurns.of(run for run in split if run.split == "train")
        turns = [(run, index) for run in split if run.split == "test" for index in range(len(run.turns))]
        new = [(run, index) for run, index in turns if not logs.replay(run.up_to(index), run.turns[index].action)]
        questions += [(fold, ask(run, index, style, logs=logs)) for run, index in new]
    drawn = random.Random(0).sample(questions, min(options.calls, len(questions)))
    sample, questions = ([one for fold, one in each if fold in options.folds] for each in (drawn, questions))
    # An answer that is too long for the reply counts as wrong, and costs no call of the model.
    asked, right = [question for question in sample if fits(question.truth, options)], 0.0
    for one, answer in zip(asked, asyncio.run(answered(model, asked, options)), strict=True):
        right += (exact := row_measures(one, answer.prediction)["exact"])
        print(json.dumps({"call": one.actions[-1], "truth": one.truth, "reply": answer.text, "exact": exact}))
    calls = sum(len(run.turns) for run, own in zip(runs, folds, strict=True) if own in options.folds)
    left = len(questions) / calls
    figures = {"calls": calls, "not_replayed": len(questions), "sample": len(sample), "asked": len(asked)}
    print(json.dumps(figures | {"right": right, "simulator_exact": 1 - left + left * right / len(sample)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("logs", type=Path, help="tau-bench's historical_trajectories/gpt-4o-airline.json")
    parser.add_argument("--time", action="store_true", help="time lookups")
    parser.add_argument("--model", help="also score this world model on the folds of tasks")
    parser.add_argument("--grounding", type=int, default=GROUNDING_TOKENS, help="its tokens of logged turns")
    parser.add_argument("--history", type=int, help="the earlier turns that it is shown, if not all")
    parser.add_argument("--max-tokens", type=int, default=2048, help="a longer answer counts as wrong")
    parser.add_argument("--calls", type=int, default=200, help="how many of the calls that replay leaves to sample")
    parser.add_argument("--train", type=int, metavar="STEPS", help="first train it on the folds that are not scored")
    parser.add_argument("--folds", type=int, nargs="+", default=range(5), help="score only the sampled calls of these")
    parser.add_argument("--out", type=Path, default=Path("runs/replay"), help="keeps the replies, to resume")
    options = parser.parse_args()
    if options.train and set(options.folds) >= set(range(5)):
        parser.error("--train needs a fold to learn from, as with --folds 1 2 3 4")
    with tempfile.TemporaryDirectory() as scratch:
        import_logs([options.logs], file := Path(scratch, "logs.jsonl"))
        runs, seen = list(read_trajectories(file)), Counter()
        tasks = sorted({run.task_name for run in runs})
        by_task = [tasks.index(run.task_name) % 5 for run in runs]
        trials = [seen.update([run.task_name]) or seen[run.task_name] for run in runs]
        print(json.dumps({"by_trial": replayed(runs, trials), "by_task": replayed(runs, by_task)}))
        if options.time:
            print(json.dumps(timed(runs, Path(scratch, "many.jsonl"))))
    if options.model:
        options.out.mkdir(parents=True, exist_ok=True)
        predicted(runs, by_task, options)
