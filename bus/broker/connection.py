"""A connection to the broker that reconnects after any outage."""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from fiamme.bus.background import Background
from fiamme.bus.config import Project
from fiamme.bus.local.broker import LocalBroker
from fiamme.protocols.errors import BrokerError, FiammeError
from fiamme.protocols.text import printable

from .client import Client, Receiver, Refused

log = logging.getLogger("fiamme")

FIRST_CONNECT_SECONDS = 3.5
REPLY_SECONDS = 5.0
STABLE_SECONDS = 1.0
"""A connection that is lost sooner than this counts as a failed attempt to connect."""

Request = tuple[str, bytes | None, bytes]
"""Subject, header block and body."""


class Reply(Struct):
    headers: bytes | None
    body: bytes

    @property
    def no_responders(self) -> bool:
        return (self.headers or b"").startswith(b"NATS/1.0 503")


class _Batch:
    """Requests that were sent together."""

    def __init__(
        self, requests: Sequence[Request], accept: Callable[[Reply], bool] | None = None
    ) -> None:
        self.requests, self.accept = requests, accept
        self.replies: list[Reply | None] = [None] * len(requests)
        self.missing = len(requests)
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def end(self) -> None:
        if not self.finished.done():
            self.finished.set_result(None)


class Connection:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._local: LocalBroker | None = None
        self._client: Client | None = None
        self._numbers = itertools.count(1)
        self._receivers: dict[int, Receiver] = {}
        self._subjects: dict[int, str] = {}
        self._batches: dict[int, _Batch] = {}
        self._unsent: list[bytes] = []
        self._inbox = self.new_inbox()
        self.background = Background()
        """Owns every long-lived task that uses this connection."""
        self.url = ""
        self.up = asyncio.Event()
        self.lost_at = 0.0
        self.max_payload: int = 2**20
        self.on_reconnect: set[Callable[[], None]] = set()
        self.on_subscription_limit: Callable[[], None] = lambda: None
        self._refused_subscriptions = 0
        self._logged: set[str] = set()
        self.subscribe(f"{self._inbox}.*.*", self._on_reply)

    @property
    def info(self) -> dict[str, Any]:
        """What the server has said about itself and about the account."""
        return self._client.info if self._client else {}

    def _on_info(self) -> None:
        self.max_payload = self.info.get("max_payload", self.max_payload)

    @property
    def version(self) -> str:
        return str(self.info.get("version", ""))

    def log_once(self, text: str, level: int = logging.WARNING) -> None:
        if text not in self._logged:
            if len(self._logged) >= 1000:
                self._logged.clear()
            self._logged.add(text)
            log.log(level, "%s", text)

    def new_inbox(self) -> str:
        return f"_INBOX.{self._project.settings.namespace}.{os.urandom(6).hex()}"

    async def open(self) -> None:
        settings = self._project.settings
        if not settings.urls:
            self._local = LocalBroker(self._project.ensure_state(), fetch=settings.broker.fetch)
        await self._connect()
        await self.background.open()
        self.background.start(self._reconnect_when_lost, "connection")

    async def close(self) -> None:
        await self.background.close()
        await self.sync()
        self._drop()
        if self._client:
            await self._client.abort()
        if self._local:
            await asyncio.to_thread(self._local.leave)

    def subscribe(self, subject: str, receiver: Receiver) -> int:
        number = next(self._numbers)
        self._receivers[number], self._subjects[number] = receiver, subject
        self.write(f"SUB {subject} {number}\r\n".encode())
        return number

    async def confirm(self, number: int) -> None:
        """Make sure of a subscription, or raise Refused if the broker allows no more.

        The broker's refusal does not say which subscription it means, so ask for this one again.
        """
        await self.sync()
        if not self._refused_subscriptions:
            return
        for _ in range(2):
            before, subject = self._refused_subscriptions, self._subjects.get(number)
            if subject:
                self.write(f"UNSUB {number}\r\nSUB {subject} {number}\r\n".encode())
                await self.sync()
            if before == self._refused_subscriptions:
                return
        raise Refused(
            f"the broker refused this connection's subscription number {len(self._subjects)}; "
            "raise the max_subscriptions of the account, or run fewer handlers in each process"
        )

    def unsubscribe(self, number: int) -> None:
        self.mute(number)
        self._receivers.pop(number, None)

    def mute(self, number: int) -> None:
        """Unsubscribe at the broker, but still receive the messages that are in flight."""
        if self._subjects.pop(number, None):
            self.write(b"UNSUB %d\r\n" % number)

    def write(self, data: bytes) -> None:
        """Data is dropped during an outage. A caller that needs a reply must retry."""
        if self.up.is_set():
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self.flush)
            self._unsent.append(data)

    async def sync(self, timeout: int = 1) -> bool:
        """Wait until the broker has read all that was written. Returns whether it has."""
        if self._client and self.up.is_set():
            self.flush()
            with contextlib.suppress(Exception):
                await self._client.flush(timeout)
                return self.up.is_set()
        return False

    async def publish(self, messages: Sequence[Request]) -> bool:
        """Publish with no reply subject. Returns whether the broker is known to have read them."""
        number, batch = next(self._numbers), _Batch(messages)
        self._batches[number] = batch
        try:
            self.write(b"".join(_frame(*message, b"") for message in messages))
            read = await self.sync(int(REPLY_SECONDS))
        finally:
            del self._batches[number]
        if batch.finished.done():  # by a lost connection, or by a denied permission
            batch.finished.result()
            return False
        return read

    async def request(
        self, requests: Sequence[Request], accept: Callable[[Reply], bool] | None = None
    ) -> list[Reply | None]:
        """Send all at once, and return each one's first reply that passes `accept`.

        None stands for no reply: the request may or may not have arrived.
        """
        batch = _Batch(requests, accept)
        if not requests or not self.up.is_set():
            return batch.replies
        number = next(self._numbers)
        reply = f"{self._inbox}.{number}.".encode()
        frames = [_frame(*request, b"%b%d " % (reply, n)) for n, request in enumerate(requests)]
        self._batches[number] = batch
        self._unsent.append(b"".join(frames))
        del frames
        self.flush()
        timer = asyncio.get_running_loop().call_later(REPLY_SECONDS, batch.end)
        try:
            await batch.finished
        finally:
            timer.cancel()
            del self._batches[number]
        return batch.replies

    async def pause(self, seconds: float) -> None:
        """Wait before a retry. During an outage, wait up to a second for the reconnection."""
        if self.up.is_set():
            await asyncio.sleep(seconds)
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.up.wait()

    def flush(self) -> None:
        if self._unsent and self._client:
            self._client.send(b"".join(self._unsent))
        self._unsent.clear()

    def _on_reply(self, subject: bytes, _: bytes, block: bytes | None, body: bytes) -> None:
        try:
            _, number, index = subject.rsplit(b".", 2)
            batch, place = self._batches[int(number)], int(index)
            if batch.replies[place] is not None:
                return
        except (LookupError, ValueError):
            return
        reply = Reply(block, body)
        if batch.accept and not batch.accept(reply):
            return
        batch.replies[place] = reply
        batch.missing -= 1
        if not batch.missing:
            batch.end()

    def _on_error(self, text: str) -> None:
        if "permissions violation" in text:
            self._on_denied(text)
            return
        self.log_once(f"the broker reported an error: {printable(text, 500)}")
        if "maximum subscriptions" in text:
            self._refused_subscriptions += 1
            self.on_subscription_limit()

    def _on_denied(self, text: str) -> None:
        """Fail the requests that were denied. nats-py lower-cases `text`, so restore subjects."""
        sent = [request[0] for batch in self._batches.values() for request in batch.requests]
        spelled = {subject.lower(): subject for subject in (*sent, *self._subjects.values())}
        words = '"'.join(spelled.get(part, part) for part in text.split('"'))
        error = Refused(
            f"the broker says: {words}; grant this user the permissions that docs/operations.md "
            "lists. Publish-only credentials cannot create streams, so start an agent first"
        )
        replies_denied = self._inbox.lower() in text
        refused = [
            batch
            for batch in self._batches.values()
            if replies_denied or any(f'"{sent[0].lower()}"' in text for sent in batch.requests)
        ]
        for batch in refused:
            if not batch.finished.done():
                batch.finished.set_exception(error)
        if not refused:
            self.log_once(str(error), logging.ERROR)

    async def _connect(self) -> None:
        if self._local:
            urls = [await asyncio.to_thread(self._local.join)]
        else:
            urls = list(set(self._project.settings.urls))
            random.shuffle(urls)
        self._client, self.url = await self._first_to_answer(urls)
        self._client.on_info = self._on_info
        self._on_info()
        self._refused_subscriptions = 0
        self.up.set()
        for number, subject in self._subjects.items():
            self.write(f"SUB {subject} {number}\r\n".encode())

    async def _first_to_answer(self, urls: list[str]) -> tuple[Client, str]:
        errors: list[BrokerError] = []
        for url in urls:
            client = Client(self._receivers, self._on_error)
            try:
                async with asyncio.timeout(max(FIRST_CONNECT_SECONDS / len(urls), 0.5)):
                    await client.open(url, self._project.settings.broker)
                return client, url
            except Refused:
                raise
            except BrokerError as error:
                errors.append(error)
            except TimeoutError:
                errors.append(BrokerError("no broker answered; check that one runs at those URLs"))
        raise errors[0]

    def _drop(self) -> None:
        self.up.clear()
        self.lost_at = time.monotonic()
        self._unsent.clear()
        for batch in self._batches.values():
            batch.end()

    async def _reconnect_when_lost(self) -> None:
        drops = 0
        while self._client:
            connected = time.monotonic()
            await self._client.lost.wait()
            self._drop()
            await self._client.abort()
            log.warning("lost the broker; reconnecting")
            drops = drops + 1 if self.lost_at - connected < STABLE_SECONDS else 0
            if drops > 1:
                await asyncio.sleep(backoff(drops, longest=10))
            logged = ""
            for failures in itertools.count():
                try:
                    await self._connect()
                    break
                except (FiammeError, OSError) as error:
                    if failures > 3 and str(error) != logged:
                        log.warning("%s", logged := str(error))
                    await asyncio.sleep(backoff(failures))
            log.warning("the broker is back")
            for callback in list(self.on_reconnect):
                callback()


def backoff(failures: int, longest: float = 1.0) -> float:
    """Seconds to wait: doubling from 50 ms, with jitter."""
    return min(0.05 * 2.0 ** min(failures, 10), longest) * random.uniform(0.75, 1)


def _frame(subject: str, block: bytes | None, body: bytes, reply: bytes) -> bytes:
    """`reply` is empty, or ends with a space."""
    if block:
        sizes = len(block), len(block) + len(body)
        return b"HPUB %b %b%d %d\r\n%b%b\r\n" % (subject.encode(), reply, *sizes, block, body)
    return b"PUB %b %b%d\r\n%b\r\n" % (subject.encode(), reply, len(body), body)
