"""`limit=` and `reserve=`: what a step or an effect must wait for before it runs."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.dispatcher import Waiter
from fiamme.agents.attempt.interruptions import ClaimLost, Interruption
from fiamme.agents.attempt.operations import held_keys, inside
from fiamme.agents.attempt.stalls import reported_if_long
from fiamme.agents.errors import Retry
from fiamme.bus.background import unawaited
from fiamme.bus.store import pauses, permits
from fiamme.bus.store.permits import Budget, Over, Release, Ticket
from fiamme.protocols.errors import UsageError, leaves
from fiamme.protocols.flow import Reservation, find_limit

from .budgets import refuse, tenant_budget

TURNS_TO_REPORT = 5

current_permit: ContextVar["Permit | None"] = ContextVar("fiamme_permit", default=None)


class Permit:
    """Use it with `async with` around the function. With no limit and no budget it does nothing."""

    _ticket: Ticket | None = None
    _thread: asyncio.Future[Any] | None = None
    _waits = 0
    _marking: asyncio.Task[None] | None = None
    _cost, _tokens, _began = 0.0, 0, 0.0

    def __init__(
        self, attempt: Attempt, limit: str | None, reserve: Mapping[str, float] | None
    ) -> None:
        self._attempt, self._name = attempt, limit
        self.is_explicit = limit is not None or reserve is not None
        self._reservation = Reservation.of(reserve)
        self._outer = current_permit.get() if inside.get() else None
        limits = attempt.services.settings.limits
        self._window = None if limit is None else find_limit(limits, limit).tokens
        if self._window and (self._reservation.tokens or 0) > self._window.count:
            raise UsageError(
                f"{self._reservation.tokens:,} tokens can never fit the limit {limit!r}, which "
                f"allows {self._window.count:,} in a window; reserve fewer, or raise the limit"
            )

    async def __aenter__(self) -> Self:
        # An inner step must not wait for what its outer step holds.
        outers = self._outers()
        limit = None if any(outer._name == self._name for outer in outers) else self._name
        budgets = []
        if not inside.get() or (self._reserves and not any(o._reserves for o in outers)):
            budgets = self._budgets()
        if limit or budgets:
            attempt = self._attempt
            id, fair = attempt.services.dispatcher.new_id(), attempt.handler.fair
            self._ticket = Ticket(id, attempt.claim, limit, fair, self._reservation, budgets)
            self._ticket.is_nested = bool(inside.get() or attempt.claim.envelope.chain.scopes)
            try:
                with waiting_inside(self._outer):
                    await self._acquire(self._ticket)
            except BaseException:
                self.release()
                raise
            self._token = current_permit.set(self)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            pause_limits(self._attempt, error)
        if not self._began:
            return
        current_permit.reset(self._token)
        if self._thread:
            self._thread.add_done_callback(lambda _: self.release())
        elif error is not None:
            self.release()

    @contextmanager
    def until_returned(self) -> Iterator[None]:
        """Surrounds the whole step, so that the handler can report its spending just after it."""
        try:
            yield
        finally:
            if self._ticket and not self._thread:
                asyncio.get_running_loop().call_soon(self._release_soon, asyncio.current_task())

    def _release_soon(self, task: asyncio.Task[Any] | None, turns: int = TURNS_TO_REPORT) -> None:
        """A step in a task of its own, as under `asyncio.wait_for`, reaches the handler later."""
        if turns and task and task.done():
            asyncio.get_running_loop().call_soon(self._release_soon, task, turns - 1)
        else:
            self.release()

    def count_wait(self, change: int) -> None:
        for permit in (self, *self._outers()):
            permit._waits += change
            if (ticket := permit._ticket) and ticket.budgets and not permit._marking:
                permit._marking = unawaited(asyncio.create_task(permit._mark(ticket.id)))

    async def _mark(self, id: str) -> None:
        """One write at a time, so that the last one stands."""
        written = None
        try:
            while written != (waiting := self._waits > 0):
                write = partial(permits.mark_waiting, id=id, waiting=waiting)
                await self._attempt.services.ledger.write(write)
                written = waiting
        finally:
            self._marking = None

    @property
    def is_under_budget(self) -> bool:
        return bool(self._budgets())

    def _outers(self) -> list["Permit"]:
        return [self._outer, *self._outer._outers()] if self._outer else []

    @property
    def _reserves(self) -> bool:
        return self._reservation != Reservation()

    def start_call(self) -> None:
        if self._ticket and self._ticket.limit:
            self._began = time.monotonic()
            self._attempt.services.dispatcher.began(self._ticket)

    def spend(self, tokens: int, cost: float) -> None:
        self._tokens, self._cost = self._tokens + tokens, self._cost + cost
        if self._outer:
            self._outer.spend(tokens, cost)

    def keep_for(self, thread: asyncio.Future[Any]) -> None:
        """The call is live until its thread returns, even if the attempt ends."""
        self._thread = thread

    def release_if_reported(self) -> asyncio.Future[None] | None:
        """Call it with the write that stores the result, so that the two share a transaction."""
        ticket = self._ticket
        if ticket and (self._cost or self._tokens or not ticket.budgets):
            return self.release()
        return None

    def release(self) -> asyncio.Future[None] | None:
        ticket, self._ticket = self._ticket, None
        if ticket is None:
            return None
        entries, cost, tokens = self._attempt.journal.take(), self._cost, self._tokens
        overrun, delay = 0, 0.0
        if self._window and ticket.limit:
            overrun = max(0, tokens - (ticket.reservation.tokens or 0))
            delay = max(0.0, overrun / self._window.count - 1) * self._window.per
        if entries and self._began and not (cost or tokens):
            cost, tokens = entries.cost, entries.tokens
        ago = time.monotonic() - self._began if self._began else 0.0
        release = Release(ticket, entries, ago, cost, tokens, overrun, delay)
        return self._attempt.services.dispatcher.release(release)

    def _budgets(self) -> list[Budget]:
        limits, tenant = self._attempt.guard.limits, tenant_budget(self._attempt)
        budgets = [tenant] if tenant else []
        if limits.max_cost is not None and limits.mode == "enforce":
            budgets.append(Budget("max_cost", limits.max_cost))
        if limits.max_tokens is not None and limits.mode == "enforce":
            budgets.append(Budget("max_tokens", limits.max_tokens))
        return budgets

    async def _acquire(self, ticket: Ticket) -> None:
        attempt, dispatcher = self._attempt, self._attempt.services.dispatcher
        waiter = Waiter(ticket, self._obstacle)
        dispatcher.add(waiter, attempt.journal.take())
        await waiter.considered.wait()
        if not waiter.reply.done():
            with attempt.slot.throttled(), self._reported_if_deadlocked(ticket):
                async with attempt.suspended():
                    await waiter.reply
        if isinstance(reply := waiter.reply.result(), Over):
            refuse(attempt, reply, ticket.wants(reply.budget))
        if reply or not attempt.in_handler:
            attempt.interrupt(reply or ClaimLost())
        attempt.check_uninterrupted()
        attempt.operations.check_not_failed()
        self._began = time.monotonic()

    def _reported_if_deadlocked(self, ticket: Ticket) -> AbstractContextManager[None]:
        """Only a message that another can wait for may be part of a deadlock."""
        claim, limits = ticket.claim, self._attempt.services.settings.limits
        holds_limit = any(outer._name for outer in self._outers())
        if holds_limit and ticket.limit and limits[ticket.limit].concurrency:
            reason = f"a step that holds one limit waits for the step that has {ticket.limit!r}"
            return reported_if_long(self._attempt, reason, ticket.id)
        if not (ticket.limit and (claim.envelope.chain.scopes or claim.serial or held_keys.get())):
            return nullcontext()
        reason = f"each place under the limit {ticket.limit!r} has a step that waits for a sub-task"
        applies = partial(permits.all_wait_for_calls, limit=ticket.limit)
        return reported_if_long(self._attempt, reason, ticket.id, applies)

    def _obstacle(self) -> Interruption | None:
        attempt = self._attempt
        if attempt.interruption or not attempt.in_handler:
            return attempt.interruption or ClaimLost()
        return attempt.guard.check_budget(attempt.journal.unsaved)


@contextmanager
def waiting_inside(permit: Permit | None) -> Iterator[None]:
    """While a step waits for inner steps or sub-tasks, those must not wait for it to end."""
    if permit:
        permit.count_wait(1)
    try:
        yield
    finally:
        if permit:
            permit.count_wait(-1)


def pause_limits(attempt: Attempt, error: BaseException) -> None:
    """A `Retry` that names a limit makes every user of that limit wait."""
    for retry in leaves(error):
        if isinstance(retry, Retry) and retry.limit in attempt.services.settings.limits:
            pause = partial(pauses.pause_limit, name=str(retry.limit), seconds=retry.after)
            unawaited(attempt.services.ledger.write(pause))
