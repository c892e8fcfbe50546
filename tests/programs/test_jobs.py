"""Third-party agents in training, and the commands that take a program: eval, wm record and serve."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest

import worldloop
from tests.programs.clients import Script, roll_out, say, user, write_tasks
from tests.scripted_server import MODEL, ScriptedServer, completion
from worldloop.episode import Call, Reply

AGENTS = str(Path(__file__).with_name("agents_under_test.py"))
LIBRARIES = ["openai", "anthropic", "agents", "smolagents"]
NOISE = f"{__file__}:noise"


def noise(task, output):
    return random.Random(output).random()


def recipe(model, options, /, **more):
    return {
        "model": {"name": str(model)},
        "envs": [{"name": "program", "options": options}],
        "agent": {"max_tokens": 6, "temperature": 1.0},
        "stages": [{"kind": "rl", "steps": 1, "tasks_per_step": 1, "group_size": 2, "lr": 1e-3, "algorithm": "grpo"}],
        "evaluation": {"episodes": 1, "greedy": False, "every": 0, "controls": False, "untrained": False},
    } | more


def train_rows(folder):
    return [row for row in worldloop.Run(folder).metrics if row["kind"] == "train"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_librarys_agent_trains_unchanged(tmp_path, tiny_folder, library):
    options = {
        "command": [sys.executable, AGENTS, library, "{question}"],
        "tasks": write_tasks(tmp_path),
        "score": NOISE,
    }
    model = shutil.copytree(tiny_folder("llama"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))  # for smolagents
    agent = {"max_tokens": 6, "temperature": 1.0, "max_context": 8192}
    worldloop.train(recipe(model, options, agent=agent), tmp_path / "run")
    (row,) = train_rows(tmp_path / "run")
    assert row["errors"] == 0 and row["parity_gap"] < 1e-4 and row["grad_norm"] > 0


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_librarys_tool_call_comes_back_as_the_same_conversation(tmp_path, library):
    last = Reply("", calls=(Call("final_answer", '{"answer": "3"}'),)) if library == "smolagents" else "3"
    model = Script([Reply("", calls=(Call("add", '{"a": 1, "b": 2}'),)), last])
    (episode,) = roll_out(model, tmp_path, [sys.executable, AGENTS, library, "{question}"], score=NOISE)
    assert episode.error is None and episode.last_observation.text.strip() == "3"
    assert [turn.call.parent for turn in episode.turns] == [None, 0]
    assert episode.turns[0].results[0].observation.text.endswith("3")


def adds(request):
    if (last := request["messages"][-1])["role"] == "tool":
        return last["content"]
    number = int(last["content"].split()[2])
    return completion(calls=[("add", {"a": number, "b": number % 2})])


def test_eval_scores_an_api_model_for_ci_and_record_writes_its_tool_calls(tmp_path, cli):
    (tmp_path / "score.py").write_text("def check(task, output):\n    return output.strip() == task['answer']\n")
    command = json.dumps([sys.executable, AGENTS, "openai", "{question}"])
    program = ["--env", "program", "-o", f"command={command}", "-o", f"score={tmp_path}/score.py:check"]
    with ScriptedServer(adds) as server:
        program += ["--model", MODEL, "--base-url", server.url]
        scored = ["eval", *program, "-o", f"test={write_tasks(tmp_path, 2)}", "--json", "--min-score"]
        passed, failed = cli(*scored, 0.5, "--out", tmp_path / "eval"), cli(*scored, 0.51)
        out = tmp_path / "calls.jsonl"
        recorded = cli("wm", "record", *program, "-o", f"tasks={write_tasks(tmp_path)}", "--episodes", 2, "--out", out)
    assert (passed[0], failed[0], recorded[0]) == (0, 3, 0) and json.loads(failed[1])["success_rate"] == 0.5
    for trajectory in (json.loads(line) for line in out.read_text().splitlines()):
        (turn,) = trajectory["turns"]
        assert int(turn["observation"]) == sum(json.loads(turn["action"])["arguments"].values())
        assert [tool["name"] for tool in trajectory["tools"]] == ["add"]


async def once(client, task):
    return (await say(client, [user(task["question"])]))[-1]["content"]


def test_one_call_of_a_judge_ranks_each_group(tmp_path, tiny_folder):
    def by_text(request):
        data = json.loads(request["messages"][-1]["content"])
        order = sorted(data.get("episodes", ()), key=lambda episode: episode["turns"][0]["reply"])
        scores = {episode["name"]: 5 * place for place, episode in enumerate(order)} or {"quality": 1}
        return f"<final_evaluation>{json.dumps({'scores': scores})}</final_evaluation>"

    options = {"function": once, "tasks": write_tasks(tmp_path), "score": "none"}
    stages = [{"kind": "rl", "steps": 1, "tasks_per_step": 2, "group_size": 3, "lr": 1e-3, "algorithm": "grpo"}]
    with ScriptedServer(by_text) as server:
        rewards = {"judge_weight": 1.0, "judge": {"name": MODEL, "base_url": server.url, "ranks": True}}
        worldloop.train(recipe(tiny_folder("llama"), options, rewards=rewards, stages=stages), tmp_path / "run")
    assert sum('"episodes"' in request["messages"][-1]["content"] for request in server.requests) == 2
    stored = [json.loads(line) for line in (tmp_path / "run/episodes/step-000001-train.jsonl").read_text().splitlines()]
    group = sorted((one["turns"][0] for one in stored if one["group"] == 0), key=lambda turn: turn["reply"])
    assert [turn["rewards"]["model"] for turn in group] == [0, 0.5, 1]


def test_a_served_run_replies_as_eval_does_and_only_to_its_token(tmp_path):
    options = {"function": once, "tasks": write_tasks(tmp_path), "score": NOISE}
    worldloop.train(
        recipe("", options, model={"name": "nano", "nano": {"width": 32, "layers": 1}}), run := tmp_path / "run"
    )
    greedy = {"options": options, "episodes": 1, "agent": {"temperature": 0}}
    result = worldloop.evaluate("program", run, **greedy)
    assert result.controls["constant"]["policy"] == "always I do not know."
    (turn,), token = result.episodes[0].turns, "a-token-of-some-length"
    command, variables = [sys.executable, "-m", "worldloop", "serve", run, "--port", "0"], {"WORLDLOOP_TOKEN": token}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | variables) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("ANTHROPIC")).strip().partition("=")[2]
            asked = {"model": "m", "messages": [user(turn.observation.text)], "extra_body": {"temperature": 0}}
            chat = openai.OpenAI(base_url=f"{url}/v1", api_key=token).chat.completions.create(**asked)
            message = anthropic.Anthropic(base_url=url, api_key=token).messages.create(**asked, max_tokens=6)
            assert chat.choices[0].message.content == message.content[0].text == turn.reply.text
            whole = openai.OpenAI(base_url=f"{url}/v1", api_key=token).responses.create(model="m", input="Go.")
            assert whole.status == "completed"
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                anthropic.Anthropic(base_url=url, api_key="other").messages.create(**asked, max_tokens=6)
        finally:
            server.stderr.close()  # as `| head` would
            server.send_signal(signal.SIGINT)
            server.wait(60)


def test_serve_needs_a_token_beyond_loopback(cli, monkeypatch):
    monkeypatch.delenv("WORLDLOOP_TOKEN", raising=False)
    code, _, message = cli("serve", "any/model", "--host", "0.0.0.0")
    assert code == 2 and "needs a token" in message
