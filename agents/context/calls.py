"""Sub-tasks: durable requests to other agents, each with a fresh context."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from opentelemetry import trace

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.interruptions import Postpone
from fiamme.agents.attempt.replay import Visit
from fiamme.bus.broker.answers import Listener, result_of
from fiamme.bus.relay.outbox import ROUND_BYTES, ROUND_MESSAGES
from fiamme.bus.telemetry.tracing import end_send
from fiamme.protocols.codec.canonical import canonical
from fiamme.protocols.codec.payloads import Decoder, decoder_for, encode_payload
from fiamme.protocols.errors import FiammeError, TaskFailed, UsageError
from fiamme.protocols.replay import CALLS
from fiamme.protocols.subjects import matches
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

UNHEARD_SECONDS = 1.0


@dataclass
class _Call:
    id: str
    body: bytes
    content_type: str
    answer: Answer | None = None


class CallGroup:
    def __init__(self, attempt: Attempt, name: str, subject: str, goal: str | None) -> None:
        self._attempt, self._services = attempt, attempt.services
        self._name, self._subject, self._goal = name, subject, goal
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
            self._services.tracing.inner("call", self._name),
        ):
            async with attempt.replay.visit(CALLS, self._name) as visit:
                calls = self._identify(payloads)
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
        recorded = await attempt.journal.records()
        for call in calls:
            if stored := recorded.get(("call", f"{self._name} {call.id}")):
                content_type, _, body = stored.value.partition(b"\n")
                call.answer = Answer("ok", body, content_type.decode())
        if unanswered := [call for call in calls if not call.answer]:
            attempt.check_budget()
            if attempt.guard.examination.reentry:
                # Count it before calling: in runaway recursion no caller ever commits.
                attempt.journal.count_reentry()
            await attempt.save()
            async with attempt.suspended():
                await self._ask(unanswered, stop_at_failure=not return_exceptions)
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

    async def _ask(self, calls: list[_Call], *, stop_at_failure: bool) -> None:
        attempt, started = self._attempt, time.time()
        with ExitStack() as stack:
            listeners = [stack.enter_context(self._services.broker.listen(c.id)) for c in calls]
            if attempt.claim.fence > 1:
                # A call with no stored answer is sent again. The callee's inbox drops the copy.
                earlier = [listener.earlier(self._rule.retention) for listener in listeners]
                for call, answer in zip(calls, await asyncio.gather(*earlier), strict=True):
                    call.answer = answer
            await self._send([call for call in calls if not call.answer])
            warning = asyncio.create_task(self._warn_if_unheard())
            stack.callback(warning.cancel)
            if attempt.slot.crowded:
                attempt.interrupt(Postpone(5.0))
            waits = [
                asyncio.create_task(self._receive(call, listener, started))
                for call, listener in zip(calls, listeners, strict=True)
            ]
            try:
                for wait in asyncio.as_completed(waits):
                    answer = await wait
                    if answer.whole_session:
                        attempt.check_budget()
                        if answer.status == "held":  # the verdict has yet to reach this worker
                            attempt.interrupt(Postpone(0.1))
                    if stop_at_failure and answer.status != "ok":
                        return
            finally:
                for task in waits:
                    task.cancel()
                await asyncio.wait(waits)
        await attempt.save()

    async def _warn_if_unheard(self) -> None:
        await asyncio.sleep(UNHEARD_SECONDS)
        if self._subject not in self._services.checked_subjects:
            self._services.checked_subjects.add(self._subject)
            with contextlib.suppress(FiammeError):
                agents = await self._services.broker.streams.registry.agents()
                if not any(matches(p, self._subject) for agent in agents for p in agent.patterns):
                    log.warning(
                        "the call %r waits, but no agent subscribes to %s; check the subject, "
                        "start its agent, or `fiamme cancel` the session",
                        self._name,
                        self._subject,
                    )

    async def _receive(self, call: _Call, listener: Listener, started: float) -> Answer:
        answer = call.answer = call.answer or await listener.next()
        if answer.status == "ok":
            value = f"{answer.content_type or ''}\n".encode() + answer.body
            self._attempt.journal.add("call", f"{self._name} {call.id}", value, started)
        return answer

    async def _send(self, calls: list[_Call]) -> None:
        unsent = [self._prepare(call) for call in calls]
        while unsent:
            largest = max(len(message.body) for message in unsent[:ROUND_MESSAGES])
            size = max(1, min(ROUND_MESSAGES, ROUND_BYTES // (largest + 1)))
            round, unsent = unsent[:size], unsent[size:]
            results = await self._services.broker.publisher.send(round)
            for message, result in zip(round, results, strict=True):
                if isinstance(result, UsageError):
                    raise result
                if isinstance(result, FiammeError):
                    unsent.append(message)
                elif message.on_sent:
                    message.on_sent(result)
            if error := next((r for r in results if isinstance(r, FiammeError)), None):
                log.warning("%s. The call %r will be sent again", error, self._name)
                await self._services.broker.connection.pause(1)

    def _prepare(self, call: _Call) -> Outgoing:
        claim, parent = self._attempt.claim, self._attempt.staged.child_envelope()
        now = round(time.time(), 6)
        envelope = identity.descendant(parent, call.id, self._subject, call.content_type, now)
        holds = claim.envelope.chain.holds + ((claim.serial,) if claim.serial else ())
        scopes = (*parent.chain.scopes, call.id)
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
