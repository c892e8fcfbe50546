"""Starts a trainer in a process of its own, and has it take steps."""

import asyncio
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from typing import Any, Self

import transformers

from benchmarks.race import models
from benchmarks.race.job import Job
from benchmarks.race.options import ROOT, TRL_PYTHON, Options
from benchmarks.race.report import progress
from benchmarks.race.workloads import INSTRUCTION_TOKENS, RULES, Workload
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Tasks, draw
from worldloop.reasoning.strategies import STRATEGIES


def make_job(workload: Workload, options: Options) -> Job:
    """The tasks are those that worldloop draws, and the instructions those that it writes. TRL gets a copy."""
    steps, device = options.steps, options.device
    folder = models.prepare(workload.model, options.out / "bench-models", device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    form, words = STRATEGIES["no_think"].instructions(1, ","), (RULES * 3).split()
    rules = next(
        rules
        for rules in (" ".join(words[:count]) for count in range(len(words), 0, -1))
        if len(tokenizer.encode(f"{rules}\n{form}", add_special_tokens=False)) <= INSTRUCTION_TOKENS
    )
    source = Tasks(EnvSpec("unused"), EnvPool(), keyed=False, declared=None)
    tasks = [[task.seed for task in asyncio.run(draw([source], 0, step, workload.groups, 1))] for step in range(steps)]
    checkpointing = device != "cpu" or workload.model == "qwen2.5-vl-3b"
    return Job(workload, str(folder), rules, f"{rules}\n{form}", tasks, device, checkpointing, options.dtype)


class Runner:
    """`side` is `worldloop` or `trl`. Between its steps the process waits, and uses no processor time."""

    def __init__(self, side: str, job: Job) -> None:
        self.side, self.steps = side, []
        progress(f"{job.workload.name}: starting {side}")
        python = TRL_PYTHON if side == "trl" else sys.executable
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-m", f"benchmarks.race.{side}_side"],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.facts = self._ask(json.dumps(asdict(job)))

    def step(self) -> dict[str, Any]:
        self.steps.append(self._ask("go"))
        return self.steps[-1]

    def _ask(self, line: str) -> dict[str, Any]:
        print(line, file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        self._log.seek(0)
        raise SystemExit(f"{self._log.read()[-4000:]}\n{self.side} stopped with status {self._process.wait()}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        self._log.close()
