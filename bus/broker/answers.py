"""Waiting for the answer to a request or a call."""

import asyncio
import contextlib
import time
from typing import Any

from fiamme.protocols.codec.payloads import Decoder
from fiamme.protocols.errors import BrokerError, InvalidPayload, TaskFailed
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.notices import Answer

from .jetstream import JetStream
from .names import Names

RECHECK_SECONDS = 30.0


class Listener:
    """Receives the answers to one token. The broker also stores them, so an outage loses none."""

    def __init__(self, jetstream: JetStream, names: Names, token: str) -> None:
        self._jetstream, self._connection = jetstream, jetstream.connection
        self._stream, self._subject = names.control_stream, f"{names.internal}answer.{token}"
        self._seen = 0
        self._answer: Answer | None = None
        self._wake = asyncio.Event()

    def __enter__(self) -> "Listener":
        self._subscription = self._connection.subscribe(self._subject, self._on_answer)
        self._connection.on_reconnect.add(self._wake.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.unsubscribe(self._subscription)
        self._connection.on_reconnect.discard(self._wake.set)

    async def earlier(self, retention: float) -> Answer | None:
        """The first success stored within retention. Failures are skipped: they may be resolved."""
        async for stored in self._jetstream.walk(self._stream, self._subject):
            self._seen = stored.sequence
            answer = Answer.read(headers.split(stored.headers), stored.body)
            if answer.status == "ok" and stored.time > time.time() - retention:
                return answer
        return None

    async def next(self) -> Answer:
        while self._answer is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RECHECK_SECONDS):
                    await self._wake.wait()
            self._wake.clear()
            if self._answer is None:
                with contextlib.suppress(BrokerError):
                    if stored := await self._jetstream.first(
                        self._stream, self._subject, self._seen
                    ):
                        self._on_answer(b"", b"", stored.headers, stored.body)
        return self._answer

    def _on_answer(self, _: bytes, __: bytes, block: bytes | None, body: bytes) -> None:
        if self._answer is None:
            self._answer = Answer.read(headers.split(block or b""), body)
            self._wake.set()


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
    kind = answer.kind or "failed"
    where = f"{kind} incident {(answer.incident or '')[:12]}"
    return TaskFailed(f"the task on {subject} is held in {where}: {reason}", kind, answer.incident)
