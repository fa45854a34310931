"""The settings under `[drift]`."""

from typing import Literal

from msgspec import Struct


class DriftSettings(Struct, frozen=True, kw_only=True):
    mode: Literal["enforce", "observe"] = "enforce"
    model: str | None = None
    gain: float = 1.0
    pin_every: int = 5
