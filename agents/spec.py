"""A read-only description of an agent, which is what a worker runs."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal

from fiamme.bus.meter import Embedder
from fiamme.protocols.subjects import matches

from .handler import Handler

Lifespan = AbstractAsyncContextManager[Any] | Callable[[], AbstractAsyncContextManager[Any]]


@dataclass(frozen=True, kw_only=True)
class AgentSpec:
    name: str
    version: str | None
    schema: str | None
    lifespan: Lifespan | None
    middleware: tuple[Callable[..., Awaitable[Any]], ...]
    start: Literal["all", "new"] | None
    embed: Embedder | None
    handlers: Mapping[str, Handler]
    """By pattern, the most specific first."""

    @property
    def patterns(self) -> tuple[str, ...]:
        """What the agent subscribes to. Schedules need no subscription."""
        return tuple(pattern for pattern, h in self.handlers.items() if not h.schedule)

    def handler_for(self, subject: str) -> Handler | None:
        return self.handlers.get(subject) or next(
            (handler for pattern, handler in self.handlers.items() if matches(pattern, subject)),
            None,
        )
