"""Counts, times and ids as people read them."""

import math
import shlex
from datetime import datetime

from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.secrets import redact

ID_DIGITS = 12


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def amount(cost: float) -> str:
    """To four decimals, or to two figures if that would hide it."""
    decimals = max(4, 1 - math.floor(math.log10(cost))) if cost > 0 else 4
    return f"{cost:,.{decimals}f}".rstrip("0").rstrip(".")


def settlement(happened: bool | None) -> str:
    """What a person said of an effect in doubt, if anything."""
    return "" if happened is None else "it happened" if happened else "it did not happen"


def short(id: str) -> str:
    return id[:ID_DIGITS]


def moment(time: float) -> str:
    """Format a time in this machine's time zone."""
    return datetime.fromtimestamp(time).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def span(seconds: float) -> str:
    """Format a duration to two or three significant figures."""
    seconds = max(seconds, 0.0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 10:
        return f"{seconds:.1f}s"
    unit = 1 if seconds < 3600 else 60 if seconds < 86400 else 3600
    return format_duration(round(seconds / unit) * unit)


def repeated_options(url: str | None, ledger: str | None, config: str | None) -> str:
    """The options that a suggested command needs to reach the same broker and ledger."""
    given = {"--url": url, "--ledger": ledger, "--config": config}
    return "".join(
        f" {name} {shlex.quote(redact(value))}" for name, value in given.items() if value
    )
