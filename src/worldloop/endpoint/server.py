"""The HTTP side of the endpoint: its routes, keys, limits and streams."""

import asyncio
import hashlib
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from worldloop.endpoint.calls import Api, Fields, Reader, Refusal
from worldloop.endpoint.chat_completions import ChatCompletions
from worldloop.endpoint.messages import Messages
from worldloop.endpoint.responses import Responses
from worldloop.endpoint.session import EpisodeSession, Pending, Session, settled_text
from worldloop.http_server import Scope, keys_in, running
from worldloop.lazy import import_extra
from worldloop.records.skips import Unusable
from worldloop.records.values import parse

MAX_REQUEST_BYTES = 32 * 2**20

_APIS: Mapping[str, type[Api]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_POLL_SECONDS = 0.05
_KEEP_ALIVE_SECONDS = 10.0
_QUIET_SECONDS, _GATHER_SECONDS = 0.1, 1.0
_UNKNOWN_KEY = "This key belongs to no running episode. Use the one in OPENAI_API_KEY or ANTHROPIC_API_KEY."


def error_response(scope: Scope, refusal: Refusal) -> Any:
    """In the form of the API that was called. The SDKs are told to try again only where that may help."""
    is_anthropic = "/messages" in scope["path"] or any(name == b"anthropic-version" for name, _ in scope["headers"])
    body, headers = (Messages if is_anthropic else Api).error(refusal), {"x-should-retry": "false"}
    responses = import_extra("starlette.responses", "program")
    return responses.JSONResponse(body, refusal.status, None if refusal.status == 429 else headers)


@dataclass
class Application:
    """The ASGI application. `session_of` finds a request's session, or refuses it."""

    session_of: Callable[[Scope], Any]
    model_name: str = "worldloop"
    max_request_bytes: int = MAX_REQUEST_BYTES
    max_calls: float = float("inf")
    _calls: int = 0

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        requests = import_extra("starlette.requests", "program")
        self._calls += 1
        with ExitStack() as stack, suppress(requests.ClientDisconnect):
            stack.callback(self._leave)
            try:
                response = await self._respond(requests.Request(scope, receive), stack)
            except Refusal as refusal:
                response = error_response(scope, refusal)
            await response(scope, receive, send)

    def _leave(self) -> None:
        self._calls -= 1

    async def _respond(self, request: Any, stack: ExitStack) -> Any:
        responses, path = import_extra("starlette.responses", "program"), request.scope["path"]
        await self.session_of(request.scope)
        if (request.method, path) == ("GET", "/v1/models"):
            model = {"id": self.model_name, "object": "model", "type": "model", "created": 0, "owned_by": "worldloop"}
            return responses.JSONResponse({"object": "list", "data": [model], "has_more": False})
        if request.method != "POST" or path not in _APIS:
            raise Refusal(f"There is no {request.method} {path:.80}; this endpoint has POST {', '.join(_APIS)}.", 404)
        if self._calls > self.max_calls:
            raise Refusal(f"The server answers {self.max_calls} calls at once.", 429)
        content = await self._content(request)
        session: Session = await self.session_of(request.scope)  # Its episode may have ended meanwhile.
        # OpenAI's and Anthropic's SDKs count their tries. The same body with no count is a call of its own.
        token, digest = request.headers.get("idempotency-key"), hashlib.sha256(content).digest()
        is_retry = token or request.headers.get("x-stainless-retry-count", "0") != "0"
        name = (path, digest, token)
        earlier = session.earlier(name) if is_retry else None
        identity = earlier.identity if earlier else secrets.token_hex(12)
        api = _APIS[path](_fields_of(content), Reader(session.images), session.stored, identity)
        pending = earlier or session.begin(api.call, name, identity)
        stack.callback(session.abandon, pending)
        stack.callback((left := asyncio.create_task(request.receive())).cancel)
        # A stream begins with its first text, so that a prompt which is refused gets a status of its own.
        while not pending.answers.done() and not (api.call.stream and pending.written()):
            seconds = _POLL_SECONDS if api.call.stream else None
            await asyncio.wait([pending.answers, left], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if left.done():
                raise Refusal("The client has left.", 499)
        left.cancel()
        if not api.call.stream:
            return responses.Response(json.dumps(api.write(_answers_of(pending))), media_type="application/json")
        if pending.answers.done():
            _answers_of(pending)
        return responses.StreamingResponse(_events(api, pending), media_type="text/event-stream")

    async def _content(self, request: Any) -> bytes:
        content, limit = bytearray(), self.max_request_bytes
        too_large = Refusal(f"The request has more than {limit:,} bytes.", 413, code="request_too_large")
        async for chunk in request.stream():
            content += chunk
            if len(content) > limit:
                raise too_large
        return bytes(content)


def _fields_of(content: bytes) -> Fields:
    try:
        body = parse(content.decode())
    except (Unusable, UnicodeError) as error:
        raise Refusal(f"The request cannot be read: it is {getattr(error, 'reason', '')}.") from None
    if not isinstance(body, dict):
        raise Refusal("The request must be a JSON object.")
    return Fields(body)


def _answers_of(pending: Pending) -> Any:
    if pending.answers.cancelled():
        raise Refusal("The episode has ended.", 401, code="invalid_api_key")
    return pending.answers.result()


async def _events(api: Api, pending: Pending) -> AsyncIterator[str]:
    yield "".join(api.opening())
    sent, last = 0, time.monotonic()
    while not pending.answers.done():
        if piece := settled_text(pending.written(), api.call)[sent:]:
            yield "".join(api.text(piece, not sent))
            sent, last = sent + len(piece), time.monotonic()
        elif time.monotonic() - last > _KEEP_ALIVE_SECONDS:
            yield ": waiting\n\n"
            last = time.monotonic()
        await asyncio.wait([pending.answers], timeout=_POLL_SECONDS)
    try:
        answers = _answers_of(pending)
    except Refusal as refusal:
        yield api.failure(refusal)
        return
    rest = answers[0].text[sent:]
    yield "".join([*(api.text(rest, not sent) if rest else ()), *api.closing(answers)])


class Endpoint:
    """The endpoint for programs. It listens on loopback, and takes only the keys of running episodes.

    A sandbox has no network, and reaches it through the Unix socket `socket_file`.
    """

    def __init__(self, port: int, socket_file: Path) -> None:
        self.port, self.socket_file = port, socket_file
        self._sessions: dict[str, EpisodeSession] = {}
        self._silent: set[str] = set()
        self._last_arrival = 0.0

    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator["Endpoint"]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="worldloop-")))
            listeners: Sequence[socket.socket] = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))),
                stack.enter_context(socket.create_server(str(folder / "endpoint"), family=socket.AF_UNIX)),
            ]
            folder.chmod(0o711)  # Root runs a sandbox as another user.
            (folder / "endpoint").chmod(0o666)
            endpoint = cls(listeners[0].getsockname()[1], folder / "endpoint")
            # A connection is never closed for being idle, since its next request may wait while the model computes.
            settings = {"timeout_keep_alive": 10**7, "ws": "none"}
            async with running(Application(endpoint._session_of), listeners, "program", **settings):
                yield endpoint

    @contextmanager
    def admit(self, session: EpisodeSession) -> Iterator[str]:
        """Gives a key that is valid within the block."""
        self._sessions[key := f"wl-{secrets.token_hex(20)}"] = session
        self._silent.add(key)
        try:
            yield key
        finally:
            del self._sessions[key]
            self._silent.discard(key)

    async def _session_of(self, scope: Scope) -> Session:
        key = next((key for key in keys_in(scope) if key in self._sessions), "")
        if key in self._silent:
            self._silent.remove(key)
            await self._let_others_arrive()
        if key not in self._sessions:
            raise Refusal(_UNKNOWN_KEY, 401, code="invalid_api_key")
        return self._sessions[key]

    async def _let_others_arrive(self) -> None:
        """Holds the first calls of programs that start together, so that they are sampled in one batch."""
        self._last_arrival = began = time.monotonic()
        while self._silent and time.monotonic() < min(self._last_arrival + _QUIET_SECONDS, began + _GATHER_SECONDS):
            await asyncio.sleep(0.002)
