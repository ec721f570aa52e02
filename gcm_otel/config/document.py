"""A YAML document whose every value remembers where it was written."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml

from gcm_otel.errors import ConfigError

T = TypeVar("T")

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
"""Counted with aliases expanded, so that a small file cannot become a huge one."""
MAX_TEXT = 16 << 20
"""The characters of all values and their key paths, counted in the same way."""
MAX_DEPTH = 100

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_VARIABLE = re.compile(r"\$\$|\$\{([^}]*)\}")
_ENVIRONMENT = re.compile(r"env:(\w+)(?::-(.*))?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Node:
    """A value of the document: a mapping, a list, text, or `None` for a bare key.

    Scalars stay text until a type asks for them, so a node named `001` or `no` keeps its name.
    """

    value: "dict[str, Node] | list[Node] | str | None" = field(repr=False)
    file: Path
    line: int
    path: str = ""
    quoted: bool = False

    def error(self, message: str, *below: str | int) -> ConfigError:
        """An error at this node, or as far along the path `below` as the document goes."""
        node = self
        for step in below:
            node = node.child(step)
        return ConfigError(f"{node.file}:{node.line}: {node.path}{node.path and ': '}{message}")

    def child(self, step: str | int) -> "Node":
        """The node under a key or an index; an empty one on this line if there is none."""
        if isinstance(self.value, dict) and str(step) in self.value:
            return self.value[str(step)]
        if isinstance(self.value, list) and isinstance(step, int) and step < len(self.value):
            return self.value[step]
        return Node(None, self.file, self.line, _below(self.path, step))

    def decode(self, kind: type[T]) -> T:
        from gcm_otel.config.decode import decode  # It imports this module.

        result: T = decode(self, kind)
        return result


def read_document(file: Path) -> Node:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{file}: a config may hold {MAX_BYTES >> 20} MiB at most")
    return parse_document(data, file)


def parse_document(data: bytes | str, file: Path) -> Node:
    """`file` names the document in errors, and relative paths start from its folder."""
    try:
        _check_depth(data, file)
        root = yaml.compose(data, _LOADER)
        return Node(None, file, 1) if root is None else _Builder(file).build(root, "", root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        lines = data.splitlines()[line - 1 : line]
        tabs = any("\\t" in repr(text[: len(text) - len(text.lstrip())]) for text in lines)
        hint = " (indent with spaces, not tabs)" if tabs else ""
        raise ConfigError(f"{file}:{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = len(data[: error.position + 1].splitlines())
        raise ConfigError(f"{file}:{line}: not text ({error.reason}): save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{file}: nested too deeply, or an alias contains itself") from None


def document_of(values: object, name: str) -> Node:
    """A document from JSON-like values and paths, which are taken as they are."""
    text = json.dumps(values, default=str, ensure_ascii=False)
    return parse_document(text.replace("$", "$$"), Path(name))


def _check_depth(data: bytes | str, file: Path) -> None:
    """Older releases of PyYAML compose by recursion in C, and overflow the stack."""
    depth = 0
    for event in yaml.parse(data, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ConfigError(f"{file}: nested too deeply: {MAX_DEPTH} levels at most")


def _below(path: str, step: str | int) -> str:
    if isinstance(step, int):
        return f"{path}[{step}]"
    return f"{path}.{step}" if path else step


class _Builder:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.values = self.text = 0

    def build(self, node: yaml.Node, path: str, named_at: yaml.Node) -> Node:
        here = Node(None, self.file, named_at.start_mark.line + 1, path)
        self._count(node, here)
        value: Any = None
        if isinstance(node, yaml.MappingNode):
            value = self._mapping(node, path)
        elif isinstance(node, yaml.SequenceNode):
            value = [self.build(item, _below(path, i), item) for i, item in enumerate(node.value)]
        elif not node.tag.endswith(":null"):
            value = _VARIABLE.sub(lambda match: _expand(match, here), node.value)
        return Node(value, self.file, here.line, path, bool(getattr(node, "style", None)))

    def _count(self, node: yaml.Node, here: Node) -> None:
        self.values += 1
        self.text += len(here.path) + len(node.value)
        if self.values > MAX_VALUES:
            raise here.error(f"a config may hold {MAX_VALUES:,} values at most")
        if self.text > MAX_TEXT:
            raise ConfigError(
                f"{self.file}:{here.line}: a config may expand to {MAX_TEXT:,} characters at most"
            )

    def _mapping(self, node: yaml.MappingNode, path: str) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            at_key = Node(None, self.file, key.start_mark.line + 1, path)
            if not isinstance(key, yaml.ScalarNode):
                raise at_key.error("a key must be plain text")
            if key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise at_key.error("only a mapping can be merged with <<")
                    self._count(source, at_key)
                    merged = self._mapping(source, path) | merged
            elif key.value in own:
                raise at_key.error(f'"{key.value}" is already set on line {own[key.value].line}')
            else:
                own[key.value] = self.build(value, _below(path, key.value), key)
        return merged | own


def _expand(match: re.Match[str], node: Node) -> str:
    if match[1] is None:
        return "$"
    variable = _ENVIRONMENT.fullmatch(match[1])
    if variable is None:
        raise node.error(f"write ${{env:NAME}} or ${{env:NAME:-default}}, not {match[0]}")
    name, default = variable.groups()
    value = os.environ.get(name)
    if default is not None:
        return value or default
    if value is None:
        raise node.error(
            f"the environment variable {name} is not set: "
            f"set it, or give a default with ${{env:{name}:-default}}"
        )
    return value
