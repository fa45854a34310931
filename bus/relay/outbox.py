"""Publishing committed messages, and forgetting their rows once the broker has them."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable

from fiamme.bus.broker.broker import Broker
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction, within_budget
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.wire.outgoing import Outgoing

log = logging.getLogger("fiamme")

ROUND_MESSAGES = 1024
ROUND_BYTES = 4 * 2**20
FULL_MESSAGES = 4096
FULL_BYTES = 8 * 2**20
REFUSED_WAIT_SECONDS = 5.0


class Outbox:
    def __init__(self, broker: Broker, ledger: Ledger) -> None:
        self._broker, self._ledger = broker, ledger
        self._queue: deque[tuple[int, Outgoing]] = deque()
        self._bytes = 0
        self._sending: asyncio.Task[None] | None = None
        self.on_room: Callable[[], None] = lambda: None
        self.on_boundary: Callable[[str], None] | None = None

    @property
    def full(self) -> bool:
        """No new work should be taken on, so that an outage cannot fill the memory."""
        return len(self._queue) >= FULL_MESSAGES or self._bytes >= FULL_BYTES

    @property
    def busy(self) -> bool:
        return self._sending is not None

    def add(self, rows: list[tuple[int, Outgoing]]) -> None:
        self._queue += rows
        self._bytes += sum([len(message.body) for _, message in rows])
        if rows and not self._sending:
            self._sending = asyncio.create_task(self._send_queued(), name="fiamme outbox")

    def hand_over(self) -> None:
        """Let any worker send what is queued here."""
        rows, self._queue = self._queue, deque()
        if rows:
            self._bytes -= sum(len(message.body) for _, message in rows)
            self._defer(rows, 0.0)
            for _, message in rows:
                if message.on_sent:
                    message.on_sent(None)

    async def flush(self, timeout: float) -> bool:
        if self._sending:
            await asyncio.wait([self._sending], timeout=timeout)
        return not self._sending

    async def close(self) -> None:
        """What is unsent stays in the ledger, for the next worker."""
        if self._sending:
            self._sending.cancel()
            await asyncio.wait([self._sending])

    async def _send_queued(self) -> None:
        try:
            while self._queue:
                await self._broker.connection.up.wait()
                was_full = self.full
                await self._send(self._next_round())
                if was_full and not self.full:
                    self.on_room()
        finally:
            self._sending = None
            self.on_room()

    def _next_round(self) -> list[tuple[int, Outgoing]]:
        rows: list[tuple[int, Outgoing]] = []
        size = 0
        while self._queue and len(rows) < ROUND_MESSAGES and size < ROUND_BYTES:
            rows.append(self._queue.popleft())
            size += len(rows[-1][1].body)
        return rows

    async def _send(self, rows: list[tuple[int, Outgoing]]) -> None:
        results = await self._broker.publisher.send([message for _, message in rows])
        if self.on_boundary:
            self.on_boundary("publish")
        sent, unsent, error = [], [], None
        for (seq, message), result in zip(rows, results, strict=True):
            self._bytes -= len(message.body)
            if isinstance(result, FiammeError):
                unsent.append((seq, message))
                error = result
            else:
                sent.append(seq)
                if message.on_sent:
                    message.on_sent(result)
        forgotten = self._ledger.submit(_forget, sent, lazy=True, provisional=True)
        forgotten.add_done_callback(self._on_forgotten)
        if unsent and not self._broker.connection.up.is_set():
            self._queue.extendleft(reversed(unsent))
            self._bytes += sum(len(message.body) for _, message in unsent)
        elif unsent:
            # Out of the way of the messages behind them, which the broker may well take.
            log.error("%s. %d messages stay in the outbox, to be sent again", error, len(unsent))
            self._defer(unsent, REFUSED_WAIT_SECONDS)

    def _defer(self, rows: Iterable[tuple[int, Outgoing]], seconds: float) -> None:
        """If this fails the rows stay ours, and pass to another worker when this one ends."""
        batch = [(seq,) for seq, _ in rows]
        write = self._ledger.write(lambda tx: tx.batch("defer_outbox", batch, due=tx.now + seconds))
        write.add_done_callback(lambda done: done.exception())

    def _on_forgotten(self, write: asyncio.Future[None]) -> None:
        if not write.exception() and self.on_boundary:
            self.on_boundary("forget")


def take_due(tx: Transaction) -> None:
    """Claim the rows that nobody is sending: delayed, staged, or left by a dead worker."""
    due = within_budget(tx.run("due_outbox", now=tx.now, limit=ROUND_MESSAGES), ROUND_BYTES)
    taken = {row[0]: row[1:] for row in tx.batch("take_outbox", due, owner=tx.owner)}
    for (seq,) in due:
        subject, block, body, internal = taken[seq]
        tx.to_send.append((seq, Outgoing(subject, block, body, bool(internal))))
    staged = within_budget(tx.run("staged_sizes", limit=ROUND_MESSAGES), ROUND_BYTES)
    for _, session, subject, block, body in sorted(tx.batch("take_staged", staged)):
        tx.outgoing.append(Outgoing(subject, block, body, session=session))


def _forget(tx: Transaction, groups: list[list[int]]) -> list[None]:
    tx.batch("forget_outbox", [(seq,) for group in groups for seq in group])
    return [None] * len(groups)
