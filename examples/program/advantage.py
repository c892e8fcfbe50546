"""An advantage under which a question that is seldom answered rightly counts as much as any other."""

from torch import Tensor

from worldloop.algorithms import Rollouts


def relative(rollouts: Rollouts) -> Tensor:
    """(R - mean) / mean within each group, for rewards of 0 or 1."""
    same_group = (rollouts.groups[:, None] == rollouts.groups).float()
    means = same_group @ rollouts.totals / same_group.sum(1)
    return ((rollouts.totals - means) / means.clamp(min=1e-6))[:, None] * rollouts.mask
