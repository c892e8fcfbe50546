"""Tool schemas for logs that have none: read from the user's file, or inferred from the calls."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from worldloop.errors import UsageError
from worldloop.reasoning.tool_calls import RESPOND
from worldloop.records.json_files import read_records
from worldloop.records.skips import Skips
from worldloop.records.values import as_text, find
from worldloop.worldmodel.importing.formats.base import flat_tools
from worldloop.worldmodel.importing.run import parse_call
from worldloop.worldmodel.trajectory import Trajectory

log = logging.getLogger(__name__)

Schemas = tuple[Mapping[str, Any], ...]

MAX_TOOLS = 500
MAX_PROPERTIES = 100
MAX_SCHEMA_DEPTH = 6
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def given_tools(tools: str | Path | Sequence[Mapping[str, Any]]) -> Schemas:
    """Returns the schemas in a list or a file. A record is one schema, or holds a list of them under `tools`."""
    if isinstance(tools, str | Path):
        name, skips = str(tools), Skips()
        records = [(record.where, record.value) for record in read_records(Path(tools), skips)]
        skips.require_none("--tools takes a JSON list of tool schemas")
    else:
        name, records = "tools", [(f"tools[{index}]", dict(tool)) for index, tool in enumerate(tools)]
    schemas: dict[str, Mapping[str, Any]] = {}
    for where, value in records:
        listed = find(value, "tools", "result.tools")
        for tool in listed if isinstance(listed, list) else [value]:
            found = flat_tools([tool])
            if not found or not isinstance(found[0]["parameters"], dict):
                raise UsageError(f'{where}: a tool needs a "name", and an object as "parameters": {as_text(tool):.80}')
            _check_parameters(found[0], where)
            if schemas.setdefault(found[0]["name"], found[0]) != found[0]:
                raise UsageError(f'{where}: the tool "{found[0]["name"]}" has two different schemas; remove one')
    if not schemas:
        raise UsageError(f"{name} holds no tool schema")
    return tuple(schemas.values())


def _check_parameters(tool: Mapping[str, Any], where: str) -> None:
    from jsonschema import Draft7Validator, SchemaError, validators  # slow to import

    draft = {"$schema": as_text(tool["parameters"].get("$schema"))}
    try:
        validators.validator_for(draft, Draft7Validator).check_schema(tool["parameters"])
    except SchemaError as error:
        place = ".".join(map(str, ["parameters", *error.absolute_path]))
        raise UsageError(f'{where}: {place} of "{tool["name"]}" is not JSON Schema: {error.message:.120}') from None


def calls_in(trajectory: Trajectory) -> list[tuple[str, Any]]:
    """Returns the name and arguments of each tool call. An answer to the user is no call."""
    return [call for turn in trajectory.turns if (call := parse_call(turn.action)) and call[0] != RESPOND]


@dataclass
class _Shape:
    """The types of the values that were seen in one place. It keeps none of the values."""

    seen: int = 0
    objects: int = 0
    types: set[str] = field(default_factory=set)
    properties: dict[str, "_Shape"] = field(default_factory=dict)
    items: "_Shape | None" = None

    def add(self, value: Any, depth: int = MAX_SCHEMA_DEPTH) -> None:
        self.seen += 1
        self.types.add(_TYPES.get(type(value), "null"))
        if isinstance(value, dict) and depth:
            self.objects += 1
            for name, inner in value.items():
                if name in self.properties or len(self.properties) < MAX_PROPERTIES:
                    self.properties.setdefault(name, _Shape()).add(inner, depth - 1)
        elif isinstance(value, list) and depth:
            for item in value:
                self.items = self.items or _Shape()
                self.items.add(item, depth - 1)

    def schema(self) -> dict[str, Any]:
        types = sorted(self.types - {"integer"} if "number" in self.types else self.types)
        schema: dict[str, Any] = {} if types == ["null"] else {"type": types[0] if len(types) == 1 else types}
        if self.objects:
            schema["properties"] = {name: shape.schema() for name, shape in self.properties.items()}
            schema["required"] = [name for name, shape in self.properties.items() if shape.seen == self.objects]
        if self.items:
            schema["items"] = self.items.schema()
        return schema


class ToolSets:
    """Gathers all the tools of each log format, so that the tools offered for a task do not give its solution away."""

    def __init__(self) -> None:
        self._declared: dict[str, dict[str, Mapping[str, Any]]] = defaultdict(dict)
        self._called: dict[str, dict[str, _Shape]] = defaultdict(dict)
        self._whole: dict[str, Schemas] = {}

    def add(self, trajectory: Trajectory) -> None:
        declared, called = self._declared[trajectory.source], self._called[trajectory.source]
        for tool in trajectory.tools:
            # A schema that an earlier import inferred has no description, and is inferred again from all the calls.
            if len(declared) <= MAX_TOOLS and (tool.get("description") or not trajectory.tools_inferred):
                declared.setdefault(as_text(tool.get("name")), tool)
        for name, arguments in calls_in(trajectory) if _lacks_tools(trajectory) else ():
            if name in called or len(called) <= MAX_TOOLS:
                called.setdefault(name, _Shape()).add(arguments if isinstance(arguments, dict) else {})

    def complete(self, trajectory: Trajectory) -> Trajectory:
        """Returns the trajectory with the whole set, if it calls tools and its log did not list them."""
        if not _lacks_tools(trajectory) or not calls_in(trajectory):
            return trajectory
        if trajectory.source not in self._whole:
            self._whole[trajectory.source] = self._schemas(trajectory.source)
        tools = self._whole[trajectory.source]
        return replace(trajectory, tools=tools, tools_inferred=True) if tools else trajectory

    def _schemas(self, source: str) -> Schemas:
        inferred = {
            name: {"name": name, "description": "", "parameters": shape.schema()}
            for name, shape in self._called[source].items()
        }
        whole = {**inferred, **self._declared[source]}
        if len(whole) > MAX_TOOLS:
            log.warning("the %s logs have over %d tools, so no schema was inferred; give --tools", source, MAX_TOOLS)
            return ()
        return tuple(whole[name] for name in sorted(whole))


def _lacks_tools(trajectory: Trajectory) -> bool:
    return trajectory.tools_inferred or not trajectory.tools
