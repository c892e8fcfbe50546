"""What each technique is worth: worldloop with all of them, and then with one turned off."""

from dataclasses import replace
from statistics import median

from benchmarks.race.options import Options
from benchmarks.race.report import TIME_COLUMNS, machine, progress, publish, summarise, time_cells
from benchmarks.race.runner import Runner, make_job
from benchmarks.race.settings import variants


def main(options: Options) -> None:
    results, rows = {}, [["Workload", "Turned off", *TIME_COLUMNS, "Against the steps beside it"]]
    for workload in options.workloads:
        job = replace(make_job(workload, options), settings=options.for_worldloop(workload))
        chosen = {name: off for name, off in variants(workload).items() if name in (options.only or [name])}
        longer = make_job(workload, replace(options, steps=options.steps * len(chosen) + 1))
        found = {}
        # A machine's speed drifts, so each step is compared with the full trainer's steps before and after it.
        with Runner("worldloop", replace(longer, settings=job.settings)) as full:
            full.step()
            for name, off in chosen.items():
                with Runner("worldloop", replace(job, settings=job.settings | off)) as runner:
                    ratios = []
                    for _ in range(options.steps):
                        before, seconds, after = full.steps[-1], runner.step()["seconds"], full.step()
                        ratios.append(2 * seconds / (before["seconds"] + after["seconds"]))
                found[name] = summarise(runner.steps) | {"slowdown": median(ratios)}
                progress(f"{workload.name} without {name}: {median(ratios):.2f} times as long")
        results[workload.name] = {"nothing": summarise(full.steps) | {"slowdown": 1.0}, **found}
        for name, result in results[workload.name].items():
            rows.append([workload.name, name, *time_cells(result), f"{result['slowdown']:.2f}"])
    publish(rows, {"machine": machine(options.device), "workloads": results}, options.out / "bench-techniques.json")
