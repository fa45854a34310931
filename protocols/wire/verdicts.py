"""Verdicts on a whole session or sub-task, and what they mean for one of its messages."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from fiamme.protocols.lifecycle import IncidentKind

from .envelope import Envelope, Spared

State = Literal["held", "resumed", "ended", "cancelled"]

_RANK = {"held": 0, "resumed": 1, "ended": 2, "cancelled": 3}


class Verdict(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stored, and sent to other ledgers, as JSON."""

    scope: str
    """A session, or the id of a sub-task's first message."""
    session: str
    state: State
    generation: int
    time: float
    """It covers the session if that started no later: a reused key starts it anew."""
    reason: str = ""
    incident: str | None = None
    kind: IncidentKind | None = None
    spared: tuple[str, ...] = ()
    """Messages that their other recipients may still handle."""
    intent: str | None = None
    """The objective as a person corrected it."""

    @property
    def final(self) -> bool:
        return self.state in ("ended", "cancelled")

    def covers(self, envelope: Envelope) -> bool:
        return envelope.chain.started <= self.time

    def supersedes(self, other: "Verdict | None") -> bool:
        """Every ledger ends up with the same verdict, whatever order they arrive in."""
        if other is None:
            return True
        return self._order() > other._order()

    def _order(self) -> tuple[int, int, float]:
        return self.generation, _RANK[self.state], self.time


def next_generation(previous: Verdict | None, state: State) -> int:
    """An ending leaps ahead, so that it beats any hold or resume made before it was known."""
    step = 1000 if state in ("ended", "cancelled") else 1
    return (previous.generation if previous else 0) + step


def obstacle(verdicts: Iterable[Verdict], envelope: Envelope) -> Verdict | None:
    """The verdict that keeps this message from being handled, if any."""
    hold = None
    for verdict in verdicts:
        if not verdict.covers(envelope):
            continue
        if verdict.scope != envelope.session and verdict.scope not in envelope.chain.scopes:
            continue
        if verdict.state == "cancelled":
            return verdict
        if verdict.state == "ended":
            if envelope.chain.spared is Spared.NO and envelope.id not in verdict.spared:
                return verdict
        elif verdict.state == "held":
            hold = verdict
    return hold
