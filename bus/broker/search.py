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
    for rule in broker.streams.rules.all():
        async for stored in newest(broker, broker.names.stream(rule.name)):
            subject = stored.subject.removeprefix(broker.names.subject(rule.name, ""))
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
