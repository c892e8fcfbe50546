"""What each technique is worth: worldloop with all of them, and then with one turned off."""

from dataclasses import replace
from typing import Any

from benchmarks.race.options import Options
from benchmarks.race.report import TIME_COLUMNS, machine, progress, publish, summarise, time_cells
from benchmarks.race.runner import Runner, make_job
from benchmarks.race.settings import variants
from benchmarks.race.workloads import Workload

_BETWEEN = 3  # variants between two measurements with nothing turned off


def measure(workload: Workload, options: Options) -> dict[str, Any]:
    """A machine's speed drifts, so each variant is compared with the full trainer's steps before and after it."""
    job, own = make_job(workload, options), options.worldloop
    chosen = [
        (name, off) for name, off in variants(workload, options.device).items() if name in (options.only or [name])
    ]
    found = {}

    def take_steps(runner: Runner) -> dict[str, Any]:
        # As many for the full trainer as for a variant, so that a median leaves out a slow first step on both sides.
        return summarise([runner.step() for _ in range(options.steps)])

    longer = make_job(workload, replace(options, steps=options.steps * (len(chosen) + 1)))
    with Runner("worldloop", replace(longer, settings=own)) as full:
        after = take_steps(full)["seconds"]
        for start in range(0, len(chosen), _BETWEEN):
            for name, off in chosen[start : start + _BETWEEN]:
                with Runner("worldloop", replace(job, settings=own | off)) as runner:
                    found[name] = take_steps(runner)
                progress(f"without {name}: {found[name]['seconds']:.1f} s")
            before, after = after, take_steps(full)["seconds"]
            for name, _ in chosen[start : start + _BETWEEN]:
                found[name]["slowdown"] = found[name]["seconds"] / ((before + after) / 2)
    return {"nothing": summarise(full.steps) | {"slowdown": 1.0}, **found}


def main(options: Options) -> None:
    results = {workload.name: measure(workload, options) for workload in options.workloads}
    rows = [["Workload", "Turned off", *TIME_COLUMNS, "Times as long"]]
    for workload, found in results.items():
        rows += [[workload, name, *time_cells(result), f"{result['slowdown']:.2f}"] for name, result in found.items()]
    publish(rows, {"machine": machine(options.device), "workloads": results}, options.out / "bench-techniques.json")
