"""What worldloop's HTTP servers share: who may use them, and how they listen and stop."""

import asyncio
import hmac
import ipaddress
import math
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from worldloop.errors import UsageError
from worldloop.lazy import import_extra

Scope = MutableMapping[str, Any]
Application = Callable[[Scope, Any, Any], Awaitable[None]]

TOKEN_VARIABLE = "WORLDLOOP_TOKEN"
_REQUEST_SECONDS = 10.0
_MIN_TOKEN = 16


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def token_for(host: str) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(host):
        raise UsageError(f"{host} can be reached from other machines, so it needs a token; set {TOKEN_VARIABLE} to one")
    if token and (len(token) < _MIN_TOKEN or not token.isascii()):
        raise UsageError(f"{TOKEN_VARIABLE} needs {_MIN_TOKEN} or more ASCII characters; try `openssl rand -hex 16`")
    return token or None


def keys_in(scope: Scope) -> list[str]:
    """The keys that a request carries: as a bearer token, or in the header that Anthropic's clients use."""
    headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
    scheme, _, bearer = headers.get(b"authorization", "").partition(" ")
    return list(filter(None, [bearer if scheme == "Bearer" else None, headers.get(b"x-api-key")]))


@dataclass(frozen=True)
class AuthMiddleware:
    """Admits a request that has the token. With no token, it admits only this machine, and no foreign page.

    `refuse` makes the response from the request, the reason and the status.
    """

    application: Application
    token: str | None
    refuse: Callable[[Scope, str, int], Application]

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        headers = dict(scope["headers"])
        if self.token:
            admitted = any(hmac.compare_digest(key.encode(), self.token.encode()) for key in keys_in(scope))
            status, reason = 401, "send the server's token as Authorization: Bearer TOKEN"
        else:  # A web page can reach a loopback port, under its own origin or under a name that it has rebound.
            admitted = all(map(_is_local, [b"//" + headers.get(b"host", b""), headers.get(b"origin", b"//localhost")]))
            status, reason = 403, "with no token, the server answers only under a loopback name"
        await (self.application if admitted else self.refuse(scope, reason, status))(scope, receive, send)


def _is_local(address: bytes) -> bool:
    try:
        return is_loopback(urlsplit(address.decode()).hostname)
    except ValueError:
        return False


def bound(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"cannot listen on {host} port {port}: {error.strerror}; choose another --port") from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@asynccontextmanager
async def running(
    application: Application, listeners: Sequence[socket.socket], extra: str, **settings: Any
) -> AsyncIterator[asyncio.Task[None]]:
    """Serves in this event loop for the length of the block. `settings` are uvicorn's. Signals stay the job's own."""
    uvicorn = import_extra("uvicorn", extra)
    fixed = {"interface": "asgi3", "lifespan": "off", "log_level": "critical", "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(application, **fixed, **settings))
    server.capture_signals = nullcontext
    for listener in (one for one in listeners if one.family is not socket.AF_UNIX):
        # Or else a response's body waits 40 ms for the acknowledgement of its head.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    task = asyncio.create_task(server.serve(list(listeners)))
    try:
        yield task
    finally:
        server.should_exit = True
        await task


async def serve_clients(
    application: AuthMiddleware,
    listener: socket.socket,
    extra: str,
    on_ready: Callable[[str], object],
    max_clients: int,
    idle_seconds: float = math.inf,
    **settings: Any,
) -> None:
    """Serves until it is cancelled, with limits on connections and on the wait for a request."""
    protocol = _timed_protocol(min(idle_seconds, _REQUEST_SECONDS), extra)
    limits = {"http": protocol, "limit_concurrency": 4 * max_clients + 64}
    async with running(application, [listener], extra, **limits, **settings) as server:
        on_ready(address_of(listener))
        await asyncio.shield(server)


def _timed_protocol(seconds: float, extra: str) -> Any:
    """Returns uvicorn's protocol with a limit on the wait for a whole request, which uvicorn itself does not have."""
    base: Any = import_extra("uvicorn.protocols.http.h11_impl", extra).H11Protocol

    class Protocol(base):  # type: ignore[misc]
        def connection_made(self, transport: Any) -> None:
            # At the limit, the oldest silent connection is closed, so that the new one gets no 503.
            if len(self.connections) + 1 >= self.limit_concurrency:
                silent = [one for one in self.connections if isinstance(one, Protocol) and one.is_silent()]
                if silent:
                    min(silent, key=lambda one: one.opened).drop()
            super().connection_made(transport)
            self.opened = self.loop.time()
            self.loop.call_later(seconds, self.watch, None)

        def is_silent(self) -> bool:
            return not self.cycle or self.cycle.more_body or self.cycle.response_complete

        def watch(self, request: Any) -> None:
            if self not in self.connections:  # It has closed, or has become a WebSocket.
                return
            if self.is_silent() and self.cycle is request:
                self.drop()
            else:
                self.loop.call_later(seconds, self.watch, self.cycle)

        def drop(self) -> None:
            self.connections.discard(self)
            self.transport.close()

    return Protocol
