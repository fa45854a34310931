"""Durations and rates as people write them."""

import re
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise

from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted

from .units import Rate

# The broker counts nanoseconds in 63 bits, which is 292 years.
MAX_DURATION = 100 * 365 * 86400

_UNITS = {
    name: Decimal(seconds)
    for names, seconds in (
        ("ms msec msecs millis millisecond milliseconds", "0.001"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", "86400"),
        ("w wk wks week weeks", "604800"),
    )
    for name in names.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_PART = rf"({_NUMBER}) ?([a-z]+)"
_PARTS = re.compile(rf"{_PART}(?:(?:, | and |, and | )?{_PART})*")
_ISO = re.compile(
    rf"p(?:{_NUMBER}w)?(?:{_NUMBER}d)?(?:t(?=.)(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?)?"
)
_RATE = re.compile(r"([0-9]{1,12}) ?(?:/|per |an? |every |in ) ?(.+)", re.IGNORECASE)
_CAPITAL_M = re.compile(rf"({_NUMBER})\s*M(?![A-Za-z])")
_LONGEST_TEXT = 100


def parse_duration(value: str | float | timedelta, what: str = "duration") -> float:
    """Return seconds. A number is taken as seconds. Text needs a unit, unless it is "0"."""
    seconds: float
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _from_text(value, what)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    else:
        raise UsageError(f'{what} is {quoted(value)}; give a time such as "90s" or "1h30m"')
    if seconds > MAX_DURATION:
        raise UsageError(f"{what} is over the limit of 100 years; give a shorter time")
    if not seconds >= 0:
        raise UsageError(f'{what} is negative or NaN; give a time such as "90s"')
    return abs(float(seconds))


def _from_text(written: str, what: str) -> float:
    text = " ".join(written.lower().split())
    if text == "0":
        return 0.0
    if len(text) <= _LONGEST_TEXT:
        if text.startswith("-"):
            return -1.0
        if re.fullmatch(_NUMBER, text):
            raise UsageError(f'{what} {quoted(written)} has no unit; write "{text}s" for seconds')
        if _ISO.fullmatch(text):
            text = text[1:].replace("t", "")
        if _PARTS.fullmatch(text):
            parts = re.findall(_PART, text)
            if all(unit in _UNITS for _, unit in parts):
                _refuse_months(written, [_UNITS[unit] for _, unit in parts], what)
                return float(sum(Decimal(number) * _UNITS[unit] for number, unit in parts))
    raise UsageError(
        f'{what} {quoted(written)} is not a duration; write it like "90s", "1h30m" or "1.5h" '
        "(the units are ms, s, m, h, d and w)"
    )


def _refuse_months(written: str, units: list[Decimal], what: str) -> None:
    """Refuse a capital M, which may mean months, unless it is ISO 8601 or next to h or s."""
    written = written.strip()
    if not _CAPITAL_M.search(written) or written[0] in "Pp":
        return
    if {(3600, 60), (60, 1)}.isdisjoint(pairwise(units)):
        key = f"{what} = " if what.isidentifier() else ""
        minutes = _CAPITAL_M.sub(r"\1m", written)
        days = _CAPITAL_M.sub(lambda found: f"{Decimal(found[1]) * 30}d", written)
        raise UsageError(
            f"{what} {quoted(written)} could be minutes or months; "
            f'write {key}"{minutes}" for minutes, or {key}"{days}" for months'
        )


def format_duration(seconds: float) -> str:
    """Write a duration like "1h30m", exact to the millisecond. Round first for less detail."""
    left = round(abs(seconds) * 1000)
    text = "-" if seconds < 0 and left else ""
    if 0 < left < 1000:
        return f"{text}{left}ms"
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000)):
        count, left = divmod(left, size)
        if count:
            text += f"{count}{unit}"
    return f"{text}{left / 1000:g}s" if left or not text else text


def parse_rate(text: str) -> Rate:
    found = _RATE.fullmatch(" ".join(text.split())) if isinstance(text, str) else None
    if found and int(found[1]) > 0:
        count, span = found.groups()
        span = f"1{span}" if span.lower() in _UNITS else span
        if alone := _CAPITAL_M.fullmatch(span):
            raise UsageError(
                f'{quoted(text)} could be minutes or months; write "{count}/{alone[1]}m" for '
                f'minutes, or "{count}/{Decimal(alone[1]) * 30}d" for months'
            )
        try:
            per = parse_duration(span)
        except UsageError:
            per = 0.0
        if per > 0:
            return Rate(int(count), per)
    raise UsageError(
        f'{quoted(text)} is not a rate above zero; write it like "20/min" or "100/10m"'
    )


def format_rate(rate: Rate) -> str:
    span = format_duration(rate.per)
    named = {"1s": "s", "1m": "min", "1h": "hour", "1d": "day"}
    return f"{rate.count}/{named.get(span, span)}"
