"""`Core`: the internal API that `Bus`, the command line, the dashboard and the test kit share."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Self

from fiamme.agents.agent import Agent
from fiamme.agents.worker.worker import Options, Worker, running
from fiamme.bus.admin import Admin
from fiamme.bus.background import shielded
from fiamme.bus.broker.broker import Broker
from fiamme.bus.config import Project
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.migrations import location_of
from fiamme.bus.once import existing_ledger
from fiamme.bus.publish import TaskPublisher
from fiamme.bus.reports.following import Follower
from fiamme.bus.telemetry.logs import log_context
from fiamme.bus.telemetry.metrics import Metrics
from fiamme.bus.telemetry.tracing import Tracing
from fiamme.protocols.errors import UsageError

logging.getLogger("fiamme").addFilter(log_context)


class Core:
    """One project's broker connection and ledger. Use it with `async with`.

    `project` may be replaced until the core is opened.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.tracing = Tracing(payloads=project.settings.telemetry.payloads)
        self._parts: tuple[Broker, TaskPublisher] | None = None
        self._admin: Admin | None = None
        self._follower: Follower | None = None
        self._opening_admin = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        if self._parts:
            raise UsageError("this Bus is open already; share it, or make another")
        self._loop, broker = asyncio.get_running_loop(), Broker(self.project)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(broker.close)
            await broker.open()
            self._stack = stack.pop_all()
        self.tracing.connected_to(broker.connection.url)
        broker.publisher.metrics = Metrics.if_wanted()
        self._parts = broker, TaskPublisher(self.project.settings, broker, self.tracing)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._parts = self._admin = self._follower = None
        await shielded(self._stack.aclose)

    @property
    def broker(self) -> Broker:
        return self._opened()[0]

    @property
    def tasks(self) -> TaskPublisher:
        return self._opened()[1]

    def worker(
        self, agents: Sequence[Agent], options: Options
    ) -> AbstractAsyncContextManager[Worker]:
        """Run the agents for the length of an `async with`."""
        return running(agents, self.project, self.broker, self.tracing, options)

    async def admin(self, *, caught_up: bool = False) -> Admin:
        """The first call opens the ledger.

        With `caught_up`, the notices that wait in the broker are first copied into the ledger.
        """
        self._check_loop()
        async with self._opening_admin:
            if self._admin is None:
                ledger = Ledger(location_of(self.project), self.project.settings.namespace)
                admin = Admin(self.broker, ledger)
                self._stack.push_async_callback(admin.close)
                await admin.open()
                self._admin = admin
        if caught_up:
            await self._admin.catch_up()
        return self._admin

    @property
    def follower(self) -> Follower:
        broker = self.broker
        self._follower = self._follower or Follower(broker, self._existing_ledger)
        return self._follower

    async def _existing_ledger(self) -> Ledger | None:
        """A client on another host than the agents must not make an empty file of its own."""
        return (await self.admin()).ledger if self._admin or existing_ledger(self.project) else None

    def _opened(self) -> tuple[Broker, TaskPublisher]:
        if self._parts is None:
            raise UsageError("this Bus is not open; use it inside `async with Bus() as bus:`")
        self._check_loop()
        return self._parts

    def _check_loop(self) -> None:
        if self._parts and asyncio.get_running_loop() is not self._loop:
            raise UsageError(
                "this Bus was opened in another event loop, and works only there; "
                "open a Bus in each loop, or use SyncBus in code that has no loop of its own"
            )
