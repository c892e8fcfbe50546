"""The WorldModeling Reward's judge, for a state that is given only in words."""

from dataclasses import dataclass

from worldloop.episode import State
from worldloop.models.base import Model
from worldloop.models.verdicts import ask_for_verdict
from worldloop.reasoning.prompt_files import prompt
from worldloop.reasoning.rewards import STATEMENT_FIELDS, stated_truths
from worldloop.reasoning.strategies import Parsed, Strategy
from worldloop.reasoning.words import Words


@dataclass(frozen=True)
class StatementJudge:
    """If it gives no verdict, `ModelError` fails the episode: a guessed score is never trained on."""

    model: Model
    max_tokens: int

    async def accuracy(
        self, strategy: Strategy, parsed: Parsed, before: State | None, after: State | None, rules: str
    ) -> dict[str, float]:
        """The scores that `statement_accuracy` leaves open."""
        return {
            name: await self._score(parsed.fields[STATEMENT_FIELDS[name]], truth, rules) if parsed.well_formed else 0.0
            for name, truth in stated_truths(strategy, before, after).items()
            if isinstance(truth, Words)
        }

    async def _score(self, statement: str, truth: Words, rules: str) -> float:
        if (copied := truth.score(statement)) or not statement:
            return copied
        system, data = (
            prompt("rollout", "statement_judge"),
            {"rules": rules, "truth": truth.text, "statement": statement},
        )
        return (await ask_for_verdict(self.model, system, data, ("agreement",), (0, 1), self.max_tokens)).total
