"""Renewing the worker's lease, and with it what `fiamme status` shows of the worker."""

import asyncio
import time

import msgspec

from fiamme.agents.attempt.interruptions import TimedOut
from fiamme.agents.attempt.services import Services
from fiamme.bus.store.leases import Activity
from fiamme.bus.telemetry.metrics import Metrics

from .scheduler import Scheduler

STALE_QUEUE_SECONDS = 2.0


async def beat(services: Services, scheduler: Scheduler) -> None:
    lease, write = services.lease, None
    while True:
        report_activity(services, scheduler)
        # The write is not awaited, so only a blocked loop can make the sleep late.
        if write is None or write.done():
            write = services.ledger.beat()
        due = time.monotonic() + lease.interval
        await asyncio.sleep(lease.interval)
        if (late := time.monotonic() - due) > lease.seconds / 2:
            lease.stretch(late)
        refresh_telemetry(services)
        scheduler.give_back(STALE_QUEUE_SECONDS)


def report_activity(services: Services, scheduler: Scheduler) -> None:
    agents = {agent: Activity() for agent, _ in scheduler.queues}
    for agent, pattern in scheduler.queues:
        agents[agent].patterns.append(pattern)
    for attempt in scheduler.attempts | scheduler.abandoned:
        activity = agents[attempt.claim.agent]
        activity.running += 1
        activity.oldest = min(activity.oldest or attempt.started, attempt.started)
        activity.overdue += attempt.in_handler and isinstance(attempt.interruption, TimedOut)
    services.lease.agents = msgspec.json.encode(agents).decode()


def refresh_telemetry(services: Services) -> None:
    """A user may set an OpenTelemetry provider at any time."""
    services.tracing.refresh()
    services.broker.publisher.metrics = services.metrics or Metrics.if_wanted()
