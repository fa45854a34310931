"""The settings under `[loops]`."""

from typing import Literal

from msgspec import Struct

from fiamme.protocols.calendar.units import Seconds


class LoopLimits(Struct, frozen=True, kw_only=True):
    mode: Literal["enforce", "observe"] = "enforce"
    patience: int = 6
    """About how many messages with nothing new stop a cycle. 0 turns the content check off."""
    max_hops: int = 500
    max_messages: int = 100_000
    max_reentries: int = 200
    max_age: Seconds | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
