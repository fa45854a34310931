"""Backlogs that the ledger orders: head starts, tenants' turns and tenants' slots."""

from collections import Counter
from collections.abc import Callable
from itertools import zip_longest
from typing import Literal, NamedTuple

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction, within_budget

from . import batches, claims, sessions, work
from .claims import InboundMessage
from .work import Claim

_NO_TENANT = "\n"
"""No tenant has this name. A batch needs at least one row."""


class Order(NamedTuple):
    fair: bool
    last_tenant: str | None
    """Whose turn it was last."""
    debounce: float | None
    slots_of: Callable[[str], int | None] | None
    """A tenant's `concurrency`, if any tenant has one."""


def receive(tx: Transaction, groups: list[list[InboundMessage]]) -> list[list[Claim]]:
    claimed = claims.receive(tx, groups)
    ranks = {
        (inbound.envelope.id, inbound.subscription.agent): tx.now - inbound.head_start
        for group in reversed(groups)
        for inbound in reversed(group)
    }
    tx.batch("rank_work", [(*key, rank) for key, rank in ranks.items()])
    return claimed


def take_due(
    tx: Transaction, agent: str, handler: str, count: int, size: int, order: Order
) -> list[Claim]:
    where = {"agent": agent, "handler": handler, "now": tx.now}
    slots_of = order.slots_of or (lambda tenant: None)
    used = _slots_in_use(tx) if order.slots_of else Counter()
    full = {tenant for tenant, taken in used.items() if taken >= (slots_of(tenant) or taken + 1)}
    if order.fair:
        due = _in_turns(tx, where, count, order.last_tenant, full)
    else:
        passed_over = [(tenant,) for tenant in (_NO_TENANT, *full)]
        due = tx.batch("due_work_of_others", passed_over, **where, limit=count)
    if limited := {tenant for *_, tenant in due if tenant and slots_of(tenant)}:
        tx.lock("tenant", *limited)
        used = _slots_in_use(tx)
    chosen = []
    for seq, length, tenant in due:
        used[tenant] += 1
        if tenant not in limited or used[tenant] <= (slots_of(tenant) or 0):
            chosen.append((seq, length))
    numbers = within_budget(chosen[:count], size)
    if order.debounce:
        numbers = batches.leaders(tx, numbers, order.debounce)
    taken = work.claim(tx, numbers)
    sessions.refresh_at_commit(tx, [claim.envelope for claim in taken])
    return taken


def _slots_in_use(tx: Transaction) -> Counter[str]:
    return Counter(dict(tx.run("slots_of_tenants")))


def _in_turns(
    tx: Transaction, where: dict[str, object], count: int, last: str | None, full: set[str]
) -> list[Row]:
    most = count + len(full) + 1
    later = tx.send("tenants_with_due_work", **where, first=last or "", limit=most)
    earlier = tx.run("tenants_with_due_work", **where, first="", limit=most)
    names = [name for (name,) in later() if name != last] + [name for (name,) in earlier]
    tenants = [name for name in dict.fromkeys(names) if name not in full][:count]
    each = -(-count // max(len(tenants), 1))
    queues = [tx.send("due_work_of_tenant", **where, tenant=t, limit=each) for t in tenants]
    return [row for turn in zip_longest(*(queue() for queue in queues)) for row in turn if row]


def yield_slot(tx: Transaction, claim: Claim) -> None:
    """A handler that waits leaves its tenant's slot to others, such as its own sub-tasks."""
    _set_yielded(tx, claim, 1)


def regain_slot(tx: Transaction, claim: Claim, slots: int) -> Literal["go", "wait", "lost"]:
    """While it waits, no new message takes the slot that it needs."""
    tenant = claim.envelope.tenant or ""
    tx.lock("tenant", tenant)
    free = tx.value("running_for_tenant", tenant=tenant, seq=claim.seq) < slots
    if not _set_yielded(tx, claim, 0 if free else 2):
        return "lost"
    return "go" if free else "wait"


def _set_yielded(tx: Transaction, claim: Claim, yielded: int) -> bool:
    return bool(tx.run("set_yielded", seq=claim.seq, fence=claim.fence, yielded=yielded))
