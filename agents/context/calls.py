"""Sub-tasks: durable requests to other agents, each with a fresh context."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.call_timeouts import CallTimeouts
from fiamme.agents.attempt.interruptions import ClaimLost, SessionHeld
from fiamme.agents.attempt.visit import Visit
from fiamme.bus.background import unawaited
from fiamme.bus.broker.answers import result_of
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import attempts, stalls, verdicts
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.codec.canonical import canonical
from fiamme.protocols.codec.payloads import Decoder, decoder_for, encode_payload
from fiamme.protocols.errors import NoAnswer, TaskFailed
from fiamme.protocols.replay import AWAITING, CALLS
from fiamme.protocols.wire import fingerprints
from fiamme.protocols.wire.envelope import (
    MAX_INTENT_BYTES,
    check_text,
)
from fiamme.protocols.wire.notices import Answer

from .call_exchange import TIMED_OUT, Call, Exchange
from .permit import current_permit, waiting_inside


class CallGroup:
    def __init__(
        self, attempt: Attempt, name: str, subject: str, goal: str | None, timeout: float | None
    ) -> None:
        self._timeout = timeout
        self._timeouts = attempt.call_timeouts = attempt.call_timeouts or CallTimeouts(
            attempt.journal
        )
        self._attempt, self._services = attempt, attempt.services
        self._name, self._subject, self._goal = name, subject, goal
        self._exchange = Exchange(attempt, name, subject, goal)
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
                return await self._results(visit, calls, decode, return_exceptions)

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
        self, visit: Visit, calls: list[Call], decode: Decoder, return_exceptions: bool
    ) -> list[Any]:
        attempt = self._attempt
        timing = await self._timeouts.load(self._name)
        if self._failures() < timing.failures:
            raise self._no_answer()
        self._exchange.round, recorded = timing.round, await attempt.journal.records()
        for call in calls:
            if stored := recorded.get(("call", f"{self._name} {call.id}")):
                content_type, _, body = stored.value.partition(b"\n")
                call.answer = Answer("ok", body, content_type.decode())
        if unanswered := [call for call in calls if not call.answer]:
            attempt.check_budget()
            attempt.replay.begin_work(visit)
            if attempt.guard.examination.reentry:
                # Count it before calling: in runaway recursion no caller ever commits.
                attempt.journal.count_reentry()
            deadline = self._timeout and self._timeouts.start(self._name) + self._timeout
            with waiting_inside(current_permit.get()):
                attempt.journal.add(AWAITING, self._name, self._subject.encode())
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

    def _identify(self, payloads: Iterable[object]) -> list[Call]:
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
            calls.append(Call(id, body, content_type))
        return calls

    async def _wait(self, calls: list[Call], deadline: float | None, stop_at_failure: bool) -> None:
        attempt, services = self._attempt, self._services
        wait = self._exchange.new_wait(calls)
        services.waits.add(wait)
        try:
            await self._exchange.run(calls, wait, deadline, stop_at_failure)
            if wait.stopped_by:
                attempt.interrupt(wait.stopped_by)
            attempt.journal.add(AWAITING, self._name, b"")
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

    async def _cancel(self, calls: list[Call]) -> None:
        """The cancellation and the record of the timeout are one write."""
        attempt, scopes = self._attempt, {call.id: self._exchange.scope(call) for call in calls}
        self._timeouts.expire(self._name, self._failures() + 1)
        attempt.add_event("timed_out", call=self._name, cancelled=len(calls))
        claim, entries = attempt.claim, attempt.journal.take()

        def cancel(tx: Transaction, _: object) -> bool:
            verdicts.cancel_sub_tasks(tx, scopes, claim.envelope, TIMED_OUT)
            return True

        write = partial(attempts.fenced, claim=claim, entries=entries, logic=cancel)
        if not await self._services.ledger.write(write):
            attempt.interrupt(ClaimLost())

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


def _keep_recorded_ids(calls: list[Call], recorded: list[str]) -> None:
    """A handler that wakes gets its recorded sub-tasks, even if a payload holds a clock."""
    current, known = {call.id for call in calls}, set(recorded)
    unmatched = (id for id in recorded if id not in current)
    for call in calls:
        if call.id not in known:
            call.id = next(unmatched, call.id)
