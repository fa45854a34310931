"""Publishing from outside a handler."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from datetime import timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from opentelemetry.trace import Span

from fiamme.bus.broker.answers import failure
from fiamme.bus.broker.broker import Broker
from fiamme.bus.relay.outbox import ROUND_BYTES
from fiamme.bus.telemetry.logs import current_claim
from fiamme.bus.telemetry.tracing import Tracing, end_send
from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.calendar.periods import period_at
from fiamme.protocols.errors import FiammeError, NoAnswer, UsageError
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.wire import identity
from fiamme.protocols.wire.envelope import MAX_INTENT_BYTES, Envelope, check_key, check_text
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import Outgoing, Receipt
from fiamme.protocols.wire.terms import Terms

BATCH_MESSAGES = 256


class PreparedTask(Struct):
    envelope: Envelope
    message: Outgoing
    span: Span | None

    def receipt(self, original: Receipt | None = None) -> Receipt:
        if self.span:
            end_send(self.span, original)
        return original or Receipt(self.envelope.id, self.envelope.session)


Maker = Callable[[bytes, str, object], PreparedTask]
"""Makes a task of a body, its content type and its key."""


class TaskPublisher:
    def __init__(self, settings: Settings, broker: Broker, tracing: Tracing) -> None:
        self._settings, self._broker, self._tracing = settings, broker, tracing
        self._latest = 0.0

    def maker(
        self,
        subject: str,
        *,
        period: str | None = None,
        intent: str | None = None,
        cause: str | None = None,
        dedup: bool = True,
        reply: bool = False,
        tenant: object = None,
        meta: object = None,
        budget: object = None,
        delay: str | float | timedelta | None = None,
    ) -> Maker:
        """Validate, once, the options that many tasks share."""
        settings, broker, tracing = self._settings, self._broker, self._tracing
        broker.streams.route(subject)
        seconds = 0.0 if delay is None else parse_duration(delay, "delay")
        if seconds and broker.streams.rules.plain_for(subject):
            raise UsageError(
                f"{subject} is a plain subject, whose other subscribers would ignore delay=; "
                "delay a task whose handler publishes it"
            )
        tracing.refresh()
        if intent is not None:
            check_text(intent, "intent", MAX_INTENT_BYTES)
        # All the tasks get the same period, even if publishing them runs past midnight.
        within = None
        if period is not None:
            within = period_at(period, time.time(), settings.timezone, settings.day_starts)
        parent = None if cause is None else identity.from_token(cause)
        terms = Terms.of(tenant, meta, budget, parent)
        handled = current_claim()
        after_notice = handled is not None and handled.envelope.chain.notice

        def make(body: bytes, content_type: str, key: object) -> PreparedTask:
            if not dedup and (key is not None or within):
                raise UsageError("dedup=False contradicts key= and period=; leave one out")
            if len(body) > broker.connection.max_payload:  # refuse before hashing it
                broker.objects.check_size(subject, b"", body)
            # Each publish gets a unique time, which distinguishes a duplicate from a retry.
            now = self._latest = round(max(time.time(), self._latest + 1e-6), 6)
            envelope = identity.task(
                subject,
                body,
                content_type,
                now,
                key=check_key(key),
                period=within,
                intent=intent,
                cause=parent,
                by_content=dedup and not reply,
                terms=terms,
            )
            if seconds:
                envelope.due = round(now + seconds, 6)
                waited = round(envelope.chain.waited + seconds, 3)
                envelope.chain = replace(envelope.chain, paced=seconds >= 1, waited=waited)
            if reply:
                envelope.reply = envelope.id
            if after_notice:
                envelope.chain = replace(envelope.chain, notice=True)
            span = tracing.send(envelope, body)
            return PreparedTask(envelope, broker.prepare(envelope, body), span)

        return make

    async def send(self, tasks: list[PreparedTask]) -> list[Receipt]:
        try:
            results = await self._broker.publisher.send([task.message for task in tasks])
        except asyncio.CancelledError:  # the broker may have stored them all the same
            for task in tasks:
                task.receipt()
            raise
        receipts, error = [], None
        for task, result in zip(tasks, results, strict=True):
            if isinstance(result, FiammeError):
                error = error or result
                if task.span:
                    self._tracing.failed(task.span, result)
                    task.span.end()
            else:
                receipts.append(task.receipt(result))
        if error:
            raise error
        return receipts

    async def stream(self, tasks: Iterable[PreparedTask]) -> AsyncGenerator[list[Receipt], None]:
        """Send in order, preparing the next batch while the broker stores this one.

        If preparing a task fails, those before it are sent and reported first.
        """
        source = iter(tasks)
        sending: asyncio.Task[list[Receipt]] | None = None
        error: Exception | None = None
        try:
            while True:
                batch: list[PreparedTask] = []
                size = 0
                try:
                    while not error and len(batch) < BATCH_MESSAGES and size < ROUND_BYTES:
                        batch.append(next(source))
                        size += len(batch[-1].message.body)
                except Exception as raised:
                    error = raised
                if sending:
                    yield await sending
                if not batch:
                    break
                sending = asyncio.create_task(self.send(batch))
                await asyncio.sleep(0)
        finally:
            if sending:
                sending.cancel()
        if error and not isinstance(error, StopIteration):
            raise error

    async def ask(
        self,
        task: PreparedTask,
        timeout: float | None,
        on_receipt: Callable[[Receipt], Any] | None = None,
    ) -> Answer:
        envelope, broker = task.envelope, self._broker
        retention = broker.streams.route(envelope.subject)[0].retention
        with broker.listen(envelope.id) as listener:
            answer = await listener.earlier(retention) if envelope.named else None
            [receipt] = await self.send([task])
            if on_receipt:
                on_receipt(receipt)
            delay = envelope.due - envelope.time if envelope.due else 0.0
            try:
                async with asyncio.timeout(None if timeout is None else timeout + delay):
                    answer = answer or await listener.next()
            except TimeoutError:
                raise NoAnswer(
                    f"no answer on {envelope.subject} in {timeout:g} s; the task is stored and "
                    f"may still be handled: see `fiamme trace {receipt.session[:12]}`"
                ) from None
        if answer.status != "ok":
            raise failure(envelope.subject, answer)
        return answer
