"""Looking ahead: an agent samples several plans at each turn, and plays one of them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from worldloop.concurrency import all_of
from worldloop.episode import Reply, TokenTrace, derive_seed
from worldloop.errors import UsageError, suggest
from worldloop.models.base import Model, Request

log = logging.getLogger(__name__)

Choice = Literal["critic", "vote"]
MAX_PLANS = 256


@dataclass(frozen=True)
class Planner:
    """Samples `count` replies. It takes the one that the critic `values` most, or with no critic the commonest plan."""

    count: int
    values: Callable[[Sequence[TokenTrace]], Sequence[float]] | None = None

    async def best(self, model: Model, request: Request, actions_of: Callable[[Reply], tuple[str, ...]]) -> Reply:
        """A tie goes to the earlier reply, and the first is the one that the request alone would get."""
        seeds = [request.seed, *(derive_seed(request.seed, "plan", number) for number in range(1, self.count))]
        replies = await all_of([model.generate(replace(request, seed=seed)) for seed in seeds])
        plans = list(map(actions_of, replies))
        usable = [index for index, plan in enumerate(plans) if plan] or range(len(plans))
        if self.values:
            scores = self.values([trace for index in usable if (trace := replies[index].trace)])
        else:
            scores = [plans.count(plans[index]) for index in usable]
        return replies[usable[scores.index(max(scores))]]


def check_plans(count: object, choose: str, temperature: float) -> None:
    if not isinstance(count, int) or not 1 <= count <= MAX_PLANS:
        raise UsageError(f"plans must be a whole number from 1 to {MAX_PLANS}, not {count!r}")
    if choose not in get_args(Choice):
        raise UsageError(f'plans cannot be chosen by "{choose}"; {suggest(str(choose), get_args(Choice))}')
    if count > 1 and temperature == 0:
        raise UsageError("at temperature 0 all plans are the same; raise the agent's temperature, or take one plan")
    if count == 1 and choose == "vote":
        log.warning("with one plan there is nothing to vote on; raise plans (--plans)")
