"""Give an envelope to a message that a plain NATS or CloudEvents client published."""

from base64 import b64decode
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from fiamme.protocols.codec.canonical import canonical
from fiamme.protocols.loops.trail import UNKNOWN_BRANCH
from fiamme.protocols.text import printable

from . import headers, identity
from .envelope import MAX_INTENT_BYTES, MAX_KEY_BYTES, Chain, Envelope
from .fingerprints import dated, fingerprint, for_tenant, of_descendant, of_key

_STRUCTURED = "application/cloudevents"


class _Event(msgspec.Struct):
    """A null attribute means the same as a missing one."""

    specversion: str
    id: str
    source: str
    time: str | None = None
    datacontenttype: str | None = None
    traceparent: str | None = None
    data: msgspec.Raw = msgspec.Raw(b"null")
    data_base64: str | None = None


def stamp(
    subject: str, block: bytes, body: bytes, stream: str, sequence: int, stored_ns: int
) -> tuple[Envelope, bytes, bytes]:
    """Return the envelope, headers and body to handle. They are the same on every delivery."""
    fields = headers.split(block)
    if fields.get("content-type", "").lower().startswith(_STRUCTURED):
        body = _unwrap(body, fields)
    stored = round(stored_ns / 1e9, 6)
    time = min(headers.parse_time(unquote(fields.get("ce-time", ""))) or stored, stored)
    chain = Chain(v=headers.CHAIN_VERSION, started=stored)
    envelope = Envelope(id="", session="", subject=subject, time=time, chain=chain)
    headers.read_optional(fields, envelope)
    name = envelope.key or fields.get("nats-msg-id")
    if name:
        envelope.id = of_key(subject, name)
    elif fields.get("ce-id") and fields.get("ce-source"):
        name = unquote(fields["ce-id"])
        envelope.id = fingerprint("cloudevent", subject, unquote(fields["ce-source"]), name)
    else:
        envelope.id = dated(stored, fingerprint("stored", stream, str(stored_ns), str(sequence)))
    envelope.session = envelope.dedup_key = envelope.id = for_tenant(envelope.tenant, envelope.id)
    envelope.key = _within_bytes(name, MAX_KEY_BYTES)
    envelope.intent = _within_bytes(envelope.intent, MAX_INTENT_BYTES)
    envelope.goal = envelope.plan = envelope.drift = envelope.period = envelope.period_ends = None
    return envelope, _merged(fields, envelope), body


def relayed(
    subject: str, block: bytes, body: bytes, stored_ns: int
) -> tuple[Envelope, bytes, bytes] | None:
    """Continue the chain if a service copied one of our messages' headers to its own message.

    The id depends on the content, so the result of a message that the service heard twice is a
    duplicate.
    """
    fields = headers.split(block)
    parent = headers.parse(unquote(fields.get("ce-type", "")), fields)
    if parent is None:
        return None
    content_type = fields.get("content-type", "")[:200] or None
    content = canonical(body, content_type)
    id = of_descendant(parent.id, parent.time, "relayed", subject, content)
    parent.chain = replace(
        parent.chain, hop=parent.chain.hop + 1, paced=False, progress=None, branch=UNKNOWN_BRANCH
    )
    envelope = identity.descendant(parent, id, subject, content_type, round(stored_ns / 1e9, 6))
    envelope.source = "unknown"
    fields.pop("ce-datacontenttype", None)
    block = _merged(fields, envelope)
    # One more hop can take a chain past its limits, and the ledger could not read it back.
    return (envelope, block, body) if headers.parse_block(subject, block) else None


def _merged(fields: dict[str, str], envelope: Envelope) -> bytes:
    # Keep the sender's headers for middleware. Ours follow them, and the last of a name wins.
    theirs = [
        f"{printable(field)}: {printable(value, headers.MAX_HEADER_BYTES)}\r\n"
        for field, value in fields.items()
        if not field.startswith(("fiamme-", "ce-causationid"))
    ]
    first, _, ours = headers.render(envelope).partition(b"\r\n")
    return first + b"\r\n" + "".join(theirs).encode() + ours


def _unwrap(body: bytes, fields: dict[str, str]) -> bytes:
    """Turn a structured-mode CloudEvent into a binary-mode one. Anything else stays as it is."""
    try:
        event = msgspec.json.decode(body, type=_Event)
        event.datacontenttype = event.datacontenttype or "application/json"
        data = bytes(event.data)
        if event.data_base64 is not None:
            data = b64decode(event.data_base64)
        elif "json" not in event.datacontenttype and data.startswith(b'"'):
            data = msgspec.json.decode(data, type=str).encode()
    except (ValueError, RecursionError):
        return body
    for name in ("id", "source", "time", "datacontenttype"):
        fields[f"ce-{name}"] = quote(getattr(event, name) or "")
    fields.setdefault("traceparent", event.traceparent or "")
    return data


def _within_bytes(text: str | None, limit: int) -> str | None:
    return text.encode()[:limit].decode(errors="ignore") if text else None
