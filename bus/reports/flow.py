"""What waits for a limit, a turn, a budget or a pause, and what has been spent today."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from fiamme.bus.ledger.transaction import Transaction

Cause = Literal["limit", "turn", "budget", "pause"]


class Waiting(Struct, kw_only=True):
    """One agent's work that waits for the same thing."""

    cause: Cause
    agent: str
    limit: str | None = None
    tenant: str | None = None
    """Whose turn or budget it is. None for a session's budget."""
    unit: Literal["step", "message"] = "message"
    count: int
    since: float | None = None
    until: float | None = None
    """When a provider's pause ends, or the period of a tenant's budget."""


class Spending(Struct, kw_only=True):
    agent: str
    tenant: str | None
    tokens: int
    cost: float


def waiting(tx: Transaction) -> list[Waiting]:
    """For each cause, the longest queue comes first. A pause is counted with its agent."""
    found = [
        Waiting(cause="limit", agent=agent, limit=name, unit="step", count=n, since=at, until=until)
        for agent, name, n, at, until in tx.run("steps_under_limits", now=tx.now)
    ]
    found += [
        Waiting(cause="budget", agent=agent, unit="step", count=n, since=at)
        for agent, n, at in tx.run("steps_short_of_budget")
    ]
    found += [
        Waiting(cause="budget", agent=agent, tenant=tenant, count=n, since=at, until=until)
        for agent, tenant, n, at, until in tx.run("messages_held_by_budgets")
    ]
    return found + [
        Waiting(cause="turn", agent=agent, tenant=tenant, count=n, since=at)
        for agent, tenant, n, at in tx.run("messages_awaiting_turns", now=tx.now)
    ]


def spent_today(tx: Transaction) -> list[Spending]:
    """The dearest come first. The day is the one that the agents' settings give."""
    return [
        Spending(agent=agent, tenant=tenant or None, tokens=tokens, cost=cost)
        for agent, tenant, tokens, cost in tx.run("spent_today", now=tx.now)
    ]


def totals(
    spent: list[Spending], name_of: Callable[[Spending], str | None]
) -> list[tuple[str, int, float]]:
    """The name, tokens and cost of each agent or tenant, the dearest first."""
    sums: dict[str, tuple[int, float]] = {}
    for each in spent:
        if name := name_of(each):
            tokens, cost = sums.get(name, (0, 0.0))
            sums[name] = tokens + each.tokens, cost + each.cost
    return sorted(((name, *sum) for name, sum in sums.items()), key=lambda row: (-row[2], -row[1]))


def reasons(tx: Transaction, session: str) -> dict[int, str]:
    """What a session's messages wait for, by their numbers."""
    found = {
        seq: f"{agent} is paused" if paused else f"it waits for the turn of tenant {tenant}"
        for seq, agent, tenant, paused in tx.run("session_turns", session=session, now=tx.now)
    }
    causes: dict[int, list[str]] = {}
    for seq, limit, steps in tx.run("session_permits", session=session):
        who = "a step waits" if steps == 1 else f"{steps:,} steps wait"
        what = f"the limit {limit}" if limit else "budget that other steps have reserved"
        causes.setdefault(seq, []).append(f"{who} for {what}")
    return found | {seq: ", and ".join(each) for seq, each in causes.items()}
