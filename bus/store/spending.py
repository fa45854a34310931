"""What each agent and tenant has spent in a period."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fiamme.bus.ledger.transaction import Transaction


class Spent(NamedTuple):
    period: str
    tenant: str
    agent: str
    tokens: int
    cost: float


def add(tx: Transaction, amounts: list[Spent]) -> None:
    totals: defaultdict[tuple[str, str, str], tuple[int, float]] = defaultdict(lambda: (0, 0.0))
    for period, tenant, agent, tokens, cost in amounts:
        before = totals[period, tenant, agent]
        totals[period, tenant, agent] = before[0] + tokens, before[1] + cost
    tx.batch("add_spending", sorted((*key, *total) for key, total in totals.items()), now=tx.now)


def of_tenants(tx: Transaction, keys: Iterable[tuple[str, str]]) -> dict[tuple[str, str], float]:
    """The cost since the latest resume, by period and tenant."""
    return {(period, name): cost for period, name, cost in tx.batch("tenant_spending", list(keys))}


def expired_incidents(tx: Transaction) -> list[str]:
    """The incidents of tenants' budgets whose period has ended."""
    return [id for (id,) in tx.run("expired_incidents", now=tx.now)]
