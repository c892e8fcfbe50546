"""worldloop's process: an ordinary `train`, whose watcher waits for its turn. Settings are overrides of the recipe."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
import yaml

import worldloop
from benchmarks.race import flops, workloads
from benchmarks.race.job import Forcing, Job, Turns
from benchmarks.race.workloads import Seats, observation
from worldloop import Observation, Step
from worldloop.inference import engine, tree_engine
from worldloop.models.logprobs import Sample
from worldloop.recipes.schema import Recipe
from worldloop.training.learner import Learner


class Lake(worldloop.Env):
    job: Job
    seats: Seats
    blocking = False

    def reset(self, seed: int) -> Observation:
        raced = any(seed in step for step in self.job.tasks)
        self.instructions, self.max_turns = self.job.rules, self.job.workload.turns if raced else 1
        self.task, self.member, self.turn = seed, self.seats.take(seed), 0
        return Observation(observation(self.job.workload.sees, seed, 0, 0))

    def step(self, action: str) -> Step:
        self.turn += 1
        if self.turn == self.max_turns:
            return Step(Observation(), workloads.reward(self.task, self.member), terminated=True)
        return Step(Observation(observation(self.job.workload.sees, self.task, self.member, self.turn)))


def recipe(job: Job, folder: Path) -> Recipe:
    workload = job.workload
    stage = {"kind": "rl", "steps": len(job.tasks) + 1, "tasks": workload.groups, "group_size": workload.group_size}
    stage |= {"lr": workloads.LEARNING_RATE, "algorithm": {"name": workload.algorithm, "average": "token"}}
    lora = {"rank": workloads.RANK, "alpha": workloads.ALPHA}
    settings = {
        "model": {"name": job.folder, "device": job.device, "dtype": job.dtype, "lora": lora},
        "envs": [f"{__name__}:Lake"],
        "agent": {"strategy": "no_think", "max_tokens": workloads.REPLY_TOKENS, "temperature": workloads.TEMPERATURE},
        "stages": [stage],
        "evaluation": {"episodes": 1, "greedy": False, "every": 0},
        "memory": {"activation_checkpointing": job.checkpointing},
    }
    (folder / "race.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    return worldloop.load_recipe(folder / "race.yaml", [f"{key}={value}" for key, value in job.settings.items()])


def forced_extend(forcing: Forcing) -> Any:
    draw = engine.draw

    def extend(policy: Any, sequences: Sequence[engine.SequenceState], *outputs: Any) -> None:
        def forced(weights: torch.Tensor, rows: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
            chosen = draw(weights.index_fill_(1, forcing.banned.to(weights.device), 0.0), rows, uniform)
            for index, sequence in enumerate(sequences):
                if (token := forcing.token_after(len(sequence.ids))) is not None:
                    chosen[index] = token
            return chosen

        with mock.patch.object(engine, "draw", forced):
            engine.extend(policy, sequences, *outputs)

    return extend


def describe(samples: Sequence[Sample]) -> dict[str, object]:
    sequences = []
    for sample in samples:
        replied = set(sample.targets.tolist())
        sequences.append((list(sample.tokens.ids), [int(i in replied) for i in range(len(sample.tokens))]))
    return workloads.describe_step(sequences, [p.image for sample in samples for p in sample.tokens.image_spans])


def main(turns: Turns, folder: Path) -> None:
    job, latest, update = turns.job, {}, Learner.update
    Lake.job, Lake.seats = job, Seats(job.workload.group_size)

    def watched_update(learner: Learner, batch: Any, step: int) -> dict[str, float]:
        latest.update(network=learner.policy, samples=batch.all_samples)
        return update(learner, batch, step)

    class TakeTurns(worldloop.Watcher):
        def begin(self, activity: str, total: int, done: int = 0) -> None:
            if activity == "rl":
                turns.say(threads=torch.get_num_threads())

        def row(self, row: dict[str, Any]) -> None:
            if row["kind"] == "train":
                seconds, peak, network = turns.seconds(), turns.peak_bytes(), latest["network"]
                turns.say(
                    seconds=seconds,
                    sample_seconds=row["sample_seconds"],
                    peak_bytes=peak,
                    work=describe(latest["samples"])
                    | {"trainable": sum(map(torch.numel, network.trainable().values()))},
                    flops=flops.needed(network, latest["samples"]),
                    parity_gap=row["parity_gap"],
                    sampler_tokens=row["sampler_tokens"],
                    distinct_tokens=flops.count(network, latest["samples"]).tokens,
                )

    forcing = Forcing(transformers.AutoTokenizer.from_pretrained(job.folder))
    with (
        mock.patch.object(tree_engine, "extend", forced_extend(forcing)),
        mock.patch.object(Learner, "update", watched_update),
    ):
        worldloop.train(recipe(job, folder), folder / "run", watcher=TakeTurns())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Turns(), Path(temporary))
