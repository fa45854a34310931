"""Verdicts on a whole session or sub-task, and what they mean for one of its messages."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from fiamme.protocols.lifecycle import IncidentKind

from .envelope import Envelope, Spared

VerdictState = Literal["held", "resumed", "ended", "cancelled"]

_RANK = {"held": 0, "resumed": 1, "ended": 2, "cancelled": 3}


class Verdict(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stored, and sent to other ledgers, as JSON."""

    scope: str
    """A session, or the id of a sub-task's first message."""
    session: str
    state: VerdictState
    generation: int
    time: float
    """The verdict covers a session that had started by then. A reused key starts it anew."""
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


def next_generation(previous: Verdict | None, state: VerdictState) -> int:
    """An ending adds 1,000, so it beats holds and resumes from ledgers that had not heard of it."""
    step = 1000 if state in ("ended", "cancelled") else 1
    return (previous.generation if previous else 0) + step


def blocking_verdict(verdicts: Mapping[str, Verdict], envelope: Envelope) -> Verdict | None:
    """Of verdicts by scope, the one that keeps this message from being handled, if any."""
    hold = None
    for scope in (envelope.session, *envelope.chain.scopes) if verdicts else ():
        verdict = verdicts.get(scope)
        if verdict is None or not verdict.covers(envelope):
            continue
        if verdict.state == "cancelled":
            return verdict
        if verdict.state == "ended":
            if envelope.chain.spared is Spared.NO and envelope.id not in verdict.spared:
                return verdict
        elif verdict.state == "held":
            hold = verdict
    return hold
