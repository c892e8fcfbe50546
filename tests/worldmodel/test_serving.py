import asyncio
import contextlib
import json
import os
import re
import signal
import socket as sockets
import subprocess
import sys
from dataclasses import replace

import httpx2
import pytest
import websockets
import websockets.sync.client
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from openenv.core import GenericEnvClient

from tests.envs.tools.playing import call, eventually, jsonl, texts
from tests.scripted_server import MODEL, ScriptedServer
from worldloop import UsageError, evaluate
from worldloop.episode import Reply
from worldloop.errors import ContextFull
from worldloop.recipes.sources import ModelSource
from worldloop.worldmodel import RecordSettings, ServeSettings, record, serve
from worldloop.worldmodel.serving.as_openenv import _Client
from worldloop.worldmodel.settings import SimulatorSettings
from worldloop.worldmodel.simulator import Simulator, open_world

TOKEN = "0123456789abcdef"
SERVE = [sys.executable, "-m", "worldloop", "wm", "serve"]


def recalls(request):
    """A world model that says every id that it has been shown in an action, and any instruction of the last turn."""
    prompts = [message["content"] for message in request["messages"] if message["role"] == "user"]
    told = re.findall(r"Instruction:\*\* (.*)", prompts[-1])
    return json.dumps(
        {"ids": [int(id) for prompt in prompts for id in re.findall(r'"id": (\d+)', prompt)], "told": told}
    )


