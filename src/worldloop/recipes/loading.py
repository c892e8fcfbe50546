"""From a name or a file, and `key=value` overrides, to a validated recipe."""

import copy
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worldloop.envs.names import label_of
from worldloop.errors import UsageError, suggest
from worldloop.recipes.paths import anchored, relocated
from worldloop.recipes.schema import Recipe
from worldloop.recipes.sections import respell
from worldloop.recipes.validation import validate
from worldloop.recipes.yaml_reader import MAX_BYTES, MAX_DEPTH, KeyPath, dump_yaml, read_yaml

log = logging.getLogger(__name__)
_SECRET = re.compile(r"(?<=://)[^/\s]*@|\?\w+=[^\s'\",\]}]*")  # in an address, which a message may repeat
_STAGE_LENGTHS = {"steps": "passes", "passes": "steps"}  # an override of one replaces the other


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"), key=lambda path: path.stem)}


def find_recipe(source: str | Path) -> Path:
    built_in = built_in_recipes()
    if str(source) in built_in:
        return built_in[str(source)]
    path = Path(source).expanduser()
    if path.is_dir():
        raise UsageError(f"{source} is a folder; name a recipe file, such as {path / 'recipe.yaml'}")
    if not path.exists():
        raise UsageError(f'no recipe or file is named "{source}"; {suggest(str(source), built_in)}')
    return path


