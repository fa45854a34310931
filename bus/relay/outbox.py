"""Publishing committed messages, and forgetting their rows once the broker has them."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from fiamme.bus.background import Background, unawaited
from fiamme.bus.broker.broker import Broker
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Event, Transaction
from fiamme.bus.store import outbox
from fiamme.bus.store.events import RowsToSend
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.text import printable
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
        self._queued, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self.on_capacity: Callable[[], None] = lambda: None
        self.on_due: Callable[[Transaction, list[Outgoing]], None] = lambda tx, messages: None
        self.on_failpoint: Callable[[Failpoint], None] | None = None

    def start(self, background: Background) -> None:
        """When `background` closes, unsent rows stay in the ledger for the next worker."""
        background.start(self._run, "outbox")

    @property
    def full(self) -> bool:
        """A full outbox stops the worker taking messages, so an outage cannot fill the memory."""
        return len(self._queue) >= FULL_MESSAGES or self._bytes >= FULL_BYTES

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, RowsToSend) and event.rows:
                self._queue += event.rows
                self._bytes += sum([len(message.body) for _, message in event.rows])
                self._idle.clear()
                self._queued.set()

    def take_due(self) -> asyncio.Future[None]:
        """Start sending the rows in the ledger that nobody is sending."""
        return self._ledger.write(
            lambda tx: self.on_due(tx, outbox.take_due(tx, ROUND_MESSAGES, ROUND_BYTES))
        )

    def hand_over(self) -> None:
        """Let any worker send what is queued here."""
        rows, self._queue = self._queue, deque()
        if rows:
            self._bytes -= sum(len(message.body) for _, message in rows)
            self._defer(rows, {}, 0.0)

    async def flush(self, timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._idle.wait()
        return not self.busy

    async def _run(self) -> None:
        while await self._queued.wait():
            while self._queue:
                await self._broker.connection.up.wait()
                was_full = self.full
                await self._send(self._next_round())
                if was_full and not self.full:
                    self.on_capacity()
            self._queued.clear()
            self._idle.set()
            self.on_capacity()

    def _next_round(self) -> list[tuple[int, Outgoing]]:
        rows: list[tuple[int, Outgoing]] = []
        size = 0
        while self._queue and len(rows) < ROUND_MESSAGES and size < ROUND_BYTES:
            rows.append(self._queue.popleft())
            size += len(rows[-1][1].body)
        return rows

    async def _send(self, rows: list[tuple[int, Outgoing]]) -> None:
        try:
            results = await self._broker.publisher.send([message for _, message in rows])
        except asyncio.CancelledError:
            for _, message in rows:
                message.report_sent(None)
            raise
        if self.on_failpoint:
            self.on_failpoint(Failpoint.PUBLISH)
        sent, unsent, errors = [], [], {}
        for (seq, message), result in zip(rows, results, strict=True):
            self._bytes -= len(message.body)
            if isinstance(result, FiammeError):
                unsent.append((seq, message))
                errors[seq] = error = printable(str(result), 500)
            else:
                sent.append(seq)
                if message.on_sent:
                    message.on_sent(result)
        forgotten = self._ledger.submit(outbox.forget, sent, lazy=True, provisional=True)
        forgotten.add_done_callback(self._on_forgotten)
        if unsent and not self._broker.connection.up.is_set():
            self._queue.extendleft(reversed(unsent))
            self._bytes += sum(len(message.body) for _, message in unsent)
        elif unsent:
            # Refused rows must not block later ones, which the broker may accept.
            log.error("%s. %d messages stay in the outbox, to be sent again", error, len(unsent))
            self._defer(unsent, errors, REFUSED_WAIT_SECONDS)

    def _defer(
        self, rows: Iterable[tuple[int, Outgoing]], errors: dict[int, str], seconds: float
    ) -> None:
        """If this fails the rows stay ours, and pass to another worker when this one ends."""
        refusals = {}
        for seq, message in rows:
            refusals[seq] = errors.get(seq)
            message.report_sent(None)  # the worker that sends it later has no span to end
        unawaited(self._ledger.write(partial(outbox.give_back, refusals=refusals, delay=seconds)))

    def _on_forgotten(self, write: asyncio.Future[None]) -> None:
        if not write.exception() and self.on_failpoint:
            self.on_failpoint(Failpoint.FORGET)
