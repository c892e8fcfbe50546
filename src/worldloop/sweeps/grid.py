"""Expands `key=a,b,c` arguments into the recipes of a sweep."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import SequenceNode

from worldloop.errors import UsageError
from worldloop.recipes.loading import RawRecipe, read_recipe
from worldloop.recipes.schema import Recipe
from worldloop.recipes.yaml_reader import new_yaml, read_yaml
from worldloop.text import valid_unicode

MAX_RUNS = 1000
_LONGEST_NAME = 120


@dataclass(frozen=True)
class Axis:
    """One dimension of a sweep. All its `keys` take the same one of its `values`, which are YAML."""

    keys: Sequence[str]
    values: Sequence[str]


@dataclass(frozen=True)
class Cell:
    """One run of a sweep. `arm` names its settings, and is safe as a folder's name."""

    arm: str
    recipe: Recipe


def cells_of(source: str | Path | RawRecipe, arguments: Sequence[str], seeds: int) -> list[Cell]:
    """Returns a validated recipe for every combination of values, with `seeds` seeds counted from its own."""
    axes = [_axis(argument) for argument in ([arguments] if isinstance(arguments, str) else arguments)]
    keys = [key for axis in axes for key in axis.keys]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise UsageError(f"{twice} is given twice; list its values once, as in {twice}=a,b")
    if any("seed" in axis.keys and len(axis.values) > 1 for axis in axes):
        raise UsageError("give the number of seeds with --seeds; seed=N sets the first of them")
    if not 0 < (count := seeds * math.prod(len(axis.values) for axis in axes)) <= MAX_RUNS:
        raise UsageError(f"a sweep has from 1 to {MAX_RUNS} runs, and this one has {count}")
    varied = [axis for axis in axes if len(axis.values) > 1]
    titles = iter(_titles(varied))
    title_of = [next(titles) if axis in varied else None for axis in axes]
    cells: list[Cell] = []
    raw = source if isinstance(source, RawRecipe) else read_recipe(source)
    for values in itertools.product(*(axis.values for axis in axes)):
        overrides = [f"{key}={value}" for axis, value in zip(axes, values, strict=True) for key in axis.keys]
        name = ",".join(f"{title}={value}" for title, value in zip(title_of, values, strict=True) if title)
        first = raw.validated(overrides)
        if twin := next((cell for cell in cells if cell.recipe == first), None):
            raise UsageError(f"{twin.arm} and {name} are the same recipe; leave one out")
        arm = _folder_name(name or Path(raw.name).stem.removeprefix("the "), {cell.arm.lower() for cell in cells})
        cells += [Cell(arm, raw.validated([*overrides, f"seed={first.seed + n}"])) for n in range(seeds)]
    return cells


def _axis(argument: str) -> Axis:
    keys, equals, text = argument.partition("=")
    names = [key.strip() for key in keys.split("+")]
    if not equals or not all(names):
        raise UsageError(f'"{argument[:80]}" is not of the form key=a,b,c')
    if "," not in text:
        return Axis(names, [text])
    listed = f"[{text}]"
    read_yaml(listed, argument[:80])  # for its limits and its messages
    root = new_yaml().compose(listed)
    if not isinstance(root, SequenceNode):
        raise UsageError(f'"{argument[:80]}" is not of the form key=a,b,c')
    return Axis(names, [listed[node.start_mark.index : node.end_mark.index] for node in root.value])


def _titles(axes: Sequence[Axis]) -> list[str]:
    """Returns a short title for each axis: the last word of each key, where that tells the axes apart."""
    short = ["+".join(key.removesuffix(".name").rpartition(".")[2] for key in axis.keys) for axis in axes]
    return [one if short.count(one) == 1 else "+".join(axis.keys) for one, axis in zip(short, axes, strict=True)]


def _folder_name(name: str, taken: set[str]) -> str:
    """Returns a safe and unique name for a folder. Some disks ignore case, so `taken` is in lower case."""
    safe = re.sub(r"[^\w.=,+-]+", "_", name, flags=re.ASCII).strip("._")
    if safe and len(safe) <= _LONGEST_NAME and safe.lower() not in taken:
        return safe
    return f"{safe[: _LONGEST_NAME - 9]}-{hashlib.sha256(valid_unicode(name).encode()).hexdigest()[:8]}"
