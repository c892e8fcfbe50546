"""The desktop's scores, speed and memory, the memory of long episodes, and what a blind agent can get in MiniWoB++."""

import argparse
import asyncio
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict

import psutil
from PIL import Image, ImageDraw

import worldloop
from worldloop import Env, Observation, Screenshot, Step
from worldloop.envs.screens.desktop.env import Desktop, Options
from worldloop.envs.screens.desktop.tasks import generated
from worldloop.envs.screens.miniwob import SIZE, MiniWob


def scores(episodes: int) -> None:
    for player in ("expert", "random"):
        given = {"options": {"view": "tree", "desktops": 2}, "episodes": episodes, "controls": False}
        found = worldloop.evaluate("desktop", player, **given).scores
        print(json.dumps({"player": player, "success_rate": found.success_rate, "errors": found.errors}), flush=True)


async def blind() -> None:
    """The best click for each request on `miniwob-nano`'s grid, chosen in hindsight on the recipe's test tasks."""
    recipe = worldloop.load_recipe("miniwob-nano")
    (columns, rows), count = recipe.agent.coordinates, recipe.evaluation.episodes
    points = [
        [(x + 0.5) * SIZE[0] // columns, (y + 0.5) * SIZE[1] // rows] for x in range(columns) for y in range(rows)
    ]
    on_target = """([name, request, points]) => {
        const target = worldloop.targets[name](request.match(/"(.*)"/)?.[1], request);
        return points.map((point) => target.contains(document.elementFromPoint(...point)));
    }"""
    hits, best = defaultdict(Counter), Counter()
    async with MiniWob.prepare(recipe.envs[0].options, None) as make:
        env = make()
        for seed in env.splits()["test"][:count]:
            request, name = (await env.reset(seed)).text, env.reference.category
            hits[name, request].update(dict(enumerate(await env._page.evaluate(on_target, [name, request, points]))))
        await env.close()
    for (name, _), found in hits.items():
        best[name] += max(found.values())
    by_task = {name: solved * len(best) / count for name, solved in best.items()}
    print(json.dumps({"all": best.total() / count, **by_task}))


def speed() -> None:
    """Eight desktops stay open, and the expert plays on one at a time. Memory is the sum of proportional set sizes."""
    tasks = [generated(seed) for seed in range(8)]
    desktops, resets, steps = [Desktop(Options(view="both"), tasks, None) for _ in tasks], [], []
    for seed, desktop in enumerate(desktops):
        began = time.perf_counter()
        desktop.reset(seed)
        resets.append(time.perf_counter() - began)
    for desktop in desktops:
        while (action := desktop.expert()) != "DONE":
            began = time.perf_counter()
            desktop.step(action or "")
            steps.append(time.perf_counter() - began)
    megabytes = sum(one.memory_full_info().pss for one in psutil.Process().children(recursive=True)) / 1e6
    for desktop in desktops:
        desktop.close()
    times = {"reset": statistics.fmean(resets), "step": statistics.fmean(steps), "longest_step": max(steps)}
    print(json.dumps({**times, "steps": len(steps), "megabytes": megabytes}))


class Pages(Env):
    """Each turn has a new screenshot of 1280 by 720 pixels, with lines of text on it."""

    domain, blocking = "os", False

    def __init__(self, kept: str) -> None:
        # The model scales each image to 32 pixels, so tiny ones take the same tokens, and next to no memory.
        ways = {"compressed": Screenshot.of, "plain": lambda image: image, "tiny": lambda image: image.resize((32, 32))}
        self.kept = ways[kept]

    def reset(self, seed: int) -> Observation:
        self.random = random.Random()  # The episodes of a group share no image.
        return self.step("").observation

    def step(self, action: str) -> Step:
        image = Image.new("RGB", (1280, 720), "white")
        for top in range(0, 720, 60):
            ImageDraw.Draw(image).text((20, top), self.random.randbytes(40).hex(), "black")
        return Step(Observation("Next.", self.kept(image)), reward=self.random.random())

    def expert(self) -> str:
        return "WAIT"


def train_once(turns: int, kept: str) -> None:
    env = {"name": "benchmarks.screens:Pages", "max_turns": turns, "options": {"kept": kept}}
    recipe = {
        "model": {"name": "nano", "nano": {"corpus": 1}},
        "envs": [env],
        "agent": {"strategy": "raw", "max_tokens": 4, "images": 3},
        "stages": [{"kind": "rl", "algorithm": "grpo", "steps": 1, "tasks_per_step": 1, "group_size": 8, "lr": 1e-4}],
        "evaluation": {"episodes": 1, "untrained": False, "greedy": False, "controls": False, "every": 0},
        "logging": {"sample_episodes": 1},
    }
    with tempfile.TemporaryDirectory() as folder:
        worldloop.train(recipe, folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(json.dumps({"turns": turns, "images": kept, "peak_mb": peak}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.screens", description=__doc__)
    parser.add_argument("what", choices=["scores", "speed", "memory", "blind"])
    parser.add_argument("--episodes", type=int, default=50)
    options = parser.parse_args()
    if options.what == "scores":
        scores(options.episodes)
    elif options.what == "speed":
        speed()
    elif options.what == "blind":
        asyncio.run(blind())
    else:
        for case in ((5, "compressed"), (30, "compressed"), (30, "tiny"), (30, "plain")):  # Each has its own peak.
            subprocess.run([sys.executable, "-c", f"from benchmarks.screens import *; train_once{case}"], check=True)
