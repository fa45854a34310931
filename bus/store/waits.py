"""Questions, their answers, and the waits of messages on them.

`park` and `answer` take a question's lock, so that no message is parked just as its answer arrives.
The other writers of a question meet at its row.
"""

from typing import Any, Literal, NamedTuple

import msgspec

from fiamme.bus.ledger.transaction import Event, Transaction
from fiamme.protocols.lifecycle import Outcome
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.signals import Question, Signal, discard_notice
from fiamme.protocols.wire.verdicts import blocking_verdict

from . import journal, outbox, sessions, verdicts, work
from .work import Work

MOST_LISTED = 10_000
WAKE_BATCH = 1000
FOREVER = 4e12
"""The `due` of a message that is parked with no timeout."""

WaitState = Literal["open", "cancelled", "dropped", "answered", "timeout"]


class Wait(msgspec.Struct, frozen=True, kw_only=True):
    """A handler's open question. Times are seconds since 1970."""

    name: str
    key: str
    tenant: str | None
    ask: Any
    session: str
    agent: str
    opened: float
    due: float | None


class Answered(Event, frozen=True):
    questions: list[str]


class Parked(Event, frozen=True):
    pass


class Request(NamedTuple):
    name: str
    """The name of the wait's record."""
    question: Question | None
    """None for a sleep."""
    ask: bytes
    seconds: float | None
    retention: float
    """For how long an early signal counts."""


class Status(NamedTuple):
    name: str
    question: str | None
    state: WaitState
    opened: float
    due: float | None
    since: float
    answered: float | None
    ask: bytes | None
    content_type: str | None
    answer: bytes | None

    @property
    def ends(self) -> float:
        """When the wait ends, as far as the ledger knows."""
        return min(FOREVER if self.due is None else self.due, self.answered or FOREVER)


def of_message(tx: Transaction, seq: int, name: str | None = None) -> list[Status]:
    return [Status(*row) for row in tx.run("waits_of_message", seq=seq, name=name)]


def poll(tx: Transaction, row: Work, request: Request, read_until: float) -> tuple[Status, float]:
    """Open a wait if need be, and end it if that can be decided. Also gives the ledger's time.

    The caller has read every signal that the broker stored before `read_until`.
    """
    question, where = request.question, {"seq": row.seq, "name": request.name}
    if question:
        fields = {"ask": request.ask, "since": tx.now - request.retention, "now": tx.now}
        tx.run("insert_question", id=question.id, **question._asdict(), **fields)
    due = None if request.seconds is None else tx.now + request.seconds
    tx.run("open_wait", **where, question=question.id if question else None, now=tx.now, due=due)
    [status] = of_message(tx, row.seq, request.name)
    if status.state != "open":
        return status, tx.now
    if status.answered == status.ends:
        status = status._replace(state="answered")
    elif status.answered or status.ends <= (read_until if question else tx.now):
        status = status._replace(state="timeout", content_type=None, answer=None)
    else:
        return status, tx.now
    answer = {"content_type": status.content_type, "answer": status.answer}
    tx.run("end_wait", **where, state=status.state, **answer)
    ending = status.state if question else "slept"
    journal.add_event(tx, [row.seq], "wait_ended", name=request.name, ending=ending)
    return status, tx.now


def cancel(tx: Transaction, row: Work, names: list[str]) -> None:
    tx.batch("cancel_waits", [(name,) for name in names], seq=row.seq)


def park(
    tx: Transaction, row: Work, envelope: Envelope, names: list[str], waited: float
) -> Outcome:
    """Park a message until the first of these waits ends. Its other waits are cancelled."""
    sessions.lock(tx, envelope.session)
    scopes = envelope.session, *envelope.chain.scopes
    if (verdict := blocking_verdict(sessions.verdicts_on(tx, scopes), envelope)) and verdict.final:
        return verdicts.enforce(tx, [(row, envelope, verdict)])[row.seq]
    tx.lock("question", *(wait.question for wait in of_message(tx, row.seq) if wait.question))
    open_waits = [wait for wait in of_message(tx, row.seq) if wait.state == "open"]
    cancel(tx, row, [wait.name for wait in open_waits if wait.name not in names])
    ends = [tx.now if wait.answered else wait.ends for wait in open_waits if wait.name in names]
    due = min(ends, default=tx.now)
    work.park(tx, row, due, waited)
    if due <= tx.now:
        work.unpark(tx, [(row.seq,)])
    tx.events.append(Parked())
    return Outcome.PARKED


def unanswered(tx: Transaction, questions: set[str]) -> dict[str, float]:
    """Those that this ledger knows, each with the time from which its signals count."""
    return dict(tx.batch("unanswered_questions", [(id,) for id in questions]))


def answer(tx: Transaction, groups: list[dict[str, Signal]]) -> list[None]:
    """Store each question's first signal, and wake the messages that are parked on it."""
    signals = {id: signal for group in groups for id, signal in group.items()}
    tx.lock("question", *signals)
    rows = [(id, s.time, s.content_type, s.body) for id, s in signals.items()]
    tx.batch("answer_questions", rows)
    work.unpark(tx, list(tx.batch("waiting_on", [(id,) for id in signals])))
    tx.events.append(Answered(list(signals)))
    return [None] * len(groups)


def discard_answer(tx: Transaction, incident: str, question: str) -> None:
    """The incident's messages wait for another answer, with their whole timeout."""
    tx.run("discard_answer", question=question)
    tx.run("reopen_waits", question=question, incident=incident, now=tx.now)
    held = [seq for (seq,) in tx.run("held_work", id=incident)]
    journal.add_event(tx, held, "answer_discarded")
    outbox.add(tx, discard_notice(question))


def next_parked(tx: Transaction, agents: list[str]) -> dict[str, float]:
    """For each agent that has parked messages, the seconds until the first is due."""
    return {agent: due - tx.now for agent, due in tx.batch("next_parked", [(a,) for a in agents])}


def wake_due(tx: Transaction, agents: list[str]) -> None:
    for agent in agents:
        work.unpark(tx, list(tx.run("parked_and_due", agent=agent, now=tx.now, limit=WAKE_BATCH)))


def open_waits(
    tx: Transaction, session: str | None = None, limit: int = MOST_LISTED, offset: int = 0
) -> list[Wait]:
    """The unanswered questions that handlers wait on, oldest first."""
    query = "open_waits" if session is None else "open_waits_of_session"
    rows = tx.run(query, session=session, limit=limit, offset=offset)
    return [
        Wait(
            name=name,
            key=key,
            tenant=tenant,
            ask=msgspec.json.decode(ask),
            session=session,
            agent=agent,
            opened=opened,
            due=due,
        )
        for name, key, tenant, ask, session, agent, opened, due in rows
    ]
