"""Has Ray start the learner's ranks, as `torchrun` would, and watches over them from the calling process."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from worldloop.errors import RunError
from worldloop.recipes.schema import Recipe
from worldloop.runs.folder import RunFolder
from worldloop.runs.watcher import Request, Watcher, take_requests
from worldloop.training.distributed.ray_cluster import RuntimeEnv, gpus_for, on_device, result_of
from worldloop.training.distributed.rpc import RESUME, LostRank, Ranks, join
from worldloop.training.initial_model import keep_given_model

log = logging.getLogger(__name__)

Job = Callable[[Recipe, RunFolder, Watcher, Ranks | None], Coroutine[Any, Any, dict[str, Any]]]

_POLL_SECONDS = 0.2
_INQUEST_SECONDS = 5.0  # for which a failure that others only noticed may still be reported


class _Relay(Watcher, logging.Handler):
    """Keeps the first rank's progress and messages until the calling process asks for them."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self.news: deque[tuple[str, tuple[Any, ...]]] = deque()

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        self.news.append(("begin", (activity, total, done)))

    def advance(self) -> None:
        self.news.append(("advance", ()))

    def end(self) -> None:
        self.news.append(("end", ()))

    def row(self, row: dict[str, Any]) -> None:
        self.news.append(("row", (row,)))

    def emit(self, record: logging.LogRecord) -> None:
        self.news.append(("log", (record.levelno, record.getMessage())))


class LearnerRank:
    """One rank of the learner as a Ray actor. `news` and `stop` are called on other threads, while `run` runs."""

    def __init__(self) -> None:
        self._relay, self._loop = _Relay(), asyncio.new_event_loop()
        self._task: asyncio.Task[dict[str, Any]] | None = None
        self._store: TCPStore | None = None
        self._stopped = False

    def enter(self, run: RunFolder, runtime_env: RuntimeEnv) -> tuple[str, str]:
        return ray.util.get_node_ip_address(), runtime_env.enter(run)

    def listen(self, host: str, seconds: float) -> int:
        """Opens the ranks' meeting point, on this machine's address in the cluster alone, and gives its port."""
        server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, timeout = server.getsockname()[1], timedelta(seconds=seconds)
        self._store = TCPStore(host, port, None, True, timeout, False, master_listen_fd=server.detach())
        return port

    def run(self, job: Job, recipe: Recipe, run: RunFolder, rank: int, hosts: Sequence[str], port: int) -> Any:
        """Runs the job, and returns its result, or None if it was stopped."""
        ranks, seconds = None, recipe.cluster.timeout
        if len(hosts) > 1:
            store = self._store or TCPStore(hosts[0], port, timeout=timedelta(seconds=seconds))
            ranks = join(
                recipe.model.device, seconds, len(set(hosts)) == 1, store=store, rank=rank, world_size=len(hosts)
            )
        if not rank:
            logger = logging.getLogger("worldloop")
            logger.handlers, logger.propagate = [self._relay], False
            logger.setLevel(logging.INFO)
        with ranks if ranks and not rank else nullcontext():
            self._task = self._loop.create_task(job(recipe, run, self._relay, ranks))
            if self._stopped:
                self._task.cancel()
            try:
                return self._loop.run_until_complete(self._task)
            except asyncio.CancelledError:
                return None

    def news(self, requests: set[Request]) -> list[tuple[str, tuple[Any, ...]]]:
        """Takes what the caller's watcher has asked for."""
        for request in requests:
            getattr(self._relay, request)()
        return [self._relay.news.popleft() for _ in range(len(self._relay.news))]

    def stop(self) -> None:
        self._stopped = True
        if self._task:
            self._loop.call_soon_threadsafe(self._task.cancel)


async def on_ray(job: Job, recipe: Recipe, run: RunFolder, watcher: Watcher) -> dict[str, Any]:
    """Runs `job` on every rank, and gives the first one's result."""
    cluster, gpus = recipe.cluster, gpus_for(recipe, ray.cluster_resources())[0]
    run = RunFolder(run.path.resolve())
    with run.claim("train"):  # to refuse before the slow start, and to make the folder that the ranks look for
        run.check_resumable(recipe)
        keep_given_model(recipe, run)
    runtime_env = RuntimeEnv.of(recipe)
    group = placement_group([{"CPU": cluster.cpus, "GPU": gpus}] * cluster.learners, strategy="PACK")
    where = PlacementGroupSchedulingStrategy(group)
    kind = ray.remote(LearnerRank).options(
        num_cpus=cluster.cpus, num_gpus=gpus, max_concurrency=3, scheduling_strategy=where
    )
    actors: list[Any] = [kind.remote() for _ in range(cluster.learners)]
    try:
        try:
            async with asyncio.timeout(cluster.timeout):
                found = [await result_of(actor.enter.remote(run, runtime_env)) for actor in actors]
                # By machine, so that those that share out one copy of the weights are neighbours.
                order = sorted(range(len(actors)), key=lambda index: found[index][0])
                actors, (hosts, places) = [actors[i] for i in order], zip(*(found[i] for i in order), strict=True)
                port = await result_of(actors[0].listen.remote(hosts[0], cluster.timeout))
        except (TimeoutError, RayActorError):
            raise RunError("Ray did not start the learners; `ray status` shows whether it has room for them") from None
        for rank, place in enumerate(places):
            log.info("learner rank %d is %s", rank, place)
        recipe = on_device(recipe, gpus)
        calls = [actor.run.remote(job, recipe, run, rank, hosts, port) for rank, actor in enumerate(actors)]
        watching = asyncio.create_task(_watch(actors[0], calls, places, watcher))
        try:
            return await asyncio.shield(watching)
        except asyncio.CancelledError:
            actors[0].stop.remote()
            await watching
            raise
    finally:
        for actor in actors:
            ray.kill(actor)
        remove_placement_group(group)


async def _pass_news_on(first: Any, ended: asyncio.Future[Any], watcher: Watcher) -> None:
    is_last = False
    with suppress(RayError):  # the rank's own call fails as well
        while not is_last:
            await asyncio.wait([ended], timeout=_POLL_SECONDS)
            is_last = ended.done()
            for name, arguments in await first.news.remote(take_requests(watcher)):
                (log.log if name == "log" else getattr(watcher, name))(*arguments)


async def _watch(first: Any, calls: Sequence[Any], places: Sequence[str], watcher: Watcher) -> Any:
    running = [asyncio.ensure_future(result_of(call)) for call in calls]
    ended = asyncio.ensure_future(asyncio.wait(running, return_when=asyncio.FIRST_EXCEPTION))
    news = asyncio.ensure_future(_pass_news_on(first, ended, watcher))
    await asyncio.wait([ended, news], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([*running, news], timeout=_INQUEST_SECONDS)
    if news.done():
        news.result()  # the caller's watcher may have raised
    errors = {rank: error for rank, call in enumerate(running) if call.done() and (error := call.exception())}
    for call in (*running, news):
        call.cancel()
    for rank, error in errors.items():
        if isinstance(error, RayActorError | OutOfMemoryError):
            raise RunError(f"learner rank {rank} ({places[rank]}) died, so the job has ended. {RESUME}")
    if errors:
        raise min(errors.values(), key=lambda error: isinstance(error, LostRank))
    return running[0].result()
