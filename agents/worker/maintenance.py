"""A worker's housekeeping: pruning, rerouting, settling, and watching the backlog."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from fiamme.agents.attempt.services import Services
from fiamme.agents.spec import AgentSpec
from fiamme.bus.reports.backlog import backlogs, outbox_age
from fiamme.bus.reports.flow_gauges import FlowGauges
from fiamme.bus.store import clock, orphans, schedules
from fiamme.bus.store.pruning import prune
from fiamme.bus.store.settling import settle_all
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.protocols.errors import BrokerError, FiammeError
from fiamme.protocols.text import describe_error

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
        self._failed: dict[str, float] = {}
        """When each chore's failure was last logged."""
        self._flow: FlowGauges | None = None
        self.messages_left = asyncio.Event()

    async def run(self) -> None:
        ledger, streams = self._services.ledger, self._services.broker.streams
        while True:
            await self._try("pruning", prune(ledger, streams.rules))
            await self._try("rerouting", self._free_stranded(ledger.chore))
            await self._sleep(PRUNE_SECONDS)

    async def settle(self) -> None:
        """Finish large decisions: this worker's at once, and those of a process that died."""
        while True:
            with anyio.move_on_after(PRUNE_SECONDS):
                await self.messages_left.wait()
            await self._settle()

    async def _settle(self) -> None:
        self.messages_left.clear()
        await self._try("resuming and cancelling", settle_all(self._services.ledger))

    async def _try(self, name: str, chore: Awaitable[None]) -> None:
        """Messages do not depend on housekeeping, so its failure never stops the worker."""
        try:
            await chore
        except BrokerError:
            pass  # the connection logs its own trouble
        except Exception as error:
            now = time.monotonic()
            if name not in self._failed or now > self._failed[name] + REMIND_SECONDS:
                self._failed[name] = now
                log.warning("%s failed, and will be tried again: %s", name, describe_error(error))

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
        await self._free_stranded(self._services.ledger.write)
        await self._settle()  # a run that ends when it is idle must see these messages

    async def _free_stranded(self, write: Callable[..., Awaitable[object]]) -> None:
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
                await self._try("checking the backlog", self._check_backlog())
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
            self._flow = self._flow or FlowGauges(services.settings)
            await services.ledger.read(partial(self._flow.measure, agents=names, backlogs=ours))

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
