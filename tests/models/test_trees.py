"""The prefix trees of the sampler and the learner, and attention over them, against slow and obvious versions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.games import prefixes
from worldloop.inference.kv_cache import KVCache
from worldloop.models.attention import AttentionMetadata, QueryChunk
from worldloop.models.shared_prefix import Layout, pack

SEQUENCE = st.lists(st.integers(0, 2), min_size=1, max_size=9)


def tokens_of(call):
    return [token for layout, start, stop in call.spans for token in layout.ids[start:stop]]


@given(st.lists(st.tuples(SEQUENCE, st.integers(0, 8)), min_size=1, max_size=12), st.integers(1, 40), st.booleans())
def test_in_a_pack_each_token_sees_exactly_its_own_prefix(cases, budget, share):
    sequences = [sequence for sequence, _ in cases]
    picks = [np.arange(min(first, len(sequence) - 1), len(sequence)) for sequence, first in cases]
    layouts = [Layout(np.array(s), np.array(s), np.arange(len(s))[None], np.array([]), ()) for s in sequences]
    members, most = [], max(budget, *map(len, sequences))
    for trunk, branches in pack(layouts, picks, budget, share=share):
        assert len(trunk) <= most
        for index, path in trunk.paths.items():
            assert [tokens_of(trunk)[column] for column in path] == sequences[index][: len(path)]
        for branch in branches:
            members += branch.paths
            row, column = tokens_of(trunk) + tokens_of(branch), len(trunk)
            assert len(branch) <= most
            for (index, path), run in zip(branch.paths.items(), branch.runs, strict=True):
                assert [row[column] for column in path] == sequences[index]
                assert path[picks[index]].min() >= len(trunk)
                assert path[len(path) - run.size :].tolist() == [*range(column, column := column + run.size)]
            own = [sequences[index] for index in branch.paths]
            assert len(branch) <= len(prefixes(own)) if share else len(branch) == sum(map(len, own))
    assert sorted(members) == list(range(len(sequences)))


@given(st.lists(st.tuples(SEQUENCE, st.integers(0, 12), st.booleans()), min_size=1, max_size=20))
def test_the_store_gives_each_prefix_one_slot_and_keeps_what_is_needed(steps):
    store, written = KVCache(), {}
    for sequence, most, needed in steps:
        path, known = store.claim(sequence, -1)
        assert len(set(path)) == len(path) and 0 not in path
        assert [written[slot] for slot in path[:known]] == [tuple(sequence[: end + 1]) for end in range(known)]
        written |= {slot: tuple(sequence[: end + 1]) for end, slot in enumerate(path)}
        if not needed:
            store.release(path)
        store.shrink(most)
        assert len(store) <= most + needed * len(path) and store.slots <= 12 + 2 * 9
        if needed or most >= len(path):
            again, known = store.claim(sequence, -1)
            assert (again.tolist(), known) == (path.tolist(), len(path))
            for _ in range(1 + needed):
                store.release(path)


def test_the_store_drops_the_branch_that_was_used_longest_ago():
    store = KVCache()
    for sequence in ([1, 2, 3], [1, 4, 5], [1, 2, 3]):
        store.release(store.claim(sequence, -1)[0])
    store.shrink(3)
    assert [store.claim(sequence, -1)[1] for sequence in ([1, 2, 3], [1, 4, 5])] == [3, 1]


@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize("shared", [0, 7])
def test_a_plan_attends_as_each_token_would_alone(group, shared):
    generator = np.random.default_rng(0)
    torch.manual_seed(0)
    keys, values = torch.randn(2, 2000, 2, 8)

    def path(length):
        return np.concatenate([np.arange(1, shared + 1), generator.integers(10, 2000, length)])

    decoding = [path(length) for length in (1, 30, 4)]
    runs = [QueryChunk(size, path(length)) for size, length in [(300, 310), (5, 5), (0, 3), (6, 40), (1, 900)]]
    seen = decoding + [run.path[: len(run.path) - back] for run in runs for back in reversed(range(run.size))]
    queries = torch.randn(len(seen), 2 * group, 8)
    expected = [
        torch.einsum("hk,khd->hd", (0.3 * torch.einsum("hd,khd->hk", query, own_keys)).softmax(-1), own_values)
        for query, slots in zip(queries, seen, strict=True)
        for own_keys, own_values in [(states[slots].repeat_interleave(group, 1) for states in (keys, values))]
    ]
    plan = AttentionMetadata(runs, lambda *_: (keys, values), torch.device("cpu"), decoding)
    torch.testing.assert_close(plan.attend(None, queries, keys, values, 0.3), torch.stack(expected))


@pytest.mark.parametrize("window", [None, 50, 700])
@pytest.mark.parametrize("two_way", [None, "all", "sliding"])
@pytest.mark.parametrize("largest_mask", [2**18, 0])
def test_windows_and_images_that_attend_both_ways_match_a_dense_mask(monkeypatch, window, two_way, largest_mask):
    monkeypatch.setattr("worldloop.models.attention._LARGEST_MASK", largest_mask)
    monkeypatch.setattr("worldloop.models.attention._DECODED_KEYS", 900)
    torch.manual_seed(0)
    path, images = np.random.default_rng(0).permutation(900), [range(210, 280), range(600, 604)]
    queries, keys, values = inputs = [
        torch.randn(n, h, 8, requires_grad=True) for n, h in [(702, 4), (900, 2), (900, 2)]
    ]
    rows, columns = torch.tensor([99, 149, *range(200, 900)])[:, None], torch.arange(900)
    seen = columns <= rows
    for image in images if two_way == "all" or (two_way and window) else ():
        seen |= (image.start <= rows) & (rows < image.stop) & (columns < image.stop)
    seen &= columns > rows - (window or 900)
    states = (x.transpose(0, 1) for x in (queries, keys[path], values[path]))
    expected = torch.nn.functional.scaled_dot_product_attention(*states, seen, scale=0.3, enable_gqa=True).transpose(
        0, 1
    )
    runs, decoding = [QueryChunk(700, path, images)], [path[:100], path[:150]]
    plan = AttentionMetadata(runs, lambda *_: (keys, values), torch.device("cpu"), decoding, two_way=two_way)
    found = plan.attend(None, queries, keys, values, 0.3, window)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(output[2:].square().sum(), inputs) for output in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_large_scores_keep_their_precision_when_decoding_in_bfloat16():
    keys = torch.tensor([[[0.0, 0.0]], [[512.0, 1.0]], [[512.0, 0.0]]]).bfloat16()
    values, queries = torch.tensor([[[0.0]], [[1.0]], [[0.0]]]).bfloat16(), torch.ones(1, 1, 2).bfloat16()
    plan = AttentionMetadata([], lambda *_: (keys, values), torch.device("cpu"), [np.array([1, 2])])
    with torch.autocast("cpu", torch.bfloat16):
        assert plan.attend(None, queries, keys, values, 1.0).item() == pytest.approx(np.e / (1 + np.e), abs=0.005)
