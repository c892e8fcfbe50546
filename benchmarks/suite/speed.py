"""The time of a step on one core, with its image and its state, and the memory held over many resets."""

import argparse
import os
import resource
import time
from pathlib import Path
from random import Random
from statistics import median, quantiles

from worldloop import Env
from worldloop.envs.manipulation.env import Manipulation
from worldloop.envs.navigation.env import Navigation


def megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def step_times(game: Env, episodes: int) -> list[float]:
    """Half of the episodes are the expert's, and half are random."""
    random, times = Random(0), []
    for seed in range(episodes):
        assert game.reset(seed // 2).images  # The first image also compiles the room.
        for _ in range(game.max_turns * game.actions_per_turn):
            action = game.expert() if seed % 2 else random.choice(game.actions)
            began = time.perf_counter()
            step, _ = game.step(action), game.state()
            assert step.observation.images  # Navigation renders an image when it is read.
            times.append(1000 * (time.perf_counter() - began))
            if step.terminated:
                break
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--episodes", type=int, default=40)
    parser.add_argument("--resets", type=int, default=1000)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # before the renderer starts its threads
    print(
        "| Task | Steps | Median ms | 99th percentile | Slowest | Reset ms | MB after 0, half and all of the resets |"
    )
    for kind in (Navigation, Manipulation):
        game = kind(size=arguments.size)
        times, memory, began = step_times(game, arguments.episodes), [megabytes()], time.perf_counter()
        for count in range(1, arguments.resets + 1):
            assert game.reset(1000 + count).images
            memory += [megabytes()] if count in (arguments.resets // 2, arguments.resets) else []
        reset = 1000 * (time.perf_counter() - began) / arguments.resets
        figures = [f"{value:.1f}" for value in (median(times), quantiles(times, n=100)[-1], max(times), reset)]
        held = ", ".join(f"{value:.1f}" for value in memory)
        print("|", " | ".join([kind.__name__, str(len(times)), *figures, held]), "|", flush=True)


if __name__ == "__main__":
    main()
