"""The `worldloop wm` commands. Each imports its job only when it runs, so that `--help` is quick."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from worldloop.cli.arguments import (
    ENV_HELP,
    Api,
    AsJson,
    BaseUrl,
    JudgeApi,
    Options,
    assignments,
    model_source,
    results_only,
    stoppable,
)
from worldloop.cli.console import errors, output, print_measures, print_table, with_interval
from worldloop.errors import UsageError
from worldloop.recipes.schema import RecordSettings
from worldloop.recipes.validation import validate
from worldloop.worldmodel.trajectory import DomainName

if TYPE_CHECKING:
    from worldloop.worldmodel.importing.run import Report

SECRET_VARIABLE = "WORLDLOOP_STAND_IN_SECRET"
_PLACES_SHOWN = 10
_OutFile = Annotated[Path, typer.Option(help="The JSON Lines file to write.")]

app = typer.Typer(
    help="Data, scores and a server for language world models.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("import")
def import_logs(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Logs, folders of logs, or run folders.")],
    out: _OutFile,
    domain: Annotated[DomainName | None, typer.Option(help="By default, guessed from each run's actions.")] = None,
    mapping: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="NAME=FIELD",
            help="For logs with one row per call: where to find run, order, tool and arguments (or action), "
            "observation, state, task, task_id, instructions, tools or success. Such as tool=call.name.",
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=VALUE", help="Read only the rows that have this value, or with != that lack it."),
    ] = None,
    replace: Annotated[
        list[str] | None,
        typer.Option(
            metavar="email|phone|FIELD",
            help=f"Personal data to replace with pseudonyms. They are new in each import, unless {SECRET_VARIABLE} "
            "is set.",
        ),
    ] = None,
    conversations: Annotated[
        bool, typer.Option("--conversations", help="Also keep the user's later messages and the agent's answers.")
    ] = False,
    split_by: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD|request|run",
            help="Runs that share this stay in one split. By default the log's task id, or else the request.",
        ),
    ] = None,
    test_share: Annotated[
        float | None, typer.Option(help="The fraction of the tasks for the test split. By default about 0.1.")
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(help="A JSON file of tool schemas. By default the log's own, or else inferred from the calls."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn agent logs into trajectories, without the reasoning and the keys."""
    from worldloop.worldmodel.importing.pipeline import import_logs

    report = import_logs(
        files,
        out,
        domain=domain,
        mapping=dict(map(_name_and_field, _listed(mapping))),
        replace=_listed(replace),
        secret=os.environ.get(SECRET_VARIABLE),
        conversations=conversations,
        where=where or (),
        split_by=split_by,
        test_share=test_share,
        tools=tools,
    )
    _print_skipped(report)
    for option in report.unmatched:
        errors.print(f"warning: {option} matched nothing; is it spelt as in the logs?", style="yellow")
    if as_json:
        print(json.dumps(report, default=vars))
        return
    output.print(f"{out}: {_counts({'trajectories': report.trajectories, 'turns': report.turns})}")
    output.print(f"formats: {_counts(report.formats)}\ndomains: {_counts(report.domains)}")
    output.print(f"splits: {_counts(report.splits)}")
    changes = {"rows merged": report.merged, "keys masked": report.masked, "values replaced": report.replaced}
    output.print(_counts(changes | ({"rows filtered out": report.filtered} if where else {})))


