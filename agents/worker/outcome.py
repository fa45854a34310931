"""Every outcome but success: try again, hold, skip, or leave it to another worker."""

import logging
import random
import re
import traceback
from collections.abc import Callable

from msgspec.structs import replace

from fiamme.agents.attempt.attempt import (
    Blocked,
    ClaimLost,
    Handling,
    Later,
    Outstayed,
    ShuttingDown,
    TimedOut,
)
from fiamme.agents.errors import HandlerTimeout, Reject, Retry
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import claims, incidents, verdicts
from fiamme.bus.store import work as moves
from fiamme.bus.store.attempts import StatementFailed
from fiamme.bus.store.incidents import Problem
from fiamme.bus.store.work import Work
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.errors import FiammeError, InvalidPayload, UsageError
from fiamme.protocols.text import describe_error, printable

log = logging.getLogger("fiamme")

TRACEBACK_CHARACTERS = 8000
_AWAITED_NONE = re.compile(r"^TypeError: .*NoneType.* can't be (used in 'await'|awaited)")

Move = Callable[[Transaction, Work], str]
"""Settles the message, and names the outcome."""


async def settle(handling: Handling, error: BaseException) -> str:
    handling.settling = True
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    interruption, session = handling.interruption, handling.claim.envelope.session
    stops_session = isinstance(interruption, Blocked) and interruption.found is not None
    try:
        with handling.runtime.standings.stopping.counting(session, when=stops_session):
            outcome = await handling.try_write(_choose(handling, error))
    except FiammeError as refusal:
        # The claim is still ours. Once this worker is gone, another will take it.
        if handling.runtime.accepting:
            handling.runtime.fail(refusal)
        return "unsettled"
    if outcome is None:
        log.warning(
            "%s lost its claim on a message to %s, which another worker took over when this one's "
            "lease lapsed; what this attempt staged is dropped",
            handling.claim.agent,
            handling.claim.envelope.subject,
        )
    elif outcome == "retrying" and handling.failure:
        log.warning(
            "%s failed on %s (attempt %d of %d) and will try again: %s",
            handling.claim.agent,
            handling.claim.envelope.subject,
            handling.claim.failures + 1,
            handling.lane.handler.attempts,
            describe_error(handling.failure),
        )
    return outcome or "taken over"


def invalid(handling: Handling, error: InvalidPayload) -> Problem:
    handling.failure = error
    shape = re.sub(r"\d+|'[^']*'|\"[^\"]*\"", "", str(error))
    signature = ("invalid", handling.claim.agent, handling.lane.handler.pattern, printable(shape))
    return Problem("invalid", signature, str(error))


def _choose(handling: Handling, error: BaseException) -> Move:
    claim = handling.claim
    match handling.interruption:
        case Blocked(found):
            heard = handling.course.heard()
            return lambda tx, work: verdicts.stop(tx, work, claim, heard, found)
        case Problem() as problem:
            return lambda tx, work: _hold(tx, work, handling, problem, failed=False)
        case Later(_, str(serial)):
            return _named("postponed", lambda tx, work: moves.queue_behind(tx, work, serial))
        case Later(delay, _):
            return _named("postponed", lambda tx, work: moves.postpone(tx, work, delay))
        case Outstayed():
            reason = "the session has ended, and this message re-enters a handler"
            return _named("skipped", lambda tx, w: moves.skip(tx, w, reason, whole_session=False))
        case ClaimLost() | ShuttingDown():
            return _named("cancelled", lambda tx, _: claims.give_back(tx, [claim]))
        case TimedOut():
            limit = format_duration(handling.lane.handler.timeout or 0)
            timeout = HandlerTimeout(f"the handler ran past its timeout of {limit}")
            return _fail(handling, timeout.with_traceback(error.__traceback__))
    if isinstance(error, Retry) and not handling.doubt:
        handling.note_event("postponed", seconds=error.after)
        delay = error.after
        return _named("postponed", lambda tx, work: moves.postpone(tx, work, delay))
    return _fail(handling, error)


def _named(outcome: str, move: Callable[[Transaction, Work], None]) -> Move:
    return lambda tx, work: move(tx, work) or outcome  # type: ignore[func-returns-value]


def _fail(handling: Handling, error: BaseException) -> Move:
    claim, handler, settings = (
        handling.claim,
        handling.lane.handler,
        handling.runtime.settings.worker,
    )
    handling.failure = error
    reason = describe_error(error)
    if _AWAITED_NONE.search(reason):
        reason += "; ctx.publish, ctx.db.stage, ctx.spend and ctx.end_session are not awaited"
    handling.note_event("failed", attempt=handling.attempt, started=handling.started, reason=reason)
    # A mistake in how Fiamme is used would only be made, and paid for, again.
    hopeless = isinstance(error, Reject | UsageError) or claim.failures + 1 >= handler.attempts
    # A sub-task that is held stays so until a person acts.
    if not (hopeless or handling.doubt or error is handling.failed_call):
        longest = min(settings.first_retry * 2 ** min(claim.failures, 40), settings.longest_retry)
        delay = random.uniform(longest / 2, longest)
        return _named("retrying", lambda tx, work: moves.postpone(tx, work, delay, reason))
    frames = traceback.extract_tb(error.__traceback__)
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    place = error.sql if isinstance(error, StatementFailed) else place
    signature = ("failed", claim.agent, handler.pattern, type(error).__qualname__, printable(place))
    problem = handling.doubt or Problem("failed", signature, reason)
    text = "".join(traceback.format_exception(error))[-TRACEBACK_CHARACTERS:]
    evidence = problem.evidence | {"traceback": printable(text, TRACEBACK_CHARACTERS, keep="\n")}
    problem = replace(problem, evidence=evidence)
    return lambda tx, work: _hold(tx, work, handling, problem, failed=True)


def _hold(
    tx: Transaction, work: Work, handling: Handling, problem: Problem, *, failed: bool
) -> str:
    envelope = handling.claim.envelope
    verdict = verdicts.current(tx, envelope.session)
    cancelled = verdict and verdict.state == "cancelled" and verdict.covers(envelope)
    if verdict and cancelled and problem.kind != "in_doubt":
        verdicts.enforce(tx, work, envelope, verdict)
        return "skipped"
    incident = incidents.open_incident(tx, problem, work.agent, envelope)
    incidents.hold(tx, work, incident, problem.reason, failed=failed)
    return "held"
