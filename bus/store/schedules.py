"""Each schedule's last tick."""

from fiamme.bus.ledger.transaction import Transaction


def last_tick(tx: Transaction, agent: str, name: str) -> float | None:
    tick: float | None = tx.value("last_tick", agent=agent, name=name)
    return tick


def record_tick(tx: Transaction, agent: str, name: str, tick: float) -> None:
    tx.run("record_tick", agent=agent, name=name, tick=tick)
