"""Named algorithms. Each is a choice of parts, and a recipe may override any of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preset:
    summary: str
    parts: Mapping[str, Any]


_GRPO = {"advantage": "group", "average": "episode", "kl_in": "loss", "whiten": False}
_VC_PPO = {"advantage": "masked_gae", "lam_token": 0.95, "lam_critic": 1.0, "critic_warmup": 10}

PRESETS: Mapping[str, Preset] = {
    "grpo": Preset("Rewards standardised within a task's group, with no critic", _GRPO),
    "dr_grpo": Preset(
        "GRPO that divides by neither the spread nor the length",
        {**_GRPO, "advantage": "centred", "average": "constant"},
    ),
    "rloo": Preset("Each reward against the mean of the group's others", {**_GRPO, "advantage": "leave_one_out"}),
    "reinforce_pp": Preset(
        "Reward-to-go with a KL penalty, standardised over the batch", {"advantage": "reward_to_go", "kl": 0.01}
    ),
    "dapo": Preset(
        "GRPO with a higher clip, a token mean, dynamic sampling and a length penalty",
        {**_GRPO, "clip_high": 0.28, "average": "token", "filter": "spread", "retries": 3, "overlong": 1.0},
    ),
    "gspo": Preset(
        "GRPO with one clipped ratio for each episode",
        {**_GRPO, "ratio": "episode", "clip_low": 3e-4, "clip_high": 4e-4},
    ),
    "cispo": Preset(
        "GRPO that caps each token's importance weight, and drops no token's gradient",
        {**_GRPO, "surrogate": "cispo", "clip_low": 1.0, "clip_high": 4.0, "average": "token"},
    ),
    "t_grpo": Preset(
        "GRPO with a bonus for right answers about a video, against its frames shuffled",
        {**_GRPO, "temporal_bonus": 0.3, "kl": 0.04},
    ),
    "gigpo": Preset("GRPO plus a comparison of turns that start from one state", {**_GRPO, "advantage": "gigpo"}),
    "ppo": Preset("PPO with masked token GAE", {"advantage": "masked_gae"}),
    "turn_ppo": Preset("PPO with Turn GAE", {"advantage": "turn_gae", "turn_value": "first"}),
    "bi_level_ppo": Preset("PPO with Bi-Level GAE", {"advantage": "bi_level_gae"}),
    "vc_ppo": Preset("PPO with a critic that is trained first, on full returns", _VC_PPO),
    "vapo": Preset(
        "VC-PPO with a lambda that follows the length, a higher clip, and imitation of correct replies",
        {**_VC_PPO, "lam_length": 0.05, "clip_high": 0.28, "nll": 0.1},
    ),
}
