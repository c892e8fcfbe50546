"""Finds which of a table's columns is the question, the answer, and so on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from worldloop.envs.qa.grading import LETTERS
from worldloop.records.values import find

CHATS = ("conversations", "conversation", "messages")
ROLES: Mapping[str, Sequence[str]] = {
    "question": ("question", "problem", "prompt", "query", *CHATS),
    "system": ("system", "systemprompt"),
    "context": (),
    "answer": (
        *("answer", "answers", "answerkey", "finalanswer", "groundtruth", "solution", "label", "target"),
        *("multiplechoiceanswer", "completion"),
    ),
    "images": (
        *("decodedimage", "images", "image", "imagepaths", "imagepath", "imagefile", "img", "picture", "filename"),
        "imgname",
    ),
    "video": ("video", "videos", "videopath", "videofile", "frames"),
    "audio": ("audio", "audios", "audiopath", "audiofile"),
    "choices": ("choices", "options"),
    "category": ("category", "subject", "topic"),
    "boxes": ("boxes", "box", "bboxes", "bbox"),
    "action": ("action", "actiontype"),
    "steps": ("steps", "keysteps"),
    "reasoning": ("reasoning", "rationale", "explanation", "solution"),
    "check": ("check",),
    "split": ("split",),
}
"""The usual names, best first, as `folded` spells them."""

_VERL_ANSWER = "reward_model.ground_truth"
_NEVER_PROMPT = {*ROLES["answer"], *ROLES["images"], *ROLES["category"], *ROLES["reasoning"]} - {"completion"}
_METADATA = re.compile(
    r"(?i)(?:^|.*[\W_])(?:(?:[pqu]|uu)?id|index|idx|type|level|difficulty|category|subfield|ability|metadata)\W*"
    r"|data_source|extra_info|reward_model|human_or_machine|unnamed: \d+|__\w+|"
)


def folded(name: object) -> str:
    return re.sub(r"[\s_:-]+", "", str(name).casefold())


class Columns:
    """The columns of each role, among `names`.

    `mapped` overrides the usual names, and None in it turns a role off. `unread` are the columns that have no role,
    and that a question may need.
    """

    def __init__(self, names: Iterable[str], mapped: Mapping[str, Any]) -> None:
        self.names = list(names)
        self._spelt = {folded(name): name for name in reversed(self.names)}
        self.found: dict[str, list[str]] = {}
        self.missing: list[str] = []
        for role, wanted in mapped.items():
            listed = [wanted] if isinstance(wanted, str) else wanted or []
            self.found[role] = [column for name in listed if (column := self._column(name))]
            self.missing += [name for name in listed if not self._column(name)]
        for role in ROLES:
            if role not in self.found:
                self.found[role] = self._usual(role)
        read = {name for found in self.found.values() for column in found for name in (column, column.split(".")[0])}
        others = (name for name in self.names if name not in read and folded(name) not in _NEVER_PROMPT)
        self.unread = [name for name in others if not _METADATA.fullmatch(name)]

    @property
    def holds_chats(self) -> bool:
        """Whether the question's column is named as one of whole conversations, with their replies."""
        return any(folded(column) in CHATS for column in self.found["question"])

    def _column(self, name: str) -> str | None:
        """The column of a name. One with dots reaches inside a column, as `reward_model.ground_truth` does."""
        if name in self.names or folded(name) in self._spelt:
            return name if name in self.names else self._spelt[folded(name)]
        outer, dot, inner = name.partition(".")
        return f"{self._spelt[folded(outer)]}.{inner}" if dot and folded(outer) in self._spelt else None

    def _usual(self, role: str) -> list[str]:
        taken = {column for columns in self.found.values() for column in columns}
        free = {name: column for name, column in self._spelt.items() if column not in taken}
        if role == "images" and (numbered := [name for name in free if re.fullmatch(r"image\d{1,3}", name)]):
            return [free[name] for name in ["image", *sorted(numbered, key=lambda name: int(name[5:]))] if name in free]
        if role == "system" and not self.holds_chats:  # Elsewhere it may well name a system of units or of organs.
            return []
        if usual := [free[name] for name in ROLES[role] if name in free]:
            return usual[:1]
        if role == "answer" and (nested := self._column(_VERL_ANSWER)):
            return [nested]
        for prefix in ("", "option", "choice") if role == "choices" else ():
            if prefix + "a" in free and prefix + "b" in free:
                names = [prefix + letter for letter in LETTERS.lower()]
                return [free[name] for name in names[: next((n for n, one in enumerate(names) if one not in free), 26)]]
        return []

    def cells(self, role: str, row: Mapping[str, Any]) -> list[Any]:
        return [row[column] if column in row else find(row, column) for column in self.found[role]]

    def cell(self, role: str, row: Mapping[str, Any]) -> Any:
        return self.cells(role, row)[0] if self.found[role] else None

    def __str__(self) -> str:
        return ", ".join(f"{role} from {' '.join(columns)}" for role, columns in self.found.items() if columns)
