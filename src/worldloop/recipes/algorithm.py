"""A stage's `algorithm`: a preset, and the parts that it is made of."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from worldloop.algorithms.presets import PRESETS
from worldloop.errors import suggest
from worldloop.recipes.sections import Count, Named, Positive, Share, Weight, Whole, aliased, respell

GROUP_BASED = ("group", "centred", "leave_one_out", "gigpo")
VALUE_BASED = ("masked_gae", "turn_gae", "bi_level_gae")
ESTIMATORS = (*GROUP_BASED, "reward_to_go", "none", *VALUE_BASED)
FILTERS = ("spread", "variance", "hard")


class AlgorithmSettings(Named):
    name: str = "bi_level_ppo"
    """The [preset](algorithms.md). The keys below override its parts, and show the defaults that it starts from."""
    advantage: str
    """The [estimator](algorithms.md#parts), or your own as `file.py:function`. The preset sets it."""
    reward_at: Literal["turn", "episode"] = "turn"
    """Put each `turn`'s reward on its last token, or the `episode`'s whole reward on its last token."""
    gamma_token: Share = 1.0
    """Discount from token to token."""
    gamma_turn: Share = 0.95
    """Discount from turn to turn."""
    lam_token: Share = 1.0
    """GAE's lambda from token to token."""
    lam_turn: Share = 1.0
    """GAE's lambda from turn to turn."""
    lam_critic: Share | None = None
    """`masked_gae`: the lambda of the critic's targets, if not the policy's."""
    lam_length: Positive | None = None
    """`masked_gae`: with this alpha, the policy's lambda is 1 - 1 / (alpha * the episode's tokens), or 0."""
    step_weight: Weight = 1.0
    """`gigpo`: omega, the weight of the turn's advantage beside the episode's."""
    turn_value: Literal["last", "first"] = "last"
    """Take a turn's value at the reply's `last` or `first` token."""
    whiten: bool = True
    """Standardise advantages over the step's reply tokens."""
    ratio: Literal["token", "turn", "episode"] = "token"
    """One ratio for each `token`, or the geometric mean of those of a `turn` or an `episode`."""
    surrogate: Literal["ppo", "cispo"] = "ppo"
    """Clip the objective, as `ppo` does, or clip the ratio and hold it constant, as `cispo` does."""
    clip_low: Share = 0.2
    """The ratio is clipped below at 1 - `clip_low`."""
    clip_high: Weight = 0.2
    """The ratio is clipped above at 1 + `clip_high`."""
    average: Literal["token", "episode", "constant"] = aliased("average", "token")
    """Average the loss over each `token`, or within each `episode` first, or divide an episode's by a `constant`."""
    max_length: Count | None = None
    """That constant, and `overlong`'s limit. By default, `agent.max_tokens` times the environment's turns."""
    overlong: Weight = 0.0
    """The penalty for an episode of `max_length` tokens."""
    overlong_buffer: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The last share of `max_length`, over which that penalty rises from 0."""
    filter: str | None = None
    """Which groups to learn from: `nonzero_std`, `variance`, `hard`, or your own as `file.py:function`."""
    variance_share: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of the summed variance that the `variance` filter keeps."""
    retries: Whole = aliased("retries", 0)
    """The most further draws of tasks in a step, to replace groups that were filtered out."""
    replay: Whole = 0
    """Keep this many of the latest episodes that had an advantage, to take the place of those that have none."""
    replay_alpha: Weight = 1.0
    """They are drawn in proportion to their mean absolute advantage, to this power."""
    noise: Annotated[int, Field(ge=0, lt=1000)] = 0
    """Sample half of each group on images with this many steps of diffusion noise, such as 500."""
    noise_slope: Weight = 30.0
    """How fast that noise falls. With 0, it stays at half."""
    noise_midpoint: Whole = 40
    """The stage's step at which it has fallen to half."""
    temporal_bonus: Weight = 0.0
    """[T-GRPO's](video-audio.md#t-grpo) bonus, for which a group with a video is also played on shuffled frames."""
    nll: Weight = 0.0
    """Weight of the negative log-likelihood of successful episodes."""
    hindsight: Weight = 0.0
    """Weight of the NLL of the replies that [hindsight relabelling](algorithms.md#hindsight-relabelling) corrects."""
    entropy: Weight = 0.0
    """Weight of the entropy bonus."""
    kl: Weight = aliased("kl", 0.0)
    """Weight of the KL to the reference, which is the policy at the start of the stage."""
    kl_in: Literal["reward", "loss"] = "reward"
    """Apply the KL penalty in the `reward` or in the `loss`."""
    kl_estimator: Literal["sampled", "top_k"] = "sampled"
    """Estimate it from the `sampled` token, or [sum it](algorithms.md#top-k-kl) over the reference's likeliest ones."""
    kl_confident: Positive | None = None
    """With `top_k`, its weight where the reference gives one token over 0.6, in place of `kl_coef`."""
    kl_target: Positive | None = None
    """Adapt `kl_coef` after each step, so that the KL for each token nears this."""
    kl_horizon: Count = 10_000
    """The episodes over which it adapts, by up to 20%."""
    critic: Literal["head", "model"] = "head"
    """A value `head` on the policy, or a second `model` that starts as a copy of it."""
    critic_warmup: Whole = 0
    """The stage's first steps, in which only the critic learns."""
    value_weight: Positive = 1.0
    """Weight of the value loss."""
    value_clip: Positive = 0.5
    """How far a value may move within a step before its loss is clipped."""

    @classmethod
    def _complete(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        name = str(data.get("name", cls.model_fields["name"].default))
        if name not in PRESETS:
            raise ValueError(f'unknown algorithm "{name}"; {suggest(name, PRESETS)}')
        parts = dict(PRESETS[name].parts)
        for key in data:
            respell(parts, key)
        if data.get("kl_estimator") == "top_k":
            parts["kl_in"] = "loss"
        return parts | data | ({"filter": "spread"} if data.get("filter") == "nonzero_std" else {})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_part("estimator", self.advantage, ESTIMATORS)
        if self.filter is not None:
            _check_part("filter", self.filter, ("nonzero_std", *FILTERS))
        if self.replay and (self.kl or self.has_critic):
            raise ValueError("replay keeps no values and no reference; choose an algorithm with no critic or kl_coef")
        if self.replay and self.hindsight:
            raise ValueError("replay keeps no relabelled replies; set replay or hindsight to 0")
        if self.kl_target and not self.kl:
            raise ValueError("kl_target adapts kl_coef, which is 0; give kl_coef a value to start from")
        if self.kl and self.kl_estimator == "top_k" and self.kl_in != "loss":
            raise ValueError("the top_k KL is a term of the loss; set kl_in=loss, or kl_estimator=sampled")
        if self.kl and self.kl_confident and self.kl_estimator != "top_k":
            raise ValueError("kl_confident needs kl_estimator=top_k; set that, or set kl_confident to null")
        if self.critic_warmup and not self.has_critic:
            raise ValueError(f"the estimator {self.advantage} has no critic to warm up; set critic_warmup=0")
        if (self.lam_length or self.lam_critic is not None) and self.advantage in {*ESTIMATORS} - {"masked_gae"}:
            raise ValueError(f"lam_length and lam_critic are masked_gae's, not {self.advantage}'s; set them to null")
        return self

    @property
    def has_critic(self) -> bool:
        """A user's own estimator has one if its preset does."""
        return (
            self.advantage if self.advantage in ESTIMATORS else PRESETS[self.name].parts["advantage"]
        ) in VALUE_BASED

    @property
    def compares_episodes(self) -> bool:
        return self.advantage in GROUP_BASED or self.filter in FILTERS


def _check_part(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known and ":" not in name:
        raise ValueError(f'unknown {kind} "{name}", and your own is written file.py:function; {suggest(name, known)}')
