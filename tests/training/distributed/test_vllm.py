import asyncio
import re
import socket
import subprocess
import sys
import time
from contextlib import aclosing, suppress

import psutil
import pytest
import torch

from tests.games import noise
from tests.quick_runs import LOTTERY, quick
from tests.tiny_models import SMOLVLM
from tests.vllm_server import Vllm, serving
from worldloop import Message, Observation, RunError, UsageError, train
from worldloop.inference.engine import PolicyVersion
from worldloop.inference.vllm import VllmEngine
from worldloop.models.base import Request, Sampling
from worldloop.models.loading import load_on_meta
from worldloop.models.logprobs import parity_is_lost
from worldloop.recipes.cluster import ClusterSettings
from worldloop.recipes.schema import MemorySettings, ModelSettings
from worldloop.runs.folder import RunFolder
from worldloop.training.learner import Learner

LORA = "model.lora.rank=4"
SHORT = (
    "stages.sft.steps=1",
    "stages.rl={kind: rl, steps: 3, tasks: 2, lr: 1e-2}",
    "evaluation={episodes: 2, greedy: false, every: 0}",
)


def recipe(folder, urls, *more):
    return quick(*LOTTERY, *SHORT, f"model.name={folder}", "model.device=cpu", f"cluster.vllm={urls}", *more)


@pytest.fixture
def tiny(tiny_folder):
    return tiny_folder("qwen2_5_vl")


@pytest.mark.parametrize("settings", [[LORA], []], ids=["adapters", "whole weights"])
def test_a_run_samples_from_two_replicas_with_the_weights_of_each_step(tiny, tmp_path, settings):
    replicas = Vllm(tiny), Vllm(tiny)
    with serving(replicas[0]) as one, serving(replicas[1]) as other:
        assert train(recipe(tiny, [one, f"{other}/v1"], *settings), tmp_path)["steps"] == 4
    rows = [row for row in RunFolder(tmp_path).metrics() if row["stage"] == "rl" and row["kind"] == "train"]
    assert len(rows) == 3 and all(
        row["parity_gap"] < 1e-4 and row["grad_norm"] > 0 and not row["errors"] for row in rows
    )
    for replica in replicas:
        routes = [route for route, _, _ in replica.calls]
        assert routes.count("/v1/load_lora_adapter" if settings else "/collective_rpc") == 6  # the probe, 0 to 4
        assert routes.count("/inference/v1/generate") > 4 and replica.adapters == {}
    assert not (tmp_path / "versions").exists()


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({"scale_out": False}, [], "--enable-scale-out"),
        ({"dev_mode": False}, [], "with VLLM_SERVER_DEV_MODE=1"),
        (
            {"logprobs_mode": "raw_logprobs", "generation_config": "auto"},
            [],
            "with --logprobs-mode processed_logprobs, and with --generation-config vllm",
        ),
        ({"logprobs_mode": "raw_logprobs", "dev_mode": False}, [LORA], "--logprobs-mode processed_logprobs"),
        ({"lora_updating": False}, [LORA], "with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"lora_updating": False, "dev_mode": False}, [LORA], "needs --enable-lora and VLLM_ALLOW_RUNTIME"),
        ({"max_lora_rank": 1}, [LORA], "--max-lora-rank 4"),
        ({}, [LORA, "model.freeze_vision=false"], "--enable-tower-connector-lora"),
        ({"max_model_len": 100}, [], r"--max-model-len 32768 \(or set agent.max_context=100\)"),
        ({"applies_adapters": False}, [LORA], "from the learner's|as if it had no adapter"),
        (
            {"processor_arguments": {"size": {"shortest_edge": 9000, "longest_edge": 20000}}},
            [],
            "--mm-processor-kwargs",
        ),
    ],
)
def test_a_server_that_would_spoil_the_training_is_refused_before_it_starts(tiny, tmp_path, server, settings, message):
    with serving(Vllm(tiny, **server)) as url, pytest.raises((UsageError, RunError), match=message):
        train(recipe(tiny, [url], *settings), tmp_path)
    assert RunFolder(tmp_path).metrics() == []


def test_a_server_that_ignores_an_adapter_whose_effect_is_within_rounding_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("worldloop.inference.vllm._PROBE_NOISE", 1e-3)
    monkeypatch.setattr("worldloop.inference.vllm.parity_is_lost", lambda gaps, _: parity_is_lost(gaps, torch.bfloat16))
    with serving(Vllm(tiny, applies_adapters=False)) as url, pytest.raises(UsageError, match="as if it had no adapter"):
        train(recipe(tiny, [url], LORA), tmp_path)


def test_a_reply_ends_at_a_stop_string(tiny):
    policy = load_on_meta(ModelSettings(name=str(tiny), device="cpu"), MemorySettings())

    async def replies(url):
        async with aclosing(VllmEngine(ClusterSettings(vllm=[url]), policy)) as engine:
            await engine.load_weights(PolicyVersion(served_as="tiny"))
            messages = [Message("user", Observation("Hi"))]
            whole = await engine.generate(Request(messages, Sampling(20)))
            stop = next(letter for letter in whole.text if letter.isascii())
            return whole, stop, await engine.generate(Request(messages, Sampling(20, stop=(stop,))))

    with serving(Vllm(tiny)) as url:
        whole, stop, stopped = asyncio.run(replies(url))
    assert whole.cut and not stopped.cut and stopped.text == whole.text[: whole.text.index(stop) + 1]


