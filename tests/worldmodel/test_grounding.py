"""Replay and retrieval from logs: in a simulator, in training, in a benchmark, and for a program."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner
from agents.mcp import MCPServerStreamableHttp
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

import worldloop
from tests.scripted_server import MODEL, ScriptedServer, completion
from tests.worldmodel.test_serving import serving
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.errors import EnvError
from worldloop.worldmodel import Trajectory, Transition, read_trajectories, write_trajectories
from worldloop.worldmodel.benchmark.rows import read_benchmark, write_rows
from worldloop.worldmodel.grounding import CHARACTERS_PER_TOKEN, LoggedTurns
from worldloop.worldmodel.settings import Style

TOOLS = tuple({"name": name, "parameters": {"type": "object"}} for name in ("get_order", "get_user", "cancel", "peek"))


def call(name, /, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def turn(name, result, /, **arguments):
    return Transition(call(name, **arguments), json.dumps(result))


def run(name, *turns, split="train", **more):
    return Trajectory(name, more.pop("domain", "mcp"), turns, f"Task {name}.", tools=TOOLS, split=split, **more)


OPEN, CANCELLED = (turn("get_order", {"id": "A7001", "state": state}, id="A7001") for state in ("open", "cancelled"))
OTHER = turn("get_order", {"id": "B8002", "state": "open"}, id="B8002")
USER = turn("get_user", {"name": "ann", "orders": ["A7001"]}, name="ann")
CANCEL = turn("cancel", {"refund": 5}, id="A7001")
SECRET = turn("get_order", {"id": "C9003", "state": "held out"}, id="C9003")
RUNS = [
    run("one", OPEN, OTHER, USER),
    run("two", CANCEL, CANCELLED, OTHER),
    run("three", SECRET, split="validation"),
    run("four", OPEN, SECRET, turn("cancel", {"refund": 9}, id="B8002"), split="test"),
]


@pytest.fixture
def data(tmp_path):
    write_trajectories(path := tmp_path / "logs.jsonl", RUNS)
    return str(path)


@pytest.mark.parametrize(
    ("before", "asked", "answer"),
    [
        ((), OPEN, OPEN),
        ((CANCEL,), OPEN, CANCELLED),
        ((CANCEL,), OTHER, OTHER),
        ((CANCEL,), USER, None),  # Her record names the order.
        ((CANCEL,), CANCEL, None),
        ((turn("cancel", {"error": "too late"}, id="A7001"),), OPEN, OPEN),
        ((turn("cancel", {}, id="B8002"),), OTHER, None),
        ((turn("peek", {}),), OTHER, None),  # Nothing says what it leaves alone.
        ((USER,), OPEN, OPEN),
        ((), SECRET, None),
    ],
)
def test_a_call_is_replayed_unless_a_write_may_have_changed_its_answer(data, before, asked, answer):
    found = LoggedTurns.of_file(data).replay(run("new", *before), asked.action)
    assert (found and found.observation) == (answer and answer.observation)


def test_read_only_tools_other_spellings_and_other_worlds(data):
    logs = LoggedTurns.of_file(data, ["peek"])
    assert logs.replay(run("new", turn("peek", {})), '{"arguments":{"id":"B8002"},"name":"get_order"}')
    assert not logs.replay(run("new", initial_state="another shop"), OTHER.action)
    shell = LoggedTurns.of([run("one", Transition("ls", "a.txt"), domain="swe")])
    assert shell.replay(run("one", domain="swe"), "ls") and not shell.replay(run("two", domain="swe"), "ls")
    assert not shell.replay(run("one", Transition("touch b", "Error"), domain="swe"), "ls")


def test_the_context_has_the_same_ids_last_and_keeps_to_its_budget():
    long = turn("get_order", {"id": "D1004", "notes": "x" * 9000}, id="D1004")
    logs = LoggedTurns.of([*RUNS[:2], run("five", long)])
    context = [one.observation for one in logs.context(call("cancel", id="B8002"), 500)]
    assert context[-1] == CANCEL.observation and OTHER.observation in context and USER.observation not in context
    assert CANCELLED not in logs.context(OPEN.action, 500, without_task="Task two.")
    assert logs.context(long.action, 500)[-1].observation.endswith("[the rest is left out]")
    for tokens in range(0, 4000, 37):
        size = sum(len(one.action + one.observation) for one in logs.context(long.action, tokens))
        assert size <= tokens * CHARACTERS_PER_TOKEN


def steps_in(options, *actions, env="simulator", seed=0):
    async def play():
        async with EnvPool() as pool, pool.borrow(EnvSpec(env, options)) as handle:
            return await handle.reset(seed), [await handle.step(action) for action in actions]

    return asyncio.run(play())


RULE = f"{__file__}:has_cancelled"


def has_cancelled(trajectory):
    return (
        float(CANCEL.action in [one.action for one in trajectory.turns])
        if "respond" in trajectory.turns[-1].action
        else None
    )


def test_a_simulator_replays_what_it_can_and_grounds_the_rest(data):
    with ScriptedServer(lambda _: "<predicted_observation>made up</predicted_observation>") as server:
        options = {"data": data, "rule": RULE, "model": {"name": MODEL, "base_url": server.url}}
        _, steps = steps_in(options, OPEN.action, SECRET.action)
        _, (instructed,) = steps_in(options | {"instruction": "Fail.", "grounding": 0}, OPEN.action)
    found = [(step.observation.text, step.info["source"], step.measures["replayed"]) for step in (*steps, instructed)]
    assert found == [(OPEN.observation, "replayed", 1), ("made up", "predicted", 0), ("made up", "predicted", 0)]
    grounded, bare = ([one["content"] for one in request["messages"]] for request in server.requests)
    logged = grounded.index(f"<predicted_observation>\n{OTHER.observation}\n</predicted_observation>")
    assert grounded[logged - 1].startswith("### Logged in another run") and OTHER.action in grounded[logged - 1]
    assert "held out" not in json.dumps(server.requests) and "logged" not in "".join(bare).lower()


def test_training_shows_the_same_context_without_the_runs_own_task(data):
    options = {"data": data, "grounding": 500, "turns": "all", "without": ["short", "unchanged"]}

    async def history():
        async with EnvPool() as pool, pool.borrow(EnvSpec("next_observation", options)) as handle:
            await handle.reset(0)
            return "".join(message.content.text for message in handle.env.history)

    seen = asyncio.run(history())
    assert CANCELLED.observation in seen and OPEN.observation not in seen


def test_a_benchmarks_file_keeps_the_logged_turns_of_each_row(data, tmp_path):
    rows = read_benchmark([Path(data)], Style(grounding=500), 5).rows
    write_rows(tmp_path / "rows.jsonl", rows)
    again = read_benchmark([tmp_path / "rows.jsonl"], Style(), 5).rows
    assert all(row.question.examples for row in rows)
    assert [row.question.messages for row in again] == [row.question.messages for row in rows]


def test_a_served_replay_says_what_it_does_not_know_and_keeps_its_sessions(data, tmp_path):
    async def ask(address):
        async with streamable_http_client(f"{address}/mcp") as (*streams, _), ClientSession(*streams) as session:
            await session.initialize()
            return [await session.call_tool("get_order", {"id": name}) for name in ("A7001", "C9003")]

    with serving("--model", "replay", "-o", f"data={data}", "--record", tmp_path / "kept.jsonl") as address:
        known, unknown = asyncio.run(ask(address))
    assert (known.content[0].text, known.meta, known.isError) == (OPEN.observation, {"source": "replayed"}, False)
    assert unknown.isError and "the logs have no answer" in unknown.content[0].text
    (kept,) = read_trajectories(tmp_path / "kept.jsonl")
    assert [one.source for one in kept.turns] == ["replayed", "unknown"]


def test_one_command_says_how_far_to_trust_each_tool(data, tmp_path, cli):
    with ScriptedServer(lambda _: f"<predicted_observation>{SECRET.observation}</predicted_observation>") as server:
        code, printed, _ = cli(
            "wm", "trust", data, "--out", tmp_path / "a", "--model", MODEL, "--base-url", server.url, "--json"
        )
    tools = {
        name: {k: v["mean"] for k, v in tool["measures"].items()} for name, tool in json.loads(printed)["tools"].items()
    }
    right = {"new_call_exact": 1, "simulator_exact": 1, "own_history_exact": 1}
    assert code == 0 and tools["get_order"] == {"replay_coverage": 0.5, "nearest_turn_baseline": 0.5, **right}
    assert set(tools["cancel"].values()) == {0} and "Logged in" in server.requests[0]["messages"][-3]["content"]
    code, printed, _ = cli("wm", "trust", data, "--out", tmp_path / "b")
    assert code == 0 and ["all", "3", "0.33", "0.00", "0.33", "-", "0.33"] in [
        line.split() for line in printed.splitlines()
    ]


async def mcp_agent(client, task):
    async with MCPServerStreamableHttp({"url": task["mcp_url"]}) as tools:
        settings = RunConfig(model=OpenAIChatCompletionsModel("m", client), tracing_disabled=True)
        return (await Runner.run(Agent("Clerk", mcp_servers=[tools]), task["task"], run_config=settings)).final_output


def cancels_for(task):
    def script(request):
        last = request["messages"][-1]
        return completion(calls=[("cancel", {"id": "A7001"})]) if last["content"] == task else "Done."

    return script


def test_each_episode_of_a_program_has_a_simulator_of_its_own(data):
    options = {"function": mcp_agent, "simulator": {"model": "replay", "data": data, "rule": RULE}}
    with ScriptedServer(cancels_for("Task two.")) as server:
        result = worldloop.evaluate("program", MODEL, base_url=server.url, options=options, split="train", samples=2)
    assert {(one.turns[0].observation.text, one.success) for one in result.episodes} == {
        ("Task one.", False),
        ("Task two.", True),
    }
    assert result.scores.measures["replayed"].mean == 1 and result.scores.errors == 0


def test_a_call_that_the_logs_do_not_know_is_an_error_over_mcp(data):
    results = []

    async def agent(client, task):
        async with MCPServerStreamableHttp({"url": task["mcp_url"]}) as tools:
            results.append(await tools.call_tool("cancel", {"id": "Z9999"}))
        await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Done?"}])

    options = {"function": agent, "simulator": {"model": "replay", "data": data, "rule": RULE}}
    worldloop.evaluate("program", "random", options=options, split="train", episodes=1, controls=False)
    assert [(result.isError, result.meta["source"]) for result in results] == [(True, "unknown")]


def test_a_command_gets_a_real_environments_tools_and_its_verdict(tmp_path):
    code = """
