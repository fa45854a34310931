"""The drift rule: from what the meter measured to pin, replan or halt.

Two running sums decide. `evidence` grows while messages fall short of being on task, and asks for
a pin. `failures` counts the plainly unrelated messages that come despite the pin, and asks for a
new plan, then for a person. Work that is merely loose is therefore pinned, but never halted.
"""

from typing import Literal

from msgspec import Struct

from .reading import Reading
from .settings import DriftSettings

Action = Literal["none", "pin", "replan", "halt"]

ON_TASK = 0.35
UNRELATED = 0.2
PIN_AT = 0.65
REPLAN_AFTER = 3.0
HALT_AFTER = 6.0

_ACTIONS: tuple[Action, ...] = ("none", "pin", "replan", "halt")
_HEADROOM = 1.25  # evidence stops a little above the threshold, so that a return shows soon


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
        return _within(self.distance, 1) if _within(self.seen, 1) else None

    @property
    def action(self) -> Action:
        return _ACTIONS[int(_within(self.stage, 3))]


def steer(state: DriftState, reading: Reading, settings: DriftSettings) -> DriftState:
    """The state after one more message. It rises by one stage at most."""
    closeness, weight = _within(reading.closeness, 1), reading.weight
    stage = int(_within(state.stage, 3))
    ceiling = PIN_AT * _HEADROOM

    shortfall = weight * (ON_TASK - closeness) * settings.gain
    evidence = _within(_within(state.evidence, ceiling) + shortfall, ceiling)
    failures = _within(state.failures, HALT_AFTER)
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
        seen=int(_within(state.seen, 10**9)) + 1,
        distance=round(distance, 3),
        evidence=round(evidence, 4),
        failures=round(failures, 2),
        stage=stage,
        sketch=reading.sketch,
    )


def _within(value: object, most: float) -> float:
    """Between 0 and `most`, whatever a header held."""
    return float(min(value, most)) if isinstance(value, int | float) and value > 0 else 0.0
