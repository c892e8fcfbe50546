"""Rollout workers on Ray. A part of a request counts only when it comes back whole, so a lost one is run again."""

import asyncio
import logging
import pickle
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import ray
import torch
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayError

from worldloop.concurrency import all_of
from worldloop.errors import RunError, UsageError
from worldloop.models.loading import load_on_meta
from worldloop.models.policy_model import PolicyModel
from worldloop.recipes.schema import Recipe
from worldloop.runs.folder import RunFolder
from worldloop.training.distributed.ray_cluster import RuntimeEnv, gpus_for, on_device, result_of
from worldloop.training.distributed.rpc import RESUME, packed
from worldloop.training.rollout_worker import (
    OnEpisode,
    PendingResult,
    RolloutRequest,
    RolloutResult,
    open_rollout_worker,
)
from worldloop.training.setup import load_initial_policy

log = logging.getLogger(__name__)

_TRIES = 3
_CLOSE_SECONDS = 10.0
_LOSSES = (RayActorError, OutOfMemoryError, ObjectLostError, TimeoutError)


class WorkerActor:
    """A rollout worker as a Ray actor. Ray runs its calls one at a time, in order."""

    def __init__(self) -> None:
        self._runner, self._stack = asyncio.Runner(), AsyncExitStack()
        self._version: int | None = None

    def open(self, recipe: Recipe, folder: Path, runtime_env: RuntimeEnv) -> str:
        place = runtime_env.enter(run := RunFolder(folder))
        if recipe.cluster.vllm:
            policy = load_on_meta(recipe.model, recipe.memory, run.initial_folder())
        else:
            policy = self._runner.run(load_initial_policy(recipe, run))
        self._policy = policy
        self._worker = self._runner.run(self._stack.enter_async_context(open_rollout_worker(recipe, run, policy)))
        return place

    def run(self, request: RolloutRequest, weights: list[Any]) -> bytes:
        """Runs a request. `weights` wraps a reference, since Ray would fetch a bare one at every call."""
        if weights and request.version.step != self._version:
            policy, arrays = self._policy, ray.get(weights[0])
            with torch.no_grad():
                for name, parameter in policy.trainable().items():
                    dtype, raw = arrays[name]
                    parameter.copy_(torch.tensor(raw).view(dtype).view_as(parameter))
            self._version = request.version.step
        return packed(self._runner.run(self._worker.run(request)))

    def close(self) -> None:
        self._runner.run(self._stack.aclose())


@dataclass(eq=False)
class _WorkerHandle:
    number: int
    actor: Any
    opened: Any


class RayWorkers:
    def __init__(self, recipe: Recipe, run: RunFolder) -> None:
        self._cluster, self._folder = recipe.cluster, run.path.resolve()
        gpus = gpus_for(recipe, ray.cluster_resources())[1]
        self._recipe, self._runtime_env = on_device(recipe, gpus), RuntimeEnv.of(recipe)
        self._kind = ray.remote(num_cpus=self._cluster.cpus, num_gpus=gpus, scheduling_strategy="SPREAD")(WorkerActor)
        self._workers = [self._spawn(number) for number in range(self._cluster.workers)]
        self._published: tuple[int, list[Any]] | None = None

    async def serving(self, policy: PolicyModel) -> Self:
        """Waits until all have loaded the model. They get `policy`'s weights whenever a request names a new version."""
        self._policy = policy
        for worker in self._workers:
            try:
                place = await asyncio.wait_for(result_of(worker.opened), self._cluster.timeout)
            except _LOSSES as error:
                raise RunError(f"rollout worker {worker.number} {_fate(error)} as it started. {RESUME}") from None
            log.info("rollout worker %d is %s", worker.number, place)
        return self

    def submit(self, request: RolloutRequest, on_episode: OnEpisode) -> PendingResult:
        weights, workers = self._weights(request), self._available()
        calls = [
            partial(self._collect, worker, worker.actor.run.remote(part, weights), part, weights, on_episode)
            for worker, part in zip(workers, request.split(len(workers)), strict=False)
        ]

        async def finish() -> RolloutResult:
            return sum(await all_of([call() for call in calls]), RolloutResult())

        return finish

    async def aclose(self) -> None:
        with suppress(RayError, TimeoutError):
            closing = asyncio.gather(*(worker.actor.close.remote() for worker in self._ready()), return_exceptions=True)
            await asyncio.wait_for(closing, _CLOSE_SECONDS)
        for worker in self._workers:
            ray.kill(worker.actor)

    def _spawn(self, number: int) -> _WorkerHandle:
        actor: Any = self._kind.remote()
        return _WorkerHandle(number, actor, actor.open.remote(self._recipe, self._folder, self._runtime_env))

    def _available(self) -> list[_WorkerHandle]:
        """A worker that is still starting gets no work while another can do it."""
        return self._ready() or self._workers

    def _ready(self) -> list[_WorkerHandle]:
        ready, _ = ray.wait([worker.opened for worker in self._workers], num_returns=len(self._workers), timeout=0)
        return [worker for worker in self._workers if worker.opened in ready]

    def _weights(self, request: RolloutRequest) -> list[Any]:
        """Only those that are trained, and a whole model's in the type that it computes in."""
        if request.actor or self._cluster.vllm:
            return []
        if self._published is None or self._published[0] != request.version.step:
            dtype = torch.float32 if self._policy.adapter else self._policy.dtype
            weights = self._policy.trainable()
            arrays = {name: (dtype, _raw(self._policy.on_cpu(value, dtype))) for name, value in weights.items()}
            self._published = request.version.step, [ray.put(arrays)]
        return self._published[1]

    async def _collect(
        self, worker: _WorkerHandle, call: Any, part: RolloutRequest, weights: list[Any], on_episode: OnEpisode
    ) -> RolloutResult:
        lost = 0
        for tries in range(1, _TRIES + 1):
            try:
                async with asyncio.timeout(self._cluster.timeout):
                    place = f"rollout worker {worker.number} ({await result_of(worker.opened)})"
                    result = pickle.loads(await result_of(call))
                break
            except (UsageError, RunError) as error:
                raise type(error)(f"rollout worker {worker.number}: {error}") from None
            except _LOSSES as error:
                if tries == _TRIES:
                    same = (
                        f"rollout worker {worker.number} {_fate(error)}, as {_TRIES - 1} did before on the same tasks"
                    )
                    raise RunError(f"{same}; look for an environment that crashes or hangs. {RESUME}") from None
                if worker in self._workers:
                    log.warning("rollout worker %d %s; its tasks are played again", worker.number, _fate(error))
                    ray.kill(worker.actor)
                    self._workers[worker.number], lost = self._spawn(worker.number), lost + 1
                others = self._available()
                worker = others[worker.number % len(others)]
                call = worker.actor.run.remote(part, weights)
        if isinstance(result, Exception):
            raise result
        for episode in result.episodes:
            on_episode(episode)
        return replace(result.from_process(place), workers_lost=lost)


def _raw(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Ray shares arrays between a machine's processes with no copy, and NumPy has no bfloat16."""
    return tensor.flatten().view(torch.uint8).numpy()


def _fate(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "did not answer within cluster.timeout"
    return "ran out of CPU RAM" if isinstance(error, OutOfMemoryError) else "died"
