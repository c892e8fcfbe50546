"""The critic: a value head on the policy's hidden states, or on those of a second model."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from worldloop.episode import TokenTrace
from worldloop.models.logprobs import MicroBatch, Sample, micro_batches, per_token
from worldloop.models.policy_model import PolicyModel


class Critic:
    """The value function: a linear head on the hidden state before each token, the policy's own or a second model's."""

    def __init__(self, policy: PolicyModel, is_separate: bool) -> None:
        self.is_separate = is_separate
        self.backbone = policy.clone() if is_separate else policy
        self.head = nn.Linear(policy.width, 1, device=policy.device)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def values(self, hidden: Tensor) -> Tensor:
        return self.head(hidden.float())[:, 0]

    def forward(self, micro: MicroBatch) -> Tensor:
        """The values before a micro-batch's reply tokens, in a forward pass of its own."""
        return self.values(micro.hidden(self.backbone))

    def last_values(self, traces: Sequence[TokenTrace], max_tokens: int) -> list[float]:
        """The value before each reply's last token: the sampler's, or else that of a forward pass."""
        if all(trace.values for trace in traces):
            return [trace.values[-1] for trace in traces]
        samples = [Sample(trace.tokens, np.array([len(trace.tokens) - 1])) for trace in traces]
        batches = micro_batches(self.backbone, samples, max_tokens)
        return per_token(self.backbone, samples, batches, self.forward).tolist()

    def trainable(self) -> dict[str, nn.Parameter]:
        """The weights that the policy does not share."""
        own = self.backbone.trainable() if self.is_separate else {}
        return own | {f"value_head.{name}": parameter for name, parameter in self.head.named_parameters()}
