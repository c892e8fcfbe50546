"""The `program` environment: its tasks, how it starts a command or a function, and how it reads the reward."""

import asyncio
import inspect
import json
import os
import reprlib
import shutil
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from worldloop.envs.base import MAX_REWARD, Env, Maker, as_number
from worldloop.envs.options import read_options
from worldloop.envs.pool import EnvHandle
from worldloop.envs.program.processes import Crashed, Launcher
from worldloop.envs.program.tasks import Options, ProgramTasks, command_for, read_tasks
from worldloop.envs.program.tools import ToolServer, ToolSession
from worldloop.envs.proxy import prepare_inner
from worldloop.envs.qa.images import looks_like_image
from worldloop.envs.sandbox import Limits, confined, require_sandbox
from worldloop.episode import Observation, Reference, Step
from worldloop.errors import EnvError, RunError, UsageError, locate
from worldloop.plugins import import_named, is_interruption
from worldloop.records.values import as_text

_LIMITS = Limits(memory_mb=8192, cpu_seconds=3600, processes=256, disk_mb=256)
_NO_SCORE = "none"


@dataclass(frozen=True)
class Access:
    """How one episode reaches the endpoint."""

    port: int
    socket_file: Path
    key: str
    mcp_url: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        address = f"http://127.0.0.1:{self.port}"
        urls = {"OPENAI_BASE_URL": f"{address}/v1", "ANTHROPIC_BASE_URL": address}  # Anthropic's SDK adds /v1.
        urls |= {"WORLDLOOP_MCP_URL": self.mcp_url} if self.mcp_url else {}
        return urls | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), self.key)


Start = Callable[[str, Access], Awaitable[Any]]
"""Runs the program on a task, which is JSON text, and returns its output."""


class Program(Env):
    """Your own agent program, which calls the model through OpenAI's or Anthropic's API.

    A rollout calls `run` and `outcome` in place of `step`. A turn is one call of the model.
    """

    max_turns = 20
    reply_tokens = 1024
    blocking = False
    strategy = "raw"
    domain = "mcp"

    def __init__(self, options: Options, start: Start) -> None:
        self.options, self._start, self.most_instances = options, start, options.concurrency
        self.task = "{}"

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        chosen = read_options(Options, options)
        has_score = chosen.score not in (None, _NO_SCORE)
        score = _function(str(chosen.score), "score", "task", "output") if has_score else None
        async with AsyncExitStack() as stack:
            (scratch := Path(stack.enter_context(TemporaryDirectory(prefix="worldloop-")))).chmod(0o755)
            start = await stack.enter_async_context(
                _functions(chosen) if chosen.function else _commands(chosen, scratch)
            )
            if chosen.tool_env:
                server = await stack.enter_async_context(ToolServer.open())
                wrap = partial(_WithTools, chosen, start, server)
                yield await stack.enter_async_context(prepare_inner(*chosen.tool_env, folder, wrap))
            else:
                yield partial(_OnTable, chosen, start, read_tasks(chosen, scratch), score)

    def step(self, action: str) -> Step:
        raise UsageError("a program makes its own calls of the model; use it with train, eval or wm record")

    @property
    def has_images(self) -> bool:
        return looks_like_image(json.loads(self.task))

    async def run(self, access: Access) -> Any:
        """Runs the program on the task, and returns its output. Cancelling it ends the program."""
        return await self._start(self.task, access)

    def reset(self, seed: int) -> Observation | Awaitable[Observation]:
        raise NotImplementedError

    async def outcome(self, output: Any) -> Step:
        """The last step of the episode."""
        raise NotImplementedError


class _WithTools(Program):
    """A program whose task, tools and reward come from another environment."""

    def __init__(self, options: Options, start: Start, server: ToolServer, inner: EnvHandle) -> None:
        super().__init__(options, start)
        self._server, self._inner = server, inner
        self.most_instances = min(options.concurrency, inner.env.most_instances or options.concurrency)

    async def reset(self, seed: int) -> Observation:
        request, env = await self._inner.reset(seed), self._inner.env
        if not env.tools:
            raise UsageError(f"a program needs an environment with tools, and {self._inner.spec.label} has none")
        task = {"task": request.text, "instructions": env.instructions}
        command_for(self.options.command, task)  # which names a column that there is not
        self.task, self.reference, self.domain = json.dumps(task), env.reference, env.domain
        self._session = ToolSession(self._inner, self.options.env == "simulated_user")
        return Observation(self.task)

    async def run(self, access: Access) -> Any:
        with self._server.admit(self._session) as url:
            try:
                return await super().run(replace(access, mcp_url=url))
            except Crashed:
                if self._session.failure:  # which is then the cause
                    raise self._session.failure from None
                raise

    async def outcome(self, output: Any) -> Step:
        return await self._session.finish("" if output is None else str(output))

    async def task_key(self) -> str | None:  # type: ignore[override]
        return await self._inner.task_key()

    async def splits(self) -> Mapping[str, Sequence[int]] | None:  # type: ignore[override]
        return await self._inner.splits()

    async def close(self) -> None:
        await self._inner.close()


