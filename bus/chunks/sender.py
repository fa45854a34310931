"""Sending a process's chunks in batches, with one message in flight for each session."""

import asyncio
import contextlib
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.connection import Reply
from fiamme.bus.broker.jetstream import ApiError, is_transient
from fiamme.protocols.errors import BrokerError, UsageError
from fiamme.protocols.wire.chunks import Run, Segment, encode_chunk

MAX_UNSENT_BYTES = 32 * 2**20
MESSAGE_BYTES = 256 * 2**10
CHUNK_OVERHEAD = 150
"""About what a queued chunk takes in memory beyond its data."""
HEADROOM = 4096
"""For a part's name, and the headers that the broker adds."""
WAIT_SECONDS = 5.0
PAUSE_PER_SESSION = 0.0002
SHORTEST_PAUSE, LONGEST_PAUSE = 0.003, 0.05


@dataclass(eq=False)
class PartRun:
    session: str
    part: str
    run: Run
    emitted: int = 0


class _Queued(NamedTuple):
    run: PartRun
    offset: int
    data: bytes
    """JSON. Empty if this only says that the run began."""
    binary: bool = False


@dataclass
class _Queue:
    items: deque[_Queued] = field(default_factory=deque)
    has_data: bool = False
    removed: int = 0
    waiters: list[tuple[int, asyncio.Event]] = field(default_factory=list)
    """Each event is set once that many items have been removed."""


class ChunkSender:
    """`emit` may be called from any thread."""

    def __init__(self, broker: Broker) -> None:
        self._broker, self._connection = broker, broker.connection
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._queues: dict[str, _Queue] = {}
        self._bytes = 0
        self._queued = asyncio.Event()
        self._has_stream = False

    def emit(self, run: PartRun, data: object) -> None:
        encoded, binary = encode_chunk(data)
        if len(encoded) > (limit := self._connection.max_payload - HEADROOM):
            raise UsageError(
                f"the chunk takes {len(encoded):,} bytes, over the limit of {limit:,}; "
                "emit it in pieces"
            )
        self._add(run, encoded, binary)

    def begin(self, run: PartRun) -> None:
        """Reset the part for readers, even if this run of it emits nothing."""
        self._add(run, b"", False)

    def is_sending(self, session: str) -> bool:
        return session in self._queues

    async def sent(self, session: str) -> None:
        """Wait until the broker has what the session has emitted so far, or for a few seconds."""
        with self._lock:
            queue, stored = self._queues.get(session), asyncio.Event()
            if queue is None or not (queue.has_data or self._connection.up.is_set()):
                return
            queue.waiters.append((queue.removed + len(queue.items), stored))
        with contextlib.suppress(TimeoutError):
            # A handler that never emits should hardly notice a frozen broker.
            async with asyncio.timeout(WAIT_SECONDS if queue.has_data else WAIT_SECONDS / 20):
                await stored.wait()

    async def run(self) -> None:
        while await self._queued.wait():
            self._queued.clear()
            while self._queues:
                await self._connection.up.wait()
                await self._send_round()

    def _add(self, run: PartRun, data: bytes, binary: bool) -> None:
        with self._lock:
            offset, was_idle = run.emitted, not self._queues
            run.emitted += bool(data)
            if self._bytes > MAX_UNSENT_BYTES:
                self._connection.log_once(
                    f"over {MAX_UNSENT_BYTES >> 20} MB of chunks wait for the broker, so new ones "
                    "are dropped; check the broker, or emit less"
                )
                return
            queue = self._queues.get(run.session) or self._queues.setdefault(run.session, _Queue())
            queue.items.append(_Queued(run, offset, data, binary))
            queue.has_data |= bool(data)
            self._bytes += len(data) + CHUNK_OVERHEAD
        if was_idle:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._queued.set)

    async def _send_round(self) -> None:
        size = min(MESSAGE_BYTES, self._connection.max_payload - HEADROOM)
        with self._lock:
            batches = {session: _batch(q.items, size) for session, q in self._queues.items()}
        try:
            await self._drop_needless_resets(batches)
            if not batches:
                return
            if not self._has_stream:
                await self._broker.streams.ensure_chunks()
                self._has_stream = True
            subject = self._broker.names.chunks
            replies = await self._connection.request(
                [(subject(session), None, body) for session, (_, body) in batches.items()]
            )
        except BrokerError as error:
            if self._connection.up.is_set():
                self._connection.log_once(f"chunks are dropped: {error}")
                for session, (count, _) in batches.items():
                    self._remove(session, count)
            return
        pause = min(max(len(batches) * PAUSE_PER_SESSION, SHORTEST_PAUSE), LONGEST_PAUSE)
        for (session, (count, _)), reply in zip(batches.items(), replies, strict=True):
            if self._is_final(reply):
                self._remove(session, count)
            else:
                self._has_stream, pause = False, LONGEST_PAUSE
        await asyncio.sleep(pause)

    async def _drop_needless_resets(self, batches: dict[str, tuple[int, bytes]]) -> None:
        """A session that has never emitted stores nothing, however often its handlers retry."""
        names = self._broker.names
        if silent := [session for session in batches if not self._queues[session].has_data]:
            queries = [(names.chunk_stream, {"last_by_subj": names.chunks(s)}) for s in silent]
            found = await self._broker.jetstream.messages(queries)
            for session, stored in zip(silent, found, strict=True):
                if stored is None:
                    self._remove(session, batches.pop(session)[0])

    def _is_final(self, reply: Reply | None) -> bool:
        """False if the message should be sent again. Readers drop a repeat by its offsets."""
        if reply is None or not reply.body:
            return False
        if b'"error"' in reply.body:
            if is_transient(error := msgspec.json.decode(reply.body)["error"]):
                return False
            self._connection.log_once(f"chunks are dropped: {ApiError('them', error)}")
        return True

    def _remove(self, session: str, count: int) -> None:
        with self._lock:
            queue = self._queues[session]
            for _ in range(count):
                self._bytes -= len(queue.items.popleft().data) + CHUNK_OVERHEAD
            queue.removed += count
            if not queue.items:
                del self._queues[session]
        for needed, stored in queue.waiters:
            if needed <= queue.removed:
                stored.set()
        queue.waiters = [waiter for waiter in queue.waiters if not waiter[1].is_set()]


def _batch(items: deque[_Queued], size: int) -> tuple[int, bytes]:
    """How many of the items fit one message, and its body. The first always fits."""
    segments: list[Segment] = []
    count, follows = 0, None
    for run, offset, data, binary in items:
        starts = follows != (run, offset, binary)
        size -= len(data) + 1 + (6 * len(run.part) + 150 if starts else 0)
        if size < 0 and count:
            break
        if starts:
            segments.append(Segment(run.part, run.run, offset, [], binary))
        if data:
            segments[-1].data.append(msgspec.Raw(data))
        count, follows = count + 1, (run, offset + bool(data), binary)
    return count, msgspec.json.encode(segments)
