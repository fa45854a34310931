"""Look inside annotations and records.

A record is an object with named fields: a Pydantic model, a Struct, a dataclass or an attrs class.
"""

import dataclasses
from collections.abc import Iterable
from functools import lru_cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Final,
    NamedTuple,
    NewType,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec


class Field(NamedTuple):
    name: str
    annotation: Any
    key: str
    """The field's name in JSON."""


def is_pydantic(cls: object) -> bool:
    """Whether `cls` is a Pydantic model or a Pydantic dataclass."""
    return isinstance(cls, type) and hasattr(cls, "__pydantic_validator__")


def is_adapter(annotation: object) -> bool:
    """Whether it is a Pydantic TypeAdapter."""
    return not isinstance(annotation, type) and hasattr(annotation, "validate_json")


def is_model(cls: object) -> bool:
    return is_pydantic(cls) and hasattr(cls, "model_dump")


def is_struct(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, msgspec.Struct)


@lru_cache(maxsize=1024)
def field_names(cls: Any) -> tuple[str, ...] | None:
    """Return the fields that are written as JSON, or None if `cls` is not a record class."""
    if is_model(cls):
        return tuple(name for name, field in cls.model_fields.items() if not field.exclude)
    if is_struct(cls):
        return tuple(cls.__struct_fields__)
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__ if field.name[0] != "_")
    return None


def is_record(cls: object) -> bool:
    return isinstance(cls, type) and field_names(cls) is not None


@lru_cache(maxsize=1024)
def fields(cls: Any) -> tuple[Field, ...]:
    """Describe a record class's fields. Raises NameError if an annotation does not resolve."""
    names = field_names(cls) or ()
    if is_struct(cls):
        return tuple(Field(f.name, f.type, f.encode_name) for f in msgspec.structs.fields(cls))
    if is_pydantic(cls):
        known = cls.model_fields if is_model(cls) else cls.__pydantic_fields__
        return tuple(
            Field(name, known[name].annotation, known[name].serialization_alias or name)
            for name in names
        )
    return tuple(Field(name, _hints(cls).get(name, Any), name) for name in names)


def parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return what a container or a record holds, by key, index or field name, or else None."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple, set, frozenset)):
        return enumerate(value)
    names = field_names(value.__class__)
    if names is None:
        return None
    extra = getattr(value, "__pydantic_extra__", None) or {}
    return [*((name, getattr(value, name, None)) for name in names), *extra.items()]


def is_text_class(cls: object) -> bool:
    """Whether `cls` is a path, a URL or an IP address, which JSON holds as its `str`."""
    modules = ("pathlib", "ipaddress", "pydantic.networks")
    return isinstance(cls, type) and cls.__module__.startswith(modules)


def members(annotation: Any) -> list[Any]:
    """Return the members of a union, or the one type, without aliases and `Annotated`."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in members(argument)]
    if origin in (Annotated, Required, NotRequired, Final):
        return members(get_args(annotation)[0])
    if is_adapter(annotation):
        return members(annotation._type)
    if isinstance(annotation, NewType):
        return members(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        return members(annotation.__value__)
    if isinstance(annotation, TypeVar):
        return members(annotation.__bound__ or Any)
    return [Any if annotation is object else NoneType if annotation is None else annotation]


def class_of(member: Any) -> Any:
    """Return the class of the values that one member of a union stands for."""
    return dict if is_typed_dict(member) else get_origin(member) or member


def is_typed_dict(member: Any) -> bool:
    return hasattr(member, "__required_keys__")


def fields_of(member: Any) -> Iterable[Field]:
    """Like `fields`, with the type arguments of a generic such as `Box[int]` filled in."""
    cls = class_of(member)
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(member), strict=False))
    for field in fields(cls):
        annotation = field.annotation
        if isinstance(annotation, TypeVar):
            annotation = given.get(annotation, annotation)
        elif given and get_origin(annotation) and annotation.__parameters__:
            annotation = annotation[tuple(given.get(p, p) for p in annotation.__parameters__)]
        yield field._replace(annotation=annotation)


def item_type(member: Any, place: str | int) -> Any:
    """Return the type that a container's annotation gives to one key or index."""
    if is_typed_dict(member):
        return _hints(get_origin(member) or member).get(str(place), Any)
    arguments = get_args(member)
    if hasattr(member, "_fields"):  # a NamedTuple
        return _hints(member).get(member._fields[place], Any)
    if class_of(member) is tuple and arguments and arguments[-1] is not ...:
        return arguments[int(place)]
    if isinstance(place, str):
        return arguments[1] if len(arguments) > 1 else Any
    return arguments[0] if arguments else Any


@lru_cache(maxsize=1024)
def _hints(cls: Any) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


def json_place(cls: Any, field: Field, node: Any) -> Any:
    """Return the key or index at which a record's JSON holds a field, or None if it does not."""
    if is_struct(cls) and cls.__struct_config__.array_like:
        index = cls.__struct_fields__.index(field.name) + (cls.__struct_config__.tag is not None)
        return index if index < len(node) else None
    return next((key for key in (field.key, field.name) if key in node), None)