class _OnTable(Program):
    """A program whose tasks are the rows of a table."""

    def __init__(self, options: Options, start: Start, tasks: ProgramTasks, score: Callable[..., Any] | None) -> None:
        super().__init__(options, start)
        self._tasks, self._score, self.content_digest = tasks, score, tasks.content_digest

    def reset(self, seed: int) -> Observation:
        self._row = seed % len(self._tasks.rows)
        self.task = self._tasks.rows[self._row]
        task = json.loads(self.task)
        answer, category = (None if task.get(name) is None else as_text(task[name]) for name in ("answer", "category"))
        checked = self.options.score != _NO_SCORE
        self.reference = Reference(answer or "", category=category, fields=task, checked=checked)
        return Observation(self.task)

    async def outcome(self, output: Any) -> Step:
        """It has a `reward` among its measures, unless it only succeeds or fails."""
        seen = Observation(output if isinstance(output, str) else "" if output is None else reprlib.repr(output))
        if self.options.score == _NO_SCORE:
            return Step(seen, terminated=True)
        if self._score:
            given = await asyncio.to_thread(self._score, json.loads(self.task), output)
            given, rule = await given if inspect.isawaitable(given) else given, f"{self.options.score} must return"
        elif self.options.function:
            given, rule = output, f"with no option score, {self.options.function} must return"
        else:
            given, rule = _last_line(output), "with no option score, the program's last line must be"
        fields = given if isinstance(given, Mapping) else {"reward": given}
        reward, success = as_number(fields.get("reward"), MAX_REWARD), fields.get("success")
        if reward is None or success not in (None, True, False):
            form = '{"reward": 1.0}, with an optional "success" that is true or false'
            raise EnvError(f"{rule} {'a number, or ' * ('return' in rule)}{form}; it was {given!r:.200}")
        is_graded = success is None and reward not in (0, 1)
        solved = reward >= 1 if success is None else bool(success)
        return Step(seen, reward, terminated=True, success=solved, measures={"reward": reward} if is_graded else {})

    def task_key(self) -> str:
        return self._tasks.keys[self._row]

    def splits(self) -> Mapping[str, Sequence[int]]:
        return self._tasks.splits


def _last_line(output: str) -> Any:
    line = output.strip().rpartition("\n")[2].strip()
    try:
        return found if isinstance(found := json.loads(line), dict) else line
    except (ValueError, RecursionError):
        return line


def _function(name: str, kind: str, *arguments: str) -> Any:
    function = import_named(name, kind, callable)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise UsageError(f"{name} must be a function that takes ({', '.join(arguments)}): {error}") from None
    return function


@asynccontextmanager
async def _commands(options: Options, scratch: Path) -> AsyncIterator[Start]:
    folder, program = Path(options.folder or "").expanduser().resolve(), str(options.command[0])
    mounts = (str(folder), str(scratch), *(str(Path(path).expanduser().resolve()) for path in options.mounts))
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder} for the program to run in")
    if options.sandbox:
        require_sandbox(_LIMITS, mounts)
    elif "{" not in program and not shutil.which(folder / program if os.sep in program else program):
        raise UsageError(f'there is no program "{program}" that can be run; give its path, and each argument apart')
    relay = files(__package__).joinpath("relay.py").read_text(encoding="utf-8")

    async def start(task: str, access: Access) -> str:
        command = command_for(options.command, json.loads(task))
        # The agents SDK would upload each episode's trace to OpenAI, with this key.
        variables = access.variables | {"WORLDLOOP_TASK": task, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
        if options.sandbox:
            command = ["python3", "-I", "-c", relay, str(access.port), str(access.socket_file), str(folder), *command]
            return await launcher.run(*confined(command, _LIMITS, (*mounts, str(access.socket_file)), variables))
        direct = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
        inherited = {name: value for name, value in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"}
        return await launcher.run(
            command, {"cwd": folder, "env": inherited | variables | {"no_proxy": direct, "NO_PROXY": direct}}
        )

    async with Launcher.open() as launcher:
        yield start


@asynccontextmanager
async def _functions(options: Options) -> AsyncIterator[Start]:
    """Functions run in an event loop of their own, so that one which blocks cannot keep the endpoint from answering."""
    import openai  # It is slow to import.

    function = _function(name := str(options.function), "function", "client", "task")
    if not inspect.iscoroutinefunction(function):
        raise UsageError(f"{name} must be an async function; define it with async def, or run it as a command")
    loop, connections = asyncio.new_event_loop(), openai.DefaultAsyncHttpxClient(trust_env=False)

    async def call(task: str, access: Access) -> Any:
        address = access.variables["OPENAI_BASE_URL"]
        client = openai.AsyncOpenAI(base_url=address, api_key=access.key, http_client=connections)
        try:
            return await function(client, json.loads(task) | ({"mcp_url": access.mcp_url} if access.mcp_url else {}))
        except BaseException as error:
            if is_interruption(error) or isinstance(error, RunError):
                raise
            raise Crashed(f"{name} raised {locate(error)}") from None

    def start(task: str, access: Access) -> Awaitable[Any]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(task, access), loop))

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:  # which cancels the tasks that were left running
            runner.run(closed.wait())
            runner.run(connections.aclose())

    closed = asyncio.Event()
    (thread := threading.Thread(target=serve, daemon=True)).start()
    try:
        yield start
    finally:
        loop.call_soon_threadsafe(closed.set)
        await asyncio.to_thread(thread.join, 5.0)
