"""A worker's housekeeping: pruning, rerouting, and watching the backlog."""

import asyncio
import contextlib
import logging
import time
from functools import partial

import anyio

from fiamme.agents.attempt.services import Services
from fiamme.agents.spec import AgentSpec
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.reports.backlog import backlogs, outbox_age
from fiamme.bus.store import claims
from fiamme.bus.store.pruning import prune
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.protocols.errors import BrokerError, FiammeError

log = logging.getLogger("fiamme")

PRUNE_SECONDS = 30.0
WATCH_SECONDS = 60.0
LAST_CHECK_SECONDS = 2.0
REMIND_SECONDS = 3600.0


class Maintenance:
    def __init__(self, services: Services, agents: list[AgentSpec]) -> None:
        self._services, self._agents = services, agents
        self._orphans: set[tuple[str, str]] = set()
        self._warned: dict[tuple[str, str], tuple[tuple[int, bool], float]] = {}

    async def run(self) -> None:
        while True:
            with contextlib.suppress(Unavailable, BrokerError):
                await prune(self._services.ledger, self._services.broker.streams.rules)
                await self.reroute()
            await self._sleep(PRUNE_SECONDS)

    async def reroute(self) -> None:
        """Give messages that wait for a removed pattern to the handler that fits them now."""
        for agent in self._agents:
            route = partial(_pattern_for, agent)
            move = partial(claims.reroute, agent=agent.name, patterns=agent.handlers, route=route)
            for subject in await self._services.ledger.write(move):
                if (agent.name, subject) not in self._orphans:
                    self._orphans.add((agent.name, subject))
                    text = "messages on %s wait for %s, which has no handler for them here"
                    log.warning(text, subject, agent.name)

    async def watch_backlog(self) -> None:
        try:
            while True:
                with contextlib.suppress(FiammeError):  # other tasks log an outage
                    await self._check_backlog()
                await self._sleep(WATCH_SECONDS)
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
    return handler.pattern if handler else None