@app.command()
def record(
    env: Annotated[str, typer.Option(help=ENV_HELP)],
    out: _OutFile,
    model: Annotated[str, typer.Option(help="A hub id, a folder, a run, an API model, expert or random.")] = "expert",
    expert_share: Annotated[
        float | None, typer.Option(help="The expert plays this fraction of the turns, and the rest are random.")
    ] = None,
    episodes: Annotated[int, typer.Option(help="A tenth are on validation tasks, and a tenth on test tasks.")] = 100,
    option: Options = None,
    max_turns: Annotated[int | None, typer.Option(help="Replaces the environment's limit on turns.")] = None,
    agent: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="An agent setting, such as strategy=tool_call.")
    ] = None,
    base_url: BaseUrl = None,
    served: Api = None,
    seed: Annotated[int, typer.Option(help="Chooses the training tasks.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Roll out a text environment, and write what each action led to."""
    from worldloop.cli.display import Display
    from worldloop.worldmodel.recording import record

    given = {
        "env": {"name": env, "options": assignments(option), "max_turns": max_turns},
        "model": model_source(model, base_url, served),
        "expert_share": expert_share,
        "episodes": episodes,
        "agent": {**dict(RecordSettings.model_fields["agent"].default), **assignments(agent)},
    }
    with stoppable(resumes=False), results_only(as_json), Display() as display:
        done = record(validate(RecordSettings, given, lambda _: "wm record"), out, seed=seed, watcher=display)
    if done.errors:
        errors.print(f"{done.errors} episodes failed, and are left out. The first: {done.first_error}", style="yellow")
    if as_json:
        print(json.dumps(asdict(done)))
    else:
        output.print(f"{out}: trajectories {done.trajectories:,}, turns {done.turns:,}, solved {done.successes:,}")


@app.command()
def bench(
    data: Annotated[
        list[Path],
        typer.Argument(
            metavar="DATA...",
            help="AgentWorldBench's folder or files, predictions.jsonl, judged.jsonl, or a file of trajectories.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="A folder for the files, the scores and the report.")],
    model: Annotated[
        str | None, typer.Option(help="The world model: a hub id, a folder, a run or an API model.")
    ] = None,
    base_url: BaseUrl = None,
    served: Api = None,
    judge: Annotated[str | None, typer.Option(help="The model that scores by the rubric.")] = None,
    judge_base_url: BaseUrl = None,
    judge_served: JudgeApi = None,
    judge_prompts: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder with DOMAIN/judge_system_prompt.txt.")
    ] = None,
    drift: Annotated[int, typer.Option(metavar="DEPTH", help="Also feed the model its own predictions.")] = 0,
    temperature: Annotated[float, typer.Option(help="The world model's sampling temperature.")] = 0.6,
    max_tokens: Annotated[int | None, typer.Option(help="By default a run's own limit, or else 32768.")] = None,
    turns: Annotated[int, typer.Option(help="The most rows to make of one held-out trajectory.")] = 5,
    limit: Annotated[int | None, typer.Option(help="Score only this many trajectories.")] = None,
    as_json: AsJson = False,
    grounding: Annotated[
        int | None, typer.Option(metavar="TOKENS", help="Show it the logged turns that bear on each call.")
    ] = None,
    changes: Annotated[bool | None, typer.Option(help="Ask for only the lines of a screen that change.")] = None,
) -> None:
    """Score a world model. Run it again to resume."""
    from worldloop.cli.display import Display
    from worldloop.worldmodel import BenchSettings, bench

    given = {
        "model": _source("--model", model, base_url=base_url, **assignments(served)),
        "judge": _source("--judge", judge, base_url=judge_base_url, prompts=judge_prompts, **assignments(judge_served)),
        **dict(drift=drift, temperature=temperature, max_tokens=max_tokens, turns=turns, limit=limit),  # noqa: C408
        "grounding": grounding,
        "changes": changes,
    }
    with results_only(as_json), Display() as display:
        summary = bench(data, out, validate(BenchSettings, given, lambda _: "wm bench"), watcher=display)
    if summary.get("first_error"):
        errors.print(f"Some rows failed, and score 0. The first: {summary['first_error']}", style="yellow")
    if as_json:
        print(json.dumps(summary))
    elif "overall" in summary:
        _print_summary(summary)
        output.print(f"Report: {out / 'report.html'}")
    else:
        output.print(f"{summary['benchmark']}: {summary['rows']} rows. Give --model to score a world model on them.")


@app.command()
def trust(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Logs, or a file that `wm import` wrote.")],
    out: Annotated[Path, typer.Option(help="A folder for the trajectories, the scores and the report.")],
    model: Annotated[str, typer.Option(help="The world model, which gets the calls that are not replayed.")] = "replay",
    base_url: BaseUrl = None,
    served: Api = None,
    drift: Annotated[int, typer.Option(metavar="DEPTH", help="Turns that are played on its own history.")] = 10,
    max_tokens: Annotated[int, typer.Option(help="In one prediction.")] = 2048,
    limit: Annotated[int | None, typer.Option(help="Score only this many trajectories.")] = None,
    as_json: AsJson = False,
) -> None:
    """From logs to a page that says, for each tool, how far to trust a simulator of them."""
    from worldloop.cli.display import Display
    from worldloop.worldmodel import BenchSettings, bench
    from worldloop.worldmodel.importing.pipeline import import_logs
    from worldloop.worldmodel.simulator import GROUNDING_TOKENS, trained_style

    source = model_source(model, base_url, served)
    given = {"model": source, "drift": drift, "max_tokens": max_tokens, "limit": limit, "turns": 10**6, "replay": True}
    given |= {"temperature": 0.0, "grounding": trained_style(source, GROUNDING_TOKENS).grounding}
    settings = validate(BenchSettings, given, lambda _: "wm trust")
    _print_skipped(report := import_logs(files, trajectories := out / "trajectories.jsonl"))
    errors.print(f"kept: {_counts({'trajectories': report.trajectories, 'turns': report.turns})}")
    with results_only(as_json), Display() as display:
        summary = bench([trajectories], out / "bench", settings, watcher=display)
    if as_json:
        print(json.dumps(summary))
    else:
        _print_tools(summary)
        output.print(f"Trajectories: {trajectories}\nReport: {out / 'bench' / 'report.html'}")


@app.command()
def serve(
    model: Annotated[str, typer.Option(help="The world model: a run, a hub id, a folder or an API model.")],
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="KEY=VALUE", help="An option of the simulator, such as data=FILE."),
    ] = None,
    base_url: BaseUrl = None,
    served: Api = None,
    stdio: Annotated[bool, typer.Option("--stdio", help="Speak MCP on standard input and output.")] = False,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs WORLDLOOP_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="With 0, any free one.")] = 8400,
    max_clients: Annotated[int, typer.Option(help="Sessions at once, for each of the two protocols.")] = 64,
    max_request_bytes: Annotated[int, typer.Option(help="In one request or message.")] = 2**20,
    idle_seconds: Annotated[float, typer.Option(help="A session that is silent for this long is closed.")] = 1800,
    record: Annotated[str | None, typer.Option(metavar="FILE", help="Add each session to it, as a trajectory.")] = None,
) -> None:
    """Serve a world model, as an MCP server and as an OpenEnv server."""
    from worldloop.worldmodel import ServeSettings, serve

    def announce(address: str) -> None:
        errors.print(f"MCP: {address}/mcp\nOpenEnv: {address}\nCtrl-C stops it.")

    given = {"model": model_source(model, base_url, served), "options": assignments(option), "stdio": stdio}
    given |= {"record": record}
    given |= {"host": host, "port": port, "max_clients": max_clients, "max_request_bytes": max_request_bytes}
    with stoppable(resumes=False):
        serve(validate(ServeSettings, given | {"idle_seconds": idle_seconds}, lambda _: "wm serve"), on_ready=announce)


