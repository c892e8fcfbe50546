"""The GPU's attention kernels against the reference, as far as a CPU can run them."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests import flash_stand_in
from worldloop.inference.kernel_checks import Heads, decode_error, flash_error
from worldloop.models import flash
from worldloop.models.attention import AttentionMetadata, QueryChunk

pytest.importorskip("triton")
CPU = torch.device("cpu")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton's interpreter is off")


@interpreted
@pytest.mark.parametrize(
    ("seed", "heads", "dtype", "programs"),
    [
        (0, Heads(4, 2, 16), torch.float32, 24),
        (1, Heads(9, 3, 24), torch.float32, 1),
        (2, Heads(1, 1, 64), torch.float32, 512),
        (3, Heads(20, 1, 8), torch.float32, 8),
        (4, Heads(16, 2, 128), torch.float16, 16),  # The interpreter has no bfloat16.
    ],
)
def test_the_decoding_kernel_equals_the_reference_on_random_trees(
    monkeypatch, seed, heads, dtype, programs, record_property
):
    monkeypatch.setattr("worldloop.models.decode_kernel._PROGRAMS", programs)
    record_property("error", error := decode_error(heads, dtype, CPU, seed))
    assert error < (2e-6 if dtype == torch.float32 else 2e-3)


@pytest.mark.slow
def test_the_decoding_kernel_compiles_for_ampere_and_hopper(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "tests.models.compile_kernels"], capture_output=True, env=variables)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    made = json.loads(done.stdout)
    # A 24 GB card gives a block 99 KB of shared memory.
    assert len(made) == 8 and all(
        for_target and size > 1000 and shared < 99 * 1024 for for_target, size, shared in made
    )


@pytest.mark.parametrize("function", [flash_stand_in.varlen_attn, flash_stand_in.varlen_attn_of_torch_2_11])
@pytest.mark.parametrize("gathered", [2**18, 300])
def test_the_arguments_of_flash_attention_give_the_references_outputs_and_gradients(monkeypatch, function, gathered):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", function)
    monkeypatch.setattr("worldloop.models.flash._GATHERED_KEYS", gathered)
    assert flash_error(Heads(6, 2, 16), torch.float32, CPU) < 1e-5


def kept_bytes(runs, use_flash, window=None):
    """What attention makes and keeps for the backward pass. torch's own flash attention runs on shapes alone."""
    tokens, kept = sum(run.size for run in runs), {}
    queries, keys, values = (torch.zeros(tokens, heads, 8, requires_grad=True) for heads in (2, 1, 1))

    def keep(tensor):
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    metadata = AttentionMetadata(runs, lambda _, *states: states, CPU, prefill=flash.kernels if use_flash else None)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        assert metadata.attend(None, queries, keys, values, 1.0, window).shape == queries.shape
    return sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize("window", [None, 1024])
@pytest.mark.parametrize("use_flash", [True, False], ids=["flash", "reference"])
def test_memory_for_attention_grows_linearly(use_flash, window, record_property):
    lengths = [2048, 4096, 8192, 16384, 32768]
    each = [kept_bytes([QueryChunk(n, np.arange(n))], use_flash, window) / n for n in lengths]
    record_property("bytes_per_token", each)
    assert min(each) > 4 * 8 * 4 and all(longer <= 1.01 * shorter for shorter, longer in itertools.pairwise(each))


def test_many_replies_to_one_long_prompt_do_not_each_keep_its_keys():
    prompt = np.arange(4000)
    replies = [QueryChunk(10, np.concatenate([prompt, 4000 + 10 * i + np.arange(10)])) for i in range(64)]
    alone = kept_bytes([QueryChunk(4000, prompt)], True)
    assert kept_bytes([QueryChunk(4000, prompt), *replies], True) < 2 * alone


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [Heads(16, 2, 128), Heads(9, 3, 64), Heads(8, 4, 256)], ids=str)
def test_the_kernels_equal_the_reference_on_the_device(device, heads, record_property):
    if device == "cpu":
        pytest.skip("the tests above rehearse this")
    errors = [check(heads, torch.bfloat16, torch.device(device)) for check in (decode_error, flash_error)]
    record_property("errors", errors)
    assert max(errors) < 0.03
