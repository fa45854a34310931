"""Decode JSON as an annotated type. Pydantic is imported only if the type needs it."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

import msgspec
import msgspec.inspect

from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import one_line

from .json_writing import write_json

Reader = Callable[[bytes], Any]

_QUOTES_A_VALUE = re.compile(
    r"(Invalid (?:enum )?value) .*?( - at (?:`key` in )?`\$[^`]*`)?", re.DOTALL
)


def json_reader(annotation: object) -> Reader:
    """Raises UsageError at once if no JSON could be read as that type."""
    try:
        hash(annotation)
    except TypeError:
        return _checked_reader(annotation)
    return _cached_reader(annotation)


def is_adapter(annotation: object) -> bool:
    """Whether it is a Pydantic TypeAdapter."""
    return not isinstance(annotation, type) and hasattr(annotation, "validate_json")


def type_name(annotation: object) -> str:
    return annotation.__name__ if isinstance(annotation, type) else one_line(annotation, 80)


def complaint(error: ValueError) -> str:
    """Describe a decoding error without the value that msgspec quotes, since it is logged."""
    found = isinstance(error, msgspec.ValidationError) and _QUOTES_A_VALUE.fullmatch(str(error))
    return found[1] + (found[2] or "") if found else str(error)


def _checked_reader(annotation: object) -> Reader:
    try:
        return _reader(annotation)
    except (TypeError, NameError, RuntimeError) as error:
        raise UsageError(
            f"JSON cannot be decoded as {type_name(annotation)} ({one_line(error, 200)}); "
            "use a Struct, a dataclass, a Pydantic model or TypeAdapter, dict, list, str or bytes"
        ) from None


_cached_reader = lru_cache(maxsize=1024)(_checked_reader)


def _reader(annotation: Any) -> Reader:
    if isinstance(annotation, str):
        raise TypeError("it is a name in quotes, not a type")
    if is_adapter(annotation):
        return _pydantic_reader(annotation)
    mentioned = list(_mentioned(annotation))
    if any(map(_is_pydantic, mentioned)) and not any(map(_is_struct, mentioned)):
        return _pydantic_reader(annotation)
    try:
        decoder = msgspec.json.Decoder(annotation, dec_hook=_nested_model)
    except TypeError:
        if get_origin(annotation) not in (Union, UnionType):
            raise
        return _union_reader(get_args(annotation))
    _refuse_unknown_classes(msgspec.inspect.type_info(annotation), set())
    return decoder.decode


def _mentioned(annotation: object) -> Iterator[object]:
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _mentioned(argument)


def _is_pydantic(annotation: object) -> bool:
    return isinstance(annotation, type) and hasattr(annotation, "__pydantic_validator__")


def _is_struct(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, msgspec.Struct)


def _refuse_unknown_classes(node: object, seen: set[int]) -> None:
    """Refuse a class with no JSON form. msgspec would accept it, then fail on every message."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, msgspec.inspect.CustomType):
        if node.cls is not object and not _is_pydantic(node.cls):
            raise TypeError(f"{type_name(node.cls)} has no JSON form")
    elif isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field):
        for name in node.__struct_fields__:
            _refuse_unknown_classes(getattr(node, name), seen)
    elif isinstance(node, tuple):
        for member in node:
            _refuse_unknown_classes(member, seen)


def _nested_model(annotation: type, value: object) -> object:
    return value if annotation is object else json_reader(annotation)(msgspec.json.encode(value))


def _pydantic_reader(annotation: Any) -> Reader:
    from pydantic import TypeAdapter, ValidationError

    adapter = annotation if is_adapter(annotation) else TypeAdapter(annotation)

    def read(data: bytes) -> Any:
        try:
            return adapter.validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]  # str(error) has many lines and quotes the payload
            place = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])
            problem = first["msg"]
            if first["type"] == "union_tag_invalid":  # this message quotes the payload too
                problem = f"Input tag should be one of {first['ctx']['expected_tags']}"
            raise ValueError(problem + (f" - at `${place}`" if place else "")) from None

    return read


def _union_reader(members: tuple[object, ...]) -> Reader:
    """Decode an untagged union as the first member whose fields best match the JSON's keys."""
    readers = [(type_name(member), _reader(member)) for member in members]

    def read(data: bytes) -> Any:
        fitting, complaints = [], []
        for name, reader in readers:
            try:
                fitting.append(reader(data))
            except ValueError as error:
                complaints.append(f"{name}: {complaint(error)}")
        if not fitting:
            raise ValueError("; ".join(complaints))
        if len(fitting) == 1:
            return fitting[0]
        given = _keys(data)

        def misfit(value: object) -> tuple[int, int]:
            kept = _keys(write_json(value, "payload"))
            return len(given - kept), len(kept - given)

        return min(fitting, key=misfit)

    return read


def _keys(data: bytes) -> set[str]:
    value = msgspec.json.decode(data)
    return set(value) if isinstance(value, dict) else set()
