"""The `dataset` environment."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from worldloop.envs.base import Maker
from worldloop.envs.options import read_options
from worldloop.envs.qa.env import Question, QuestionEnv
from worldloop.envs.qa.maths import Maths
from worldloop.envs.qa.options import Options
from worldloop.envs.qa.rows import question_from
from worldloop.envs.qa.table import Table, matching, open_table, split_rows
from worldloop.episode import FROM_TABLE, Observation
from worldloop.errors import UsageError
from worldloop.lazy import import_extra
from worldloop.reasoning.strategies import VERBATIM
from worldloop.records.skips import Unusable


class Dataset(QuestionEnv):
    """Questions and images from your own table, in one turn.

    `content_digest` names the cells and images of all its rows, whatever their order, file or format.
    """

    def __init__(
        self, options: Options, table: Table, splits: Mapping[str, Sequence[int]], maths: Maths | None
    ) -> None:
        self.table, self._splits, self.maths, self.tolerance = table, splits, maths, options.tolerance
        self.instructions, self.decimal_comma = options.instructions or self.instructions, options.decimal == "comma"
        self._own_instructions = "" if options.verbatim else self.instructions
        self.strategy = VERBATIM if options.verbatim else self.strategy
        self.content_digest: str = table.content_digest

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        chosen = read_options(Options, options)
        table = open_table(chosen)
        splits = split_rows(table.digests, table.declared, matching(table, chosen.where))
        has_math_verify = find_spec("math_verify")  # It is slow to import.
        if table.has_formulas and not has_math_verify:
            import_extra("math_verify", "datasets")
        async with Maths() as maths:
            yield lambda: cls(chosen, table, splits, maths if has_math_verify else None)

    def reset(self, seed: int) -> Observation:
        observation = super().reset(seed)
        self.instructions = "\n\n".join(filter(None, [self.question.system, self._own_instructions]))
        for image in (*observation.media, *(image for one in self.history for image in one.content.media)):
            image.info[FROM_TABLE] = True
        return observation

    def ask(self, seed: int) -> Question:
        """Returns a row's question. A seed is the number of a valid row."""
        row = seed % len(self.table.digests)
        try:
            return question_from(self.table.rows[row], int(self.table.digests[row]))
        except Unusable as problem:
            raise UsageError(f"{self.row_name(seed)} now has {problem.reason}: {problem.detail}") from None

    def row_name(self, seed: int) -> str:
        """Returns the place of a task's row, as the messages about bad rows name it: `questions.csv:12`."""
        return self.table.rows.data.column("where")[seed % len(self.table.digests)].as_py()

    def splits(self) -> Mapping[str, Sequence[int]]:
        return self._splits