def program(folder, command):
    (file := folder / "vllm").write_text(f"#!/bin/sh\n{command}\n")
    file.chmod(0o755)
    return "cluster.start_vllm=true", f"cluster.vllm_program={file}"


def test_a_server_that_the_run_starts_sleeps_for_each_update_and_ends_with_it(tiny, tmp_path, monkeypatch):
    log_file, update, before_updates = tmp_path / "run/vllm.log", Learner.update, []

    def routes():
        return re.findall(r"^route (/\w+)", log_file.read_text(), re.MULTILINE)

    monkeypatch.setattr(Learner, "update", lambda *call: before_updates.append(routes()[-1]) or update(*call))
    settings = program(tmp_path, f'exec {sys.executable} -m tests.vllm_server "$@"')
    assert train(recipe(tiny, [], LORA, *settings), tmp_path / "run")["steps"] == 4
    rows = [row for row in RunFolder(tmp_path / "run").metrics() if row["stage"] == "rl" and row["kind"] == "train"]
    assert len(rows) == 3 and all(row["parity_gap"] < 1e-4 and not row["errors"] for row in rows)
    assert before_updates == ["/sleep"] * 4 and routes().count("/wake_up") == routes().count("/sleep") - 1
    assert not psutil.pid_exists(int(re.search(r"^pid (\d+)", log_file.read_text(), re.MULTILINE)[1]))
    assert RunFolder(tmp_path / "run").recipe().cluster.vllm == []


@pytest.mark.parametrize(
    ("command", "message"),
    [("echo no memory; exit 3", "exited with code 3.*vllm.log ends: no memory"), ("sleep 60", "did not start")],
)
def test_a_server_that_does_not_start_is_named_and_ended(tiny, tmp_path, command, message):
    settings = program(tmp_path, f"echo $$ > {tmp_path}/pid; {command}")
    with pytest.raises(UsageError, match=message):
        train(recipe(tiny, [], *settings, "cluster.timeout=2"), tmp_path / "run")
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_program_whose_interpreter_is_gone_is_named(tiny, tmp_path):
    settings = program(tmp_path, "")
    (tmp_path / "vllm").write_text("#!/moved/bin/python\n")
    with pytest.raises(UsageError, match="cannot be run, or the interpreter in its first line"):
        train(recipe(tiny, [], *settings), tmp_path / "run")


def test_what_the_server_started_ends_when_the_run_is_killed(tmp_path):
    command = ["sh", "-c", f"sleep 100 & echo $! > {tmp_path}/pid; wait"]
    script = f"""import asyncio, json, os, signal
from worldloop.envs.child_process import Child
async def main():
    child = await Child.start("worldloop.inference.vllm_process")
    await child.ask(json.dumps([{command!r}, {{}}, "{tmp_path}/log"]).encode())
    while not os.path.exists("{tmp_path}/pid"):
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)
asyncio.run(main())"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == -9
    deadline, pid = time.monotonic() + 10, int((tmp_path / "pid").read_text())
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_missing_vllm_is_named_before_the_model_is_loaded(tmp_path):
    with pytest.raises(UsageError, match=r"needs the program nowhere/vllm.*set cluster\.vllm_program"):
        train(recipe("model", [], "cluster={start_vllm: true, vllm_program: nowhere/vllm}"), tmp_path)


def test_a_server_that_is_down_is_named(tiny, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(UsageError, match=f"{url}: the connection failed.*fix cluster.vllm"):
            train(recipe(tiny, [url]), tmp_path)


@pytest.mark.parametrize("spoil", [{"finish_reason": "abort"}, {"logprobs": {"content": [{"logprob": -9999.0}] * 4}}])
def test_a_reply_that_the_server_spoilt_is_not_trained_on(tiny, tmp_path, spoil):
    class Failing(Vllm):
        def generate(self, body):
            answer = super().generate(body)
            answer["choices"][0] |= spoil if body["sampling_params"]["max_tokens"] == 4 else {}
            return answer

    with serving(Failing(tiny)) as url, pytest.raises(UsageError, match=r"(gave up|not finite)(.|\n)*episodes failed"):
        train(recipe(tiny, [url]), tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("agent.top_p=0.9", "after top_p and top_k"),
        ("cluster.vllm=['http://me:secret@localhost:1']", "put the key in VLLM_API_KEY"),
        ("cluster.start_vllm=true", "one process on one GPU"),
        ("cluster.ahead=1", "needs rollout workers"),
    ],
)
def test_settings_that_cannot_work_are_refused(setting, message):
    with pytest.raises(UsageError, match=message) as refusal:
        recipe("model", ["http://localhost:1"], setting)
    assert "secret" not in str(refusal.value)


@pytest.mark.hub
def test_an_image_that_becomes_tiles_is_sent_as_the_templates_one_placeholder():
    network = load_on_meta(ModelSettings(name=SMOLVLM, device="cpu"), MemorySettings())
    chat, content = network.renderer, ["One: ", noise(0), " two: ", noise(1, 64, 200), " done"]
    context = chat.encode([Message("user", Observation(*content))])
    parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in content]
    text = chat.processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    assert len(context) > 1000
    assert VllmEngine(ClusterSettings(), network)._prompts.fields(context)["token_ids"] == chat.tokenizer.encode(text)
