"""Python values to bodies and back."""

from collections.abc import Callable
from functools import lru_cache
from inspect import Parameter
from typing import Any

import msgspec

from fiamme.protocols.errors import InvalidPayload, UsageError
from fiamme.protocols.text import one_line

from .assembly import complaint
from .content import BINARY, JSON, NOTES, TEXT, TOO_DEEP, kind_of, too_deep
from .describing import Describer
from .evident import is_evident_record
from .json_reading import json_reader, type_name
from .json_writing import write_json
from .notes import EMPTY, MAX_HEADER_CHARS, Note, from_header, name_of, to_header
from .records import is_record, members
from .restoring import Scope, restore

Decoder = Callable[[bytes, str | None], Any]

_MESSAGE = Scope()
_read_text = msgspec.json.Decoder(str).decode
_read_any = msgspec.json.Decoder().decode


def encode_payload(payload: object) -> tuple[bytes, str]:
    """Return the body and its content type: bytes as they are, str as UTF-8, all else as JSON.

    The content type ends with the value's type notes, if it needs any.
    """
    if isinstance(payload, str):
        try:
            return payload.encode(), TEXT
        except UnicodeEncodeError as error:
            raise UsageError(
                f"payload has a lone surrogate at character {error.start}; remove it, or send bytes"
            ) from None
    if isinstance(payload, (bytes, bytearray, memoryview)):
        return bytes(payload), BINARY
    body = write_json(payload, "payload")
    cls: Any = type(payload)
    if cls is not dict and is_evident_record(payload):
        return body, _content_type_naming(cls)
    node, describer = _read_any(body), Describer()
    if type(payload) is type(node) and _is_plain(payload, node):
        return body, JSON
    note = describer.describe(payload, node, Any, _MESSAGE, ["payload"])
    if note == EMPTY:
        return body, JSON
    if len(notes := to_header(note)) > MAX_HEADER_CHARS:
        raise UsageError(
            f"payload needs {len(notes):,} bytes to describe its classes and unset fields, over "
            f"the limit of {MAX_HEADER_CHARS:,}; split it into several messages, or send dicts"
        )
    return msgspec.json.encode(node) if describer.added_fields else body, JSON + NOTES + notes


@lru_cache(maxsize=1024)
def _content_type_naming(cls: Any) -> str:
    return JSON + NOTES + to_header(Note(cls=name_of(cls)))


def _is_plain(payload: object, node: object) -> bool:
    try:
        return payload == node
    except Exception:  # a class's own `==`
        return False


def decoder_for(annotation: object) -> Decoder:
    """A function of body and content type that gives that type, or raises InvalidPayload."""
    if _is_unknown(annotation):
        return _decode_any
    if annotation is str:
        return _decode_text
    if annotation is bytes:
        return _decode_bytes
    return _typed_decoder(annotation)


def _is_unknown(annotation: object) -> bool:
    return annotation is Any or annotation is object or annotation is Parameter.empty


def _decode_bytes(body: bytes, content_type: str | None) -> bytes:
    return body


def _decode_text(body: bytes, content_type: str | None) -> str:
    if kind_of(content_type) == "json":
        try:
            return _read_text(body)
        except ValueError:
            pass
    try:
        return body.decode()
    except UnicodeDecodeError as error:
        raise invalid("payload", "str", error) from None


def _decode_any(body: bytes, content_type: str | None) -> Any:
    kind = kind_of(content_type)
    if kind == "binary":
        return body
    if kind != "text":
        if too_deep(body):
            raise InvalidPayload(f"payload is {TOO_DEEP}")
        try:
            return _read_any(body)
        except ValueError:
            pass
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


def _typed_decoder(annotation: object) -> Decoder:
    read, name = json_reader(annotation), type_name(annotation)
    usual = _content_type_naming(annotation) if is_record(annotation) else JSON

    def decode(body: bytes, content_type: str | None) -> Any:
        if content_type == usual:  # its notes name the declared class, and so change nothing
            content_type = JSON
        content_type, _, notes = (content_type or "").partition(NOTES)
        if kind_of(content_type) == "text":
            # A str travels unquoted, and may be meant for `str | None`, a Literal or an Enum.
            try:
                return read(msgspec.json.encode(body.decode()))
            except Exception:
                pass
        if too_deep(body):
            raise InvalidPayload(f"payload is {TOO_DEEP}")
        try:
            return restore(annotation, body, from_header(notes), _MESSAGE) if notes else read(body)
        except Exception as error:  # the type's own validators may raise anything
            if kind_of(content_type) == "binary" and bytes in members(annotation):
                return body
            raise invalid("payload", name, error) from None

    return decode


def invalid(what: str, name: str, error: Exception) -> InvalidPayload:
    if isinstance(error, UnicodeDecodeError):
        problem = "it is not UTF-8"
    elif isinstance(error, ValueError):
        problem = one_line(complaint(error))
    else:
        problem = one_line(f"{type(error).__name__}: {error}")
    return InvalidPayload(f"{what} does not decode as {name}: {problem}")
