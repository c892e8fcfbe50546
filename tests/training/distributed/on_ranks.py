"""A program for torchrun. It compares sharded gradients with one process's, and then trains.

Arguments: a folder, with the tiny models in `models`, and the type of device.
"""

import ctypes
import gc
import json
import os
import re
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from tests.games import as_episodes, converse, credit, gradient, learner, sampler
from tests.quick_runs import LOTTERY, quick
from tests.tiny_models import load
from tests.vllm_server import Vllm, serving
from worldloop import UsageError, train
from worldloop.episode import Message, Observation, Reply, Tokens
from worldloop.models.loading import export
from worldloop.models.logprobs import Sample
from worldloop.models.policy_model import gathered, local, sharded_like
from worldloop.recipes.schema import MemorySettings
from worldloop.training.batch import make_batch
from worldloop.training.distributed.fsdp import ShardedLearner, partition_batch
from worldloop.training.distributed.rpc import join, join_torchrun

PPO = {"kl": 0.1, "kl_in": "loss", "entropy": 0.01}
TRAINED_TOWER = {"freeze_vision": False}
CASES = {
    "a value head": {"model": "nano", "settings": TRAINED_TOWER, "algorithm": PPO},
    "a second model as the critic, with checkpointing": {
        "model": "qwen2_5_vl",
        "settings": TRAINED_TOWER | {"memory": MemorySettings(activation_checkpointing=True)},
        "algorithm": PPO | {"critic": "model"},
    },
    "the top-k KL": {"model": "nano", "algorithm": PPO | {"kl_estimator": "top_k"}},
    "a rank with no image": {"model": "qwen3_vl", "settings": TRAINED_TOWER, "second": "text"},
    "a rank with no image, under LoRA": {
        "model": "nano",
        "settings": TRAINED_TOWER | {"lora": {"rank": 3}},
        "second": "text",
    },
    "a rank with no loss": {"model": "nano", "settings": TRAINED_TOWER, "algorithm": PPO, "second": "nothing"},
    "a rank with no loss, on the plain path": {"model": "qwen2_5_vl", "settings": {"fast": False}, "second": "nothing"},
    "a rank with no loss, under GSPO": {"model": "nano", "algorithm": "gspo", "second": "nothing"},
    "episodes that lie on two ranks, under GSPO": {"model": "nano", "algorithm": "gspo", "apart": True},
    "unequal numbers of micro-batches": {"model": "nano", "algorithm": "dr_grpo", "tokens": 64},
    "a correction on one rank": {"model": "nano", "algorithm": {"hindsight": 1}},
    "tied weights": {"model": "gpt2", "algorithm": "grpo"},
    "a frozen tower, from mapped weights": {"model": "qwen2_5_vl", "algorithm": PPO, "mapped": True},
    "LoRA and a second model, from mapped weights": {
        "model": "llama",
        "settings": {"lora": {"rank": 3}, "memory": MemorySettings(activation_checkpointing=True)},
        "algorithm": PPO | {"critic": "model"},
        "mapped": True,
    },
    "LoRA in bfloat16, from mapped weights": {
        "model": "nano",
        "settings": {"lora": {"rank": 4}, "dtype": "bfloat16", "freeze_vision": True},
        "mapped": True,
    },
    "a copy on each rank": {"model": "nano", "shard_over": 1},
    "bfloat16": {"model": "nano", "settings": {"dtype": "bfloat16"}, "algorithm": PPO},
}
RUN = (*LOTTERY, "stages.sft.lr=1e-3", "stages.rl.algorithm={kl: 0.01, kl_target: 0.1, critic: model}")


def served(folder, url, *more):
    settings = [f"model.name={folder / 'models/qwen2_5_vl'}", "model.device=cpu", f"cluster.vllm=[{url}]"]
    settings += ["stages.sft.steps=1", "stages.rl={kind: rl, steps: 3, tasks: 2, lr: 1e-3, algorithm: {kl: 0.01}}"]
    return quick(*LOTTERY, *settings, "evaluation={episodes: 2, greedy: false, every: 0, controls: false}", *more)


def episodes_for(network, second, apart):
    model = sampler(network)
    talks = converse(model, images=network.renderer.sees)
    if second == "text":
        talks = talks[:2] + converse(model, (3, 4), images=False)
    if apart:  # turns that do not go on from one another
        talks = [[talks[0][0]], [talks[1][0], talks[2][0], talks[3][0]], [talks[1][1]]]
    return as_episodes(talks)


def hand_of(batch, ranks, second):
    if second is None or ranks.size == 1:
        return partition_batch(batch, None, ranks.size)[ranks.rank]
    held = [(index >= 2 and second == "text") == bool(ranks.rank) for index in range(len(batch.samples))]
    samples = [
        own if mine else [Sample(Tokens(()), one.targets) for one in own]
        for own, mine in zip(batch.samples, held, strict=True)
    ]
    return replace(batch, samples=samples)


def shift(trainer):
    """The same on any number of ranks. It moves the weights off the sampler's, the reference's and zero."""
    noise = torch.Generator().manual_seed(0)
    for parameter in (parameter for group in trainer.optimizer.param_groups for parameter in group["params"]):
        rows = trainer._rows(0.01 * torch.randn(parameter.shape, generator=noise))
        local(parameter).add_(rows.to(trainer.policy.device))


