"""The base class of environments that ask one question and grade one reply."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from worldloop.envs.base import Env
from worldloop.envs.qa.extract_answer import EXACT, with_point
from worldloop.envs.qa.grading import LETTERS, AnswerKey, grade
from worldloop.envs.qa.maths import Maths
from worldloop.episode import Clip, Media, Message, Observation, Reference, Step, kind_of
from worldloop.text import prompt

PLACEHOLDER = re.compile(r"<image(?:[ _]?(\d{1,3}))?>")
_ANY_PLACEHOLDER = re.compile(r"<(image|video|audio)(?:[ _]?(\d{1,3}))?>")


@dataclass(frozen=True)
class Question:
    """A task's prompt and answer key.

    `name` stands for its content. `reasoning` is what a demonstration writes before the answer. `history` has the
    earlier messages of a chat, the user's and the assistant's in turn. `prompt` is the cell that a table had.
    """

    name: str
    text: str
    images: Sequence[Image.Image]
    key: AnswerKey
    category: str | None = None
    steps: Sequence[Sequence[str]] = ()
    reasoning: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    system: str = ""
    history: Sequence[str] = ()
    prompt: Any = None
    clips: Sequence[Clip] = ()

    def messages(self) -> list[Message]:
        """The history and the question. Each image stands at its first `<image>` or `<image 2>`, or else first.

        So does each video at `<video>`, and each sound at `<audio>`.
        """
        media: list[Media] = [*self.images, *self.clips]
        unplaced = {
            kind: dict(enumerate((one for one in media if kind_of(one) == kind), start=1))
            for kind in ("image", "video", "audio")
        }
        contents: list[list[str | Media]] = []
        for text in (*self.history, self.text):
            parts: list[str | Media] = []
            start = 0
            for found in _ANY_PLACEHOLDER.finditer("" if len(contents) % 2 else text):
                left = unplaced[found[1]]
                if (number := int(found[2] or min(left, default=0))) in left:
                    parts += [text[start : found.start()].strip(), left.pop(number)]
                    start = found.end()
            parts.append(text[start:].strip())
            contents.append([part for part in parts if not isinstance(part, str) or part])
        contents[0][:0] = [one for left in unplaced.values() for one in left.values()]
        return [Message("assistant" if at % 2 else "user", Observation(*parts)) for at, parts in enumerate(contents)]


class QuestionEnv(Env):
    """An environment that asks one question, and grades one reply.

    The reward is the sum of the answer's scores. They are also the step's measures, with `unreadable`.
    """

    max_turns = 1
    reply_tokens = 1024
    blocking = False
    lenient = True
    instructions = prompt("envs", "question")
    tolerance = EXACT
    maths: Maths | None = None
    decimal_comma = False

    @abstractmethod
    def ask(self, seed: int) -> Question:
        """Returns the question that `seed` names."""

    def reset(self, seed: int) -> Observation:
        question = self.question = self.ask(seed)
        checked = question.key.check != "none"
        self.reference = Reference(
            question.key.written(), question.steps, question.category, question.fields, checked, question.prompt
        )
        self.actions = self.guesses()
        *self.history, asked = question.messages()
        return asked.content

    async def step(self, action: str) -> Step:
        key = self.question.key
        result = await grade(key, action, self.tolerance, self.maths)
        if self.decimal_comma and key.check == "number" and not result.correct:
            european = await grade(key, re.sub(r"\d[\d.,]*\d", lambda n: with_point(n[0]), action), self.tolerance)
            result = european if european.correct or result.reading is None else result
        seen = prompt("envs", "question_over", reading=result.reading or "nothing", answer=key.written() or "open")
        return Step(
            Observation(seen),
            sum(result.scores.values()),
            terminated=True,
            success=result.correct,
            valid=result.reading is not None,
            measures={**result.scores, "unreadable": float(result.reading is None)},
            reading=result.reading,
        )

    def guesses(self) -> Sequence[str]:
        """Returns the answers that `random` chooses from."""
        return list(LETTERS[: len(self.question.key.choices)]) or ["0"]

    def expert(self) -> str | None:
        return self.question.key.written() or None

    def explain(self) -> str | None:
        return self.question.reasoning

    def task_key(self) -> str:
        return self.question.name
