"""Metrics. Labels are agents, patterns, rules and kinds: never subjects or ids."""

from opentelemetry import metrics

from .gauges import Gauge

AGENT = "messaging.consumer.group.name"
"""The conventions' label for an agent. Fiamme's own metrics use it too, so series can be joined."""

# The conventions' buckets stop at 10 s. An agent can take an hour.
HANDLER_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
SEND_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
DRIFT_BUCKETS = tuple(tenths / 10 for tenths in range(1, 11))


class Metrics:
    def __init__(self) -> None:
        meter = metrics.get_meter("fiamme")
        counter, histogram = meter.create_counter, meter.create_histogram
        self._sent = counter("messaging.client.sent.messages", "{message}")
        self._consumed = counter("messaging.client.consumed.messages", "{message}")
        self._sending = histogram(
            "messaging.client.operation.duration",
            "s",
            explicit_bucket_boundaries_advisory=SEND_BUCKETS,
        )
        self._processing = histogram(
            "messaging.process.duration", "s", explicit_bucket_boundaries_advisory=HANDLER_BUCKETS
        )
        self.duplicates = counter("fiamme.duplicates", "{message}")
        self.incidents = counter("fiamme.incidents", "{incident}")
        self.tokens = counter("fiamme.tokens", "{token}")
        self.cost = counter("fiamme.cost")
        self.drift = histogram("fiamme.drift", explicit_bucket_boundaries_advisory=DRIFT_BUCKETS)
        self.backlog = Gauge(meter, "fiamme.backlog", "{message}")
        self.outbox_age = Gauge(meter, "fiamme.outbox.age", "s")

    @staticmethod
    def if_wanted() -> "Metrics | None":
        """Returns None if no meter provider is set, so that callers skip building labels."""
        provider = metrics.get_meter_provider()
        unset = type(provider).__name__ in ("_ProxyMeterProvider", "NoOpMeterProvider")
        return None if unset else Metrics()

    def sent(self, count: int, seconds: float, error: BaseException | None) -> None:
        labels = _labels("send", error)
        self._sent.add(count, labels)
        self._sending.record(seconds, labels)

    def processed(
        self, agent: str, pattern: str, outcome: str, seconds: float, error: BaseException | None
    ) -> None:
        labels = _labels("process", error) | {
            AGENT: agent,
            "messaging.destination.template": pattern,
            "fiamme.outcome": outcome,
        }
        self._consumed.add(1, labels)
        self._processing.record(seconds, labels)


def _labels(operation: str, error: BaseException | None) -> dict[str, str]:
    labels = {
        "messaging.system": "nats",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
    }
    return labels | {"error.type": type(error).__qualname__} if error else labels
