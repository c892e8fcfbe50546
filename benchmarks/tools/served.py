"""Calls `wm serve` with the official MCP and OpenEnv clients.

python -m benchmarks tools.served runs/wm-mcp
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from openenv.core import GenericEnvClient

from worldloop.envs.tools.mcp.tasks import NAMES, PLACES, errand, ids_in
from worldloop.records.values import unpacked
from worldloop.rollout.scores import wilson_interval
from worldloop.runs.folder import RunFolder
from worldloop.worldmodel import read_trajectories

CLIENTS = 32
MISSING = {"error": "no such item"}


@contextmanager
def serving(run: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "worldloop", "wm", "serve", "--model", str(run), "--port", "0", "-o", "env=mcp"]
    with subprocess.Popen([*command, "-o", "faults={}"], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line.split()[1] for line in server.stderr if line.startswith("OpenEnv: "))
        finally:
            server.terminate()


def new_items(trial: int, ids: list[int], count: int) -> list[dict]:
    """With ids that the trial's first state does not have."""
    generator, state = random.Random(trial), errand(trial).state
    free = generator.sample([id for id in ids if str(id) not in state], count)
    return [{"id": id, "name": generator.choice(NAMES), "place": generator.choice(PLACES)} for id in free]


async def over_mcp(address: str, trial: int, ids: list[int]) -> dict[str, bool]:
    first, second, never = new_items(trial, ids, 3)
    async with (
        streamable_http_client(f"{address}/mcp?seed={trial}") as (read, write, _),
        ClientSession(read, write) as session,
    ):
        await session.initialize()

        async def call(tool: str, **arguments: object) -> object:
            return unpacked((await session.call_tool(tool, arguments)).content[0].text)

        created = await call("add_item", **first)
        await call("add_item", **second)
        await call("list_items", place=random.Random(trial).choice(PLACES))
        later, unknown = await call("get_item", id=first["id"]), await call("get_item", id=never["id"])
        await call("remove_items", ids=[second["id"]])
        return {
            "`add_item` gives the new record": created == first,
            "**Three calls later, `get_item` gives it exactly**": later == first,
            "An id that was never added is an error": unknown == MISSING,
            "A record that was removed is an error": await call("get_item", id=second["id"]) == MISSING,
        }


async def over_openenv(address: str, item: dict) -> list[str]:
    seen = []
    async with GenericEnvClient(base_url=address) as client:
        await client.reset(seed=0)
        for name, given in [
            ("add_item", item),
            ("get_item", {"id": item["id"]}),
            ("list_items", {"place": item["place"]}),
        ]:
            try:
                step = await client.step({"action": json.dumps({"name": name, "arguments": given})})
            except RuntimeError as error:  # such as a prediction that never ends
                return [*seen, str(error)]
            seen.append(step.observation["text"])
    return seen


async def main(address: str, ids: list[int], trials: int) -> None:
    # Every client starts in the same state, and adds another record. Greedy replies must be those that it gets alone.
    items = new_items(0, ids, CLIENTS)
    together = await asyncio.gather(*(over_openenv(address, item) for item in items))
    print("OpenEnv, batches:", httpx2.get(f"{address}/stats").json())
    alone = [await over_openenv(address, item) for item in items]
    print(
        f"OpenEnv: {sum(one == other for one, other in zip(together, alone, strict=True))} of {CLIENTS} play as alone"
    )

    returned = sum(seen[1:2] == [json.dumps(item)] for seen, item in zip(together, items, strict=True))
    failed = sum("Server error" in seen[-1] for seen in together)
    print(f"OpenEnv: {returned} get their own record back, and {failed} meet a server's error")

    results = []
    for start in range(0, trials, CLIENTS):
        results += await asyncio.gather(
            *(over_mcp(address, n, ids) for n in range(start, min(start + CLIENTS, trials)))
        )
    for name in results[0]:
        low, high = wilson_interval(held := sum(result[name] for result in results), trials)
        print(f"| {name} | {held / trials:.3f} ({low:.2f} to {high:.2f}) |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--trials", type=int, default=300)
    given = parser.parse_args()
    training = (one for one in read_trajectories(RunFolder(given.run).recording) if one.own_split == "train")
    texts = (text for one in training for turn in one.turns for text in (one.initial_state, turn.action))
    seen = {int(id) for text in texts for id in re.findall(r"\d{3}", text)}
    held_out = [id for id in ids_in("test") if id not in seen]
    print(f"{len(held_out)} of the {len(ids_in('test'))} test ids stand in no training trajectory")
    with serving(given.run) as address:
        asyncio.run(main(address, held_out, given.trials))
