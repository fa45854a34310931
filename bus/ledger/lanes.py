"""Writes that may block, on PostgreSQL connections that the ledger's other writes never need.

Each lane has its own group commit. It uses one connection, and more only while that one is stuck.
Writes in a lane are in no order.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context

from .database import Crowded, Unavailable
from .writer import Outcome, Request, Turns, Writer

MOST_CONNECTIONS = 8
STUCK_SECONDS = 0.1


class _Lane:
    def __init__(self) -> None:
        self.queue: list[Request] = []
        self.parts: deque[list[Request]] = deque()
        """Of groups that failed."""
        self.started: list[float] = []
        """When each of its running transactions began."""
        self.turns = Turns()

    def next_group(self) -> list[Request]:
        if self.started and self.turns.needed:
            return []
        if self.parts:
            return self.parts.popleft()
        if self.started and time.monotonic() < self.started[-1] + STUCK_SECONDS:
            return []
        count = next((n or 1 for n, each in enumerate(self.queue) if each.alone), len(self.queue))
        group, self.queue = self.queue[:count], self.queue[count:]
        return group


class Lanes:
    def __init__(
        self,
        new_writer: Callable[[], Writer],
        finish: Callable[[Outcome], None],
        await_ledger: Callable[[], asyncio.Future[None]],
        fall_back: Callable[[list[Request]], None],
    ) -> None:
        self._new_writer, self._finish = new_writer, finish
        self._await_ledger, self._fall_back = await_ledger, fall_back
        self.writers: list[Writer] = []
        self._idle: list[Writer] = []
        self._lanes: dict[str, _Lane] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._soon: asyncio.Handle | None = None

    def submit(self, name: str, request: Request) -> None:
        self._lanes.setdefault(name, _Lane()).queue.append(request)
        self._soon = self._soon or asyncio.get_running_loop().call_soon(self._advance)

    async def drain(self) -> None:
        self._advance()
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _advance(self) -> None:
        self._soon = None
        for name, lane in list(self._lanes.items()):
            while self._has_room(lane) and (group := lane.next_group()):
                self._lanes[name] = self._lanes.pop(name)  # the other lanes go first next time
                if not self._idle:
                    self.writers.append(self._new_writer())
                    self._idle.append(self.writers[-1])
                lane.started.append(time.monotonic())
                work = self._commit(lane, lane.started[-1], self._idle.pop(), group)
                self._tasks.add(task := asyncio.create_task(work, context=Context()))
                task.add_done_callback(self._tasks.discard)

    def _has_room(self, lane: _Lane) -> bool:
        """Half of the connections are kept for lanes that have none."""
        busy = len(self.writers) - len(self._idle)
        return busy < (MOST_CONNECTIONS // 2 if lane.started else MOST_CONNECTIONS)

    async def _commit(
        self, lane: _Lane, started: float, writer: Writer, group: list[Request]
    ) -> None:
        stuck = asyncio.get_running_loop().call_later(STUCK_SECONDS + 0.005, self._advance)
        try:
            outcome = await writer.call(writer.commit_in_lane, group, lane.turns)
            error = outcome.results
            if isinstance(error, Unavailable) and not isinstance(error, Crowded):
                if group[0].optional:  # it may be too slow, and would delay the main connection
                    return self._finish(outcome)
                await asyncio.gather(self._await_ledger(), return_exceptions=True)
                outcome = await writer.call(writer.commit_in_lane, group, lane.turns)
            if isinstance(outcome.results, Unavailable):  # the main connection waits, and says why
                self._fall_back(group)
            elif parts := outcome.parts():
                lane.parts += parts
            else:
                self._finish(outcome)
        finally:
            stuck.cancel()
            lane.started.remove(started)
            self._idle.append(writer)
            self._advance()
