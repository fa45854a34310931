"""One setting's value, checked against the annotation of the field that holds it."""

import re
from datetime import time, timedelta
from functools import cache
from os import PathLike, fsdecode
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from fiamme.protocols.calendar.durations import parse_duration, parse_rate
from fiamme.protocols.calendar.units import Rate
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import closest, quoted
from fiamme.protocols.text import one_line

_LARGEST = 2**53
_ZERO_IS_OFF = frozenset({"patience"})
_CLOCK = re.compile(r"([0-9]{1,2})(?::([0-9]{2})(?::([0-9]{2}))?)? ?(am|pm)?")


@cache
def annotations_of(struct: type) -> dict[str, Any]:
    return get_type_hints(struct, include_extras=True)


def is_off(value: object) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "off")


def read_value(key: str, value: object, annotation: Any, *, numbers_are_seconds: bool) -> Any:
    """Raises UsageError. A field of type `str` may be a secret, so its value is never quoted."""
    cure = ""
    if get_origin(annotation) in (Union, UnionType) and NoneType in get_args(annotation):
        annotation = next(member for member in get_args(annotation) if member is not NoneType)
        if annotation is not str:
            if is_off(value):
                return None
            cure = f', or write {key} = "off"'
    marks: list[object] = []
    if get_origin(annotation) is Annotated:
        annotation, *marks = get_args(annotation)

    if "duration" in marks:
        seconds = _duration(key, value, numbers_are_seconds)
        if seconds == 0:
            raise UsageError(f"{key} is zero; give a longer time{cure}")
        return seconds
    if annotation in (int, float):
        if key in _ZERO_IS_OFF and (is_off(value) or value == 0):
            return 0
        bounds = [mark for mark in marks if isinstance(mark, msgspec.Meta)]
        return _number(key, value, annotation, bounds, cure)
    if get_origin(annotation) is Literal:
        return _choice(key, value, get_args(annotation))
    if reader := _READERS.get(annotation):
        return reader(key, value)
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        raise UsageError(f"{key} has the wrong type: {one_line(error)}") from None


def _duration(key: str, value: object, numbers_are_seconds: bool) -> float:
    if not isinstance(value, str | int | float | timedelta):
        raise UsageError(f'{key} is not a duration; write it like {key} = "90s"')
    seconds = parse_duration(value, key)
    if seconds and isinstance(value, int | float) and not numbers_are_seconds:
        # `retention = 7` read as seconds would delete a week's work.
        raise UsageError(
            f'{key} = {value} has no unit; write {key} = "{value}s" for seconds, or use m, h or d'
        )
    return seconds


def _number(key: str, value: Any, kind: type, bounds: list[msgspec.Meta], cure: str) -> Any:
    wanted = "a whole number" if kind is int else "a number"
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = float("nan")
    if isinstance(value, bool) or number != number or (kind is int and number % 1 > 0):
        raise UsageError(f"{key} is {quoted(value)}; give {wanted}{cure}")
    if abs(number) > _LARGEST:
        raise UsageError(f"{key} is too large; give a smaller number{cure}")
    if number <= 0 and all(bound.ge is None and bound.gt is None for bound in bounds):
        raise UsageError(f"{key} is {quoted(value)}; give {wanted} above zero{cure}")
    for bound in bounds:
        try:
            msgspec.convert(kind(number), Annotated[kind, bound])
        except msgspec.ValidationError as error:
            raise UsageError(f"{key} is {quoted(value)}; {str(error).lower()}{cure}") from None
    return kind(number)


def _choice(key: str, value: object, choices: tuple[str, ...]) -> str:
    word = "off" if is_off(value) else str(value).strip().lower()
    if word in choices:
        return word
    guess = closest(word, choices)
    cure = f'did you mean "{guess}"?' if guess else "use " + " or ".join(f'"{c}"' for c in choices)
    raise UsageError(f"{key} cannot be {quoted(value)}; {cure}")


def _flag(key: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise UsageError(f"{key} cannot be {quoted(value)}; use true or false")


def _text(key: str, value: object) -> str:
    text = fsdecode(value) if isinstance(value, PathLike) else value
    if not isinstance(text, str):
        raise UsageError(f'{key} must be text; write {key} = "..."')
    if not text.strip() or "\0" in text:
        raise UsageError(f"{key} is empty or has a null character; give a value, or leave it out")
    return text


def _rate(key: str, value: Any) -> Rate:
    if type(value) is int and 0 < value < _LARGEST:
        raise UsageError(f'{key} = {value} has no unit; write {key} = "{value}/min"')
    try:
        return parse_rate(value)
    except UsageError as error:
        raise UsageError(f"{key} {error}") from None


def _clock(key: str, value: object) -> time:
    if isinstance(value, time) and value.tzinfo is None:
        return value
    found = _CLOCK.fullmatch(str(value).strip().lower())
    if found and (found[2] or found[4]):
        hour, minute, second = (int(part or 0) for part in found.groups()[:3])
        if found[4] and 1 <= hour <= 12:
            hour = hour % 12 + (12 if found[4] == "pm" else 0)
        if hour < 24 and minute < 60 and second < 60:
            return time(hour, minute, second)
    hour = int(found[1]) if found and int(found[1]) < 24 else 6
    raise UsageError(f'{key} {quoted(value)} is not a time of day; write {key} = "{hour:02}:00"')


_READERS = {bool: _flag, str: _text, Rate: _rate, time: _clock}
