"""A worker's housekeeping: what it tells `fiamme status`, pruning, and watching its backlog."""

import asyncio
import contextlib
import logging

import msgspec

from fiamme.bus.inbox.pruning import prune
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.ledger.leases import Activity
from fiamme.bus.telemetry.metrics import Metrics
from fiamme.protocols.errors import BrokerError

from .handling import TimedOut
from .lane import Lane
from .runtime import Runtime
from .subscriptions import Subscriptions
from .sweeper import Sweeper

log = logging.getLogger("fiamme")

TIDY_SECONDS = 30.0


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
    while True:
        rules = runtime.broker.streams.rules
        with contextlib.suppress(Unavailable, BrokerError):
            await prune(runtime.ledger, rules)
            await runtime.ledger.write(sweeper.reroute)
        shortest = min(rule.retention for rule in rules.all())
        await asyncio.sleep(max(0.5, min(TIDY_SECONDS, shortest / 4)))
