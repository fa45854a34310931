"""Each agent's schedules as its latest start had them, for commands that do not load its code."""

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.calendar.ticks import Cron


class Definition(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """What the ids of its ticks are made from."""
    pattern: str
    function: str
    cron: str
    timezone: str
    intent: str | None = None


class ScheduleStatus(msgspec.Struct, kw_only=True):
    agent: str
    function: str
    cron: str
    timezone: str
    last_tick: float | None
    """The latest that a worker has dealt with."""
    next_tick: float
    """The one after that. It is in the past if no worker has been there to start it."""
    overdue: bool


def define(tx: Transaction, agent: str, schedules: list[Definition]) -> None:
    name = f"schedules {agent}"
    if schedules or tx.value("read_meta", name=name):
        tx.run("write_meta", name=name, value=msgspec.json.encode(schedules).decode())


def definitions(tx: Transaction) -> dict[str, list[Definition]]:
    """By agent."""
    rows = tx.run("schedule_definitions")
    return {agent: msgspec.json.decode(text, type=list[Definition]) for agent, text in rows}


def schedule_statuses(tx: Transaction) -> list[ScheduleStatus]:
    if not (defined := definitions(tx)):
        return []
    marks = {(agent, name): tick for agent, name, tick in tx.run("last_ticks")}
    overdue, found = set(tx.run("overdue_schedules", now=tx.now)), []
    for agent, schedules in defined.items():
        for each in schedules:
            # Until the first tick, the mark is the time of the schedule's first start.
            cron, mark = Cron(each.cron, each.timezone), marks.get((agent, each.name), tx.now)
            status = ScheduleStatus(
                agent=agent,
                function=each.function,
                cron=each.cron,
                timezone=each.timezone,
                last_tick=mark if cron.is_tick(mark) else None,
                next_tick=cron.after(mark),
                overdue=(agent, each.pattern) in overdue,
            )
            found.append(status)
    return found