def load_recipe(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    """Reads and validates a recipe.

    Args:
        source: A built-in recipe's name, a YAML file, or a dictionary with the same keys.
        overrides: Settings to change, each as `key=value`.

    Example:
        recipe = worldloop.load_recipe("demo", ["seed=1", "stages.rl.lr=1e-4"])
    """
    return read_recipe(source).validated([overrides] if isinstance(overrides, str) else overrides)


@dataclass(frozen=True)
class RawRecipe:
    """Settings that are not yet validated, with the place of each key. Paths are looked for in `folders`."""

    name: str
    data: dict[str, Any]
    lines: Mapping[KeyPath, str]
    folders: Sequence[Path]

    def validated(self, overrides: Sequence[str] = ()) -> Recipe:
        return anchored(_validated(copy.deepcopy(self.data), overrides, self.lines, self.name), self.folders)


def read_recipe(source: str | Path | Mapping[str, Any]) -> RawRecipe:
    files: list[Path] = []
    if isinstance(source, Mapping):
        data, lines = _extended(dict(source), {("extends",): "extends"}, Path(), "the recipe", files)
        return RawRecipe("the recipe", data, lines, [file.parent for file in files])
    path = find_recipe(source)
    data, lines = _read(path, str(source), files)
    with suppress(OSError, ValueError, LookupError, TypeError):  # Only a run's own recipe has this beside it.
        data = relocated(data, Path(json.loads(path.with_name("run.json").read_bytes())["path"]), path.resolve().parent)
    return RawRecipe(str(source), data, lines, [file.parent for file in files])


def _validated(data: dict[str, Any], overrides: Sequence[str], lines: Mapping[KeyPath, str], source: str) -> Recipe:
    overridden: dict[KeyPath, str] = {}
    for override in overrides:
        changed = _override(data, override)
        for lost in (earlier for key, earlier in overridden.items() if key[:-1] == changed):
            log.warning("%s replaces the whole section, and so undoes %s; give it first", override[:80], lost[:80])
        overridden[changed] = _SECRET.sub("...", override)

    def where(key: KeyPath) -> str:
        for changed, override in reversed(overridden.items()):
            if key and (key[: len(changed)] == changed or (key not in lines and changed[: len(key)] == key)):
                return override
        known = next((key[:end] for end in range(len(key), 0, -1) if key[:end] in lines), None)
        # A fault of a whole section may as well come from an override of one of its keys.
        inside = [override for changed, override in overridden.items() if key and changed[: len(key)] == key]
        return (lines[known] if known else source) + "".join(f", with {override}" for override in inside[-2:])

    return validate(Recipe, data, where)


def _read(path: Path, source: str, files: list[Path]) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    """A file's settings, laid over those of the recipe that it `extends`, and the place of each key.

    Each file that is read is added to `files`.
    """
    files.append(path.resolve())
    try:
        with path.open("rb") as file:
            document = read_yaml(file.read(MAX_BYTES + 1), source)
    except OSError as error:
        raise UsageError(f"cannot read {source}: {error.strerror}") from None
    if not isinstance(document.data, dict):
        raise UsageError(f"{source}: a recipe needs the keys model, envs and stages; `worldloop list demo` shows one")
    lines = {key: f"{source}:{line}" for key, line in document.lines.items()}
    return _extended(document.data, lines, path.parent, source, files)


def _extended(
    data: dict[str, Any], lines: dict[KeyPath, str], folder: Path, source: str, files: list[Path]
) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    try:
        # The copy parts whatever YAML aliases joined, so that an override changes one place.
        data = json.loads(json.dumps(data))
    except (TypeError, ValueError) as error:
        fix = "put quotes around dates and the like" if files else "give objects straight to train or sweep"
        raise UsageError(f"{source}: {fix}: {error}") from None
    if "extends" not in data:
        return data, lines
    name = str(data.pop("extends"))
    try:
        parent = find_recipe(folder / name if (folder / name).is_file() else name)
    except UsageError as error:
        raise UsageError(f"{lines['extends',]}: {error}") from None
    if parent.resolve() in files or len(files) == MAX_DEPTH:
        raise UsageError(f"{lines['extends',]}: extends leads in a circle, or through more than {MAX_DEPTH} recipes")
    inherited, inherited_lines = _read(parent, name, files)
    # A list is replaced whole, so no place inside it is the parent's.
    lists = {key[:-1] for key in lines if key and isinstance(key[-1], int)}
    kept = {key: place for key, place in inherited_lines.items() if not any(key[: len(one)] == one for one in lists)}
    return _merged(inherited, data), kept | lines


def _merged(old: Any, new: Any) -> Any:
    """Sections are merged key by key. Anything else, a list too, is replaced."""
    if isinstance(old, str) and isinstance(new, dict):
        old = {"name": old}
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    old = dict(old)
    for key in new:
        respell(old, key)
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def with_overrides(recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    data = recipe.model_dump(mode="json")
    for override in overrides:
        _override(data, override)
    return validate(Recipe, data, lambda _: " ".join(overrides))


def dump_recipe(recipe: Recipe) -> str:
    return dump_yaml(recipe.model_dump(mode="json"))


def split_assignment(text: str) -> tuple[str, Any]:
    """The key and the YAML value of `key=value`."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise UsageError(f'"{text}" is not of the form key=value')
    return key.strip(), read_yaml(value, text).data


def _override(data: Any, override: str) -> KeyPath:
    """Applies one override in place, and gives the path that it set."""
    dotted, value = split_assignment(override)
    names = dotted.split(".")
    if len(names) > MAX_DEPTH:
        raise UsageError(f"{override[:80]}: nested deeper than {MAX_DEPTH} levels")
    path: list[str | int] = []
    for depth, name in enumerate(names, start=1):
        key: Any = _index_in(data, name, override) if isinstance(data, list) else name
        path.append(key)
        if isinstance(data, dict) and "options" not in path:
            respell(data, key)
        child = data[key] if isinstance(data, list) else data.get(key)
        if depth == len(names):
            data[key] = value
            if value is not None and path[-3:-2] == ["stages"] and isinstance(data, dict) and key in _STAGE_LENGTHS:
                data.pop(_STAGE_LENGTHS[key], None)
        elif child is None or isinstance(child, str):
            data[key] = {} if child is None else {"name": child}
        elif not isinstance(child, dict | list):
            raise UsageError(f"{override}: {'.'.join(names[:depth])} is a single value, with no keys inside it")
        data = data[key]
    return tuple(path)


def _index_in(items: list[Any], name: str, override: str) -> int:
    written = [str(item.get("name") or item.get("kind") if isinstance(item, dict) else item) for item in items]
    names = [label_of(one) for one in written]
    if names.count(name) > 1:
        raise UsageError(f'{override}: several items are named "{name}"; give the number of one, counting from 0')
    if name in names:
        return names.index(name)
    if name.isdecimal() and int(name) < len(items):
        return int(name)
    raise UsageError(f'{override}: the list has no item "{name}"; {suggest(name, names)}')
