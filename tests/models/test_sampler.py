from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.games import as_episodes, converse, credit, gradient, learner, sampler
from worldloop import RunError
from worldloop.episode import Tokens
from worldloop.models import Sampling
from worldloop.models.drafts import Draft, extend
from worldloop.models.inputs import Layout, span_inputs
from worldloop.models.lru import LRU
from worldloop.models.packing import pack
from worldloop.training.batch import make_batch


def ids(conversations):
    return [[reply.trace.ids for reply in replies] for replies in conversations]


def watch(module, measure):
    seen = []
    module.register_forward_pre_hook(lambda _, arguments: seen.append(measure(arguments[0])))
    return seen


def prefixes(sequences):
    return {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}


@pytest.mark.parametrize("memory", [{"sample_tokens": 1}, {"sample_tokens": 400}, {"cache_tokens": 1}])
def test_budgets_do_not_change_what_is_sampled(network, memory):
    net = network("qwen3_vl")
    assert ids(converse(sampler(net, **memory), seeds=(0, 0, 1))) == ids(converse(sampler(net), seeds=(0, 0, 1)))


def test_the_fast_and_plain_paths_sample_the_same_tokens_as_rows_finish(network):
    fast, plain = network(), network(fast=False)
    for net in (fast, plain):
        net.chat.stop_ids = frozenset([net.chat.end_id, *range(40)])
    found = ids(converse(sampler(fast), seeds=range(8), max_tokens=12))
    assert len({len(reply) for replies in found for reply in replies}) > 4
    assert found == ids(converse(sampler(plain), seeds=range(8), max_tokens=12))


def test_sampling_computes_each_distinct_prefix_once(network, monkeypatch):
    net = network("llama")
    computed = []

    def count(network, rows):
        computed.extend(span.stop - span.start for row in rows for span in row)
        return span_inputs(network, rows)

    monkeypatch.setattr("worldloop.models.fast_engine.span_inputs", count)
    calls = watch(net.model.get_input_embeddings(), lambda tokens: tokens.shape)
    conversations = converse(sampler(net), seeds=(0, 0, 0, 1, 1, 1), images=False)
    decoded = sum(rows for rows, width in calls if width == 1)
    replies = [reply.trace for replies in conversations for reply in replies]
    assert decoded == sum(len(trace.ids) - 1 for trace in replies), "a finished row leaves the batch"
    needed = len(prefixes(trace.tokens.ids[:-1] for trace in replies))
    assert needed <= sum(computed) + decoded <= needed + 4  # two replies may start with the same token


def test_the_learner_runs_a_shared_prefix_once_and_takes_logits_only_for_replies(network):
    net = network("llama")
    trainer = learner(net, algorithm="grpo")
    batch = credit(as_episodes(converse(sampler(net), seeds=[3] * 4, images=False)), trainer)
    embedded = watch(net.model.get_input_embeddings(), torch.numel)
    logits = []
    net.model.get_output_embeddings().register_forward_hook(lambda *call: logits.append(call[2].shape[1]))
    gradient(trainer, batch)
    assert embedded == [len(prefixes(sample.tokens.ids[:-1] for sample in batch.all_samples))]
    assert logits == [len(batch.episodes)]


def test_a_frozen_tower_encodes_each_distinct_image_once(network):
    net = network(freeze_vision=True)
    encoded = watch(net.model.get_encoder("image").embeddings, len)
    trainer = learner(net, epochs=2)
    trainer.update(credit(as_episodes(converse(sampler(net), seeds=(1, 1, 3))), trainer), 0)
    assert sum(encoded) == 4


def test_the_end_token_after_a_cut_reply_carries_no_loss(network):
    net = network()
    ((first, second),) = converse(sampler(net), seeds=[0], max_tokens=3)
    (sample,) = make_batch(as_episodes([[first, second]])).all_samples
    added = len(first.trace.tokens)
    assert first.cut and sample.tokens.ids[added] == net.chat.end_id
    assert added not in sample.targets and len(sample.targets) == 6


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(temperature=1), [0.6, 0.3, 0.1]),
        (Sampling(temperature=0.5), [36 / 46, 9 / 46, 1 / 46]),
        (Sampling(temperature=1, top_k=2), [2 / 3, 1 / 3, 0]),
        (Sampling(temperature=1, top_p=0.7), [2 / 3, 1 / 3, 0]),
        (Sampling(temperature=0), [1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(network, sampling, expected):
    net = network(fast=False)
    logits = torch.full((4000, net.config.vocab_size), -1e4)
    logits[:, :3] = torch.tensor([0.6, 0.3, 0.1]).log()
    drafts = [Draft(Tokens(()), sampling, 1, seed) for seed in range(4000)]
    extend(net, drafts, logits)
    counts = Counter(draft.ids[0] for draft in drafts)
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx(expected, abs=0.025)
    assert len(counts) == sum(share > 0 for share in expected)


def test_running_out_of_memory_halves_the_budget_and_changes_nothing(network, caplog):
    net = network()
    expected = converse(sampler(net), seeds=range(4))
    limit = 2

    def refuse(_, arguments):
        if arguments[0].shape[1] == 1 and len(arguments[0]) > limit:
            raise torch.OutOfMemoryError

    net.model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert ids(converse(sampler(net, sample_tokens=1024), seeds=range(4))) == ids(expected)
    assert "trying again with memory.sample_tokens=512" in caplog.text
    limit = 0
    with pytest.raises(RunError, match="out of GPU memory, even with"):
        converse(sampler(net, sample_tokens=128))


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=12), st.integers(1, 40))
def test_in_a_packed_row_each_token_sees_exactly_its_own_prefix(sequences, budget):
    layouts = [Layout(np.array(s), np.array(s), np.arange(len(s))[None], np.array([]), ()) for s in sequences]
    rows = pack(layouts, budget, model_width=64)
    assert sorted(index for row in rows for index in row.paths) == list(range(len(sequences)))
    for row in rows:
        tokens = [token for layout, start, stop in row.spans for token in layout.ids[start:stop]]
        assert len(tokens) == len(prefixes(sequences[index] for index in row.paths))
        assert len(tokens) <= max(budget, *(len(sequences[index]) for index in row.paths))
        for index, path in row.paths.items():
            for length, column in enumerate(path, start=1):
                assert [tokens[j] for j in range(column + 1) if column < row.reach[j]] == sequences[index][:length]


def test_a_cache_drops_what_was_used_longest_ago():
    cache = LRU(4, len)
    cache.put("a", "xx")
    cache.put("b", "xx")
    cache.get("a")
    cache.put("c", "x")
    assert [cache.get(key) for key in "abc"] == ["xx", None, "x"]
