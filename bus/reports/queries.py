"""Queries to workers, for a client that does not have their ledger."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator
from functools import partial

import msgspec

from fiamme.bus.background import Background
from fiamme.bus.broker.broker import Broker
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.queries import QueryKind

from .progress import LedgerView

SESSION = re.compile("[0-9a-f]{32}")
MOST_AT_ONCE = 1000

Replies = asyncio.Queue[tuple[bytes, bytes]]
"""The header block and the body of each."""


@contextlib.asynccontextmanager
async def query(broker: Broker, kind: QueryKind, session: str) -> AsyncIterator[Replies]:
    connection, token, replies = broker.connection, os.urandom(8).hex(), Replies()
    subscription = connection.subscribe(
        broker.names.live(token),
        lambda _, __, block, body: replies.put_nowait((block or b"", body)),
    )
    try:
        block = f"NATS/1.0\r\nFiamme-Reply: {token}\r\n\r\n".encode()
        await connection.publish([(broker.names.query(kind), block, session.encode())])
        yield replies
    finally:
        connection.unsubscribe(subscription)


class Responder:
    """One worker of each ledger replies. A client asks again, so a query may be dropped."""

    def __init__(self, broker: Broker, view: LedgerView, tasks: Background) -> None:
        self._broker, self._view, self._tasks = broker, view, tasks
        self._open = 0

    async def run(self) -> None:
        connection, subject = self._broker.connection, self._broker.names.query("*")
        subscription = connection.subscribe(f"{subject} {self._view.ledger.id}", self._on_query)
        try:
            await asyncio.Event().wait()
        finally:
            connection.unsubscribe(subscription)

    def _on_query(self, subject: bytes, _: bytes, block: bytes | None, body: bytes) -> None:
        token = headers.split(block or b"").get("fiamme-reply", "")
        session = body.decode(errors="replace")
        valid = SESSION.fullmatch(session) and re.fullmatch("[A-Za-z0-9_-]{1,64}", token)
        if valid and self._open < MOST_AT_ONCE:
            self._open += 1
            reply = partial(self._reply, subject.rpartition(b".")[2], session, token)
            self._tasks.start(reply, "query")

    async def _reply(self, kind: bytes, session: str, token: str) -> None:
        connection, subject = self._broker.connection, self._broker.names.live(token)
        try:
            with contextlib.suppress(FiammeError):
                if kind == b"state":
                    progress = msgspec.json.encode(await self._view.progress(session))
                    await connection.publish([(subject, None, progress)])
                elif kind == b"result" and (answer := await self._view.outcome(session)):
                    await connection.publish([(subject, answer.headers(""), answer.body)])
        finally:
            self._open -= 1
