"""Reads YAML within limits, and remembers the line of each key."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from dataclasses import dataclass
from typing import Any

import yaml

from worldloop.errors import UsageError

MAX_BYTES = 256_000
MAX_DEPTH = 20
MAX_VALUES = 20_000

KeyPath = tuple[str | int, ...]


class _Loader(yaml.SafeLoader):
    """Like YAML 1.2, reads `1e-6` as a number and `010` as ten."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _problem(f"nested deeper than {MAX_DEPTH} levels", self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_yaml_int(self, node: Any) -> int:
        return int(node.value) if node.value.isdecimal() else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


@dataclass(frozen=True)
class Document:
    data: Any
    lines: dict[KeyPath, int]


def read_yaml(content: bytes | str, source: str) -> Document:
    """Parses UTF-8 or UTF-16, with or without a byte-order mark. Errors start with `source` and the line."""
    if len(content) > MAX_BYTES:
        raise UsageError(f"{source}: larger than {MAX_BYTES // 1000} kB, which is the limit for a recipe")
    lines: dict[KeyPath, int] = {}
    try:
        if isinstance(content, bytes):
            content = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
        # PyYAML refuses a tab even at the end of a line, where nobody can see it.
        loader = _Loader("\n".join(line.rstrip() for line in content.splitlines()))
        root = loader.get_single_node()
        if root is None:
            return Document(None, lines)
        _index(root, (), lines)
        return Document(loader.construct_document(root), lines)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        raise UsageError(f"{source}{line}: {problem}") from None
    except (yaml.YAMLError, UnicodeError):
        raise UsageError(f"{source}: not a text file in UTF-8; save it as UTF-8") from None
    except ValueError as error:
        raise UsageError(f"{source}: a value cannot be read: {error}") from None


def _index(node: yaml.Node, path: KeyPath, lines: dict[KeyPath, int]) -> None:
    """Records lines with aliases followed, which also bounds what the aliases expand to."""
    lines.setdefault(path, node.start_mark.line + 1)
    if len(path) > MAX_DEPTH or len(lines) > MAX_VALUES:
        raise _problem(f"more than {MAX_VALUES} values, or deeper than {MAX_DEPTH} levels", node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            _index(item, (*path, index), lines)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _problem("a key must be a plain word", key.start_mark)
            if (first := lines.get((*path, key.value))) is not None:
                raise _problem(f'"{key.value}" is already set on line {first}; remove one', key.start_mark)
            lines[*path, key.value] = key.start_mark.line + 1
            _index(value, (*path, key.value), lines)


def _problem(message: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)
