"""A worker: putting its parts together, starting them, and draining them."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from fiamme.agents.agent import Agent, spec_of
from fiamme.agents.attempt.dispatcher import Dispatcher
from fiamme.agents.attempt.services import RunningAgent, Services
from fiamme.agents.spec import AgentSpec, Lifespan
from fiamme.agents.version import source_version
from fiamme.bus.background import Background, shielded
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.consumer import PullConsumer
from fiamme.bus.chunks.sender import ChunkSender
from fiamme.bus.config import Project
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.migrations import location_of
from fiamme.bus.ledger.transaction import Event
from fiamme.bus.ledger.user_reads import UserReads
from fiamme.bus.meter import Embedder, Meter
from fiamme.bus.relay.notices import Notices, read_verdict
from fiamme.bus.relay.outbox import Outbox
from fiamme.bus.relay.signals import Signals
from fiamme.bus.reports.progress import LedgerView
from fiamme.bus.reports.queries import Responder
from fiamme.bus.reports.schedules import define
from fiamme.bus.store import stalls
from fiamme.bus.store.agent_tables import create_tables
from fiamme.bus.store.leases import Lease
from fiamme.bus.telemetry.tracing import Tracing
from fiamme.protocols.errors import FiammeError, UsageError

from . import events, heartbeat
from .delivery_check import DeliveryCheck
from .idleness import Idleness
from .maintenance import Maintenance
from .poller import Poller
from .queue import HandlerQueue
from .registration import Registration
from .scheduler import Scheduler
from .schedules import Ticker
from .subscriptions import Subscriptions
from .watchdog import Watchdog

log = logging.getLogger("fiamme")

FLUSH_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class Options:
    embed: Embedder | None = None
    max_messages: int | None = None
    """Start no more attempts than this."""
    before_start: Callable[[], None] | None = None
    """Called once the lifespans have run."""
    on_failpoint: Callable[[Failpoint], None] | None = None
    """For crash tests."""
    park_after: float = 1.0
    run_schedules: bool = True
    """The test kit fires ticks itself."""


@asynccontextmanager
async def running(
    agents: Sequence[Agent], project: Project, broker: Broker, tracing: Tracing, options: Options
) -> AsyncIterator["Worker"]:
    """Enters when the agents are ready, and drains on exit."""
    worker = Worker(_specs(agents), project, broker, tracing, options)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(shielded, worker.close)
        await worker.open()
        for agent in worker.agents:
            if agent.spec.lifespan:
                agent.state = await stack.enter_async_context(_manager(agent.spec.lifespan))
        stack.push_async_callback(shielded, worker.drain)
        if options.before_start:
            options.before_start()
        await worker.start()
        yield worker
    if worker.scheduler.failure:
        raise worker.scheduler.failure


class Worker:
    def __init__(
        self,
        specs: list[AgentSpec],
        project: Project,
        broker: Broker,
        tracing: Tracing,
        options: Options,
    ) -> None:
        self._project, self._options, settings = project, options, project.settings
        lease = Lease(settings.worker.lease)
        ledger = Ledger(location_of(project), settings.namespace, lease)
        self.services = services = Services(
            settings=settings,
            broker=broker,
            chunks=ChunkSender(broker),
            ledger=ledger,
            lease=lease,
            tracing=tracing,
            user_reads=UserReads(ledger),
            dispatcher=Dispatcher(ledger, settings.limits, lease.id),
            signals=Signals(broker, ledger, [spec.name for spec in specs]),
            park_after=options.park_after,
            on_failpoint=options.on_failpoint,
        )
        shared = Meter(settings.drift, options.embed)
        source = source_version(h.function for spec in specs for h in spec.handlers.values())
        self.agents = [
            RunningAgent(
                spec,
                Meter(settings.drift, spec.embed) if spec.embed else shared,
                spec.version or source,
            )
            for spec in specs
        ]
        queues = [
            HandlerQueue(a, h, tenant_slots=settings.has_tenant_slots)
            for a in self.agents
            for h in a.spec.handlers.values()
        ]
        self._outbox = outbox = Outbox(broker, ledger)
        self.scheduler = scheduler = Scheduler(services, outbox, queues, options.max_messages)
        self.idleness = Idleness(scheduler, outbox, ledger, self._consumers)
        self.tickers = [
            Ticker(services, q, q.handler.schedule) for q in queues if q.handler.schedule
        ]
        self._registration = Registration(broker, ledger, specs)
        self._subscriptions = Subscriptions(services, scheduler, self._registration)
        self._poller = Poller(services, scheduler, outbox)
        self._maintenance = Maintenance(services, specs)
        self.watchdog = Watchdog(services, scheduler)
        self.delivery_check = DeliveryCheck(services, specs)
        outbox.on_due = self.delivery_check.note_due
        self._notices: Notices | None = None
        self._verdict_subscription = 0
        # If a task fails, the worker stops. The outbox outlives the others, to send their rows.
        self._tasks, self._sender = Background(scheduler.fail), Background(scheduler.fail)
        ledger.on_events, ledger.on_damage = self._on_events, scheduler.fail
        outbox.on_capacity, outbox.on_failpoint = scheduler.advance_all, options.on_failpoint
        scheduler.on_credit = self._request_messages

    async def open(self) -> None:
        services, ledger = self.services, self.services.ledger
        await self._tasks.open()
        await self._sender.open()
        self._outbox.start(self._sender)
        self._sender.start(services.chunks.run, "chunks")
        heartbeat.report_activity(services, self.scheduler)
        await ledger.open(verify=True)
        ledger.retry_on_outage = True
        await ledger.write(lambda tx: None)  # takes the lease, so `fiamme ledger move` sees us
        self._tasks.start(partial(heartbeat.beat, services, self.scheduler), "heartbeat")
        await self._registration.register()
        for agent in self.agents:
            if agent.spec.schema:
                await create_tables(ledger, agent.spec.name, agent.spec.schema)
        await self._registration.put_rules_in_force(own=self._project.has_rules)

    async def start(self) -> None:
        services, ledger, broker = self.services, self.services.ledger, self.services.broker
        self.scheduler.start()
        heartbeat.refresh_telemetry(services)
        # One process records a verdict in the shared ledger, but every process hears it at once.
        self._verdict_subscription = broker.connection.subscribe(
            f"{broker.names.internal}notice.verdict.*", self._on_verdict
        )
        self._notices = Notices(broker, ledger)
        await self._notices.consumer.start()
        await self._notices.catch_up(10)
        await ledger.write(services.lease.take_over)
        await self._maintenance.follow_deploy()
        for name in (agent.spec.name for agent in self.agents):
            own = [ticker.definition for ticker in self.tickers if ticker.agent == name]
            await ledger.write(partial(define, agent=name, schedules=own))
        for ticker in self.tickers if self._options.run_schedules else ():
            await ticker.tick()
            self._tasks.start(partial(ticker.run, lambda: self.scheduler.accepting), "schedule")
        self._tasks.start(services.dispatcher.run, "permits")
        await services.signals.start(self._tasks)
        await self._poller.poll()
        await self._subscriptions.start(self._tasks)
        self._tasks.start(self._poller.run, "poller")
        self._tasks.start(self._maintenance.run, "maintenance")
        self._tasks.start(self._maintenance.settle, "settling")
        self._tasks.start(self._maintenance.watch_backlog, "backlog")
        self._tasks.start(self.watchdog.run, "watchdog")
        self._tasks.start(Responder(broker, LedgerView(broker, ledger), self._tasks).run, "queries")
        self._tasks.start(self.delivery_check.run, "delivery check")

    async def until_finished(self, *, or_idle: bool = False) -> None:
        waits: list[asyncio.Task[Any]] = [asyncio.create_task(self.scheduler.finished.wait())]
        if or_idle:
            waits.append(asyncio.create_task(self.idleness.until_idle()))
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for wait in waits:
                wait.cancel()

    async def drain(self) -> None:
        """Take no more, and let handlers finish. A second cancellation ends the grace time."""
        self.scheduler.stop_accepting()
        try:
            await self._subscriptions.stop()
            self.scheduler.give_back()
            await self.scheduler.let_finish(self.services.settings.worker.grace)
        finally:
            await self.scheduler.cancel_attempts()

    async def close(self) -> None:
        services, ledger = self.services, self.services.ledger
        self.scheduler.stop_accepting()
        ledger.retry_on_outage = False
        async with AsyncExitStack() as stack:
            stack.push_async_callback(ledger.close)
            stack.push_async_callback(services.user_reads.close)
            for meter in {agent.meter for agent in self.agents}:
                stack.callback(meter.close)
            stack.push_async_callback(self._end_lease)
            stack.push_async_callback(self._sender.close)
            await self._tasks.close()
            services.signals.close()
            services.broker.connection.unsubscribe(self._verdict_subscription)
            if self._notices:
                await self._notices.close()
                with contextlib.suppress(FiammeError):
                    await ledger.write(lambda tx: None)
            if services.broker.connection.up.is_set():
                await self._outbox.flush(FLUSH_SECONDS)

    async def _end_lease(self) -> None:
        ledger = self.services.ledger
        if ledger.id:
            ledger.on_events = lambda events: None
            try:
                await ledger.drain()
                await ledger.write(self.services.lease.end)
                await ledger.write(stalls.end_finished)
            except FiammeError as error:
                log.warning("%s. This worker's messages pass on when its lease lapses", error)

    def _consumers(self) -> list[PullConsumer] | None:
        if self._subscriptions.is_behind:
            return None
        notices = [self._notices.consumer] if self._notices else []
        return (
            self._subscriptions.unpaused_consumers() + self.services.signals.consumers() + notices
        )

    def _request_messages(self, queue: HandlerQueue) -> None:
        self._subscriptions.pull(queue)
        # The end of a schedule's run may let its next one start.
        if (queue.backlog or queue.handler.schedule) and self.scheduler.credit(queue) > 0:
            self._poller.wake()

    def _on_events(self, committed: list[Event]) -> None:
        events.dispatch(committed, self.services, self.scheduler, self._poller, self._maintenance)
        self._outbox.on_events(committed)

    def _on_verdict(self, _: bytes, __: bytes, block: bytes | None, body: bytes) -> None:
        if verdict := read_verdict(body):
            self.services.sessions.add_verdict(verdict)
            self.watchdog.on_verdict(verdict.session)


def _specs(agents: Sequence[Agent]) -> list[AgentSpec]:
    if not agents or not all(isinstance(agent, Agent) for agent in agents):
        raise UsageError("pass one or more agents, as in bus.serve(writer, publisher)")
    specs = [spec_of(agent) for agent in agents]
    names = [spec.name for spec in specs]
    for spec in specs:
        if names.count(spec.name) > 1:
            raise UsageError(f"two agents are named {spec.name}; give each its own name")
        if not spec.handlers:
            raise UsageError(f"agent {spec.name} has no handler; add one with @agent.on(subject)")
    return specs


def _manager(lifespan: Lifespan) -> AbstractAsyncContextManager[Any]:
    if inspect.isasyncgenfunction(lifespan):
        return asynccontextmanager(lifespan)()
    manager = lifespan if isinstance(lifespan, AbstractAsyncContextManager) else lifespan()
    if not isinstance(manager, AbstractAsyncContextManager):
        raise UsageError("lifespan= takes an async context manager; use @asynccontextmanager")
    return manager
