"""What becomes of a message whose attempt did not commit. Nothing here does I/O."""

import random
import re
import traceback
from functools import partial
from types import TracebackType
from typing import NamedTuple

from msgspec.structs import replace

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.interruptions import Interruption, Postpone, TimedOut
from fiamme.agents.errors import HandlerTimeout, Reject, Retry
from fiamme.bus.ledger.user_sql import StatementFailed
from fiamme.bus.store.incidents import Problem
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.errors import InvalidPayload, UsageError, leaves
from fiamme.protocols.flow import find_limit
from fiamme.protocols.text import describe_error, printable

TRACEBACK_CHARACTERS = 8000
_RUNNERS = ("fiamme", "asyncio", "concurrent", "contextlib")
_AWAITED_NONE = re.compile(r"^TypeError: .*NoneType.* can't be (used in 'await'|awaited)")


class Decision(NamedTuple):
    action: Interruption
    failure: BaseException | None = None
    """The error for the span and the metrics."""
    reason: str | None = None
    """Set if the attempt counts as failed."""
    retry: Retry | None = None


def decide(attempt: Attempt, error: BaseException) -> Decision:
    error = max(leaves(error), key=partial(_severity, attempt))
    if isinstance(attempt.interruption, TimedOut):
        limit = format_duration(attempt.handler.timeout or 0)
        timeout = HandlerTimeout(f"the handler ran past its timeout of {limit}")
        return _failed(attempt, timeout.with_traceback(error.__traceback__))
    if attempt.interruption:
        return Decision(attempt.interruption)
    if isinstance(error, Retry) and not attempt.doubt:
        try:
            if error.limit is not None:
                find_limit(attempt.services.settings.limits, error.limit)
        except UsageError as unknown:
            return _failed(attempt, unknown.with_traceback(error.__traceback__))
        return Decision(Postpone(error.after), retry=error)
    if isinstance(error, InvalidPayload) and not attempt.has_entered_handler:
        shape = re.sub(r"\d+|'[^']*'|\"[^\"]*\"", "", str(error))
        signature = ("invalid", attempt.claim.agent, attempt.handler.pattern, printable(shape))
        return Decision(Problem("invalid", signature, str(error)), error)
    return _failed(attempt, error)


def _severity(attempt: Attempt, error: BaseException) -> tuple[int, float]:
    """The most severe member of an exception group decides the outcome."""
    if isinstance(error, Retry):
        return 1, error.after
    return 3 if _is_final(attempt, error) else 2 if isinstance(error, Exception) else 0, 0.0


def _is_final(attempt: Attempt, error: BaseException) -> bool:
    """A retry would repeat a UsageError, and a held sub-task stays held until a person acts."""
    return isinstance(error, Reject | UsageError) or error in attempt.failed_calls


def _failed(attempt: Attempt, error: BaseException) -> Decision:
    claim, handler, settings = attempt.claim, attempt.handler, attempt.services.settings.worker
    reason = describe_error(error)
    if _AWAITED_NONE.search(reason):
        reason += (
            "; ctx.publish, ctx.emit, ctx.db.stage, ctx.spend and ctx.end_session are not awaited"
        )
    final = _is_final(attempt, error)
    if not (final or attempt.doubt or claim.failures + 1 >= handler.attempts):
        longest = min(settings.first_retry * 2 ** min(claim.failures, 40), settings.longest_retry)
        return Decision(Postpone(random.uniform(longest / 2, longest), reason), error, reason)
    frames = traceback.extract_tb(error.__traceback__)
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    place = error.sql if isinstance(error, StatementFailed) else place
    signature = ("failed", claim.agent, handler.pattern, type(error).__qualname__, printable(place))
    problem = attempt.doubt or Problem("failed", signature, reason)
    text = "".join(traceback.format_exception(type(error), error, _from_user(error)))[
        -TRACEBACK_CHARACTERS:
    ]
    evidence = problem.evidence | {"traceback": printable(text, TRACEBACK_CHARACTERS, keep="\n")}
    return Decision(replace(problem, evidence=evidence), error, reason)


def _from_user(error: BaseException) -> TracebackType | None:
    """The traceback from the user's first frame on, or all of it if the user has none."""
    entry = error.__traceback__
    while entry and str(entry.tb_frame.f_globals.get("__name__")).split(".")[0] in _RUNNERS:
        entry = entry.tb_next
    return entry or error.__traceback__
