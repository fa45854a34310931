"""Reading a session's chunks: live as the broker republishes them, and otherwise from its store."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from fiamme.bus.background import unawaited
from fiamme.bus.broker.broker import Broker
from fiamme.protocols.errors import UsageError
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.chunks import Assembler, Chunk, Cursor

BUFFER_BYTES = 256 * 2**10
SHORTEST_QUIET, LONGEST_QUIET = 0.1, 1.0
"""After this long without a chunk, a reader asks whether the session has stopped."""


class _Live(NamedTuple):
    sequence: int
    previous: int
    """The sequence of the session's message before this one."""
    body: bytes


class ChunkReader:
    """A reader that falls behind keeps little in memory, and catches up from the store."""

    def __init__(self, broker: Broker, session: str) -> None:
        self._broker, self._session = broker, session
        self._stream, self._subject = broker.names.chunk_stream, broker.names.chunks(session)
        self._live: deque[_Live] = deque()
        self._bytes = 0
        self._position = 0
        """The sequence of the last message that was read."""
        self._is_behind, self._is_flowing = True, False
        self._wake = asyncio.Event()

    async def read(
        self, after: str | None, has_stopped: Callable[[], Awaitable[bool]]
    ) -> AsyncGenerator[Chunk, None]:
        connection = self._broker.connection
        cursor = None if after is None else await self._check(after)
        assembler = Assembler(cursor, connection.log_once)
        live = connection.subscribe(self._broker.names.live(self._session), self._on_live)
        watching = unawaited(asyncio.create_task(self._watch(has_stopped)))
        watching.add_done_callback(lambda _: self._wake.set())
        try:
            stopped = False
            while not stopped:
                self._wake.clear()
                # Handlers store their chunks before their outcome, so look first and read after.
                stopped = watching.done()
                async for sequence, body in self._new_messages(from_store=stopped):
                    self._position = sequence
                    for chunk in assembler.read(sequence, body):
                        yield chunk
                if not stopped:
                    await self._wake.wait()
            watching.result()
        finally:
            watching.cancel()
            connection.unsubscribe(live)

    async def _watch(self, has_stopped: Callable[[], Awaitable[bool]]) -> None:
        """Returns once the session has stopped. It asks only while no chunks come."""
        quiet = SHORTEST_QUIET
        while not await has_stopped():
            self._fall_behind()  # in case the last live message was lost
            position = self._position
            await asyncio.sleep(quiet)
            quiet = (
                min(quiet * 1.5, LONGEST_QUIET) if position == self._position else SHORTEST_QUIET
            )
            while self._is_flowing:
                self._is_flowing = False
                await asyncio.sleep(SHORTEST_QUIET)

    async def _new_messages(self, *, from_store: bool) -> AsyncIterator[tuple[int, bytes]]:
        if from_store or self._is_behind:
            self._is_behind = False
            walk = self._broker.jetstream.walk(self._stream, self._subject, self._position)
            async for stored in walk:
                yield stored.sequence, stored.body
        while self._live:
            sequence, previous, body = self._live.popleft()
            self._bytes -= len(body)
            if previous > self._position:
                self._fall_behind()
                return
            if sequence > self._position:
                yield sequence, body

    def _fall_behind(self) -> None:
        self._is_behind = True
        self._wake.set()

    async def _check(self, after: str) -> Cursor:
        cursor = Cursor.parse(after)
        [stored] = await self._broker.jetstream.messages([(self._stream, {"seq": cursor.sequence})])
        if stored is None or stored.subject != self._subject:
            raise UsageError(
                f"the cursor {after} has expired, or is another session's; chunks last an hour, "
                "so read without after=, or get the outcome from bus.result"
            )
        return cursor

    def _on_live(self, _: bytes, __: bytes, block: bytes | None, body: bytes) -> None:
        fields = headers.split(block or b"")
        with contextlib.suppress(KeyError, ValueError):
            sequence, previous = int(fields["nats-sequence"]), int(fields["nats-last-sequence"])
            if self._bytes > BUFFER_BYTES:
                self._live.clear()
                self._bytes = 0
            self._live.append(_Live(sequence, previous, body))
            self._bytes += len(body)
            self._is_flowing = True
            self._wake.set()