def compare(folder, ranks, model, settings=None, algorithm=None, second=None, tokens=4096, apart=False, **ranks_own):
    settings = {"device": ranks.kind, "dtype": "float32", **(settings or {})}
    network = load(folder / "models" / model, **settings)
    recipe = quick(f"cluster.shard_over={ranks_own.get('shard_over') or ranks.size}")
    whole = load(folder / "models" / model, scratch=folder, **settings) if ranks_own.get("mapped") else network.clone()
    sharded = learner(network, made=ShardedLearner(whole, recipe, ranks), algorithm=algorithm or {})
    alone, episodes = learner(network, algorithm=algorithm or {}), episodes_for(network, second, apart)
    shift(alone), shift(sharded)
    batch = credit(episodes, alone)
    if alone.objective.hindsight:
        batch = replace(batch, corrections=[batch.samples[1], *[[]] * (len(episodes) - 1)])
    expected, hand = gradient(alone, batch), hand_of(batch, ranks, second)

    reads = ["logprobs", *["values"] * bool(alone.critic), *["reference_logprobs"] * bool(alone.reference)]
    gaps = [getattr(sharded, read)(hand.all_samples) - getattr(alone, read)(batch.all_samples) for read in reads]
    if batch.reference_likeliest is not None:
        gaps.append((sharded.reference_likeliest(hand.all_samples) - batch.reference_likeliest)[:, 0].flatten())
    sharded.backward(hand.split(None, network.device)[0], tokens)
    parameters = [parameter for group in sharded.optimizer.param_groups for parameter in group["params"]]
    found = torch.cat([parameter.grad.full_tensor().flatten() for parameter in parameters])
    metrics, own = sharded.update(hand, 0), alone.update(batch, 0)
    return {
        "gradient": ((found - expected).norm() / expected.norm()).item(),
        "forward": torch.cat(gaps).abs().max().item(),
        "metrics": max(abs(metrics[name] - own[name]) / max(abs(own[name]), 1) for name in own),
        "held": sum(parameter.to_local().numel() for parameter in parameters) / len(expected),
    }


def muon_gap(folder, ranks):
    """How far whitened Muon's steps on the ranks are from one process's, with a checkpoint after the second of four."""
    network = load(folder / "models/llama", device=ranks.kind, dtype="float32", lora={"rank": 17})
    settings, before = {"algorithm": "dr_grpo", "optimizer": "whitened_muon"}, network.snapshot()
    sharded = learner(network, made=ShardedLearner(network.clone(), quick(), ranks), **settings)
    alone, noise = learner(network, **settings), torch.Generator().manual_seed(0)
    (saved := folder / "muon").mkdir(exist_ok=True)
    for step in range(4):
        for name, weight in network.trainable().items():
            weight.grad = torch.randn(weight.shape, generator=noise).to(weight.device)
            shard = sharded.policy.trainable()[name]
            shard.grad = sharded_like(shard, weight.grad)
        alone.optimizer.step(), sharded.optimizer.step()
        if step == 1:
            sharded.save(saved)
            torch.distributed.barrier()
            sharded.optimizer.state.clear()
            sharded.restore(saved)
    found, expected = (
        torch.cat([(gathered(weight) - before[name]).flatten() for name, weight in one.policy.trainable().items()])
        for one in (sharded, alone)
    )
    return ((found - expected).norm() / expected.norm()).item()


@contextmanager
def peak_memory():
    """Gives a list that ends up with the most that the process has allocated meanwhile. Mapped files are left out."""
    gc.collect()
    ctypes.CDLL(None).mallopt(-3, 2**16)  # From this size on, memory that is freed goes back to the system at once.
    done, sizes, peak = threading.Event(), [], []

    def sample():
        while not sizes or not done.wait(0.002):
            sizes.append(1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))

    (thread := threading.Thread(target=sample, daemon=True)).start()
    yield peak
    done.set()
    thread.join()
    peak.append(max(sizes) - sizes[0])


def share_held(folder, ranks, model, lora):
    """The most of a model's float32 weights that this rank holds, from loading it to exporting it."""
    settings = {"lora": {"rank": 2}} if lora else {}
    with peak_memory() as peak:
        whole = load(folder / "models" / model, scratch=folder, without=["packed_weights", "kept_memory"], **settings)
        sharded = learner(whole, made=ShardedLearner(whole, quick("cluster.workers=1"), ranks), kind="sft")
        trace = whole.renderer.demonstration([Message("user", Observation("Hi"))], "Yes")
        batch = make_batch(as_episodes([[Reply("Yes", trace=trace)]] * 2))
        if lora:  # Otherwise a rank's gradients and optimiser state alone are larger than the model.
            sharded.update(hand_of(batch, ranks, None), 0)
        sharded.gather()
        if not ranks.rank:
            export(whole, folder / f"exported {lora}")
    return peak[0] / sum(4 * weight.numel() for weight in whole.model.parameters())


def main(folder, kind):
    size = int(os.environ["WORLD_SIZE"])
    ranks = join_torchrun(quick(f"model.device={kind}")) if size > 1 else join(kind, 120, on_one_machine=True)
    if size > 1 and kind == "cpu":
        share_held(folder, ranks, "llama", True)  # so that imports do not count
        held = [share_held(folder, ranks, "deep", lora) for lora in (True, False)]
        (folder / f"held {ranks.rank}.json").write_text(json.dumps(held))
    results = {name: compare(folder, ranks, **case) for name, case in CASES.items()}
    results["whitened Muon"] = muon_gap(folder, ranks)
    if not ranks.rank:
        (folder / "gradients.json").write_text(json.dumps(results))
    if size > 1 and kind == "cpu":
        with serving(Vllm(folder / "models/qwen2_5_vl")) as url:  # Only the first rank's address is used.
            for steps in (2, 3):
                train(served(folder, url, f"stages.rl.steps={steps}"), folder / "served")
    if size > 1:
        train(quick(*RUN, "stages.rl.steps=2"), folder / "begun on two")
        train(quick(*RUN), folder / "begun on one")
        try:
            train(quick(*RUN, "envs=['tests.games:BrokenOnRankOne']"), folder / "broken")
        except UsageError as error:
            (folder / "error.txt").write_text(str(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
