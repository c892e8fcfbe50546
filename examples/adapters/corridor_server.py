"""A server built with the `openenv` package: `python examples/adapters/corridor_server.py PORT [MAX_SESSIONS]`."""

import random
import sys
from typing import Literal

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.types import EnvironmentMetadata


class Walk(Action):
    direction: Literal["west", "east"]


class Sign(Observation):
    message: str


class Corridor(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def get_metadata(self) -> EnvironmentMetadata:
        return EnvironmentMetadata(name="corridor", description="Follow the signs to the exit. A wrong step loses.")

    def reset(self, seed: int | None = None, length: int = 3) -> Sign:
        self.way = random.Random(seed).choices(["west", "east"], k=length)
        return Sign(message=f"The exit is {self.way[0]}.")

    def step(self, action: Walk) -> Sign:
        if action.direction != self.way.pop(0):
            return Sign(message="You are lost.", done=True, reward=0.0)
        if not self.way:
            return Sign(message="You are out.", done=True, reward=1.0)
        return Sign(message=f"The exit is {self.way[0]}.")

    @property
    def state(self) -> State:
        return State(steps_left=len(self.way))


if __name__ == "__main__":
    app = create_fastapi_app(Corridor, Walk, Sign, max_concurrent_envs=int(sys.argv[2]) if len(sys.argv) > 2 else None)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
