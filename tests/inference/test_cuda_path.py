"""The path that a GPU takes, run on a CPU with Triton's interpreter and a stand-in for flash attention."""

import asyncio
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests import flash_stand_in
from tests.games import as_episodes, converse, credit, gradient, learner, sampler, watch
from tests.tiny_models import byte_tokenizer, load
from worldloop.episode import Message, Observation
from worldloop.inference import decode_step
from worldloop.inference.decode_step import DecodeStep, padded_size
from worldloop.inference.kv_cache import KVCache
from worldloop.models import flash
from worldloop.models.attention import decode_kernels
from worldloop.models.base import Request, Sampling
from worldloop.models.loading import load_on_meta
from worldloop.models.policy_model import CUDA_PATH, FAST_PATH
from worldloop.recipes.schema import MemorySettings, ModelSettings
from worldloop.training.batch import make_batch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/training/test_gpu.py runs the real path")
SlotTableKernel = pytest.importorskip("worldloop.models.decode_kernel").SlotTableKernel  # Triton is only on Linux.
WITHOUT_GRAPHS = FAST_PATH | CUDA_PATH - {"cuda_graphs"}


@pytest.fixture(autouse=True)
def flash_calls(monkeypatch):
    calls = []

    def counted(query, *arguments, enable_gqa=False, **options):
        calls.append(query.shape)
        return flash_stand_in.varlen_attn(query, *arguments, enable_gqa=enable_gqa, **options)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", counted)
    monkeypatch.setattr("worldloop.models.decode_kernel._PROGRAMS", 1)  # The interpreter runs them one at a time.
    monkeypatch.setattr(decode_step, "_FEWEST_ROWS", 2)
    return calls


class Replayed:
    """Stands in for a CUDA graph. Like one, it refers to the tensors of its capture, and writes to the same outputs."""

    def __init__(self, run, inputs, other):
        self.run, self.shape, self.outputs = run, inputs.shape, run(inputs)
        self.tensors = self.addresses()

    def addresses(self):
        step = self.run.__self__
        return [x.data_ptr() for x in (step.table, *(x for pair in step._kv_cache._tensors.values() for x in pair))]

    def __call__(self, inputs):
        assert inputs.shape == self.shape and self.addresses() == self.tensors
        return tuple(old.copy_(new) for old, new in zip(self.outputs, self.run(inputs), strict=True))


def by_the_reference(kernel, queries, keys, values, scale):
    """Stands in for the decoding kernel, which is slow to interpret. It reads the same table."""
    table, lanes, lengths = kernel._paths
    paths = [
        table[lane, :length][-kernel._window :].long().numpy() for lane, length in zip(lanes, lengths, strict=True)
    ]
    return next(decode_kernels(paths, keys.device)).attend(queries, keys, values, scale)


