"""Players that look at the environment itself: the expert, a random walker, and mixtures of the two."""

import random
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from worldloop.envs.handle import EnvHandle
from worldloop.episode import Reply, State
from worldloop.errors import EnvError
from worldloop.reasoning.prompt_files import prompt
from worldloop.rollout.agent import Agent


@dataclass(frozen=True)
class Scripted:
    """Plays a share of its turns as the expert and the rest at random, and then writes down what happened."""

    expert_share: float

    async def actions(self, handle: EnvHandle, seed: int) -> AsyncIterator[str]:
        """One turn's actions. Each is chosen after the one before has been played."""
        generator = random.Random(seed)
        if generator.random() < self.expert_share:
            for _ in range(handle.actions_per_turn):
                if (action := await handle.expert()) is None:
                    raise EnvError(
                        f"{handle.spec.label}: expert() gave no action; define it, or play without an expert"
                    )
                yield action
        else:
            for _ in range(generator.randint(1, handle.actions_per_turn)):
                if not handle.env.actions:
                    raise EnvError(f"{handle.spec.label}: random play needs `actions`, the list to choose from")
                yield str(generator.choice(list(handle.env.actions)))

    def reply(
        self, agent: Agent, handle: EnvHandle, actions: Sequence[str], before: State | None, after: State | None
    ) -> Reply:
        """A well-formed reply with true statements."""

        def describe(state: State | None) -> str:
            if state is None or not agent.makes_statements:
                return ""
            return handle.guard("State.describe", lambda: state.describe(agent.representation))

        answer = f"{handle.env.separator} ".join(actions)
        plan = prompt("reasoning", "demonstration", actions=answer)
        fields = {"observation": describe(before), "prediction": describe(after), "reasoning": plan, "think": plan}
        return Reply(agent.strategy.write({**fields, "answer": answer}))


SCRIPTED = {"expert": Scripted(1.0), "random": Scripted(0.0)}
