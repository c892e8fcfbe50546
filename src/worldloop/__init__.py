"""Train multi-turn agents that model the world they act in."""

from typing import TYPE_CHECKING

from worldloop.envs import Env
from worldloop.episode import Ending, Episode, Message, Observation, Reference, State, Step, Turn
from worldloop.errors import RunError, UsageError
from worldloop.lazy import lazy_exports
from worldloop.reasoning import GridState, Reward
from worldloop.runs.watcher import Watcher

if TYPE_CHECKING:
    from worldloop.evaluation import evaluate
    from worldloop.recipes import load_recipe
    from worldloop.runs.gif import save_gif
    from worldloop.training import sweep, train

__all__ = [
    "Ending",
    "Env",
    "Episode",
    "GridState",
    "Message",
    "Observation",
    "Reference",
    "Reward",
    "RunError",
    "State",
    "Step",
    "Turn",
    "UsageError",
    "Watcher",
    "evaluate",
    "load_recipe",
    "save_gif",
    "sweep",
    "train",
]

__getattr__ = lazy_exports(
    __name__, evaluate="evaluation", load_recipe="recipes", save_gif="runs.gif", sweep="training", train="training"
)
