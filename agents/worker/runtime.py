"""What all the parts of one worker share."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fiamme.agents.agent import Agent
from fiamme.bus.broker.broker import Broker
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.user_reads import UserReads
from fiamme.bus.meter import Embedder, Meter
from fiamme.bus.relay.outbox import Outbox
from fiamme.bus.store.leases import Lease
from fiamme.bus.store.sessions import Standings
from fiamme.bus.telemetry.metrics import Metrics
from fiamme.bus.telemetry.tracing import Tracing
from fiamme.protocols.settings.model import Settings

if TYPE_CHECKING:
    from fiamme.agents.attempt.attempt import Handling

log = logging.getLogger("fiamme")

Boundary = Callable[[str, "Handling | None"], None]


@dataclass(frozen=True, kw_only=True)
class Options:
    embed: Embedder | None = None
    max_messages: int | None = None
    """Start no more handlings than this."""
    before_start: Callable[[], None] | None = None
    """Called once the lifespans have run."""
    boundary: Boundary | None = None
    """For crash tests. Called after "claim", "ack", "handler", "commit", "publish", "forget", and
    around steps and effects: "step ran", "step", "checked", "before effect", "after effect",
    "effect"."""


@dataclass
class Member:
    """An agent, as this worker runs it."""

    agent: Agent
    meter: Meter
    state: Any = None
    since: float | None = None
    """It takes only messages published after this."""


class Runtime:
    def __init__(
        self, settings: Settings, broker: Broker, tracing: Tracing, location: str, options: Options
    ) -> None:
        self.settings, self.broker, self.tracing, self.options = settings, broker, tracing, options
        self.lease = Lease(settings.worker.lease)
        self.ledger = Ledger(location, settings.namespace, self.lease)
        self.outbox = Outbox(broker, self.ledger)
        self.user_reads = UserReads(self.ledger)
        self.standings = Standings()
        self.metrics: Metrics | None = None
        self.context = contextvars.copy_context()
        self.handlings: set[Handling] = set()
        self.abandoned: dict[tuple[int, str], asyncio.Future[Any]] = {}
        """The threads of steps whose attempt was cut short, by handling and name."""
        self.called: set[str] = set()
        self.allowance = options.max_messages
        self.accepting = True
        self.paused = False
        """While a message has its last trial, so that nothing else can be taken for the killer."""
        self.trial = asyncio.Lock()
        self.look_in_ledger = asyncio.Event()
        self.finished = asyncio.Event()
        """The worker has used its allowance, or cannot go on."""
        self.failure: BaseException | None = None
        self.on_room: Callable[[], None] = lambda: None
        self.on_lapse: Callable[[], None] = lambda: None
        self._duties: set[asyncio.Task[None]] = set()

    def reach(self, boundary: str, handling: "Handling | None" = None) -> None:
        if self.options.boundary:
            self.options.boundary(boundary, handling)

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            self.failure, self.accepting = error, False
            log.critical("the worker has to stop: %s", error)
            self.finished.set()

    def start_duty(self, duty: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        """Run a background task. If it fails the worker stops, rather than limp on."""

        def ended(task: asyncio.Task[None]) -> None:
            self._duties.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(duty, name=f"fiamme {name}")
        task.add_done_callback(ended)
        self._duties.add(task)
        return task

    async def stop_duties(self) -> None:
        for task in self._duties:
            task.cancel()
        if self._duties:
            await asyncio.wait(self._duties)
