"""The current handler's message, which log records are labelled with."""

import logging
from contextvars import ContextVar
from typing import Protocol

from opentelemetry import trace

from fiamme.protocols.wire.envelope import Envelope


class Claimed(Protocol):
    seq: int
    fence: int
    agent: str
    envelope: Envelope


class Running(Protocol):
    @property
    def claim(self) -> Claimed: ...


current_attempt: ContextVar[Running | None] = ContextVar("fiamme_attempt", default=None)


def current_claim() -> Claimed | None:
    attempt = current_attempt.get()
    return attempt.claim if attempt else None


def log_context(record: logging.LogRecord) -> bool:
    """A logging filter that sets `agent`, `session` and `trace_id` on a record, or None."""
    claim = current_claim()
    span = trace.get_current_span().get_span_context()
    known = {
        "agent": claim and claim.agent,
        "session": claim and claim.envelope.session,
        "trace_id": f"{span.trace_id:032x}" if span.is_valid else claim and claim.envelope.trace_id,
    }
    for name, value in known.items():
        record.__dict__.setdefault(name, value)
    return True
