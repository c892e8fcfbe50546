"""Compares worldloop's losses and gradients with those of TRL's GRPOTrainer, on one tiny model and one batch."""

import asyncio
import json
import random
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from benchmarks.race.options import ROOT, TRL_PYTHON
from worldloop.episode import Ending, Episode, Observation, Reply, Tokens, TokenTrace, Turn
from worldloop.inference.loading import load_policy
from worldloop.models.base import Sampling
from worldloop.models.logprobs import logprobs
from worldloop.models.nano import nano_tokenizer
from worldloop.recipes.schema import MemorySettings, ModelSettings, Stage
from worldloop.training.batch import make_batch
from worldloop.training.learner import Learner
from worldloop.training.rl import assign_credit, policy_objective

KL = {"grpo": 0.04, "dr_grpo": 0.0, "dapo": 0.0, "gspo": 0.0}
GROUPS, GROUP_SIZE, TURNS, REPLY_TOKENS, TEMPERATURE = 3, 4, 3, 12, 0.7
TOLERANCE = 1e-4


def save_model(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer = nano_tokenizer([])
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def random_episode(index: int, generator: random.Random) -> Episode:
    """Rewards go up to 100, since TRL adds 1e-4 to a group's spread where the formula has 1e-6."""

    def ids(source: random.Random, most: int) -> tuple[int, ...]:
        return tuple(source.randrange(256) for _ in range(source.randint(2, most)))

    context, turns = Tokens(ids(random.Random(index // GROUP_SIZE), 9)), []
    for _ in range(generator.randint(1, TURNS)):
        trace = TokenTrace(context, reply := ids(generator, REPLY_TOKENS), (0.0,) * len(reply))
        turns.append(Turn(Observation(), Reply("", trace=trace), rewards={"task": generator.uniform(0, 100) / TURNS}))
        context = trace.tokens + Tokens(ids(generator, 5))
    return Episode("random", index, tuple(turns), Ending.TURN_LIMIT, group=index // GROUP_SIZE, max_turns=TURNS)


def for_trl(episode: Episode, old: torch.Tensor, reference: torch.Tensor) -> dict[str, object]:
    ((sample,),) = make_batch([episode]).samples
    start, ids = int(sample.targets[0]), sample.tokens.ids
    mask = torch.zeros(len(ids) - start, dtype=torch.bool).index_fill(0, torch.tensor(sample.targets - start), True)
    spread = {"logprobs": old, "reference": reference}
    return {
        "prompt_ids": ids[:start],
        "completion_ids": ids[start:],
        "env_mask": mask.int().tolist(),
        "reward": episode.reward,
        **{key: torch.zeros(len(mask)).masked_scatter(mask, values).tolist() for key, values in spread.items()},
    }


def compare(folder: Path) -> bool:
    torch.manual_seed(0)
    save_model(folder / "model")
    network = asyncio.run(load_policy(ModelSettings(name=str(folder / "model"), device="cpu"), MemorySettings()))
    generator = random.Random(0)
    episodes = [random_episode(index, generator) for index in range(GROUPS * GROUP_SIZE)]
    batch = make_batch(episodes)
    now, owner = logprobs(network, batch.all_samples, 4096, TEMPERATURE), batch.episodes
    # Tokens' ratios scatter widely. Episodes' ratios are, in turn, below, inside and above GSPO's narrow range.
    noise = 0.4 * torch.randn_like(now)
    noise -= (torch.bincount(owner, noise) / torch.bincount(owner))[owner]
    old, reference = now + noise + torch.tensor([0.05, 1e-4, -0.05])[owner % 3], now + 0.3 * torch.randn_like(now)
    job = {"group_size": GROUP_SIZE, "max_length": TURNS * REPLY_TOKENS, "temperature": TEMPERATURE, "kl": KL}
    job["episodes"] = [for_trl(one, old[owner == i], reference[owner == i]) for i, one in enumerate(episodes)]
    (folder / "batch.json").write_text(json.dumps(job))
    subprocess.run([TRL_PYTHON, "-m", "benchmarks.losses.trl_side", folder], cwd=ROOT, check=True)

    print("| Preset | Ratios below, above the range | Loss | TRL's | Gradient's relative gap |\n|---|---|---|---|---|")
    agreed = True
    for name, kl in KL.items():
        stage = Stage(kind="rl", steps=1, lr=1.0, group_size=GROUP_SIZE, algorithm={"name": name, "kl": kl})
        algorithm, theirs = stage.algorithm, load_file(folder / f"{name}.safetensors")
        learner = Learner(network, 64)
        learner.begin_stage(stage, policy_objective(algorithm, Sampling(REPLY_TOKENS, TEMPERATURE)))
        credited = assign_credit(episodes, algorithm, learner)
        credited = replace(credited, sampled_logprobs=old, old_logprobs=old, reference_logprobs=reference)
        loss = learner.backward(credited, 64)[0]["loss"]
        own, other = (
            torch.cat([parameter.grad.flatten() for parameter in network.trainable().values()]),
            torch.cat([theirs[key].flatten() for key in network.trainable()]),
        )
        gap = ((own - other).norm() / other.norm()).item()
        ratios = (torch.bincount(owner, now - old) / torch.bincount(owner) if name == "gspo" else now - old).exp()
        below, above = int((ratios < 1 - algorithm.clip_low).sum()), int((ratios > 1 + algorithm.clip_high).sum())
        print(f"| `{name}` | {below}, {above} of {len(ratios)} | {loss:.6f} | {theirs['loss']:.6f} | {gap:.1e} |")
        agreed &= gap < TOLERANCE and abs(loss - theirs["loss"].item()) < 1e-5 and below > 0 and above > 0
    return agreed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(0 if compare(Path(scratch)) else "worldloop and TRL disagree")
