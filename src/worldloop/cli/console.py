"""Results go to standard output; progress and messages to standard error. Text is never read as markup."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from worldloop.rollout.ablations import ABLATIONS

_CONTROL_CODES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t\r"}


def as_text(text: str) -> str:
    """Spells out control characters, so that no text can clear the screen or set the terminal's title."""
    return text.translate(_CONTROL_CODES)


class _TextConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(as_text(text), **options)


output = _TextConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = _TextConsole(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_MEASURE_WIDTH = 19


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            errors.print(f"warning: {record.getMessage()}", style="yellow")
        else:
            errors.print(record.getMessage())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], whole_names: bool = False) -> None:
    table = Table(*headings, box=None, pad_edge=False, collapse_padding=whole_names)
    for column in table.columns:
        column.overflow = "fold"
    table.columns[0].no_wrap = whole_names
    for row in rows:
        table.add_row(*row)
    output.print(table, soft_wrap=False)


def print_scores(heading: str, rows: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
    metrics = {row["metric"] for _, row in rows}
    title = next(iter(metrics)) if len(metrics) == 1 else "score"
    stated = [name for name in ("state", "prediction") if any(row[f"{name}_accuracy"] is not None for _, row in rows)]
    # Chats have no reward. Beside environments that have one, their loss is not the score.
    figures = {"reward": ("mean_reward", ".2f"), "loss": ("loss", ".3f")} if title != "loss" else {}
    figures = {name: one for name, one in figures.items() if any(one[0] in row for _, row in rows)}
    print_table(
        [heading, f"{title} (95%)", *figures, *stated, "errors"],
        [
            [
                name if row["metric"] in (title, "success", "mixed") else f"{name} ({row['metric']})",
                with_interval({"mean": row["score"], "interval": row["score_interval"]}),
                *(format(row[key], form) if key in row else "-" for key, form in figures.values()),
                *("-" if (share := row[f"{one}_accuracy"]) is None else f"{share:.2f}" for one in stated),
                str(row["errors"]),
            ]
            for name, row in rows
        ],
    )
    others = [(name, {key: one for key, one in row["measures"].items() if key not in metrics}) for name, row in rows]
    print_measures("(95%)", [(name, measures) for name, measures in others if measures])
    print_measures("by category", [(name, row["by_category"]) for name, row in rows if row.get("by_category")])


def print_controls(controls: Mapping[str, Mapping[str, Any]], scores: Mapping[str, Any]) -> None:
    """Says so where the interval of the model's own `scores` reaches down to a control on the same tasks."""
    names = {name: f"the model with {ablation.words}" for name, ablation in ABLATIONS.items()}
    names["constant"] = "the best constant answer or fixed policy"
    if controls:
        output.print()
    for name, row in controls.items():
        figure = with_interval({"mean": row["score"], "interval": row["score_interval"]})
        policy = f" ({row['policy']!r:.80})" if "policy" in row else ""
        part = (
            f", on {row['episodes']} of the tasks"
            if row.get("by_env", {}).keys() != scores.get("by_env", {}).keys()
            else ""
        )
        output.print(f"Control: {names[name]}{policy} scores {figure}{part}.")
        if not part and row["metric"] == scores["metric"] and scores["score_interval"][0] <= row["score"]:
            output.print("The model's own score is not clearly above that.", style="yellow")


def print_measures(heading: str, columns: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
    """A row for each measure. On a narrow screen the columns take turns."""
    names = list(dict.fromkeys(name for _, measures in columns for name in measures))
    width = max((output.width - max(map(len, names), default=0)) // _MEASURE_WIDTH, 1)
    for start in range(0, len(columns), width):
        some = columns[start : start + width]
        output.print()
        rows = [[name, *(with_interval(found[name]) if name in found else "-" for _, found in some)] for name in names]
        print_table([heading, *(title for title, _ in some)], rows)


def print_comparison(comparison: Mapping[str, Any]) -> None:
    def written(figure: Mapping[str, Any] | None, sign: str = "") -> str:
        if not figure:
            return "-"
        bounds = " to ".join(f"{bound:{sign}.2f}" for bound in figure["interval"] or ())
        return f"{figure['mean']:{sign}.3f}" + (f" ({bounds})" if bounds else "")

    print_table(
        ["", "seeds", "test score (95%)", "from the first", "validation"],
        [
            [
                arm["name"],
                str(len(arm["seeds"])),
                written(arm.get("score")),
                written(arm["difference"], "+"),
                f"{arm['validation']['mean']:.3f}" if arm.get("validation") else "-",
            ]
            for arm in comparison["arms"]
        ],
    )
    for note in comparison["notes"]:
        output.print(note, style="yellow")


def print_estimate(estimate: Mapping[str, Any]) -> None:
    if inner := estimate.get("world_model"):
        output.print("The world model:")
        print_estimate(inner)
        output.print("\nThe agent:")
    output.print(
        f"The recipe is valid. It trains {estimate['trained_parameters']:,} of {estimate['parameters']:,} parameters, "
        f"in {estimate['dtype']} on {estimate['device']}."
    )
    if played := estimate["episodes_played"]:
        output.print(
            f"It played {played} episodes, and expects up to {estimate['longest_sequence']:,} tokens in a sequence."
        )
    else:
        output.print("No episode can be played yet, so long sequences count only if agent.max_context is set.")
    if needs := estimate["ray"]:
        output.print(f"Its Ray cluster must have {needs['CPU']:g} CPUs and {needs['GPU']:g} GPUs.")
    for role, parts in estimate["memory"].items():
        count = estimate[f"{role}s"]
        output.print()
        rows = [[name, f"{size / 1e6:9,.0f}"] for name, size in parts.items() if size]
        print_table([f"Each of {count} {role}s" if count > 1 else f"The {role}", "MB, about"], rows)
    if verdict := estimate.get("verdict"):
        output.print(
            f"\nIt {'fits' if verdict['fits'] else 'does not fit'} on a GPU of {verdict['gpu_memory']:g} GiB: it needs "
            f"about {verdict['needed'] / 1e6:,.0f} MB, and {verdict['usable'] / 1e6:,.0f} MB can be used."
        )
        if verdict["settings"]:
            output.print(f"It would fit with: {' '.join(verdict['settings'])}", soft_wrap=True)
        elif not verdict["fits"]:
            output.print("No setting makes it fit; use a smaller model, smaller images or more GPUs.")


def with_interval(measure: Mapping[str, Any]) -> str:
    mean, (low, high) = measure["mean"], measure["interval"]
    return f"{mean:.3f} ({low:.2f}{' to ' if low < 0 else '-'}{high:.2f})"
