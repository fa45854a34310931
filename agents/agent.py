"""An agent: a name, and the handlers that work under it."""

import re
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from msgspec import Struct

from fiamme.agents.context.context import Context
from fiamme.bus.meter import Embedder
from fiamme.bus.store.schedules import TICK_SUBJECTS
from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.calendar.ticks import Cron
from fiamme.protocols.codec.payloads import decoder_for
from fiamme.protocols.codec.signatures import payload_type
from fiamme.protocols.errors import UsageError
from fiamme.protocols.subjects import by_specificity, check_pattern
from fiamme.protocols.text import printable
from fiamme.protocols.wire.envelope import MAX_INTENT_BYTES, check_text
from fiamme.protocols.wire.fingerprints import slug

from .errors import Duration
from .handler import Handler, Missed, Overlap, Schedule, check_count, check_timeout
from .spec import AgentSpec, Lifespan

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


class Message(Struct, frozen=True):
    """What middleware sees. Header names are lower-case."""

    subject: str
    payload: Any
    body: bytes
    headers: Mapping[str, str]


Middleware = Callable[[Message, Context, Callable[..., Awaitable[Any]]], Awaitable[Any]]


class Agent:
    """The name is its identity: replicas share it, and the inbox remembers messages under it.

    `schema` is SQL for the agent's own tables, run at every start. `lifespan` is an async context
    manager, or a function that makes one; its value is `ctx.state`. `middleware` is a list of
    `async (message, ctx, call_next)` hooks, outermost first. `start` says what a first launch
    takes: "all" that is retained, or only what is "new". `embed` measures drift. `version` names
    the code, for replays after a deploy. The default is a digest of the project's source files.
    """

    def __init__(
        self,
        name: str,
        *,
        schema: str | None = None,
        lifespan: Lifespan | None = None,
        middleware: Sequence[Middleware] = (),
        start: Literal["all", "new"] | None = None,
        embed: Embedder | None = None,
        version: str | int | None = None,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w([\w .-]{0,62}\w)?", name):
            raise UsageError(
                f"{name!r:.80} cannot name an agent; use up to 64 letters and digits, "
                "with dots, dashes or spaces between them"
            )
        if start not in (None, "all", "new"):
            raise UsageError(f'start={start!r} is unknown; use "all" or "new"')
        self.name = name
        self._version = None if version is None else _check_version(version)
        self._schema = schema
        self._lifespan = lifespan
        self._middleware = (middleware,) if callable(middleware) else tuple(middleware)
        self._start = start
        self._embed = embed
        self._handlers: dict[str, Handler] = {}

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"

    def on(
        self,
        pattern: str,
        *,
        concurrency: int = 16,
        attempts: int = 5,
        timeout: Duration | None = "10m",
        serial: Callable[[Any], object] | None = None,
        fair: bool = False,
        priority: Callable[[Any], Duration | None] | None = None,
        debounce: Duration | None = None,
    ) -> Callable[[F], F]:
        """Register `async (payload, ctx)` for a subject. `*` matches a token, `>` the rest.

        The payload is decoded as its annotation. `concurrency` is per process. Messages for which
        `serial(payload)` gives the same key are handled one at a time, in the order of claiming.
        With `fair`, tenants take turns. `priority(payload)` gives a head start, as a duration.
        `debounce` waits for that much quiet on the serial key, and handles its messages as one.
        """
        check_pattern(pattern)
        if serial is not None and not callable(serial):
            raise UsageError("serial= takes a function of the payload, such as lambda m: m.chat_id")
        if priority is not None and not callable(priority):
            raise UsageError('priority= takes a function that gives a duration, such as "10m"')
        quiet = None if debounce is None else parse_duration(debounce, "debounce")
        if quiet and not serial:
            raise UsageError("debounce= needs serial=, which says which messages belong together")
        limits = check_count(concurrency, "concurrency"), check_count(attempts, "attempts")
        seconds = check_timeout(timeout)

        def register(function: F) -> F:
            decode = decoder_for(payload_type(function, sys._getframe(1).f_locals))
            self._add(
                Handler(
                    pattern, function, decode, *limits, seconds, serial, None, fair, priority, quiet
                )
            )
            return function

        return register

    def every(
        self,
        cron: str,
        *,
        timezone: str | None = None,
        missed: Missed = "latest",
        intent: str | None = None,
        concurrency: int = 1,
        attempts: int = 5,
        timeout: Duration | None = "10m",
        overlap: Overlap = "queue",
        within: Duration | None = None,
    ) -> Callable[[F], F]:
        """Register `async (tick, ctx)`, run once for each tick across restarts and replicas.

        `cron` has five fields, or six that start with seconds.
        `tick` is an aware datetime, in `timezone` or else the settings' one. Of the ticks that
        passed while no replica ran, `missed` runs the "latest", "all", or none ("skip").

        `concurrency` holds across replicas. While that many runs are unfinished, `overlap` makes a
        tick "queue" or "skip". A tick that is not done `within` that time is reported as overdue.
        """
        Cron(cron, timezone or "UTC")
        if missed not in ("latest", "all", "skip"):
            raise UsageError(f'missed={missed!r} is unknown; use "latest", "all" or "skip"')
        if overlap not in ("queue", "skip"):
            raise UsageError(f'overlap={overlap!r} is unknown; use "queue" or "skip"')
        deadline = check_timeout(within, "within")
        if intent is not None:
            check_text(intent, "intent", MAX_INTENT_BYTES)
        limits = check_count(concurrency, "concurrency"), check_count(attempts, "attempts")
        seconds = check_timeout(timeout)

        def register(function: F) -> F:
            # A schedule is named by its times, so renaming its function repeats no tick.
            name = " ".join([*cron.split(), timezone or ""]).strip()
            while (subject := TICK_SUBJECTS + slug(name)) in self._handlers:
                name += "+"
            schedule = Schedule(name, cron, timezone, missed, intent, overlap, deadline)
            handler = Handler(subject, function, schedule.decode, *limits, seconds, None, schedule)
            self._add(handler)
            return function

        return register

    def _add(self, handler: Handler) -> None:
        if handler.pattern in self._handlers:
            raise UsageError(
                f"agent {self.name} already handles {handler.pattern}; an agent gives a message "
                "to one handler, so make a second Agent for the other"
            )
        handlers = self._handlers | {handler.pattern: handler}
        self._handlers = {pattern: handlers[pattern] for pattern in by_specificity(handlers)}


def _check_version(version: object) -> str:
    return printable(check_text(str(version) if type(version) is int else version, "version", 200))


def spec_of(agent: Agent) -> AgentSpec:
    return AgentSpec(
        name=agent.name,
        version=agent._version,
        schema=agent._schema,
        lifespan=agent._lifespan,
        middleware=agent._middleware,
        start=agent._start,
        embed=agent._embed,
        handlers=agent._handlers,
    )
