"""Runs a benchmark: build the rows, predict, judge and score. Each step writes the official script's file."""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from worldloop.concurrency import all_of, run_blocking
from worldloop.errors import ModelError, UsageError
from worldloop.model_loader import open_model, run_of
from worldloop.models.api.cache import usage_in
from worldloop.recipes.schema import AgentSettings
from worldloop.recipes.sections import Count, Section, Weight, Whole
from worldloop.recipes.sources import ModelSource
from worldloop.rollout.agent import Agent
from worldloop.runs.files import encode, remove, write_text
from worldloop.runs.folder import RunFolder
from worldloop.runs.report import write_report
from worldloop.runs.result_cache import CachedResults, identity, key_of
from worldloop.runs.watcher import Watcher, activity
from worldloop.worldmodel.benchmark.metrics import by_tool, drift, replayed, scored, summarise
from worldloop.worldmodel.benchmark.predicting import Answer, Predictor
from worldloop.worldmodel.benchmark.rows import Benchmark, Row, read_benchmark, trajectories_in, write_rows
from worldloop.worldmodel.judge import DIMENSIONS, Judge, open_judge
from worldloop.worldmodel.settings import JudgeSettings, Style
from worldloop.worldmodel.simulator import is_replay, trained_style

_OFFICIAL_MAX_TOKENS = 32768
_WRITTEN = (
    *("benchmark", "comparisons.jsonl", "progress.jsonl"),
    *("predictions.jsonl", "judged.jsonl", "earlier-predictions.jsonl", "earlier-judged.jsonl"),
)

VERDICT_FIELDS = (
    *DIMENSIONS,
    *("total_score", "failed", "strengths", "weaknesses", "extracted_output", "judge_raw_output", "error_message"),
)


class BenchSettings(Section):
    """The settings of `bench`.

    Example:
        BenchSettings(model=ModelSource(name="runs/wm"), drift=5)
    """

    model: ModelSource | None = None
    """The world model. Without one, the rows' own `gen` is scored."""
    judge: JudgeSettings | None = None
    """The model that scores by the rubric. Without one, only verdicts that the rows already have are used."""
    temperature: Weight = 0.6
    """The world model's sampling temperature."""
    max_tokens: Count | None = None
    """Tokens in a prediction. By default a run's own limit, or else 32,768."""
    turns: Count = 5
    """The most rows to make of one held-out trajectory."""
    limit: Count | None = None
    """Score only this many trajectories, drawn at random."""
    drift: Whole = 0
    """Also feed the model its own predictions, to this depth."""
    grounding: Whole | None = None
    """Show it the logged turns that bear on each call, in this many tokens. By default as in its run, or else none."""
    changes: bool | None = None
    """Ask for only the lines of a screen that change. By default as in its run, or else not."""
    replay: bool = False
    """In the drift, replay what the logs answer, as a simulator does."""


def bench(
    data: Sequence[str | Path], out: str | Path, settings: BenchSettings, *, watcher: Watcher | None = None
) -> dict[str, Any]:
    """Scores a world model's predictions, or resumes doing so.

    Args:
        data: AgentWorldBench's folder or files, files of predictions, or files of trajectories.
        out: The folder for the predictions, the scores and the report.
        settings: The world model, the judge and the limits.
        watcher: Is told of the progress.

    Returns:
        The summary, as in `summary.json`.

    Example:
        summary = bench(["trajectories.jsonl"], "runs/bench", BenchSettings(model=ModelSource(name="runs/wm")))
    """
    model, run = settings.model, RunFolder(Path(out))
    style = trained_style(model) if model else Style()
    style = style.model_copy(update=settings.model_dump(include={"grounding", "changes"}, exclude_none=True))
    benchmark = _limited(read_benchmark([Path(path) for path in data], style, settings.turns), settings.limit)
    predicted = all("gen" in row.record for row in benchmark.rows)
    if not model and (settings.drift or (not predicted and (settings.judge or not benchmark.trajectories))):
        raise UsageError("there are no predictions to score, or none to feed back; name a world model with --model")
    if model and is_replay(model) and not benchmark.trajectories:
        raise UsageError("the world model replay needs a file of trajectories, whose training split it repeats")
    with run.claim("wm bench", _WRITTEN):
        summary: dict[str, Any] = {"rows": len(benchmark.rows)}
        _clear_results(run, [Path(path).resolve() for path in data])
        if benchmark.trajectories:
            summary["benchmark"] = str(_write_benchmark(run.path / "benchmark", benchmark.rows))
        if model or predicted:
            summary |= run_blocking(_score(benchmark, settings, style, run, watcher or Watcher()))
            write_text(run.summary_file, encode(summary, indent=2))
            write_report([run], run.report_file)
            _check_some_worked(summary, settings)
    return summary


