"""`fiamme trace`: one session, as a tree of who sent what to whom."""

import asyncio
from typing import Annotated

import typer

from fiamme.bus.config import Project, load_project
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.reports.session import SessionReport, session_report
from fiamme.bus.reports.subscribers import Subscribers, subscribers
from fiamme.bus.reports.waiting import waiting_session
from fiamme.bus.store import decisions, incidents
from fiamme.cli.actions.project import open_connections
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.session import describe_session
from fiamme.cli.render.terminal import print_json, say, warn
from fiamme.cli.render.words import repeated_options
from fiamme.protocols.errors import UsageError


def command(
    id: Annotated[
        str, typer.Argument(metavar="SESSION", help="A session or an incident. A prefix is enough.")
    ],
    everything: Annotated[
        bool, typer.Option("--all", help="Do not collapse long runs of similar messages.")
    ] = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Show a session: who sent what to whom, when, and with what result."""
    prefix = decisions.check_prefix(id)
    report = asyncio.run(_read(load_project(url, ledger, config), prefix))
    if as_json:
        print_json(report)
    else:
        options = repeated_options(url, ledger, config)
        say(*describe_session(report, fold=not everything, options=options))


async def _read(project: Project, prefix: str) -> SessionReport:
    def in_ledger(tx: Transaction, known: Subscribers | None) -> SessionReport | None:
        if not (target := decisions.find(tx, prefix)):
            return None
        session = target.id if target.kind == "session" else incidents.load(tx, target.id).session
        if not session:
            raise UsageError(f"this incident has no session; see `fiamme incidents {prefix}`")
        return session_report(tx, session, project.settings, known)

    async with open_connections(project) as opened:
        report = None
        if opened.ledger:
            known = await subscribers(opened.broker, opened.ledger.id) if opened.broker else None
            report = await opened.ledger.read(lambda tx: in_ledger(tx, known))
        if not report and opened.broker:
            report = await waiting_session(opened.broker, prefix, project.settings)
    if not report:
        raise opened.unreachable or UsageError(
            f"no session or incident starts with {prefix}; `fiamme publish` prints the session, "
            "and it is forgotten after its retention"
        )
    if opened.unreachable:
        warn(f"this is only what the ledger has recorded: {opened.unreachable}")
    return report
