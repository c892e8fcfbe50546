"""Serves a world model over HTTP or stdio, for `wm serve`."""

import socket
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from worldloop.concurrency import run_interruptibly
from worldloop.envs.tools.mcp.serving import serve_stdio
from worldloop.errors import UsageError
from worldloop.http_server import AuthMiddleware, Scope, bound, serve_clients, token_for
from worldloop.lazy import import_extra
from worldloop.model_loader import run_of
from worldloop.models.base import Model
from worldloop.recipes.sections import Count, Positive, Section
from worldloop.recipes.sources import ModelSource
from worldloop.recipes.validation import validate
from worldloop.runs.files import append_line
from worldloop.worldmodel.serving.as_mcp import mcp_server
from worldloop.worldmodel.serving.as_openenv import Sockets, schemas
from worldloop.worldmodel.settings import SimulatorSettings
from worldloop.worldmodel.simulator import Keep, SimulatedWorld, Simulation, open_world, trained_options
from worldloop.worldmodel.trajectory import read_trajectories

_SERVED = "wm serve"
_ABOUT = {"name": "worldloop", "description": "An environment that a language world model simulates."}


class ServeSettings(Section):
    """The settings of `serve`.

    Example:
        ServeSettings(model=ModelSource(name="runs/wm"), options={"data": "logs.jsonl"}, port=8400)
    """

    model: ModelSource
    """The world model."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The simulator's options. A run supplies its own `data`, `temperature` and `max_tokens`."""
    stdio: bool = False
    """Speak MCP on standard input and output, to one client, and open no port."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback one needs a token."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8400
    """The port to listen on. With 0, any free one."""
    max_clients: Count = 64
    """Sessions at once, for each of the two protocols."""
    max_request_bytes: Count = 2**20
    """The largest request or message."""
    idle_seconds: Positive = 1800.0
    """A session that is silent for this long is closed."""
    record: str | None = None
    """A file of trajectories, to which each session is added when it ends."""


def serve(settings: ServeSettings, *, on_ready: Callable[[str], object] = print) -> None:
    """Serves a world model as an MCP server and as an OpenEnv server, until it is interrupted.

    Args:
        settings: The model, the simulator's options, and the server's address and limits.
        on_ready: Is called with the server's address once the model is loaded.

    Example:
        serve(ServeSettings(model=ModelSource(name="runs/wm")))
    """
    import_extra("mcp", "mcp")
    simulator = _simulator_settings(settings.model, settings.options)
    keep = _keeper(Path(settings.record).expanduser()) if settings.record else lambda _: None
    if settings.stdio:
        run_interruptibly(_over_stdio(simulator, keep))
        return
    token = token_for(settings.host)
    with bound(settings.host, settings.port) as listener:
        run_interruptibly(_over_http(simulator, settings, token, listener, on_ready, keep))


def _simulator_settings(model: ModelSource, options: Mapping[str, Any]) -> SimulatorSettings:
    own: dict[str, Any] = {}
    if run := run_of(model):
        recipe = run.recipe()
        agent, temperature = recipe.agent, recipe.evaluation.temperature
        own = {"temperature": agent.temperature if temperature is None else temperature, "max_tokens": agent.max_tokens}
        data = trained_options(model).get("data") or (run.recording.exists() and str(run.recording))
        own |= {"data": data} if data and not options.keys() & {"env", "data", "task"} else {}
    return validate(SimulatorSettings, {**own, **options, "model": model}, lambda _: "wm serve")


def _keeper(path: Path) -> Keep:
    """The file may hold earlier sessions, but not real logs, which would then be replayed with predictions in them."""
    if path.exists() and any(one.source != _SERVED for one in read_trajectories(path)):
        raise UsageError(f"{path} holds other trajectories than a server's sessions; give --record a file of its own")
    path.touch()

    def keep(simulation: Simulation | None) -> None:
        if simulation and simulation.trajectory.turns:
            append_line(path, asdict(replace(simulation.trajectory, id=uuid.uuid4().hex, source=_SERVED)))

    return keep


async def _over_stdio(settings: SimulatorSettings, keep: Keep) -> None:
    async with open_world(settings, None) as world:
        await serve_stdio(await mcp_server(world, keep))


async def _over_http(
    simulator: SimulatorSettings,
    settings: ServeSettings,
    token: str | None,
    listener: socket.socket,
    on_ready: Callable[[str], object],
    keep: Keep,
) -> None:
    def refuse(_: Scope, reason: str, status: int) -> Any:
        return import_extra("starlette.responses", "mcp").JSONResponse({"error": reason}, status)

    async with open_world(simulator, None) as world, _application(world, settings, keep) as application:
        await serve_clients(
            AuthMiddleware(application, token, refuse),
            listener,
            "mcp",
            on_ready,
            settings.max_clients,
            settings.idle_seconds,
            ws_max_size=settings.max_request_bytes,
            ws_ping_interval=None,  # A client that trains between its steps answers no pings.
        )


@asynccontextmanager
async def _application(world: SimulatedWorld, settings: ServeSettings, keep: Keep) -> AsyncIterator[Any]:
    routing, responses = (import_extra(f"starlette.{name}", "mcp") for name in ("routing", "responses"))
    sockets = Sockets(world, settings.max_clients, settings.idle_seconds, keep)
    sessions = import_extra("mcp.server.streamable_http_manager", "mcp").StreamableHTTPSessionManager(
        await mcp_server(world, keep),
        json_response=True,
        session_idle_timeout=settings.idle_seconds,
        max_request_body_size=settings.max_request_bytes,
        max_sessions=settings.max_clients,
    )

    def route(path: str, read: Callable[[], Any]) -> Any:
        async def answer(_: Any) -> Any:
            return responses.JSONResponse(read())

        return routing.Route(path, answer)

    routes = [
        routing.Route("/mcp", sessions.asgi_app),
        routing.WebSocketRoute("/ws", sockets.serve),
        route("/schema", schemas),
        route("/metadata", lambda: _ABOUT),
        route("/health", lambda: {"status": "healthy"}),
        route("/stats", lambda: {"openenv_clients": len(sockets.clients), **_batches(world.model)}),
    ]
    async with sessions.run():
        yield routing.Router(routes)


def _batches(model: Model | None) -> dict[str, float]:
    """Returns the batch sizes of a local model's calls. An API model forms its own batches, and has none."""
    sizes = getattr(model, "batch_sizes", None)
    if not sizes:
        return {}
    mean = sum(size * calls for size, calls in sizes.items()) / sizes.total()
    return {"model_calls": sizes.total(), "mean_batch": mean, "largest_batch": max(sizes)}