@pytest.mark.parametrize(("name", "interpreted"), [("qwen2_5_vl", False), ("gemma3", False), ("mistral", True)])
def test_it_gives_the_references_tokens_and_gradient(network, monkeypatch, name, interpreted):
    monkeypatch.setattr(decode_step, "CapturedStep", Replayed)
    if not interpreted:
        monkeypatch.setattr(SlotTableKernel, "attend", by_the_reference)
    settings = {"seeds": (0, 1), "max_tokens": 3, "images": False} if interpreted else {"seeds": (0, 0, 1, 2, 3)}
    net, found = network(name, freeze_vision=False), []
    for capabilities in (FAST_PATH, FAST_PATH | CUDA_PATH):
        net.enable(capabilities)
        trainer, engine = learner(net, algorithm="grpo"), sampler(net, sample_tokens=1600)
        batch = credit(as_episodes(converse(engine, **settings)), trainer)
        found.append((batch, gradient(trainer, batch)))
    (expected, expected_gradient), (batch, vector) = found
    assert [sample.tokens for sample in batch.all_samples] == [sample.tokens for sample in expected.all_samples]
    torch.testing.assert_close(batch.sampled_logprobs, expected.sampled_logprobs, atol=1e-5, rtol=0)
    assert (vector - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


def test_a_pass_makes_one_call_of_flash_attention_in_each_layer_of_the_tower_and_the_text_model(network, flash_calls):
    net = network("qwen2_5_vl", freeze_vision=False)
    trainer = learner(net, algorithm="grpo")
    batch = credit(as_episodes(converse(sampler(net), seeds=(0, 0, 2))), trainer)
    net.enable(WITHOUT_GRAPHS)
    gradient(trainer, batch)
    assert [heads for _, heads, _ in flash_calls] == [2, 2, 4, 4]


def scaled(function, factor):
    return lambda *arguments, **options: factor * function(*arguments, **options)


@pytest.mark.parametrize("lost", ["flash_attention", "decode_kernel", "flash_tower", "cuda_graphs"])
def test_a_technique_that_fails_or_differs_is_turned_off_alone(network, monkeypatch, caplog, lost):
    monkeypatch.setattr("worldloop.inference.parity.available", lambda _: FAST_PATH | CUDA_PATH)
    monkeypatch.setattr(SlotTableKernel, "attend", scaled(by_the_reference, 1.2 if lost == "decode_kernel" else 1))
    if lost != "cuda_graphs":  # On a CPU, a real graph fails by itself.
        monkeypatch.setattr(decode_step, "CapturedStep", Replayed)
    if lost == "flash_attention":
        monkeypatch.setattr(flash._FlashBatch, "attend", scaled(flash._FlashBatch.attend, 1.2))
    if lost == "flash_tower":
        implementations = transformers.AttentionInterface._global_mapping
        monkeypatch.setitem(
            implementations, flash.TOWER_IMPLEMENTATION, lambda _, q, *__, **___: (q.transpose(1, 2), None)
        )
    net = network("qwen2_5_vl")
    assert (FAST_PATH | CUDA_PATH) - net.capabilities == {lost, *["cuda_graphs"] * (lost == "decode_kernel")}
    assert [record.message.split()[0] for record in caplog.records] == [lost]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.seen.append((function.__name__, getattr(result, "shape", None)))
        return result


@pytest.mark.parametrize(
    ("settings", "most"),
    [({}, 1032), ({"lora": {"rank": 2}}, 1357)],
    ids=["all weights", "LoRA"],
)
def test_the_captured_step_has_few_operations_and_reads_no_value(
    tmp_path, monkeypatch, settings, most, record_property
):
    """On `meta` no tensor has values, so neither a shape nor the host can depend on one. Views count as operations."""
    tokenizer = byte_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=len(tokenizer), num_hidden_layers=36, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    net = load_on_meta(ModelSettings(name=str(tmp_path), dtype="bfloat16", **settings), MemorySettings())
    net.enable(WITHOUT_GRAPHS)
    monkeypatch.setattr(net, "autocast", lambda: torch.autocast("cpu", torch.bfloat16))
    operations = Operations()

    class Launch:
        def __getitem__(self, grid):
            return lambda *_, **__: operations.seen.append(("triton", grid))

    for kernel in ("attend_split", "join_splits"):
        monkeypatch.setattr(f"worldloop.models.decode_kernel.{kernel}", Launch())
    step, inputs = (
        DecodeStep(net, KVCache(100), net.for_sampling()),
        torch.empty(5, 8, dtype=torch.int64, device="meta"),
    )
    with torch.inference_mode():
        step.run(inputs)  # which allocates the KV cache
        operations.seen.clear()
        with operations:
            logits, _ = step.run(inputs)
    record_property("operations", len(operations.seen))
    assert logits.shape == (8, len(tokenizer)) and Counter(name for name, _ in operations.seen)["triton"] == 2 * 36
    assert len(operations.seen) <= most


def test_a_decoding_step_reads_from_the_device_once(network, monkeypatch):
    net, reads = network("llama"), []
    net.enable(WITHOUT_GRAPHS)
    net.renderer.stop_ids = frozenset()
    monkeypatch.setattr(SlotTableKernel, "attend", lambda _, queries, *__: queries)
    for name in ("tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"):
        own = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *a, own=own, name=name: reads.append(name) or own(*a))

    def reads_for(tokens):
        reads.clear()
        asyncio.run(sampler(net).generate(Request([Message("user", Observation("Hi"))], Sampling(tokens, top_p=0.9))))
        return Counter(reads)

    assert reads_for(13) - reads_for(3) == {"tolist": 10}


def test_batches_have_few_sizes_and_little_padding(monkeypatch):
    monkeypatch.undo()
    sizes = np.array([padded_size(rows) for rows in range(1, 257)])
    assert sorted(set(sizes)) == [8, 16, 32, 64, 128, 192, 256] and (sizes >= np.arange(1, 257)).all()


def test_a_pool_from_free_memory_holds_the_batch_and_earlier_turns_and_no_more(network, monkeypatch):
    net = network("llama")
    monkeypatch.setattr("worldloop.inference.tree_engine.pool_tokens", lambda policy, share: 600)
    settings = {"seeds": [0] * 40, "images": False, "turns": 3, "temperature": 2.0}
    engine = sampler(net, sample_tokens=64)
    found = make_batch(as_episodes(converse(engine, **settings)))
    assert engine.kv_cache.capacity == 601 and engine.kv_cache.slots > 500 and max(engine.batch_sizes) > 20
    monkeypatch.setattr("worldloop.inference.tree_engine.pool_tokens", lambda policy, share: 10**7)
    converse(roomy := sampler(net, sample_tokens=64), **settings)
    assert roomy.kv_cache.capacity <= 2 * roomy.kv_cache.slots + 2
    monkeypatch.undo()
    expected = make_batch(as_episodes(converse(sampler(net), **settings)))
    torch.testing.assert_close(found.sampled_logprobs, expected.sampled_logprobs)


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4, "target_modules": ["v_proj", "up_proj"]}}])
def test_in_bfloat16_the_sampler_casts_no_weight_and_holds_frozen_ones_once(tiny_folder, settings):
    net = load(tiny_folder("qwen3"), dtype="bfloat16", **settings)
    assert net.uses("packed_weights")
    engine, shapes = sampler(net), {weight.shape for weight in net.model.parameters() if weight.ndim == 2}
    embedded = watch(net.model.get_input_embeddings(), torch.numel)
    converse(engine, seeds=[0], images=False, turns=1)
    with Operations() as operations:
        converse(engine, seeds=[1], images=False, turns=1)
    assert len(embedded) > 8 and not [one for one in operations.seen if "to" in one[0] and one[1] in shapes]
    if settings:
        attention = net.model.model.layers[0].self_attn
        assert len({x.weight.untyped_storage().data_ptr() for x in (attention.q_proj, attention.v_proj)}) == 1
