"""What the broker stored, read back from its streams. A duplicate that it dropped is not here."""

from collections import Counter
from typing import Any, NamedTuple

from fiamme.bus.broker.broker import Broker
from fiamme.protocols.codec.payloads import decoder_for
from fiamme.protocols.subjects import check_pattern, matches
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.references import reference_in

_AT_ONCE = 32


class _Message(NamedTuple):
    time: float
    subject: str
    content_type: str | None
    body: bytes


class Messages:
    def __init__(self) -> None:
        self._messages: dict[tuple[str, int], _Message] = {}
        self._read_up_to: dict[str, int] = {}

    async def collect(self, broker: Broker) -> None:
        for rule in broker.streams.rules.all():
            stream = broker.names.stream(rule.name)
            info = await broker.jetstream.stream_info(stream)
            last = info["state"]["last_seq"] if info else 0
            unread = range(self._read_up_to.get(stream, 0) + 1, last + 1)
            for start in range(0, len(unread), _AT_ONCE):
                queries = [(stream, {"seq": seq}) for seq in unread[start : start + _AT_ONCE]]
                for stored in filter(None, await broker.jetstream.messages(queries)):
                    fields = headers.split(stored.headers)
                    subject = broker.names.unprefixed(stored.subject)
                    envelope = headers.parse(subject, fields)
                    kind = envelope.content_type if envelope else fields.get("content-type")
                    reference = reference_in(stored.headers)
                    body = await broker.objects.get(reference) if reference else stored.body
                    message = _Message(stored.time, subject, kind, body)
                    self._messages[stream, stored.sequence] = message
            self._read_up_to[stream] = last

    def payloads(self, pattern: str, returns: object) -> list[Any]:
        check_pattern(pattern)
        decode = decoder_for(Any if returns is None else returns)
        chosen = [each for each in self._messages.values() if matches(pattern, each.subject)]
        chosen.sort(key=lambda message: message.time)
        return [decode(message.body, message.content_type) for message in chosen]

    def counts(self) -> Counter[str]:
        return Counter(message.subject for message in self._messages.values())
