"""`worldloop serve`: the endpoint that a program was trained through, for a trained model."""

import socket
from collections.abc import Callable
from typing import Any

from worldloop.concurrency import run_interruptibly
from worldloop.endpoint.calls import Refusal
from worldloop.endpoint.server import Application, error_response
from worldloop.endpoint.session import Session
from worldloop.http_server import AuthMiddleware, Scope, bound, serve_clients, token_for
from worldloop.lazy import import_extra
from worldloop.model_loader import open_model, run_of
from worldloop.models.base import Sampling
from worldloop.recipes.schema import AgentSettings
from worldloop.recipes.sources import source_of
from worldloop.rollout.agent import Agent
from worldloop.runs.agent_file import exported_settings

_REPLY_TOKENS = 1024


def serve(
    name: str,
    host: str,
    port: int,
    device: str,
    max_clients: int,
    max_request_bytes: int,
    on_ready: Callable[[str], object],
) -> None:
    """Serves until it is interrupted. What a call does not set is as in the model's training."""
    token, source = token_for(host), source_of(name, None, {"device": device})
    own = dict(run.recipe().agent) if (run := run_of(source)) else exported_settings(name)
    sampling = Agent.from_settings(AgentSettings.model_validate(own)).sampling if own else Sampling(_REPLY_TOKENS)
    import_extra("uvicorn", "program")  # before the model is loaded

    def refuse(scope: Scope, reason: str, status: int) -> Any:
        return error_response(scope, Refusal(reason, status))

    async def serve_on(listener: socket.socket) -> None:
        async with open_model(source, None, sampling.max_context) as model:
            session = Session(model, sampling)

            async def session_of(_: Scope) -> Session:
                return session

            application = AuthMiddleware(Application(session_of, name, max_request_bytes, max_clients), token, refuse)
            await serve_clients(application, listener, "program", on_ready, max_clients, ws="none")

    with bound(host, port) as listener:
        run_interruptibly(serve_on(listener))
