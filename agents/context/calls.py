"""Sub-tasks: durable requests to other agents, each with a fresh context."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace
from opentelemetry import trace

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.call_timeouts import CallTimeouts
from fiamme.agents.attempt.interruptions import ClaimLost, Postpone, SessionHeld
from fiamme.agents.attempt.operations import held_keys
from fiamme.agents.attempt.replay import Visit
from fiamme.agents.attempt.waits import Wait
from fiamme.bus.background import unawaited
from fiamme.bus.broker.answers import Listener, result_of
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.relay.outbox import ROUND_BYTES, ROUND_MESSAGES
from fiamme.bus.store import attempts, stalls, verdicts
from fiamme.bus.store.stalls import Stall
from fiamme.bus.telemetry.tracing import end_send
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.codec.canonical import canonical
from fiamme.protocols.codec.payloads import Decoder, decoder_for, encode_payload
from fiamme.protocols.errors import FiammeError, NoAnswer, TaskFailed, UsageError
from fiamme.protocols.replay import CALLS
from fiamme.protocols.wire import fingerprints, identity
from fiamme.protocols.wire.envelope import (
    AGENT_SOURCE,
    MAX_CALL_DEPTH,
    MAX_INTENT_BYTES,
    check_text,
)
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import Outgoing

log = logging.getLogger("fiamme")

LONGEST_PARK = 30.0
"""A caller that does not fit in memory looks for its answers at least this often."""
TIMED_OUT = "its caller's timeout passed"


@dataclass
class _Call:
    id: str
    body: bytes
    content_type: str
    answer: Answer | None = None
    sent: float = 0.0


class CallGroup:
    def __init__(
        self, attempt: Attempt, name: str, subject: str, goal: str | None, timeout: float | None
    ) -> None:
        self._timeout, self._round = timeout, 0
        self._timeouts = attempt.call_timeouts = attempt.call_timeouts or CallTimeouts(
            attempt.journal
        )
        self._resending: asyncio.Task[None] | None = None
        self._attempt, self._services = attempt, attempt.services
        self._name, self._subject, self._goal = name, subject, goal
        self._effect_keys = held_keys.get()
        self._rule = self._services.broker.streams.route(subject)[0]
        if goal is not None:
            check_text(goal, "goal", MAX_INTENT_BYTES)

    async def gather(
        self, payloads: Iterable[object], returns: object, *, return_exceptions: bool
    ) -> list[Any]:
        attempt, decode = self._attempt, decoder_for(Any if returns is None else returns)
        attempt.check_open("ctx.call")
        with (
            attempt.operations.named("call", self._name),
            self._services.tracing.inner("call", self._name, attempt.span),
        ):
            async with attempt.replay.visit(CALLS, self._name) as visit:
                calls = self._identify(payloads)
                if visit.record and attempt.journal.has_parked:
                    _keep_recorded_ids(calls, visit.record.value.decode().split())
                await self._begin_act(visit, [call.id for call in calls])
                return await self._results(calls, decode, return_exceptions)

    async def _begin_act(self, visit: Visit, ids: list[str]) -> None:
        replay, recorded = self._attempt.replay, visit.record
        before = set(recorded.value.decode().split()) if recorded else set()
        if recorded and replay.is_from_other_code(recorded) and before - {*ids} and {*ids} - before:
            replay.diverge(
                f"call {self._name!r} has another payload, subject or goal than it had, "
                "so its sub-task would run a second time"
            )
        if ids:
            same = recorded and before.issuperset(ids)
            await replay.begin_act(
                visit, recorded.value if recorded and same else " ".join(ids).encode()
            )

    async def _results(
        self, calls: list[_Call], decode: Decoder, return_exceptions: bool
    ) -> list[Any]:
        attempt = self._attempt
        timing = await self._timeouts.load(self._name)
        if self._failures() < timing.failures:
            raise self._no_answer()
        self._round, recorded = timing.round, await attempt.journal.records()
        for call in calls:
            if stored := recorded.get(("call", f"{self._name} {call.id}")):
                content_type, _, body = stored.value.partition(b"\n")
                call.answer = Answer("ok", body, content_type.decode())
        if unanswered := [call for call in calls if not call.answer]:
            attempt.check_budget()
            if attempt.guard.examination.reentry:
                # Count it before calling: in runaway recursion no caller ever commits.
                attempt.journal.count_reentry()
            deadline = self._timeout and self._timeouts.start(self._name) + self._timeout
            await attempt.save()
            async with attempt.suspended():
                await self._wait(unanswered, deadline, stop_at_failure=not return_exceptions)
        attempt.journal.passed_step(replayed=len(unanswered) < len(calls))
        results: list[Any] = []
        for answer in (call.answer for call in calls if call.answer):
            try:
                results.append(result_of(self._subject, answer, decode))
            except TaskFailed as error:
                if not return_exceptions:
                    attempt.set_failed_call(error)
                    raise
                results.append(error)
        return results

    def _identify(self, payloads: Iterable[object]) -> list[_Call]:
        """A call's id comes from its payload, so reordering the payloads repeats no call."""
        claim = self._attempt.claim
        parent, place = claim.envelope, (claim.agent, self._name, self._subject, self._goal or "")
        seen: Counter[bytes] = Counter()
        calls = []
        for payload in payloads:
            body, content_type = encode_payload(payload)
            content = canonical(body, content_type)
            seen[content] += 1
            id = fingerprints.of_descendant(
                parent.id, parent.time, "call", *place, content, str(seen[content])
            )
            calls.append(_Call(id, body, content_type))
        return calls

    async def _wait(
        self, calls: list[_Call], deadline: float | None, stop_at_failure: bool
    ) -> None:
        """Ends with the answers, with the timeout, or when the watchdog stops it."""
        attempt, services = self._attempt, self._services
        wait = self._new_wait(calls)
        services.waits.add(wait)
        try:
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
            if wait.stopped_by:
                attempt.interrupt(wait.stopped_by)
            if wait.timeout.expired() and (unfinished := [c for c in calls if not c.answer]):
                await self._cancel(unfinished)
                raise self._no_answer()
        finally:
            services.waits.discard(wait)
            failed = any(call.answer and call.answer.status != "ok" for call in calls)
            if failed or isinstance(attempt.interruption, SessionHeld):
                self._timeouts.restart(self._name)
            if wait.is_unheard and not attempt.interruption:  # or else it may wait again
                unawaited(services.ledger.write(partial(stalls.end, keys=[wait.unheard.key])))
        await attempt.save()

    def _new_wait(self, calls: list[_Call]) -> Wait:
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
        self, calls: list[_Call], wait: Wait, deadline: float | None, stop_at_failure: bool
    ) -> None:
        attempt, started = self._attempt, time.time()
        with ExitStack() as stack:
            listeners = [stack.enter_context(self._services.broker.listen(c.id)) for c in calls]
            if attempt.claim.fence > 1 or self._round:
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

    async def _receive(self, call: _Call, listener: Listener, started: float) -> Answer:
        answer = await listener.next()
        while self._round and answer.status == "skipped" and TIMED_OUT.encode() in answer.body:
            # That was the copy from before the timeout, which had not ended yet.
            with self._services.broker.listen(call.id) as listener:
                if not (done := await listener.earlier(self._rule.retention)):
                    await self._send([call])
                answer = done or await listener.next()
        self._accept(call, answer, started)
        return answer

    def _accept(self, call: _Call, answer: Answer, started: float) -> None:
        call.answer = answer
        if answer.status == "ok":
            value = f"{answer.content_type or ''}\n".encode() + answer.body
            self._attempt.journal.add("call", f"{self._name} {call.id}", value, started)

    async def _cancel(self, calls: list[_Call]) -> None:
        """The cancellation and the record of the timeout are one write."""
        attempt, scopes = self._attempt, {call.id: self._scope(call) for call in calls}
        self._timeouts.expire(self._name, self._failures() + 1)
        attempt.add_event("timed_out", call=self._name, cancelled=len(calls))
        claim, entries = attempt.claim, attempt.journal.take()

        def cancel(tx: Transaction, _: object) -> bool:
            verdicts.cancel_sub_tasks(tx, scopes, claim.envelope, TIMED_OUT)
            return True

        write = partial(attempts.fenced, claim=claim, entries=entries, logic=cancel)
        if not await self._services.ledger.write(write):
            attempt.interrupt(ClaimLost())

    def _scope(self, call: _Call) -> str:
        """A call that is made again after a timeout must escape that timeout's cancellation."""
        return fingerprints.fingerprint(call.id, str(self._round)) if self._round else call.id

    def _failures(self) -> int:
        """How often this call has failed in this attempt. Inside a step, replay counts none."""
        replayed = self._attempt.replay.times_failed((CALLS, self._name))
        return max(replayed, self._timeouts.raised[self._name])

    def _no_answer(self) -> NoAnswer:
        limit = format_duration(self._timeout) if self._timeout else "time"
        error = NoAnswer(
            f"the call {self._name!r} to {self._subject} had no answer in {limit}, "
            "so what was unfinished is cancelled"
        )
        self._timeouts.note_raised(self._name, error)
        self._attempt.set_failed_call(error)
        return error

    async def _send(self, calls: list[_Call], *, again: bool = False, lost: bool = False) -> None:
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

    def _prepare(self, call: _Call, lost: bool) -> Outgoing:
        claim, parent = self._attempt.claim, self._attempt.staged.child_envelope()
        envelope = identity.descendant(parent, call.id, self._subject, call.content_type, call.sent)
        if lost:  # the broker may still remember the id
            envelope.dedup_key = identity.past_the_window(envelope)
        serial = (claim.serial,) if claim.serial else ()
        holds = (*claim.envelope.chain.holds, *self._effect_keys, *serial)
        scopes = (*parent.chain.scopes, self._scope(call))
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


def _keep_recorded_ids(calls: list[_Call], recorded: list[str]) -> None:
    """A handler that wakes gets its recorded sub-tasks, even if a payload holds a clock."""
    current, known = {call.id for call in calls}, set(recorded)
    unmatched = (id for id in recorded if id not in current)
    for call in calls:
        if call.id not in known:
            call.id = next(unmatched, call.id)
