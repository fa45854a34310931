"""What an attempt uses of the worker that runs it."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from fiamme.agents.spec import AgentSpec
from fiamme.bus.broker.broker import Broker
from fiamme.bus.chunks.sender import ChunkSender
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.user_reads import UserReads
from fiamme.bus.meter import Meter
from fiamme.bus.relay.signals import Signals
from fiamme.bus.store.leases import Lease
from fiamme.bus.telemetry.metrics import Metrics
from fiamme.bus.telemetry.tracing import Tracing
from fiamme.protocols.settings.model import Settings

from .deadline import Timers
from .dispatcher import Dispatcher
from .session_cache import SessionCache
from .waits import Wait


class AbandonedThread(NamedTuple):
    result: asyncio.Future[Any]
    failures: int
    """The message's count of failures once the thread's attempt had ended."""


@dataclass(frozen=True, kw_only=True)
class Services:
    settings: Settings
    broker: Broker
    chunks: ChunkSender
    ledger: Ledger
    lease: Lease
    tracing: Tracing
    user_reads: UserReads
    dispatcher: Dispatcher
    signals: Signals
    park_after: float
    """The seconds for which a waiting handler stays in its process."""
    on_failpoint: Callable[[Failpoint], None] | None
    sessions: SessionCache = field(default_factory=SessionCache)
    timers: Timers = field(default_factory=Timers)
    threads: dict[tuple[int, str], AbandonedThread] = field(default_factory=dict)
    """The threads of steps whose attempt was cancelled, by message number and step name."""
    waits: set[Wait] = field(default_factory=set)

    @property
    def metrics(self) -> Metrics | None:
        return self.broker.publisher.metrics

    def failpoint(self, point: Failpoint) -> None:
        if self.on_failpoint:
            self.on_failpoint(point)


@dataclass
class RunningAgent:
    spec: AgentSpec
    meter: Meter
    version: str
    state: Any = None
    """The value of the agent's lifespan."""


class Slot(Protocol):
    """One unit of a handler's `concurrency`. An attempt has one when it starts."""

    @property
    def crowded(self) -> bool:
        """Too many of this handler's attempts wait in memory."""

    def throttled(self) -> AbstractContextManager[None]:
        """Surrounds a wait for a limit or a budget. Many such waits stop new messages."""

    def release(self) -> None:
        """Let the next message start. The attempt has only its commit left."""

    def suspend(self) -> None:
        """Give up the slot while the attempt waits for other work."""

    async def acquire(self) -> bool:
        """Wait until the attempt may run. False if it has lost its claim."""

    def close(self) -> None:
        """The attempt has ended."""
