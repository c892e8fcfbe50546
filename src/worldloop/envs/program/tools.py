"""Gives each episode of a program the tools of another environment, such as a simulator, over MCP."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from worldloop.envs.pool import EnvHandle
from worldloop.envs.tools.calls import ToolCall, error_text, respond_with
from worldloop.envs.tools.mcp.serving import listed_tools, quieten_sdk, tool_result
from worldloop.episode import Observation, Step
from worldloop.errors import EnvError, RunError
from worldloop.http_server import address_of, running
from worldloop.lazy import import_extra
from worldloop.reasoning.tool_calls import RESPOND, Tools, flat_tools
from worldloop.records.values import find, unpacked
from worldloop.text import prompt

_MAX_REQUEST_BYTES = 2**20
_TEXT = {"type": "object", "properties": {"content": {"type": "string"}}, "required": ["content"]}


@dataclass
class ToolSession:
    """One episode of the environment. With a `user`, the program talks to that by one more tool."""

    handle: EnvHandle
    has_user: bool
    steps: list[Step] = field(default_factory=list)
    failure: Exception | None = None
    _one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def tools(self) -> Tools:
        asking = {"name": "ask_user", "description": prompt("envs", "ask_user"), "parameters": _TEXT}
        return [*flat_tools(self.handle.env.tools), *[asking] * self.has_user]

    @property
    def is_over(self) -> bool:
        return any(step.terminated or step.truncated for step in self.steps[-1:])

    async def call(self, call: ToolCall) -> Step:
        if call.name == RESPOND or not any(tool["name"] == call.name for tool in self.tools):
            return Step(Observation(error_text(f"unknown tool {call.name[:60]}")), valid=False)
        return await self._play(replace(call, name=RESPOND) if self.has_user and call.name == "ask_user" else call)

    async def finish(self, output: str) -> Step:
        """Gives the program's output as the final answer, and returns the sum of the episode as one step."""
        for _ in range(self.handle.max_turns):  # A user may ask more, and the program can only repeat itself.
            if self.is_over or self.failure:
                break
            await self._play(respond_with(output.strip()))
        if self.failure:
            raise self.failure
        names = dict.fromkeys(name for step in self.steps for name in step.measures)
        measures = {name: fmean(step.measures[name] for step in self.steps if name in step.measures) for name in names}
        reward, success = sum(step.reward for step in self.steps), any(step.success for step in self.steps)
        return Step(Observation(output), reward, terminated=True, success=success, measures=measures)

    async def _play(self, call: ToolCall) -> Step:
        async with self._one_at_a_time:
            if not (self.is_over or self.failure):
                try:
                    self.steps.append(await self.handle.step(call.action))
                    return self.steps[-1]
                except (EnvError, RunError) as error:
                    self.failure = error
        return Step(Observation(error_text("the episode is over")), valid=False)


class ToolServer:
    """An MCP server on loopback. Each running episode has a secret address, and there are no others."""

    def __init__(self, address: str) -> None:
        self._address, self._sessions = address, dict[str, ToolSession]()

    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator["ToolServer"]:
        responses = import_extra("starlette.responses", "mcp")
        server = import_extra("mcp.server.lowlevel", "mcp").Server("worldloop")
        quieten_sdk()

        async def list_tools() -> list[Any]:
            return listed_tools(server.request_context.request.scope["tool_session"].tools)

        async def call_tool(name: str, arguments: dict[str, Any]) -> Any:
            step = await server.request_context.request.scope["tool_session"].call(ToolCall(name, arguments))
            return tool_result(
                step.observation.text,
                not step.valid or bool(find(unpacked(step.observation.text), "error")),
                step.info.get("source"),
            )

        async def application(scope: Any, receive: Any, send: Any) -> None:
            if (session := tools._sessions.get(scope["path"].rstrip("/"))) is None:
                await responses.JSONResponse({"error": "no running episode has this address"}, 404)(
                    scope, receive, send
                )
            else:
                await manager.handle_request(scope | {"tool_session": session}, receive, send)

        server.list_tools()(list_tools)
        server.call_tool(validate_input=False)(call_tool)
        manager = import_extra("mcp.server.streamable_http_manager", "mcp").StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=_MAX_REQUEST_BYTES
        )
        with socket.create_server(("127.0.0.1", 0)) as listener:
            tools, closed = cls(address_of(listener)), asyncio.Event()

            async def serve() -> None:  # The SDK's task group has to be left by the task that entered it.
                async with manager.run(), running(application, [listener], "mcp", timeout_keep_alive=10**7, ws="none"):
                    await closed.wait()

            serving = asyncio.create_task(serve())
            try:
                yield tools
            finally:
                closed.set()
                await serving

    @contextmanager
    def admit(self, session: ToolSession) -> Iterator[str]:
        self._sessions[path := f"/{secrets.token_hex(20)}/mcp"] = session
        try:
            yield self._address + path
        finally:
            del self._sessions[path]
