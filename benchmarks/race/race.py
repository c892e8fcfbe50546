"""Both trainers on each workload, taking turns."""

import json
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.race import flops, settings
from benchmarks.race.options import Options
from benchmarks.race.report import TIME_COLUMNS, machine, progress, publish, summarise, time_cells
from benchmarks.race.runner import Runner, make_job
from benchmarks.race.workloads import Workload


def race(workload: Workload, options: Options) -> dict[str, Any]:
    """TRL sits a workload with a critic out, since it has none."""
    job, chosen = make_job(workload, options), {"worldloop": options.worldloop}
    if workload.algorithm == "grpo":
        chosen["trl"] = settings.for_trl(workload, options.device) | options.trl
    with ExitStack() as stack:
        runners = [stack.enter_context(Runner(side, replace(job, settings=own))) for side, own in chosen.items()]
        for index in range(options.steps):
            for runner in runners[:: -1 if index % 2 else 1]:
                rate = flops.matrix_rate(options.device, options.dtype)
                step = runner.step()
                step["matrix_rate"] = rate
                progress(f"{workload.name}, step {index + 1}: {runner.side} took {step['seconds']:.1f} s")
            check_same_work([runner.steps[-1]["work"] for runner in runners])
    result = {r.side: summarise(r.steps) | r.facts | {"settings": chosen[r.side]} for r in runners}
    ours = result["worldloop"]
    needed = median(sum(step["flops"].values()) for step in ours["steps"])
    rate = median(step["matrix_rate"] for runner in runners for step in runner.steps)
    result |= {"flops": needed, "matrix_rate": rate, "share_of_matrix_rate": needed / ours["seconds"] / rate}
    return result | ({"ratio": result["trl"]["seconds"] / ours["seconds"]} if "trl" in result else {})


def check_same_work(works: list[dict[str, Any]]) -> None:
    if any(work != works[0] for work in works):
        raise SystemExit(f"the trainers were not given the same work: {works}")


def main(options: Options) -> None:
    results = {workload.name: race(workload, options) for workload in options.workloads}
    rows = [["Workload", "Trainer", *TIME_COLUMNS, "Ratio", "Share of the matrix rate"]]
    for name, result in results.items():
        ratio = f"{result['ratio']:.2f}" if "ratio" in result else ""
        rows.append(
            [name, "worldloop", *time_cells(result["worldloop"]), ratio, f"{result['share_of_matrix_rate']:.0%}"]
        )
        if "trl" in result:
            rows.append(["", "TRL", *time_cells(result["trl"]), "", ""])
    figures = {"machine": machine(options.device), "model": options.model, "dtype": options.dtype, "workloads": results}
    publish(rows, figures, options.out / "bench.json")
    ratios = {name: round(result["ratio"], 2) for name, result in results.items() if "ratio" in result}
    (options.out / "bench-ratios.json").write_text(json.dumps(ratios, indent=2) + "\n", encoding="utf-8")
