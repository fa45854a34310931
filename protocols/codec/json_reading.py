"""Decode JSON as an annotated type. Pydantic is imported only if the type needs it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, get_args, get_origin

import msgspec
import msgspec.inspect

from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import one_line

from .assembly import assemble, complaint, validate
from .json_writing import write_json
from .records import (
    class_of,
    fields_of,
    is_adapter,
    is_pydantic,
    is_record,
    is_struct,
    is_text_class,
    is_typed_dict,
    item_type,
    members,
)

Reader = Callable[[bytes], Any]


def json_reader(annotation: object) -> Reader:
    """Raises UsageError at once if no JSON could be read as that type."""
    try:
        # `A | B` equals `B | A`, but decodes in another order, so the spelling is part of the key.
        reader = _cached_reader(annotation, isinstance(annotation, type) or repr(annotation))
    except TypeError:  # the annotation is not hashable
        reader = _reader_or_problem(annotation)
    if isinstance(reader, str):
        raise UsageError(reader)
    return reader


def read_node(annotation: object, node: object) -> Any:
    """Decode one part of a parsed JSON document as `annotation`."""
    return node if annotation is Any else json_reader(annotation)(msgspec.json.encode(node))


def type_name(annotation: object) -> str:
    return annotation.__name__ if isinstance(annotation, type) else one_line(annotation, 80)


def _reader_or_problem(annotation: object, spelling: object = None) -> Reader | str:
    try:
        return _reader(annotation)
    except (TypeError, RuntimeError) as error:
        return _problem(annotation, error)
    except NameError as error:  # not cached, since the name may be defined later
        raise UsageError(_problem(annotation, error)) from None


def _problem(annotation: object, error: Exception) -> str:
    return (
        f"JSON cannot be decoded as {type_name(annotation)} ({one_line(error, 200)}); "
        "use a Struct, a dataclass, a Pydantic model or TypeAdapter, dict, list, str or bytes"
    )


_cached_reader = lru_cache(maxsize=1024)(_reader_or_problem)


def _reader(annotation: Any, enclosing: tuple[object, ...] = ()) -> Reader:
    if isinstance(annotation, str):
        raise TypeError("it is a name in quotes, not a type")
    if is_adapter(annotation):
        return _pydantic_reader(annotation)
    mentioned = list(_mentioned(annotation))
    if any(map(is_pydantic, mentioned)) and not any(map(is_struct, mentioned)):
        return _pydantic_reader(annotation)
    try:
        decoder = msgspec.json.Decoder(annotation, dec_hook=_read_custom)
    except TypeError:
        # msgspec refuses a type that holds an untagged union, so read such a type part by part.
        if len(choices := members(annotation)) > 1:
            return _union_reader([(type_name(each), _reader(each, enclosing)) for each in choices])
        if not (inner := _inner_types(choices[0])):
            raise
        if annotation not in enclosing:
            for each in inner:
                _reader(each, (*enclosing, annotation))
        return lambda data: assemble(
            annotation, choices[0], class_of(choices[0]), msgspec.json.decode(data), read_node
        )
    _refuse_unknown_classes(msgspec.inspect.type_info(annotation), set())
    return decoder.decode


def _inner_types(member: Any) -> list[Any]:
    if is_record(class_of(member)):
        return [field.annotation for field in fields_of(member)]
    if is_typed_dict(member):
        return [item_type(member, key) for key in member.__annotations__]
    if hasattr(member, "_fields"):
        return [item_type(member, index) for index in range(len(member._fields))]
    if get_args(member) and issubclass(class_of(member), Mapping):
        msgspec.json.Decoder(get_args(member)[0])  # keys cannot be read part by part
    is_container = get_origin(member) and issubclass(class_of(member), Collection)
    return [each for each in get_args(member) if each is not ...] if is_container else []


def _mentioned(annotation: object) -> Iterator[object]:
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _mentioned(argument)


def _refuse_unknown_classes(node: object, seen: set[int]) -> None:
    """Refuse a class with no JSON form. msgspec would accept it, then fail on every message."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, msgspec.inspect.CustomType):
        if node.cls is not object and not (is_pydantic(node.cls) or is_text_class(node.cls)):
            raise TypeError(f"{type_name(node.cls)} has no JSON form")
    elif isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field):
        for name in node.__struct_fields__:
            _refuse_unknown_classes(getattr(node, name), seen)
    elif isinstance(node, tuple):
        for member in node:
            _refuse_unknown_classes(member, seen)


def _read_custom(cls: Any, node: object) -> object:
    if is_text_class(cls):
        return cls(msgspec.convert(node, str))
    return node if cls is object else read_node(cls, node)


def _pydantic_reader(annotation: Any) -> Reader:
    from pydantic import TypeAdapter

    adapter = annotation if is_adapter(annotation) else TypeAdapter(annotation)
    return partial(validate, adapter.validate_json)


def _union_reader(readers: list[tuple[str, Reader]]) -> Reader:
    """Decode an untagged union as the first member whose fields best match the JSON's keys."""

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
