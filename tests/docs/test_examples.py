"""Every command and Python example of the docs."""

import contextlib
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest
import typer.main
import uvicorn

from benchmarks.__main__ import names as benchmark_names
from tests.docs.pages import COMMANDS, PAGES, ROOT, blocks
from tests.docs.workspace import any_model, furnish, shrink
from tests.env_servers import serve
from tests.scripted_server import MODEL, ScriptedServer
from tests.system_packages import PRESENT
from tests.worldmodel.test_serving import serving
from worldloop import load_recipe
from worldloop.cli.commands import app
from worldloop.envs.tasks import Tasks
from worldloop.recipes import loading

pytestmark = [pytest.mark.hub, *map(pytest.mark.needs, PRESENT)]

OTHERS_PROGRAMS = ("pip", "sudo", "source", "git", "cd", "vllm", "transformers", "python -m vagen", "python -m venv")
OURS = [command for command in COMMANDS if not " ".join(command).startswith(OTHERS_PROGRAMS)]
# These need a GPU, Ray or VAGEN's own server. Their arguments are checked, as are those of torchrun's.
ONLY_CHECKED = re.compile(r"cluster\.|eval_set")
MADE_BY = {
    "data/digits": "examples/digits_table.py",
    "data/shapes": "examples/shapes_table.py",
    "mcp-sim": "runs/wm-mcp",
    "examples/program/recipe.yaml": "examples/program/write_tasks.py",
    "examples/program/shop.py": "examples/program/write_tasks.py",
}
SERVERS = {"openenv:": "examples/adapters/corridor_server.py", "vagen:": "examples/adapters/lamps_server.py"}


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    furnish(folder := tmp_path_factory.mktemp("desk"))
    with contextlib.ExitStack() as servers:
        model = servers.enter_context(ScriptedServer(any_model))
        yield types.SimpleNamespace(folder=folder, url=model.url, servers=servers, addresses={}, done=set())


@pytest.fixture
def reader(desk, cli, monkeypatch):
    """Runs a command, after those of the docs that make what it reads."""
    validate, first = loading.validate, Tasks.first
    served = {"name": MODEL, "base_url": desk.url}
    monkeypatch.chdir(desk.folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # as `activate` does
    monkeypatch.setenv("HF_DATASETS_CACHE", str(desk.folder / "cache"))
    monkeypatch.setattr(loading, "validate", lambda kind, data, where: validate(kind, shrink(data, served), where))
    monkeypatch.setattr(Tasks, "first", lambda self, split, count: first(self, split, min(count, 1)))
    monkeypatch.setattr("webbrowser.open", lambda _: None)
    serve_for_good = uvicorn.Server.serve

    async def stop_at_once(server, sockets):
        """Only the endpoint of a program's episodes, which also has a Unix socket, ends by itself."""
        if len(sockets) > 1:
            await serve_for_good(server, sockets)

    monkeypatch.setattr("uvicorn.Server.serve", stop_at_once)

    def prepare(text):
        for command in COMMANDS:
            made = command[command.index("--out") + 1] if "--out" in command else None
            named = made and re.search(rf"(?<![\w/-])(?<!--out ){re.escape(made)}(?![\w.-])", text)
            implied = any(word in text and maker in (made, *command[1:2]) for word, maker in MADE_BY.items())
            if (named and not (desk.folder / made).exists()) or implied:
                run(command)

    def run(command):
        if command in desk.done:
            return
        desk.done.add(command)
        prepare(" ".join(command))
        words = [localised(word, before, desk) for before, word in zip(("", *command), command, strict=False)]
        if words[-1] == "&":
            desk.addresses[words[1]] = desk.servers.enter_context(serve(words[1], *words[3:-1])).url
        elif words[0] == "python":
            monkeypatch.setattr(sys, "argv", words[1:])
            monkeypatch.syspath_prepend(Path(words[1]).resolve().parent)
            runpy.run_path(words[1], run_name="__main__")
        else:
            for script in (script for kind, script in SERVERS.items() if f"{kind}http" in " ".join(words)):
                run(next(one for one in COMMANDS if script in one))
                words = [re.sub(r"http://localhost:\d+", desk.addresses[script], word) for word in words]
            words = words[1 : words.index(">")] if ">" in words else words[1:]
            fewer = {("wm", "serve"): ["--port", 0], ("wm", "record"): ["--episodes", 10]}.get(tuple(words[:2]), [])
            fewer += {"check-env": ["--seeds", 3], "serve": ["--port", 0]}.get(words[0], [])
            code, _, said = cli(*words, *fewer)
            assert code == (3 if "--min-score" in words else 0), said

    return types.SimpleNamespace(run=run, prepare=prepare)


def localised(word, before, desk):
    """No address but that of the test's own server, and fewer of everything."""
    if before.endswith("base-url"):
        return desk.url
    return {"--episodes": "3", "--count": "1", "--seeds": "1", "--jobs": "1"}.get(before, word.replace("2000", "30"))


def check_arguments(words):
    command = typer.main.get_command(app).commands[words[0]]
    given = command.make_context(words[0], list(words[1:])).params
    if "recipe" in given:
        load_recipe(given["recipe"], given["overrides"])


@pytest.mark.parametrize("command", OURS, ids=lambda command: " ".join(command)[:100])
def test_a_command_runs(command, reader):
    line = " ".join(command).removeprefix(".venv/bin/")
    if command[0] == "make":
        assert subprocess.run([*command, "--dry-run"], cwd=ROOT, capture_output=True).returncode == 0
    elif benchmark := re.match(r"python -m benchmarks[ .](\S+)", line):
        assert benchmark[1] in benchmark_names()
    elif command[0].endswith(".sh"):
        assert subprocess.run(["sh", "-n", ROOT / command[0]]).returncode == 0 and os.access(ROOT / command[0], os.X_OK)
    elif line.startswith("pytest"):
        assert (ROOT / command[1]).exists()
    elif command[0] == "torchrun" or ONLY_CHECKED.search(line):
        check_arguments(command[command.index("worldloop") + 1 :])
    else:
        reader.run(command)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=str)
def test_the_python_examples_run(page, reader, desk, monkeypatch):
    with contextlib.ExitStack() as stack:
        for number, code in enumerate(blocks(page, "python")):
            reader.prepare(code)
            if (address := "http://127.0.0.1:8400") in code:
                reader.prepare("mcp.jsonl")
                arguments = ["--model", MODEL, "--base-url", desk.url, "-o", "data=mcp.jsonl"]
                code = code.replace(address, stack.enter_context(serving(*arguments)))
            module = types.ModuleType(f"example_{number}")
            monkeypatch.setitem(sys.modules, module.__name__, module)
            exec(compile(code, f"{page}, example {number + 1}", "exec"), vars(module))
