"""Sending a group of calls and waiting for their answers."""

import asyncio
import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass

from msgspec.structs import replace
from opentelemetry import trace

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.interruptions import Postpone
from fiamme.agents.attempt.operations import held_keys
from fiamme.agents.attempt.waits import Wait
from fiamme.bus.background import unawaited
from fiamme.bus.broker.answers import Listener
from fiamme.bus.relay.outbox import ROUND_BYTES, ROUND_MESSAGES
from fiamme.bus.store.stalls import Stall
from fiamme.bus.telemetry.tracing import end_send
from fiamme.protocols.errors import FiammeError, UsageError
from fiamme.protocols.wire import fingerprints, identity
from fiamme.protocols.wire.envelope import (
    AGENT_SOURCE,
    MAX_CALL_DEPTH,
)
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import Outgoing

log = logging.getLogger("fiamme")

LONGEST_PARK = 30.0
"""A caller that does not fit in memory looks for its answers at least this often."""
TIMED_OUT = "its caller's timeout passed"


@dataclass
class Call:
    id: str
    body: bytes
    content_type: str
    answer: Answer | None = None
    sent: float = 0.0


class Exchange:
    round = 0
    """How many times these calls have timed out before."""

    def __init__(self, attempt: Attempt, name: str, subject: str, goal: str | None) -> None:
        self._attempt, self._services = attempt, attempt.services
        self._name, self._subject, self._goal = name, subject, goal
        self._effect_keys = held_keys.get()
        self._rule = self._services.broker.streams.route(subject)[0]
        self._resending: asyncio.Task[None] | None = None

    def scope(self, call: Call) -> str:
        """A call that is made again after a timeout must escape that timeout's cancellation."""
        return fingerprints.fingerprint(call.id, str(self.round)) if self.round else call.id

    async def run(
        self, calls: list[Call], wait: Wait, deadline: float | None, stop_at_failure: bool
    ) -> None:
        """Ends with the answers, with the timeout, or when the watchdog stops the wait."""
        try:
            async with wait.timeout:
                await self._ask(calls, wait, deadline, stop_at_failure)
        except TimeoutError:
            if not wait.timeout.expired():
                raise
        finally:
            wait.is_open = False
            if self._resending:
                self._resending.cancel()

    def new_wait(self, calls: list[Call]) -> Wait:
        attempt, subject = self._attempt, self._subject
        reason = (
            f"the call {self._name!r} waits, but no agent subscribes to {subject}; check the "
            "subject, start its agent, or `fiamme cancel` the session"
        )
        unheard = Stall.of(attempt.claim, "unheard_call", subject, reason, self._name, subject)

        def send_again(lost: bool) -> None:
            if wait.is_open and wait.is_sent:
                wait.is_sent, wait.stream = False, None
                self._resending = unawaited(asyncio.create_task(resend(lost)))

        async def resend(lost: bool) -> None:
            await self._send([call for call in calls if not call.answer], again=True, lost=lost)
            wait.is_sent = True

        wait = Wait(
            claim=attempt.claim,
            subject=subject,
            unheard=unheard,
            obstacle=lambda: attempt.guard.check_budget(attempt.journal.unsaved),
            send_again=send_again,
        )
        return wait

    async def _ask(
        self, calls: list[Call], wait: Wait, deadline: float | None, stop_at_failure: bool
    ) -> None:
        attempt, started = self._attempt, time.time()
        with ExitStack() as stack:
            listeners = [stack.enter_context(self._services.broker.listen(c.id)) for c in calls]
            if attempt.claim.fence > 1 or self.round:
                # A call with no stored answer is sent again. The callee's inbox drops the copy.
                earlier = [listener.earlier(self._rule.retention) for listener in listeners]
                for call, answer in zip(calls, await asyncio.gather(*earlier), strict=True):
                    if answer:
                        self._accept(call, answer, started)
            if deadline and not wait.stopped_by:
                wait.end_in(deadline - time.time())
            await self._send([call for call in calls if not call.answer])
            wait.is_sent = True
            if attempt.slot.crowded:
                attempt.journal.mark_parked()
                attempt.interrupt(Postpone(min(2.0 ** min(attempt.claim.fence, 9), LONGEST_PARK)))
            tasks = [
                asyncio.create_task(self._receive(call, listener, started))
                for call, listener in zip(calls, listeners, strict=True)
                if not call.answer
            ]
            try:
                for finished in asyncio.as_completed(tasks):
                    answer = await finished
                    if answer.whole_session:
                        attempt.check_budget()
                        if answer.status == "held":  # the verdict has yet to reach this worker
                            attempt.interrupt(Postpone(0.1))
                    if stop_at_failure and answer.status != "ok":
                        return
            finally:
                for task in tasks:
                    task.cancel()
                if tasks:
                    await asyncio.wait(tasks)

    async def _receive(self, call: Call, listener: Listener, started: float) -> Answer:
        answer = await listener.next()
        while self.round and answer.status == "skipped" and TIMED_OUT.encode() in answer.body:
            # That was the copy from before the timeout, which had not ended yet.
            with self._services.broker.listen(call.id) as listener:
                if not (done := await listener.earlier(self._rule.retention)):
                    await self._send([call])
                answer = done or await listener.next()
        self._accept(call, answer, started)
        return answer

    def _accept(self, call: Call, answer: Answer, started: float) -> None:
        call.answer = answer
        if answer.status == "ok":
            value = f"{answer.content_type or ''}\n".encode() + answer.body
            self._attempt.journal.add("call", f"{self._name} {call.id}", value, started)

    async def _send(self, calls: list[Call], *, again: bool = False, lost: bool = False) -> None:
        """`again` repeats the same message, which does not count as a duplicate."""
        for call in calls if lost or not again else ():
            call.sent = round(time.time(), 6)
        messages = [self._prepare(call, lost) for call in calls]
        try:
            await self._publish(messages)
        finally:  # the broker may have stored what it has not confirmed
            for message in messages:
                message.report_sent(None)

    async def _publish(self, unsent: list[Outgoing]) -> None:
        while unsent:
            largest = max(len(message.body) for message in unsent[:ROUND_MESSAGES])
            size = max(1, min(ROUND_MESSAGES, ROUND_BYTES // (largest + 1)))
            batch, unsent = unsent[:size], unsent[size:]
            results = await self._services.broker.publisher.send(batch)
            for message, result in zip(batch, results, strict=True):
                if isinstance(result, UsageError):
                    raise result
                if isinstance(result, FiammeError):
                    unsent.append(message)
                else:
                    message.report_sent(result)
            if error := next((r for r in results if isinstance(r, FiammeError)), None):
                log.warning("%s. The call %r will be sent again", error, self._name)
                await self._services.broker.connection.pause(1)

    def _prepare(self, call: Call, lost: bool) -> Outgoing:
        claim, parent = self._attempt.claim, self._attempt.staged.child_envelope()
        envelope = identity.descendant(parent, call.id, self._subject, call.content_type, call.sent)
        if lost:  # the broker may still remember the id
            envelope.dedup_key = identity.past_the_window(envelope)
        serial = (claim.serial,) if claim.serial else ()
        holds = (*claim.envelope.chain.holds, *self._effect_keys, *serial)
        scopes = (*parent.chain.scopes, self.scope(call))
        envelope.chain = replace(
            parent.chain, scopes=scopes[-MAX_CALL_DEPTH:], holds=holds[-MAX_CALL_DEPTH:]
        )
        envelope.source, envelope.reply = AGENT_SOURCE + claim.agent, call.id
        envelope.goal, envelope.plan, envelope.drift = self._goal, None, None
        span = self._services.tracing.send(envelope, call.body, trace.get_current_span())
        message = self._services.broker.prepare(envelope, call.body)
        if span:
            message.on_sent = lambda original: end_send(span, original)
        return message
