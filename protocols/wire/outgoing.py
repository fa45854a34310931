"""A message on its way to the broker, and the internal ones that Fiamme sends."""

import os
from collections.abc import Callable

import msgspec

from . import headers
from .notices import Answer, DuplicateNotice
from .verdicts import Verdict


class Receipt(msgspec.Struct, frozen=True):
    """The result of a publish. The broker decides `duplicate`, within the dedup window only.

    The id and session of a duplicate are the original's.
    """

    id: str
    session: str
    duplicate: bool = False


class Outgoing(msgspec.Struct):
    subject: str
    headers: bytes
    body: bytes
    internal: bool = False
    """The subject is under `_fiamme.<namespace>.`, and the message has no envelope."""
    delay: float = 0.0
    agent: str | None = None
    session: str | None = None
    on_sent: Callable[[Receipt | None], None] | None = None
    """Called after sending, with the original's receipt if this message was a duplicate."""
    v2: bool | None = None
    """`headers.needs_v2`, once it is known."""

    def report_sent(self, original: Receipt | None) -> None:
        """Calls `on_sent`, at most once."""
        if on_sent := self.on_sent:
            self.on_sent = None
            on_sent(original)


def verdict_notice(verdict: Verdict) -> Outgoing:
    return _internal(f"notice.verdict.{verdict.scope}", msgspec.json.encode(verdict))


def duplicate_notice(notice: DuplicateNotice) -> Outgoing:
    return _internal("notice.duplicate", msgspec.json.encode(notice))


def freed_notice(id: str) -> Outgoing:
    """Tells publishers that a keyed message was skipped, so that its key is free again."""
    return _internal(f"freed.{id}", b"")


def answer_to(token: str, answer: Answer) -> Outgoing:
    return Outgoing(f"answer.{token}", answer.headers(os.urandom(16).hex()), answer.body, True)


def _internal(subject: str, body: bytes) -> Outgoing:
    return Outgoing(subject, headers.plain(os.urandom(16).hex()), body, True)