@app.command()
def scale(
    traces: Annotated[Path, typer.Argument(help="A file that `wm import` or `wm record` wrote.")],
    model: Annotated[str, typer.Option(help="The model that writes and reviews the tasks.")],
    out: _OutFile,
    count: Annotated[int, typer.Option(help="Tasks to keep. It drafts three times as many at most.")] = 100,
    base_url: BaseUrl = None,
    served: Api = None,
    seed: Annotated[int, typer.Option(help="Orders the traces, and seeds the model.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Have a model vary a few traces into tasks with rubrics, for the simulator."""
    from worldloop.cli.display import Display
    from worldloop.worldmodel import scale

    with stoppable(resumes=True), results_only(as_json), Display() as display:
        done = scale(traces, out, model_source(model, base_url, served), count, seed=seed, watcher=display)
    for reason, number in done.rejected.most_common():
        errors.print(f"rejected {number:,}: {reason}", style="yellow")
    if as_json:
        print(json.dumps(vars(done)))
    else:
        output.print(f"{out}: {done.tasks:,} of the {count:,} tasks that were asked for, from {done.drafts:,} drafts")


@app.command()
def world(
    out: Annotated[Path, typer.Option(help="A new folder.")],
    seed: Annotated[int, typer.Option(help="Each seed makes another world.")] = 0,
    rows: Annotated[int, typer.Option(help="About how many rows the database has.")] = 403,
    model: Annotated[str | None, typer.Option(help="A model to design the tables and to write the pages.")] = None,
    theme: Annotated[str, typer.Option(help="What that model's world is about.")] = "",
    base_url: BaseUrl = None,
    served: Api = None,
    as_json: AsJson = False,
) -> None:
    """Invent a world: a database, documents written from it, and questions for the `search` environment."""
    from worldloop.worldmodel import write_world

    if not model and (base_url or served):
        raise UsageError("a server's settings are for a model; name that with --model")
    source = model_source(model, base_url, served) if model else None
    with stoppable(resumes=True), results_only(as_json):
        done = write_world(out, seed=seed, rows=rows, model=source, theme=theme)
    if as_json:
        print(json.dumps(vars(done)))
    else:
        written = f", of which the model wrote {done.rewritten:,}" if model else ""
        output.print(f"{out}: questions {done.questions:,}, documents {done.documents:,}{written}")


def _listed(options: list[str] | None) -> list[str]:
    """Returns the values of an option that may be repeated, or hold several between commas."""
    return [value.strip() for option in options or () for value in option.split(",") if value.strip()]


def _name_and_field(pair: str) -> tuple[str, str]:
    name, equals, field = pair.partition("=")
    if not equals:
        raise UsageError(f'--map "{pair}" is not of the form NAME=FIELD, such as observation=result.text')
    return name.strip(), field.strip()


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _print_skipped(report: "Report") -> None:
    for reason, skipped in report.skipped.items():
        errors.print(f"skipped {skipped.count:,}: {reason}", style="yellow")
        for place in skipped.places[:_PLACES_SHOWN]:
            errors.print(f"  {place}")
        if len(skipped.places) > _PLACES_SHOWN:
            errors.print("  and more, which --json lists")


def _source(flag: str, name: str | None, /, **settings: Any) -> dict[str, Any] | None:
    given = {key: value for key, value in settings.items() if value is not None}
    if given and not name:
        raise UsageError(f"{next(iter(given))} is a setting of a model; name that with {flag}")
    return {"name": name, **given} if name else None


def _print_summary(summary: Mapping[str, Any]) -> None:
    parts = {**summary["domains"], **({"overall": summary["overall"]} if len(summary["domains"]) > 1 else {})}
    counts = ("rows", "trajectories", "no_prediction", "cut")
    print_table(["", *counts], [[name, *(str(part[key]) for key in counts)] for name, part in parts.items()])
    print_measures("no judge (95%)", [(name, part["measures"]) for name, part in parts.items()])
    if summary["overall"]["rubric"]:
        output.print()
        rows = [[name, *_rubric_cells(part["rubric"])] for name, part in parts.items()]
        print_table(["rubric", "score (95%)", "official script's", "failed rows"], rows)
    if summary["drift"]:
        output.print()
        print_table(
            ["depth", "trajectories", "exact, true history", "exact, own history"],
            [
                [str(row["depth"]), str(row["trajectories"])]
                + [with_interval(row[arm]["exact"]) for arm in ("true_history", "own_history")]
                for row in summary["drift"]
            ],
        )


def _print_tools(summary: Mapping[str, Any]) -> None:
    names = ("replay_coverage", "new_call_exact", "simulator_exact", "own_history_exact", "nearest_turn_baseline")
    parts = [*summary["tools"].items(), ("all", summary["overall"])]
    rows = [
        [
            tool,
            str(part["rows"]),
            *(f"{part['measures'][n]['mean']:.2f}" if n in part["measures"] else "-" for n in names),
        ]
        for tool, part in parts
    ]
    print_table(
        ["tool", "test calls", "replayed", "model, new calls", "simulator", "own history", "nearest"],
        rows,
        whole_names=True,
    )
    if not summary["overall"]["measures"]["replay_coverage"]["mean"]:
        output.print(
            "No held-out call is replayed. A task with an initial state of its own shares no call with another."
        )


def _rubric_cells(rubric: Mapping[str, Any]) -> list[str]:
    official = "-" if rubric["official"] is None else f"{rubric['official']:.2f}"
    return ["{:.2f} ({:.1f}-{:.1f})".format(rubric["score"], *rubric["interval"]), official, str(rubric["failed"])]
