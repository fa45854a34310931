"""A connection to the broker that comes back after any outage."""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from fiamme.bus.config import Project
from fiamme.protocols.errors import BrokerError, FiammeError

from .client import Client, Receiver, Refused

if TYPE_CHECKING:
    from fiamme.bus.local.broker import LocalBroker

log = logging.getLogger("fiamme")

FIRST_CONNECT_SECONDS = 3.5
REPLY_SECONDS = 5.0

Request = tuple[str, bytes | None, bytes]
"""Subject, header block and body."""


class Reply(Struct):
    headers: bytes | None
    body: bytes


class _Round:
    """Requests that were sent together."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.replies: list[Reply | None] = [None] * len(requests)
        self.missing = len(requests)
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def end(self) -> None:
        if not self.over.done():
            self.over.set_result(None)


class Connection:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._local: LocalBroker | None = None
        self._client: Client | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._numbers = itertools.count(1)
        self._receivers: dict[int, Receiver] = {}
        self._subjects: dict[int, str] = {}
        self._rounds: dict[int, _Round] = {}
        self._unsent: list[bytes] = []
        self._inbox = self.new_inbox()
        self.url = ""
        self.up = asyncio.Event()
        self.lost_at = 0.0
        self.on_reconnect: set[Callable[[], None]] = set()
        self.max_payload = 2**20
        self.version = ""
        self.subscribe(f"{self._inbox}.*.*", self._on_reply)

    def new_inbox(self) -> str:
        return f"_INBOX.{self._project.settings.namespace}.{os.urandom(6).hex()}"

    async def open(self) -> None:
        settings = self._project.settings
        if not settings.urls:
            from fiamme.bus.local.broker import LocalBroker

            self._local = LocalBroker(self._project.ensure_state(), fetch=settings.broker.fetch)
        await self._connect()
        self._keeper = asyncio.create_task(self._keep(), name="fiamme connection")

    async def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        await self.sync()
        self._drop()
        if self._client:
            await self._client.abandon()
        if self._local:
            await asyncio.to_thread(self._local.leave)

    def subscribe(self, subject: str, receiver: Receiver) -> int:
        number = next(self._numbers)
        self._receivers[number], self._subjects[number] = receiver, subject
        self.write(f"SUB {subject} {number}\r\n".encode())
        return number

    def unsubscribe(self, number: int) -> None:
        self.mute(number)
        self._receivers.pop(number, None)

    def mute(self, number: int) -> None:
        """Ask for no more, yet still receive what is on its way."""
        if self._subjects.pop(number, None):
            self.write(b"UNSUB %d\r\n" % number)

    def write(self, data: bytes) -> None:
        """Dropped while the broker is away: whoever needs a reply tries again."""
        if self.up.is_set():
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self.flush)
            self._unsent.append(data)

    async def sync(self) -> None:
        """Wait, briefly, until the broker has read all that was written."""
        if self._client and self.up.is_set():
            self.flush()
            with contextlib.suppress(Exception):
                await self._client.flush(1)

    async def request(
        self, requests: Sequence[Request], timeout: float = REPLY_SECONDS
    ) -> list[Reply | None]:
        """Send all at once. None stands for no reply: the request may or may not have arrived."""
        round = _Round(requests)
        if not requests or not self.up.is_set():
            return round.replies
        number = next(self._numbers)
        reply = f"{self._inbox}.{number}.".encode()
        frames = []
        for index, (subject, block, body) in enumerate(requests):
            if block:
                size = len(block)
                frame = b"HPUB %b %b%d %d %d\r\n%b%b\r\n" % (
                    (subject.encode(), reply, index, size, size + len(body), block, body)
                )
            else:
                frame = b"PUB %b %b%d %d\r\n%b\r\n" % (
                    (subject.encode(), reply, index, len(body), body)
                )
            frames.append(frame)
        self._rounds[number] = round
        self._unsent.append(b"".join(frames))
        del frames
        self.flush()
        timer = asyncio.get_running_loop().call_later(timeout, round.end)
        try:
            await round.over
        finally:
            timer.cancel()
            del self._rounds[number]
        return round.replies

    async def pause(self, seconds: float) -> None:
        """Wait before another try: a moment or, in an outage, up to a second for its end."""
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
            round, place = self._rounds[int(number)], int(index)
            if round.replies[place] is not None:
                return
        except (LookupError, ValueError):
            return
        round.replies[place] = Reply(block, body)
        round.missing -= 1
        if not round.missing:
            round.end()

    def _on_denied(self, text: str) -> None:
        """nats-py gives the broker's words in lower case, which would misname the subject."""
        sent = [request[0] for round in self._rounds.values() for request in round.requests]
        spelled = {subject.lower(): subject for subject in (*sent, *self._subjects.values())}
        words = '"'.join(spelled.get(part, part) for part in text.removeprefix("nats: ").split('"'))
        error = Refused(
            f"the broker says: {words}; grant this user the permissions that docs/operations.md "
            "lists, and start an agent first: a mere publisher's cannot make streams"
        )
        replies_denied = self._inbox.lower() in text
        refused = [
            round
            for round in self._rounds.values()
            if replies_denied or any(f'"{sent[0].lower()}"' in text for sent in round.requests)
        ]
        for round in refused:
            if not round.over.done():
                round.over.set_exception(error)
        if not refused:
            log.error("%s", error)

    async def _connect(self) -> None:
        if self._local:
            urls = [await asyncio.to_thread(self._local.join)]
        else:
            known = {*self._project.settings.urls}
            urls = random.sample(sorted(known), len(known))
        client, self.url = await self._first_to_answer(urls)
        if not client.info.get("jetstream"):
            await client.abandon()
            raise Refused("the broker runs without JetStream; start it with `nats-server -js`")
        self._client = client
        self.max_payload, self.version = client.max_payload, client.info.get("version", "")
        self.up.set()
        for number, subject in self._subjects.items():
            self.write(f"SUB {subject} {number}\r\n".encode())

    async def _first_to_answer(self, urls: list[str]) -> tuple[Client, str]:
        errors: list[BrokerError] = []
        for url in urls:
            client = Client(self._receivers, self._on_denied)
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
        for round in self._rounds.values():
            round.end()

    async def _keep(self) -> None:
        while self._client:
            await self._client.lost.wait()
            self._drop()
            await self._client.abandon()
            log.warning("lost the broker; reconnecting")
            told = ""
            for failures in itertools.count():
                try:
                    await self._connect()
                    break
                except (FiammeError, OSError) as error:
                    if failures > 3 and str(error) != told:
                        log.warning("%s", told := str(error))
                    await asyncio.sleep(min(0.05 * 2 ** min(failures, 5), 1.0))
            log.warning("the broker is back")
            for callback in list(self.on_reconnect):
                callback()
