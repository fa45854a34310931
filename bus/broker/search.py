"""Searching the streams for a message: by its session, or by when it was stored."""

from collections.abc import AsyncIterator

from fiamme.protocols.subjects import matches
from fiamme.protocols.wire import foreign, headers
from fiamme.protocols.wire.envelope import Envelope

from .broker import Broker
from .jetstream import Stored

SEARCHED_MESSAGES = 10_000
_AT_ONCE = 32
_CLOCK_ERROR = 2e-6  # times are read to the microsecond


async def find_session(broker: Broker, prefix: str) -> tuple[Envelope, Stored] | None:
    """Search each stream's newest messages for a session whose id starts with `prefix`."""
    async for envelope, stored in stored_messages(broker):
        if envelope.session.startswith(prefix):
            return envelope, stored
    return None


async def stored_messages(broker: Broker) -> AsyncIterator[tuple[Envelope, Stored]]:
    """Each stream's newest messages, with the envelopes that an agent would give them."""
    names, rules = broker.names, broker.streams.rules
    streams = {names.stream(rule.name): names.subject(rule.name, "") for rule in rules.all()}
    streams |= {rule.stream or names.plain_stream: "" for rule in rules.plain}
    for stream, wire_prefix in streams.items():
        async for stored in newest(broker, stream):
            subject = names.unprefixed(stored.subject) if wire_prefix else stored.subject
            if not (wire_prefix or any(matches(rule.pattern, subject) for rule in rules.plain)):
                continue
            block, body, at = stored.headers, stored.body, stored.nanoseconds
            if envelope := headers.parse_block(subject, block):
                yield envelope, stored
            else:
                relayed = None if wire_prefix else foreign.relayed(subject, block, body, at)
                place = stream, stored.sequence, at
                yield (relayed or foreign.stamp(subject, block, body, *place))[0], stored


async def newest(broker: Broker, stream: str) -> AsyncIterator[Stored]:
    if info := await broker.jetstream.stream_info(stream):
        first, last = info["state"]["first_seq"], info["state"]["last_seq"]
        numbers = range(last, max(first, last - SEARCHED_MESSAGES, 1) - 1, -1)
        for start in range(0, len(numbers), _AT_ONCE):
            queries = [(stream, {"seq": seq}) for seq in numbers[start : start + _AT_ONCE]]
            for stored in filter(None, await broker.jetstream.messages(queries)):
                yield stored


async def stored_at(broker: Broker, subject: str, time: float) -> AsyncIterator[tuple[str, Stored]]:
    """The messages that were stored at that time, in each stream that could hold the subject."""
    jetstream, names, rules = broker.jetstream, broker.names, broker.streams.rules
    streams = [names.stream(rule.name) for rule in rules.holding(subject)]
    streams += [r.stream or names.plain_stream for r in rules.plain if matches(r.pattern, subject)]
    for stream in dict.fromkeys(streams):
        info = await jetstream.stream_info(stream)
        low, high = (0, info["state"]["last_seq"]) if info else (0, 0)
        while low < high:  # every message up to `low` is too early
            middle = (low + high) // 2
            found = await jetstream.first(stream, ">", middle)
            if found and found.time < time - _CLOCK_ERROR:
                low = found.sequence
            else:
                high = middle
        async for stored in jetstream.walk(stream, ">", low):
            if stored.time > time + _CLOCK_ERROR:
                break
            yield stream, stored
