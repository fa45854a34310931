"""Fetching the bodies of one consumer's deliveries from the object store, one at a time."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable

import anyio

from fiamme.protocols.errors import BrokerError, InvalidPayload
from fiamme.protocols.wire.references import reference_in, without_reference

from .broker import Broker
from .consumer import ACK_WAIT_SECONDS, Delivery


class Downloads:
    """Deliveries that come after a large one wait here too, so that they keep their order."""

    def __init__(
        self,
        broker: Broker,
        claim: Callable[[Delivery], Awaitable[None]],
        on_empty: Callable[[], None],
    ) -> None:
        self._broker, self._connection, self._claim = broker, broker.connection, claim
        self.waiting: deque[Delivery] = deque()
        self._on_empty = on_empty
        self._task: anyio.CancelScope | None = None
        self._timer: asyncio.TimerHandle | None = None

    def add(self, delivery: Delivery) -> None:
        self.waiting.append(delivery)
        if not self._task:
            self._task = self._connection.background.start(self._run, "downloads")
            self._report_progress()

    def close(self) -> int:
        """Hand the waiting deliveries back to the broker. Returns how many there were."""
        count = len(self.waiting)
        self._reply(b"-NAK")
        self.waiting.clear()
        self._stop()
        return count

    async def _run(self) -> None:
        while self.waiting:
            await self._fetch(self.waiting[0])
            await self._claim(self.waiting.popleft())
        self._stop()
        self._on_empty()

    async def _fetch(self, delivery: Delivery) -> None:
        """A delivery whose object is at fault keeps its reference, and its attempt reports that."""
        reference = None if delivery.body else reference_in(delivery.headers)
        with contextlib.suppress(InvalidPayload):
            while reference is not None:
                try:
                    delivery.body = await self._broker.objects.get(reference)
                    delivery.headers = without_reference(delivery.headers)
                    return
                except BrokerError as error:
                    self._connection.log_once(f"cannot read the object store yet: {error}")
                    await self._connection.pause(1)

    def _report_progress(self) -> None:
        """Without this, the broker would deliver them again."""
        self._reply(b"+WPI")
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(ACK_WAIT_SECONDS / 4, self._report_progress)

    def _reply(self, word: bytes) -> None:
        self._connection.write(
            b"".join(b"PUB %b 4\r\n%b\r\n" % (d.ack, word) for d in self.waiting)
        )

    def _stop(self) -> None:
        for pending in (self._task, self._timer):
            if pending:
                pending.cancel()
        self._task = self._timer = None
