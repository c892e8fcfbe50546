"""A recipe's `rewards`."""

from typing import Any, Literal, Self

from pydantic import model_validator

from worldloop.reasoning.strategies import STATEMENT_FIELDS
from worldloop.recipes.sections import Count, Named, Section, Weight, aliased
from worldloop.recipes.sources import ModelSource

Shaping = Literal["penalty", "mean", "bonus"]


FAMILIES = ("accuracy", "overlap", "point", "set")
BUILT_IN_PARTS = (
    "task",
    *FAMILIES,
    "format",
    *STATEMENT_FIELDS,
    "repetition",
    "length",
    "overlong",
    "process",
    "model",
)


class OwnRewardSettings(Named):
    name: str
    """`path/to/file.py:name` or `package.module:name`: a function of an episode, or a subclass of `Reward`."""
    weight: float = 1.0
    """Multiplies what it gives."""
    options: dict[str, Any] = {}
    """Further arguments for the function or the class."""

    @property
    def label(self) -> str:
        return self.name.rpartition(":")[2]


class RewardJudgeSettings(ModelSource):
    max_tokens: Count = 1024
    """Tokens in a verdict, reasoning included."""
    sees: bool = aliased("sees", False)
    """Show it the episode's images, for `judge_weight`."""
    ranks: bool = False
    """For `judge_weight`: show it a whole group in one call, and have it score each episode against the others."""


class RewardSettings(Section):
    task: Weight = 1.0
    """Multiplies the environment's own reward."""
    accuracy: Weight = 1.0
    """Multiplies the score of a question's text, choice, number or mathematics, as well as `task` does."""
    overlap: Weight = 1.0
    """The same for the IoU of its boxes."""
    point: Weight = 1.0
    """The same for a click inside its target."""
    set: Weight = 1.0
    """The same for the F1 of its items."""
    format: Weight = 0.0
    """For a reply in a valid format whose actions are valid."""
    state: Weight = 0.0
    """WorldModeling Reward for the state estimate."""
    prediction: Weight = 0.0
    """WorldModeling Reward for the predicted state."""
    shaping: Shaping = "penalty"
    """What those three give for I: `penalty` is weight * (I - 1), `bonus` weight * I, `mean` weight * I / turns."""
    repetition: Weight = 0.0
    """Penalty for a wrong statement that is among the 5 most frequent."""
    repetition_window: Count = 1000
    """How many recent statements of each kind are counted."""
    length: Weight = 0.0
    """For an episode that is shorter than the others of its group."""
    process: Weight = 0.0
    """For the share of the reference's key steps that the reasoning contains."""
    model: Weight = aliased("model", 0.0)
    """For the judge's score of the episode, from 0 to 1."""
    rubric: str | None = None
    """What the judge looks for, in words. By default: a correct answer, with valid reasoning."""
    judge: RewardJudgeSettings | None = None
    """The model that scores episodes for `judge_weight`, and statements where an environment's `state()` is words."""
    own: list[OwnRewardSettings] = aliased("own", [])
    """Rewards from your own files."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.repetition and not (self.state or self.prediction):
            raise ValueError("rewards.repetition needs rewards.state or rewards.prediction; set rewards.repetition=0")
        if self.model and not self.judge:
            raise ValueError("rewards.judge_weight is a judge's score; name the judge in rewards.judge")
        if self.rubric and not self.model:
            raise ValueError("rewards.rubric is for the judge's reward; give rewards.judge_weight a value")
        names = [*BUILT_IN_PARTS, *(own.label for own in self.own)]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f'two rewards are named "{repeated}"; rename your own')
        return self
