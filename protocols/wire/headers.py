"""An envelope as NATS headers: CloudEvents binary mode, W3C trace context, and our own."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from urllib.parse import quote, unquote

import msgspec

from fiamme.protocols.codec.content import NOTES
from fiamme.protocols.codec.notes import MAX_HEADER_CHARS
from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import printable

from . import terms
from .envelope import MAX_CALL_DEPTH, Chain, Envelope
from .fingerprints import FINGERPRINT, fingerprint

CHAIN_VERSION = 1
MAX_CHAIN_BYTES = 4096
MAX_HEADER_BYTES = 65_535
LATEST_TIME = 32_503_680_000.0  # the year 3000

TRACEPARENT = re.compile("00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
REPLY_TOKEN = re.compile("[A-Za-z0-9_-]{1,64}")

_IDENTITY = "ce-id", "ce-correlationid", "ce-causationid", "ce-type", "ce-time", "fiamme-chain"
_USUAL = re.compile(
    "NATS/1.0\r\nNats-Msg-Id: (ID)\r\nce-specversion: 1.0\r\nce-id: (ID)\r\nce-source: (WORD)\r\n"
    "ce-type: (WORD)\r\nce-time: (WORD)\r\nce-correlationid: (ID)\r\nFiamme-Chain: ({[^\r]*})\r\n"
    "(?:ce-causationid: (ID)\r\n)?(?:ce-datacontenttype: (WORD)\r\n"
    "(?:Fiamme-Types: (WORD)\r\n)?)?"
    "(?:traceparent: (TRACE)\r\n)?(?:Fiamme-Key: (WORD)\r\n)?\r\n".replace(
        "ID", FINGERPRINT.pattern
    )
    .replace("WORD", "[!-$&-~]{1,200}+")
    .replace("TRACE", TRACEPARENT.pattern)
)
_NOTES = re.compile(f"[!-~]{{1,{MAX_HEADER_CHARS}}}")
_UNESCAPED = "!#$&'()*+,/:;<=>?@[\\]^`{|}"
_encode_chain = msgspec.json.Encoder().encode
_decode_chain = msgspec.json.Decoder(Chain).decode


@lru_cache(maxsize=1024)
def _escape(text: str) -> str:
    return quote(text, _UNESCAPED)


def render(envelope: Envelope) -> bytes:
    """Encode a header block. `Nats-Msg-Id` is first, as older brokers can miss it elsewhere."""
    e = envelope
    text = (
        f"NATS/1.0\r\nNats-Msg-Id: {e.dedup_key or e.id}\r\nce-specversion: 1.0\r\n"
        f"ce-id: {e.id}\r\nce-source: {_escape(e.source)}\r\nce-type: {_escape(e.subject)}\r\n"
        f"ce-time: {format_time(e.time)}\r\nce-correlationid: {e.session}\r\n"
        f"Fiamme-Chain: {_encode_chain(e.chain).decode()}\r\n"
    )
    if e.parent:
        text += f"ce-causationid: {e.parent}\r\n"
    if e.content_type:
        content_type, _, notes = e.content_type.partition(NOTES)
        text += f"ce-datacontenttype: {_escape(content_type)}\r\n"
        if notes:
            text += f"Fiamme-Types: {notes}\r\n"
    if e.traceparent:
        text += f"traceparent: {e.traceparent}\r\n"
    if e.tracestate and (state := terms.whole_members(e.tracestate, terms.MAX_TRACESTATE_CHARS)):
        text += f"tracestate: {state}\r\n"
    if e.key:
        text += f"Fiamme-Key: {quote(e.key, _UNESCAPED)}\r\n"
    if e.period:
        text += f"Fiamme-Period: {_escape(e.period)}\r\n"
    if e.period_ends:
        text += f"Fiamme-Period-Ends: {format_time(e.period_ends)}\r\n"
    if e.intent:
        text += f"Fiamme-Intent: {_escape(e.intent)}\r\n"
    if e.goal:
        text += f"Fiamme-Goal: {_escape(e.goal)}\r\n"
    if e.plan:
        text += f"Fiamme-Plan: {_escape(e.plan)}\r\n"
    if e.drift:
        text += f"Fiamme-Drift: {_escape(e.drift)}\r\n"
    if e.reply:
        text += f"Fiamme-Reply: {e.reply}\r\n"
    if e.tenant:
        text += f"Fiamme-Tenant: {_escape(e.tenant)}\r\n"
    if e.meta:
        text += f"Fiamme-Meta: {e.meta}\r\n"
    if e.budget:
        text += f"Fiamme-Budget: {msgspec.json.encode(e.budget).decode()}\r\n"
    if e.baggage:
        text += f"baggage: {e.baggage}\r\n"
    if e.due:
        text += f"Fiamme-Due: {format_time(e.due)}\r\n"
    return (text + "\r\n").encode()


def needs_v2(block: bytes) -> bool:
    """Whether a worker of 0.1.0 would mishandle a rendered message, by ignoring a header."""
    return b"\r\nFiamme-Tenant:" in block or b"\r\nFiamme-Due:" in block


def plain(dedup_key: str) -> bytes:
    """The headers of a message that has no envelope."""
    return f"NATS/1.0\r\nNats-Msg-Id: {dedup_key}\r\n\r\n".encode()


def with_dedup_key(block: bytes, dedup_key: str) -> bytes:
    """Replace the `Nats-Msg-Id` of a block that `render` or `plain` made."""
    return plain(dedup_key)[:-2] + block.split(b"\r\n", 2)[2]


def copy_mark(namespace: str, subject: str) -> bytes:
    """The header line of a message's plain copy, which the namespace's own agents skip.

    It depends on the subject, so it means nothing if a service copies it to another message.
    """
    return f"\r\nFiamme-Copy: {fingerprint(namespace, subject)}\r\n".encode()


def as_copy(block: bytes, namespace: str, subject: str) -> bytes:
    """Replace a rendered block's `Nats-Msg-Id` with the copy's mark, which is no longer.

    A stream would drop a service's own message if the service copied that id to it.
    """
    return b"NATS/1.0" + copy_mark(namespace, subject) + block.split(b"\r\n", 2)[2]


def split(block: bytes) -> dict[str, str]:
    """Header values by lower-case name. The last of a repeated name wins."""
    fields = {}
    for line in block.decode(errors="replace").split("\r\n")[1:-2]:
        name, _, value = line.partition(":")
        fields[name.lower()] = value.strip()
    return fields


def parse(subject: str, fields: dict[str, str]) -> Envelope | None:
    """Read the envelope that a Fiamme client wrote. None means that `foreign.stamp` is needed."""
    id, session, parent, type, time, chain = (fields.get(name, "") for name in _IDENTITY)
    if not (FINGERPRINT.fullmatch(id) and FINGERPRINT.fullmatch(session)):
        return None
    envelope = _checked(subject, type, id, session, time, chain)
    if envelope:
        envelope.parent = parent if FINGERPRINT.fullmatch(parent) else None
        read_optional(fields, envelope)
    return envelope


def parse_block(subject: str, block: bytes) -> Envelope | None:
    """Like `parse`, but three times as fast on the usual headers in the order of `render`."""
    usual = _USUAL.fullmatch(block.decode(errors="replace"))
    if usual is None:
        return parse(subject, split(block))
    dedup_key, id, source, type, time, session, chain, *optional = usual.groups()
    parent, content_type, notes, traceparent, key = optional
    if content_type and (notes or ";" in content_type):
        content_type = with_notes(content_type, notes)
    envelope = _checked(subject, type, id, session, time, chain)
    if envelope:
        envelope.dedup_key, envelope.source, envelope.parent = dedup_key, source, parent
        envelope.content_type, envelope.traceparent, envelope.key = content_type, traceparent, key
    return envelope


def _checked(
    subject: str, type: str, id: str, session: str, time_text: str, chain_text: str
) -> Envelope | None:
    try:
        time, chain = parse_time(time_text), _decode_chain(chain_text)
    except (ValueError, RecursionError):
        return None
    # If the type is not the subject, these headers were copied from another message.
    ours = (unquote(type) if "%" in type else type) == subject
    if time and ours and len(chain_text) <= MAX_CHAIN_BYTES and _plausible(chain):
        return Envelope(id=id, session=session, subject=subject, time=time, chain=chain)
    return None


def read(subject: str, block: bytes) -> Envelope:
    """Read the envelope of a message that Fiamme rendered or stamped, which must have one."""
    envelope = parse_block(subject, block)
    if envelope is None:
        raise UsageError(f"a stored message on {subject} has no readable envelope")
    return envelope


def read_optional(fields: dict[str, str], envelope: Envelope) -> None:
    """Copy the optional headers into `envelope`, and ignore those that are malformed."""
    get = fields.get
    envelope.dedup_key = get("nats-msg-id", "")
    envelope.source = printable(unquote(get("ce-source") or "unknown"), 200)
    if value := get("ce-datacontenttype") or get("content-type"):
        envelope.content_type = with_notes(unquote(value[:200]), get("fiamme-types"))
    if (value := get("traceparent")) and TRACEPARENT.fullmatch(value):
        envelope.traceparent, envelope.tracestate = value, get("tracestate")
    if value := get("fiamme-key"):
        envelope.key = unquote(value)
    if value := get("fiamme-period"):
        envelope.period = unquote(value)
        envelope.period_ends = parse_time(get("fiamme-period-ends", ""))
    if value := get("fiamme-intent"):
        envelope.intent = unquote(value)
    if value := get("fiamme-goal"):
        envelope.goal = unquote(value)
    if value := get("fiamme-plan"):
        envelope.plan = unquote(value)
    if value := get("fiamme-drift"):
        envelope.drift = unquote(value)
    if (value := get("fiamme-reply")) and REPLY_TOKEN.fullmatch(value):
        envelope.reply = value
    if value := get("fiamme-due"):
        envelope.due = parse_time(value)
    terms.read_headers(fields, envelope)


def with_notes(content_type: str, notes: str | None) -> str:
    """Join a content type and the `Fiamme-Types` header, as the codec expects them."""
    content_type = content_type.partition(NOTES)[0]
    return content_type + NOTES + notes if notes and _NOTES.fullmatch(notes) else content_type


def _plausible(chain: Chain) -> bool:
    return (
        chain.v >= CHAIN_VERSION
        and 0 < chain.started < LATEST_TIME
        and 0 <= chain.base_hop <= chain.hop < 2**31
        and 0 <= chain.generation < 2**31
        and len(chain.scopes) <= MAX_CALL_DEPTH
        and (not chain.scopes or all(map(FINGERPRINT.fullmatch, chain.scopes)))
    )


def stand_in(trace_id: str) -> str:
    """Make a `traceparent` with no real span, so that an untraced session still has one trace."""
    return f"00-{trace_id}-{trace_id[16:]}-01"


def format_time(time: float) -> str:
    second = int(time)
    micro = round((time - second) * 1e6)
    return f"{_format_second(second + micro // 1_000_000)}.{micro % 1_000_000:06}Z"


@lru_cache(maxsize=16)
def _format_second(second: int) -> str:
    return datetime.fromtimestamp(second, UTC).isoformat()[:-6]


def parse_time(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text)
        time = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
    return time if 0 < time < LATEST_TIME else None


def check_size(subject: str, block: bytes, body: bytes, max_payload: int, cure: str) -> None:
    """Refuse an oversized message, headers included. The broker would close the connection."""
    size = len(block) + len(body)
    if size > max_payload:
        raise UsageError(
            f"the message to {subject} is {size:,} bytes with its headers, over the broker's limit "
            f"of {max_payload:,}; {cure}, or raise the broker's max_payload"
        )
    if len(block) > MAX_HEADER_BYTES:
        raise UsageError(
            f"the message to {subject} has {len(block):,} bytes of headers, over the broker's "
            f"limit of {MAX_HEADER_BYTES:,}; shorten its intent, goal, plan or key"
        )
