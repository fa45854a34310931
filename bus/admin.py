"""The operator's side of a ledger: reading it, and sending out a person's decisions."""

import logging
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
from fiamme.bus.store import waits
from fiamme.bus.store.decisions import Target
from fiamme.bus.store.waits import Wait
from fiamme.protocols.errors import UsageError
from fiamme.protocols.wire.signals import Question

from .store import decisions

log = logging.getLogger("fiamme")

R = TypeVar("R")

CATCH_UP_SECONDS = 3.0
FLUSH_SECONDS = 10.0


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
        if await Signals(broker, self.ledger, []).fetch(unanswered):
            return await self.ledger.read(read)
        return found

    async def decide(self, logic: Callable[[Transaction], R]) -> R:
        result = await self.ledger.write(logic)
        if not await self._outbox.flush(FLUSH_SECONDS):
            log.warning("it is recorded, and other ledgers will hear once an agent can send it")
        return result
