"""`fiamme status`: agents, backlog, outbox, incidents and duplicates."""

import asyncio
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import typer

from fiamme.bus.config import Project, load_project
from fiamme.bus.reports.schedules import ScheduleStatus
from fiamme.bus.reports.status import AgentStatus, Status, other_ledgers, status_report
from fiamme.bus.store import stalls
from fiamme.cli.actions.project import open_connections
from fiamme.cli.options import ConfigOption, HttpOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.flow import flow_tables
from fiamme.cli.render.terminal import Line, Style, complain, print_json, say, table
from fiamme.cli.render.words import count, span
from fiamme.protocols.calendar.periods import time_zone
from fiamme.protocols.errors import UsageError

_STYLES: dict[str, Style] = {"live": "green", "stuck": "red", "silent": "red"}


def command(
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if there is a problem.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Count unattended and overdue work as problems.")
    ] = False,
    http: HttpOption = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Show agents, backlog, outbox, incidents and the duplicates that were stopped.

    These are the problems that fail --check: a silent or stuck agent; a backlog that nears or has
    passed its retention; an outbox that running agents have not sent for a minute; no ledger to
    check, or one that none of the agents uses. A broker that cannot be reached fails even without
    --check. Open incidents do not count, nor does an agent that was stopped on purpose.

    --strict adds unattended and overdue work. It sees an overdue tick even if no agent runs.

    --http keeps running, and gives Prometheus these figures, also while no agent runs.
    """
    project = load_project(url, ledger, config)
    if http is not None:
        if check or as_json:
            raise UsageError("--http keeps running, so it does not go with --check or --json")
        from fiamme.cli.actions.monitor import serve

        return serve(project, http)
    status, unreachable = asyncio.run(_read(project, strict))
    if check and not status.ledger:
        status.problems.append("there is no ledger here to check; run an agent, or give --ledger")
    if as_json:
        status.problems += [unreachable] if unreachable else []
        print_json(status)
    elif status.broker or status.ledger or status.problems:
        say(*_lines(status, unreachable))
    elif not unreachable:
        say("Nothing has been published or run here yet. Start with `fiamme run` or `fiamme demo`.")
    if unreachable:
        complain(unreachable)
    if unreachable or (check and status.problems):
        raise typer.Exit(1)


async def _read(project: Project, strict: bool) -> tuple[Status, str | None]:
    async with open_connections(project) as opened:
        status = await status_report(opened.broker, opened.ledger)
        if strict and opened.ledger:
            status.problems += await opened.ledger.read(stalls.problems)
        return status, str(opened.unreachable) if opened.unreachable else None


def _lines(status: Status, unreachable: str | None) -> Iterator[Line | str]:
    if status.agents:
        heading = "AGENT", "STATE", "RUNNING", "WAITING", "DELAYED", "HELD", "PARKED", "SUBJECTS"
        yield from table(heading, map(_agent_row, status.agents))
    else:
        yield "No agent has run yet."
    if replicas := list(_replica_rows(status)):
        yield ""
        yield from table(("REPLICA OF", "STATE", "PROCESS", "HEARD", "DOING"), replicas)
    if status.schedules:
        yield ""
        titles = "SCHEDULE", "CRON", "LAST TICK", "NEXT TICK", ""
        yield from table(titles, (_schedule_row(s, status.time) for s in status.schedules))
    yield from flow_tables(status)
    yield ""
    yield from table((), _totals(status, unreachable))
    if status.problems:
        yield ""
        yield from (Line("problem: ", "red") + problem for problem in status.problems)


def _agent_row(agent: AgentStatus) -> list[Line | str]:
    waiting = agent.waiting + (agent.in_broker or 0)
    counts = agent.running, waiting, agent.delayed, agent.held, agent.parked
    state = Line(agent.state, _STYLES.get(agent.state, "dim"))
    if agent.paused:
        paused = Line("paused", "yellow")
        state = paused if agent.state == "live" else state + ", " + paused
    return [agent.name, state, *(f"{number:,}" for number in counts), ", ".join(agent.patterns)]


def _schedule_row(schedule: ScheduleStatus, now: float) -> list[Line | str]:
    zone = time_zone(schedule.timezone)
    last, upcoming = (
        f"{datetime.fromtimestamp(tick, zone):%Y-%m-%d %H:%M:%S %Z}" if tick else "none yet"
        for tick in (schedule.last_tick, schedule.next_tick)
    )
    late = "not started" if schedule.next_tick < now - 1 else ""
    note = Line("overdue", "red") if schedule.overdue else late
    return [f"{schedule.agent}.{schedule.function}", schedule.cron, last, upcoming, note]


def _replica_rows(status: Status) -> Iterator[list[Line | str]]:
    for agent in status.agents:
        for replica in agent.replicas:
            if replica.state in ("stopped", "replaced"):
                continue
            doing = "idle" if replica.state == "live" else ""
            if replica.busy_since:
                longest = span(status.time - replica.busy_since)
                doing = f"{count(replica.running, 'handler')}, the longest for {longest}"
            state = Line(replica.state, _STYLES[replica.state])
            heard = f"{span(status.time - replica.seen)} ago"
            yield [agent.name, state, f"{replica.pid} on {replica.host}", heard, doing]


def _totals(status: Status, unreachable: str | None) -> Iterator[tuple[str, Line | str]]:
    in_ledger = f"{sum(agent.waiting for agent in status.agents):,} in the ledger"
    if status.broker:
        backlog = f"{sum(each.waiting for each in status.backlog):,} in the broker"
        if oldest := max((each.oldest_age or 0 for each in status.backlog), default=0):
            backlog += f" (the oldest for {span(oldest)})"
        yield "Backlog", f"{backlog}, {in_ledger}"
    else:
        yield "Backlog", in_ledger

    outbox = status.outbox
    unsent = f"{outbox.unsent:,} unsent"
    if outbox.oldest_age is not None:
        unsent += f" (the oldest for {span(outbox.oldest_age)})"
    yield "Outbox", f"{unsent}, {outbox.delayed:,} delayed"

    incidents = status.incidents
    found = Line(f"{incidents.open:,} open", "red" if incidents.open else "plain")
    if incidents.open:
        found += f" ({', '.join(f'{n:,} {kind}' for kind, n in incidents.by_kind.items())})"
    if incidents.observed:
        found += f", {incidents.observed:,} observed"
    yield (
        "Incidents",
        found + ("; see `fiamme incidents`" * bool(incidents.open or incidents.observed)),
    )

    stopped = status.duplicates
    yield "Duplicates", f"{stopped.broker:,} stopped by the broker, {stopped.inbox:,} by the inbox"

    if broker := status.broker:
        stored = count(broker.messages, "message")
        yield "Broker", f"{broker.url} (nats-server {broker.version}), {stored} stored"
    else:
        yield "Broker", Line("unreachable", "red") if unreachable else "not used yet"
    if ledger := status.ledger:
        kind = f"SQLite {ledger.sqlite_version}" if ledger.sqlite_version else "PostgreSQL"
        yield "Ledger", f"{ledger.location} ({kind})"
    else:
        yield "Ledger", "none here yet"
    if others := other_ledgers(status.agents):
        yield "Elsewhere", others
