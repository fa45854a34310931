"""Following one task from outside: its state, its result, and when its stream ends."""

import asyncio
import contextlib
import re
import time
from functools import partial

import msgspec

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.signals import read_answer
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.incidents import Incident, load
from fiamme.bus.store.waits import Wait, open_waits
from fiamme.bus.store.work import NO_RESULT
from fiamme.protocols.errors import NoAnswer, UsageError
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.signals import Question

from .session import session_incidents, usage
from .state import State, session_states
from .subscribers import Subscribers, subscribers

SUBSCRIBERS_SECONDS = 1.0
SHORTEST_POLL, LONGEST_POLL = 0.02, 0.5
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


def check_session(session: object) -> str:
    if not isinstance(session, str) or not re.fullmatch("[0-9a-f]{32}", session):
        raise UsageError("a session's id is 32 hex digits; pass the `session` of a receipt")
    return session


class Follower:
    def __init__(self, broker: Broker, ledger: Ledger) -> None:
        self._broker, self._ledger = broker, ledger
        self._subscribers: tuple[float, Subscribers] | None = None
        self._asking = asyncio.Lock()

    async def info(self, session: str) -> SessionInfo | None:
        known = await self._known_subscribers()
        return await self._ledger.read(partial(_info, session=session, known=known))

    async def has_stopped(self, session: str) -> bool:
        """A session that the ledger does not know may still be in the broker."""
        info = await self.info(session)
        if info is None or info.state in ("running", "waiting"):
            return False
        # A reader that has just sent the answer expects what follows it.
        retention = self._broker.streams.rules.default.retention
        for wait in info.waits if info.state == "parked" else ():
            question = Question(wait.tenant, wait.name, wait.key)
            if await read_answer(self._broker, question.id, wait.opened - retention):
                return False
        return True

    async def result(self, session: str, timeout: float | None) -> Answer:
        """The ledger has the results of keyed tasks, and the broker those of requests."""
        deadline, pause = None if timeout is None else time.monotonic() + timeout, SHORTEST_POLL
        retention = max(rule.retention for rule in self._broker.streams.rules.all())
        with self._broker.listen(session) as listener:
            answered = await listener.earlier(retention)
            while True:
                if answered and answered.status == "ok":
                    return answered
                if answer := await self._ledger.read(partial(_outcome, id=session)) or answered:
                    return answer
                if deadline is not None and (pause := min(pause, deadline - time.monotonic())) <= 0:
                    raise NoAnswer(
                        f"no result in {timeout:g} s; the task may still be handled: "
                        f"see `fiamme trace {session[:12]}`"
                    )
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        answered = await listener.next()
                pause = min(pause * 1.5, LONGEST_POLL)

    async def _known_subscribers(self) -> Subscribers:
        asked = time.monotonic()
        async with self._asking:
            if not self._subscribers or self._subscribers[0] < asked - SUBSCRIBERS_SECONDS:
                found = await subscribers(self._broker, self._ledger.id)
                self._subscribers = time.monotonic(), found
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


def _outcome(tx: Transaction, id: str) -> Answer | None:
    """With several handlers, the first that returned a value counts."""
    rows = sorted(tx.run("task_outcomes", id=id), key=lambda row: row[-1] or tx.now)
    for state, _, _, content_type, body, *_ in rows:
        if state == "done" and body is not None:
            return Answer("ok", bytes(body), content_type)
    if any(state not in ("done", "skipped", "held") for state, *_ in rows):
        return None
    for state, reason, incident, *_ in rows:
        if state == "held":
            return Answer("held", (reason or "").encode(), None, load(tx, incident).kind, incident)
        if state == "skipped":
            return Answer("skipped", (reason or "").encode())
    for *_, named, finished in rows[:1]:
        if named:
            return NO_RESULT
        if finished < tx.now - ANSWER_SECONDS:
            raise UsageError(
                "the task is done, but its result was not kept; "
                "publish it with key= or period=, or use bus.request"
            )
    return None
