"""The benchmarks' harnesses, on tiny models. Nothing here is timed, and TRL is not needed."""

import ast
import importlib
import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import commit, record
from benchmarks.critic import explained, figures
from benchmarks.race import flops, race, workloads
from benchmarks.race.options import Options
from benchmarks.race.runner import Runner, make_job
from benchmarks.suite.learned import line
from tests.quick_runs import quick
from worldloop import train
from worldloop.episode import Tokens
from worldloop.models.logprobs import Sample
from worldloop.runs.folder import RunFolder


def test_worldloops_side_does_the_stated_work_on_fresh_tasks(tmp_path):
    workload = replace(workloads.WORKLOADS["vision_multi_turn"], model="qwen2.5-vl-tiny", group_size=2, turns=2)
    with Runner("worldloop", make_job(workload, Options(steps=2, out=tmp_path))) as runner:
        first, second = runner.step(), runner.step()
    assert (first["work"]["reply_tokens"], first["work"]["images"]) == (4 * 2 * 48, 4 * 2)
    assert first["parity_gap"] < 1e-4 and first["work"]["tokens"] > 4 * (200 + 2 * 48)
    assert first["sampler_tokens"] == first["distinct_tokens"]
    with pytest.raises(SystemExit, match="not given the same work"):
        race.check_same_work([first["work"], second["work"]])


def test_no_two_observations_are_the_same_after_a_groups_first():
    seen = [
        workloads.observation(True, task, member, turn) for task in (1, 2) for member in range(8) for turn in range(3)
    ]
    assert len({image.tobytes() for image in seen}) == 2 + 2 * 8 * 2


