"""The steps, effects and calls of one attempt: their names, and which of them are running."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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


class Operations:
    _names: set[tuple[str, str]] | None = None
    _running = 0
    _all_ended: asyncio.Event | None = None
    """Set up once the handler has failed. No new operation starts after that."""

    @property
    def any_running(self) -> bool:
        return self._running > 0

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
        token = inside.set(operation)
        self._running += 1
        try:
            yield
        finally:
            inside.reset(token)
            self._running -= 1
            if self._all_ended and not self._running:
                self._all_ended.set()

    async def finish_running(self) -> None:
        """After a failure, let parallel steps finish. Otherwise a retry pays for them again."""
        if self._running:
            self._all_ended = asyncio.Event()
            await self._all_ended.wait()
