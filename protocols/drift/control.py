"""The drift rule, which turns measurements into an action: pin, replan or halt.

Two running sums decide. `evidence` grows while messages are not quite on task, and triggers a pin.
`failures` counts the clearly unrelated messages that arrive despite the pin. It triggers a new plan
and later a halt. So work that is only loosely related is pinned, but never halted.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .measurement import Measurement

Action = Literal["none", "pin", "replan", "halt"]

ON_TASK = 0.35
UNRELATED = 0.2
PIN_AT = 0.65
REPLAN_AFTER = 3.0
HALT_AFTER = 6.0

_ACTIONS: tuple[Action, ...] = ("none", "pin", "replan", "halt")
_HEADROOM = 1.25  # caps evidence near the threshold, so that it falls soon after a recovery


class DriftSettings(Struct, frozen=True, kw_only=True):
    """The settings under `[drift]`."""

    mode: Literal["enforce", "observe"] = "enforce"
    model: str | None = None
    gain: Annotated[float, Meta(ge=0, le=100)] = 1.0
    pin_every: Annotated[int, Meta(ge=0)] = 5


class DriftState(Struct, frozen=True, array_like=True):
    """Travels with the chain, as a JSON array under 600 bytes. New fields go at the end."""

    seen: int = 0
    distance: float = 0.0
    evidence: float = 0.0
    failures: float = 0.0
    stage: int = 0
    sketch: str = ""

    @property
    def score(self) -> float | None:
        """The recent messages' distance from the intent, from 0 to 1. None until one is seen."""
        return _clamp(self.distance, 1) if _clamp(self.seen, 1) else None

    @property
    def action(self) -> Action:
        return _ACTIONS[int(_clamp(self.stage, 3))]


def steer(state: DriftState, measurement: Measurement, settings: DriftSettings) -> DriftState:
    """Return the state after one more message. The stage rises by one at most."""
    closeness, weight = _clamp(measurement.closeness, 1), measurement.weight
    stage = int(_clamp(state.stage, 3))
    ceiling = PIN_AT * _HEADROOM

    shortfall = weight * (ON_TASK - closeness) * settings.gain
    evidence = _clamp(_clamp(state.evidence, ceiling) + shortfall, ceiling)
    failures = _clamp(state.failures, HALT_AFTER)
    if evidence < PIN_AT / 2:
        failures = 0.0
    elif closeness >= ON_TASK:
        failures /= 2
    elif stage and closeness < UNRELATED:
        failures += weight * settings.gain

    if evidence < PIN_AT:
        stage = 0
    else:
        stage = min(stage + 1, 1 + (failures >= REPLAN_AFTER) + (failures >= HALT_AFTER))

    distance = 1 - closeness
    if state.score is not None:
        distance = state.score + (distance - state.score) * weight / 2
    return DriftState(
        seen=int(_clamp(state.seen, 10**9)) + 1,
        distance=round(distance, 3),
        evidence=round(evidence, 4),
        failures=round(failures, 2),
        stage=stage,
        sketch=measurement.sketch,
    )


def _clamp(value: object, most: float) -> float:
    """Clamp to the range from 0 to `most`. The value came from a header, so it may be anything."""
    return float(min(value, most)) if isinstance(value, int | float) and value > 0 else 0.0