def test_the_count_of_flops_matches_a_hand_calculation(network):
    net = network("llama", lora={"rank": 4})
    samples = [Sample(Tokens((1, 2, 3, 4, 9)), np.array([3, 4])), Sample(Tokens((1, 2, 3, 5, 9)), np.array([3, 4]))]
    assert flops.count(net, samples) == (5, 1 + 2 + 3 + 4 + 4, 3)
    # Two layers of width 64, with keys and values of width 32 and an MLP of width 96.
    frozen = 2 * 5 * 2 * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 96)
    adapter = 2 * 5 * 2 * 4 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 96))
    attention, head = 2 * 14 * 2 * 2 * 64, 2 * 3 * 64 * net.config.vocab_size
    assert flops.needed(net, samples) == {
        "sampling": frozen + adapter + attention + head,
        "learning": 2 * frozen + 3 * adapter + 3 * attention + 2 * head,
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--steps", "0"], "1 or more"),
        (["techniques", "--only", "lean_layer"], 'did you mean "lean_layers"'),
        (["--set", "x"], "KEY="),
        (["--set", "memory.train_token=5"], 'did you mean "micro_batch_tokens"'),
        (["--trl", "micro_batch=3"], "[1, 2, 4, 8, 16]"),
        (["--trl", "route=rollout_func"], "on vision_multi_turn"),
        (["--out", "README.md/x"], "cannot write"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(arguments, cause):
    result = subprocess.run([sys.executable, "-m", "benchmarks.race", *arguments], capture_output=True, text=True)
    assert result.returncode == 2 and cause in result.stderr


@pytest.mark.parametrize(("scale", "share"), [(1.0, 0.2), (0.5, 0.15), (0.0, 0.0)])
def test_the_explainable_variance_is_that_of_the_true_values(scale, share):
    generator = np.random.default_rng(0)
    values = generator.normal(3, 1, 20_000)
    returns = values[:, None] + generator.normal(0, 2, (20_000, 2))
    # Of a variance of 1 + 4, the true values explain 1, and half of them leave (1/2)**2 of that.
    assert explained(returns, scale * values) == pytest.approx((0.2, share), abs=0.015)


def test_each_run_of_a_benchmark_is_saved_with_its_commit_even_if_it_fails(tmp_path, monkeypatch, capsys):
    (tmp_path / "counted.py").write_text("import sys\nprint('| 0.5 |', sys.argv[1])\nsys.exit(int(sys.argv[1]))")
    monkeypatch.chdir(tmp_path)
    assert [record("counted", [code], tmp_path / "figures" / "counted.jsonl") for code in "03"] == [0, 3]
    runs = list(map(json.loads, (tmp_path / "figures" / "counted.jsonl").read_text().splitlines()))
    assert [(run["output"], run["exit_code"]) for run in runs] == [(["| 0.5 | 0"], 0), (["| 0.5 | 3"], 3)]
    assert runs[0]["commit"] == commit() and capsys.readouterr().out == "| 0.5 | 0\n| 0.5 | 3\n"


def test_a_commit_says_whether_the_files_have_changed_since(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    assert commit(tmp_path) is None
    (tmp_path / "file").write_text("1")
    for arguments in (["init"], ["add", "file"], ["commit", "-m", "First"], ["tag", "-am", "A release", "v1"]):
        git(*arguments)
    assert commit(tmp_path) == git("rev-parse", "--short", "HEAD")
    (tmp_path / "file").write_text("2")
    assert commit(tmp_path) == git("rev-parse", "--short", "HEAD") + "-dirty"


def test_an_interrupted_benchmark_ends_and_keeps_what_it_had_printed(tmp_path, monkeypatch):
    source = "import os, signal, time\nprint('first row')\ntime.sleep(1)\nos.kill(os.getppid(), signal.SIGUSR1)\n"
    (tmp_path / "endless.py").write_text(source + "time.sleep(100)")
    monkeypatch.chdir(tmp_path)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        assert record("endless", [], tmp_path / "endless.jsonl") == -signal.SIGTERM
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert json.loads((tmp_path / "endless.jsonl").read_text())["output"] == ["first row"]


def test_a_benchmarks_peak_memory_does_not_include_torch_from_the_runner(tmp_path):
    (tmp_path / "peak.py").write_text("import resource\nprint(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)")
    program = "import os, pathlib, sys; from benchmarks.__main__ import record; os.chdir(sys.argv[1])\n"
    program += "record('peak', [], pathlib.Path('peak.jsonl'))"
    kilobytes = int(subprocess.check_output([sys.executable, "-c", program, tmp_path]))
    assert kilobytes < 100_000


def test_returns_that_are_all_the_same_are_refused():
    with pytest.raises(SystemExit, match="no variance to explain"):
        figures(np.zeros((2, 2)), np.array([0.1, 0.2]))


def test_a_tasks_line_has_the_scores_before_rl_and_after_it_with_the_controls(tmp_path):
    drawing = "envs=[{name: svg, options: {size: 32, scorers: {pixels: 1}}}]"
    settings = ["agent.strategy=no_think", "rewards={state: 0, prediction: 0}", "stages.rl.steps=1", "seed=4"]
    summary = train(quick(drawing, *settings), tmp_path)
    for row, value in zip(summary["tests"], (0.1, 0.2, 0.3, 0.4), strict=True):  # An untrained model draws nothing.
        row |= {"score": value, "score_interval": (0, 1)}
    (tmp_path / "summary.json").write_text(json.dumps(json.loads((tmp_path / "summary.json").read_text()) | summary))
    constant = summary["controls"]["constant"]["score"]
    assert constant > 0.5 and line("svg", RunFolder(tmp_path)) == (
        f"| svg | 4 | 0.100 (0.000 to 1.000) | 0.200 | 0.300 (0.000 to 1.000) | 0.400 | 0.000 | {constant:.3f} |"
    )


def test_the_benchmarks_import_only_names_that_the_project_has():
    wanted = {
        (node.module, alias.name)
        for file in (Path(__file__).parents[1] / "benchmarks").rglob("*.py")
        if file.name != "release_side.py"  # It runs in a checkout of an earlier release.
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in ("benchmarks", "worldloop", "tests")
        for alias in node.names
        if not alias.name.startswith("trl_") and ".trl_" not in node.module  # TRL has an environment of its own.
    }
    assert len(wanted) > 100
    for module, name in sorted(wanted):
        assert hasattr(importlib.import_module(module), name) or importlib.import_module(f"{module}.{name}")
