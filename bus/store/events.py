"""What the store's functions tell their own process after a commit."""

from typing import Literal, NamedTuple

from fiamme.bus.ledger.transaction import Event, Transaction
from fiamme.protocols.loops.budgets import Usage
from fiamme.protocols.wire.notices import DuplicateNotice
from fiamme.protocols.wire.outgoing import Outgoing
from fiamme.protocols.wire.verdicts import Verdict


class WorkReady(Event, frozen=True):
    """A message or an outbox row now waits in the ledger for a worker to take it."""


class MessagesLeft(Event, frozen=True):
    """A closed incident may still hold messages, which `settling` must move."""


class RowsToSend(Event, frozen=True):
    """Outbox rows, by number, that this process now owns and must publish."""

    rows: list[tuple[int, Outgoing]]


class VerdictRead(Event, frozen=True):
    verdict: Verdict


class UsageRead(Event, frozen=True):
    session: str
    begun: float
    usage: Usage
    generation: int
    """Of the session's verdict at that moment. A later resume makes the usage out of date."""


class DuplicateStopped(Event, frozen=True):
    layer: Literal["broker", "inbox"]
    copy: DuplicateNotice
    agent: str | None = None


class LeaseLapsed(Event, frozen=True):
    """This worker was silent for longer than its lease, so others may have taken its work."""

    seconds: float


class LostAttempt(NamedTuple):
    seq: int
    fence: int
    agent: str
    pattern: str
    subject: str
    headers: bytes
    number: int
    due: float
    calls: dict[str, float]
    """The start of each call that has sub-tasks with no stored answer."""


class WorkerLost(Event, frozen=True):
    pid: int
    messages: int
    attempts: list[LostAttempt]
    expired: float
    """The worker had stopped by then."""


def wake(tx: Transaction) -> None:
    tx.events.append(WorkReady())
