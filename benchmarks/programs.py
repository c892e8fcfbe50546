"""What an agent program costs. `step` times one task as an `Env` and as a program. `memory` runs many programs."""

import argparse
import asyncio
import gc
import json
import random
import sys
import tempfile
import time
from os.path import commonprefix
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

from worldloop import Env, Episode, Observation, Step
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task
from worldloop.inference.engine import PolicyVersion
from worldloop.inference.loading import load_policy
from worldloop.inference.parity import local_engine
from worldloop.models.nano import build_nano
from worldloop.recipes.schema import AgentSettings, MemorySettings, ModelSettings, NanoSettings, Stage
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.training.learner import Learner
from worldloop.training.rl import assign_credit, policy_objective

RULES, FOLLOW_UP = "You are a poet.", "Now write one more line."
AGENT = Agent.from_settings(AgentSettings(max_tokens=16, temperature=1.0))
# It needs only the standard library, so that 64 of them start quickly. Every fifth kills itself in mid-stream.
STREAMER = """
import http.client, json, os, sys
number, messages = int(sys.argv[1]), []
for turn in range(2):
    messages.append(dict(role="user", content="Task %d." % number))
    connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    key = dict(Authorization="Bearer " + os.environ["OPENAI_API_KEY"])
    connection.request("POST", "/v1/chat/completions", json.dumps(dict(messages=messages, stream=True)), key)
    response = connection.getresponse()
    if turn and number % 5 == 0:
        response.read(10)
        os.kill(os.getpid(), 9)
    chunks = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    messages.append(dict(role="assistant", content=text))
print(json.dumps(dict(reward=1, said=[message["content"] for message in messages[1::2]])))
"""


def question(number: int) -> str:
    return f"Write a line about the number {number}."


class Poem(Env):
    instructions, strategy, blocking = RULES, "raw", False

    def reset(self, seed: int) -> Observation:
        self.lines = 0
        return Observation(question(seed))

    def step(self, action: str) -> Step:
        self.lines += 1
        is_last = self.lines == 2
        return Step(Observation(FOLLOW_UP), random.Random(action.strip()).random() * is_last, terminated=is_last)


async def poet(client: Any, task: dict[str, int]) -> float:
    messages = [{"role": "system", "content": RULES}]
    for asked in (question(task["number"]), FOLLOW_UP):
        messages.append({"role": "user", "content": asked})
        reply = await client.chat.completions.create(model="any", messages=messages)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return random.Random(messages[-1]["content"].strip()).random()


async def compare_steps(model: str, tasks: Path, rounds: int) -> dict[str, Any]:
    """The two take turns on the same tasks and random streams, after a round that is not timed. No weight changes."""
    memory, stage = MemorySettings(), Stage(kind="rl", steps=1, lr=1e-4, group_size=4, algorithm="grpo")
    policy = await load_policy(ModelSettings(name=model, lora={"rank": 16}, device="cpu", dtype="float32"), memory)
    engine, learner = local_engine(policy, memory), Learner(policy, memory.train_tokens)
    learner.begin_stage(stage, policy_objective(stage.algorithm, AGENT.sampling))
    program = EnvSpec("program", {"function": f"{__file__}:poet", "tasks": str(tasks)})
    specs, seconds, gaps = {"env": EnvSpec(f"{__file__}:Poem"), "program": program}, {"env": [], "program": []}, []
    async with EnvPool() as pool:
        for step in range(rounds + 1):
            gradients, tokens = [], []
            for name in list(specs)[:: -1 if step % 2 else 1]:
                drawn = [Task(specs[name], 4 * step + n // 4, n // 4, 16 * step + n) for n in range(16)]
                began = time.perf_counter()
                await engine.load_weights(PolicyVersion(step))
                batch = assign_credit(await play(engine, drawn, AGENT, pool), stage.algorithm, learner)
                tokens.append([samples[-1].tokens.ids for samples in batch.samples])
                learner.optimizer.zero_grad()
                learner.backward(batch.split(None, policy.device)[0], memory.train_tokens)
                seconds[name] += [round(time.perf_counter() - began, 2)] * (step > 0)
                gradients.append(torch.cat([weight.grad.flatten() for weight in policy.trainable().values()]))
            # Rounding in another batch can change a draw, and the gradients are then those of other episodes.
            pairs = [pair for pair in zip(*tokens, strict=True) if pair[0] != pair[1]]
            differing = [len(commonprefix(pair)) for pair in pairs]  # noqa: RUF071
            gap = gradients[0].dist(gradients[1], torch.inf).item()
            gaps.append({"largest": gradients[0].abs().max().item(), "gap": gap, "episodes_differ_at": differing})
    return {"seconds": seconds, "ratio": median(seconds["program"]) / median(seconds["env"]), "gradients": gaps}


def is_its_own(episode: Episode) -> bool:
    """Whether an episode holds only its own program's calls, and that program got only its episode's replies."""
    asked = {message.content.text for turn in episode.turns for message in turn.call.messages[::2]}
    if episode.error:
        return asked == {f"Task {episode.seed}."} and episode.seed % 5 == 0
    said = json.loads(episode.last_observation.text)["said"]
    return asked == {f"Task {episode.seed}."} and said == [turn.fields["answer"] for turn in episode.turns]


async def watch_memory(folder: Path, tasks: Path, rounds: int) -> dict[str, Any]:
    """Rounds of 64 commands at once, on an untrained `nano`."""
    build_nano(folder, [Observation("Task 0123456789.")], NanoSettings(), 0)
    engine = local_engine(await load_policy(ModelSettings(name=str(folder)), MemorySettings()), MemorySettings())
    spec = EnvSpec("program", {"command": [sys.executable, "-S", "-c", STREAMER, "{number}"], "tasks": str(tasks)})
    process, figures = psutil.Process(), {"episodes": 0, "killed": 0, "mixed_up": 0, "megabytes": [], "open_files": []}
    async with EnvPool() as pool:
        for step in range(rounds):
            await engine.load_weights(PolicyVersion(step))
            episodes = await play(engine, [Task(spec, n, n, n) for n in range(64 * step, 64 * step + 64)], AGENT, pool)
            gc.collect()
            figures["episodes"] += len(episodes)
            figures["killed"] += sum(bool(episode.error) for episode in episodes)
            figures["mixed_up"] += sum(not is_its_own(episode) for episode in episodes)
            figures["megabytes"].append(round(process.memory_info().rss / 1e6))
            figures["open_files"].append(process.num_fds())
    return figures | {"processes_left": len(process.children(recursive=True))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    parser.add_argument("part", choices=["step", "memory"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for step")
    parser.add_argument("--rounds", type=int, help="3 timed steps of each, or 16 rounds of 64 programs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rounds, table = options.rounds or {"step": 3, "memory": 16}[options.part], Path(scratch, "tasks.jsonl")
        table.write_text("".join(json.dumps({"number": n}) + "\n" for n in range(64 * rounds)), encoding="utf-8")
        if options.part == "step":
            print(json.dumps(asyncio.run(compare_steps(options.model, table, rounds))))
        else:
            print(json.dumps(asyncio.run(watch_memory(Path(scratch, "nano"), table, rounds))))
