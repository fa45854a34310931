"""Build a new message's envelope: its id, its dedup key, and what it inherits."""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode

from fiamme.protocols.calendar.periods import Period
from fiamme.protocols.codec.canonical import canonical
from fiamme.protocols.errors import UsageError

from . import fingerprints, headers
from .envelope import Chain, Envelope
from .fingerprints import for_tenant
from .terms import Terms

_TOKEN_PREFIX = "f1."
_TENANT_TOKEN_PREFIX = "f2."  # 0.1.0 refuses it, where it would drop the tenant


def task(
    subject: str,
    body: bytes,
    content_type: str,
    time: float,
    *,
    key: str | None = None,
    period: Period | None = None,
    intent: str | None = None,
    cause: Envelope | None = None,
    by_content: bool = True,
    terms: Terms | None = None,
) -> Envelope:
    """Build the envelope of a message published outside a handler. `cause` is from `from_token`."""
    dedup_key, tenant = None, terms.tenant if terms else None
    if period:
        id = for_tenant(tenant, fingerprints.of_period(subject, period, key, body, content_type))
    elif key:
        id = for_tenant(tenant, fingerprints.of_key(subject, key))
    elif cause and by_content:
        content = canonical(body, content_type)
        id = fingerprints.of_descendant(cause.id, cause.time, "cause", subject, content)
        id = for_tenant(tenant, id)
    else:
        id = fingerprints.unique(time)
        if by_content:
            dedup_key = fingerprints.of_content(subject, body, content_type, intent)
            dedup_key = for_tenant(tenant, dedup_key)
    if cause:
        if intent and cause.intent and intent != cause.intent:
            raise UsageError("a session's intent cannot change; leave out intent=, or cause=")
        envelope = descendant(cause, id, subject, content_type, time)
    else:
        chain = Chain(v=headers.CHAIN_VERSION, started=time)
        envelope = Envelope(
            id=id, session=id, subject=subject, time=time, chain=chain, content_type=content_type
        )
    envelope.dedup_key, envelope.key = dedup_key or id, key
    envelope.intent = envelope.intent or intent
    if terms:
        envelope.tenant, envelope.meta, envelope.budget = tenant, terms.meta, terms.budget
    if period:
        envelope.period, envelope.period_ends = period.label, period.ends
    return envelope


def descendant(
    parent: Envelope, id: str, subject: str, content_type: str | None, time: float
) -> Envelope:
    """Build a child's envelope. `parent` already holds the chain and context to pass on."""
    return Envelope(
        id=id,
        dedup_key=id,
        session=parent.session,
        parent=parent.id,
        subject=subject,
        time=time,
        content_type=content_type,
        chain=parent.chain,
        traceparent=parent.traceparent,
        tracestate=parent.tracestate,
        period=parent.period,
        intent=parent.intent,
        goal=parent.goal,
        plan=parent.plan,
        drift=parent.drift,
        tenant=parent.tenant,
        meta=parent.meta,
        budget=parent.budget,
        baggage=parent.baggage,
    )


def past_the_window(envelope: Envelope) -> str:
    """Make a dedup key that is unique to this publish, and the same when the publish is retried."""
    return fingerprints.fingerprint("publish", envelope.id, f"{envelope.time:.6f}")


def to_token(parent: Envelope) -> str:
    packed = zlib.compress(parent.subject.encode() + b"\n" + headers.render(parent))
    prefix = _TENANT_TOKEN_PREFIX if parent.tenant else _TOKEN_PREFIX
    return prefix + urlsafe_b64encode(packed).decode().rstrip("=")


def from_token(token: str) -> Envelope:
    try:
        text = token.strip().removeprefix(_TOKEN_PREFIX).removeprefix(_TENANT_TOKEN_PREFIX)
        packed = urlsafe_b64decode(text + "==")
        unpacker = zlib.decompressobj()
        subject, _, block = unpacker.decompress(packed, 2**17).partition(b"\n")
        if unpacker.eof:
            return headers.read(subject.decode(), block)
    except (ValueError, AttributeError, TypeError, zlib.error):
        pass
    raise UsageError("cause is not a token; pass the whole of a handler's ctx.token, unchanged")
