"""The connection to a Ray cluster, and what the run's processes need of it."""

import atexit
import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from worldloop.errors import RunError, UsageError, first_line
from worldloop.lazy import import_extra
from worldloop.objects import Packed, pack_objects, receive_objects
from worldloop.recipes.schema import Recipe
from worldloop.runs.folder import RunFolder

PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_worker_niceness": "0",  # or any other job on the machine would starve the run
}
"""For a cluster on loopback that only this process and its children may use. Set it before Ray is imported."""


@contextmanager
def connected(recipe: Recipe) -> Iterator[None]:
    """Connects to Ray for the block. A connection that the caller has made is used, and left open."""
    with ExitStack() as stack:
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            address = recipe.cluster.address or os.environ.get("RAY_ADDRESS")
            stack.enter_context(environment({} if address else PRIVATE))
            stack.callback((ray := import_extra("ray", "ray")).shutdown)
            _connect(ray, address, needs_of(recipe, {})["CPU"])
        _check_room(recipe, sys.modules["ray"].cluster_resources())
        yield


def _connect(ray: Any, address: str | None, cpus: float) -> None:
    if address:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            fix = "start it with `ray start --head`, or fix cluster.address"
            raise UsageError(f"cannot join the Ray cluster at {address} ({first_line(error)}); {fix}") from None
        return
    own_home = {"env_vars": {"HOME": str(Path.home())}}
    with quiet_head():
        cores = max(int(cpus) + 1, os.cpu_count() or 1)  # workers that wait on their environments need none
        ray.init("local", num_cpus=cores, include_dashboard=False, logging_level=logging.ERROR, runtime_env=own_home)


@contextmanager
def quiet_head() -> Iterator[None]:
    """Keeps a Ray head that is started in the block from contacting any other host.

    Even with usage reporting off, one would ask the clouds' metadata addresses where it runs, unless it finds a
    launcher's file in the home folder, and it might report that reporting is off. It looks a little after it has
    started, so the file stays until this process ends.
    """
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
    with environment(quiet | {"HOME": _launchers_home().name, "PYTHONUSERBASE": site.getuserbase()}):
        yield


@cache
def _launchers_home() -> tempfile.TemporaryDirectory[str]:
    atexit.register((home := tempfile.TemporaryDirectory()).cleanup)
    Path(home.name, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n", encoding="utf-8")
    return home


@contextmanager
def environment(changed: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changed if name in os.environ}
    os.environ.update(changed)
    try:
        yield
    finally:
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update(before)


def gpus_for(recipe: Recipe, resources: dict[str, float]) -> tuple[float, float]:
    """The GPUs of one learner, and of one worker."""
    device, cluster = recipe.model.device, recipe.cluster
    each = float(device.startswith("cuda") or (device == "auto" and "GPU" in resources))
    return each, (0.0 if cluster.vllm else each) if cluster.worker_gpus is None else cluster.worker_gpus


def on_device(recipe: Recipe, gpus: float) -> Recipe:
    """The recipe with the device of a Ray actor, which sees only the GPU that it was given."""
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"device": "cuda" if gpus else "cpu"})})


def needs_of(recipe: Recipe, resources: dict[str, float]) -> dict[str, float]:
    """What Ray has to set aside for the learners and the workers."""
    cluster, (for_learner, for_worker) = recipe.cluster, gpus_for(recipe, resources)
    return {
        "CPU": (cluster.learners + cluster.workers) * cluster.cpus,
        "GPU": cluster.learners * for_learner + cluster.workers * for_worker,
    }


def _check_room(recipe: Recipe, resources: dict[str, float]) -> None:
    for kind, needed in needs_of(recipe, resources).items():
        if needed > resources.get(kind, 0):
            setting = "cpus" if kind == "CPU" else "worker_gpus"
            raise UsageError(
                f"the learners and workers need {needed:g} {kind}s, and the Ray cluster has "
                f"{resources.get(kind, 0):g}; add machines, or lower cluster.learners, workers or {setting}"
            )


@dataclass(frozen=True)
class RuntimeEnv:
    """What a user's own code may count on: the folder that the job was started in, its import path and its objects."""

    objects: Packed
    folder: str = field(default_factory=os.getcwd)
    imports: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))

    @classmethod
    def of(cls, recipe: Recipe) -> "RuntimeEnv":
        """A model that was passed from Python is left out, since the run's folder has it."""
        return cls(pack_objects(recipe.model_dump(exclude={"model"})))

    def enter(self, run: RunFolder) -> str:
        """Returns words that say which process this is."""
        import ray

        machine = ray.util.get_node_ip_address()
        run.check_visible(f"the machine {machine}")
        with suppress(OSError):
            os.chdir(self.folder)
        sys.path += [path for path in self.imports if path not in sys.path]
        receive_objects(self.objects)
        return f"process {os.getpid()} on {machine}"


async def result_of(reference: Any) -> Any:
    """A remote call's result. What it raised is raised as it was, if it is one of ours."""
    import ray

    try:
        return await reference
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UsageError | RunError):
            raise error.cause from None
        raise
