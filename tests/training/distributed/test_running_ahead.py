import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.games import as_episodes, converse, gradient, learner, sampler, spec
from worldloop.inference.engine import PolicyVersion
from worldloop.models.logprobs import micro_batches
from worldloop.training.batch import make_batch
from worldloop.training.collector import RolloutSource
from worldloop.training.rl import assign_credit
from worldloop.training.rollout_worker import RolloutRequest, RolloutResult, TaskSlice

REQUEST = RolloutRequest(TaskSlice([spec("frozenlake")], 0, 2, (0, 1), None, 0, range(0)), PolicyVersion())


def test_a_stale_batch_has_the_policy_gradient_with_truncated_importance_weights(network):
    net = network("llama")
    episodes, trainer = as_episodes(converse(sampler(net), images=False)), learner(net, algorithm="reinforce_pp")
    noise = torch.Generator().manual_seed(0)
    for parameter in net.trainable().values():
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=noise)
    batch = assign_credit(episodes, trainer.stage.algorithm, trainer, importance_cap=1.2, off_policy=True)
    found = gradient(trainer, batch)

    trainer.optimizer.zero_grad()
    (micro,) = micro_batches(net, batch.all_samples, 4096)
    logprobs = micro.score(net, 0.7)[0]
    ratios = (logprobs.detach() - make_batch(episodes).sampled_logprobs[micro.index]).exp()
    assert ratios.min() < 0.8 and ratios.max() > 1.3  # PPO's clip alone would drop these tokens
    (-(ratios.clamp(max=1.2) * batch.advantages[micro.index] * logprobs).mean()).backward()
    expected = torch.cat([p.grad.flatten() for group in trainer.optimizer.param_groups for p in group["params"]])
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_first_draws_start_ahead_up_to_the_stages_end_and_further_draws_use_the_latest_weights():
    started = []

    async def submit(request):
        started.append((request.tasks.step, request.tasks.groups, request.version.step))
        assert request.tasks.spare == (0 if request.tasks.groups.start else 1)  # A further draw waits for all.
        return lambda: asyncio.sleep(0, RolloutResult([request.tasks.step]))

    def tasks(step, groups):
        return replace(REQUEST.tasks, step=step, groups=groups, spare=1)

    async def run():
        collector = SimpleNamespace(submit=submit, learner=SimpleNamespace(value_head=None, critic=None))
        source = RolloutSource(collector, tasks, None, ahead=2, end=14)
        asked = [(10, range(4)), (11, range(4)), (11, range(4, 6)), (12, range(4)), (13, range(4))]
        return [await source.episodes(step, groups) for step, groups in asked]

    assert asyncio.run(run()) == [[10], [11], [11], [12], [13]]
    assert started == [
        (10, range(4), 10),
        (11, range(4), 10),
        (12, range(4), 10),
        (13, range(4), 11),
        (11, range(4, 6), 11),
    ]


@pytest.mark.parametrize(("count", "sizes"), [(1, [5]), (2, [2, 3]), (8, [1] * 5)])
def test_a_requests_parts_have_every_group_once_and_in_order(count, sizes):
    shares = replace(REQUEST, tasks=replace(REQUEST.tasks, groups=range(3, 8))).split(count)
    assert [len(share.tasks.groups) for share in shares] == sizes
    assert [group for share in shares for group in share.tasks.groups] == [3, 4, 5, 6, 7]
