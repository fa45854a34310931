"""Store the result of a step, an effect or `once`, so that every attempt gets the same value.

The stored form is JSON. If the value needs type notes, a zero byte and the notes follow it.
"""

from contextlib import suppress
from inspect import Parameter
from typing import Annotated, Any

import msgspec

from fiamme.protocols.errors import InvalidPayload, UsageError
from fiamme.protocols.text import one_line

from .describing import Describer, differences
from .evident import is_evident
from .json_reading import json_reader, type_name
from .json_writing import refusal, refuse_secrets, write_json
from .notes import EMPTY, decode_note, encode_note
from .payloads import invalid
from .records import is_adapter
from .restoring import Scope, restore

INFERRED = Annotated[Any, "inferred"]
"""In place of an annotation that cannot be used: the stored result records its own class."""

_STORED = Scope(stored=True)
_IGNORE_ANNOTATION = b"inferred"


def check_result_type(annotation: object) -> None:
    """Raise UsageError if no result could be stored as `annotation`."""
    json_reader(annotation)


def encode_result(value: object, annotation: Any) -> bytes:
    """Encode a result, or raise UsageError if `decode_result` would not give it back.

    A Pydantic TypeAdapter is trusted to know the stored form.
    """
    if is_adapter(annotation):
        try:
            data = bytes(annotation.dump_json(value, by_alias=True, round_trip=True))
        except ValueError as error:
            data = _written_without(annotation, value, error)
        refuse_secrets(value, data, "result")
    else:
        data = write_json(value, "result", sort_sets=False)
    annotation = Any if annotation is Parameter.empty or annotation is object else annotation
    node, describer = msgspec.json.decode(data), Describer()
    if annotation is Any and node != value:
        raise UsageError(
            f"a result of type {type(value).__name__} would not come back equal from JSON; "
            "name its exact type with returns=, or return plain JSON values"
        )
    kind = Any if annotation == INFERRED else annotation
    note = describer.describe(value, node, kind, _STORED, ["result"])
    stored = msgspec.json.encode(node) if describer.added_fields else data
    if note != EMPTY:
        stored += b"\0" + encode_note(note)
    try:
        _check(value, stored, annotation)
    except UsageError:
        if not is_adapter(annotation):
            raise
        try:
            decode_result(stored, annotation)
        except InvalidPayload:
            return data
    return stored


def decode_result(stored: bytes, annotation: object) -> Any:
    """Decode a stored result. The first attempt gets this copy too, as every later one does."""
    data, notes, mark = (*stored.split(b"\0"), b"", b"")[:3]
    if mark or annotation is Parameter.empty or annotation == INFERRED:
        annotation = Any
    try:
        return restore(annotation, data, decode_note(notes) if notes else None, _STORED)
    except Exception as error:  # the type's own validators may raise anything
        raise invalid("the stored result", type_name(annotation), error) from None


def encode_effect_result(value: object, annotation: object) -> tuple[bytes | None, str | None]:
    """Encode a result that cannot be refused, because its effect has happened.

    If it cannot be stored whole, the second item says what a replay gets instead.
    """
    with suppress(UsageError):
        return encode_result(value, annotation), None
    with suppress(UsageError):
        data, _, notes = encode_result(value, INFERRED).partition(b"\0")
        mark = b"" if annotation is Any else _IGNORE_ANNOTATION
        return b"\0".join([data, notes, mark]), None
    with suppress(UsageError):
        data = write_json(value, "result")
        stored = data if annotation is Any else b"\0".join([data, b"", _IGNORE_ANNOTATION])
        return stored, "it as plain JSON values"
    return None, "None"


def decode_effect_result(stored: bytes | None, annotation: object) -> Any:
    """Decode an effect's result, which another caller may have stored under another type."""
    if stored is None:
        return None
    with suppress(InvalidPayload):
        return decode_result(stored, annotation)
    return plain_result(stored)


def plain_result(stored: bytes) -> Any:
    """Return a stored result as plain JSON values."""
    return msgspec.json.decode(stored.partition(b"\0")[0])


def _written_without(adapter: object, value: object, error: ValueError) -> bytes:
    """Write a value that the adapter cannot, such as one with binary data."""
    with suppress(UsageError):
        return encode_result(value, adapter._type).partition(b"\0")[0]  # type: ignore[attr-defined]
    raise UsageError(f"the result does not fit returns=: {one_line(error)}")


def _check(value: object, stored: bytes, annotation: object) -> None:
    cure = "name its exact type with returns=, or return plain JSON values"
    try:
        copy = decode_result(stored, annotation)
    except InvalidPayload as error:
        problem = f"a result of type {type(value).__name__} would not come back from JSON"
        raise UsageError(f"{problem} ({error}); {cure}") from None
    if is_evident([value], annotation):
        return
    for path in differences(value, copy, ["result"], hidden=True):
        with suppress(Exception):
            if copy == value:  # only a class is lost, as when a subclass of str becomes a str
                return
        known = "" if annotation in (Any, INFERRED) else f" as {type_name(annotation)}"
        raise refusal(path, f"would not come back equal from JSON{known}; {cure}")
