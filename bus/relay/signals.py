"""Bringing signals into the ledger, and waking parked messages whose time has come."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from fiamme.bus.background import Background
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.consumer import Delivery, PullConsumer
from fiamme.bus.broker.signals import read_answer, subject_of
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Event
from fiamme.bus.store import waits
from fiamme.protocols.errors import BrokerError

BATCH = 256
POLL_SECONDS = 1.0
"""How soon this worker notices a message that another replica has parked."""


class Signals:
    """An agent gets a consumer of signals with its first wait. Its replicas share it.

    Replicas get signals in any order, so a delivery only prompts a look at the question's subject.
    """

    def __init__(self, broker: Broker, ledger: Ledger, agents: list[str]) -> None:
        self._broker, self._ledger, self._agents = broker, ledger, agents
        self._consumers: dict[str, PullConsumer] = {}
        self._starting = asyncio.Lock()
        self._delivered: list[tuple[str, Delivery]] = []
        self._unrecorded = 0
        self._has_deliveries, self._has_parked = asyncio.Event(), asyncio.Event()
        self.listener_count = 0
        self._listeners: defaultdict[str, set[asyncio.Event]] = defaultdict(set)

    def consumers(self) -> list[PullConsumer]:
        return list(self._consumers.values())

    async def start(self, background: Background) -> None:
        await self._wake_due()
        background.start(self._keep_waking, "parked messages")
        background.start(self._keep_recording, "signals")

    def close(self) -> None:
        for consumer in self._consumers.values():
            consumer.close()

    async def follow(self, agent: str) -> None:
        if agent in self._consumers:
            return  # the lock lets one waiter through for each turn of the event loop
        async with self._starting:
            if agent not in self._consumers:
                consumer = PullConsumer(
                    self._broker.jetstream,
                    self._broker.streams,
                    stream=self._broker.names.control_stream,
                    consumer=self._broker.names.signal_consumer(agent),
                    filter=subject_of(self._broker, "*"),
                    credit=lambda: BATCH - self._unrecorded,
                    receive=partial(self._receive, agent),
                )
                await consumer.start()
                self._consumers[agent] = consumer

    async def fetch(self, questions: dict[str, float]) -> bool:
        """Copy their answers from the broker to the ledger. False if none has an answer."""
        reads = (read_answer(self._broker, id, since) for id, since in questions.items())
        signals = zip(questions, await asyncio.gather(*reads), strict=True)
        if found := {id: signal for id, signal in signals if signal}:
            await self._ledger.submit(waits.answer, found)
        return bool(found)

    @contextlib.contextmanager
    def listening(self, question: str) -> Iterator[asyncio.Event]:
        """The event is set when this process records the question's answer."""
        event = asyncio.Event()
        self._listeners[question].add(event)
        self.listener_count += 1
        try:
            yield event
        finally:
            self.listener_count -= 1
            self._listeners[question].discard(event)
            if not self._listeners[question]:
                del self._listeners[question]

    def on_event(self, event: Event) -> None:
        if isinstance(event, waits.Parked):
            self._has_parked.set()
        elif isinstance(event, waits.Answered):
            for question in event.questions:
                for listener in self._listeners.get(question, ()):
                    listener.set()

    def _receive(self, agent: str, delivery: Delivery) -> None:
        self._delivered.append((agent, delivery))
        self._unrecorded += 1
        self._has_deliveries.set()

    async def _keep_recording(self) -> None:
        while await self._has_deliveries.wait():
            self._has_deliveries.clear()
            batch, self._delivered = self._delivered, []
            ids = {d.subject.rpartition(b".")[2].decode(errors="replace") for _, d in batch}
            # What is not acknowledged comes again.
            with contextlib.suppress(BrokerError, Unavailable):
                known = partial(waits.unanswered, questions=set(filter(str.isalnum, ids)))
                await self.fetch(await self._ledger.read(known))
                for agent, consumer in self._consumers.items():
                    consumer.acknowledge([d.ack for to, d in batch if to == agent])
            self._unrecorded -= len(batch)
            for consumer in self._consumers.values():
                consumer.pull()

    async def _keep_waking(self) -> None:
        while True:
            self._has_parked.clear()
            pause = POLL_SECONDS
            with contextlib.suppress(BrokerError, Unavailable):
                pause = await self._wake_due()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._has_parked.wait()

    async def _wake_due(self) -> float:
        """Returns how long to wait before the next look."""
        due_in = await self._ledger.read(partial(waits.next_parked, agents=self._agents))
        if due := [agent for agent, seconds in due_in.items() if seconds <= 0]:
            await self._ledger.write(partial(waits.wake_due, agents=due))
        for agent in due_in:
            await self.follow(agent)
        return max(0.0, min([POLL_SECONDS, *due_in.values()]))
