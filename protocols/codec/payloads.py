"""Python values to bodies and back."""

from collections.abc import Callable
from functools import lru_cache
from inspect import Parameter
from typing import Any

import msgspec

from fiamme.protocols.errors import InvalidPayload, UsageError
from fiamme.protocols.text import one_line

from .content import BINARY, JSON, TEXT, TOO_DEEP, kind_of, too_deep
from .json_reading import complaint, is_adapter, json_reader, type_name
from .json_writing import write_json

Decoder = Callable[[bytes, str | None], Any]

_read_text = msgspec.json.Decoder(str).decode
_read_any = msgspec.json.Decoder().decode


def encode_payload(payload: object) -> tuple[bytes, str]:
    """The body and its content type: bytes as they are, str as UTF-8, all else as JSON."""
    if isinstance(payload, str):
        try:
            return payload.encode(), TEXT
        except UnicodeEncodeError as error:
            raise UsageError(
                f"payload has a lone surrogate at character {error.start}; remove it, or send bytes"
            ) from None
    if isinstance(payload, (bytes, bytearray, memoryview)):
        return bytes(payload), BINARY
    return write_json(payload, "payload"), JSON


def decoder_for(annotation: object) -> Decoder:
    """A function of body and content type that gives that type, or raises InvalidPayload."""
    if _is_unknown(annotation):
        return _decode_any
    if annotation is str:
        return _decode_text
    if annotation is bytes:
        return _decode_bytes
    return _typed_decoder(json_reader(annotation), type_name(annotation))


def encode_result(value: object, annotation: Any) -> bytes:
    """A result as JSON, provided that `decode_result` gives back an equal value.

    A Pydantic TypeAdapter is trusted to know the stored form. See `as_stored`.
    """
    if is_adapter(annotation):
        try:
            return bytes(annotation.dump_json(value))
        except ValueError as error:
            raise UsageError(f"the result does not fit returns=: {one_line(error)}") from None
    data = write_json(value, "result")
    try:
        if decode_result(data, annotation) == value:
            return data
        problem = "would not come back equal from JSON"
    except InvalidPayload as error:
        problem = f"would not come back from JSON ({error})"
    known = "" if _is_unknown(annotation) else f" as {type_name(annotation)}"
    raise UsageError(
        f"a result of type {type(value).__name__} {problem}{known}; "
        "name its exact type with returns=, or return plain JSON values"
    )


def as_stored(value: object, data: bytes, annotation: object) -> Any:
    """What the first attempt gets: the same as every later one."""
    return decode_result(data, annotation) if is_adapter(annotation) else value


def decode_result(data: bytes, annotation: object) -> Any:
    read = _read_any if _is_unknown(annotation) else json_reader(annotation)
    try:
        return read(data)
    except Exception as error:
        raise _invalid("the stored result", type_name(annotation), error) from None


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
        raise _invalid("payload", "str", error) from None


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


@lru_cache(maxsize=1024)
def _typed_decoder(read: Callable[[bytes], Any], name: str) -> Decoder:
    def decode(body: bytes, content_type: str | None) -> Any:
        if kind_of(content_type) == "text":
            # A str travels unquoted, and may be meant for `str | None`, a Literal or an Enum.
            try:
                return read(msgspec.json.encode(body.decode()))
            except Exception:
                pass
        if too_deep(body):
            raise InvalidPayload(f"payload is {TOO_DEEP}")
        try:
            return read(body)
        except Exception as error:  # the type's own validators may raise anything
            raise _invalid("payload", name, error) from None

    return decode


def _invalid(what: str, name: str, error: Exception) -> InvalidPayload:
    if isinstance(error, UnicodeDecodeError):
        problem = "it is not UTF-8"
    elif isinstance(error, ValueError):
        problem = one_line(complaint(error))
    else:
        problem = one_line(f"{type(error).__name__}: {error}")
    return InvalidPayload(f"{what} does not decode as {name}: {problem}")
