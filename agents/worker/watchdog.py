"""Looking at everything that waits in this worker or its ledger, to end the wait or report it."""

import asyncio
import contextlib
import time
from functools import partial

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.interruptions import TimedOut
from fiamme.agents.attempt.loop_guard import LoopGuard
from fiamme.agents.attempt.services import Services
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.store import blocked, clock, incidents, sessions, spending, stalls
from fiamme.bus.store.blocked import Thresholds
from fiamme.protocols.settings.model import Settings

from .scheduler import Scheduler

CHECK_SECONDS = 1.0
REST_PER_SECOND_OF_WORK = 20
LONGEST_REST = 5.0
OVERRUN_SECONDS = 5.0
"""How long a handler may take to clean up after its timeout has cancelled it."""
_NO_LIMIT = 1e18


class Watchdog:
    def __init__(self, services: Services, scheduler: Scheduler) -> None:
        self._services, self._scheduler, self._ledger = services, scheduler, services.ledger
        self._thresholds = _lowest_limits(services.settings)
        self._cursor = 0
        self._clock = 0.0
        self._timed_out: dict[Attempt, float] = {}
        self._judged: set[str] = set()

    async def run(self) -> None:
        rest = CHECK_SECONDS
        while True:
            await asyncio.sleep(rest)
            started = time.monotonic()
            with contextlib.suppress(Unavailable):  # the heartbeat logs the outage
                await self.check(waited=CHECK_SECONDS / 2)
            took = time.monotonic() - started
            rest = min(max(CHECK_SECONDS, took * REST_PER_SECOND_OF_WORK), LONGEST_REST)

    async def check(self, waited: float = 0.0) -> None:
        """Handlers that have waited for less than `waited` seconds are left alone."""
        for attempt in self._scheduler.attempts:
            attempt.check_steps()
        await self._abandon_overruns()
        await self._check_waiting_handlers(time.monotonic() - waited)
        await self._check_waiting_messages()
        for id in await self._ledger.read(spending.expired_incidents):
            await self._ledger.write(partial(incidents.release, incident=id))
        now, changed = await self._ledger.read(lambda tx: (tx.now, stalls.need_review(tx)))
        if now < self._clock - clock.SETTLE_SECONDS:
            await self._ledger.write(partial(clock.undo_jump, seen=self._clock))
        self._clock = now
        while changed:
            changed = await self._ledger.write(stalls.review)

    def on_verdict(self, session: str) -> None:
        """Many verdicts share one pass over the waiting handlers."""
        if self._services.waits:
            if not self._judged:
                asyncio.get_running_loop().call_later(0.02, self._apply_verdicts)
            self._judged.add(session)

    def _apply_verdicts(self) -> None:
        judged, self._judged = self._judged, set()
        for wait in self._services.waits:
            if wait.claim.envelope.session in judged:
                wait.check()

    async def _abandon_overruns(self) -> None:
        now = time.monotonic()
        self._timed_out = {
            attempt: self._timed_out.get(attempt, now)
            for attempt in self._scheduler.attempts
            if isinstance(attempt.interruption, TimedOut) and attempt.in_handler
        }
        for attempt, since in self._timed_out.items():
            if now - since >= OVERRUN_SECONDS and attempt.in_handler and not attempt.abandoned:
                await self._scheduler.abandon(attempt)

    async def _check_waiting_handlers(self, before: float) -> None:
        if not (waits := [wait for wait in self._services.waits if wait.since <= before]):
            return
        envelopes = [wait.claim.envelope for wait in waits]
        await self._ledger.write(partial(sessions.refresh, envelopes=envelopes, fresh=False))
        for wait in waits:
            wait.check()
        if not any(wait.claim.serial for wait in waits):
            return
        victims = await self._ledger.read(blocked.deadlocked)
        if victims:
            await self._ledger.write(blocked.break_deadlocks)

    async def _check_waiting_messages(self) -> None:
        """Apply age and spending limits to messages that are blocked, parked or postponed."""
        if not self._thresholds:
            return
        near = partial(blocked.near_limits, limits=self._thresholds, after=self._cursor)
        found = await self._ledger.write(near)
        self._cursor = found[-1][0].seq if len(found) == blocked.BATCH else 0
        services, stops = self._services, []
        for claim, pattern in found:
            if (claim.agent, pattern) in self._scheduler.queues:
                guard = LoopGuard(claim, pattern, services.settings, services.sessions)
                if held := guard.check_budget(None):
                    heard = guard.verdicts()
                    stops.append(partial(blocked.stop, claim=claim, heard=heard, found=held.found))
        await asyncio.gather(*map(self._ledger.write, stops))


def _lowest_limits(settings: Settings) -> Thresholds | None:
    overrides = [*settings.agent_loops.values(), *settings.subject_loops.values()]
    lowest = []
    for name in Thresholds._fields:
        values = [getattr(settings.loops, name), *(table.get(name) for table in overrides)]
        lowest.append(float(min((v for v in values if v is not None), default=_NO_LIMIT)))
    return Thresholds(*lowest) if min(lowest) < _NO_LIMIT else None
