"""Running agents: starting them, keeping them going, and letting them finish."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import anyio

from fiamme.agents.agent import Agent, Lifespan
from fiamme.agents.attempt.attempt import ShuttingDown
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.consumer import PullConsumer
from fiamme.bus.config import Project
from fiamme.bus.ledger.migrations import location_of
from fiamme.bus.meter import Meter
from fiamme.bus.relay.notices import Notices, read_verdict
from fiamme.bus.store import claims
from fiamme.bus.telemetry.tracing import Tracing
from fiamme.protocols.errors import FiammeError, UsageError

from . import events as news
from . import idleness
from . import maintenance as upkeep
from . import registration as enrolment
from .poller import Sweeper
from .queue import Lane
from .runtime import Member, Options, Runtime
from .schedules import Ticker
from .subscriptions import Subscriptions

log = logging.getLogger("fiamme")

CANCEL_SECONDS = 2.0
FLUSH_SECONDS = 5.0


@asynccontextmanager
async def running(
    agents: Sequence[Agent], project: Project, broker: Broker, tracing: Tracing, options: Options
) -> AsyncIterator["Worker"]:
    """Enters when the agents are ready, and drains on exit."""
    _check(agents)
    worker = Worker(agents, project, broker, tracing, options)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(shielded, worker.close)
        await worker.open()
        for member in worker.members:
            if member.agent._lifespan:
                member.state = await stack.enter_async_context(_manager(member.agent._lifespan))
        stack.push_async_callback(shielded, worker.drain)
        if options.before_start:
            options.before_start()
        await worker.start()
        yield worker
    if worker.runtime.failure:
        raise worker.runtime.failure


async def shielded(cleanup: Callable[[], Awaitable[None]]) -> None:
    """Inside a cancelled anyio scope, every await would raise."""
    with anyio.CancelScope(shield=True):
        await cleanup()


class Worker:
    def __init__(
        self,
        agents: Sequence[Agent],
        project: Project,
        broker: Broker,
        tracing: Tracing,
        options: Options,
    ) -> None:
        self._project = project
        settings = project.settings
        shared = Meter.create(settings.drift, options.embed)
        self.members = [
            Member(agent, Meter.create(settings.drift, agent._embed) if agent._embed else shared)
            for agent in agents
        ]
        self.runtime = runtime = Runtime(settings, broker, tracing, location_of(project), options)
        self.lanes = {
            (member.agent.name, pattern): Lane(runtime, member, handler)
            for member in self.members
            for pattern, handler in member.agent._handlers.items()
        }
        self._subscriptions = Subscriptions(runtime, list(self.lanes.values()))
        self._sweeper = Sweeper(runtime, self.lanes)
        self._notices: Notices | None = None
        self._hearing = 0
        runtime.ledger.on_commit = partial(news.spread, runtime)
        runtime.ledger.on_damage = runtime.fail
        runtime.on_room = runtime.outbox.on_room = self._advance
        runtime.on_lapse = partial(self._give_back, 0.0)
        if options.boundary:
            runtime.outbox.on_boundary = runtime.reach

    async def open(self) -> None:
        runtime = self.runtime
        upkeep.report(runtime, self.lanes)
        await runtime.ledger.open(verify=True)
        runtime.ledger.wait_out_outages(True)
        await runtime.ledger.write(lambda tx: None)  # the lease, so that a ledger move sees us
        runtime.start_duty(self._beat(), "heartbeat")
        for member in self.members:
            member.since = await enrolment.enrol(member.agent, runtime.broker, runtime.ledger)
            await enrolment.create_tables(member.agent, runtime.ledger)
        streams = runtime.broker.streams
        await (streams.apply() if self._project.has_rules else streams.repair())

    async def start(self) -> None:
        runtime, broker = self.runtime, self.runtime.broker
        runtime.context = contextvars.copy_context()
        upkeep.refresh_telemetry(runtime)
        # Every process hears a verdict at once, whichever records it in their shared ledger.
        self._hearing = broker.connection.subscribe(
            f"{broker.names.internal}notice.verdict.*", self._hear
        )
        self._notices = Notices(broker, runtime.ledger)
        await self._notices.feed.start()
        await self._notices.catch_up(10)
        await runtime.ledger.write(runtime.lease.take_over)
        await runtime.ledger.write(self._sweeper.reroute)
        for lane in self.lanes.values():
            if lane.handler.schedule:
                ticker = Ticker(lane, lane.handler.schedule)
                await ticker.tick()
                runtime.start_duty(ticker.run(), "schedule")
        await self._sweeper.sweep()
        await self._subscriptions.start()
        runtime.start_duty(self._sweeper.run(), "sweeper")
        runtime.start_duty(upkeep.tidy(runtime, self._sweeper, self._subscriptions), "upkeep")

    async def until_finished(self, *, or_idle: bool = False) -> None:
        waits: list[asyncio.Task[Any]] = [asyncio.create_task(self.runtime.finished.wait())]
        if or_idle:
            idle = idleness.until_idle(self.runtime, self.lanes, self.feeds)
            waits.append(asyncio.create_task(idle))
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for wait in waits:
                wait.cancel()

    def feeds(self) -> list[PullConsumer]:
        return self._subscriptions.feeds() + ([self._notices.feed] if self._notices else [])

    async def drain(self) -> None:
        """Take no more, and let handlers finish. A second cancellation ends the grace time."""
        runtime = self.runtime
        runtime.accepting = False
        try:
            await self._subscriptions.stop()
            self._give_back(0.0)
            deadline = time.monotonic() + runtime.settings.worker.grace
            # One that waits for a sub-task may wait for this very worker, which starts no more.
            while time.monotonic() < deadline and not all(h.waiting for h in runtime.handlings):
                await asyncio.wait([h.task for h in runtime.handlings], timeout=0.05)
        finally:
            await asyncio.sleep(0)  # a task that has not begun cannot clean up after a cancel
            for handling in runtime.handlings:
                handling.cancel(ShuttingDown())
            if runtime.handlings:
                await asyncio.wait([h.task for h in runtime.handlings], timeout=CANCEL_SECONDS)

    async def close(self) -> None:
        runtime = self.runtime
        runtime.accepting = False
        runtime.ledger.wait_out_outages(False)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(runtime.ledger.close)
            stack.push_async_callback(runtime.user_reads.close)
            for meter in {member.meter for member in self.members}:
                stack.callback(meter.close)
            stack.push_async_callback(self._say_goodbye)
            stack.push_async_callback(runtime.outbox.close)
            await runtime.stop_duties()
            runtime.broker.connection.unsubscribe(self._hearing)
            if self._notices:
                await self._notices.close()
                with contextlib.suppress(FiammeError):
                    await runtime.ledger.write(lambda tx: None)
            if runtime.broker.connection.up.is_set():
                await runtime.outbox.flush(FLUSH_SECONDS)

    async def _say_goodbye(self) -> None:
        runtime = self.runtime
        if runtime.ledger.id:
            runtime.ledger.on_commit = lambda tx: None
            try:
                await runtime.ledger.write(runtime.lease.end)
            except FiammeError as error:
                log.warning("%s. This worker's messages pass on when its lease lapses", error)

    async def _beat(self) -> None:
        runtime, beat = self.runtime, None
        while True:
            upkeep.report(runtime, self.lanes)
            # Any write renews the lease. It is not awaited, so that only the loop can make us late.
            if beat is None or beat.done():
                beat = runtime.ledger.write(lambda tx: None)
                beat.add_done_callback(lambda done: done.exception())
            due = time.monotonic() + runtime.lease.interval
            await asyncio.sleep(runtime.lease.interval)
            if (late := time.monotonic() - due) > runtime.lease.seconds / 2:
                runtime.lease.stretch(late)
            upkeep.refresh_telemetry(runtime)
            self._give_back()

    def _give_back(self, *older_than: float) -> None:
        if evicted := [claim for lane in self.lanes.values() for claim in lane.evict(*older_than)]:
            written = self.runtime.ledger.write(partial(claims.give_back, claims=evicted))
            written.add_done_callback(lambda done: done.exception())

    def _advance(self) -> None:
        for lane in self.lanes.values():
            lane.advance()

    def _hear(self, _: bytes, __: bytes, block: bytes | None, body: bytes) -> None:
        if verdict := read_verdict(body):
            self.runtime.standings.learn(verdict)


def _check(agents: Sequence[Agent]) -> None:
    if not agents or not all(isinstance(agent, Agent) for agent in agents):
        raise UsageError("pass one or more agents, as in bus.serve(writer, publisher)")
    names = [agent.name for agent in agents]
    for agent in agents:
        if names.count(agent.name) > 1:
            raise UsageError(f"two agents are named {agent.name}; give each its own name")
        if not agent._handlers:
            raise UsageError(f"agent {agent.name} has no handler; add one with @agent.on(subject)")


def _manager(lifespan: Lifespan) -> AbstractAsyncContextManager[Any]:
    if inspect.isasyncgenfunction(lifespan):
        return asynccontextmanager(lifespan)()
    manager = lifespan if isinstance(lifespan, AbstractAsyncContextManager) else lifespan()
    if not isinstance(manager, AbstractAsyncContextManager):
        raise UsageError("lifespan= takes an async context manager; use @asynccontextmanager")
    return manager
