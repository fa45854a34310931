"""The tables of `fiamme status` for what waits and what was spent."""

from collections.abc import Iterator
from itertools import groupby

from fiamme.bus.reports.flow import Waiting, totals
from fiamme.bus.reports.status import Status

from .terminal import Line, table
from .words import amount, count, moment, span

MOST_ROWS = 10


def flow_tables(status: Status) -> Iterator[Line | str]:
    if status.waiting_for:
        rows = []
        for cause, same in groupby(status.waiting_for, lambda each: each.cause):
            rows += _first([_row(each, status.time) for each in same], f"for a {cause}")
        yield ""
        yield from table(("WAITING FOR", "AGENT", "QUEUE", "LONGEST", ""), rows)
    if spent := status.spent_today:
        by_agent, by_tenant = totals(spent, lambda s: s.agent), totals(spent, lambda s: s.tenant)
        rows = [_spent("agent", *row) for row in by_agent]
        rows += _first([_spent("tenant", *row) for row in by_tenant], "tenants")
        yield ""
        yield from table(("SPENT TODAY", "TOKENS", "COST"), rows)


def _first(rows: list[list[str]], what: str) -> list[list[str]]:
    if len(rows) <= MOST_ROWS:
        return rows
    note = f"… and {len(rows) - MOST_ROWS:,} more {what} (--json has all)"
    return [*rows[:MOST_ROWS], [note, *[""] * (len(rows[0]) - 1)]]


def _spent(kind: str, name: str, tokens: int, cost: float) -> list[str]:
    return [f"{kind} {name}", f"{tokens:,}", amount(cost)]


def _row(each: Waiting, now: float) -> list[str]:
    note = f"until {moment(each.until)}" if each.until else ""
    match each.cause:
        case "limit":
            what = f"limit {each.limit}"
        case "turn":
            what = f"turn of {each.tenant}"
        case "pause":
            what, note = "pause", f"until `fiamme unpause {each.agent}`"
        case _ if each.tenant:
            what = f"budget of {each.tenant}"
        case _ if each.unit == "step":
            what, note = "budget", "until other steps end"
        case _:
            what, note = "budget of a session", "see `fiamme incidents`"
    longest = span(now - each.since) if each.since else ""
    return [what, each.agent, count(each.count, each.unit), longest, note]
