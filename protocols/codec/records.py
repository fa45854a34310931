"""One view of the classes with named fields: Pydantic models, Structs, dataclasses and attrs."""

import dataclasses
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, get_type_hints

import msgspec


class Field(NamedTuple):
    name: str
    annotation: Any
    key: str
    """The field's name in JSON."""


def is_pydantic(cls: object) -> bool:
    """Whether `cls` is a Pydantic model or a Pydantic dataclass."""
    return isinstance(cls, type) and hasattr(cls, "__pydantic_validator__")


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
    hints = get_type_hints(cls, include_extras=True)
    return tuple(Field(name, hints.get(name, Any), name) for name in names)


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
