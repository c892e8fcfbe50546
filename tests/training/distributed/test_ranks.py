import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.quick_runs import quick
from tests.tiny_models import load
from tests.training.distributed.on_ranks import CASES, RUN
from worldloop import UsageError, evaluate, train
from worldloop.checkpoints import load_tensors
from worldloop.envs.frozenlake import FrozenLake
from worldloop.episode import ImageSpan, Tokens
from worldloop.runs.folder import RunFolder
from worldloop.training.distributed.fsdp import owners
from worldloop.training.distributed.learner_group import _CLOSE, _OPEN, follow
from worldloop.training.distributed.rpc import DISMISS, _Images


def torchrun(folder, tiny_folder, ranks, kind):
    for name in {case["model"] for case in CASES.values()} | ({"deep"} if ranks > 1 else set()):
        shutil.copytree(tiny_folder(name), folder / "models" / name)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [*launcher, "-m", "tests.training.distributed.on_ranks", folder, kind]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=500, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads((folder / "gradients.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("ranks")
    train(quick(*RUN), folder / "all on one")
    train(quick(*RUN, "stages.rl.steps=2"), folder / "begun on one")
    torchrun(folder, tiny_folder, 2, "cpu")
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_gradient_of_one_process(folder, case, record_property):
    found = json.loads((folder / "gradients.json").read_text())[case]
    record_property("gradient", found["gradient"])
    assert found["gradient"] < (0.1 if "bfloat16" in case else 1e-5)
    assert max(found["forward"], found["metrics"]) < (0.1 if "bfloat16" in case else 1e-4)
    assert found["held"] == 1 if case == "a copy on each rank" else 0.5 <= found["held"] < 0.6


def test_whitened_muon_takes_the_steps_of_one_process_and_resumes(folder):
    assert json.loads((folder / "gradients.json").read_text())["whitened Muon"] < 1e-3


def test_no_rank_ever_holds_the_whole_model(folder, record_property):
    held = [json.loads((folder / f"held {rank}.json").read_text()) for rank in range(2)]
    record_property("share_of_the_model", held)
    assert all(0.4 < share < 0.9 for shares in held for share in shares)
    source, exported = (load_file(folder / name / "model.safetensors") for name in ("models/deep", "exported False"))
    torch.testing.assert_close(exported, {name: weight.float() for name, weight in source.items()}, rtol=0, atol=0)


def test_ranks_that_map_the_model_resume_and_serve_the_weights_of_each_step(folder):
    run = RunFolder(folder / "served")
    rows = [row for row in run.metrics() if row["stage"] == "rl" and row["kind"] == "train"]
    assert len(rows) == 3 and all(row["parity_gap"] < 1e-4 and row["grad_norm"] > 0 for row in rows)
    torch.testing.assert_close(
        load(run.model).trainable(), dict(load_tensors(run.checkpoint(4) / "policy.safetensors"))
    )
    # The second rank gets one or two images of noise, 64 by 64, for the values, the reference and the update.
    assert all(0 < row["image_bytes_sent"] < 2 * 1.01 * 64 * 64 * 3 for row in rows)


def test_an_image_goes_to_a_rank_once_in_a_step_and_compressed():
    image = FrozenLake().reset(0).images[0]
    image.info["from"] = "a table"
    tokens, sender, receiver = Tokens((1, 2), (ImageSpan(image, 7, 2),)), _Images(), _Images()
    first, again, to_another = (sender.dumps(tokens, rank) for rank in (1, 1, 2))
    sender.begin(1)
    assert len(again) < 200 < len(first) == len(to_another) == len(sender.dumps(tokens, 1)) < len(image.tobytes()) / 5
    for message in (first, again):
        (span,) = (received := receiver.loads(message)).image_spans
        assert received == tokens and (span.image.tobytes(), span.image.info) == (image.tobytes(), image.info)


def state_of(checkpoint):
    files = (load_tensors(checkpoint / f"{part}.safetensors") for part in ("policy", "learner"))
    return {name: tensor for tensors in files for name, tensor in tensors.items()}


def assert_alike(one, other):
    """Adam turns rounding into whole steps where a gradient is all but zero, so this compares by the mean."""
    one, other = state_of(one), state_of(other)
    assert {name: one[name].shape for name in other} == {name: tensor.shape for name, tensor in other.items()}
    for kind in ("lm_head", "critic/", "reference/", "exp_avg", "/step", "kl/"):
        ours, theirs = (torch.cat([s[n].flatten() for n in other if kind in n]) for s in (one, other))
        assert (ours - theirs).abs().mean() <= 1e-3 * theirs.abs().mean(), kind


def test_a_run_that_two_ranks_saved_resumes_on_one(folder):
    run, alone = RunFolder(folder / "begun on two"), RunFolder(folder / "all on one")
    names = {path.stem for path in run.checkpoint(6).glob("*.safetensors")}
    assert names == {f"{part}-0000{rank}-of-00002" for part in ("policy", "learner") for rank in (1, 2)}
    assert evaluate("frozenlake", run.checkpoint(6)).scores.episodes == 3
    assert train(quick(*RUN), run.path)["steps"] == 8
    assert_alike(run.checkpoint(8), alone.checkpoint(8))


def test_a_run_that_one_process_saved_resumes_on_two_ranks(folder):
    run, alone = RunFolder(folder / "begun on one"), RunFolder(folder / "all on one")
    assert_alike(run.checkpoint(8), alone.checkpoint(8))
    rows = [row for row in run.metrics() if row["kind"] == "train"]
    assert ["rank_imbalance" in row for row in rows] == [False] * 6 + [True] * 2
    assert [row["episodes"] for row in rows] == [4] * 8 and rows[-1]["parity_gap"] < 1e-4


def test_an_environment_that_fails_on_one_rank_names_it(folder):
    assert re.match(r"learner rank 1 on \S+: .*lacks a file.*\n2 of 4 episodes", (folder / "error.txt").read_text())


def test_a_rank_that_cannot_see_the_run_says_so_and_does_not_start_from_other_weights(tmp_path):
    commands, answers = iter([(_OPEN, (quick(), tmp_path / "elsewhere")), (_CLOSE, ()), (DISMISS, ())]), []
    asyncio.run(follow(SimpleNamespace(rank=3, recv=lambda: next(commands), reply=lambda *one: answers.extend(one))))
    assert re.fullmatch(r"learner rank 3 on \S+: it cannot see .*elsewhere; put --out on a disk .*", str(*answers))


def test_a_missing_shard_is_named(folder, tmp_path):
    shutil.copytree(RunFolder(folder / "begun on one").checkpoint(8), tmp_path, dirs_exist_ok=True)
    (tmp_path / "policy-00002-of-00002.safetensors").unlink()
    with pytest.raises(UsageError, match=r"cannot read .*policy-00002-of-00002"):
        load_tensors(tmp_path / "policy.safetensors")


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=60), st.integers(1, 9))
def test_no_rank_has_more_than_an_even_share_of_tokens_and_one_sequence(lengths, ranks):
    owned = owners(lengths, ranks)
    assert owned == sorted(owned) and 0 <= owned[0] <= owned[-1] < ranks
    assert np.bincount(owned, lengths).max() <= sum(lengths) / ranks + max(lengths)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("cluster.learners=2", "would both start the ranks"),
        ("cluster.shard_over=4", "must divide torchrun's 6 ranks"),
        ("model.device=cuda:1", "each rank takes a GPU of its own"),
    ],
)
def test_settings_that_do_not_suit_torchrun_are_refused(monkeypatch, tmp_path, setting, message):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "6")
    with pytest.raises(UsageError, match=message):
        train(quick(setting), tmp_path)


@pytest.mark.gpu
def test_fsdp_on_the_device_gives_the_gradient_of_one_process(tmp_path, tiny_folder, device, record_property):
    """With one GPU, and in its rehearsal on a CPU, there is one rank."""
    ranks = min(torch.cuda.device_count(), 2) if device == "cuda" else 1
    cases = torchrun(tmp_path, tiny_folder, ranks, device)
    record_property("ranks", ranks)
    record_property("gradient", {case: found["gradient"] for case, found in cases.items()})
    for case, found in cases.items():
        assert found["gradient"] < (0.1 if "bfloat16" in case else 1e-3), case
