"""A worker's housekeeping: pruning, rerouting, and watching the backlog."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from functools import partial

import anyio

from fiamme.agents.attempt.services import Services
from fiamme.agents.spec import AgentSpec
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.reports.backlog import backlogs, outbox_age
from fiamme.bus.store import clock, orphans, schedules
from fiamme.bus.store.pruning import prune
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.protocols.errors import BrokerError, FiammeError

log = logging.getLogger("fiamme")

PRUNE_SECONDS = 30.0
WATCH_SECONDS = 60.0
GAUGE_SECONDS = 4.0
"""People scale on the backlog's gauge, so a worker with metrics looks more often."""
LAST_CHECK_SECONDS = 2.0
REMIND_SECONDS = 3600.0


class Maintenance:
    def __init__(self, services: Services, agents: list[AgentSpec]) -> None:
        self._services, self._agents = services, agents
        self._warned: dict[tuple[str, str], tuple[tuple[int, bool], float]] = {}

    async def run(self) -> None:
        while True:
            with contextlib.suppress(Unavailable, BrokerError):
                await prune(self._services.ledger, self._services.broker.streams.rules)
                await self._free_stranded()
            await self._sleep(PRUNE_SECONDS)

    async def follow_deploy(self) -> None:
        """Bring what waits in the ledger in line with this worker's code. Call it at the start."""
        await self._services.ledger.write(clock.undo_jump)
        for agent in self._agents:
            within = {
                pattern: handler.schedule.within
                for pattern, handler in agent.handlers.items()
                if handler.schedule and handler.schedule.within
            }
            await self._services.ledger.write(
                partial(schedules.set_within, agent=agent.name, within=within)
            )
        await self._free_stranded()

    async def _free_stranded(self) -> None:
        write = self._services.ledger.write
        reviews = [
            partial(
                orphans.review,
                agent=agent.name,
                patterns=agent.handlers,
                route=partial(_pattern_for, agent),
                functions=_scheduled_functions(agent),
            )
            for agent in self._agents
        ]
        await asyncio.gather(*map(write, reviews))

    async def watch_backlog(self) -> None:
        try:
            while True:
                with contextlib.suppress(FiammeError):  # other tasks log an outage
                    await self._check_backlog()
                await self._sleep(GAUGE_SECONDS if self._services.metrics else WATCH_SECONDS)
        finally:
            # A short run may not have finished a check, and the next run starts from its mark.
            if self._services.broker.connection.up.is_set():
                limit = anyio.move_on_after(LAST_CHECK_SECONDS, shield=True)
                with limit, contextlib.suppress(FiammeError):
                    await self._check_backlog()

    async def _check_backlog(self) -> None:
        """Reads every agent's backlog, which keeps stopped agents' marks fresh. Reports its own."""
        services, now = self._services, time.monotonic()
        names = {agent.name for agent in self._agents}
        ours = [b for b in await backlogs(services.broker, services.ledger) if b.agent in names]
        for backlog in ours:
            queue, trouble = (backlog.agent, backlog.pattern), (backlog.expired, backlog.nearing)
            warned, when = self._warned.get(queue, (None, now))
            if trouble != warned or now > when + REMIND_SECONDS:
                self._warned[queue] = trouble, now
                for warning in backlog.warnings():
                    log.warning("%s", warning)
        if metrics := services.metrics:
            for backlog in ours:
                labels = {AGENT: backlog.agent, "messaging.destination.template": backlog.pattern}
                metrics.backlog.set(backlog.waiting + backlog.in_ledger, labels)
            metrics.outbox_age.set(await services.ledger.read(outbox_age))

    async def _sleep(self, longest: float) -> None:
        shortest = min(rule.retention for rule in self._services.broker.streams.rules.all())
        await asyncio.sleep(max(0.5, min(longest, shortest / 4)))


def _pattern_for(agent: AgentSpec, subject: str) -> str | None:
    handler = agent.handler_for(subject)
    return handler.pattern if handler and not handler.schedule else None


def _scheduled_functions(agent: AgentSpec) -> dict[str, str]:
    """Each schedule's function name, by pattern. It is empty if different functions share it."""
    functions = {pattern: h.function for pattern, h in agent.handlers.items() if h.schedule}
    names = {id(f): getattr(f, "__name__", "") for f in functions.values()}
    uses = Counter(names.values())
    return {p: names[id(f)] if uses[names[id(f)]] == 1 else "" for p, f in functions.items()}
