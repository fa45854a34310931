"""What only the broker knows: sessions, and duplicates, that no ledger has recorded yet."""

import contextlib

import msgspec

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.jetstream import NO_STREAM
from fiamme.bus.broker.search import find_session, newest
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.wire.notices import DuplicateNotice

from .messages import Copies, from_envelope
from .session import SessionReport, summary
from .state import Pending
from .subscribers import Subscribers


async def waiting_session(broker: Broker, prefix: str, settings: Settings) -> SessionReport | None:
    found = await find_session(broker, prefix)
    if found is None:
        return None
    envelope, stored = found
    message = from_envelope(envelope, stored.body, "sent")
    message.duplicates = await _copies(broker, envelope.id, stored.time)
    known = Subscribers(await broker.streams.registry.agents(), broker.streams.rules)
    agents = known.of(envelope.subject, stored.time, stored.time)
    pending = [Pending("broker", envelope.subject, agent, 1) for agent in agents]
    report = summary(envelope.session, [message], envelope.trace_id, settings, pending)
    report.intent, report.tenant = envelope.intent, envelope.tenant
    return report


async def dropped_duplicates(broker: Broker) -> int:
    """How many the broker has dropped within retention, by their publishers' notices."""
    request = {"subjects_filter": f"{broker.names.internal}notice.duplicate"}
    action = f"STREAM.INFO.{broker.names.control_stream}"
    info = await broker.jetstream.call(action, request, NO_STREAM)
    return sum((info["state"].get("subjects") or {}).values()) if info else 0


async def _copies(broker: Broker, id: str, since: float) -> list[Copies]:
    times: dict[str, list[float]] = {}
    async for stored in newest(broker, broker.names.control_stream):
        if stored.time < since:
            break
        if stored.subject.endswith(".notice.duplicate"):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                copy = msgspec.json.decode(stored.body, type=DuplicateNotice)
                if copy.id == id:
                    times.setdefault(copy.source, []).append(copy.time)
    return [Copies("broker", who, len(at), min(at), max(at)) for who, at in times.items()]
