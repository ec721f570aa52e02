"""Describes settings from their definition, for `components` and the reference page."""

import ast
import enum
import inspect
import itertools
import json
import textwrap
import types
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from gcm_otel.config.values import Setting

_NAMES = {str: "text", int: "integer", float: "number", bool: "boolean", Any: "any"}


class SettingHelp(msgspec.Struct):
    name: str
    type: str
    default: Any
    required: bool
    help: str

    @property
    def shown_default(self) -> str:
        if self.required:
            return "(required)"
        if self.default in (None, [], {}):
            return ""
        return self.default if isinstance(self.default, str) else json.dumps(self.default)


def describe(kind: type[msgspec.Struct]) -> Iterator[SettingHelp]:
    """Each setting of a block. Nested ones read `outer.inner`, `map.*.inner`, `list[].inner`, and
    `outer(type).inner` where they depend on the block's `type`."""
    return _describe(kind, "", ())


def _describe(
    kind: type[msgspec.Struct], prefix: str, within: tuple[type, ...]
) -> Iterator[SettingHelp]:
    helps, within = _field_docs(kind), (*within, kind)
    for field in msgspec.structs.fields(kind):
        name = prefix + field.encode_name
        nested = [member for member in _members(field.type) if _is_block(member)]
        default = field.default
        if field.default_factory is not msgspec.NODEFAULT:
            default = field.default_factory()
        plain = None if field.required or nested else msgspec.to_builtins(default, enc_hook=str)
        yield SettingHelp(
            name, _type_name(field.type), plain, field.required, helps.get(field.name, "")
        )
        yield from _inside(field.type, name, within)


def _inside(kind: Any, name: str, within: tuple[type, ...]) -> Iterator[SettingHelp]:
    for member in _members(kind):
        origin, arguments = get_origin(member), get_args(member)
        if origin is dict:
            yield from _inside(arguments[1], f"{name}.*", within)
        elif origin is list:
            yield from _inside(arguments[0], f"{name}[]", within)
        elif _is_block(member) and member not in within:
            tag = member.__struct_config__.tag
            yield from _describe(member, f"{name}({tag})." if tag else f"{name}.", within)


def json_schema(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """The block as JSON Schema, for editors."""

    def of(member: Any) -> dict[str, Any]:
        origin, arguments = get_origin(member), get_args(member)
        if origin in (Union, types.UnionType):
            return {"anyOf": [of(option) for option in arguments]}
        if origin is dict:
            return {"type": "object", "additionalProperties": of(arguments[1])}
        if origin in (list, tuple, set, frozenset):
            return {"type": "array", "items": of(arguments[0])}
        if _is_block(member):
            return json_schema(member)
        if isinstance(member, type) and issubclass(member, enum.Enum):
            return {"enum": [choice.value for choice in member]}
        return msgspec.json.schema(member, schema_hook=lambda _: {"type": "string"})

    helps, fields, config = _field_docs(kind), msgspec.structs.fields(kind), kind.__struct_config__
    properties = {
        f.encode_name: of(f.type) | {"description": helps.get(f.name, "")} for f in fields
    }
    if config.tag_field:
        properties[config.tag_field] = {"const": config.tag}
    return {
        "type": ["object", "null"],
        "properties": properties,
        "required": [field.encode_name for field in fields if field.required],
        "additionalProperties": False,
    }


def _is_block(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _members(kind: Any) -> list[Any]:
    if get_origin(kind) in (Union, types.UnionType):
        return [member for member in get_args(kind) if member is not types.NoneType]
    return [kind]


def _type_name(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _type_name(arguments[0])
    if origin in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(_type_name(member) for member in _members(kind)))
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin is dict:
        return f"map of {_type_name(arguments[1])}"
    if origin is not None:
        return f"list of {_type_name(arguments[0])}"
    if _is_block(kind):
        tag = kind.__struct_config__.tag
        return f"type: {tag}" if tag else "block"
    if kind in _NAMES:
        return _NAMES[kind]
    if issubclass(kind, enum.Enum) and not issubclass(kind, Setting):
        return " or ".join(str(member.value) for member in kind)
    return str(kind.__name__).lower()


def _field_docs(kind: type) -> dict[str, str]:
    """The string under each field, which Python itself does not keep."""
    docs = {}
    for base in reversed(kind.__mro__):
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        except (OSError, TypeError):  # Built in, or shipped without source.
            continue
        for field, after in itertools.pairwise(getattr(definition, "body", [])):
            match field, after:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docs[name] = " ".join(text.split())
    return docs
