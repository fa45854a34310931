"""The settings under `[drift]`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class DriftSettings(Struct, frozen=True, kw_only=True):
    mode: Literal["enforce", "observe"] = "enforce"
    model: str | None = None
    gain: Annotated[float, Meta(ge=0, le=100)] = 1.0
    pin_every: Annotated[int, Meta(ge=0)] = 5
