"""The `svg` environment."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image, ImageChops, ImageStat

from worldloop.envs.base import Env, Maker
from worldloop.envs.options import read_options, require, require_choice, require_kind
from worldloop.envs.svg.collection import Collection, collect, dataset_entries, folder_entries, image_key
from worldloop.envs.svg.drawing import Refused, SvgRenderer
from worldloop.envs.svg.icons import icon
from worldloop.episode import Observation, Step, derive_seed
from worldloop.plugins import import_named
from worldloop.text import prompt

Scorer = Callable[[Image.Image, Image.Image], float]
"""From the target and a drawing to their similarity, from 0 to 1."""

SCORERS = {
    "dino": "worldloop.models.image_similarity:Dino",
    "dreamsim": "worldloop.models.image_similarity:DreamSim",
    "pixels": "worldloop.envs.svg.env:pixel_similarity",
}
_RANDOM_CHOICES = 8


@dataclass(frozen=True)
class Options:
    """The options of `svg`. A drawing's reward is the sum of each scorer's weight times its score."""

    folder: str | None = None
    dataset: str | None = None
    column: str | None = None
    limit: int = 10_000
    size: int = 256
    scorers: Mapping[str, float] = field(default_factory=lambda: {"dino": 5.0})

    def __post_init__(self) -> None:
        for name in ("folder", "dataset", "column"):
            require_kind(name, getattr(self, name), str, "text")
        require("limit", self.limit, 3, 10_000_000)
        require("size", self.size, 16, 1024)
        if self.folder and self.dataset:
            raise ValueError("folder and dataset are two sources; give one of them")
        if not isinstance(self.scorers, dict) or not self.scorers:
            raise ValueError(f"scorers must be names with weights, such as {{dino: 5}}, not {self.scorers!r}")
        for name, weight in self.scorers.items():
            require(f"the weight of {name}", weight, 0.0, 1000.0)
            if ":" not in str(name):
                require_choice("a scorer", name, SCORERS)


class Svg(Env):
    """Redraw an image as SVG code, see the result, and revise it."""

    max_turns = 2
    reply_tokens = 750
    metric = "similarity"
    blocking = False

    def __init__(
        self, renderer: SvgRenderer, scorers: Mapping[str, tuple[Scorer, float]], collection: Collection | None
    ) -> None:
        self.renderer, self.scorers, self.collection = renderer, scorers, collection
        self.instructions = prompt("envs", "svg")

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Maker]:
        chosen, collection = read_options(Options, options), None
        async with SvgRenderer(chosen.size) as renderer:
            if chosen.folder:
                entries = folder_entries(Path(chosen.folder).expanduser(), chosen.limit)
                collection = await collect(chosen.folder, entries, renderer)
            elif chosen.dataset:
                entries = dataset_entries(chosen.dataset, chosen.column, chosen.limit)
                collection = await collect(chosen.dataset, entries, renderer)
            scorers = {name.rpartition(":")[2]: (_scorer(name), weight) for name, weight in chosen.scorers.items()}
            yield lambda: cls(renderer, scorers, collection)

    async def reset(self, seed: int) -> Observation:
        sources = self.collection.sources if self.collection else None
        self.target = await self.renderer.draw(sources[seed % len(sources)] if sources else icon(seed))
        self.actions = [icon(derive_seed("random", seed, index)) for index in range(_RANDOM_CHOICES)]
        return Observation(prompt("envs", "svg_target"), self.target.image)

    async def step(self, action: str) -> Step:
        reminder = (prompt("envs", "svg_again"), self.target.image)
        try:
            image = (await self.renderer.draw(action)).image
        except Refused as refusal:
            seen = Observation(prompt("envs", "svg_refused", reason=refusal), *reminder)
            return Step(seen, valid=False, measures=dict.fromkeys([self.metric, *self._parts], 0.0))
        scores = {name: float(scorer(self.target.image, image)) for name, (scorer, _) in self.scorers.items()}
        for name, value in scores.items():
            require(f"the score of {name}", round(value, 4), 0.0, 1.0)
        reward = sum(weight * scores[name] for name, (_, weight) in self.scorers.items())
        measures = {self.metric: sum(scores.values()) / len(scores)} | {name: scores[name] for name in self._parts}
        return Step(Observation(prompt("envs", "svg_drawn"), image, *reminder), reward, measures=measures)

    def expert(self) -> str:
        return self.target.source

    def task_key(self) -> str:
        return image_key(self.target.image)

    def splits(self) -> Mapping[str, Sequence[int]] | None:
        return self.collection.splits if self.collection else None

    @property
    def _parts(self) -> list[str]:
        """The scorers whose own scores are worth showing."""
        return list(self.scorers) if len(self.scorers) > 1 else []


def pixel_similarity(target: Image.Image, drawing: Image.Image) -> float:
    """1 less the mean absolute difference of the colours, on a scale of 0 to 1."""
    return 1 - fmean(ImageStat.Stat(ImageChops.difference(target, drawing)).mean) / 255


def _scorer(name: str) -> Scorer:
    found = import_named(SCORERS.get(name, name), "scorer", callable)
    return found() if isinstance(found, type) else found
