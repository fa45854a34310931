"""Signals, which answer the questions that handlers wait on."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import UsageError

from . import headers
from .envelope import check_key, check_tenant
from .fingerprints import fingerprint
from .notices import Answer
from .outgoing import Outgoing

SUBJECT = "answer.signal"
"""Under the namespace's internal prefix, and followed by a question's id."""
_DISCARD = Answer("skipped")


class Question(NamedTuple):
    tenant: str | None
    name: str
    key: str

    @classmethod
    def of(cls, tenant: object, name: object, key: object) -> "Question":
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 200:
            raise UsageError("a question has a name first: up to 200 printable characters")
        text = check_key(key)
        if text is None or not text.isprintable():
            raise UsageError(f"the question {name!r} needs a printable key, such as an order's id")
        return cls(check_tenant(tenant), name, text)

    @property
    def id(self) -> str:
        return fingerprint("question", self.tenant or "", self.name, self.key)


class Signal(NamedTuple):
    id: str
    time: float
    """When the broker stored it."""
    content_type: str | None
    body: bytes


def signal_message(question: Question, payload: object, id: str, max_payload: int) -> Outgoing:
    body, content_type = encode_payload(payload)
    block = Answer("ok", body, content_type).headers(id)
    cure = "a signal never uses the object store, so send a reference to the data"
    headers.check_size(f"the question {question.name!r}", block, body, max_payload, cure)
    return Outgoing(f"{SUBJECT}.{question.id}", block, body, True)


def discard_notice(question: str) -> Outgoing:
    """The question's earlier signals no longer count."""
    return Outgoing(f"{SUBJECT}.{question}", _DISCARD.headers(os.urandom(16).hex()), b"", True)


def first_signal(stored: Iterable[tuple[float, bytes, bytes]], since: float) -> Signal | None:
    """The answer among a question's messages, each given as time, headers and body."""
    first = None
    for time, block, body in stored:
        fields = headers.split(block)
        message = Answer.read(fields, body)
        if message.status == _DISCARD.status:
            first = None
        elif first is None and time >= since:
            first = Signal(fields.get("nats-msg-id", ""), time, message.content_type, body)
    return first
