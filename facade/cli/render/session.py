"""A session as text: its summary, its tree and its incidents."""

from collections.abc import Iterator

from fiamme.bus.reports.session import Budget, SessionReport
from fiamme.bus.reports.state import Pending
from fiamme.protocols.loops.limits import LoopLimits

from .terminal import Line, table
from .tree import STYLES, tree
from .words import amount, count, moment, settlement, short, span

MOST_PENDING = 5
_CAUSES = {
    "broker": "in the broker for {}",
    "outbox": "in the outbox",
    "delay": "delayed",
    "retry": "to be tried again by {}",
    "serial": "behind a serial key of {}",
    "queue": "queued for {}",
}


def describe_session(
    report: SessionReport, *, fold: bool = True, options: str = ""
) -> Iterator[Line | str]:
    """`options` are added to the commands that it suggests."""
    state = Line(report.state, STYLES.get(report.state, "plain"))
    if report.finished and report.started:
        state += f"{' in' if report.state == 'done' else ' after'} "
        state += span(report.finished - report.started)
    yield "Session " + Line(report.session, "bold") + "  " + state
    yield from table((), [(name, value) for name, value in _facts(report) if value])
    yield ""
    if report.messages:
        yield from tree(report, fold=fold)
    else:
        yield "No message of this session has reached this ledger."
    if report.incidents:
        yield ""
    for incident in report.incidents:
        style = STYLES["held"] if incident.state == "open" else "plain"
        line = (
            Line(f"{incident.kind} incident {short(incident.id)}", style) + f" ({incident.state})"
        )
        if said := settlement(incident.evidence.get("happened")):
            line += f": {said}"
        if incident.closed is None:
            line += f": see `fiamme incidents {short(incident.id)}{options}`"
        yield line


def _facts(report: SessionReport) -> Iterator[tuple[str, str | None]]:
    """A fact with no value is not shown."""
    waiting = [f"a signal for {wait.name} {wait.key}" for wait in report.waits]
    waiting += map(_pending, report.waiting_for)
    if more := waiting[MOST_PENDING:]:
        waiting[MOST_PENDING:] = [f"and {len(more):,} more (--json shows them)"]
    for place, text in enumerate(waiting):
        yield "" if place else "Waits for", text
    yield "Started", moment(report.started) if report.started else None
    yield "Tenant", report.tenant
    yield "Key", report.key
    yield "Intent", report.intent
    yield "Corrected to", report.corrected_intent
    if report.intent or report.corrected_intent or report.drift is not None:
        yield "Drift", "not measured" if report.drift is None else f"{report.drift:.2f} at last"
    if verdict := report.verdict:
        reason = f": {verdict.reason}" if verdict.reason else ""
        yield "Verdict", f"{verdict.state} at {moment(verdict.time)}{reason}"
    used, limits = report.budget, report.limits
    if report.since_resume:
        yield "Used", _used(used, None, count(used.hops, "hop"))
        yield "Since resume", _used(report.since_resume, limits)
    else:
        yield "Used", _used(used, limits, f"{used.hops:,} of {limits.max_hops:,} hops")
    if stopped := report.duplicates.broker + report.duplicates.inbox:
        layers = (
            f"{report.duplicates.broker:,} by the broker, {report.duplicates.inbox:,} by the inbox"
        )
        yield "Duplicates", f"{stopped:,} stopped: {layers}"
    yield "Trace id", report.trace_id
    yield "Trace", report.trace_url


def _pending(pending: Pending) -> str:
    what = f"{count(pending.count, 'message')} on {pending.subject}"
    until = f" until {moment(pending.due)}" if pending.due else ""
    return f"{what} {_CAUSES[pending.cause].format(pending.agent)}{until}"


def _used(used: Budget, limits: LoopLimits | None, *hops: str) -> str:
    """Without `limits`, only the amounts."""
    parts = [count(used.messages, "handling"), *hops]
    if limits is None:
        limits = LoopLimits()
    elif used.reentries:
        parts.append(f"{used.reentries:,} of {limits.max_reentries:,} re-entries")
    if limits.max_tokens:
        parts.append(f"{used.tokens:,} of {limits.max_tokens:,} tokens")
    elif used.tokens:
        parts.append(count(used.tokens, "token"))
    if limits.max_cost:
        parts.append(f"cost {amount(used.cost)} of {amount(limits.max_cost)}")
    elif used.cost:
        parts.append(f"cost {amount(used.cost)}")
    return ", ".join(parts)
