"""Bringing verdicts, and duplicates that the broker dropped, into a ledger."""

import asyncio
import contextlib

import msgspec

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.consumer import Delivery, PullConsumer
from fiamme.bus.ledger.database import Damaged, Unavailable
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import duplicates, verdicts
from fiamme.bus.store.events import DuplicateStopped
from fiamme.protocols.wire.notices import DuplicateNotice
from fiamme.protocols.wire.verdicts import Verdict

BATCH = 512


class Notices:
    """The processes that share a ledger share one consumer, so each notice is recorded once."""

    def __init__(self, broker: Broker, ledger: Ledger) -> None:
        self._broker, self._ledger = broker, ledger
        self._unrecorded = 0
        self.consumer = PullConsumer(
            broker.jetstream,
            broker.streams,
            stream=broker.names.control_stream,
            consumer=broker.names.notice_consumer(ledger.id),
            filter=f"{broker.names.internal}notice.>",
            credit=lambda: BATCH - self._unrecorded if self._unrecorded < BATCH // 2 else 0,
            receive=self._record,
        )

    async def catch_up(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while await self.consumer.progress() is None:
                    await asyncio.sleep(0.01)

    async def close(self) -> None:
        self.consumer.stop()
        await self._broker.connection.sync()
        self.consumer.close()

    def _record(self, delivery: Delivery) -> None:
        def recorded(write: asyncio.Future[None]) -> None:
            self._unrecorded -= 1
            if not isinstance(write.exception(), Unavailable | Damaged):
                self.consumer.acknowledge([delivery.ack])
            self.consumer.pull()

        self._unrecorded += 1
        self._ledger.submit(_record, delivery).add_done_callback(recorded)


def read_verdict(body: bytes) -> Verdict | None:
    try:
        return msgspec.json.decode(body, type=Verdict)
    except (ValueError, RecursionError):
        return None


def _record(tx: Transaction, deliveries: list[Delivery]) -> list[None]:
    for delivery in deliveries:
        if delivery.subject.endswith(b".notice.duplicate"):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                copy = msgspec.json.decode(delivery.body, type=DuplicateNotice)
                token = "{1} {0}".format(*delivery.position())
                duplicates.record(tx, token, DuplicateStopped("broker", copy))
        elif verdict := read_verdict(delivery.body):
            verdicts.apply(tx, verdict)
    return [None] * len(deliveries)