@contextlib.contextmanager
def serving(*arguments, **variables):
    command = [*SERVE, "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | variables) as server:
        try:
            yield next(line.split()[1] for line in server.stderr if line.startswith("OpenEnv: "))
        finally:
            server.send_signal(signal.SIGINT)
            said = server.stderr.read()
    assert server.returncode == 130 and "Traceback" not in said, said


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The arguments that name a scripted world model and its recording."""
    record(RecordSettings(env="mcp", episodes=3), data := tmp_path_factory.mktemp("wm") / "mcp.jsonl")
    with ScriptedServer(recalls) as model:
        yield ["--model", MODEL, "--base-url", model.url, "-o", f"data={data}"]


@pytest.fixture(scope="module")
def address(world):
    with serving(*world, "--max-clients", 32, "--max-request-bytes", 5000) as address:
        yield address


@contextlib.asynccontextmanager
async def mcp_session(address):
    async with streamable_http_client(f"{address}/mcp") as (read, write, _), ClientSession(read, write) as session:
        await session.initialize()
        yield session


def test_mcp_clients_get_the_recorded_tools_and_each_its_own_state(address):
    async def client(id):
        async with mcp_session(address) as session:
            tools = [tool.name for tool in (await session.list_tools()).tools]
            await session.call_tool("add_item", {"id": id, "name": "cup", "place": "hall"})
            refused = await session.call_tool("get_item", {"id": "all"})
            listed = await session.call_tool("list_items", {}, meta={"instruction": f"Note {id}."})
            return tools, refused.isError, listed.isError, json.loads(listed.content[0].text)

    async def clients():
        return await asyncio.gather(*map(client, range(4)))

    tools = ["add_item", "get_item", "move_item", "list_items", "remove_items"]
    assert asyncio.run(clients()) == [(tools, True, False, {"ids": [id], "told": [f"Note {id}."]}) for id in range(4)]


def test_32_openenv_clients_play_at_once_with_no_state_crossing_and_one_more_is_refused(address):
    async def clients():
        async with contextlib.AsyncExitStack() as opened:
            seated = [await opened.enter_async_context(GenericEnvClient(base_url=address)) for _ in range(32)]
            await asyncio.gather(*(client.reset(seed=0) for client in seated))
            for turn in (100, 200):
                asked = [client.step({"action": call("get_item", id=turn + n)}) for n, client in enumerate(seated)]
                steps = await asyncio.gather(*asked)
            async with websockets.connect(address.replace("http", "ws") + "/ws") as late:
                refusal = json.loads(await late.recv())
            return [json.loads(step.observation["text"])["ids"] for step in steps], refusal["data"]["code"]

    assert asyncio.run(clients()) == ([[100 + n, 200 + n] for n in range(32)], "CAPACITY_REACHED")


def test_bad_messages_get_errors_and_the_session_goes_on(address):
    step = {"type": "step", "data": {"action": 'respond("Done.")'}}
    messages = ["{", "[" * 4000, {"type": "dance"}, step, {"type": "reset", "data": {"seed": "x"}}, {"type": "reset"}]
    messages += [{"type": "step", "data": {"act": 1}}, step, step]

    async def talk():
        async with websockets.connect(address.replace("http", "ws") + "/ws") as socket:
            answers = []
            for message in messages:
                await socket.send(message if isinstance(message, str) else json.dumps(message))
                answers.append(json.loads(await socket.recv())["data"])
            await socket.send("x" * 5001)
            with pytest.raises(websockets.ConnectionClosed, match="1009"):
                await socket.recv()
            return [answer.get("code") or answer["done"] for answer in answers]

    assert asyncio.run(talk()) == [
        *("INVALID_JSON", "INVALID_JSON", "UNKNOWN_TYPE", "EXECUTION_ERROR", "VALIDATION_ERROR", False),
        *("VALIDATION_ERROR", True, "EXECUTION_ERROR"),
    ]


def test_large_requests_and_foreign_pages_are_refused(address):
    assert httpx2.get(f"{address}/health").json() == {"status": "healthy"}
    assert httpx2.post(f"{address}/mcp", content=b"x" * 5001).status_code == 413
    for headers in ({"host": "rebound.test"}, {"origin": "https://page.test"}, {"origin": "null"}):
        assert httpx2.get(f"{address}/health", headers=headers).status_code == 403


def connected(address, start=b""):
    connection = sockets.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
    connection.sendall(start)
    return connection


def test_silent_connections_lose_their_places_to_clients(world):
    def is_admitted():
        with websockets.sync.client.connect(url) as late, contextlib.suppress(websockets.ConnectionClosed):
            late.send('{"type": "state"}')
            return json.loads(late.recv())["type"] == "state"

    with serving(*world, "--max-clients", 2) as address, contextlib.ExitStack() as opened:
        url = address.replace("http", "ws") + "/ws"
        active, silent = (opened.enter_context(websockets.sync.client.connect(url)) for _ in range(2))
        active.send('{"type": "state"}')
        active.recv()
        for _ in range(75):
            opened.enter_context(connected(address))
        assert httpx2.get(f"{address}/health").status_code == 200
        eventually(is_admitted)
        with pytest.raises(websockets.ConnectionClosed):
            silent.recv()
        active.send('{"type": "state"}')
        assert json.loads(active.recv())["type"] == "state"


def test_a_connection_that_sends_no_whole_request_is_closed(world):
    head = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
    with serving(*world, "--idle-seconds", 0.2) as address:
        for start in (b"", head, head + b"\r\n{"):
            with connected(address, start) as connection:
                assert connection.recv(1) == b""


def test_an_action_that_is_too_long_for_the_world_model_is_an_error_and_the_episode_goes_on():
    class Short:
        async def generate(self, request):
            if sum(len(message.content.text) for message in request.messages) > 20_000:
                raise ContextFull
            return Reply("A hall.")

    async def talk(url):
        settings = SimulatorSettings(model=ModelSource(name=MODEL, base_url=url), task="Walk.")
        async with open_world(settings, None) as world:
            client = _Client(Simulator(replace(world, model=Short())), lambda _: None)
            await client.answer('{"type": "reset"}')
            steps = [json.dumps({"type": "step", "data": {"action": action}}) for action in ("go " * 9000, "go")]
            return [(await client.answer(step))["data"] for step in steps]

    with ScriptedServer(recalls) as model:
        refused, played = asyncio.run(talk(model.url))
    assert refused["code"] == "VALIDATION_ERROR" and "send a shorter one" in refused["message"]
    assert (played["observation"], played["done"]) == ({"text": "A hall."}, False)


def test_a_token_is_needed_off_loopback_and_then_on_every_route(world, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="needs a token; set WORLDLOOP_TOKEN"):
        serve(ServeSettings(model=ModelSource(name="none"), options={"task": "a"}, host="0.0.0.0"))
    with serving(*world, WORLDLOOP_TOKEN=TOKEN) as address:
        options = {"url": f"{address}/mcp", "tasks": jsonl(tmp_path / "tasks.jsonl", {"request": "Look."})}
        with pytest.raises(UsageError, match="401"):
            texts("mcp", [], **options)
        with pytest.raises(UsageError, match="wants a token"):
            texts(f"openenv:{address}", [])
        with pytest.raises(websockets.InvalidStatus, match="401"):
            websockets.sync.client.connect(
                address.replace("http", "ws") + "/ws", additional_headers={"Authorization": "Bearer no"}
            )
        monkeypatch.setenv("OPENENV_TOKEN", TOKEN)
        expected = ['{"ids": [5], "told": []}']
        assert texts("mcp", ["get_item(5)"], **options, token_env="OPENENV_TOKEN") == expected
        assert texts(f"openenv:{address}", [call("get_item", id=5)]) == expected


def test_it_speaks_mcp_over_stdio(world, tmp_path):
    task = {
        "request": "Look.",
        "solution": [],
        "checks": [{"name": "get_item", "arguments": {"id": 5}, "contains": "[5]"}],
        "split": "test",
    }
    options = {"command": [*SERVE, *world, "--stdio"], "tasks": jsonl(tmp_path / "tasks.jsonl", task)}
    assert evaluate("mcp", "expert", options=options).scores.success_rate == 1


def test_a_local_models_calls_are_batched_over_clients(tiny_folder):
    ready = asyncio.Barrier(32)

    async def client(address, number):
        async with GenericEnvClient(base_url=address) as own:
            await own.reset(seed=number)  # The seed sets the reply's length, and the lengths set the mean batch.
            await ready.wait()
            with contextlib.suppress(RuntimeError):  # Random weights run on until they are cut off.
                await own.step({"action": f"go {number}"})

    async def clients(address):
        await asyncio.gather(*(client(address, number) for number in range(32)))

    with serving("--model", tiny_folder("llama"), "-o", "task=Play.", "-o", "max_tokens=200") as address:
        asyncio.run(clients(address))
        assert httpx2.get(f"{address}/stats").json()["mean_batch"] > 4  # It is 1 with no batching.
