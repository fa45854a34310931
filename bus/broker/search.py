"""Searching the streams for a session that no ledger has recorded yet."""

from collections.abc import AsyncIterator

from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope

from .broker import Broker
from .jetstream import Stored

SEARCHED_MESSAGES = 10_000
_AT_ONCE = 32


async def find_session(broker: Broker, prefix: str) -> tuple[Envelope, Stored] | None:
    """Search each stream's newest messages for a session whose id starts with `prefix`."""
    names, rules = broker.names, broker.streams.rules
    streams = {names.stream(rule.name): names.subject(rule.name, "") for rule in rules.all()}
    streams |= {rule.stream: "" for rule in rules.plain if rule.stream and rule.acknowledged}
    for stream, wire_prefix in streams.items():
        async for stored in newest(broker, stream):
            subject = names.unprefixed(stored.subject) if wire_prefix else stored.subject
            envelope = headers.parse_block(subject, stored.headers)
            if envelope and envelope.session.startswith(prefix):
                return envelope, stored
    return None


async def newest(broker: Broker, stream: str) -> AsyncIterator[Stored]:
    if info := await broker.jetstream.stream_info(stream):
        first, last = info["state"]["first_seq"], info["state"]["last_seq"]
        numbers = range(last, max(first, last - SEARCHED_MESSAGES, 1) - 1, -1)
        for start in range(0, len(numbers), _AT_ONCE):
            queries = [(stream, {"seq": seq}) for seq in numbers[start : start + _AT_ONCE]]
            for stored in filter(None, await broker.jetstream.messages(queries)):
                yield stored
