"""The page of open waits, and answering one."""

import time
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct, structs

from fiamme.bus.admin import Admin
from fiamme.bus.broker.signals import read_answer, send_signal
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.waits import Wait, open_waits
from fiamme.protocols.errors import BrokerError, UsageError
from fiamme.protocols.text import printable
from fiamme.protocols.wire.signals import Question

from .broker_access import reaching
from .text import json_text

PAGE = 25
MOST_COUNTED = 1000


class Shown(Struct):
    id: str
    """The question's."""
    wait: Wait
    """Its `ask` is text, since JavaScript would round large numbers."""
    yes_or_no: bool


class WaitList(Struct):
    waits: list[Shown]
    page: int
    more: bool
    warning: str | None


class Reply(Struct, forbid_unknown_fields=True):
    name: str
    key: str
    answer: str
    """JSON, as it was typed."""
    tenant: str | None = None


class Answered(Struct):
    outcome: Literal["answered", "duplicate", "over"]
    standing: str | None = None
    """The answer that counts, if another came first."""


async def wait_list(admin: Admin, page: int) -> WaitList:
    """A page that has been emptied gives way to the first."""
    span, warning = {"limit": PAGE + 1, "offset": page * PAGE}, None
    try:
        async with reaching(admin.broker, "some of these may have been answered"):
            found = await admin.open_waits(**span)
    except BrokerError as error:
        found = await admin.ledger.read(lambda tx: open_waits(tx, None, **span))
        warning = str(error)
    if page and not found:
        return await wait_list(admin, 0)
    shown = await admin.ledger.read(lambda tx: [_shown(tx, wait) for wait in found[:PAGE]])
    return WaitList(shown, page, len(found) > PAGE, warning)


def _shown(tx: Transaction, wait: Wait) -> Shown:
    id = Question(wait.tenant, wait.name, wait.key).id
    rows = tx.run("waits_on_question", question=id)
    events = [(name, msgspec.json.decode(detail)) for name, _, _, detail in rows if detail]
    yes_or_no = any(event["name"] == name and "yes_or_no" in event for name, event in events)
    return Shown(id, structs.replace(wait, ask=json_text(wait.ask)), yes_or_no)


async def answer(admin: Admin, reply: Reply) -> Answered:
    """Unlike `bus.signal`, it sends nothing that no handler waits for."""
    question, broker = Question.of(reply.tenant, reply.name, reply.key), admin.broker
    try:
        payload = msgspec.json.decode(reply.answer)
    except (ValueError, RecursionError):
        raise UsageError(
            'the answer is not JSON; write true, false, a number, an object, or "text in quotes"'
        ) from None
    since = time.time() - broker.streams.rules.default.retention
    async with reaching(broker, "nothing was sent"):
        first = await read_answer(broker, question.id, since)
    if first is None:
        if not await admin.ledger.read(partial(_is_awaited, question=question.id)):
            return Answered("over")
        async with reaching(broker, "it is not known whether the answer was stored; send it again"):
            if not (await send_signal(broker, question, payload)).duplicate:
                return Answered("answered")
            first = await read_answer(broker, question.id, since)
    return Answered("duplicate", first and printable(first.body.decode(errors="replace"), 300))


def _is_awaited(tx: Transaction, question: str) -> bool:
    rows = tx.run("waits_on_question", question=question)
    return any(due is None or due > tx.now for _, due, *_ in rows)
