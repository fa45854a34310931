"""`fiamme outputs`: what agents did to the outside world."""

import contextlib
import json
import time
from datetime import date, datetime, timedelta
from functools import partial
from typing import Annotated

import typer

from fiamme.bus.config import load_project
from fiamme.bus.reports.outputs import Output, outputs
from fiamme.bus.store.decisions import check_prefix
from fiamme.cli.actions.project import check_other_ledgers, newest, read_ledgers
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import Line, print_json, say, table
from fiamme.cli.render.words import moment, short
from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.calendar.periods import period_at, time_zone
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.text import one_line


def command(
    session: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this session. A prefix is enough.")
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Only effects with this name.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only effects with this key.")
    ] = None,
    day: Annotated[
        str | None,
        typer.Option("--date", metavar="DAY", help="On this day: 2026-12-25, today or yesterday."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="From a day, a date and time, or a while ago, as in 2h."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="List at most N.")] = 1000,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """List effects and their results, newest first. It needs no broker.

    A day follows the settings `timezone` and `day_starts`, as it does for --period day.
    """
    if day is not None and since is not None:
        raise UsageError("give --date or --since, not both")
    project = load_project(url, ledger, config)
    prefix = None if session is None else check_prefix(session)
    start, end = (None, None) if day is None else _day(day, project.settings)
    if since is not None:
        start = _since(since, project.settings)
    wanted = partial(outputs, session=prefix, agent=agent, name=name, key=key)
    found = read_ledgers(project, lambda tx: wanted(tx, limit=limit + 1, since=start, until=end))
    check_other_ledgers(project, found=bool(found))
    found = newest(found, lambda one: one.started, limit)
    if as_json:
        print_json(found)
    elif found:
        heading = "TIME", "AGENT", "EFFECT", "KEY", "SESSION", "STATE", "RESULT"
        say(*table(heading, map(_row, found)))
        if any(output.state == "unknown" for output in found):
            say(
                "",
                "unknown: it may or may not have happened. "
                "If a message waits on it, `fiamme incidents` has it.",
            )
    else:
        say("No outputs. They are what ctx.effect and `fiamme once` record.")


def _row(output: Output) -> list[Line | str]:
    result = "" if output.result is None else json.dumps(output.result, ensure_ascii=False)
    return [
        moment(output.started),
        output.agent,
        output.name,
        one_line(output.key or "-", 60) + (f" of {output.tenant}" if output.tenant else ""),
        short(output.session or "-"),
        Line(output.state, "red" if output.state == "unknown" else "plain"),
        one_line(result, 100),
    ]


def _day(text: str, settings: Settings) -> tuple[float, float]:
    zone, starts = time_zone(settings.timezone), settings.day_starts
    today = date.fromisoformat(period_at("day", time.time(), settings.timezone, starts).label)
    named = {"today": today, "yesterday": today - timedelta(days=1)}
    try:
        day = named.get(text.lower()) or date.fromisoformat(text)
        start, end = (datetime.combine(day + timedelta(days=n), starts, zone) for n in (0, 1))
    except (ValueError, OverflowError):
        raise UsageError(
            f"{quoted(text)} is not a day; write it as {today}, or today, or yesterday"
        ) from None
    return start.timestamp(), end.timestamp()


def _since(text: str, settings: Settings) -> float:
    with contextlib.suppress(UsageError):
        return _day(text, settings)[0]
    with contextlib.suppress(UsageError):
        return time.time() - parse_duration(text)
    try:
        when = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(
            f"--since {quoted(text)} is not a time; write 2h, today, 2026-12-25 or 2026-12-25T06:00"
        ) from None
    return when.replace(tzinfo=when.tzinfo or time_zone(settings.timezone)).timestamp()
