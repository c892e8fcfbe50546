"""Tools as an MCP server, through the official SDK."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from worldloop.envs.tools.calls import ToolCall
from worldloop.lazy import import_extra
from worldloop.reasoning.tool_calls import Tools

Session = TypeVar("Session")


def tool_server(
    name: str,
    tools: Tools,
    open_session: Callable[[], AbstractAsyncContextManager[Session]],
    call: Callable[[Session, ToolCall, Any], Awaitable[tuple[str, bool] | tuple[str, bool, str | None]]],
) -> Any:
    """Returns an MCP server with a session for each client.

    `call` returns text, whether it is an error, and perhaps where it comes from.
    """
    quieten_sdk()
    server = import_extra("mcp.server.lowlevel", "mcp").Server(name, lifespan=lambda _: open_session())
    listed = listed_tools(tools)

    async def list_tools() -> list[Any]:
        return listed

    async def call_tool(name: str, arguments: dict[str, Any]) -> Any:
        context = server.request_context
        return tool_result(*await call(context.lifespan_context, ToolCall(name, arguments), context))

    server.list_tools()(list_tools)
    server.call_tool(validate_input=False)(call_tool)
    return server


def tool_result(text: str, failed: bool, source: str | None = None) -> Any:
    types, meta = import_extra("mcp.types", "mcp"), {"source": source} if source else None
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], isError=failed, _meta=meta)


def listed_tools(tools: Tools) -> list[Any]:
    return [
        import_extra("mcp.types", "mcp").Tool(
            name=tool["name"],
            description=tool.get("description"),
            inputSchema={"type": "object", **(tool.get("parameters") or {})},
        )
        for tool in tools
    ]


def quieten_sdk() -> None:
    """Stops the SDK from logging a traceback whenever a peer hangs up. What matters is raised instead."""
    logging.getLogger("mcp").setLevel(logging.CRITICAL)


async def serve_stdio(server: Any) -> None:
    async with import_extra("mcp.server.stdio", "mcp").stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())
