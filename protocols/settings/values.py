"""Convert a setting's value to the type of the field that holds it."""

import re
from datetime import time, timedelta
from functools import cache
from os import PathLike, fsdecode
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from fiamme.protocols.calendar.durations import parse_duration, parse_rate
from fiamme.protocols.calendar.units import Allowance, Bytes, Rate, Seconds
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import closest, quoted
from fiamme.protocols.text import one_line

_LARGEST = 2**53
_ZERO_IS_OFF = frozenset({"patience"})
_ABOVE_ZERO = [msgspec.Meta(gt=0)]
_SIZE = re.compile(r"([0-9]{1,16}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?")
_ALLOWANCE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?/ ?(hour|day|week)")
_CLOCK = re.compile(r"([0-9]{1,2})(?::([0-9]{2})(?::([0-9]{2}))?)? ?(am|pm)?")


@cache
def annotations_of(struct: type) -> dict[str, Any]:
    return get_type_hints(struct, include_extras=True)


def read_value(key: str, value: object, annotation: Any, *, numbers_are_seconds: bool) -> Any:
    """Convert one value, or raise UsageError. Text may be a secret, so errors never quote it."""
    is_off = value is False or (isinstance(value, str) and value.strip().lower() == "off")
    cure = ""
    if NoneType in get_args(annotation):
        annotation = get_args(annotation)[0]
        if is_off and annotation is not str:
            return None
        cure = f', or write {key} = "off"'
    if annotation == Seconds:
        if seconds := _duration(key, value, numbers_are_seconds):
            return seconds
        raise UsageError(f"{key} is zero; give a longer time{cure}")
    if key in _ZERO_IS_OFF and (is_off or value == 0):
        return 0
    if get_origin(annotation) is Literal:
        return _choice(key, value, get_args(annotation))
    if reader := _READERS.get(annotation):
        return reader(key, value)
    return value if annotation is Any else _number(key, value, annotation, cure)


def _duration(key: str, value: Any, numbers_are_seconds: bool) -> float:
    if not isinstance(value, str | int | float | timedelta):
        raise UsageError(f'{key} is not a duration; write it like {key} = "90s"')
    seconds = parse_duration(value, key)
    if seconds and isinstance(value, int | float) and not numbers_are_seconds:
        # `retention = 7` probably means days. Read as seconds, it would delete a week's work.
        raise UsageError(
            f'{key} = {value} has no unit; write {key} = "{value}s" for seconds, or use m, h or d'
        )
    return seconds


def _number(key: str, value: Any, annotation: Any, cure: str) -> Any:
    kind, *bounds = get_args(annotation) or [annotation]
    try:
        number = value if isinstance(value, bool) else float(value)
        if not number > _LARGEST:
            return msgspec.convert(number, Annotated[kind, *(bounds or _ABOVE_ZERO)], strict=False)
        problem = "too large; give a smaller number"
    except (TypeError, ValueError, OverflowError) as error:
        wanted = "a whole number" if kind is int else "a number"
        limits = f"({one_line(error)})" if bounds else "above zero"
        problem = f"{quoted(value)}; give {wanted} {limits}"
    raise UsageError(f"{key} is {problem}{cure}")


def _choice(key: str, value: object, choices: tuple[str, ...]) -> str:
    word = str(value).strip().lower()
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


def _allowance(key: str, value: object) -> Allowance:
    found = _ALLOWANCE.fullmatch(str(value).strip().lower())
    if found and float(found[1]) > 0:
        return Allowance(float(found[1]), found[2])
    raise UsageError(
        f'{key} {quoted(value)} is not an amount above zero for a period; write it like "20/day", '
        "with hour, day or week"
    )


def _size(key: str, value: object) -> int:
    if found := _SIZE.fullmatch(str(value).strip().lower()):
        unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if 1 <= (size := float(found[1]) * unit) <= _LARGEST:
            return int(size)
    raise UsageError(f'{key} {quoted(value)} is not a size; write it like "100MB" or "64MiB"')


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


_READERS = {bool: _flag, str: _text, Rate: _rate, time: _clock, Bytes: _size, Allowance: _allowance}
