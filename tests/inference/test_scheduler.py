import asyncio
import threading
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.games import as_episodes, converse, credit, gradient, learner, logit_rows, prefixes, sampler, watch
from worldloop import Env, Observation, RunError, Step
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task
from worldloop.episode import Message, Tokens
from worldloop.inference.engine import SequenceState, draw, extend
from worldloop.models.base import Request, Sampling
from worldloop.recipes.schema import AgentSettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.training.batch import make_batch


def ids(conversations):
    return [[reply.trace.ids for reply in replies] for replies in conversations]


@pytest.mark.parametrize("memory", [{"sample_tokens": 1}, {"sample_tokens": 400}, {"cache_tokens": 1}])
def test_budgets_do_not_change_what_is_sampled(network, memory):
    net = network("qwen3_vl")
    assert ids(converse(sampler(net, **memory), seeds=(0, 0, 1))) == ids(converse(sampler(net), seeds=(0, 0, 1)))


def test_the_fast_and_plain_paths_sample_the_same_tokens_as_rows_finish(network):
    fast, plain = network(), network(fast=False)
    for net in (fast, plain):
        net.renderer.stop_ids = frozenset([net.renderer.end_id, *range(40)])
    found = ids(converse(sampler(fast), seeds=range(8), max_tokens=12))
    assert len({len(reply) for replies in found for reply in replies}) > 4
    assert found == ids(converse(sampler(plain), seeds=range(8), max_tokens=12))


@pytest.mark.parametrize("turns", [2, 20])
def test_sampling_computes_each_distinct_prefix_once(network, turns):
    net = network("llama")
    computed, model = watch(net.model.get_input_embeddings(), torch.numel), sampler(net)
    conversations = converse(model, seeds=(0, 0, 0, 1, 1, 1), images=False, turns=turns)
    needed = len(prefixes(replies[-1].trace.tokens.ids[:-1] for replies in conversations))
    assert model.computed_tokens == sum(computed) == needed


@pytest.mark.parametrize("temperature", [0.0, 0.1])
def test_replies_share_their_tokens_until_they_differ(network, temperature):
    net = network("llama")
    model, settings = sampler(net), {"seeds": [2] * 16, "images": False, "turns": 1, "temperature": temperature}
    conversations = converse(model, **settings)
    assert ids(conversations) == ids(converse(sampler(network("llama", fast=False)), **settings))
    replies = [replies[0].trace for replies in conversations]
    assert (len({trace.ids for trace in replies}) > 1) == (temperature > 0)
    assert model.computed_tokens == len(prefixes(trace.tokens.ids[:-1] for trace in replies))
    assert model.computed_tokens < len(replies[0].context) + 16 * 8 * 0.7
    model.kv_cache.shrink(0)
    assert len(model.kv_cache.take(model.kv_cache.slots)) == model.kv_cache.slots, "no slot is still held"


@pytest.mark.parametrize("tokens", [4096, 100])
def test_the_learner_runs_a_shared_prefix_once_and_takes_logits_only_for_replies(network, tokens):
    net = network("llama")
    trainer = learner(net, algorithm="grpo")
    batch = credit(as_episodes(converse(sampler(net), seeds=[3] * 4, images=False)), trainer)
    embedded = watch(net.model.get_input_embeddings(), torch.numel)
    logits = logit_rows(net)
    gradient(trainer, batch, tokens)
    # The token before the first reply is in each micro-batch, and not in their trunk.
    repeats = max(len(embedded) - 2, 0)
    assert (len(embedded) == 1) == (tokens == 4096) and max(embedded) <= tokens
    assert sum(embedded) == len(prefixes(sample.tokens.ids[:-1] for sample in batch.all_samples)) + repeats
    replies = {sample.tokens.ids[: target + 1] for sample in batch.all_samples for target in sample.targets}
    assert len(replies) <= sum(logits) <= len(batch.episodes)


def test_the_learner_takes_logits_once_for_replies_that_are_the_same(network):
    net = network("llama")
    trainer = learner(net, algorithm="grpo")
    batch = credit(as_episodes(converse(sampler(net), seeds=[3] * 4, images=False, temperature=0.0)), trainer)
    logits = logit_rows(net)
    assert trainer.backward(batch, 4096)[1].view(4, -1).std(0).max() == 0
    assert sum(logits) == len(batch.episodes) // 4


