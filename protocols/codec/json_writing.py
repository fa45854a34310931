"""A Python value as JSON, or an error that names the part that JSON cannot hold."""

from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from math import isfinite
from typing import Any

import msgspec

from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted
from fiamme.protocols.text import one_line

from .content import MAX_NESTING, TOO_DEEP, too_deep
from .records import fields, is_model, is_text_class, parts

_PLAIN = frozenset({str, int, bool, type(None)})
_PLACES_SHOWN = 8
_DUMP_OPTIONS = {"by_alias": True, "round_trip": True, "warnings": False}
_MASKED_SECRET = b'"**********"'


def _simplify(value: Any) -> Any:
    if is_model(type(value)):
        return _dump_model(value)
    if isinstance(value, str):
        return str.__str__(value)
    if is_text_class(type(value)):
        return str(value)
    for plain in (float, int):
        if isinstance(value, plain):
            return plain(value)
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


def _dump_model(model: Any) -> Any:
    """Leave the fields that Pydantic cannot write, such as binary data, to msgspec."""
    dump = partial(model.model_dump, mode="json", **_DUMP_OPTIONS)
    with suppress(ValueError):
        return dump()
    plain: dict[str, object] = {}
    for field in fields(model.__class__):
        try:
            plain |= dump(include={field.name})
        except UnicodeError:
            plain[field.key] = getattr(model, field.name)
    return plain | dump(exclude=set(type(model).model_fields))


def _simplify_in_order(value: Any) -> Any:
    plain = _simplify(value)
    if is_model(type(value)):
        return _sets_sorted(plain, value.model_dump(**_DUMP_OPTIONS))
    return plain


def _sets_sorted(plain: Any, original: Any) -> Any:
    """A model's JSON form has lists where it had sets. Its Python form says which those are."""
    if isinstance(plain, list) and isinstance(original, set | frozenset):
        return sorted(plain, key=_encode)
    if (
        isinstance(plain, list)
        and isinstance(original, list | tuple)
        and len(plain) == len(original)
    ):
        return list(map(_sets_sorted, plain, original))
    if isinstance(plain, dict) and isinstance(original, dict) and len(plain) == len(original):
        return dict(zip(plain, map(_sets_sorted, plain.values(), original.values()), strict=True))
    return plain


_encode = msgspec.json.Encoder(enc_hook=_simplify).encode
_encode_in_order = msgspec.json.Encoder(enc_hook=_simplify_in_order, order="deterministic").encode


def write_json(value: object, what: str, *, sort_sets: bool = True) -> bytes:
    """Encode `value`, which errors call `what`. Sorting sets also sorts the keys of dicts."""
    try:
        data = _encode(value)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        _locate(value, [what], [])
        raise UsageError(f"{what} cannot be written as JSON: {one_line(error)}") from None
    if too_deep(data):
        _locate(value, [what], [])
        raise UsageError(f"{what} is {TOO_DEEP}; flatten it")
    refuse_secrets(value, data, what)
    # NaN is written as null, and a set of strings in an order that differs between processes,
    # which would change the fingerprint. Look for them only if the output could hide one.
    if (b"null" in data or (sort_sets and b'["' in data)) and _has_nan_or_set(value):
        _locate(value, [what], [])
        with suppress(TypeError):  # members or keys that cannot be sorted
            return _encode_in_order(value) if sort_sets else data
    return data


def refuse_secrets(value: object, data: bytes, what: str) -> None:
    """Raise UsageError if `data`, the JSON of `value`, has asterisks in place of a secret."""
    if _MASKED_SECRET in data:
        _find_secret(value, [what])


def _find_secret(value: object, path: list[object]) -> None:
    if hasattr(value, "get_secret_value"):
        raise refusal(path, "is a secret, which would arrive as asterisks; pass a reference to it")
    for name, part in _parts(value) or ():
        _find_secret(part, [*path, name])


def _has_nan_or_set(value: object) -> bool:
    waiting: list[Any] = [value]
    for item in waiting:
        kind = type(item)
        if kind in _PLAIN:
            continue
        if kind is dict:
            waiting += item.values()
        elif kind is list:
            waiting += item
        elif isinstance(item, float):
            if not isfinite(item):
                return True
        elif isinstance(item, msgspec.Struct):
            waiting += msgspec.structs.astuple(item)
        elif isinstance(item, (set, frozenset)):
            return True
        else:
            waiting += [part for _, part in _parts(item) or ()]
    return False


def _parts(value: Any) -> Iterable[tuple[object, object]] | None:
    return [("value", value.value)] if isinstance(value, Enum) else parts(value)


def _locate(value: object, path: list[object], above: list[object]) -> None:
    """Raise UsageError for the first part of `value` that JSON cannot hold."""
    if isinstance(value, float) and not isfinite(value):
        name = "NaN" if value != value else "infinite"
        raise refusal(path, f"is {name}, which JSON cannot hold; use None or a string")
    if any(value is outer for outer in above):
        raise refusal(path, "contains itself; break the cycle")
    held = _parts(value)
    if held is not None and len(above) >= MAX_NESTING:
        raise refusal(path, f"is {TOO_DEEP}; flatten it")
    in_model = any(
        is_model(type(outer)) for outer in above
    )  # Pydantic can write more types than msgspec
    if isinstance(value, str) and not _encodes(value):
        raise refusal(path, "has a lone surrogate; remove it")
    if held is None and not (in_model or value is msgspec.UNSET or _encodes(value)):
        raise refusal(
            path,
            f"is of type {type(value).__name__}, which JSON cannot hold; "
            "use a dict, a Struct, a dataclass or a Pydantic model",
        )
    for key, part in held or ():
        if isinstance(value, dict) and not (in_model or _encodes({key: None})):
            raise refusal(path, f"has the key {quoted(key)}; use plain text as keys")
        _locate(part, [*path, key], [*above, value])


def _encodes(value: object) -> bool:
    try:
        return bool(_encode(value))
    except (TypeError, ValueError):
        return False


def refusal(path: list[object], problem: str) -> UsageError:
    place = str(path[0])
    for step in path[1:_PLACES_SHOWN]:
        is_name = isinstance(step, str) and step.isidentifier() and len(step) < 60
        place += f".{step}" if is_name else f"[{quoted(step)}]"
    return UsageError(f"{place}{'...' if len(path) > _PLACES_SHOWN else ''} {problem}")
