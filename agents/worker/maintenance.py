"""A worker's housekeeping: what it tells `fiamme status`, pruning, and watching its backlog."""

import asyncio
import contextlib
import logging
import time

import msgspec

from fiamme.agents.attempt.attempt import TimedOut
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.reports.backlog import backlogs, outbox_age
from fiamme.bus.store.leases import Activity
from fiamme.bus.store.pruning import prune
from fiamme.bus.telemetry.metrics import AGENT, Metrics
from fiamme.protocols.errors import BrokerError, FiammeError

from .poller import Sweeper
from .queue import Lane
from .runtime import Runtime
from .subscriptions import Subscriptions

log = logging.getLogger("fiamme")

TIDY_SECONDS = 30.0
WATCH_SECONDS = 60.0
LAST_LOOK_SECONDS = 2.0
REMIND_SECONDS = 3600.0


def report(runtime: Runtime, lanes: dict[tuple[str, str], Lane]) -> None:
    """Set what the next heartbeat says."""
    agents = {agent: Activity() for agent, _ in lanes}
    for agent, pattern in lanes:
        agents[agent].patterns.append(pattern)
    for handling in runtime.handlings:
        activity = agents[handling.claim.agent]
        activity.running += 1
        activity.oldest = min(activity.oldest or handling.started, handling.started)
        activity.overdue += handling.in_handler and isinstance(handling.interruption, TimedOut)
    runtime.lease.agents = msgspec.json.encode(agents).decode()


def refresh_telemetry(runtime: Runtime) -> None:
    runtime.tracing.refresh()
    runtime.metrics = runtime.metrics or Metrics.if_wanted()
    runtime.broker.publisher.metrics = runtime.metrics


async def tidy(runtime: Runtime, sweeper: Sweeper, subscriptions: Subscriptions) -> None:
    agents = {lane.member.agent.name for lane in subscriptions.intakes}
    runtime.start_duty(_Watch(runtime, agents).run(), "backlog")
    while True:
        rules = runtime.broker.streams.rules
        with contextlib.suppress(Unavailable, BrokerError):
            await prune(runtime.ledger, rules)
            await runtime.ledger.write(sweeper.reroute)
        await _rest(runtime, TIDY_SECONDS)


async def _rest(runtime: Runtime, longest: float) -> None:
    shortest = min(rule.retention for rule in runtime.broker.streams.rules.all())
    await asyncio.sleep(max(0.5, min(longest, shortest / 4)))


class _Watch:
    """Looks at every agent's backlog, which keeps stopped agents' marks fresh; reports its own."""

    def __init__(self, runtime: Runtime, agents: set[str]) -> None:
        self._runtime, self._agents = runtime, agents
        self._told: dict[tuple[str, str], tuple[tuple[int, bool], float]] = {}

    async def run(self) -> None:
        try:
            while True:
                with contextlib.suppress(FiammeError):  # an outage is reported by others
                    await self._look()
                await _rest(self._runtime, WATCH_SECONDS)
        finally:
            # A short run may not have finished a look, and the next run starts from this mark.
            if self._runtime.broker.connection.up.is_set():
                with contextlib.suppress(FiammeError, TimeoutError):
                    async with asyncio.timeout(LAST_LOOK_SECONDS):
                        await self._look()

    async def _look(self) -> None:
        runtime, now = self._runtime, time.monotonic()
        ours = [
            b for b in await backlogs(runtime.broker, runtime.ledger) if b.agent in self._agents
        ]
        for backlog in ours:
            lane, trouble = (backlog.agent, backlog.pattern), (backlog.expired, backlog.nearing)
            told, when = self._told.get(lane, (None, now))
            if trouble != told or now > when + REMIND_SECONDS:
                self._told[lane] = trouble, now
                for warning in backlog.warnings():
                    log.warning("%s", warning)
        if metrics := runtime.metrics:
            for backlog in ours:
                labels = {
                    AGENT: backlog.agent,
                    "messaging.destination.template": backlog.pattern,
                }
                metrics.backlog.set(backlog.waiting + backlog.in_ledger, labels)
            metrics.outbox_age.set(await runtime.ledger.read(outbox_age))
