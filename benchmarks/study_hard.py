"""Crosses the WorldModeling Reward and the GAE on a harder game, with `free_think` beside them. It resumes.

python -m benchmarks study_hard runs/study-hard
python -m benchmarks study_hard runs/study-rooms --game rooms

Each strategy has one warm start, and the seeds choose RL's tasks and samples.
"""

import argparse
import json
from pathlib import Path

import worldloop
from benchmarks.algorithms import train
from benchmarks.rooms import store_levels
from benchmarks.study import SWEEPS, print_table

RECIPE = "study-hard"
RECIPES = {"lakes": RECIPE, "rooms": str(Path(__file__).with_name("study_rooms.yaml"))}
GRIDS = {"world_modeling": SWEEPS["credit"], "free_think": []}


def settings_of(out: Path, strategy: str, game: str) -> list[str]:
    """What the warm start and RL share. The rooms' levels are stored, unless they are there."""
    settings = [f"agent.strategy={strategy}"]
    if game == "rooms":
        if not (levels := out.resolve() / "levels.json").exists():
            store_levels(levels)
        settings.append(f"envs.StoredRooms.options.levels={json.dumps(str(levels))}")
    return settings


def warm_start(out: Path, strategy: str, game: str = "lakes") -> Path:
    """Trains the strategy's warm start, unless it is there, and returns its model."""
    train(RECIPES[game], out / strategy, *settings_of(out, strategy, game), "stages.rl.steps=0")
    return (out / strategy / "model").resolve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--game", choices=RECIPES, default="lakes")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    recipe = RECIPES[given.game]
    for strategy, grid in GRIDS.items():
        settings = [*settings_of(given.out, strategy, given.game), "stages.warm_start.steps=0", *grid]
        model = warm_start(given.out, strategy, given.game)
        compared = worldloop.sweep(recipe, settings, given.out / "rl", seeds=given.seeds, jobs=given.jobs, model=model)
    # A sweep with no grid names its one arm after the recipe.
    name = Path(recipe).stem
    print_table(name, [arm | {"name": arm["name"].replace(name, "free_think")} for arm in compared["arms"]])
