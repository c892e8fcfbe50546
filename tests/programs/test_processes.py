"""Commands and functions as programs: their tasks, rewards, limits and failures."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import openai
import psutil
import pytest
from PIL import Image

from tests.programs.clients import Script, roll_out, say, user, write_tasks
from worldloop import Ending, UsageError, load_recipe
from worldloop.envs.program.tasks import Options, command_for, read_tasks
from worldloop.episode import Reply, Tokens, TokenTrace
from worldloop.errors import BudgetSpent, ContextFull, ModelError

ASK = """
import http.client, json, os, subprocess, sys, time
def ask(text, **more):
    connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    body = json.dumps(dict(messages=[dict(role="user", content=text)], **more))
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    connection.request("POST", "/v1/chat/completions", body, key)
    return connection.getresponse()
def reward(value): print(json.dumps(dict(reward=value)))
"""


def python(code, *arguments):
    return [sys.executable, "-S", "-c", ASK + code, *arguments]


def echo(request):
    return request.messages[-1].content.text


def marked():
    found = []
    for process in psutil.Process().children(recursive=True) + psutil.Process(1).children():
        with contextlib.suppress(psutil.Error):
            variables = process.environ()
            if "WORLDLOOP_EPISODE" in variables and variables.get("TEST_OWNER") == str(os.getpid()):
                found.append(process)
    return found


@pytest.fixture(autouse=True)
def _no_process_is_left(monkeypatch):
    monkeypatch.setenv("TEST_OWNER", str(os.getpid()))
    yield
    assert not psutil.wait_procs(marked(), 2)[1]


def test_a_command_gets_its_task_as_words_and_as_json_and_gives_its_reward(tmp_path):
    code = 'ask(sys.argv[1] + os.environ["WORLDLOOP_TASK"]); print("noise"); print(sys.argv[2], end="\\r\\n\\n")'
    command = python(code, "Q: {question}; $(id) {{answer}} ", '{"reward": 0.5, "success": true}')
    (episode,) = roll_out(Script([echo]), tmp_path, command, (3,))
    task = '{"question": "What is 3 + 1?", "answer": "4"}'
    assert episode.turns[0].reply.text == "Q: What is 3 + 1?; $(id) {answer} " + task
    assert (episode.reward, episode.success, episode.ending) == (0.5, True, Ending.TERMINATED)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ('ask("a"); reward(1); 1 / 0', "exited with code 1: ZeroDivisionError"),
        ('ask("a"); os.kill(os.getpid(), 9)', "was killed by SIGKILL"),
        ('ask("a"); print("Done.")', "last line must be .* it was 'Done.'"),
        ('ask("a"); reward(float("nan"))', "last line must be"),
        ("reward(1)", "got no reply from the model"),
        ('ask("a"); subprocess.Popen(["sleep", "99"], start_new_session=True); time.sleep(99)', "did not end in 3 s"),
    ],
)
def test_a_crash_is_a_failure_and_not_a_reward_of_0(tmp_path, code, message):
    (episode,) = roll_out(Script(["A"]), tmp_path, python(code), limits={"timeout": 3 if "sleep" in code else 60})
    assert episode.ending is Ending.FAILED and not episode.trainable
    assert re.search(message, episode.error)


def test_a_daemon_ends_with_its_episode_and_waiting_for_the_model_is_not_timed(tmp_path):
    code = 'subprocess.Popen(["sleep", "99"], start_new_session=True); ask("a"); print("x" * 2**23); reward(1)'
    (episode,) = roll_out(Script(["Slow"], pause=1.5), tmp_path, python(code), limits={"timeout": 5})
    assert episode.success and not marked()


def test_programs_end_when_their_job_is_killed(tmp_path):
    options = {"command": ["sleep", "99"], "tasks": write_tasks(tmp_path)}
    script = f"import worldloop; worldloop.evaluate('program', 'random', options={options!r})"
    with subprocess.Popen([sys.executable, "-c", script]) as job:
        while not (started := marked()):
            assert job.poll() is None
            time.sleep(0.1)
        job.kill()
    _, alive = psutil.wait_procs(started, 10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


async def endless(client, task):
    while True:
        await say(client, [user("Again.")])


async def stubborn(client, task):
    while True:
        with contextlib.suppress(Exception):
            await say(client, [user("Again.")])


@pytest.mark.parametrize("program", [endless, stubborn])
def test_a_limit_that_the_model_runs_into_earns_0_and_is_trained_on(tmp_path, program):
    model = Script([Reply("A", trace=TokenTrace(Tokens((1,)), (2, 3), (0.0, 0.0)))])
    (by_calls,) = roll_out(model, tmp_path, program, limits={"max_turns": 3})
    (by_tokens,) = roll_out(model, tmp_path, program, max_tokens=3)
    found = [(one.ending, len(one.turns), one.reward, one.trainable) for one in (by_calls, by_tokens)]
    assert found == [(Ending.TURN_LIMIT, 3, 0, True), (Ending.TURN_LIMIT, 2, 0, True)]
    assert model.requests[-1].sampling.max_tokens == 1 and by_calls.turns[-1].results[-1].measures["reached_limit"]


def test_a_failure_of_the_model_is_not_the_programs(tmp_path):
    (full,) = roll_out(Script(["A", ContextFull("no room")]), tmp_path, endless)
    (down,) = roll_out(Script(["A", ModelError("the server is down")]), tmp_path, stubborn)
    assert (full.ending, full.trainable) == (Ending.CONTEXT_LIMIT, True)
    assert (down.ending, down.error) == (Ending.FAILED, "the server is down")
    with pytest.raises(BudgetSpent):
        roll_out(Script([BudgetSpent("spent")]), tmp_path, stubborn)


def test_a_key_ends_with_its_episode_and_a_function_may_block(tmp_path):
    clients = []

    async def blocks(client, task):
        clients.append(openai.OpenAI(base_url=client.base_url, api_key=client.api_key))
        for earlier in clients[:-1]:
            with pytest.raises(openai.AuthenticationError):
                earlier.models.list()
        clients[-1].chat.completions.create(model="m", messages=[user("Hi.")])
        return {"reward": 0.25}

    episodes = roll_out(Script(["A"]), tmp_path, blocks, (0, 1), concurrency=1)
    assert [(one.score, one.metric, one.success) for one in episodes] == [(0.25, "reward", False)] * 2


def test_64_programs_at_once_keep_to_their_own_episodes_while_some_are_killed_in_mid_stream(tmp_path):
    code = """
