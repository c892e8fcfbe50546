import os
import re
import signal

import psutil
import pytest

from tests.library.test_objects import Asks, loaded, logits_of, noise_env, with_steps
from tests.programs.clients import say, user, write_tasks
from tests.quick_runs import LOTTERY, quick, start
from tests.ray_nodes import ray_nodes
from tests.vllm_server import Vllm, serving
from worldloop import RunError, UsageError, Watcher, train
from worldloop.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def address():
    with ray_nodes(2, 2) as address:
        yield f"cluster.address={address}"


class After(Watcher):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def row(self, row):
        if (row["step"], row["kind"]) == (self.step, "train"):
            self.act()


def steps_of(out):
    return [row for row in RunFolder(out).metrics() if row["kind"] == "train"]


def processes(text, role):
    return [int(number) for number in re.findall(rf"{role} \d is process (\d+) on 127.0.0.1", text)]


def test_a_worker_that_is_killed_in_mid_step_costs_no_step_and_no_episode(address, tmp_path, caplog):
    caplog.set_level("INFO", "worldloop")
    settings = (*LOTTERY, "model.lora.rank=2", "stages.rl.group_size=2", "stages.sft.lr=1e-3")
    train(quick(*settings), tmp_path / "here")
    trap = After(6, lambda: (tmp_path / "trap").write_text(str(signal.SIGKILL.value)))
    on_ray = (f"envs.0.options.trap={tmp_path / 'trap'}", "evaluation.every=0", "cluster.workers=2", address)
    train(quick(*settings, *on_ray), tmp_path / "ray", watcher=trap)

    here, there = steps_of(tmp_path / "here"), steps_of(tmp_path / "ray")
    assert [row["workers_lost"] for row in there] == [0] * 6 + [1, 0]
    for name in ("step", "episodes", "env_steps", "reply_tokens", "mean_reward"):
        assert [row[name] for row in there] == [row[name] for row in here]
    assert max(row["parity_gap"] for row in there[4:]) < 1e-4
    assert re.search(r"rollout worker \d died; its tasks are played again", caplog.text)
    assert len(processes(caplog.text, "rollout worker")) == 2


def test_a_killed_learner_ends_the_job_and_the_same_command_resumes_it(address, tiny_folder, tmp_path, caplog):
    """With all the parts at once: FSDP2, a worker that runs ahead, and vLLM."""
    caplog.set_level("INFO", "worldloop")
    kill = After(2, lambda: os.kill(processes(caplog.text, "learner rank")[1], signal.SIGKILL))
    with serving(Vllm(model := tiny_folder("qwen2_5_vl"))) as url:
        cluster = f"cluster={{learners: 2, workers: 1, ahead: 2, vllm: ['{url}']}}"
        settings = (f"model={{name: {model}, lora: {{rank: 2}}}}", "envs.0.options.wait=0.2", "evaluation.every=0")
        recipe = quick(*LOTTERY, *settings, cluster, address)
        with pytest.raises(RunError, match=r"learner rank 1 \(process \d+ on 127.0.0.1\) died.*Run the same command"):
            train(recipe, tmp_path, watcher=kill)
        started = [*processes(caplog.text, "learner rank"), *processes(caplog.text, "rollout worker")]
        assert train(recipe, tmp_path)["steps"] == 8 and "resuming from step" in caplog.text

    rows = steps_of(tmp_path)
    assert [row["step"] for row in rows] == [*range(1, 9)]
    assert [row["staleness"] for row in rows[4:]] == [0, 1, 2, 2]
    assert ["importance" in row for row in rows[4:]] == [False, True, True, True]
    assert rows[4]["parity_gap"] < 1e-4 and 0.5 < rows[-1]["effective_share"] < 1
    assert len(started) == 3 and not any(map(psutil.pid_exists, started))


def test_a_private_cluster_stays_on_loopback_and_ctrl_c_saves_and_ends_it(tmp_path):
    job = start(
        tmp_path,
        *LOTTERY,
        "stages.sft.steps=100000",
        "logging.checkpoint_every=100000",
        "evaluation.every=0",
        "cluster.learners=1",
    )
    try:
        next(line for line in job.stderr if " train " in line)
        family = psutil.Process(job.pid).children(recursive=True)
        listening = [c.laddr.ip for one in family for c in one.net_connections() if c.status == psutil.CONN_LISTEN]
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130 and "Run the same command to resume" in job.stderr.read()
    finally:
        job.kill()
    assert listening and {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}
    assert RunFolder(tmp_path).checkpoints() == [steps_of(tmp_path)[-1]["step"]]
    assert [one for one in psutil.wait_procs(family, 10)[1] if one.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("cluster.workers=5", "need 5 CPUs, and the Ray cluster has 4"),
        ("cluster={workers: 2, worker_gpus: 0.5}", "need 1 GPUs, and the Ray cluster has 0"),
    ],
)
def test_a_cluster_that_is_too_small_is_refused(address, tmp_path, setting, message):
    with pytest.raises(UsageError, match=message):
        train(quick(setting, address), tmp_path)


def test_python_objects_and_a_watchers_request_reach_rays_processes(address, tiny_folder, tmp_path):
    model, tokenizer = loaded(tiny_folder("llama"))
    before, cluster = logits_of(model), {"learners": 1, "workers": 1, "address": address.partition("=")[2]}
    objects = {
        "model": model,
        "processor": tokenizer,
        "envs": noise_env(),
        "rewards": lambda completions: [2] * len(completions),
    }
    summary = train(with_steps(1000) | {"cluster": cluster}, tmp_path, watcher=Asks(stop=1), **objects)
    assert summary["stopped"] and summary["steps"] == len(steps_of(tmp_path)) < 1000
    assert steps_of(tmp_path)[0]["reward_parts"]["lambda"] == 2 and not logits_of(model).equal(before)


def test_a_program_calls_an_endpoint_on_a_worker_that_samples_from_vllm(address, tiny_folder, tmp_path):
    async def talks(client, task):
        messages = await say(client, [*await say(client, [user(task["question"])]), user("More.")])
        return hash(messages[-1]["content"]) % 100 / 100

    envs = [{"name": "program", "options": {"function": talks, "tasks": write_tasks(tmp_path)}}]
    with serving(Vllm(tiny_folder("qwen2_5_vl"))) as url:
        cluster = {"workers": 1, "address": address.partition("=")[2], "vllm": [url]}
        model = {"name": str(tiny_folder("qwen2_5_vl")), "lora": {"rank": 2}}
        train(with_steps(2) | {"cluster": cluster}, tmp_path / "run", model=model, envs=envs)
    rows = steps_of(tmp_path / "run")
    assert [row["mean_turns"] for row in rows] == [2, 2]
    assert all(row["parity_gap"] < 1e-4 and row["grad_norm"] > 0 and not row["errors"] for row in rows)
