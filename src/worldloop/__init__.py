"""Train multi-turn agents that model the world they act in."""

from typing import TYPE_CHECKING

from worldloop.clips import Audio, Video
from worldloop.envs.base import Env
from worldloop.episode import Ending, Episode, Message, Observation, Reference, Screenshot, State, Step, Turn
from worldloop.errors import RunError, UsageError
from worldloop.lazy import lazy_exports
from worldloop.reasoning.states.grid import GridState
from worldloop.rewards.functions import Reward
from worldloop.runs.watcher import Watcher

if TYPE_CHECKING:
    from worldloop.evaluation.evaluate import Evaluation, evaluate
    from worldloop.exports.agent import Decision, TrainedAgent, load_agent
    from worldloop.exports.folder import export
    from worldloop.recipes.loading import load_recipe
    from worldloop.recipes.schema import Recipe
    from worldloop.runs.gif import save_gif
    from worldloop.runs.notebook import Run
    from worldloop.sweeps.run import sweep
    from worldloop.training.loop import train

__all__ = [
    "Audio",
    "Decision",
    "Ending",
    "Env",
    "Episode",
    "Evaluation",
    "GridState",
    "Message",
    "Observation",
    "Recipe",
    "Reference",
    "Reward",
    "Run",
    "RunError",
    "Screenshot",
    "State",
    "Step",
    "TrainedAgent",
    "Turn",
    "UsageError",
    "Video",
    "Watcher",
    "evaluate",
    "export",
    "load_agent",
    "load_recipe",
    "save_gif",
    "sweep",
    "train",
]

__getattr__ = lazy_exports(
    __name__,
    Decision="exports.agent",
    Run="runs.notebook",
    TrainedAgent="exports.agent",
    export="exports.folder",
    load_agent="exports.agent",
    Evaluation="evaluation.evaluate",
    Recipe="recipes.schema",
    evaluate="evaluation.evaluate",
    load_recipe="recipes.loading",
    save_gif="runs.gif",
    sweep="sweeps.run",
    train="training.loop",
)
