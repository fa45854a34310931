"""What only the broker knows: sessions, and duplicates, that no ledger has recorded yet."""

import contextlib
from collections.abc import AsyncIterator

import msgspec

from fiamme.protocols import headers
from fiamme.protocols.notices import DuplicateNotice
from fiamme.protocols.settings import Settings

from ..broker.broker import Broker
from ..broker.jetstream import NO_STREAM, Stored
from .messages import Copies, on_its_way
from .session import SessionReport, summary

SEARCHED_MESSAGES = 10_000
_AT_ONCE = 32


async def waiting_session(broker: Broker, prefix: str, settings: Settings) -> SessionReport | None:
    """A session whose id starts so, among the newest messages of each stream."""
    for rule in broker.streams.rules.all():
        async for stored in _newest(broker, broker.names.stream(rule.name)):
            fields = headers.split(stored.headers)
            if not fields.get("ce-correlationid", "").startswith(prefix):
                continue
            subject = stored.subject.removeprefix(broker.names.subject(rule.name, ""))
            if envelope := headers.parse(subject, fields):
                message = on_its_way(envelope, stored.body, "sent")
                message.duplicates = await _copies(broker, envelope.id, stored.time)
                report = summary(envelope.session, [message], envelope.trace_id, settings)
                report.intent = envelope.intent
                return report
    return None


async def dropped_duplicates(broker: Broker) -> int:
    """How many the broker has dropped within retention, by their publishers' notices."""
    request = {"subjects_filter": f"{broker.names.internal}notice.duplicate"}
    action = f"STREAM.INFO.{broker.names.control_stream}"
    info = await broker.jetstream.call(action, request, NO_STREAM)
    return sum((info["state"].get("subjects") or {}).values()) if info else 0


async def _copies(broker: Broker, id: str, since: float) -> list[Copies]:
    times: dict[str, list[float]] = {}
    async for stored in _newest(broker, broker.names.control_stream):
        if stored.time < since:
            break
        if stored.subject.endswith(".notice.duplicate"):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                copy = msgspec.json.decode(stored.body, type=DuplicateNotice)
                if copy.id == id:
                    times.setdefault(copy.source, []).append(copy.time)
    return [Copies("broker", who, len(at), min(at), max(at)) for who, at in times.items()]


async def _newest(broker: Broker, stream: str) -> AsyncIterator[Stored]:
    if info := await broker.jetstream.stream_info(stream):
        first, last = info["state"]["first_seq"], info["state"]["last_seq"]
        numbers = range(last, max(first, last - SEARCHED_MESSAGES, 1) - 1, -1)
        for start in range(0, len(numbers), _AT_ONCE):
            queries = [(stream, {"seq": seq}) for seq in numbers[start : start + _AT_ONCE]]
            for stored in filter(None, await broker.jetstream.messages(queries)):
                yield stored
