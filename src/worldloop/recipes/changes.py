"""What differs between recipes, and which differences a resumed run accepts."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from worldloop.algorithms.presets import PRESETS
from worldloop.envs.loading import same_env, source_file
from worldloop.objects import objects_in, source_digest
from worldloop.recipes.algorithm import AlgorithmSettings
from worldloop.recipes.paths import PATH_OPTIONS
from worldloop.recipes.schema import Recipe
from worldloop.recipes.sections import ALIASES

_MAY_CHANGE = re.compile(
    r"stages\.\d+\.(steps|passes)"
    r"|(world_model\.)?(memory\..*|cluster\..*|logging\..*|evaluation\.(every|controls)|max_failure_share)"
    r"|(.*\.)?envs\.\d+\.(timeout|workers|worker_resets)"
    r"|(.*\.)?(model|judge|teacher|user)\.(device|base_url|api_key_env|concurrency|retries|timeout|token_budget)"
    r"|(world_model\.)?model\.trust_remote_code"
)
_HAS_ALIASES = re.compile(r"(world_model\.)?(model|rewards(\.judge)?|stages\.\d+(\.algorithm)?)")


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    @property
    def allowed(self) -> bool:
        if re.fullmatch(
            r"(.*\.)?((envs\.\d+|record\.env|own\.\d+)\.name|algorithm\.(advantage|filter)|stages\.\d+\.loss)", self.key
        ):
            return same_env(str(self.old), str(self.new))
        if self.key.endswith("model.dtype"):  # with either, a run keeps the type that it began in
            return {self.old, self.new} == {"auto", "fastest"}
        return _MAY_CHANGE.fullmatch(self.key) is not None

    def allowed_in(self, stage: int) -> bool:
        """A teacher's name is first tried when its stage begins, and a slip must not cost the stages before it."""
        teacher = re.fullmatch(r"stages\.(\d+)\.teacher\..*", self.key)
        return self.allowed or (teacher is not None and int(teacher[1]) > stage)

    def __str__(self) -> str:
        section, dot, name = self.key.rpartition(".")
        key = section + dot + ALIASES.get(name, name) if _HAS_ALIASES.fullmatch(section) else self.key
        return f"{key} was {self.old} and is now {self.new}"


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """By the keys that overrides use. An algorithm's parts are left out where they are those of its preset."""
    data = recipe.model_dump(mode="json")
    for own in filter(None, (data, data["world_model"])):
        for stage in (stage for stage in own["stages"] if stage["algorithm"]):
            name = stage["algorithm"]["name"]
            preset = AlgorithmSettings(name=name, **PRESETS[name].parts).model_dump(mode="json") | {"name": None}
            stage["algorithm"] = {key: value for key, value in stage["algorithm"].items() if value != preset[key]}
        for stage in (stage for stage in own["stages"] if stage["passes"]):
            stage["steps"] = None  # they follow from the passes
        own["stages"] = {stage["name"]: stage for stage in own["stages"]}
    return dict(_leaves(data, ""))


def substance_of(recipe: Recipe, section: str = "") -> dict[str, Any]:
    """The settings that the weights depend on, or those of one `section`."""
    return {
        key: value
        for key, value in _leaves(recipe.model_dump(mode="json"), "")
        if key.startswith(section)
        and (not _MAY_CHANGE.fullmatch(key) or key.endswith((".steps", ".passes", "cluster.ahead")))
    }


def unseeded(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in ("seed", "world_model.seed")}


def code_of(recipe: Recipe) -> dict[str, str]:
    """A digest of each Python file, class and function that the recipe names. What those import is not followed."""
    names = [value for _, value in _leaves(recipe.model_dump(mode="json"), "") if isinstance(value, str)]
    digests = {name: digest for name in objects_in(names) if (digest := source_digest(name))}
    for name in names:
        with suppress(OSError, ValueError, RuntimeError):  # An option need not be a path.
            if file := source_file(name):
                digests[file.name] = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    return digests


def _leaves(data: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(data, dict | list) and data:
        for name, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _leaves(value, f"{key}.{name}".lstrip("."))
    else:
        yield key, data


def changes_between(old: Recipe, new: Recipe) -> list[Change]:
    """A table's path is no change, since its content is compared when it is opened."""
    before, after = old.model_dump(mode="json"), new.model_dump(mode="json")
    tables = {key.removesuffix("name") for key, value in _leaves(after, "") if value in ("dataset", "chats")}
    paths = {f"{table}options.{name}" for table in tables for name in PATH_OPTIONS["dataset"]}
    return [one for one in _differences(before, after, "") if one.key not in paths or None in (one.old, one.new)]


def _differences(old: Any, new: Any, key: str) -> Iterator[Change]:
    if isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new) and not _MAY_CHANGE.fullmatch(key):
            yield Change(f"the length of {key}", len(old), len(new))
            return
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield Change(key, old, new)
