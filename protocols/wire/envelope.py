"""A message's metadata. `headers.py` encodes it as NATS headers."""

from datetime import date
from enum import IntEnum
from typing import Annotated
from uuid import UUID

from msgspec import Meta, Struct

from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted
from fiamme.protocols.loops.trail import Trail

MAX_KEY_BYTES = 1024
MAX_INTENT_BYTES = 4096
MAX_TENANT_BYTES = 200
MAX_CALL_DEPTH = 12

CLIENT_SOURCE = "/fiamme/client"
AGENT_SOURCE = "/fiamme/agents/"


class Spared(IntEnum):
    """How a message descends from the handler that ended its session.

    Such messages are still delivered after the session has ended.
    """

    NO = 0
    DESCENDANT = 1
    CHILD = 2


class Chain(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The `Fiamme-Chain` header. Readers ignore fields that they do not know."""

    v: int
    started: float
    """When the session's first message was published. A reused key starts the session anew."""
    hop: int = 0
    trail: Trail = Trail()
    generation: int = 0
    """The number of the latest resume that this chain has applied."""
    base_hop: int = 0
    """The hop at that resume, from which `max_hops` counts."""
    waited: float = 0.0
    """The seconds that its ancestors spent in waits, which do not count against `max_age`."""
    scopes: tuple[str, ...] = ()
    """The sub-tasks that this message belongs to, outermost first."""
    holds: tuple[str, ...] = ()
    """Digests of the serial keys held by callers that wait for this message."""
    spared: Spared = Spared.NO
    notice: bool = False
    """The message descends from an incident notice, so its own incidents send no notice."""
    paced: bool = False
    """The message was delayed by a second or more."""
    progress: str | bool | None = None
    """True, or a digest that the loop-breaker compares in place of the content."""
    branch: int = 0
    """Which of its parent's messages this is, from 1 to 255, or 0 if that is unknown."""


class Budget(Struct, frozen=True, omit_defaults=True, gc=False):
    """The `Fiamme-Budget` header: a session's own limits."""

    cost: Annotated[float, Meta(gt=0)] | None = None
    tokens: Annotated[int, Meta(gt=0, le=2**62)] | None = None


class Envelope(Struct, kw_only=True, gc=False):
    id: str
    session: str
    subject: str
    time: float
    """When the message was published or, if delayed, is due. Unix time, to the microsecond."""
    chain: Chain
    source: str = CLIENT_SOURCE
    parent: str | None = None
    dedup_key: str = ""
    content_type: str | None = None
    traceparent: str | None = None
    tracestate: str | None = None
    key: str | None = None
    period: str | None = None
    period_ends: float | None = None
    """Set only where the period is part of the message's identity, not on its descendants."""
    intent: str | None = None
    goal: str | None = None
    plan: str | None = None
    drift: str | None = None
    reply: str | None = None
    """The last token of the subject on which the answer is published."""
    tenant: str | None = None
    meta: str | None = None
    """Form-encoded pairs. They may be secret, so no report, log or span shows them."""
    budget: Budget | None = None
    baggage: str | None = None
    due: float | None = None
    """No agent starts it before then. A handler's delayed message waits in the outbox instead."""

    @property
    def sender(self) -> str:
        """An agent's name, or another client's CloudEvents source."""
        if self.source == CLIENT_SOURCE:
            return "client"
        return self.source.removeprefix(AGENT_SOURCE)

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35] if self.traceparent else self.session

    @property
    def named(self) -> bool:
        """Whether the id comes from a key or a period, so that a repeat has the same id."""
        return self.key is not None or self.period_ends is not None


def check_text(value: object, what: str, limit: int) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{what} must be text that is not empty, not {quoted(value)}")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise UsageError(f"{what} is not valid Unicode; remove the lone surrogate") from None
    if size > limit:
        raise UsageError(
            f"{what} is {size:,} bytes, over the limit of {limit:,}; "
            "shorten it, and put the detail in the payload"
        )
    return value


def check_key(key: object) -> str | None:
    """Return a key as text. An integer, a UUID or a date is converted with `str`."""
    if key is None:
        return None
    if type(key) is int or isinstance(key, UUID | date):
        key = str(key)
    return check_text(key, "key", MAX_KEY_BYTES)


def check_tenant(tenant: object) -> str | None:
    """Return a tenant as text. An integer or a UUID is converted with `str`."""
    if tenant is None:
        return None
    if type(tenant) is int or isinstance(tenant, UUID):
        tenant = str(tenant)
    name = check_text(tenant, "tenant", MAX_TENANT_BYTES)
    if not name.isprintable():
        raise UsageError(f"tenant must have only printable characters, not {quoted(name)}")
    return name
