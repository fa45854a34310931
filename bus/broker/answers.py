"""Waiting for the answer to a request or a call."""

import asyncio
import contextlib
import time
from typing import Any

from fiamme.bus.background import unawaited
from fiamme.protocols.codec.payloads import Decoder
from fiamme.protocols.errors import BrokerError, InvalidPayload, TaskFailed
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.references import reference_in, without_reference

from .client import Refused
from .jetstream import JetStream
from .names import Names
from .objects import Objects

UNREADABLE = "unreadable"
"""The kind of an answer whose object is at fault. It is never on the wire."""
RECHECK_SECONDS = 30.0
POLL_SECONDS = 0.5  # when the broker allows no subscription for answers at all


class Listeners:
    """A connection's answer subscriptions.

    Each token has its own, so that a process receives only its own answers. If the broker allows
    too few subscriptions for that, one wildcard subscription replaces them all.
    """

    def __init__(self, jetstream: JetStream, names: Names, objects: Objects) -> None:
        self.objects = objects
        self.jetstream, self._connection = jetstream, jetstream.connection
        self.stream, self.prefix = names.control_stream, f"{names.internal}answer."
        self.recheck_seconds = RECHECK_SECONDS
        self._by_subject: dict[str, set[Listener]] = {}
        self._subscriptions: dict[str, int] = {}
        self._wildcard = 0
        self._connection.on_reconnect.add(self._wake_all)
        self._connection.on_subscription_limit = self._use_wildcard

    def add(self, listener: "Listener") -> None:
        subject = listener.subject
        if subject not in self._by_subject and not self._wildcard:
            self._subscriptions[subject] = self._connection.subscribe(subject, self._on_answer)
        self._by_subject.setdefault(subject, set()).add(listener)

    def remove(self, listener: "Listener") -> None:
        subject = listener.subject
        self._by_subject[subject].remove(listener)
        if not self._by_subject[subject]:
            del self._by_subject[subject]
            self._connection.unsubscribe(self._subscriptions.pop(subject, 0))

    def _on_answer(self, subject: bytes, _: bytes, block: bytes | None, body: bytes) -> None:
        for listener in self._by_subject.get(subject.decode(errors="replace"), ()):
            listener.receive(block or b"", body)

    def _wake_all(self) -> None:
        """Have each listener read the stream, for an answer that it may have missed."""
        for listeners in self._by_subject.values():
            for listener in listeners:
                listener.wake.set()

    def _use_wildcard(self) -> None:
        if not self._wildcard:
            while self._subscriptions:
                self._connection.unsubscribe(self._subscriptions.popitem()[1])
            self._wildcard = self._connection.subscribe(f"{self.prefix}*", self._on_answer)
            self._connection.background.start(self._confirm_wildcard, "answers")

    async def _confirm_wildcard(self) -> None:
        try:
            await self._connection.confirm(self._wildcard)
        except Refused:
            self.recheck_seconds = POLL_SECONDS
        self._wake_all()


class Listener:
    """Receives the answers to one token. The broker also stores them, so an outage loses none."""

    def __init__(self, listeners: Listeners, token: str) -> None:
        self._listeners, self._jetstream = listeners, listeners.jetstream
        self._stream, self.subject = listeners.stream, listeners.prefix + token
        self._seen = 0
        self._message: tuple[bytes, bytes] | None = None
        self._download: asyncio.Task[Answer] | None = None
        self.wake = asyncio.Event()

    def __enter__(self) -> "Listener":
        self._listeners.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._listeners.remove(self)
        if self._download:
            self._download.cancel()

    async def earlier(self, retention: float) -> Answer | None:
        """The first success stored within retention. Failures are skipped: they may be resolved."""
        async for stored in self._jetstream.walk(self._stream, self.subject):
            self._seen = stored.sequence
            if stored.time > time.time() - retention:
                answer = await self._read(stored.headers, stored.body)
                if answer.status == "ok":
                    return answer
        return None

    async def next(self) -> Answer:
        while self._message is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._listeners.recheck_seconds):
                    await self.wake.wait()
            self.wake.clear()
            if self._message is None:
                with contextlib.suppress(BrokerError):
                    if stored := await self._jetstream.first(
                        self._stream, self.subject, self._seen
                    ):
                        self.receive(stored.headers, stored.body)
        if reference_in(self._message[0]) is None:
            return await self._read(*self._message)
        # A caller that polls cancels this method, and must not start the download again.
        self._download = self._download or unawaited(
            asyncio.create_task(self._read(*self._message))
        )
        return await asyncio.shield(self._download)

    def receive(self, block: bytes, body: bytes) -> None:
        if self._message is None:
            self._message = block, body
            self.wake.set()

    async def _read(self, block: bytes, body: bytes) -> Answer:
        while (reference := reference_in(block)) is not None:
            try:
                body, block = await self._listeners.objects.get(reference), without_reference(block)
            except InvalidPayload as error:
                return Answer("held", str(error).encode(), kind=UNREADABLE)
            except Refused:
                raise
            except BrokerError:
                await self._jetstream.connection.pause(1)
        return Answer.read(headers.split(block), body)


def result_of(subject: str, answer: Answer, decode: Decoder) -> Any:
    if answer.status != "ok":
        raise failure(subject, answer)
    try:
        return decode(answer.body, answer.content_type)
    except InvalidPayload as error:
        raise TaskFailed(f"the result from {subject} is invalid: {error}", "invalid") from None


def failure(subject: str, answer: Answer) -> TaskFailed:
    reason = answer.body.decode(errors="replace")
    if answer.status == "skipped":
        return TaskFailed(f"the task on {subject} was skipped: {reason}", "skipped")
    if answer.kind == UNREADABLE:
        cause = reason.partition(";")[0]
        return TaskFailed(
            f"the task on {subject} is done, but its result cannot be read: {cause}; "
            "resume the caller, or ask again with the same key",
            "invalid",
        )
    kind = answer.kind or "failed"
    where = f"{kind} incident {(answer.incident or '')[:12]}"
    return TaskFailed(f"the task on {subject} is held in {where}: {reason}", kind, answer.incident)
