"""A session as text: its summary, its tree and its incidents."""

from collections.abc import Iterator

from fiamme.bus.reports.session import SessionReport

from .terminal import Line, table
from .tree import STYLES, tree
from .words import count, moment, short, span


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
        if incident.closed is None:
            line += f": see `fiamme incidents {short(incident.id)}{options}`"
        yield line


def _facts(report: SessionReport) -> Iterator[tuple[str, str | None]]:
    """A fact with no value is not shown."""
    yield "Started", moment(report.started) if report.started else None
    yield "Key", report.key
    yield "Intent", report.intent
    yield "Corrected to", report.corrected_intent
    if report.intent or report.corrected_intent or report.drift is not None:
        yield "Drift", "not measured" if report.drift is None else f"{report.drift:.2f} at last"
    if verdict := report.verdict:
        reason = f": {verdict.reason}" if verdict.reason else ""
        yield "Verdict", f"{verdict.state} at {moment(verdict.time)}{reason}"
    yield "Used", _used(report)
    if stopped := report.duplicates.broker + report.duplicates.inbox:
        layers = (
            f"{report.duplicates.broker:,} by the broker, {report.duplicates.inbox:,} by the inbox"
        )
        yield "Duplicates", f"{stopped:,} stopped: {layers}"
    yield "Trace id", report.trace_id
    yield "Trace", report.trace_url


def _used(report: SessionReport) -> str:
    budget, limits = report.budget, report.limits
    parts = [count(budget.messages, "handling"), f"{budget.hops:,} of {limits.max_hops:,} hops"]
    if budget.reentries:
        parts.append(f"{budget.reentries:,} of {limits.max_reentries:,} re-entries")
    if limits.max_tokens:
        parts.append(f"{budget.tokens:,} of {limits.max_tokens:,} tokens")
    elif budget.tokens:
        parts.append(count(budget.tokens, "token"))
    if budget.cost or limits.max_cost:
        parts.append(
            f"cost {budget.cost:g}" + (f" of {limits.max_cost:g}" if limits.max_cost else "")
        )
    return ", ".join(parts)
