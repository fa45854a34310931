"""The steps, effects and calls of one attempt: their names, and which of them are running."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from fiamme.agents.errors import Interrupted
from fiamme.protocols.errors import UsageError


class Operation(NamedTuple):
    kind: str
    name: str
    key: str | None = None


inside: ContextVar[Operation | None] = ContextVar("fiamme_inside", default=None)
"""The step or effect whose function is running."""

held_keys: ContextVar[tuple[str, ...]] = ContextVar("fiamme_held_keys", default=())
"""Digests of the keyed effects that the running code is inside."""


@dataclass(eq=False, slots=True)
class _Running:
    since: float
    """When it began, or when the last wait inside it ended."""
    waits: int = 0


_enclosing: ContextVar[tuple[_Running, ...]] = ContextVar("fiamme_enclosing", default=())


@contextmanager
def not_working() -> Iterator[None]:
    """Surrounds a wait, which does not count against the steps and effects that it is inside."""
    enclosing = _enclosing.get()
    for each in enclosing:
        each.waits += 1
    try:
        yield
    finally:
        for each in enclosing:
            each.waits, each.since = each.waits - 1, time.monotonic()


class Operations:
    _names: set[tuple[str, str]] | None = None
    _all_ended: asyncio.Event | None = None
    """Set up once the handler has failed. No new operation starts after that."""

    def __init__(self) -> None:
        self._running: set[_Running] = set()
        self.effects: set[Callable[[], None]] = set()
        """For each effect whose function is running, what records it as hung."""

    @property
    def any_running(self) -> bool:
        return bool(self._running)

    def has_overrun(self, seconds: float) -> bool:
        began = time.monotonic() - seconds
        return any(each.since < began and not each.waits for each in self._running)

    def check_not_failed(self) -> None:
        if self._all_ended and not inside.get():
            raise Interrupted

    @contextmanager
    def named(self, kind: str, name: str, *, keyed: bool = False) -> Iterator[None]:
        """An attempt uses a name once, unless that use fails or comes with a key."""
        self.check_not_failed()
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 200:
            raise UsageError(f"ctx.{kind} takes a name first: up to 200 printable characters")
        if keyed:
            yield
            return
        names = self._names = self._names or set()
        if (kind, name) in names:
            raise UsageError(
                f"the {kind} name {name!r} is used twice for one message; "
                f'give each its own, such as f"{name}-{{i}}"'
            )
        names.add((kind, name))
        try:
            yield
        except BaseException:
            names.discard((kind, name))
            raise

    @contextmanager
    def running(self, operation: Operation) -> Iterator[None]:
        """Covers a step's or an effect's function, and the storing of its result."""
        running = _Running(time.monotonic())
        token, enclosing = inside.set(operation), _enclosing.set((*_enclosing.get(), running))
        self._running.add(running)
        try:
            yield
        finally:
            inside.reset(token)
            _enclosing.reset(enclosing)
            self._running.discard(running)
            if self._all_ended and not self._running:
                self._all_ended.set()

    async def finish_running(self) -> None:
        """After a failure, let parallel steps finish. Otherwise a retry pays for them again."""
        if self._running:
            self._all_ended = asyncio.Event()
            await self._all_ended.wait()
