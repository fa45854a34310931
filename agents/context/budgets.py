"""A tenant's budget, and stopping an attempt that would pass any budget."""

import time
from functools import partial
from typing import NoReturn

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.interruptions import Postpone
from fiamme.bus.store import spending
from fiamme.bus.store.incidents import Problem
from fiamme.bus.store.permits import Budget, Over
from fiamme.bus.store.spending import Spent
from fiamme.protocols.calendar.periods import Period, period_at
from fiamme.protocols.loops.budgets import over_with_reservation, reservations
from fiamme.protocols.settings.model import Settings, table_key


def tenant_budget(attempt: Attempt) -> Budget | None:
    settings = attempt.services.settings
    if allowance := settings.tenant_limits(attempt.claim.envelope.tenant).max_cost:
        return Budget("tenant", allowance.amount, _period(settings, allowance.period).label)
    return None


async def check_tenant(attempt: Attempt, budget: Budget) -> None:
    """Before the handler starts, since it may spend outside any step."""
    key = budget.period, attempt.claim.envelope.tenant or ""
    spent = await attempt.services.ledger.write(partial(spending.of_tenants, keys=[key]))
    if spent.get(key, 0.0) >= budget.amount:
        refuse(attempt, Over(budget, spent[key], 0.0), None)


def by_period(attempt: Attempt, tokens: int, cost: float) -> list[Spent]:
    """An amount counts for today, and for the period of its tenant's budget."""
    claim, budget = attempt.claim, tenant_budget(attempt)
    today = _period(attempt.services.settings, "day")
    spent = Spent(today.label, claim.envelope.tenant or "", claim.agent, tokens, cost, today.ends)
    if budget and budget.period != today.label:
        return [spent, spent._replace(period=budget.period, day_ends=None)]
    return [spent]


def refuse(attempt: Attempt, over: Over, wanted: float | None) -> NoReturn:
    budget, settings = over.budget, attempt.services.settings
    if budget.rule != "tenant":
        breach = over_with_reservation(budget.rule, budget.amount, over.used, wanted, over.reserved)
        attempt.interrupt(attempt.guard.hold_for(breach))
    tenant = attempt.claim.envelope.tenant or ""
    allowance = settings.tenant_limits(tenant).max_cost
    assert allowance
    period = _period(settings, allowance.period)
    if period.label != budget.period:  # it has turned while the step waited
        attempt.interrupt(Postpone())
    reason = f"tenant {tenant} has cost {over.used:g} of {budget.amount:g} in {period.label}"
    if wanted and over.used < budget.amount:
        reason += f", {reservations(wanted, over.reserved)}"
    line = f'max_cost = "{max(budget.amount, wanted or 0) * 2:g}/{allowance.period}"'
    evidence = {
        "rule": "tenant_max_cost",
        "setting": f"[tenants.{table_key(tenant)}] {line}",
        "tenant": tenant,
        "period": period.label,
        "until": period.ends,
    }
    reason += f" (max_cost); its work goes on by itself when the {allowance.period} turns"
    attempt.interrupt(Problem("budget", ("tenant", tenant, period.label), reason, evidence))


def _period(settings: Settings, kind: str) -> Period:
    return period_at(kind, time.time(), settings.timezone, settings.day_starts)
