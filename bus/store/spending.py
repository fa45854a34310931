"""What each agent and tenant has spent in a period."""

from collections.abc import Iterable
from typing import NamedTuple

from fiamme.bus.ledger.transaction import Transaction


class Spent(NamedTuple):
    period: str
    tenant: str
    agent: str
    tokens: int
    cost: float
    day_ends: float | None = None
    """None unless the period is a day."""


def add(tx: Transaction, amounts: list[Spent]) -> None:
    totals: dict[tuple[str, str, str], Spent] = {}
    for each in amounts:
        if before := totals.get(each[:3]):
            each = each._replace(tokens=before.tokens + each.tokens, cost=before.cost + each.cost)
        totals[each[:3]] = each
    tx.batch("add_spending", [tuple(totals[key]) for key in sorted(totals)], now=tx.now)


def of_tenants(tx: Transaction, keys: Iterable[tuple[str, str]]) -> dict[tuple[str, str], float]:
    """The cost since the latest resume, by period and tenant."""
    return {(period, name): cost for period, name, cost in tx.batch("tenant_spending", list(keys))}


def expired_incidents(tx: Transaction) -> list[str]:
    """The incidents of tenants' budgets whose period has ended."""
    return [id for (id,) in tx.run("expired_incidents", now=tx.now)]
