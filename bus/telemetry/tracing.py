"""Spans by the messaging conventions. With no tracer provider, the context is only propagated."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode, TraceFlags, Tracer

from fiamme.protocols.errors import Postponement, leaves
from fiamme.protocols.text import describe_error, printable
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.headers import TRACEPARENT, stand_in
from fiamme.protocols.wire.notices import DuplicateNotice
from fiamme.protocols.wire.outgoing import Receipt

from . import baggage
from .span_ids import ChosenIds, derived_id
from .span_names import Templates

PAYLOAD_BYTES = 4096

_harmless: ContextVar[tuple[type[BaseException], ...]] = ContextVar("fiamme_harmless", default=())


class Processing(NamedTuple):
    """One attempt at a message."""

    envelope: Envelope
    agent: str
    pattern: str
    number: int
    seq: int
    fence: int


class Tracing:
    def __init__(self, *, payloads: bool) -> None:
        self.tracer: Tracer | None = None
        self._payloads = payloads
        self._chosen_ids: ChosenIds | None = None
        self._templates = Templates()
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
                self._chosen_ids = ChosenIds.of(self.tracer)

    def send(self, envelope: Envelope, body: bytes, parent: Span | None = None) -> Span | None:
        """Start a `send` span, and put its context in the envelope."""
        span = None
        if self.tracer:
            attributes = self._attributes("send", envelope, body)
            name, kind = f"send {self._template(envelope.subject, attributes)}", SpanKind.PRODUCER
            if parent or not envelope.traceparent:
                context = trace.set_span_in_context(parent) if parent else None
                span = self.tracer.start_span(name, context, kind, attributes)
            else:
                cause = self._remote(envelope.traceparent, envelope.tracestate, envelope.session)
                span = self._start_under(cause, None, name, kind, attributes, ())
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

    def process(self, attempt: Processing, body: bytes | None, start_ns: int | None = None) -> Span:
        """The sender is both parent and link, so that a chain of agents is one trace."""
        envelope, agent, pattern, number, seq, fence = attempt
        attributes = self._attributes("process", envelope, body)
        attributes["messaging.consumer.group.name"] = attributes["gen_ai.agent.name"] = agent
        attributes["fiamme.attempt"] = number
        if pattern != envelope.subject:
            attributes["messaging.destination.template"] = pattern
        traceparent = envelope.traceparent or stand_in(envelope.session)
        sender = self._remote(traceparent, envelope.tracestate, envelope.session)
        own, name = derived_id(envelope.id, agent, seq, fence), f"process {pattern}"
        return self._start_under(
            sender, own, name, SpanKind.CONSUMER, attributes, _link_to(sender), start_ns
        )

    def lost(
        self, attempt: Processing, began: float, ended: float, calls: dict[str, float]
    ) -> None:
        """Make the spans that a dead process left open, since their children may be exported.

        `calls` has the start of each call that was waiting for its sub-tasks.
        """
        if not self._chosen_ids:
            return
        span = self.process(attempt, None, int(began * 1e9))
        spans = [self._start_call(name, span, int(time * 1e9)) for name, time in calls.items()]
        span.set_attribute("fiamme.outcome", "taken over")
        for each in (*spans, span):
            each.set_attribute("error.type", "WorkerLost")
            each.set_status(StatusCode.ERROR, "its process died or fell silent")
            each.end(int(max(began, ended, *calls.values()) * 1e9))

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
        sent, first = (
            text if text and TRACEPARENT.fullmatch(text) else stand_in(copy.session)
            for text in (copy.traceparent, copy.original_traceparent)
        )
        # The inbox keeps only a trace's id, so here a stand-in may be that of any trace.
        sender, original = (self._remote(text, None, text[3:35]) for text in (sent, first))
        name, kind = f"duplicate {self._template(copy.subject, attributes)}", SpanKind.INTERNAL
        self._start_under(original, None, name, kind, attributes, _link_to(sender)).end()

    @contextmanager
    def inner(self, kind: str, name: str, process: Span | None = None) -> Iterator[Span]:
        """The span of a step, an effect, a wait or a call. A call gives its attempt's span."""
        if not self.tracer:
            yield trace.INVALID_SPAN
            return
        if process and self._chosen_ids:
            span = self._start_call(name, process, None)
        else:
            span = self.tracer.start_span(
                f"{kind} {name}", attributes={f"fiamme.{kind}.name": name}
            )
        with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
            try:
                yield span
            except Exception as error:
                if is_failure(error):
                    self.failed(span, error)
                raise

    def failed(self, span: Span, error: BaseException) -> None:
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(StatusCode.ERROR, describe_error(error))

    def _start_call(self, name: str, process: Span, start_ns: int | None) -> Span:
        assert self._chosen_ids
        attempt = process.get_span_context()
        context = trace.set_span_in_context(process) if start_ns else None
        options = context, SpanKind.INTERNAL, {"fiamme.call.name": name}, (), start_ns
        own = derived_id(attempt.span_id, name)
        return self._chosen_ids.start_span(attempt.trace_id, own, f"call {name}", *options)

    def _start_under(self, parent: SpanContext, own: int | None, name: str, *options: Any) -> Span:
        """Under a parent with no span id, the span is a root with that parent's trace id."""
        assert self.tracer
        if not self._chosen_ids:
            return self.tracer.start_span(name, _within(parent), *options)
        return self._chosen_ids.start_span(parent.trace_id, own, name, _within(parent), *options)

    def _template(self, subject: str, attributes: dict[str, Any]) -> str:
        if (template := self._templates.of(subject)) != subject:
            attributes["messaging.destination.template"] = template
        return template

    def _attributes(self, operation: str, envelope: Envelope, body: bytes | None) -> dict[str, Any]:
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
        if self._payloads and body is not None:
            text = body[:PAYLOAD_BYTES].decode(errors="replace")
            attributes["fiamme.payload"] = printable(text, PAYLOAD_BYTES)
        return attributes

    def _remote(self, traceparent: str, state: str | None, session: str) -> SpanContext:
        """A stand-in names no real span, so it gets no span id."""
        trace_id, flags = int(traceparent[3:35], 16), int(traceparent[53:], 16)
        is_stand_in = self._chosen_ids and traceparent == stand_in(session)
        trace_state = trace.TraceState.from_header([state]) if state else None
        span_id = 0 if is_stand_in else int(traceparent[36:52], 16)
        return SpanContext(trace_id, span_id, True, TraceFlags(flags), trace_state)


@contextmanager
def no_failures(errors: tuple[type[BaseException], ...]) -> Iterator[None]:
    """For a framework's exceptions that ask for a retry or an approval."""
    token = _harmless.set(errors)
    try:
        yield
    finally:
        _harmless.reset(token)


def is_failure(error: BaseException) -> bool:
    """False for a `Retry`, and for the cancellation that parks or stops a handler."""
    harmless: tuple[type[BaseException], ...] = (Postponement, *_harmless.get())
    return any(isinstance(e, Exception) and not isinstance(e, harmless) for e in leaves(error))


def end_send(span: Span, original: Receipt | None) -> None:
    if original:
        span.set_attribute("fiamme.duplicate", True)
        span.set_attribute("fiamme.duplicate.session", original.session)
        span.set_attribute("messaging.message.conversation_id", original.session)
    span.end()


def _link_to(sender: SpanContext) -> list[Link]:
    return [Link(sender)] if sender.is_valid else []


def _within(sender: SpanContext) -> Context:
    return trace.set_span_in_context(trace.NonRecordingSpan(sender))
