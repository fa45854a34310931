"""Steps: work that is paid for once, and the spending that goes with it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.interruptions import TimedOut
from fiamme.agents.attempt.operations import Operation, inside
from fiamme.agents.attempt.services import AbandonedThread
from fiamme.agents.attempt.stalls import report_overrun
from fiamme.agents.invoking import check_callable, invoke, resolved
from fiamme.bus.background import unawaited
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.store import journal
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.protocols.codec.arguments import digest_arguments
from fiamme.protocols.codec.results import check_result_type, decode_result, encode_result
from fiamme.protocols.codec.signatures import result_type
from fiamme.protocols.errors import InvalidPayload, UsageError
from fiamme.protocols.replay import STEP

from .budgets import by_period
from .permit import Permit, current_permit

ADOPT_SECONDS = 600.0
REPORT_THREAD_AFTER = 2.0
MAX_RESULT_BYTES = 16 * 2**20


async def step(
    attempt: Attempt,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    returns: object,
    permit: Permit,
) -> Any:
    check_callable("step", function)
    attempt.check_open("ctx.step")
    services, annotation = attempt.services, result_type(function, returns)
    try:
        check_result_type(annotation)
    except UsageError as error:
        raise UsageError(f"step {name!r} did not run: {error}, or give returns=") from None
    with (
        attempt.operations.named("step", name),
        services.tracing.inner("step", name) as span,
        permit.until_returned(),
    ):
        async with attempt.replay.visit(STEP, name) as visit:
            digest = digest_arguments(function, args)
            runs = await attempt.replay.must_run(visit, digest)
            if visit.record and not runs:
                try:
                    result = decode_result(visit.record.value, annotation)
                except InvalidPayload as error:
                    if not (runs := attempt.replay.must_run_undecodable(visit.record, error)):
                        raise
            span.set_attribute("fiamme.replayed", not runs)
            if runs:
                attempt.check_budget()
                attempt.replay.begin_work(visit, may_wait=permit.is_under_budget)
                async with permit:
                    with attempt.operations.running(Operation("step", name)):
                        result = await _run(
                            attempt, name, function, args, annotation, digest, permit
                        )
                        services.failpoint(Failpoint.STEP_RAN)
                        data = _encode(name, result, annotation)
                        result = decode_result(data, annotation)
                        try:
                            if attempt.has_unsent_chunks:
                                await attempt.send_chunks()
                        finally:  # the step is paid for, even if this wait is cancelled
                            attempt.replay.save_step(visit, data, digest)
                        released = permit.release_if_reported()
                        await attempt.save()
                        if released:
                            await asyncio.shield(released)
                services.failpoint(Failpoint.STEP_STORED)
    attempt.journal.passed_step(replayed=not runs)
    return result


async def _run(
    attempt: Attempt,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    annotation: object,
    digest: str,
    permit: Permit,
) -> Any:
    """A thread outlives a timeout, and the next attempt waits for it rather than paying again.

    The thread may hang for ever. So a third attempt, or one after a resume, calls afresh.
    """
    services, claim, started = attempt.services, attempt.claim, time.time()
    place = claim.seq, name

    def keep(thread: asyncio.Future[Any]) -> None:
        timed_out = isinstance(attempt.interruption, TimedOut)
        services.threads[place] = AbandonedThread(thread, claim.failures + timed_out)
        if timed_out:
            report = partial(report_overrun, attempt, f"the thread of step {name!r}", thread)
            thread.get_loop().call_later(REPORT_THREAD_AFTER, report)
        thread.add_done_callback(store)
        permit.keep_for(thread)

    def store(thread: asyncio.Future[Any]) -> None:
        """Store the result, for an attempt in another process or a much later one."""
        thread.get_loop().call_later(ADOPT_SECONDS, services.threads.pop, place, None)
        with contextlib.suppress(Exception):
            value = _encode(name, thread.result(), annotation)
            step = attempt.journal.new_record(STEP, name, value, started)
            step = step._replace(version=attempt.agent.version, digest=digest)
            unawaited(services.ledger.write(partial(journal.write_late_step, step=step)))

    if earlier := services.threads.pop(place, None):
        if claim.failures >= earlier.failures:  # a resume resets the count
            await asyncio.wait([earlier.result])
        if earlier.result.done() and not earlier.result.exception():
            return await resolved(earlier.result.result())
    attempt.begin_part(inside.get())
    permit.start_call()
    return await invoke(function, args, keep)


def _encode(name: str, result: object, annotation: object) -> bytes:
    try:
        data = encode_result(result, annotation)
    except UsageError as error:
        raise UsageError(f"step {name!r}: {error}") from None
    if len(data) > MAX_RESULT_BYTES:
        raise UsageError(
            f"step {name!r} gave {len(data):,} bytes, over the limit of {MAX_RESULT_BYTES:,}; "
            "store the data elsewhere and return a reference"
        )
    return data


def spend(attempt: Attempt, tokens: int, cost: float) -> None:
    attempt.check_open("ctx.spend")
    try:
        valid = 0 <= tokens == int(tokens) < 2**50 and math.isfinite(cost) and cost >= 0
    except (TypeError, ValueError, OverflowError):
        valid = False
    if not valid:
        raise UsageError(
            f"ctx.spend(tokens={tokens!r}, cost={cost!r}) cannot count; "
            "give a whole number of tokens and a finite cost, neither negative"
        )
    tokens, cost = int(tokens), float(cost)
    amounts, inside_step = by_period(attempt, tokens, cost), inside.get() is not None
    counted = attempt.journal.spend(tokens, cost, amounts, inside_step=inside_step)
    if permit := current_permit.get():
        permit.spend(tokens, cost)
    if counted and (metrics := attempt.services.metrics):
        labels = {AGENT: attempt.claim.agent}
        metrics.tokens.add(tokens, labels)
        metrics.cost.add(cost, labels)
