"""The world model as an MCP server. Each session is one simulated episode, which never ends by itself."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from worldloop.envs.tools.calls import Refused, ToolCall, error_text, read_tool_call, tools_named
from worldloop.envs.tools.faults import with_next_page
from worldloop.envs.tools.mcp.serving import tool_server
from worldloop.errors import ContextFull, ModelError, RunError, UsageError
from worldloop.reasoning.tool_calls import RESPOND, Tools, flat_tools
from worldloop.worldmodel.scoring import is_error
from worldloop.worldmodel.simulator import Keep, SimulatedWorld, Simulation

_STARTS_READ = 1000
_TOO_LONG = "this call would make the session longer than the world model allows; open a new one"


@dataclass
class _Session:
    simulation: Simulation | None = None
    one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)


async def _recorded_tools(world: SimulatedWorld) -> Tools:
    """Returns the tools of the first trajectories. There are none where actions are plain text."""
    splits = world.starts.splits if world.settings.data else None
    found: dict[str, Any] = {}
    for seed in sorted(itertools.chain(*splits.values()))[:_STARTS_READ] if splits else [0]:
        for tool in flat_tools((await world.starts.start(seed)).trajectory.tools):
            found.setdefault(tool["name"], tool)
    tools = tuple(found.values())
    return with_next_page(tools) if tools and world.settings.faults is not None else tools


async def mcp_server(world: SimulatedWorld, keep: Keep) -> Any:
    tools = await _recorded_tools(world)
    offered = tools or tools_named("act")

    @asynccontextmanager
    async def open_session() -> AsyncIterator[_Session]:
        try:
            yield (session := _Session())
        finally:
            keep(session.simulation)

    async def begin(context: Any) -> Simulation:
        seed = context.request.query_params.get("seed", "0") if context.request else "0"
        if not (seed.isascii() and seed.isdecimal() and len(seed) < 19):
            raise Refused("the address's seed must be a whole number")
        start = await world.starts.start(int(seed))
        return Simulation(world, replace(start, trajectory=replace(start.trajectory, tools=tuple(tools))), int(seed))

    async def handle(session: _Session, call: ToolCall, context: Any) -> tuple[str, bool, str | None]:
        try:
            if call.name == RESPOND:
                raise Refused(f"unknown tool {RESPOND}")
            read_tool_call(call.action, offered)
            if not isinstance(instruction := getattr(context.meta, "instruction", None) or "", str):
                raise Refused("the instruction must be text")
            async with session.one_at_a_time:
                simulation = session.simulation = session.simulation or await begin(context)
                if len(simulation.trajectory.turns) == world.settings.max_steps:
                    raise ContextFull
                turn = await simulation.play(call.action if tools else call.arguments["action"], instruction)
        except ContextFull:
            return error_text(_TOO_LONG), True, None
        except (Refused, ModelError, UsageError, RunError) as error:
            return error_text(error), True, None
        return turn.observation, turn.status == "invalid" or is_error(turn.observation), turn.source

    return tool_server("worldloop", offered, open_session, handle)
