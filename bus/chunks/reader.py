"""Reading a session's chunks: live as the broker republishes them, and otherwise from its store."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import NamedTuple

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
        self._arrived = asyncio.Event()

    async def read(
        self, after: str | None, has_stopped: Callable[[], Awaitable[bool]]
    ) -> AsyncGenerator[Chunk, None]:
        connection = self._broker.connection
        cursor = None if after is None else await self._check(after)
        assembler = Assembler(cursor, connection.log_once)
        live = connection.subscribe(self._broker.names.live(self._session), self._on_live)
        try:
            position, quiet = 0, SHORTEST_QUIET
            while True:
                # Handlers store their chunks before their outcome, so ask first and read after.
                stopped = await has_stopped()
                walk = self._broker.jetstream.walk(self._stream, self._subject, position)
                async for stored in walk:
                    position, quiet = stored.sequence, SHORTEST_QUIET
                    for chunk in assembler.read(position, stored.body):
                        yield chunk
                if stopped:
                    return
                while (message := await self._next(quiet)) and message.previous <= position:
                    if message.sequence > position:
                        position, quiet = message.sequence, SHORTEST_QUIET
                        for chunk in assembler.read(position, message.body):
                            yield chunk
                quiet = min(quiet * 1.5, LONGEST_QUIET)
        finally:
            connection.unsubscribe(live)

    async def _check(self, after: str) -> Cursor:
        cursor = Cursor.parse(after)
        [stored] = await self._broker.jetstream.messages([(self._stream, {"seq": cursor.sequence})])
        if stored is None or stored.subject != self._subject:
            raise UsageError(
                f"the cursor {after} has expired, or is another session's; chunks last an hour, "
                "so read without after=, or get the outcome from bus.result"
            )
        return cursor

    async def _next(self, timeout: float) -> _Live | None:
        if not self._live:
            self._arrived.clear()
            timer = asyncio.get_running_loop().call_later(timeout, self._arrived.set)
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()
        if not self._live:
            return None
        self._bytes -= len(self._live[0].body)
        return self._live.popleft()

    def _on_live(self, _: bytes, __: bytes, block: bytes | None, body: bytes) -> None:
        fields = headers.split(block or b"")
        with contextlib.suppress(KeyError, ValueError):
            sequence, previous = int(fields["nats-sequence"]), int(fields["nats-last-sequence"])
            if self._bytes > BUFFER_BYTES:
                self._live.clear()
                self._bytes = 0
            self._live.append(_Live(sequence, previous, body))
            self._bytes += len(body)
            self._arrived.set()
