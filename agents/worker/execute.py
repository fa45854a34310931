"""One delivery, from a claimed message to its commit."""

import time
from collections.abc import Awaitable
from functools import partial
from typing import Any

from opentelemetry import context, trace

from fiamme.agents.agent import Message
from fiamme.agents.attempt import staged as children
from fiamme.agents.attempt.attempt import ClaimLost, Handling, Later, Outstayed
from fiamme.agents.attempt.loop_guard import Course
from fiamme.agents.context.context import Context
from fiamme.agents.errors import Interrupted, Reject
from fiamme.bus.store import attempts as outcomes
from fiamme.bus.store import verdicts
from fiamme.bus.store.attempts import Success
from fiamme.bus.telemetry.logs import current_claim
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import InvalidPayload, UsageError
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import answer_to

from . import outcome as setbacks
from . import quarantine as suspects


async def deliver(handling: Handling) -> None:
    """Intake has pulled, claimed and acknowledged it. The outbox will publish and forget."""
    try:
        _enter(handling)
        if handling.claim.crashes:
            await suspects.await_trial(handling)
        _break_loops(handling)
        payload = _decode(handling)
        result = await _run_handler(handling, payload)
        await _commit(handling, result)
        outcome = "done"
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        outcome = await setbacks.settle(handling, error)
    _leave(handling, outcome)


def _enter(handling: Handling) -> None:
    claim, runtime = handling.claim, handling.runtime
    current_claim.set(claim)
    handling.span = runtime.tracing.process(
        claim.envelope, claim.body, claim.agent, handling.lane.handler.pattern, handling.attempt
    )
    if handling.span:
        context.attach(trace.set_span_in_context(handling.span))  # ends with this task


def _break_loops(handling: Handling) -> None:
    handling.course = course = Course(handling)
    handling.check_uninterrupted()
    if course.outstayed_its_ending:
        handling.interrupt(Outstayed())
    course.check_message()


def _decode(handling: Handling) -> Any:
    claim, handler = handling.claim, handling.lane.handler
    try:
        payload = handler.decode(claim.body, claim.envelope.content_type)
    except InvalidPayload as error:
        handling.interrupt(setbacks.invalid(handling, error))
    if handler.serial and not claim.serial and (key := handler.serial_key(claim.agent, payload)):
        if key in claim.envelope.chain.holds:
            raise Reject(
                "its serial key is held by a caller that waits for it, which would never end; "
                "publish the message instead of calling it"
            )
        handling.interrupt(Later(serial=key))
    return payload


async def _run_handler(handling: Handling, payload: Any) -> Any:
    ctx, handler, member = Context(handling), handling.lane.handler, handling.lane.member
    handling.in_handler = True
    try:
        if member.meter.available:
            await ctx.drift.observe(handling.claim.body)
        handling.start_clock(handler.timeout)
        if member.agent._middleware:
            claim = handling.claim
            message = Message(ctx.subject, payload, claim.body, headers.split(claim.headers))
            result = await _through_middleware(handling, 0, message, ctx)
        elif handler.takes_context:
            result = await handler.function(payload, ctx)
        else:
            result = await handler.function(payload)
    except (Exception, Interrupted):
        await handling.wind_down()
        raise
    finally:
        handling.in_handler = False
        handling.stop_clock()
    handling.check_uninterrupted()
    return result


def _through_middleware(
    handling: Handling, depth: int, message: Message, ctx: Context
) -> Awaitable[Any]:
    hooks, handler = handling.lane.member.agent._middleware, handling.lane.handler
    if depth == len(hooks):
        return handler.function(*(message.payload, ctx)[: 1 + handler.takes_context])

    def call_next(message: Message = message, ctx: Context = ctx) -> Awaitable[Any]:
        return _through_middleware(handling, depth + 1, message, ctx)

    return hooks[depth](message, ctx, call_next)


async def _commit(handling: Handling, result: Any) -> None:
    runtime, claim, course = handling.runtime, handling.claim, handling.course
    messages, sent = children.seal(handling)
    answer = _answer(handling, result)
    runtime.reach("handler", handling)
    reentry = multiplying = False
    if messages and course.chain.hop > 0:
        reentry = course.may_multiply([m.subject for m in messages])
        multiplying = reentry or course.is_multiplying
    if not (multiplying or handling.statements or handling.notes or handling.ending is not None):
        # The next message need not wait for this commit, which changes nothing that it must see.
        handling.lane.free_slot(handling)
    if course.observed:
        await runtime.ledger.write(partial(verdicts.observe, claim=claim, found=course.observed))
    notes = handling.take_notes()
    success = Success(
        claim,
        handling.started,
        notes,
        reentry and not handling.reentry_counted,
        messages,
        sent,
        handling.statements,
        answer,
        handling.ending,
    )
    handling.settling = True
    if success.reentry:
        runtime.standings.reentering.add(claim.envelope.session, 1)
    try:
        committed = await runtime.ledger.submit(outcomes.commit, success)
    except Exception:
        handling.notes = notes
        raise
    finally:
        if success.reentry:
            runtime.standings.reentering.add(claim.envelope.session, -1)
    if not committed:
        handling.interrupt(ClaimLost())
    runtime.reach("commit")
    for message in messages:
        if message.delay and message.on_sent:
            message.on_sent(None)  # whoever sends it later has no span to end


def _answer(handling: Handling, result: Any) -> Answer | None:
    """The result, if anyone waits for it or a duplicate may ask for it later."""
    envelope = handling.claim.envelope
    if result is None or not (envelope.reply or envelope.named):
        return None
    try:
        answer = Answer("ok", *encode_payload(result))
        limit = handling.runtime.broker.connection.max_payload
        headers.check_size("the caller", answer_to("", answer).headers, answer.body, limit)
    except UsageError as error:
        if envelope.reply:
            raise UsageError(f"the handler's result cannot be sent: {error}") from None
        return None
    return answer


def _leave(handling: Handling, outcome: str) -> None:
    runtime, span = handling.runtime, handling.span
    failure = handling.failure
    if span:
        span.set_attribute("fiamme.outcome", outcome)
        if failure:
            runtime.tracing.failed(span, failure)
        span.end()
    if runtime.metrics:
        seconds = time.time() - handling.started
        agent, pattern = handling.claim.agent, handling.lane.handler.pattern
        runtime.metrics.processed(agent, pattern, outcome, seconds, failure)
