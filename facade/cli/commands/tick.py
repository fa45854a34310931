"""`fiamme tick`: start a schedule's tick by hand."""

import asyncio
from datetime import datetime
from functools import partial
from typing import Annotated

import msgspec
import typer

from fiamme.agents.worker.schedules import tick_message
from fiamme.bus.config import load_project
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.reports.schedules import Definition, definitions
from fiamme.bus.store import claims, schedules
from fiamme.cli.actions.project import ledger_of, open_ledger
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import Line, print_json, say
from fiamme.protocols.calendar.periods import time_zone
from fiamme.protocols.calendar.ticks import Cron
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted
from fiamme.protocols.settings.rules import Rule


class Started(msgspec.Struct, kw_only=True):
    agent: str
    function: str
    tick: float
    session: str
    duplicate: bool


def command(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The agent's name.")],
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="A tick, such as 2026-03-01T02:30. Default: the latest."),
    ] = None,
    schedule: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Its function or its cron, if the agent has several."),
    ] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Start a schedule's tick by hand. One that has run is a duplicate, which is not an error."""
    project = load_project(url, ledger, config)
    if not (location := ledger_of(project)):
        raise UsageError("there is no ledger here; run the agent once, or give --ledger")

    async def start() -> tuple[Started, str]:
        rule = project.settings.rules.default
        async with open_ledger(location, project.settings.namespace) as opened:
            return await opened.write(partial(_start, agent=agent, name=schedule, at=at, rule=rule))

    started, when = asyncio.run(start())
    what = f"the tick of {agent}.{started.function} at {when}"
    if as_json:
        print_json(started)
    elif started.duplicate:
        say(Line("Duplicate", "yellow") + f", not run again: {what} is session {started.session}")
    else:
        say(Line("Queued", "green") + f" {what} as session {started.session}")


def _start(
    tx: Transaction, agent: str, name: str | None, at: str | None, rule: Rule
) -> tuple[Started, str]:
    schedule = _choose(definitions(tx), agent, name)
    cron, last = (
        Cron(schedule.cron, schedule.timezone),
        schedules.last_tick(tx, agent, schedule.name),
    )
    tick = cron.before(tx.now) if at is None else _tick_at(cron, at)
    message, when = tick_message(agent, schedule, rule, tick, tx.now), cron.local(tick).isoformat()
    id = message.envelope.id
    states = [row[4] for row in tx.batch("known_messages", [(id, agent)])]
    forgotten = not states and tick <= (tx.value("horizon", agent=agent, rule=rule.name) or 0)
    if forgotten and tick != last:
        raise UsageError(
            f"the inbox has forgotten whether the tick at {when} ran, since that is past its "
            "retention; publish the work as a task instead"
        )
    duplicate = forgotten or states not in ([], ["skipped"])
    if not forgotten:
        claims.receive(tx, [[message]])
    return Started(
        agent=agent, function=schedule.function, tick=tick, session=id, duplicate=duplicate
    ), when


def _choose(defined: dict[str, list[Definition]], agent: str, name: str | None) -> Definition:
    if not (own := defined.get(agent)):
        raise UsageError(
            f"this ledger knows no schedule of {quoted(agent)}; `fiamme status` lists them, "
            "once their agent has run"
        )
    chosen = [each for each in own if name in (None, each.function, each.cron)]
    if len(chosen) != 1:
        names = ", ".join(f'{each.function} ("{each.cron}")' for each in own)
        raise UsageError(f"give --schedule the function or the cron of one of these: {names}")
    return chosen[0]


def _tick_at(cron: Cron, text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or not 2000 <= moment.year < 3000:
        raise UsageError(
            f"--at {quoted(text)} is not a time from 2000 to 2999; write it as 2026-03-01T02:30"
        )
    tick = moment.replace(tzinfo=moment.tzinfo or time_zone(cron.timezone)).timestamp()
    if not cron.is_tick(tick):
        nearest = (cron.local(each).isoformat() for each in (cron.before(tick), cron.after(tick)))
        raise UsageError(
            f'"{cron.expression}" has no tick at {cron.local(tick).isoformat()}; '
            f"the nearest are {' and '.join(nearest)}"
        )
    return tick
