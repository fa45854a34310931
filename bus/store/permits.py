"""Permits: a step's reservation against budgets, and its place under a shared limit.

Every replica computes the same order for a limit's queue. Each takes its own permits from the
part that fits, and leaves room for the others.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.calendar.units import Rate
from fiamme.protocols.flow import Account, Limit, Reservation, Room, fitting
from fiamme.protocols.replay import AWAITING

from . import attempts, spending
from .journal import Entries
from .work import Claim

MOST_AT_ONCE = 256
UNKNOWN_COUNTS_FOR = 600.0
_SHORT_OF_BUDGET = -1


class Budget(NamedTuple):
    rule: str
    """One of "max_cost" and "max_tokens", or "tenant" for the tenant's cost."""
    amount: float
    period: str = ""


class Ticket(msgspec.Struct, eq=False):
    id: str
    claim: Claim
    limit: str | None
    fair: bool
    reservation: Reservation
    budgets: list[Budget]
    is_nested: bool = False
    """Another step may be waiting for this one: it is inside a step, or in a sub-task."""

    def wants(self, budget: Budget) -> float | None:
        return self.reservation.tokens if budget.rule == "max_tokens" else self.reservation.cost

    def scope(self, budget: Budget) -> str:
        envelope = self.claim.envelope
        return f"{budget.period} {envelope.tenant}" if budget.period else envelope.session


class Over(NamedTuple):
    budget: Budget
    used: float
    reserved: float
    """By steps that wait for inner steps or sub-tasks."""


class Round(msgspec.Struct):
    """What became of the tickets. One that is in none of these waits for its budget."""

    granted: list[str] = []
    queued: list[str] = []
    over: dict[str, Over] = {}
    lost: list[str] = []
    """Their claims have passed to another worker."""
    room_in: float = math.inf
    """The seconds until a window that is full has room again."""


class Release(msgspec.Struct):
    ticket: Ticket
    entries: Entries | None
    """The attempt's journal, so that its spending and the end of the reservation are one write."""
    began_ago: float
    cost: float
    tokens: int
    overrun: int = 0
    """Tokens beyond the reservation."""
    overrun_delay: float = 0.0
    """An overrun of more than one window's tokens counts for this much longer."""


def request(
    tx: Transaction,
    new: list[tuple[Ticket, Entries | None]],
    retried: list[Ticket],
    limits: Mapping[str, Limit],
    began: list[tuple[str, float]],
) -> Round:
    """Admit tickets, and grant this worker's that are next under `limits`.

    `began` says how many seconds ago the calls of earlier permits began.
    """
    round = Round()
    tx.batch("stamp_uses", [(id, tx.now - ago) for id, ago in began])
    rows = attempts.save(tx, [(ticket.claim, entries) for ticket, entries in new]) if new else []
    round.lost = [ticket.id for (ticket, _), row in zip(new, rows, strict=True) if not row]
    tickets = retried + [ticket for (ticket, _), row in zip(new, rows, strict=True) if row]
    admitted = _within_budgets(tx, tickets, new, round)
    # A ticket that waits for its budget has a row too, so that reports can show it.
    states = {t: _SHORT_OF_BUDGET for t in tickets[len(retried) :] if t.id not in round.over}
    states |= {t: int(t.limit is None) for t in admitted}
    permits = [
        (t.id, t.claim.seq, t.limit, state, int(t.fair), *t.reservation)
        for t, state in states.items()
    ]
    tx.batch("insert_permits", permits, owner=tx.owner, now=tx.now)
    for ticket in admitted:
        (round.queued if ticket.limit else round.granted).append(ticket.id)
    tx.lock("limit", *limits)
    for name, limit in limits.items():
        _grant(tx, name, limit, round)
    return round


def _within_budgets(
    tx: Transaction, tickets: list[Ticket], new: list[tuple[Ticket, Entries | None]], round: Round
) -> list[Ticket]:
    accounts = _accounts(tx, [(t, budget) for t in tickets for budget in t.budgets])
    for ticket, entries in new:
        for budget in ticket.budgets if entries else ():
            # This transaction writes the entries only at its end.
            if entries and (account := accounts.get((ticket.scope(budget), budget.rule))):
                account.used += entries.tokens if budget.rule == "max_tokens" else entries.cost
    admitted = []
    waiting: set[tuple[str, str]] = set()
    for ticket in tickets:
        keys = {(ticket.scope(budget), budget.rule): budget for budget in ticket.budgets}
        if keys.keys() & waiting and not ticket.is_nested:
            continue  # so that a large reservation gets its turn
        for key, budget in keys.items():
            answer = accounts[key].judge(budget.amount, ticket.wants(budget), ticket.is_nested)
            if answer == "over":
                round.over[ticket.id] = Over(budget, accounts[key].used, accounts[key].reserved)
                break
            if answer == "wait":
                waiting.add(key)
                break
        else:
            admitted.append(ticket)
            for key, budget in keys.items():
                accounts[key].add(ticket.wants(budget))
    return admitted


