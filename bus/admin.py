"""The operator's side of a ledger: reading it, and sending out a person's decisions."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fiamme.bus.background import Background
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.search import find_session
from fiamme.bus.broker.signals import subject_of
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.relay.notices import Notices
from fiamme.bus.relay.outbox import Outbox
from fiamme.bus.relay.signals import Signals
from fiamme.bus.store import pauses, settling, waits
from fiamme.bus.store.decisions import Target
from fiamme.bus.store.waits import Wait
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import closest, quoted
from fiamme.protocols.wire.signals import Question

from .store import decisions

log = logging.getLogger("fiamme")

R = TypeVar("R")

CATCH_UP_SECONDS = 3.0
FLUSH_SECONDS = 10.0
PAUSE_SECONDS = 10.0


class Admin:
    def __init__(self, broker: Broker, ledger: Ledger) -> None:
        self.broker, self.ledger = broker, ledger
        self._outbox = Outbox(broker, ledger)
        self._background = Background()
        ledger.on_events = self._outbox.on_events

    async def open(self) -> None:
        await self.ledger.open()
        await self._background.open()
        self._outbox.start(self._background)

    async def close(self) -> None:
        await self._outbox.flush(FLUSH_SECONDS)
        await self._background.close()
        await self.ledger.close()

    async def catch_up(self) -> None:
        """Record the verdicts and duplicates that were announced while no agent ran."""
        notices = Notices(self.broker, self.ledger)
        await notices.consumer.ensure()
        if await notices.consumer.progress() is None:
            await notices.consumer.start()
            try:
                await notices.catch_up(CATCH_UP_SECONDS)
            finally:
                await notices.close()

    async def find(self, id: str) -> Target:
        """The incident or session whose id starts with `id`."""
        prefix = decisions.check_prefix(id)
        if target := await self.ledger.read(lambda tx: decisions.find(tx, prefix)):
            return target
        if waiting := await find_session(self.broker, prefix):
            return Target("session", waiting[0].session)
        raise UsageError(
            f"no incident or session starts with {prefix}; `fiamme incidents` lists the open ones, "
            "and a session is forgotten after its retention"
        )

    async def open_waits(self, limit: int = waits.MOST_LISTED, offset: int = 0) -> list[Wait]:
        """A signal that no worker has recorded yet also ends a wait."""
        broker, read = self.broker, partial(waits.open_waits, limit=limit, offset=offset)
        if not (found := await self.ledger.read(read)):
            return []
        stream, pattern = broker.names.control_stream, subject_of(broker, "*")
        signalled = await broker.jetstream.count_by_subject(stream, pattern)
        ids = (Question(wait.tenant, wait.name, wait.key).id for wait in found)
        likely = {id for id in ids if subject_of(broker, id) in signalled}
        unanswered = await self.ledger.read(partial(waits.unanswered, questions=likely))
        await Signals(broker, self.ledger, []).fetch(unanswered)
        # A worker may have recorded an answer since the first read.
        return await self.ledger.read(read) if likely else found

    async def pause(self, agent: str) -> None:
        """Returns once every live replica has stopped starting the agent's messages."""
        await self._check_agent(agent)
        since = await self.ledger.write(partial(pauses.pause_agent, name=agent))
        deadline = time.monotonic() + PAUSE_SECONDS
        while not await self.ledger.read(partial(pauses.is_acknowledged, since=since)):
            if time.monotonic() > deadline:
                log.warning("%s is paused, but a replica has not confirmed that yet", agent)
                return
            await asyncio.sleep(0.02)

    async def unpause(self, agent: str) -> None:
        if not await self.ledger.write(partial(pauses.unpause_agent, name=agent)):
            await self._check_agent(agent)

    async def _check_agent(self, agent: str) -> None:
        records = {record.name: record for record in await self.broker.streams.registry.agents()}
        if agent not in records:
            guess = closest(str(agent), records)
            cure = f"did you mean {guess}?" if guess else "`fiamme status` lists the agents"
            raise UsageError(f"no agent named {quoted(agent)} has run here; {cure}")
        if records[agent].ledger_id != self.ledger.id:
            raise UsageError(
                f"agent {agent} uses the ledger {records[agent].ledger}; name that one"
            )

    async def decide(self, logic: Callable[[Transaction], R]) -> R:
        result = await self.ledger.write(logic)
        await settling.settle_all(self.ledger)
        if not await self._outbox.flush(FLUSH_SECONDS):
            log.warning("it is recorded, and other ledgers will hear once an agent can send it")
        return result
