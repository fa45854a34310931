"""Spans by the messaging conventions. With no tracer provider, the context is only propagated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode, TraceFlags, Tracer

from fiamme.protocols.text import describe_error, printable
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.headers import TRACEPARENT, stand_in
from fiamme.protocols.wire.notices import DuplicateNotice
from fiamme.protocols.wire.outgoing import Receipt

from . import baggage

PAYLOAD_BYTES = 4096


class Tracing:
    def __init__(self, *, payloads: bool) -> None:
        self.tracer: Tracer | None = None
        self._payloads = payloads
        self._common: dict[str, Any] = {"messaging.system": "nats"}

    def connected_to(self, url: str) -> None:
        address = urlsplit(url)
        self._common |= {"server.address": address.hostname, "server.port": address.port or 4222}

    def refresh(self) -> None:
        """Look for a tracer provider. A user may set one at any time, but only once."""
        if self.tracer is None:
            provider = trace.get_tracer_provider()
            if not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
                self.tracer = provider.get_tracer("fiamme")

    def send(self, envelope: Envelope, body: bytes, parent: Span | None = None) -> Span | None:
        """Start a `send` span, and put its context in the envelope."""
        span = None
        if self.tracer:
            context = None
            if parent:
                context = trace.set_span_in_context(parent)
            elif envelope.traceparent:
                context = _within(self._remote(envelope.traceparent, envelope.tracestate))
            attributes = self._attributes("send", envelope, body)
            name = f"send {envelope.subject}"
            span = self.tracer.start_span(name, context, SpanKind.PRODUCER, attributes)
        self.carry(envelope, span)
        return span

    @staticmethod
    def carry(envelope: Envelope, span: Span | None) -> None:
        """Make `span` the parent of whatever handles this envelope."""
        baggage.inject(envelope)
        if span and (own := span.get_span_context()).is_valid:
            envelope.traceparent = (
                f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}"
            )
            envelope.tracestate = own.trace_state.to_header() or None
        elif not envelope.traceparent:
            envelope.traceparent = stand_in(envelope.session)

    def process(
        self, envelope: Envelope, body: bytes, agent: str, pattern: str, attempt: int
    ) -> Span | None:
        """The sender is both parent and link, so that a chain of agents is one trace."""
        if not self.tracer:
            return None
        attributes = self._attributes("process", envelope, body)
        attributes["messaging.consumer.group.name"] = attributes["gen_ai.agent.name"] = agent
        attributes["fiamme.attempt"] = attempt
        if pattern != envelope.subject:
            attributes["messaging.destination.template"] = pattern
        traceparent = envelope.traceparent or stand_in(envelope.session)
        sender = self._remote(traceparent, envelope.tracestate, envelope.session)
        return self.tracer.start_span(
            f"process {pattern}", _within(sender), SpanKind.CONSUMER, attributes, [Link(sender)]
        )

    def duplicate(self, copy: DuplicateNotice, layer: str, agent: str | None) -> None:
        """A span in the original's trace, linked to the copy's sender."""
        if not self.tracer:
            return
        attributes: dict[str, Any] = self._common | {
            "messaging.destination.name": copy.subject,
            "messaging.message.id": copy.id,
            "messaging.message.conversation_id": copy.session,
            "fiamme.outcome": "duplicate",
            "fiamme.duplicate": True,
            "fiamme.duplicate.layer": layer,
        }
        if agent:
            attributes["messaging.consumer.group.name"] = agent
        sender, original = (
            self._remote(text, None, copy.session)
            if text and TRACEPARENT.fullmatch(text)
            else self._remote(stand_in(copy.session), None, copy.session)
            for text in (copy.traceparent, copy.original_traceparent)
        )
        name, links = f"duplicate {copy.subject}", [Link(sender)]
        self.tracer.start_span(name, _within(original), attributes=attributes, links=links).end()

    @contextmanager
    def inner(self, kind: str, name: str) -> Iterator[Span]:
        """The span of a step, an effect or a call."""
        if not self.tracer:
            yield trace.INVALID_SPAN
            return
        with self.tracer.start_as_current_span(
            f"{kind} {name}",
            attributes={f"fiamme.{kind}.name": name},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                self.failed(span, error)
                raise

    def failed(self, span: Span, error: BaseException) -> None:
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(StatusCode.ERROR, describe_error(error))

    def _attributes(self, operation: str, envelope: Envelope, body: bytes) -> dict[str, Any]:
        attributes = self._common | {
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": envelope.subject,
            "messaging.message.id": envelope.id,
            "messaging.message.conversation_id": envelope.session,
            "fiamme.hop": envelope.chain.hop,
        }
        if envelope.tenant:
            attributes["fiamme.tenant"] = envelope.tenant
        if self._payloads:
            text = body[:PAYLOAD_BYTES].decode(errors="replace")
            attributes["fiamme.payload"] = printable(text, PAYLOAD_BYTES)
        return attributes

    def _remote(self, traceparent: str, state: str | None, session: str = "") -> SpanContext:
        trace_id, flags = int(traceparent[3:35], 16), int(traceparent[53:], 16)
        if traceparent[3:35] == session:
            # No tracer started this trace, so nobody has decided whether to sample it.
            sampler = getattr(self.tracer, "sampler", None)
            if sampler and not sampler.should_sample(Context(), trace_id, "").decision.is_sampled():
                flags = 0
        trace_state = trace.TraceState.from_header([state]) if state else None
        span_id = int(traceparent[36:52], 16)
        return SpanContext(trace_id, span_id, True, TraceFlags(flags), trace_state)


def end_send(span: Span, original: Receipt | None) -> None:
    if original:
        span.set_attribute("fiamme.duplicate", True)
        span.set_attribute("fiamme.duplicate.session", original.session)
        span.set_attribute("messaging.message.conversation_id", original.session)
    span.end()


def _within(sender: SpanContext) -> Context:
    return trace.set_span_in_context(trace.NonRecordingSpan(sender))
