"""Scores a navigation agent when its task names another piece of furniture than the one that wins.

python -m benchmarks suite.wrong_target runs/navigation
"""

import argparse
import json
from pathlib import Path
from random import Random

import worldloop
from worldloop.envs.navigation import Navigation
from worldloop.runs.folder import RunFolder
from worldloop.text import prompt


class WrongTarget(Navigation):
    """An agent that only searches the room scores as well here as it does in the real game."""

    def reset(self, seed: int) -> worldloop.Observation:
        super().reset(seed)
        other = Random(seed).choice([piece for piece in self.room.pieces if piece is not self.target])
        self.task = prompt("envs", "navigation_base", name=other.kind.name)
        return self._observe()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    recipe = RunFolder(run).recipe()
    env = {"name": f"{__file__}:WrongTarget", "options": recipe.envs[0].options}
    found = worldloop.evaluate(env, run, episodes=recipe.evaluation.episodes, controls=False)
    print(json.dumps({"episodes": len(found.episodes), "success": sum(one.success for one in found.episodes)}))
