"""Following one task: from the client's own ledger, and by asking the workers of any other."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

import msgspec

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.client import Refused
from fiamme.bus.chunks.reader import ChunkReader
from fiamme.bus.ledger.ledger import Ledger
from fiamme.protocols.errors import NoAnswer, UsageError
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.chunks import Chunk
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.queries import Progress

from .progress import LedgerView, SessionInfo
from .queries import SESSION, query

SHORTEST_POLL, LONGEST_POLL = 0.02, 0.5
REPLY_SECONDS = 0.5
REGISTRY_SECONDS = 1.0


class Follower:
    """`open_ledger` gives None while the client has no ledger."""

    def __init__(self, broker: Broker, open_ledger: Callable[[], Awaitable[Ledger | None]]) -> None:
        self._broker, self._open_ledger = broker, open_ledger
        self._view: LedgerView | None = None
        self._ledgers: set[str] = set()
        self._ledgers_read = -REGISTRY_SECONDS
        self._reading = asyncio.Lock()

    async def info(self, session: str) -> SessionInfo | None:
        if isinstance(session, str) and not SESSION.fullmatch(session):
            return None
        _check(session)
        view = await self._own()
        return await view.info(session) if view else None

    def stream(
        self, session: str, after: str | None, latest: dict[str, Progress]
    ) -> AsyncGenerator[Chunk, None]:
        """Keeps in `latest` what each ledger has said of the session."""
        _check(session)

        async def has_stopped() -> bool:
            # A ledger whose workers have fallen silent keeps its last word.
            before, view, others = latest.copy(), await self._own(), await self._other_ledgers()
            if view:
                latest[view.ledger.id] = await view.progress(session)
            if others:
                latest.update(await self._progress_elsewhere(session, others))
            known = [progress.stopped for progress in latest.values() if progress.state]
            # A message may pass between ledgers while they are asked, so two rounds must agree.
            return bool(known) and all(known) and (not others or latest == before)

        return ChunkReader(self._broker, session).read(after, has_stopped)

    async def emitted(self, session: str) -> list[object]:
        """What a reader that obeys resets would have by now."""

        async def at_once() -> bool:
            return True

        _check(session)
        kept: list[Chunk] = []
        async for chunk in ChunkReader(self._broker, session).read(None, at_once):
            if chunk.reset:
                kept = [each for each in kept if each.part != chunk.part]
            else:
                kept.append(chunk)
        return [chunk.data for chunk in kept]

    async def result(self, session: str, timeout: float | None) -> Answer:
        """Ledgers have the results of keyed tasks, and the broker those of requests."""
        _check(session)
        deadline, pause = None if timeout is None else time.monotonic() + timeout, SHORTEST_POLL
        retention = max(rule.retention for rule in self._broker.streams.rules.all())
        with self._broker.listen(session) as listener:
            answered = await listener.earlier(retention)
            while not (answer := answered or await self._outcome(session)):
                if deadline is not None and (pause := min(pause, deadline - time.monotonic())) <= 0:
                    raise NoAnswer(
                        f"no result in {timeout:g} s; the task may still be handled: "
                        f"see `fiamme trace {session[:12]}`"
                    )
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        answered = await listener.next()
                pause = min(pause * 1.5, LONGEST_POLL)
        return answer

    async def _outcome(self, session: str) -> Answer | None:
        view = await self._own()
        if view and (answer := await view.outcome(session)):
            return answer
        if await self._other_ledgers():
            with self._unless_unanswered():
                async with (
                    asyncio.timeout(REPLY_SECONDS),
                    query(self._broker, "result", session) as replies,
                ):
                    block, body = await replies.get()
                    return Answer.read(headers.split(block), body)
        return None

    async def _progress_elsewhere(self, session: str, ledgers: set[str]) -> dict[str, Progress]:
        found: dict[str, Progress] = {}
        with self._unless_unanswered():
            async with (
                asyncio.timeout(REPLY_SECONDS),
                query(self._broker, "state", session) as replies,
            ):
                while found.keys() < ledgers:
                    with contextlib.suppress(ValueError, RecursionError):
                        progress = msgspec.json.decode((await replies.get())[1], type=Progress)
                        if progress.ledger in ledgers:
                            found[progress.ledger] = progress
        return found

    def _unless_unanswered(self) -> contextlib.suppress:
        """A client with a ledger of its own can do without the permission to ask."""
        return contextlib.suppress(TimeoutError, *([Refused] if self._view else []))

    async def _own(self) -> LedgerView | None:
        if not self._view and (ledger := await self._open_ledger()):
            self._view = self._view or LedgerView(self._broker, ledger)
        return self._view

    async def _other_ledgers(self) -> set[str]:
        asked = time.monotonic()
        async with self._reading:
            if self._ledgers_read < asked - REGISTRY_SECONDS:
                agents = await self._broker.streams.registry.agents()
                self._ledgers, self._ledgers_read = {agent.ledger_id for agent in agents}, asked
        return self._ledgers - {self._view.ledger.id} if self._view else self._ledgers


def _check(session: object) -> None:
    if not isinstance(session, str) or not SESSION.fullmatch(session):
        raise UsageError("a session's id is 32 hex digits; pass the `session` of a receipt")
