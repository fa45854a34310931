"""Searching the broker for sessions that this ledger has not seen."""

from functools import partial

from msgspec import Struct

from fiamme.bus.admin import Admin
from fiamme.bus.broker.search import stored_messages
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.reports.messages import preview_of
from fiamme.bus.reports.search import PAGE, Wanted
from fiamme.bus.reports.subscribers import Subscribers
from fiamme.protocols.errors import BrokerError
from fiamme.protocols.text import printable

from .broker_access import reaching
from .status_poller import StatusPoller


class Message(Struct):
    session: str
    subject: str
    key: str | None
    time: float
    preview: str
    agents: list[str] = []
    """Those that have yet to take it."""


class Unreceived(Struct):
    messages: list[Message]
    warning: str | None


async def search_broker(admin: Admin, poller: StatusPoller, text: str) -> Unreceived:
    wanted, found, warning = Wanted(text), dict[str, Message](), None
    try:
        async with reaching(admin.broker, "what waits in it may be missing here"):
            async for envelope, stored in stored_messages(admin.broker):
                session, subject, key = envelope.session, envelope.subject, envelope.key
                if wanted.is_in(subject, key) or wanted.starts(session):
                    key, preview = key and printable(key, 200), printable(preview_of(stored.body))
                    found[session] = Message(session, subject, key, stored.time, preview)
    except BrokerError as error:
        warning = str(error)
    ordered = sorted(found.values(), key=lambda message: message.key != text)
    subscribers = await admin.ledger.read(poller.subscribers)
    unknown = partial(_unknown, messages=ordered, subscribers=subscribers)
    return Unreceived(await admin.ledger.read(unknown), warning)


def _unknown(tx: Transaction, messages: list[Message], subscribers: Subscribers) -> list[Message]:
    known = {row[0] for row in tx.batch("known_sessions", [(each.session,) for each in messages])}
    unknown = [each for each in messages if each.session not in known][:PAGE]
    for message in unknown:
        message.agents = subscribers.of(message.subject, message.time, tx.now)
    return unknown
