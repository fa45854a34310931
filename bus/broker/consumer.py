"""Pulling from one durable consumer, as many messages as the receiver has credit for."""

import asyncio
import re
from collections.abc import Callable

import anyio
from msgspec import Struct

from fiamme.protocols.errors import FiammeError, UsageError
from fiamme.protocols.subjects import matches
from fiamme.protocols.text import printable
from fiamme.protocols.wire.headers import format_time

from .connection import backoff
from .jetstream import (
    FILTER_OUTSIDE_STREAM,
    NANOSECONDS,
    NO_STREAM,
    TOO_MANY_PENDING,
    WORK_QUEUE_NEEDS_ALL,
    ApiError,
    JetStream,
    Json,
)
from .streams import Streams

# A message is acknowledged once the ledger holds it, so this covers only the claim.
ACK_WAIT_SECONDS = 5
PULL_SECONDS = 4
PULL_BYTES = 4 * 2**20
MAX_ACK_PENDING = 20_000

_PULL_ENDED = re.compile(" 408|batch completed")
_ROUTINE = re.compile(" 503|consumer deleted|leadership change|server shutdown")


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
        description: str | None = None,
    ) -> None:
        self.stream, self.consumer, self.filter = stream, consumer, filter
        self._jetstream, self._connection, self._streams = jetstream, jetstream.connection, streams
        self._credit, self._receive, self._since = credit, receive, since
        self._description = description
        self._config: Json = {}
        """The consumer as the broker has it, with the limits that the broker has added."""
        self._pull_bytes = PULL_BYTES
        self._received = self._failures = 0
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
        try:
            await self._connection.confirm(self._subscription)
        except BaseException:
            self._connection.unsubscribe(self._subscription)
            raise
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
        self._expected, self._received = self._within("max_batch", count), 0
        self._pulls += 1
        size = self._within("max_bytes", max(self._pull_bytes, self._connection.max_payload + 8192))
        expires = self._within("max_expires", PULL_SECONDS * NANOSECONDS)
        body = f'{{"batch":{self._expected},"max_bytes":{size},"expires":{expires}}}'
        self._connection.write(
            f"PUB {self._jetstream.prefix}CONSUMER.MSG.NEXT.{self.stream}.{self.consumer} "
            f"{self._inbox}.{self._pulls} {len(body)}\r\n{body}\r\n".encode()
        )
        if self._watchdog:
            self._watchdog.cancel()
        # A 2.9 broker does not answer a pull on a deleted consumer.
        self._watchdog = asyncio.get_running_loop().call_later(PULL_SECONDS + 1, self._on_no_answer)

    def _within(self, limit: str, wanted: int) -> int:
        return min(wanted, self._config.get(limit) or wanted)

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

    async def catch_up(self) -> None:
        """Wait until every message that the stream has now is acknowledged."""
        stream = await self._jetstream.stream_info(self.stream)
        while stream and await self.progress() is None:
            info = await self._jetstream.consumer_info(self.stream, self.consumer)
            if info and info["ack_floor"]["stream_seq"] >= stream["state"]["last_seq"]:
                return
            await asyncio.sleep(0.02)

    async def ensure(self) -> None:
        info = await self._jetstream.consumer_info(self.stream, self.consumer)
        self._config = (info or await self._create())["config"]

    async def _create(self) -> Json:
        config: Json = {
            "durable_name": self.consumer,
            "filter_subject": self.filter,
            "deliver_policy": "all",
            "ack_policy": "explicit",
            "ack_wait": ACK_WAIT_SECONDS * NANOSECONDS,
            "max_deliver": -1,
            "max_ack_pending": MAX_ACK_PENDING,
        }
        if self._description:
            config["description"] = self._description
        if self._since:
            config |= {
                "deliver_policy": "by_start_time",
                "opt_start_time": format_time(self._since),
            }
        action = f"CONSUMER.DURABLE.CREATE.{self.stream}.{self.consumer}"
        request = {"stream_name": self.stream, "config": config}
        while True:
            try:
                info = await self._jetstream.call(action, request, NO_STREAM)
                if info is None:
                    await self._streams.repair()
                    info = await self._jetstream.call(action, request)
                return info or {}
            except ApiError as error:
                # Another replica may have created it at the same time.
                if info := await self._jetstream.consumer_info(self.stream, self.consumer):
                    return info
                if not await self._adapt(config, error):
                    raise

    async def _adapt(self, config: Json, error: ApiError) -> bool:
        """Change `config` as the broker's refusal asks. Returns whether that was possible."""
        if error.code == TOO_MANY_PENDING and (limit := re.search(r"\d+$", error.description)):
            asked, config["max_ack_pending"] = config["max_ack_pending"], int(limit[0])
            return bool(config["max_ack_pending"] < asked)
        if error.code == WORK_QUEUE_NEEDS_ALL and config.pop("opt_start_time", None):
            oldest = await self._jetstream.first(self.stream, self.filter)
            if oldest and oldest.time < (self._since or 0):
                raise UsageError(
                    f"the work queue {self.stream} holds earlier messages on {self.filter}, and "
                    'its consumer cannot skip them; pass start="all" to the agent to handle them'
                )
            config["deliver_policy"] = "all"
            return True
        if error.code == FILTER_OUTSIDE_STREAM and config.pop("filter_subject", None):
            # 2.9 refuses a filter that the stream's subjects do not cover. Filter on arrival,
            # except in a work queue, where an acknowledgement deletes the message.
            info = await self._jetstream.stream_info(self.stream)
            return bool(info and info["config"]["retention"] != "workqueue")
        return False

    def _on_message(self, subject: bytes, reply: bytes, block: bytes | None, body: bytes) -> None:
        # Users can send any header, so only the reply subject tells a message from a status.
        if reply.startswith(b"$JS.ACK."):
            self._received, self._failures = self._received + 1, 0
            filtered = "filter_subject" in self._config
            if filtered or matches(self.filter, subject.decode(errors="replace")):
                self._receive(Delivery(subject, block or b"", body, reply))
            else:
                self.acknowledge([reply])
            if self._expected:
                self._expected -= 1
                if not self._expected:
                    self.pull()
        elif subject == f"{self._inbox}.{self._pulls}".encode():
            self._on_status((block or b"").partition(b"\r\n")[0].decode(errors="replace"))

    def _on_status(self, status: str) -> None:
        lowered = status.lower()
        too_large = "exceeds maxbytes" in lowered
        if too_large and not self._received and not self._config.get("max_bytes"):
            self._pull_bytes *= 2  # a hub can hold messages over this server's max_payload
        elif not (_PULL_ENDED.search(lowered) or (too_large and self._received)):
            if self._failures > 3 or not _ROUTINE.search(lowered):
                self._connection.log_once(
                    f"the broker refused a pull from consumer {self.consumer} of stream "
                    f"{self.stream}: {printable(status.removeprefix('NATS/1.0 '), 200)}"
                )
            self._failures += 1
            self._restart(backoff(self._failures, longest=PULL_SECONDS))
            return
        self._expected = self._failures = 0
        self.pull()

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
                await self._connection.confirm(self._subscription)
                break
            except FiammeError as error:
                self._connection.log_once(f"cannot consume {self.filter} yet: {error}")
                await asyncio.sleep(1)
        self._recovery = None
        self.pull()