number = int(sys.argv[1])
for turn in range(3):
    response = ask("task %d turn %d" % (number, turn), stream=True)
    if number % 4 == 0 and turn == 1:
        response.read(10)
        os.kill(os.getpid(), 9)
    chunks = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
    pieces = [chunk["choices"][0]["delta"].get("content", "") for chunk in chunks]
    assert "".join(pieces) == "task %d turn %d" % (number, turn)
reward(number)
"""
    episodes = roll_out(Script([echo], pause=0.05), tmp_path, python(code, "{answer}"), range(64))
    for number, episode in enumerate(episodes, start=1):
        said = [turn.reply.text for turn in episode.turns]
        assert said == [f"task {number} turn {turn}" for turn in range(len(said))]
        if number % 4:
            assert (len(said), episode.reward) == (3, number)
        else:
            assert "killed by SIGKILL" in episode.error


@pytest.mark.needs("bubblewrap")
@pytest.mark.needs("python3")
def test_a_sandboxed_program_reaches_the_endpoint_and_none_of_the_users_files(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "1")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        seen = f"[os.path.exists({__file__!r}), 'MY_SECRET' in os.environ, os.access('.', os.W_OK), os.listdir('.')]"
        Path(folder, "agent.py").write_text(ASK + f"ask(str({seen})).read(); reward(1)")
        (episode,) = roll_out(Script([echo]), tmp_path, ["python3", "agent.py"], sandbox=True, folder=folder)
    assert episode.error is None and episode.turns[0].reply.text == "[False, False, False, ['agent.py']]"


@pytest.mark.parametrize(
    ("program", "options", "message"),
    [
        (["python agent.py"], {}, 'no program "python agent.py"'),
        (["echo", "{question}", "{anser}"], {}, 'no column "anser"; did you mean "answer"'),
        (["echo"], {"timeout": 5}, "stands beside options, or is --timeout"),
        (["echo"], {"score": "json:loads"}, r"must be a function that takes \(task, output\)"),
        (lambda client, task: 1, {}, "must be an async function"),
        (asyncio.sleep, {"sandbox": True}, "sandbox is for a command"),
    ],
)
def test_a_mistake_in_the_options_is_named(tmp_path, program, options, message):
    (episode,) = roll_out(Script(["A"]), tmp_path, program, **options)
    assert re.search(message, episode.error)


def test_braces_that_name_no_column_stay():
    assert command_for(['{"a": {"b": 1}}', "{my task}{n}", 3], {"my task": "x", "n": [1]}) == [
        '{"a": {"b": 1}}',
        "x[1]",
        "3",
    ]


def test_tasks_come_from_any_table_and_keep_their_splits(tmp_path):
    (tmp_path / "a.csv").write_text("\ufeffticket;id;split\r\nÄ;1;test\r\nB;2;train\r\nÄ;3;train\r\nC;4;val\r\n")
    tasks = read_tasks(Options(["x"], tasks=str(tmp_path / "a.csv")), tmp_path)
    assert json.loads(tasks.rows[0]) == {"ticket": "Ä", "id": "1", "split": "test"}
    assert {name: list(seeds) for name, seeds in tasks.splits.items()} == {"train": [1], "validation": [3], "test": [0]}

    datasets.Dataset.from_list([{"image": Image.new("RGB", (4, 4), "red")}]).to_parquet(tmp_path / "b.parquet")
    (row,) = read_tasks(Options(["x"], tasks=str(tmp_path / "b.parquet")), tmp_path).rows
    assert Image.open(json.loads(row)["image"]).getpixel((0, 0)) == (255, 0, 0)

    (tmp_path / "c.jsonl").write_text(json.dumps({"text": "x" * 130_000}))
    with pytest.raises(UsageError, match=r"c\.jsonl.* more than 120,000 bytes"):
        read_tasks(Options(["x"], tasks=str(tmp_path / "c.jsonl")), tmp_path)


def test_a_table_of_one_column_is_read_and_one_saved_by_columns_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("question\nOne; please\nTwo\n")
    tasks = read_tasks(Options(["x", "{question}"], tasks=str(tmp_path / "a.csv")), tmp_path)
    assert tasks.rows == ['{"question": "One; please"}', '{"question": "Two"}']
    for columns in ({"question": ["a", "b"], "n": [1, 2]}, {"question": {"0": "a", "1": "b"}}):
        (tmp_path / "b.json").write_text(json.dumps(columns))
        with pytest.raises(UsageError, match="holds columns, and not rows"):
            read_tasks(Options(["x", "{question}"], tasks=str(tmp_path / "b.json")), tmp_path)


def test_a_command_runs_in_the_folder_of_a_recipe_that_has_its_module(tmp_path):
    (tmp_path / "shop").mkdir()
    envs = [{"name": "program", "options": {"command": ["python", "-m", "shop"], "tasks": "a.csv"}}]
    (tmp_path / "a.yaml").write_text(
        json.dumps({"model": "nano", "envs": envs, "stages": [{"kind": "rl", "steps": 1, "lr": 1e-4}]})
    )
    assert load_recipe(tmp_path / "a.yaml").envs[0].options["folder"] == str(tmp_path)