def _accounts(
    tx: Transaction, needs: list[tuple[Ticket, Budget]]
) -> dict[tuple[str, str], Account]:
    """By scope and rule. Reservations are read first, so a release meanwhile is not missed."""
    accounts: defaultdict[tuple[str, str], Account] = defaultdict(Account)
    if not needs:
        return accounts
    scopes = {ticket.scope(budget) for ticket, budget in needs}
    begun = {
        t.claim.envelope.session: t.claim.envelope.chain.started for t, b in needs if not b.period
    }
    periods = {t.claim.envelope.tenant or "": b.period for t, b in needs if b.period}
    tx.lock("budget", *begun, *periods)
    recent, sessions = tx.now - UNKNOWN_COUNTS_FOR, [(session,) for session in begun]
    of_sessions = tx.send("permits_of_sessions", sessions, recent=recent)
    of_tenants = tx.send("permits_of_tenants", [(tenant,) for tenant in periods], recent=recent)
    estimates = tx.send("estimates_of", [(scope,) for scope in scopes])
    usage = tx.send("session_usage", sessions)
    spent = spending.of_tenants(tx, [(period, tenant) for tenant, period in periods.items()])
    for (period, tenant), cost in spent.items():
        accounts[f"{period} {tenant}", "tenant"].used = cost
    for session, started, _, _, tokens, cost in usage():
        if started == begun[session]:
            accounts[session, "max_cost"].used = cost
            accounts[session, "max_tokens"].used = tokens
    for session, cost, tokens, waits in of_sessions():
        accounts[session, "max_cost"].add(cost, waits)
        accounts[session, "max_tokens"].add(tokens, waits)
    for tenant, cost, waits in of_tenants():
        accounts[f"{periods[tenant]} {tenant}", "tenant"].add(cost, waits)
    for scope, cost, tokens in estimates():
        accounts[scope, "max_cost" if scope in begun else "tenant"].estimate = cost
        accounts[scope, "max_tokens"].estimate = tokens
    return accounts


def _length(window: Rate | None) -> float:
    """A little longer than written, because calls take varying times to reach the provider."""
    return window.per + min(0.02 * window.per, 0.25) if window else 0.0


def _grant(tx: Transaction, name: str, limit: Limit, round: Round) -> None:
    calls_from = tx.now - _length(limit.rate)
    tokens_from = tx.now - _length(limit.tokens)
    tx.run("forget_uses", name=name, cutoff=min(calls_from, tokens_from))
    usage = tx.send("limit_usage", name=name, calls_from=calls_from, tokens_from=tokens_from)
    queue = tx.run("limit_queue", name=name, limit=MOST_AT_ONCE)
    [(running, paused_until, calls, tokens, first_call, first_tokens)] = usage()
    if paused_until and paused_until > tx.now:
        round.room_in = min(round.room_in, paused_until - tx.now)
        return
    free = min(
        (limit.concurrency or math.inf) - running,
        (limit.rate.count if limit.rate else math.inf) - (calls or 0),
    )
    room = Room(free, (limit.tokens.count if limit.tokens else math.inf) - (tokens or 0))
    if free >= 1 and any(fair for *_, fair in queue):
        # Fair tickets keep their places among the others, and fill them by turns.
        turns = iter(tx.run("limit_queue_in_turns", name=name, limit=MOST_AT_ONCE))
        queue = [next(turns, row) if row[4] else row for row in queue]
    fits = list(fitting([(row, row[2]) for row in queue], room, limit))
    ours = [row for row in fits if row[1] == tx.owner]
    tx.batch("grant_permits", [row[:1] for row in ours], now=tx.now)
    if limit.rate or limit.tokens:
        tx.batch("insert_uses", [(row[0], name, 1, row[2], None) for row in ours], owner=tx.owner)
    turns_at = {row[3]: tx.now + place * 1e-6 for place, row in enumerate(ours) if row[4]}
    tx.batch("record_turns", list(turns_at.items()), name=name)
    round.granted += [row[0] for row in ours]
    if len(fits) == MOST_AT_ONCE and ours:
        round.room_in = 0.0
    for window, first, start in (
        (limit.rate, first_call, calls_from),
        (limit.tokens, first_tokens, tokens_from),
    ):
        if window and first is not None:
            round.room_in = min(round.room_in, first - start)


def release(tx: Transaction, releases: list[Release]) -> list[None]:
    attempts.save(tx, [(r.ticket.claim, r.entries) for r in releases if r.entries])
    # Until the spending is written, a request in this transaction must see the reservation.
    tx.defer(_release, releases)
    return [None] * len(releases)


def _release(tx: Transaction, releases: list[Release]) -> None:
    tx.batch("delete_permits", [(r.ticket.id,) for r in releases])
    limited = [r for r in releases if r.ticket.limit]
    tx.batch("stamp_uses", [(r.ticket.id, tx.now - r.began_ago) for r in limited])
    overruns = [
        (f"{r.ticket.id}+", r.ticket.limit, 0, r.overrun, tx.now + r.overrun_delay)
        for r in limited
        if r.overrun
    ]
    tx.batch("insert_uses", overruns, owner=tx.owner)
    largest: dict[str, tuple[float, int]] = {}
    for r in releases:
        for scope in map(r.ticket.scope, r.ticket.budgets if r.cost or r.tokens else ()):
            cost, tokens = largest.get(scope, (0.0, 0))
            largest[scope] = max(cost, r.cost), max(tokens, r.tokens)
    tx.batch("raise_estimates", sorted((key, *most) for key, most in largest.items()), now=tx.now)


def mark_waiting(tx: Transaction, id: str, waiting: bool) -> None:
    tx.run("mark_permit_waiting", id=id, waiting=int(waiting))


def all_wait_for_calls(tx: Transaction, limit: str) -> bool:
    """Whether the limit's places are taken, and each by a handler that waits for a sub-task."""
    waiting = [calls for (calls,) in tx.run("holders_calls", limit=limit, awaiting=AWAITING)]
    return bool(waiting) and all(waiting)
