"""worldloop with ten times the episodes, and with ten times the turns."""

from dataclasses import replace

from benchmarks.race.options import Options
from benchmarks.race.report import machine, progress, publish, summarise
from benchmarks.race.runner import Runner, make_job
from benchmarks.race.workloads import SMOLLM, Workload

_EPISODES = Workload("16 episodes", SMOLLM, sees=False, turns=1)
# Which tokens are computed does not depend on the model's size, and a small one makes 50 turns quick.
_TURNS = Workload("5 turns", "qwen2.5-vl-tiny", sees=False, turns=5)
# The smaller run already fills a sampling batch and a micro-batch, so memory should not grow with the larger.
_TIGHT = {"memory.sample_tokens": 4608}
_ROOMY = {"memory.sample_tokens": 80_000, "memory.cache_tokens": 80_000}
RUNS = (
    (_EPISODES, _TIGHT),
    (replace(_EPISODES, name="160 episodes", groups=20), _TIGHT),
    (_TURNS, _ROOMY),
    (replace(_TURNS, name="50 turns", turns=50), _ROOMY),
)


def main(options: Options) -> None:
    results = {}
    rows = [["Run", "Seconds", "Distinct tokens", "ms a token", "Tokens that the sampler computed", "Peak GB"]]
    for workload, budgets in RUNS:
        job = make_job(replace(workload, model=options.model or workload.model), options)
        with Runner("worldloop", replace(job, settings=budgets | options.worldloop)) as runner:
            result = results[workload.name] = summarise([runner.step() for _ in range(options.steps)])
        seconds, (distinct, computed) = (
            result["seconds"],
            map(runner.steps[-1].get, ("distinct_tokens", "sampler_tokens")),
        )
        cells = [f"{seconds:.1f}", f"{distinct:,}", f"{1000 * seconds / distinct:.1f}", f"{computed:,}"]
        rows.append([workload.name, *cells, f"{result['peak_gb']:.2f}"])
        progress(f"{workload.name} took {seconds:.1f} s")
    publish(rows, {"machine": machine(options.device), "runs": results}, options.out / "bench-scaling.json")
