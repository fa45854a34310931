"""The types of settings that are written with a unit."""

from typing import Annotated

from msgspec import Struct

Seconds = Annotated[float, "duration"]
"""Written as "90s" or "1h30m" in a settings file, and held as seconds."""

Bytes = Annotated[int, "size"]
"""Written as "100MB" or "64MiB" in a settings file."""


class Rate(Struct, frozen=True):
    """Written as "20/min"."""

    count: int
    per: float


class Allowance(Struct, frozen=True):
    """Written as "20/day". The period is an hour, a day or a week of the calendar."""

    amount: float
    period: str
