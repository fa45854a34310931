"""One attempt, from a claimed message to its recorded outcome."""

import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from opentelemetry import context, trace

from fiamme.agents.agent import Message
from fiamme.agents.attempt.attempt import Attempt, current_attempt
from fiamme.agents.attempt.interruptions import (
    ClaimLost,
    Park,
    Postpone,
    QueueBehind,
    SessionEnded,
    SessionHeld,
)
from fiamme.agents.attempt.stalls import report_overrun
from fiamme.agents.context import budgets
from fiamme.agents.context.context import Context
from fiamme.agents.context.current import current_context
from fiamme.agents.context.permit import pause_limits
from fiamme.agents.errors import Interrupted, Reject
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import attempts, batches, retries, verdicts, waits, work
from fiamme.bus.store.incidents import Problem
from fiamme.bus.store.work import Claim, Completion, Work
from fiamme.bus.telemetry import baggage
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import BrokerError, UsageError
from fiamme.protocols.lifecycle import Outcome
from fiamme.protocols.text import describe_error
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import answer_to
from fiamme.protocols.wire.references import reference_in, without_reference

from .outcome import Decision, decide
from .quarantine import crashes_too_often

log = logging.getLogger("fiamme")


async def execute(attempt: Attempt) -> None:
    """Intake has claimed and acknowledged the message. The outbox will publish what it stages."""
    outcome, failure = Outcome.UNRECORDED, None
    _set_context(attempt)
    try:
        if attempt.claim.crashes:
            await _isolate(attempt)
        if not attempt.claim.body:
            await _fetch_missing_body(attempt)
        attempt.check_chain()
        if attempt.claim.envelope.tenant and (budget := budgets.tenant_budget(attempt)):
            await budgets.check_tenant(attempt, budget)
        earlier = await _earlier_payloads(attempt) if attempt.claim.batch else ()
        result = await _run_handler(attempt, _decode(attempt), earlier)
        if attempt.has_unsent_chunks:
            await attempt.send_chunks()
        await _commit(attempt, result)
        outcome = Outcome.DONE
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        attempt.note_error(error)
        decision = decide(attempt, error)
        failure = decision.failure
        attempt.start_recording()
        outcome = attempt.abandoned or await _record(attempt, decision)
    finally:
        _report(attempt, outcome, failure)


async def abandon(attempt: Attempt) -> None:
    """Record the failure of a handler that ignores its timeout. Its later writes are fenced."""
    report_overrun(attempt, "the handler", attempt.task)
    for record_as_hung in attempt.operations.effects:
        record_as_hung()
    attempt.abandoned = Outcome.UNRECORDED
    decision = decide(attempt, TimeoutError())
    attempt.abandoned = await _record(attempt, decision)
    _end_span(attempt, attempt.abandoned, decision.failure)  # the handler may never return


def _set_context(attempt: Attempt) -> None:
    """Nothing is reset, because the context ends with this task."""
    current_attempt.set(attempt)
    if header := attempt.claim.envelope.baggage:
        baggage.attach(header)
    if attempt.span:
        context.attach(trace.set_span_in_context(attempt.span))


async def _isolate(attempt: Attempt) -> None:
    if problem := crashes_too_often(attempt.claim, attempt.handler.pattern):
        attempt.interrupt(problem)
    await attempt.acquire_slot()


async def _fetch_missing_body(attempt: Attempt) -> None:
    """Intake could not read this message's object. Try again, since it may have been put back."""
    claim = attempt.claim
    if (reference := reference_in(claim.headers)) is not None:
        try:
            claim.body = await attempt.services.broker.objects.get(reference)
        except BrokerError:
            attempt.interrupt(Postpone(5.0))
        claim.headers = without_reference(claim.headers)


def _decode(attempt: Attempt) -> Any:
    claim, handler = attempt.claim, attempt.handler
    payload = handler.decode(claim.body, claim.envelope.content_type)
    if handler.priority:
        handler.head_start(payload)  # intake cannot report a mistake in it
    unkeyed = handler.serial and not claim.serial
    if unkeyed and (key := handler.serial_key(claim.agent, payload, claim.envelope.tenant)):
        if key in claim.envelope.chain.holds:
            raise Reject(
                "its serial key is held by a caller that waits for it, which would never end; "
                "publish the message instead of calling it"
            )
        attempt.interrupt(QueueBehind(key))
    return payload


