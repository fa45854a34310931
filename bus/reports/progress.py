"""What one ledger can tell a client that follows a task."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

import msgspec

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.search import newest
from fiamme.bus.broker.signals import read_answer
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.incidents import Incident, load
from fiamme.bus.store.waits import Wait, open_waits
from fiamme.bus.store.work import NO_RESULT
from fiamme.protocols.errors import UsageError
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.queries import Progress
from fiamme.protocols.wire.signals import Question

from .session import session_incidents, usage
from .state import SessionState, State, session_states
from .subscribers import STORED_WITHIN_SECONDS, Subscribers, subscribers

SUBSCRIBERS_SECONDS = 1.0
ANSWER_SECONDS = 2.0
"""How long after its commit a request's answer may take to reach the broker."""


class SessionInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A session as one ledger knows it. Times are seconds since 1970."""

    state: State
    tokens: int
    cost: float
    started: float | None
    finished: float | None
    incidents: list[Incident]
    waits: list[Wait]


class _Handling(NamedTuple):
    """A session's first message, at one agent."""

    state: str
    reason: str | None
    incident: str | None
    content_type: str | None
    result: bytes | None
    named: int
    finished: float | None
    subject: str
    latest: float


class LedgerView:
    def __init__(self, broker: Broker, ledger: Ledger) -> None:
        self._broker, self.ledger = broker, ledger
        self._subscribers: tuple[float, Subscribers] | None = None
        self._asking = asyncio.Lock()

    async def info(self, session: str) -> SessionInfo | None:
        known = await subscribers(self._broker, self.ledger.id)
        return await self.ledger.read(partial(_info, session=session, known=known))

    async def progress(self, session: str) -> Progress:
        known = await self._recent_subscribers()
        state = await self.ledger.read(lambda tx: session_states(tx, [session], known).get(session))
        if state is None:
            return Progress(self.ledger.id)
        stopped = await self._has_stopped(session, state)
        return Progress(self.ledger.id, state.state, stopped, state.messages)

    async def outcome(self, session: str) -> Answer | None:
        answer = await self.ledger.read(partial(_outcome, id=session))
        if answer and answer.status == "skipped" and await self._is_published_again(session):
            return None
        return answer

    async def _has_stopped(self, session: str, state: SessionState) -> bool:
        """A client that has just sent a signal, or the task again, expects what follows."""
        if state.state == "cancelled":
            return not await self._is_published_again(session)
        if state.state == "parked":
            retention = self._broker.streams.rules.default.retention
            waits = await self.ledger.read(lambda tx: open_waits(tx, session))
            for wait in waits:
                question = Question(wait.tenant, wait.name, wait.key)
                if await read_answer(self._broker, question.id, wait.opened - retention):
                    return False
            # The ledger may have taken a signal since the state was read.
            again = partial(
                session_states, ids=[session], subscribers=await self._recent_subscribers()
            )
            return (await self.ledger.read(again)).get(session) == state
        return state.state not in ("running", "waiting")

    async def _is_published_again(self, id: str) -> bool:
        """A skipped task's key is free. The ledger learns of its reuse when an agent takes it."""
        names, handlings = self._broker.names, await self.ledger.read(partial(_handlings, id=id))
        if any(handling.finished is None and handling.state != "held" for handling in handlings):
            return True
        for task in [each for each in handlings if each.state == "skipped"][:1]:
            rule = self._broker.streams.route(task.subject).rule
            async for stored in newest(self._broker, names.stream(rule.name)):
                if stored.time < (task.finished or 0.0) - STORED_WITHIN_SECONDS:
                    break
                envelope = headers.parse_block(task.subject, stored.headers)
                if envelope and envelope.id == id:
                    return envelope.time > task.latest
        return False

    async def _recent_subscribers(self) -> Subscribers:
        """Many readers share one look at the registry."""
        asked = time.monotonic()
        async with self._asking:
            if not self._subscribers or self._subscribers[0] < asked - SUBSCRIBERS_SECONDS:
                self._subscribers = asked, await subscribers(self._broker, self.ledger.id)
            return self._subscribers[1]


def _info(tx: Transaction, session: str, known: Subscribers) -> SessionInfo | None:
    if not (state := session_states(tx, [session], known).get(session)):
        return None
    _, used = usage(tx, session)
    return SessionInfo(
        state=state.state,
        tokens=used.tokens,
        cost=used.cost,
        started=state.started,
        finished=state.finished,
        incidents=session_incidents(tx, session),
        waits=open_waits(tx, session),
    )


def _handlings(tx: Transaction, id: str) -> list[_Handling]:
    found = [_Handling(*row) for row in tx.run("task_handlings", id=id)]
    return sorted(found, key=lambda handling: handling.finished or tx.now)


def _outcome(tx: Transaction, id: str) -> Answer | None:
    """With several handlers, the first that returned a value counts."""
    handlings = _handlings(tx, id)
    for each in handlings:
        if each.state == "done" and each.result is not None:
            return Answer("ok", bytes(each.result), each.content_type)
    if not handlings or any(each.state not in ("done", "skipped", "held") for each in handlings):
        return None
    for each in handlings:
        reason = (each.reason or "").encode()
        if each.incident:
            return Answer("held", reason, None, load(tx, each.incident).kind, each.incident)
        if each.state == "skipped":
            return Answer("skipped", reason)
    if handlings[0].named:
        return NO_RESULT
    if (handlings[0].finished or tx.now) < tx.now - ANSWER_SECONDS:
        raise UsageError(
            "the session's first task is done, but its result was not kept; "
            "publish that task with key= or period=, or use bus.request"
        )
    return None
