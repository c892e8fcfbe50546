"""The `chats` environment."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from worldloop.envs.base import Env, Maker
from worldloop.envs.chats.rows import ROLES, ChatOptions, chat_entries, chat_from, split_keys
from worldloop.envs.options import read_options, require_choice, require_kind
from worldloop.envs.qa.table import Table, matching, open_table, split_rows
from worldloop.episode import Chat, Observation, Reply, Step
from worldloop.errors import UsageError
from worldloop.reasoning.tool_calls import written
from worldloop.records.skips import Unusable


class Chats(Env):
    """Your own chat files, for an sft stage to learn the assistant's replies.

    The trainer learns from `recorded_chat`. The turns that the expert plays only show that chat, a reply at a time.
    """

    strategy = "raw"
    blocking = False
    recorded_chat: Chat

    def __init__(self, table: Table, keys: np.ndarray, splits: Mapping[str, Sequence[int]]) -> None:
        self._table, self._keys, self._splits = table, keys, splits
        self.content_digest: str = table.content_digest

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        chosen = read_options(_options, options)
        table = open_table(chosen, partial(chat_entries, chosen))
        keys = split_keys(table.rows)
        splits = split_rows(keys, table.declared, matching(table, chosen.where))
        yield lambda: cls(table, keys, splits)

    def reset(self, seed: int) -> Observation:
        """Starts a row's chat. A seed is the number of a valid row."""
        self._row, self._turn = seed % len(self._keys), 0
        stored = self._table.rows[self._row]
        try:
            self.recorded_chat, self.tools = chat_from(stored)
        except Unusable as problem:
            raise UsageError(f"{stored['where']} now has {problem.reason}: {problem.detail}") from None
        first = self.recorded_chat.messages[0]
        self.instructions = first.content.text if first.role == "system" else ""
        self.max_turns = len(self.recorded_chat.replies)
        return self._seen()

    def step(self, action: str) -> Step:
        """Plays the file's reply. Any other ends the episode, since the file cannot say what it would lead to."""
        if action.strip() != self.expert().strip():
            return Step(Observation(), terminated=True, valid=False)
        if self._turn == self.max_turns - 1:
            return Step(Observation(), terminated=True, success=True)
        self._turn += 1
        return Step(self._seen())

    def expert(self) -> str:
        reply = self.recorded_chat.messages[self.recorded_chat.replies[self._turn]]
        return written(Reply(reply.content.text, calls=reply.calls))

    def task_key(self) -> str:
        return f"{self._keys[self._row]:016x}"

    def splits(self) -> Mapping[str, Sequence[int]]:
        return self._splits

    def _seen(self) -> Observation:
        """All that stands between the last reply and the next."""
        replies = self.recorded_chat.replies
        start = replies[self._turn - 1] + 1 if self._turn else bool(self.instructions)
        messages = self.recorded_chat.messages[start : replies[self._turn]]
        return Observation(*(part for message in messages for part in message.content.parts))


def _options(
    data: Any = None,
    validation: Any = None,
    test: Any = None,
    subset: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    image_folder: str | None = None,
    encoding: str | None = None,
    where: Mapping[str, Any] | None = None,
    skip_bad_rows: bool = False,
) -> ChatOptions:
    """Checks the options. docs/chats.md says what each does."""
    require_kind("columns", columns, dict, "names with values, such as {messages: dialogue}")
    for role, column in (columns := columns or {}).items():
        require_choice("a key of columns", role, ROLES)
        require_kind(f"columns.{role}", column, str, "a column's name")
    return ChatOptions(
        data=data,
        validation=validation,
        test=test,
        subset=subset,
        image_folder=image_folder,
        encoding=encoding,
        check="none",
        where=where or {},
        skip_bad_rows=skip_bad_rows,
        chat_columns=columns,
    )