async def _score(
    benchmark: Benchmark, settings: BenchSettings, style: Style, run: RunFolder, watcher: Watcher
) -> dict[str, Any]:
    rows, progress, depths = benchmark.rows, CachedResults(run.path / "progress.jsonl"), None
    drifted: dict[str, dict[str, Any]] = {}
    if source := settings.model:
        trajectories = benchmark.trajectories or (trajectories_in(rows) if settings.drift else [])
        async with nullcontext() if is_replay(source) else open_model(source, run.path) as model:
            predictor = Predictor(model, identity(source), _agent(settings, source), progress, watcher)
            known = [None if model else _replayed(benchmark, row, style) for row in rows]
            answers = await predictor.answer([row.question for row in rows], "predict", known)
            rows = [_with_answer(row, answer) for row, answer in zip(rows, answers, strict=True)]
            write_rows(run.path / "predictions.jsonl", rows)
            if settings.drift:
                asked_in = style if benchmark.trajectories else Style()
                logs, replays = benchmark.logs, settings.replay or not model
                depths, drifted = await drift(predictor, trajectories, asked_in, settings.drift, logs, replays)
    async with open_judge(settings.judge, run.path) as judge:
        if judge:
            rows = await judged(rows, judge, progress, watcher)
            write_rows(run.path / "judged.jsonl", rows)
    results = [scored(row) for row in rows]
    comparisons = [one.for_report() for one in results]
    write_text(run.comparisons_file, "".join(map(encode, comparisons)))
    return {
        "world_model": source.name if source else None,
        "judge": settings.judge.name if settings.judge else None,
        **summarise(results),
        "first_error": next(filter(None, (one["error"] for one in comparisons)), None),
        "drift": depths,
        "tools": by_tool(results, drifted),
        "served": usage_in(run.path),
    }


def _replayed(benchmark: Benchmark, row: Row, style: Style) -> Answer | None:
    trajectory = benchmark.by_name.get(row.trajectory)
    if not (trajectory and benchmark.logs and "trajectory_turn" in row.record):
        return None
    return replayed(benchmark.logs, trajectory, row.record["trajectory_turn"] - 1, style)


def _clear_results(run: RunFolder, inputs: Sequence[Path]) -> None:
    """Clears an earlier job's results. Its rows may have cost money, so they are only renamed."""
    for path in (run.summary_file, run.report_file, run.comparisons_file):
        remove(path)
    for path in (run.path / "predictions.jsonl", run.path / "judged.jsonl"):
        if path.exists() and not any(given.parent == run.path.resolve() for given in inputs):
            path.replace(path.with_name(f"earlier-{path.name}"))


def _check_some_worked(summary: dict[str, Any], settings: BenchSettings) -> None:
    overall = summary["overall"]
    unanswered = settings.model and not is_replay(settings.model) and overall["no_prediction"] == overall["rows"]
    if unanswered or (settings.judge and overall["rubric"]["failed"] == overall["rows"]):
        raise UsageError(f"every row failed. The first: {summary['first_error'] or 'the reply was empty'}")


def _agent(settings: BenchSettings, source: ModelSource) -> Agent:
    run = run_of(source)
    most = settings.max_tokens or (run.recipe().agent.max_tokens if run else _OFFICIAL_MAX_TOKENS)
    return Agent.from_settings(AgentSettings(max_tokens=most, temperature=settings.temperature))


def _with_answer(row: Row, answer: Answer) -> Row:
    kept = {key: value for key, value in without_verdict(row).record.items() if key not in ("gen_error", "gen_cut")}
    notes = {key: value for key, value in {"gen_error": answer.error, "gen_cut": answer.cut}.items() if value}
    return replace(row, record={**kept, "gen": answer.text, **notes})


def _limited(benchmark: Benchmark, limit: int | None) -> Benchmark:
    names = sorted({row.trajectory for row in benchmark.rows})
    kept = set(random.Random(0).sample(names, min(limit or len(names), len(names))))
    rows = [row for row in benchmark.rows if row.trajectory in kept]
    return Benchmark(rows, [one for one in benchmark.trajectories if (one.domain, one.id) in kept], benchmark.logs)


def _write_benchmark(folder: Path, rows: Sequence[Row]) -> Path:
    domains = {row.question.domain.name for row in rows}
    for stale in folder.glob("*_test.jsonl"):
        remove(stale)
    for domain in domains:
        write_rows(folder / f"{domain}_test.jsonl", (row for row in rows if row.question.domain.name == domain))
    return folder


async def judged(rows: Sequence[Row], judge: Judge, progress: CachedResults, watcher: Watcher) -> list[Row]:
    """Returns the rows with a judge's verdict on each prediction."""
    name = identity(judge.settings)

    async def verdict_on(row: Row) -> dict[str, Any]:
        question, prediction = row.question, Answer(row.record["gen"] or "").prediction
        if prediction is None:
            return {"failed": 1.0, "error_message": row.record.get("gen_error") or "the model gave no prediction"}
        seen = (question.system, question.prompts, question.responses, question.truth, prediction)
        if kept := progress.get(key := key_of(name, judge.system_prompt(question.domain), *seen)):
            return kept
        try:
            verdict = await judge.grade(question, prediction)
        except ModelError as error:
            return {"total_score": 0, "failed": 1.0, "error_message": str(error), "extracted_output": prediction}
        fields = {**verdict.scores, "total_score": verdict.total, "failed": 0.0, "extracted_output": prediction}
        fields |= {"strengths": verdict.strengths, "weaknesses": verdict.weaknesses, "judge_raw_output": verdict.raw}
        progress.put(key, fields)
        return fields

    async def judge_one(row: Row) -> Row:
        verdict = await verdict_on(row)
        watcher.advance()
        return replace(row, record={**without_verdict(row).record, **verdict})

    with activity(watcher, "judge", len(rows)):
        return await all_of([judge_one(row) for row in rows])


def without_verdict(row: Row) -> Row:
    return replace(row, record={key: value for key, value in row.record.items() if key not in VERDICT_FIELDS})