def test_ten_times_the_episodes_stay_within_the_budgets_and_compute_little_twice(network):
    net = network("llama")
    computed = watch(net.model.get_input_embeddings(), torch.numel)
    model = sampler(net, sample_tokens=320, cache_tokens=640)
    conversations = converse(model, seeds=[0] * 160, images=False, turns=3, temperature=2.0)
    needed = len(prefixes(replies[-1].trace.tokens.ids[:-1] for replies in conversations))
    assert model.kv_cache.slots <= 640 + 2 * 320 < needed / 5
    assert max(computed) <= 320 // 16 + 320 // 5, "a chunk of prefill, and replies of 5 tokens"
    assert sum(computed) <= 1.05 * needed, "more episodes begin than the cache can hold, so some first turns recur"


@pytest.mark.parametrize(("without", "overtakes"), [([], True), (["continuous_batching"], False)])
def test_a_late_request_joins_a_running_batch_and_leaves_it_first(network, without, overtakes):
    net = network("llama", without=without)
    net.renderer.stop_ids, model, ended = frozenset(), sampler(net), []

    async def ask(name, max_tokens):
        await model.generate(Request([Message("user", Observation(name))], Sampling(max_tokens=max_tokens)))
        ended.append(name)

    async def run():
        long = asyncio.create_task(ask("long", 60))
        while not model.computed_tokens:
            await asyncio.sleep(0)
        await asyncio.gather(long, ask("short", 5))

    asyncio.run(run())
    assert ended == (["short", "long"] if overtakes else ["long", "short"])


def test_a_batch_is_limited_by_its_distinct_tokens(network):
    net, sizes = network("llama"), []
    for shares in (True, False):
        net.enable(net.capabilities - (set() if shares else {"shared_prompts"}))
        converse(model := sampler(net, sample_tokens=200), seeds=[2] * 12, images=False, turns=1)
        sizes.append(max(model.batch_sizes))
    assert sizes == [12, 2], "a prompt of about 70 tokens, and replies of 9"


def test_an_environment_that_is_stuck_holds_up_no_other_episode(network):
    others_ended, ended = threading.Event(), []

    class Stuck(Env):
        max_turns = 3

        def reset(self, seed):
            self.seed = seed
            return Observation("Well?")

        def step(self, action):
            return Step(Observation("Well?"), success=self.seed > 0 or others_ended.wait(30))

    def note(episode):
        ended.append(episode.seed)
        if len(ended) == 5:
            others_ended.set()

    class Answering:
        model = sampler(network("llama"))

        async def generate(self, request):
            return replace(await self.model.generate(request), text="<answer>go</answer>")

    async def run():
        tasks = [Task(EnvSpec("stuck"), seed, seed, seed) for seed in range(6)]
        async with EnvPool() as pool:
            return await play(
                Answering(), tasks, Agent.from_settings(AgentSettings(max_tokens=4)), pool, on_episode=note
            )

    with mock.patch("worldloop.envs.pool.env_class", return_value=Stuck):
        episodes = asyncio.run(run())
    assert ended[-1] == 0 and all(episode.success and len(episode.turns) == 3 for episode in episodes)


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
    assert first.cut and sample.tokens.ids[added] == net.renderer.end_id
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
    sequences = [SequenceState(Tokens(()), sampling, 1, seed) for seed in range(4000)]
    extend(net, sequences, logits)
    counts = Counter(sequence.ids[0] for sequence in sequences)
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx(expected, abs=0.025)
    assert len(counts) == sum(share > 0 for share in expected)


def test_a_draw_is_the_inverse_of_the_cumulative_distribution():
    generator = torch.Generator().manual_seed(0)
    weights = torch.rand(3, 1000, generator=generator) * (torch.rand(3, 1000, generator=generator) < 0.1)
    weights[2, :300] = weights[2, 700:] = 0
    rows = torch.randint(3, (500,), generator=generator)
    uniform = torch.rand(500, generator=generator, dtype=torch.float64)
    rows[:2], uniform[:2] = 2, torch.tensor([0.0, 1 - 2**-53], dtype=torch.float64)
    cumulative = weights.double().cumsum(-1)[rows]
    assert torch.equal(draw(weights, rows, uniform), (cumulative <= uniform[:, None] * cumulative[:, -1:]).sum(-1))


def test_running_out_of_memory_halves_the_budget_and_changes_nothing(network, caplog):
    net = network()
    expected = converse(sampler(net), seeds=range(4))
    limit = 48

    def refuse(_, arguments):
        if arguments[0].numel() > limit:
            raise torch.OutOfMemoryError

    net.model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert ids(converse(sampler(net, sample_tokens=1024), seeds=range(4))) == ids(expected)
    assert "trying again with memory.sample_tokens=512" in caplog.text
    limit = 0
    with pytest.raises(RunError, match="out of GPU memory, even with"):
        converse(sampler(net, sample_tokens=128))
