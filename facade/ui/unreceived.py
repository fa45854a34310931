"""Searching the broker and the outbox for messages that no agent of this ledger has received."""

from functools import partial

from msgspec import Struct

from fiamme.bus.admin import Admin
from fiamme.bus.broker.search import SEARCHED_MESSAGES, stored_messages
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.reports.messages import preview_of
from fiamme.bus.reports.search import PAGE, Wanted
from fiamme.bus.reports.subscribers import Subscribers
from fiamme.protocols.errors import BrokerError
from fiamme.protocols.text import printable
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope

from .broker_access import reaching
from .status_poller import StatusPoller


class Message(Struct):
    id: str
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
    wanted, warning = Wanted(text), None
    found = await admin.ledger.read(partial(_in_outbox, wanted=wanted))
    try:
        async with reaching(admin.broker, "what waits in it may be missing here"):
            async for envelope, stored in stored_messages(admin.broker):
                found += _if_wanted(wanted, envelope, stored.body, stored.time)
    except BrokerError as error:
        warning = str(error)
    found.sort(key=lambda message: message.key != text)
    subscribers = await admin.ledger.read(poller.subscribers)
    unreceived = partial(_unreceived, messages=found, subscribers=subscribers)
    return Unreceived(await admin.ledger.read(unreceived), warning)


def _in_outbox(tx: Transaction, wanted: Wanted) -> list[Message]:
    found = []
    for subject, block, body in tx.run("newest_unsent", limit=SEARCHED_MESSAGES):
        envelope = headers.read(subject, block)
        found += _if_wanted(wanted, envelope, body, envelope.time)
    return found


def _if_wanted(wanted: Wanted, envelope: Envelope, body: bytes, time: float) -> list[Message]:
    session, subject, key = envelope.session, envelope.subject, envelope.key
    if not (wanted.is_in(subject, key) or wanted.starts(session)):
        return []
    key, preview = key and printable(key, 200), printable(preview_of(body))
    return [Message(envelope.id, session, printable(subject), key, time, preview)]


def _unreceived(
    tx: Transaction, messages: list[Message], subscribers: Subscribers
) -> list[Message]:
    """One for each session."""
    received = {id for (id,) in tx.batch("received_messages", [(each.id,) for each in messages])}
    firsts: dict[str, Message] = {}
    for message in messages:
        if message.id not in received and len(firsts) < PAGE:
            message.agents = subscribers.of(message.subject, message.time, tx.now)
            firsts.setdefault(message.session, message)
    return list(firsts.values())
