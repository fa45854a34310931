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

from fiamme.agents.attempt.attempt import Handling, Later
from fiamme.bus.broker.answers import Listener, result_of
from fiamme.bus.relay.outbox import ROUND_BYTES, ROUND_MESSAGES
from fiamme.bus.telemetry.tracing import end_send
from fiamme.protocols.codec.canonical import canonical
from fiamme.protocols.codec.payloads import decoder_for, encode_payload
from fiamme.protocols.errors import FiammeError, TaskFailed, UsageError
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
MOST_WAITING = 10_000
"""Callers of one handler that wait in memory. Any more wait in the ledger."""


@dataclass
class _Call:
    id: str
    body: bytes
    content_type: str
    answer: Answer | None = None


class Gathering:
    def __init__(self, handling: Handling, name: str, subject: str, goal: str | None) -> None:
        self._handling, self._runtime = handling, handling.runtime
        self._name, self._subject, self._goal = name, subject, goal
        self._rule = self._runtime.broker.streams.route(subject)[0]
        if goal is not None:
            check_text(goal, "goal", MAX_INTENT_BYTES)

    async def gather(
        self, payloads: Iterable[object], returns: object, *, return_exceptions: bool
    ) -> list[Any]:
        handling, decode = self._handling, decoder_for(Any if returns is None else returns)
        with handling.named("call", self._name), self._runtime.tracing.inner("call", self._name):
            calls = self._identify(payloads)
            recorded = await handling.recorded()
            for call in calls:
                if stored := recorded.get(("call", f"{self._name} {call.id}")):
                    content_type, _, body = stored.partition(b"\n")
                    call.answer = Answer("ok", body, content_type.decode())
            if unanswered := [call for call in calls if not call.answer]:
                handling.course.check_budget()
                self._count_reentry()
                await handling.save()
                async with handling.standing_aside():
                    await self._ask(unanswered, stop_at_failure=not return_exceptions)
            handling.after_step(replayed=len(unanswered) < len(calls))
            results: list[Any] = []
            for answer in (call.answer for call in calls if call.answer):
                try:
                    results.append(result_of(self._subject, answer, decode))
                except TaskFailed as error:
                    if not return_exceptions:
                        handling.failed_call = error
                        raise
                    results.append(error)
            return results

    def _count_reentry(self) -> None:
        """Now and not at its commit, which in a recursion that multiplies never comes."""
        handling = self._handling
        if handling.course.examination.reentry and not handling.reentry_counted:
            handling.note_step("spend", "reentry", b"")
            handling.note().reentries = 1
            handling.has_called = True

    def _identify(self, payloads: Iterable[object]) -> list[_Call]:
        """By content and not position, so that a changed payload is new and a moved one is not."""
        claim = self._handling.claim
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
        handling, started = self._handling, time.time()
        with ExitStack() as stack:
            listeners = [stack.enter_context(self._runtime.broker.listen(c.id)) for c in calls]
            if handling.claim.fence > 1:
                # One with no result yet is sent again: the inbox knows it, and says how it is.
                earlier = [listener.earlier(self._rule.retention) for listener in listeners]
                for call, answer in zip(calls, await asyncio.gather(*earlier), strict=True):
                    call.answer = answer
            await self._send([call for call in calls if not call.answer])
            warning = asyncio.create_task(self._warn_if_unheard())
            stack.callback(warning.cancel)
            if handling.lane.aside > MOST_WAITING:
                handling.interrupt(Later(5.0))
            waits = [
                asyncio.create_task(self._receive(call, listener, started))
                for call, listener in zip(calls, listeners, strict=True)
            ]
            try:
                for wait in asyncio.as_completed(waits):
                    answer = await wait
                    if answer.whole_session:
                        handling.course.check_budget()
                        if answer.status == "held":  # the verdict has yet to reach this worker
                            handling.interrupt(Later(0.1))
                    if stop_at_failure and answer.status != "ok":
                        return
            finally:
                for task in waits:
                    task.cancel()
                await asyncio.wait(waits)
        await handling.save()

    async def _warn_if_unheard(self) -> None:
        await asyncio.sleep(UNHEARD_SECONDS)
        if self._subject not in self._runtime.called:
            self._runtime.called.add(self._subject)
            with contextlib.suppress(FiammeError):
                agents = await self._runtime.broker.streams.registry.agents()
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
            self._handling.note_step("call", f"{self._name} {call.id}", value, started)
        return answer

    async def _send(self, calls: list[_Call]) -> None:
        unsent = [self._prepare(call) for call in calls]
        while unsent:
            largest = max(len(message.body) for message in unsent[:ROUND_MESSAGES])
            size = max(1, min(ROUND_MESSAGES, ROUND_BYTES // (largest + 1)))
            round, unsent = unsent[:size], unsent[size:]
            results = await self._runtime.broker.publisher.send(round)
            for message, result in zip(round, results, strict=True):
                if isinstance(result, UsageError):
                    raise result
                if isinstance(result, FiammeError):
                    unsent.append(message)
                elif message.on_sent:
                    message.on_sent(result)
            if error := next((r for r in results if isinstance(r, FiammeError)), None):
                log.warning("%s. The call %r will be sent again", error, self._name)
                await self._runtime.broker.connection.pause(1)

    def _prepare(self, call: _Call) -> Outgoing:
        claim, legacy = self._handling.claim, self._handling.course.legacy()
        now = round(time.time(), 6)
        envelope = identity.descendant(legacy, call.id, self._subject, call.content_type, now)
        holds = claim.envelope.chain.holds + ((claim.serial,) if claim.serial else ())
        scopes = (*legacy.chain.scopes, call.id)
        envelope.chain = replace(
            legacy.chain, scopes=scopes[-MAX_CALL_DEPTH:], holds=holds[-MAX_CALL_DEPTH:]
        )
        envelope.source, envelope.reply = AGENT_SOURCE + claim.agent, call.id
        envelope.goal, envelope.plan, envelope.drift = self._goal, None, None
        span = self._runtime.tracing.send(envelope, call.body, trace.get_current_span())
        message = self._runtime.broker.prepare(envelope, call.body)
        if span:
            message.on_sent = lambda original: end_send(span, original)
        return message
