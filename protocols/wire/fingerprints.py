"""Ids, sessions and dedup keys: 128 bits in hex, the same on every machine."""

import os
import re
from functools import lru_cache
from hashlib import sha256

from fiamme.protocols.calendar.periods import Period
from fiamme.protocols.codec.canonical import canonical

FINGERPRINT = re.compile("[0-9a-f]{32}")


def fingerprint(*parts: str | bytes) -> str:
    """The first half of SHA-256 over the parts, each written as `<length>:<bytes>`."""
    return sha256(_framed(parts)).hexdigest()[:32]


def _framed(parts: tuple[str | bytes, ...]) -> bytes:
    encoded = [part if isinstance(part, bytes) else part.encode() for part in parts]
    return b"".join([b"%d:%b" % (len(part), part) for part in encoded])


def of_content(subject: str, body: bytes, content_type: str | None, intent: str | None) -> str:
    return fingerprint("content", subject, canonical(body, content_type), intent or "")


def of_key(subject: str, key: str) -> str:
    return fingerprint("key", subject, key)


def of_period(
    subject: str, period: Period, key: str | None, body: bytes, content_type: str | None
) -> str:
    if key is None:
        return fingerprint("period-content", subject, period.label, canonical(body, content_type))
    return fingerprint("period-key", subject, period.label, key)


def for_tenant(tenant: str | None, id: str) -> str:
    """Keep a tenant's fingerprint apart from the same one of any other tenant, or of none."""
    return fingerprint("tenant", tenant, id) if tenant else id


def of_descendant(parent_id: str, parent_time: float, *place: str | bytes) -> str:
    """Make a child's id. It includes the parent's time, so a reused key gets new descendants."""
    return dated(parent_time, fingerprint("child", parent_id, f"{parent_time:.6f}", *place))


def of_published(parent_id: str, parent_time: float, agent: str, position: int) -> str:
    """`of_descendant` for a handler's message, in half the time."""
    time = f"{parent_time:.6f}"
    parent = f"5:child{len(parent_id)}:{parent_id}{len(time)}:{time}".encode()
    return dated(parent_time, sha256(parent + _place(agent, position)).hexdigest()[:32])


@lru_cache(maxsize=1024)
def _place(agent: str, position: int) -> bytes:
    return _framed(("publish", agent, str(position)))


def unique(time: float) -> str:
    return dated(time, os.urandom(16).hex())


def dated(time: float, digest: str) -> str:
    """Start an id with a coarse clock, so that ids made together share pages of an index."""
    return f"{int(time * 16) & 0xFFFF:04x}{digest[4:]}"


def slug(name: str) -> str:
    """Turn any name into a unique one that the broker accepts."""
    readable = "-".join(re.findall("[a-z0-9]+", name.lower()))[:40].strip("-")
    return f"{readable or 'x'}-{fingerprint(name)[:8]}"
