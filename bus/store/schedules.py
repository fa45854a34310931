"""Each schedule's last tick, which of its runs may start, and when they become overdue."""

from collections.abc import Mapping

from msgspec.structs import replace

from fiamme.bus.ledger.transaction import Transaction

from . import sessions, stalls, work
from .stalls import Stall
from .work import Claim, Work

TICK_SUBJECTS = "fiamme.ticks."


def last_tick(tx: Transaction, agent: str, name: str) -> float | None:
    """Locks the schedule, so that one replica at a time acts on the answer."""
    tx.lock("schedule", f"{agent} {name}")
    tick: float | None = tx.value("last_tick", agent=agent, name=name)
    return tick


def record_tick(tx: Transaction, agent: str, name: str, tick: float) -> None:
    tx.run("record_tick", agent=agent, name=name, tick=tick)


def history_starts(tx: Transaction) -> float:
    started: float | None = tx.value("first_worker_start", owner=tx.owner)
    return started or 0.0


def name_functions(tx: Transaction, agent: str, names: Mapping[str, str]) -> None:
    """`names` is by handler pattern."""
    tx.batch("name_schedule_functions", list(names.items()), agent=agent)


def function_names(tx: Transaction, agent: str) -> dict[str, str]:
    return dict(tx.run("schedule_functions", agent=agent))


def startable(tx: Transaction, agent: str, handler: str, limit: int) -> list[tuple[int, float]]:
    """The number and due time of each run that may start without passing `limit` runs at once.

    A run that waits for its next attempt keeps its place. A held one does not.
    """
    where = {"agent": agent, "handler": handler}
    first = tx.run("unfinished_runs", **where, limit=limit)
    room = max(0, limit - tx.value("claimed_runs", **where))
    ready = [(seq, due) for seq, state, due in first if state == "ready"]
    return sorted(ready, key=lambda run: run[1])[:room]


def take_due(tx: Transaction, agent: str, handler: str, count: int, limit: int) -> list[Claim]:
    tx.lock("runs", f"{agent} {handler}")
    due = [(seq,) for seq, at in startable(tx, agent, handler, limit) if at <= tx.now]
    claims = work.claim(tx, due[:count])
    sessions.refresh(tx, [claim.envelope for claim in claims], fresh=False)
    return claims


def is_full(tx: Transaction, agent: str, handler: str, limit: int) -> bool:
    return len(tx.run("unfinished_runs", agent=agent, handler=handler, limit=limit)) == limit


def unfinished_run(tx: Transaction, agent: str, id: str) -> Work | None:
    seq = tx.value("unfinished_run", agent=agent, id=id)
    return None if seq is None else work.load(tx, seq)


def await_tick(tx: Transaction, stall: Stall, within: float, tick: float) -> None:
    """Make the next tick overdue even if no worker is there to start it."""
    stalls.expect(tx, replace(stall, item=stall.topic, session=None), within, since=tick)


def await_run(tx: Transaction, stall: Stall, within: float, tick: float) -> None:
    """The run takes over the awaited tick's deadline, which is earlier if ticks were missed."""
    run = {"item": stall.item, "handling": stall.handling, "session": stall.session}
    tx.run("adopt_awaited_tick", agent=stall.agent, topic=stall.topic, **run)
    stalls.expect(tx, stall, within, since=tick)
    if tx.value("overdue_at", agent=stall.agent, item=stall.item) <= tx.now:
        stalls.announce(tx, stall.key)


def stop_awaiting_tick(tx: Transaction, agent: str, handler: str) -> None:
    stalls.end(tx, [("overdue", agent, handler)])


def set_within(tx: Transaction, agent: str, within: Mapping[str, float]) -> None:
    """Follow a deploy that changed or removed `within`, which is by handler pattern."""
    stalls.keep_only(tx, "overdue", agent, set(within))
    for topic, seconds in within.items():
        tx.run("set_within", agent=agent, topic=topic, seconds=seconds)
