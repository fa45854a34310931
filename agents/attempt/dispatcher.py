"""Getting permits for all of a worker's steps, in shared transactions."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from fiamme.bus.background import unawaited
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.store import permits
from fiamme.bus.store.journal import Entries
from fiamme.bus.store.permits import Over, Release, Round, Ticket
from fiamme.protocols.flow import Limit

from .interruptions import ClaimLost, Interruption, Postpone

SHORTEST_POLL, LONGEST_POLL = 0.01, 0.1
"""How soon another replica's release is noticed."""
CHECK_SECONDS = 1.0

Reply = Over | Interruption | None
"""None is a grant."""


@dataclass(eq=False)
class Waiter:
    ticket: Ticket
    obstacle: Callable[[], Interruption | None]
    """The verdict or session limit that forbids its attempt to go on, if there is one."""
    reply: asyncio.Future[Reply] = field(default_factory=asyncio.Future)
    considered: asyncio.Event = field(default_factory=asyncio.Event)
    """A transaction has looked at the ticket."""
    is_queued: bool = False


class Dispatcher:
    def __init__(self, ledger: Ledger, limits: Mapping[str, Limit], owner: str) -> None:
        self._ledger, self._limits = ledger, limits
        self._ids = (f"{owner}{number:012}" for number in itertools.count())
        self.waiters: dict[str, Waiter] = {}
        self._new: list[tuple[Ticket, Entries | None]] = []
        self._began: dict[str, float] = {}
        """When calls began, by the monotonic clock, until the ledger has been told."""
        self._woken = asyncio.Event()
        self._checked = 0.0
        self._stamp_due = False

    def new_id(self) -> str:
        return next(self._ids)

    def add(self, waiter: Waiter, entries: Entries | None) -> None:
        self.waiters[waiter.ticket.id] = waiter
        self._new.append((waiter.ticket, entries))
        self._woken.set()

    def began(self, ticket: Ticket) -> None:
        """A window counts from the call's real start. The release says it, or a later round."""
        limit = self._limits[ticket.limit or ""]
        if windows := [window.per for window in (limit.rate, limit.tokens) if window]:
            self._began[ticket.id] = time.monotonic()
            if len(self._began) == 1:
                asyncio.get_running_loop().call_later(min(windows) / 2, self._stamp_soon)

    def release(self, release: Release) -> asyncio.Future[None]:
        """Ends a permit, or withdraws a ticket that still waits."""
        ticket = release.ticket
        self.waiters.pop(ticket.id, None)
        self._began.pop(ticket.id, None)
        for index, (new, entries) in enumerate(self._new):
            if new is ticket:  # the ledger has not seen it, but its entries must be stored
                self._ledger.submit(permits.release, Release(ticket, entries, 0.0, 0.0, 0))
                del self._new[index]
        written = unawaited(self._ledger.submit(permits.release, release))
        written.add_done_callback(lambda _: self._woken.set())
        return written

    def on_lapse(self) -> None:
        """Another worker may have deleted this one's tickets, and taken its claims."""
        for id, waiter in list(self.waiters.items()):
            if waiter.considered.is_set():
                self._answer(id, Postpone())

    async def run(self) -> None:
        poll = SHORTEST_POLL
        while await self._woken.wait():
            self._woken.clear()
            round = await self._request()
            self._stop_blocked()
            poll = SHORTEST_POLL if round.granted else min(poll * 2, LONGEST_POLL)
            if self.waiters:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(poll, round.room_in)):
                        await self._woken.wait()
                self._woken.set()

    def _stamp_soon(self) -> None:
        self._stamp_due = bool(self._began)
        self._woken.set()

    async def _request(self) -> Round:
        now, waiters = time.monotonic(), list(self.waiters.values())
        if not (waiters or self._stamp_due):
            return Round()
        new, self._new, self._stamp_due = self._new, [], False
        began, self._began = [(id, now - at) for id, at in self._began.items()], {}
        retried = [w.ticket for w in waiters if w.considered.is_set() and not w.is_queued]
        limits = {name: self._limits[name] for w in waiters if (name := w.ticket.limit)}
        request = partial(permits.request, new=new, retried=retried, limits=limits, began=began)
        round = await self._ledger.write(request)
        replies: dict[str, Reply] = dict.fromkeys(round.granted, None)
        replies |= round.over | dict.fromkeys(round.lost, ClaimLost())
        for id in round.queued:
            if waiter := self.waiters.get(id):
                waiter.is_queued = True
        for id, reply in replies.items():
            self._answer(id, reply)
        for waiter in waiters:
            waiter.considered.set()
        return round

    def _stop_blocked(self) -> None:
        """A cancel, a hold or `max_age` reaches a step that waits."""
        if time.monotonic() > self._checked + CHECK_SECONDS:
            self._checked = time.monotonic()
            for id, waiter in list(self.waiters.items()):
                if waiter.considered.is_set() and (why := waiter.obstacle()):
                    self._answer(id, why)

    def _answer(self, id: str, reply: Reply) -> None:
        if (waiter := self.waiters.pop(id, None)) and not waiter.reply.done():
            waiter.reply.set_result(reply)
