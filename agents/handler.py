"""A registered handler, and the checks that make a mistake show at its decorator."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import msgspec

from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.calendar.periods import time_zone
from fiamme.protocols.codec.payloads import Decoder
from fiamme.protocols.codec.signatures import argument_count
from fiamme.protocols.errors import UsageError
from fiamme.protocols.wire.fingerprints import fingerprint, for_tenant

from .errors import Duration

Missed = Literal["latest", "all", "skip"]
Overlap = Literal["queue", "skip"]


class Tick(msgspec.Struct):
    """The body of a schedule's message."""

    tick: datetime
    timezone: str


@dataclass(frozen=True)
class Schedule:
    name: str
    cron: str
    timezone: str | None
    missed: Missed
    intent: str | None
    overlap: Overlap
    within: float | None

    @staticmethod
    def decode(body: bytes, content_type: str | None) -> datetime:
        decoded = msgspec.json.decode(body, type=Tick)
        return decoded.tick.astimezone(time_zone(decoded.timezone))


@dataclass
class Handler:
    pattern: str
    function: Callable[..., Awaitable[Any]]
    decode: Decoder
    concurrency: int
    attempts: int
    timeout: float | None
    serial: Callable[[Any], object] | None
    schedule: Schedule | None = None
    fair: bool = False
    priority: Callable[[Any], Duration | None] | None = None
    debounce: float | None = None
    takes_context: bool = field(init=False)

    def __post_init__(self) -> None:
        name = getattr(self.function, "__name__", "the handler")
        if not (is_async(self.function) or is_async(inspect.unwrap(self.function))):
            raise UsageError(
                f"{name} must be `async def`; run blocking code with `await ctx.step(name, fn)`"
            )
        if (count := argument_count(self.function)) is None:
            raise UsageError(f"{name} must take (payload, ctx)")
        self.takes_context = count == 2

    def head_start(self, payload: Any) -> float:
        given = self.priority(payload) if self.priority else None
        return parse_duration(given, "the result of priority=") if given else 0.0

    def serial_key(self, agent: str, payload: Any, tenant: str | None) -> str | None:
        key = self.serial(payload) if self.serial else None
        return None if key is None else for_tenant(tenant, fingerprint(agent, ascii(str(key))))[:16]


def is_async(function: object) -> bool:
    call = getattr(type(function), "__call__", None)  # noqa: B004
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def check_count(value: int, what: str) -> int:
    if type(value) is not int or value < 1:
        raise UsageError(f"{what}={value!r} cannot work; give a whole number, 1 or more")
    return value


def check_timeout(timeout: Duration | None, what: str = "timeout") -> float | None:
    seconds = None if timeout is None else parse_duration(timeout, what)
    if seconds == 0:
        raise UsageError(f"{what}=0 cannot work; give a duration, or None for no limit")
    return seconds
