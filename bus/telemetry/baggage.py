"""W3C baggage, between OpenTelemetry's context and an envelope."""

from opentelemetry import baggage, context
from opentelemetry.baggage.propagation import W3CBaggagePropagator

from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.terms import MAX_BAGGAGE_CHARS, whole_members

_PROPAGATOR = W3CBaggagePropagator()


def inject(envelope: Envelope) -> None:
    """Add the current baggage to what the envelope has inherited."""
    if context.get_current() and (current := baggage.get_all()) and _is_enabled():
        merged = _PROPAGATOR.extract({"baggage": envelope.baggage or ""}, context.Context())
        for name, value in current.items():
            merged = baggage.set_baggage(name, value, merged)
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, merged)
        envelope.baggage = whole_members(carrier.get("baggage", ""), MAX_BAGGAGE_CHARS)


def attach(header: str) -> None:
    """Make a message's baggage current for the rest of this task."""
    if _is_enabled():
        context.attach(_PROPAGATOR.extract({"baggage": header}))


def _is_enabled() -> bool:
    """OTEL_PROPAGATORS can turn baggage off."""
    from opentelemetry.propagate import get_global_textmap  # its import scans entry points

    return "baggage" in get_global_textmap().fields
