"""The options of the `dataset` environment."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from worldloop.clips import MAX_AUDIO_SECONDS, MAX_FRAMES
from worldloop.envs.options import require, require_choice, require_kind
from worldloop.envs.qa.columns import ROLES
from worldloop.envs.qa.extract_answer import EXACT
from worldloop.envs.qa.grading import CHECKS

# These are applied to a table that has been read, so they may change without reading it again.
AFTER_READING = ("where", "tolerance", "instructions", "skip_bad_rows")
ROW_CHECKS = ("auto", "exact", *CHECKS)


@dataclass(frozen=True)
class Options:
    """The checked options of one table. docs/datasets.md says what each does."""

    data: str | None = None
    validation: str | None = None
    test: str | None = None
    subset: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    image_folder: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    first_choice: int | None = None
    choice_answers: str | None = None
    box_format: str = "xyxy"
    check: str = "auto"
    tolerance: float = EXACT
    where: Mapping[str, Any] = field(default_factory=dict)
    instructions: str | None = None
    skip_bad_rows: bool = False
    verbatim: bool = False
    fps: float = 2.0
    max_frames: int = 16
    frame_pixels: int = 128 * 28 * 28
    max_seconds: float = 600.0

    columns_example: ClassVar[str] = "{question: Frage, answer: Antwort}"

    @property
    def header_columns(self) -> Mapping[str, Any]:
        """The columns by whose `question` a file's header, or a row inside a JSON object, is recognised."""
        return self.columns

    def __post_init__(self) -> None:
        for name in ("data", "validation", "test", "subset", "image_folder", "encoding", "instructions"):
            require_kind(name, getattr(self, name), str, "text")
        if not (self.data or self.test or self.validation):
            raise ValueError("name a file, a folder or a hub dataset in the option data, or in test to score it all")
        for name, example in (("columns", "{question: Frage}"), ("where", "{level: [1, 2]}")):
            if not isinstance(getattr(self, name), dict):
                raise ValueError(f"{name} must be names with values, such as {example}")
        for role, column in self.columns.items():
            require_choice("a key of columns", role, ROLES)
            several = role in ("images", "video", "audio", "choices", "context") and isinstance(column, list)
            for name in column if several else [column]:
                require_kind(f"columns.{role}", name, str, "a column's name")
        require_choice("check", self.check, ROW_CHECKS)
        require_choice("choice_answers", self.choice_answers or "letter", ("letter", "text"))
        require_choice("box_format", self.box_format, ("xyxy", "xywh"))
        require_choice("decimal", self.decimal or "point", ("point", "comma"))
        require("first_choice", self.first_choice or 0, 0, 1)
        require("tolerance", self.tolerance, 0.0, 1.0)
        require("fps", self.fps, 0.001, 1000.0)
        require("max_frames", self.max_frames, 2, MAX_FRAMES)
        require("frame_pixels", self.frame_pixels, 32 * 32, 1920 * 1080)
        require("max_seconds", self.max_seconds, 0.1, float(MAX_AUDIO_SECONDS))
        for name in ("skip_bad_rows", "verbatim"):
            require_kind(name, getattr(self, name), bool, "true or false")
        if self.verbatim and self.instructions:
            raise ValueError("verbatim shows a row's prompt and nothing else; remove it, or remove instructions")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding cannot be {self.encoding!r}; name one such as cp1252 or gbk") from None
