"""`fiamme trace`: one session, as a tree of who sent what to whom."""

import asyncio
from collections.abc import Iterator
from typing import Annotated

import typer

from fiamme.bus.config import Project, load_project
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.reports.session import SessionReport, session_report
from fiamme.bus.reports.waiting import waiting_session
from fiamme.bus.store import decisions, incidents
from fiamme.cli.common import ConfigOption, JsonOption, LedgerOption, UrlOption, print_json
from fiamme.cli.reading import view_of
from fiamme.cli.render.terminal import Line, say, table, warn
from fiamme.cli.render.tree import STYLES, tree
from fiamme.cli.render.words import count, moment, repeated_options, short, span
from fiamme.protocols.errors import UsageError


def command(
    id: Annotated[
        str, typer.Argument(metavar="SESSION", help="A session or an incident. A prefix will do.")
    ],
    everything: Annotated[
        bool, typer.Option("--all", help="Do not fold long runs of like messages.")
    ] = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Show a session: who sent what to whom, when, and what came of it."""
    prefix = decisions.check_prefix(id)
    report = asyncio.run(_read(load_project(url, ledger, config), prefix))
    if as_json:
        print_json(report)
    else:
        say(*describe(report, fold=not everything, options=repeated_options(url, ledger, config)))


async def _read(project: Project, prefix: str) -> SessionReport:
    def in_ledger(tx: Transaction) -> SessionReport | None:
        if not (target := decisions.find(tx, prefix)):
            return None
        session = target.id if target.kind == "session" else incidents.load(tx, target.id).session
        if not session:
            raise UsageError(f"this incident has no session; see `fiamme incidents {prefix}`")
        return session_report(tx, session, project.settings)

    async with view_of(project) as view:
        report = await view.ledger.read(in_ledger) if view.ledger else None
        if not report and view.broker:
            report = await waiting_session(view.broker, prefix, project.settings)
    if not report:
        raise view.unreachable or UsageError(
            f"no session or incident starts with {prefix}; `fiamme publish` prints the session, "
            "and it is forgotten after its retention"
        )
    if view.unreachable:
        warn(f"this is only what the ledger has recorded: {view.unreachable}")
    return report


def describe(
    report: SessionReport, *, fold: bool = True, options: str = ""
) -> Iterator[Line | str]:
    """`options` are added to the commands that it suggests."""
    state = Line(report.state, STYLES.get(report.state, "plain"))
    if report.finished and report.started:
        state += f"{' in' if report.state == 'done' else ' after'} "
        state += span(report.finished - report.started)
    yield "Session " + Line(report.session, "bold") + "  " + state
    yield from table((), _facts(report))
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


def _facts(report: SessionReport) -> Iterator[tuple[str, str]]:
    if report.started:
        yield "Started", moment(report.started)
    if report.key:
        yield "Key", report.key
    if report.intent:
        yield "Intent", report.intent
    if report.corrected_intent:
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
    if report.trace_url:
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
