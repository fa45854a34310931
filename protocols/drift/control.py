"""The drift rule: from what the meter measured to pin, replan or halt."""

from typing import Literal

from msgspec import Struct

from .reading import Reading
from .settings import DriftSettings

Action = Literal["none", "pin", "replan", "halt"]
_ACTIONS: tuple[Action, ...] = ("none", "pin", "replan", "halt")


class DriftState(Struct, frozen=True, array_like=True):
    seen: int = 0
    distance: float = 0.0
    evidence: float = 0.0
    stage: int = 0

    @property
    def score(self) -> float | None:
        return self.distance if self.seen > 0 else None

    @property
    def action(self) -> Action:
        return _ACTIONS[min(max(self.stage, 0), 3)]


def steer(state: DriftState, reading: Reading, settings: DriftSettings) -> DriftState:
    evidence = max(0.0, state.evidence + settings.gain * (0.2 - reading.similarity) * 2)
    stage = min(state.stage + 1, int(evidence), 3)
    return DriftState(state.seen + 1, round(1 - reading.similarity, 3), round(evidence, 3), stage)