import json, os, sys, urllib.request
def post(url, body, **headers):
    headers |= {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    return json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)))
tools = post(os.environ["WORLDLOOP_MCP_URL"], dict(jsonrpc="2.0", id=1, method="tools/list"))["result"]["tools"]
asked = dict(messages=[dict(role="user", content=sys.argv[1])])
post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", asked, Authorization="Bearer " + os.environ["OPENAI_API_KEY"])
print(*[tool["name"] for tool in tools])
"""
    options = {"command": [sys.executable, "-c", code, "{task}"], "env": "mcp"}
    (episode,) = worldloop.evaluate("program", "random", options=options, episodes=1).episodes
    assert "get_item" in episode.last_observation.text and not episode.success and episode.error is None


def test_a_program_meets_the_simulators_faults_and_can_ask_its_user(data):
    def agent(request):
        said = [message for message in request["messages"] if message["role"] == "tool"]
        calls = [("ask_user", {"content": "Which order?"}), ("cancel", {"id": "A7001"})][len(said) : len(said) + 1]
        return completion(calls=calls) if calls else " ".join(json.dumps(message["content"]) for message in said)

    def world_or_user(request):
        last = request["messages"][-1]["content"]
        if "Simulation Instruction" in last:
            return "It is down."
        return "<done>" if "It is down." in last else "The first one."

    with ScriptedServer(agent) as server, ScriptedServer(world_or_user) as others:
        model = {"name": MODEL, "base_url": others.url}
        simulator = {"model": model, "data": data, "rule": RULE, "faults": {"error": 1.0}}
        options = {
            "function": mcp_agent,
            "env": "simulated_user",
            "env_options": {"user": model, "env_options": simulator},
        }
        (episode,) = worldloop.evaluate("program", MODEL, base_url=server.url, options=options, episodes=1).episodes
    assert "The first one." in episode.last_observation.text and "It is down." in episode.last_observation.text
    assert episode.success and "temporarily unavailable" in others.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rule": RULE, "faults": {"error": 0.001}}, "cannot follow an instruction or show a fault"),
        ({"rule": "worldloop.worldmodel.rules:stockroom"}, "needs its environment's checks"),
    ],
)
def test_what_a_replay_cannot_do_is_refused_by_name(data, options, cause):
    with pytest.raises(EnvError, match=cause):
        steps_in({"model": "replay", "data": data} | options, OPEN.action)


def test_calls_that_the_logs_lack_get_one_warning(data, caplog):
    steps_in({"model": "replay", "data": data, "rule": RULE}, OPEN.action, SECRET.action, SECRET.action)
    assert caplog.text.count("the logs do not answer") == 1
