"""`worldloop wm import`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from worldloop.cli.arguments import AsJson
from worldloop.cli.console import errors, output
from worldloop.errors import UsageError
from worldloop.worldmodel.trajectory import DomainName

if TYPE_CHECKING:
    from worldloop.worldmodel.importing.report import Report

SECRET_VARIABLE = "WORLDLOOP_STAND_IN_SECRET"
_PLACES_SHOWN = 10


def import_logs(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Logs, folders of logs, or run folders.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    domain: Annotated[DomainName | None, typer.Option(help="By default, guessed from each run's actions.")] = None,
    mapping: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="NAME=FIELD",
            help="For logs with one row per call: where to find run, order, tool and arguments (or action), "
            "observation, state, task, instructions, tools or success. Such as tool=call.name.",
        ),
    ] = None,
    replace: Annotated[
        list[str] | None,
        typer.Option(
            metavar="email|phone|FIELD",
            help=f"Personal data to replace with stand-ins. They are new in each import, unless {SECRET_VARIABLE} "
            "is set.",
        ),
    ] = None,
    conversations: Annotated[
        bool, typer.Option("--conversations", help="Also keep the user's later messages and the agent's answers.")
    ] = False,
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
    )
    _print_skipped(report)
    for option in report.unmatched:
        errors.print(f"warning: {option} matched nothing; is it spelt as in the logs?", style="yellow")
    if as_json:
        print(json.dumps(report, default=vars))
        return
    output.print(f"{out}: {_counts({'trajectories': report.trajectories, 'turns': report.turns})}")
    output.print(f"formats: {_counts(report.formats)}\ndomains: {_counts(report.domains)}")
    changes = {"rows merged": report.merged, "keys masked": report.masked, "values replaced": report.replaced}
    output.print(_counts(changes))


def _listed(options: list[str] | None) -> list[str]:
    """An option may be repeated, or hold several values between commas."""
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
