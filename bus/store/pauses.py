"""Agents that an operator has paused, and limits whose provider has asked for a pause."""

from fiamme.bus.ledger.transaction import Transaction

from . import processes
from .events import wake


def pause_agent(tx: Transaction, name: str) -> float:
    """Returns since when it is paused."""
    return float(tx.value("pause", kind="agent", name=name, now=tx.now, until=None))


def unpause_agent(tx: Transaction, name: str) -> bool:
    wake(tx)
    return bool(tx.run("unpause_agent", name=name))


def paused_agents(tx: Transaction) -> dict[str, float]:
    return dict(tx.run("paused_agents"))


def acknowledge(tx: Transaction, since: float) -> None:
    """This worker starts no message of an agent that was paused by then."""
    tx.defer(_acknowledge, [since])  # last, because the heartbeat needs the same row


def _acknowledge(tx: Transaction, times: list[float]) -> None:
    tx.run("acknowledge_pauses", owner=tx.owner, since=max(times))


def is_acknowledged(tx: Transaction, since: float) -> bool:
    unaware = tx.run("workers_unaware_of_pause", now=tx.now, since=since)
    return all(processes.is_dead(machine, pid) for machine, pid in unaware)


def pause_limit(tx: Transaction, name: str, seconds: float) -> None:
    tx.run("pause", kind="limit", name=name, now=tx.now, until=tx.now + seconds)
