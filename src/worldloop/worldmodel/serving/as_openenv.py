"""The world model as an OpenEnv server: one simulator for each WebSocket."""

import asyncio
import json
import math
import random
import time
import uuid
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from worldloop.errors import RunError, UsageError
from worldloop.lazy import import_extra
from worldloop.plugins import blamed_on
from worldloop.reasoning.tool_calls import to_json
from worldloop.records.skips import Unusable
from worldloop.records.values import as_text, first_fault, parse
from worldloop.worldmodel.simulator import Keep, SimulatedWorld, Simulator

_FIRST_MESSAGE_SECONDS = 1.0  # after which a client that has sent nothing may lose its place to another
_TOO_LONG = "it would make the episode longer than the world model allows; send a shorter one, or a reset"


class Action(BaseModel):
    model_config = ConfigDict(extra="forbid")

    action: str | dict[str, Any] | list[Any] = Field(
        description='A tool is called as {"name": ..., "arguments": {...}}.'
    )
    instruction: str = Field("", description="Words for the world model, on how to treat this turn.")
    metadata: dict[str, Any] = Field(default_factory=dict)


class Reset(BaseModel):
    seed: int | None = Field(None, ge=0, lt=2**63)
    instruction: str = ""


class Seen(BaseModel):
    text: str
    instructions: str = Field("", description="The rules. Only after a reset.")
    tools: list[dict[str, Any]] = Field(default_factory=list, description="Only after a reset.")


class Progress(BaseModel):
    episode_id: str | None = None
    step_count: int = 0


def schemas() -> dict[str, Any]:
    return {
        "action": Action.model_json_schema(),
        "observation": Seen.model_json_schema(),
        "state": Progress.model_json_schema(),
    }


class Sockets:
    def __init__(self, world: SimulatedWorld, max_clients: int, idle_seconds: float, keep: Keep) -> None:
        self._world, self._limit, self._idle_seconds, self._keep = world, max_clients, idle_seconds, keep
        self.clients: dict[asyncio.Timeout, float] = {}
        """When each client connected, or infinity once it has sent a message. Its timeout disconnects it."""

    async def serve(self, socket: Any) -> None:
        await socket.accept()
        with suppress(TimeoutError, import_extra("starlette.websockets", "mcp").WebSocketDisconnect):
            if self._make_room():
                async with asyncio.timeout(None) as place:
                    self.clients[place] = time.monotonic()
                    client = _Client(Simulator(self._world), self._keep)
                    try:
                        await self._converse(socket, client, place)
                    finally:
                        client.end_episode()
                        self.clients.pop(place, None)
            else:
                await socket.send_json(_error("CAPACITY_REACHED", f"the server has its {self._limit} clients"))
        with suppress(Exception):  # The client may have closed it first.
            await socket.close()

    def _make_room(self) -> bool:
        if len(self.clients) >= self._limit:
            oldest = min(self.clients, key=self.clients.__getitem__)
            if time.monotonic() - self.clients[oldest] < _FIRST_MESSAGE_SECONDS:
                return False
            del self.clients[oldest]
            oldest.reschedule(0)
        return True

    async def _converse(self, socket: Any, client: "_Client", place: asyncio.Timeout) -> None:
        while (received := await asyncio.wait_for(socket.receive(), self._idle_seconds))["type"] == "websocket.receive":
            self.clients[place] = math.inf
            if (answer := await client.answer(received.get("text") or "")) is None:
                return
            await socket.send_text(to_json(answer))


class _Client:
    def __init__(self, simulator: Simulator, keep: Keep) -> None:
        self._simulator, self._progress, self._playing, self._keep = simulator, Progress(), False, keep

    def end_episode(self) -> None:
        if self._progress.episode_id:
            self._keep(self._simulator.simulation)
        self._progress, self._playing = Progress(), False

    async def answer(self, text: str) -> dict[str, Any] | None:
        """Returns the reply to one message, or None once the client has closed."""
        try:
            match parse(text):
                case {"type": "reset", **rest}:
                    return await self._reset(Reset.model_validate(rest.get("data") or {}))
                case {"type": "step", **rest}:
                    return await self._step(Action.model_validate(rest.get("data")))
                case {"type": "state"}:
                    return {"type": "state", "data": self._progress.model_dump()}
                case {"type": "close"}:
                    return None
            return _error("UNKNOWN_TYPE", "a message's type is reset, step, state or close")
        except Unusable as problem:
            return _error("INVALID_JSON", f"the message is {problem.reason}")
        except ValidationError as failure:
            faults = json.loads(failure.json(include_url=False, include_input=False))[:10]
            return _error("VALIDATION_ERROR", first_fault(failure), errors=faults)
        except (UsageError, RunError) as error:
            return _error("EXECUTION_ERROR", str(error))

    async def _reset(self, asked: Reset) -> dict[str, Any]:
        simulator, seed = self._simulator, random.getrandbits(31) if asked.seed is None else asked.seed
        self.end_episode()
        first = await simulator.reset(seed, asked.instruction)
        self._progress, self._playing = Progress(episode_id=uuid.uuid4().hex), True
        rules = {"instructions": simulator.instructions, "tools": simulator.tools}
        return _observation({"text": first.text, **{key: value for key, value in rules.items() if value}}, None, False)

    async def _step(self, asked: Action) -> dict[str, Any]:
        if not self._playing:
            raise UsageError("no episode is in play; send a reset")
        simulation = self._simulator.simulation
        before = simulation.trajectory
        with blamed_on("the simulator"):  # which calls the user's rule
            step = await self._simulator.step(as_text(asked.action), asked.instruction)
        if "outgrew_world_model" in step.measures:
            simulation.trajectory = before
            return _error("VALIDATION_ERROR", f"action: {_TOO_LONG}", errors=[{"loc": ["action"], "msg": _TOO_LONG}])
        self._progress.step_count += 1
        self._playing = not step.terminated and self._progress.step_count < self._simulator.max_turns
        return _observation(
            {"text": step.observation.text}, step.reward, not self._playing, **step.info, success=step.success
        )


def _observation(seen: dict[str, Any], reward: float | None, done: bool, **metadata: Any) -> dict[str, Any]:
    return {"type": "observation", "data": {"observation": seen, "reward": reward, "done": done, "metadata": metadata}}


def _error(code: str, message: str, **more: Any) -> dict[str, Any]:
    return {"type": "error", "data": {"code": code, "message": message, **more}}