async def _earlier_payloads(attempt: Attempt) -> list[Any]:
    read = partial(batches.earlier_messages, claim=attempt.claim)
    return [
        attempt.handler.decode(body, headers.read(subject, block).content_type)
        for subject, block, body in await attempt.services.ledger.read(read)
    ]


async def _run_handler(attempt: Attempt, payload: Any, earlier: Sequence[Any]) -> Any:
    ctx, handler, claim = Context(attempt, earlier), attempt.handler, attempt.claim
    current_context.set(ctx)
    attempt.enter_handler()
    try:
        if attempt.agent.meter.available:
            await ctx.drift.observe(claim.body)
        attempt.start_timeout()
        if attempt.agent.spec.middleware:
            message = Message(ctx.subject, payload, claim.body, headers.split(claim.headers))
            result = await _through_middleware(attempt, 0, message, ctx)
        elif handler.takes_context:
            result = await handler.function(payload, ctx)
        else:
            result = await handler.function(payload)
    except (Exception, Interrupted):
        await attempt.operations.finish_running()
        raise
    finally:
        attempt.leave_handler()
    attempt.check_uninterrupted()
    attempt.check_branch()
    return result


def _through_middleware(
    attempt: Attempt, depth: int, message: Message, ctx: Context
) -> Awaitable[Any]:
    hooks, handler = attempt.agent.spec.middleware, attempt.handler
    if depth == len(hooks):
        return handler.function(*(message.payload, ctx)[: 1 + handler.takes_context])

    def call_next(message: Message = message, ctx: Context = ctx) -> Awaitable[Any]:
        return _through_middleware(attempt, depth + 1, message, ctx)

    return hooks[depth](message, ctx, call_next)


async def _commit(attempt: Attempt, result: Any) -> None:
    services, claim, guard = attempt.services, attempt.claim, attempt.guard
    staged, journal = attempt.staged, attempt.journal
    messages, sent = staged.outbox_rows()
    completion = Completion(claim, attempt.started, staged.ending, sent, _answer(attempt, result))
    services.failpoint(Failpoint.HANDLER)
    reentry = multiplying = False
    if messages and guard.chain.hop > 0:
        reentry = guard.may_multiply([m.subject for m in messages])
        multiplying = reentry or guard.is_multiplying
    if not (multiplying or staged.statements or journal.unsaved or staged.ending is not None):
        # This commit changes nothing that the next message must see, so that need not wait for it.
        attempt.slot.release()
    if guard.observed:
        await services.ledger.write(partial(verdicts.observe, claim=claim, found=guard.observed))
    reentry = reentry and not journal.has_counted_reentry
    outgoing = [*messages, *staged.signals] if staged.signals else messages
    success = attempts.Success(completion, journal.take(), reentry, outgoing, staged.statements)
    attempt.start_recording()
    lane = claim.agent if staged.statements else None  # a user's statement may block
    alone = lane is not None and any(statement.sets_config for statement in staged.statements)
    if reentry:
        services.sessions.reentering.add(claim.envelope.session, 1)
    try:
        committed = await services.ledger.submit(attempts.commit, success, lane=lane, alone=alone)
    except Exception:
        journal.put_back(success.entries)
        raise
    finally:
        if reentry:
            services.sessions.reentering.add(claim.envelope.session, -1)
    if not committed:
        attempt.interrupt(ClaimLost())
    services.failpoint(Failpoint.COMMIT)
    for message in messages:
        if message.delay and message.on_sent:
            message.on_sent(None)  # the worker that sends it later has no span to end


