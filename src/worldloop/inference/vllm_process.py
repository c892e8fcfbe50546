"""Starts vLLM on the learner's GPU, and ends it. A process in between sees that vLLM never outlives the run."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from worldloop.envs.child_process import Child, ChildDied, Parent
from worldloop.errors import UsageError
from worldloop.recipes.schema import NANO, Recipe

_HOST = "127.0.0.1"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM takes
_VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1"}
_POLL_SECONDS, _EXIT_SECONDS = 0.2, 1.5
_CANNOT_RUN = 127  # as a shell exits


def check_can_start(recipe: Recipe) -> None:
    if recipe.cluster.start_vllm and recipe.model.name == NANO:
        raise UsageError("vLLM cannot serve nano; name a pretrained model, or set cluster.start_vllm=false")
    if recipe.cluster.start_vllm and not shutil.which(program := os.path.expanduser(recipe.cluster.vllm_program)):  # noqa: PTH111
        raise UsageError(
            f"cluster.start_vllm needs the program {program}, which is missing or not executable; install vLLM 0.35 "
            "in an environment of its own, and set cluster.vllm_program to that environment's bin/vllm"
        )


def serve_arguments(recipe: Recipe, dtype: str, context: int, memory_share: float, trains_tower: bool) -> list[str]:
    """The arguments of `vllm serve` for the recipe's model, but for its address."""
    model = recipe.model
    arguments = [model.name, "--enable-sleep-mode", "--enable-scale-out", "--logprobs-mode", "processed_logprobs"]
    arguments += ["--generation-config", "vllm", "--dtype", dtype, "--max-model-len", str(context)]
    arguments += ["--gpu-memory-utilization", f"{memory_share:.2f}"]
    if model.processor:
        arguments += ["--mm-processor-kwargs", json.dumps(model.processor)]
    if model.revision:
        arguments += ["--revision", model.revision]
    if model.trust_remote_code:
        arguments += ["--trust-remote-code"]
    if model.lora:
        rank = next((rank for rank in _LORA_RANKS if rank >= model.lora.rank), model.lora.rank)
        arguments += ["--enable-lora", "--max-lora-rank", str(rank), *["--enable-tower-connector-lora"] * trains_tower]
    return [*arguments, *recipe.cluster.vllm_arguments]


@asynccontextmanager
async def serving(recipe: Recipe, arguments: Sequence[str], gpu: int | None, log_file: Path) -> AsyncIterator[str]:
    """Runs vLLM on loopback and on the GPU of that number. Gives its address once it listens there."""
    with socket.create_server((_HOST, 0)) as reserved:
        port = reserved.getsockname()[1]
    variables = dict(_VARIABLES)
    if gpu is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
    program = os.path.expanduser(recipe.cluster.vllm_program)  # noqa: PTH111
    command = [program, "serve", *arguments, "--host", _HOST, "--port", str(port)]
    child, deadline = await Child.start(__name__), time.monotonic() + recipe.cluster.timeout
    try:
        request = json.dumps([command, variables, str(log_file.resolve())]).encode()
        while (code := await _exit_code(child, request)) is not None or not await _answers(port):
            if code is not None:
                last_line = "".join(log_file.read_text(errors="replace").strip().splitlines()[-1:])[:300]
                raise UsageError(
                    f"vLLM exited with code {code} as it started, and {log_file} ends: {last_line}\nIf it lacks "
                    "memory, lower agent.max_context, or give it --gpu-memory-utilization in cluster.vllm_arguments"
                )
            if time.monotonic() > deadline:
                raise UsageError(f"vLLM did not start within cluster.timeout; see {log_file}")
            await asyncio.sleep(_POLL_SECONDS)
        yield f"http://{_HOST}:{port}"
    finally:
        await child.stop()


async def _exit_code(child: Child, request: bytes) -> int | None:
    try:
        return json.loads(await child.ask(request))
    except ChildDied as death:
        return death.code


async def _answers(port: int) -> bool:
    """vLLM binds its port at once, and listens on it only when its model is ready."""
    try:
        _, writer = await asyncio.open_connection(_HOST, port)
    except OSError:
        return False
    writer.close()
    return True


def main() -> None:
    """Runs the command of the first request, and answers each request with its exit code so far."""
    parent = Parent()
    command, variables, log_file = json.loads(parent.receive() or "")
    with Path(log_file).open("w", encoding="utf-8") as log:
        try:
            server = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
        except OSError as error:
            print(f"{command[0]} cannot be run, or the interpreter in its first line: {error.strerror}", file=log)
            raise SystemExit(_CANNOT_RUN) from None
    parent.answer(b"null")
    while parent.receive():
        parent.answer(json.dumps(server.poll()).encode())
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(_EXIT_SECONDS)
    os.killpg(0, signal.SIGKILL)  # which ends whatever the server has started
