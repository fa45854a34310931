"""Pulling from one durable consumer, as many messages as the receiver has credit for."""

import asyncio
import logging
from collections.abc import Callable

import anyio
from msgspec import Struct

from fiamme.protocols.errors import FiammeError
from fiamme.protocols.wire.headers import format_time

from .jetstream import NANOSECONDS, NO_STREAM, ApiError, JetStream, Json
from .streams import Streams

log = logging.getLogger("fiamme")

# A message is acknowledged once the ledger holds it, so this covers only the claim.
ACK_WAIT_SECONDS = 5
PULL_SECONDS = 4
PULL_BYTES = 4 * 2**20


class Delivery(Struct):
    subject: bytes
    headers: bytes
    body: bytes
    ack: bytes

    def position(self) -> tuple[int, int]:
        """Its sequence in the stream, and when it was stored, in nanoseconds."""
        tokens = self.ack.split(b".")
        at = 5 if len(tokens) == 9 else 7  # the longer form adds a domain and an account
        return int(tokens[at]), int(tokens[at + 2])


class PullConsumer:
    def __init__(
        self,
        jetstream: JetStream,
        streams: Streams,
        *,
        stream: str,
        consumer: str,
        filter: str,
        credit: Callable[[], int],
        receive: Callable[[Delivery], None],
        since: float | None = None,
    ) -> None:
        self.stream, self.consumer, self.filter = stream, consumer, filter
        self._jetstream, self._connection, self._streams = jetstream, jetstream.connection, streams
        self._credit, self._receive, self._since = credit, receive, since
        self._inbox = self._connection.new_inbox()
        self._subscription = 0
        self._pulls = 0
        self._expected = 0
        self._pulling = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._recovery: anyio.CancelScope | None = None

    async def start(self) -> None:
        await self.ensure()
        self._subscription = self._connection.subscribe(f"{self._inbox}.*", self._on_message)
        self._connection.on_reconnect.add(self._restart)
        self._pulling = True
        self.pull()

    def stop(self) -> None:
        """Stop pulling. Messages that are in flight still arrive, until `close`."""
        self._pulling = False
        self._connection.on_reconnect.discard(self._restart)
        self._connection.mute(self._subscription)
        for pending in (self._watchdog, self._recovery):
            if pending:
                pending.cancel()

    def close(self) -> None:
        self.stop()
        self._connection.unsubscribe(self._subscription)

    def pull(self) -> None:
        """Keep one pull request open at most, so that the number in flight is always known."""
        if self._expected or not self._pulling or self._recovery or (count := self._credit()) <= 0:
            return
        self._expected = count
        self._pulls += 1
        limit = max(PULL_BYTES, self._connection.max_payload + 8192)
        body = f'{{"batch":{count},"max_bytes":{limit},"expires":{PULL_SECONDS * NANOSECONDS}}}'
        self._connection.write(
            f"PUB $JS.API.CONSUMER.MSG.NEXT.{self.stream}.{self.consumer} "
            f"{self._inbox}.{self._pulls} {len(body)}\r\n{body}\r\n".encode()
        )
        if self._watchdog:
            self._watchdog.cancel()
        # A 2.9 broker does not answer a pull on a deleted consumer.
        self._watchdog = asyncio.get_running_loop().call_later(PULL_SECONDS + 1, self._on_no_answer)

    def acknowledge(self, acks: list[bytes]) -> None:
        self._connection.write(b"".join([b"PUB %b 0\r\n\r\n" % ack for ack in acks]))

    async def progress(self) -> int | None:
        """How many deliveries there have been, or None while any message is waiting."""
        info = await self._jetstream.consumer_info(self.stream, self.consumer)
        if info is None or info["num_pending"] or info["num_ack_pending"]:
            return None
        # `num_pending` lags the stream by a moment, so ask the stream too.
        after = info["delivered"]["stream_seq"]
        waiting = await self._jetstream.first(self.stream, self.filter, after)
        if waiting and waiting.time >= (self._since or 0):
            return None
        return int(info["delivered"]["consumer_seq"])

    async def ensure(self) -> None:
        if await self._jetstream.consumer_info(self.stream, self.consumer):
            return
        config: Json = {
            "durable_name": self.consumer,
            "filter_subject": self.filter,
            "deliver_policy": "all",
            "ack_policy": "explicit",
            "ack_wait": ACK_WAIT_SECONDS * NANOSECONDS,
            "max_deliver": -1,
            "max_ack_pending": 20_000,
        }
        if self._since:
            config |= {
                "deliver_policy": "by_start_time",
                "opt_start_time": format_time(self._since),
            }
        action = f"CONSUMER.DURABLE.CREATE.{self.stream}.{self.consumer}"
        request = {"stream_name": self.stream, "config": config}
        try:
            if await self._jetstream.call(action, request, NO_STREAM) is None:
                await self._streams.repair()
                await self._jetstream.call(action, request)
        except ApiError:
            # Another replica may have created it at the same time.
            if not await self._jetstream.consumer_info(self.stream, self.consumer):
                raise

    def _on_message(self, subject: bytes, reply: bytes, block: bytes | None, body: bytes) -> None:
        # Users can send any header, so only the reply subject tells a message from a status.
        if reply.startswith(b"$JS.ACK."):
            self._receive(Delivery(subject, block or b"", body, reply))
            if self._expected:
                self._expected -= 1
                if not self._expected:
                    self.pull()
        elif subject == f"{self._inbox}.{self._pulls}".encode():
            status = (block or b"").partition(b"\r\n")[0].lower()
            if b" 408" in status or b"exceeds maxbytes" in status or b"batch completed" in status:
                self._expected = 0
                self.pull()
            else:
                self._restart(0.1)

    def _on_no_answer(self) -> None:
        if self._expected:
            self._restart()

    def _restart(self, delay: float = 0.0) -> None:
        self._expected = 0
        if self._pulling and not self._recovery:
            self._recovery = self._connection.background.start(lambda: self._recover(delay), "pull")

    async def _recover(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            await self._connection.up.wait()
            try:
                await self.ensure()
                break
            except FiammeError as error:
                log.warning("cannot consume %s yet: %s", self.filter, error)
                await asyncio.sleep(1)
        self._recovery = None
        self.pull()
