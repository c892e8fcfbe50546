"""Sampling alone: different prompts of one length, each with a reply of one length, at a temperature of 1.

On a CPU the peer is CTranslate2. On a GPU it is transformers' `generate`.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import transformers

from benchmarks.race import models
from benchmarks.race.options import ROOT, TRL_PYTHON, Options
from benchmarks.race.report import machine, progress, publish
from benchmarks.race.workloads import RULES, SMOLLM
from worldloop.episode import Message, Observation, Tokens
from worldloop.inference.loading import load_policy
from worldloop.inference.parity import local_engine
from worldloop.models.base import Request, Sampling
from worldloop.recipes.schema import MemorySettings, ModelSettings

Prompts = Sequence[Sequence[int]]
Sampler = Callable[[Prompts], list[int]]
"""Samples a reply to each prompt, and returns their lengths."""


@dataclass(frozen=True)
class Shape:
    prompts: int
    prompt_tokens: int
    reply_tokens: int

    @property
    def tokens(self) -> int:
        return self.prompts * (self.prompt_tokens + self.reply_tokens)


SHAPES = {"cpu": Shape(16, 100, 64), "cuda": Shape(128, 1744, 256)}


def prompts_for(folder: Path, shape: Shape, seed: int) -> Prompts:
    """Words in a random order, so that prompts share next to nothing."""
    words = transformers.AutoTokenizer.from_pretrained(folder).encode(RULES, add_special_tokens=False)
    generator = random.Random(seed)
    return [generator.choices(sorted(set(words)), k=shape.prompt_tokens) for _ in range(shape.prompts)]


def worldloop(folder: Path, shape: Shape, device: str, dtype: str, without: Sequence[str] = ()) -> Sampler:
    settings = ModelSettings(name=str(folder), device=device, dtype=dtype, without=list(without))
    memory = MemorySettings()
    policy = asyncio.run(load_policy(settings, memory, training=False))
    policy.renderer.stop_ids, engine = frozenset(), local_engine(policy, memory)

    async def replies(prompts: Prompts) -> list[int]:
        sampling = Sampling(shape.reply_tokens, 1.0)
        requests = [Request([Message("user", Observation(str(i)))], sampling, i) for i in range(len(prompts))]
        # The peers are given ids, and so is the engine.
        with mock.patch.object(policy.renderer, "encode", lambda m, _: Tokens(tuple(prompts[int(m[0].content.text)]))):
            done = await asyncio.gather(*map(engine.generate, requests))
        await engine.sleep()
        torch.cuda.empty_cache()
        return [len(reply.trace.ids) for reply in done]

    return lambda prompts: asyncio.run(replies(prompts))


def generate(folder: Path, shape: Shape, device: str, dtype: str) -> Sampler:
    sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    model_class = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = model_class.from_pretrained(folder, dtype=getattr(torch, dtype), use_kernels=False).to(device)

    def replies(prompts: Prompts) -> list[int]:
        ids, length = torch.tensor(prompts, device=device), shape.reply_tokens
        settings = {"do_sample": True, "top_k": 0, "min_new_tokens": length, "max_new_tokens": length}
        rows = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings).tolist()
        torch.cuda.empty_cache()  # for the samplers in other processes
        return [len(row) - shape.prompt_tokens for row in rows]

    return replies


@contextmanager
def in_process(python: Path | str, side: str, arguments: Sequence[object], path: Path = ROOT) -> Iterator[Sampler]:
    """A sampler in a process of its own, which looks for modules in `path` first."""
    command = list(map(str, [python, "-m", f"benchmarks.race.{side}_side", *arguments]))
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")]))}
    with subprocess.Popen(command, cwd=ROOT, env=env, stdin=-1, stdout=-1, text=True) as process:

        def replies(prompts: Prompts) -> list[int]:
            print(json.dumps(prompts), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{side} stopped with status {process.wait()}"))

        yield replies


def measure(samplers: dict[str, Sampler], folder: Path, shape: Shape, steps: int) -> dict[str, list[float]]:
    """The samplers take turns on the same prompts, after one round that is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in samplers}
    for step in range(steps + 1):
        prompts = prompts_for(folder, shape, step)
        for name in list(samplers)[:: -1 if step % 2 else 1]:
            began = time.perf_counter()
            lengths = samplers[name](prompts)
            seconds[name] += [time.perf_counter() - began] * (step > 0)
            if lengths != [shape.reply_tokens] * shape.prompts:
                raise SystemExit(f"{name} did other work: its replies have {lengths} tokens")
            progress(f"round {step}: {name} took {time.perf_counter() - began:.1f} s")
    return seconds


def main(options: Options) -> None:
    device, dtype, shape = options.device, options.dtype, SHAPES[options.device]
    folder = models.prepare(options.model or SMOLLM, options.out / "bench-models", device)
    with ExitStack() as stack:
        samplers = {}
        if options.release:  # Its default budget would hold only a few of the sequences at once.
            arguments = folder, shape.reply_tokens, device, dtype, shape.tokens
            release = in_process(sys.executable, "release", arguments, options.release / "src")
            samplers["release 15f68f7"] = stack.enter_context(release)
        if device == "cpu" and not options.model and dtype == "float32":
            arguments = folder, shape.reply_tokens, torch.get_num_threads()
            samplers["CTranslate2"] = stack.enter_context(in_process(TRL_PYTHON, "ctranslate2", arguments))
        else:
            samplers["generate"] = generate(folder, shape, device, dtype)
        samplers = {"worldloop": worldloop(folder, shape, device, dtype), **samplers}
        for name in options.only:
            samplers[f"without {name}"] = worldloop(folder, shape, device, dtype, [name])
        seconds = measure(samplers, folder, shape, options.steps)
    rows = [["Sampler", "Seconds", "Range", "New tokens a second", "Times as long"]]
    for name, own in seconds.items():
        rate, ratio = shape.prompts * shape.reply_tokens / median(own), median(own) / median(seconds["worldloop"])
        rows.append([name, f"{median(own):.1f}", f"{min(own):.1f} to {max(own):.1f}", f"{rate:.0f}", f"{ratio:.2f}"])
    publish(rows, {"machine": machine(device), "seconds": seconds}, options.out / "bench-sampling.json")
