"""What the ledger has yet to do, and when it falls due."""

import math
from typing import NamedTuple

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction

from . import schedules, waits
from .events import wake

Handlers = dict[tuple[str, str], int | None]
"""Keyed by an agent's name and a handler's pattern. A schedule has its `concurrency` as value."""


class Due(NamedTuple):
    now: float
    work: dict[tuple[str, str], float]
    """For each handler that has ready messages, when the first is due."""
    outbox: float
    """When the first row that nobody is sending is due, or infinity."""
    workers: list[Row]
    paused: dict[str, float]
    """The agents that are paused, each with the time since when."""


class Pending(NamedTuple):
    claimed: bool
    """A worker has claimed a message of these handlers, other than a parked sub-task's caller."""
    due_in: float
    """The seconds until anything else is due, or infinity."""


def due(tx: Transaction, handlers: Handlers) -> Due:
    outbox, workers = tx.send("next_outbox"), tx.send("running_workers")
    paused, work = tx.send("paused_agents"), _next_work(tx, handlers)
    [(unsent, staged)] = outbox()
    first = tx.now if staged else math.inf if unsent is None else unsent
    return Due(tx.now, work, first, workers(), dict(paused()))


def pending(tx: Transaction, handlers: Handlers) -> Pending:
    [(claimed, sending, unsent)] = tx.batch("next_due", list(handlers) or [("", "")], now=tx.now)
    if claimed:
        [(claimed,)] = tx.batch("any_claim_not_resting", list(handlers))
    times = list(_next_work(tx, handlers).values())
    times += [tx.now] if sending else [] if unsent is None else [unsent]
    times += [tx.now + left for left in waits.next_parked(tx, _agents(handlers)).values()]
    times += filter(None, [tx.value("next_unparked_wait")])
    times = [at for at in times if at < waits.FOREVER / 2]
    return Pending(bool(claimed), min(times, default=math.inf) - tx.now)


def _next_work(tx: Transaction, handlers: Handlers) -> dict[tuple[str, str], float]:
    work = {}
    for agent, handler, at in tx.batch("next_work", list(handlers)):
        if not (limit := handlers[agent, handler]):
            work[agent, handler] = at
        elif runs := schedules.startable(tx, agent, handler, limit):
            work[agent, handler] = runs[0][1]
    return work


def _agents(handlers: Handlers) -> list[str]:
    return list({agent for agent, _ in handlers})


def hasten(tx: Transaction, seconds: float) -> None:
    """Bring every due time nearer. This is how time passes in the test kit."""
    tx.run("hasten_work", seconds=seconds)
    tx.run("hasten_ranks", seconds=seconds)
    tx.run("hasten_limit_pauses", seconds=seconds)
    tx.run("hasten_outbox", seconds=seconds)
    tx.run("hasten_stalls", seconds=seconds)
    tx.run("hasten_waits", seconds=seconds)
    waits.wake_due(tx, [agent for (agent,) in tx.run("parked_agents")])
    wake(tx)


def unfinished(tx: Transaction) -> tuple[list[Row], list[Row]]:
    """The largest groups of unfinished messages, and the subject that was handled most."""
    return tx.run("unfinished_by_subject"), tx.run("busiest_subject")