def _answer(attempt: Attempt, result: Any) -> Answer | None:
    """The result, if a caller waits for it or a duplicate may ask for it later."""
    envelope = attempt.claim.envelope
    if result is None or not (envelope.reply or envelope.named):
        return None
    try:
        answer = Answer("ok", *encode_payload(result))
        block = answer_to("", answer).headers
        attempt.services.broker.objects.check_size("the caller", block, answer.body, answer=True)
    except UsageError as error:
        if envelope.reply:
            raise UsageError(f"the handler's result cannot be sent: {error}") from None
        return None
    return answer


async def _record(attempt: Attempt, decision: Decision) -> Outcome:
    """Write any outcome but success."""
    services, claim, action = attempt.services, attempt.claim, decision.action
    if attempt.has_unsent_chunks:
        await attempt.send_chunks()
    if decision.reason:
        details = {"attempt": attempt.number, "started": attempt.started}
        attempt.add_event("failed", **details, reason=decision.reason)
    elif decision.retry:
        pause_limits(attempt, decision.retry)
        attempt.add_event("postponed", seconds=decision.retry.after)
        if claim.retries >= retries.MOST_RETRIES and attempt.journal.unsaved:
            attempt.journal.unsaved.events.clear()  # or the ledger would grow for ever
    stops = isinstance(action, SessionHeld) and action.found
    with services.sessions.stopping.counting(claim.envelope.session) if stops else nullcontext():
        outcome = await _write(attempt, decision) or Outcome.TAKEN_OVER
    if outcome is Outcome.TAKEN_OVER:
        log.warning(
            "%s lost its claim on a message to %s, which another worker took over when this one's "
            "lease lapsed; what this attempt staged is dropped",
            claim.agent,
            claim.envelope.subject,
        )
    elif outcome is Outcome.RETRYING and decision.failure:
        log.warning(
            "%s failed on %s (attempt %d of %d) and will try again: %s",
            claim.agent,
            claim.envelope.subject,
            claim.failures + 1,
            attempt.handler.attempts,
            describe_error(decision.failure),
        )
    return outcome


def _write(attempt: Attempt, decision: Decision) -> Awaitable[Outcome | None]:
    ledger, claim, entries = attempt.services.ledger, attempt.claim, attempt.journal.take()
    match decision.action:
        case SessionHeld(found):
            failure = attempts.Failure(claim, entries, found, False, attempt.guard.verdicts())
        case Problem() as problem:
            failure = attempts.Failure(claim, entries, problem, decision.reason is not None, [])
        case _:
            logic = partial(_apply, claim=claim, decision=decision)
            return ledger.write(partial(attempts.fenced, claim=claim, entries=entries, logic=logic))
    return ledger.submit(attempts.hold, failure)


def _apply(tx: Transaction, row: Work, claim: Claim, decision: Decision) -> Outcome:
    match decision.action:
        case Park(names, waited):
            return waits.park(tx, row, claim.envelope, names, waited)
        case QueueBehind(serial):
            work.queue_behind(tx, row, serial)
            return Outcome.POSTPONED
        case Postpone(delay) if decision.retry:
            retries.postpone(tx, row, claim, delay)
            return Outcome.POSTPONED
        case Postpone(delay, failure):
            work.postpone(tx, row, delay, failure)
            return Outcome.POSTPONED if failure is None else Outcome.RETRYING
        case SessionEnded():
            reason = "the session has ended, and this message re-enters a handler"
            work.skip(tx, row, reason, whole_session=False)
            return Outcome.SKIPPED
    work.give_back(tx, [claim])
    return Outcome.CANCELLED


def _end_span(attempt: Attempt, outcome: Outcome, failure: BaseException | None) -> None:
    if (span := attempt.span) and span.is_recording():
        span.set_attribute("fiamme.outcome", outcome.value)
        if failure:
            attempt.services.tracing.failed(span, failure)
        span.end()


def _report(attempt: Attempt, outcome: Outcome, failure: BaseException | None) -> None:
    if attempt.span:
        _end_span(attempt, outcome, failure)
    if metrics := attempt.services.metrics:
        agent, seconds = attempt.claim.agent, time.time() - attempt.started
        metrics.processed(agent, attempt.handler.pattern, outcome.value, seconds, failure)
