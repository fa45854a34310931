"""Spans whose ids Fiamme chooses, which OpenTelemetry's API has no call for."""

import random
from contextvars import ContextVar
from copy import copy
from hashlib import blake2b
from typing import Any

from opentelemetry.trace import Span, Tracer

_chosen: ContextVar[tuple[int, int | None]] = ContextVar("fiamme_span_ids")


def derived_id(*parts: object) -> int:
    """Another process can work out this id, and so end the span of a process that has died."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) or 1


class ChosenIds:
    """The id generator of a private copy of the SDK's tracer."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = copy(tracer)
        vars(self._tracer)["id_generator"] = self

    @classmethod
    def of(cls, tracer: Tracer) -> "ChosenIds | None":
        """None for a tracer that is not the SDK's."""
        return cls(tracer) if "id_generator" in getattr(tracer, "__dict__", ()) else None

    def start_span(self, trace_id: int, span_id: int | None, *arguments: Any) -> Span:
        """`trace_id` counts only for a span with no parent."""
        token = _chosen.set((trace_id, span_id))
        try:
            return self._tracer.start_span(*arguments)
        finally:
            _chosen.reset(token)

    def generate_trace_id(self) -> int:
        return _chosen.get()[0]

    def generate_span_id(self) -> int:
        return _chosen.get()[1] or random.getrandbits(64) or 1

    def is_trace_id_random(self) -> bool:
        return False
