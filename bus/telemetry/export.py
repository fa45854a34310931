"""Exporting spans and metrics from Fiamme's commands, as the standard OTEL_* variables say.

The SDK is imported only when there is something to export, because the import is slow.
"""

import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from opentelemetry import metrics, trace

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import MetricReader
    from opentelemetry.sdk.resources import Resource

log = logging.getLogger("fiamme")

Signal = Literal["TRACES", "METRICS"]

QUEUED_SPANS = 32_768  # the SDK's 2,048 overflow within a second of a fast relay
BATCH_DELAY_MILLIS = 1000
PATIENCE_SECONDS = 1.0
"""How long an exit waits for a collector that accepts no data."""
LONGEST_FLUSH_SECONDS = 10.0
QUIET_SECONDS = 600.0
_OTLP = "opentelemetry.exporter.otlp.proto"


class Export:
    def __init__(self, scraped: "MetricReader | None" = None) -> None:
        """`scraped` also gets the metrics, whatever exporters the variables name."""
        self._scraped = scraped
        self._shutdowns: list[Callable[[], object]] = []
        self._last_delivery = 0.0
        self._instance = str(uuid.uuid4())

    def start(self) -> None:
        """Set each provider that is asked for, unless the user's code has set one already."""
        if _variable("OTEL_SDK_DISABLED") == "true":
            if self._scraped:
                log.warning("/metrics has none of Fiamme's metrics; unset OTEL_SDK_DISABLED")
            return
        try:
            if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
                self._start_traces(_exporters("TRACES"))
            if type(metrics.get_meter_provider()).__name__ == "_ProxyMeterProvider":
                self._start_metrics(_exporters("METRICS"))
            elif self._scraped:
                self._join_users_provider(self._scraped)
        except (ValueError, OSError, RuntimeError) as error:
            log.warning("telemetry is not exported: %s; check the OTEL_* variables", error)

    def finish(self) -> None:
        """Flush only while the collector accepts spans. The SDK alone would keep retrying."""
        threads = [threading.Thread(target=stop, daemon=True) for stop in self._shutdowns]
        self._shutdowns = []
        began = self._last_delivery = time.monotonic()
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                deadline = min(
                    self._last_delivery + PATIENCE_SECONDS, began + LONGEST_FLUSH_SECONDS
                )
                if (left := deadline - time.monotonic()) <= 0:
                    log.warning("the collector did not take the last telemetry in time")
                    return
                thread.join(left)

    def _start_traces(self, wanted: set[str]) -> None:
        if not wanted:
            return
        from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
        from opentelemetry.sdk.trace.export import (
            BatchSpanProcessor,
            ConsoleSpanExporter,
            SpanExportResult,
        )

        def delivered() -> None:
            self._last_delivery = time.monotonic()

        otlp = _otlp_exporter("TRACES", wanted, "trace_exporter").OTLPSpanExporter

        class Watched(otlp):  # type: ignore[misc, valid-type]
            def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
                result: SpanExportResult = super().export(spans)
                if result is SpanExportResult.SUCCESS:
                    delivered()
                return result

        provider = TracerProvider(resource=self._resource(), shutdown_on_exit=False)
        for name in wanted:
            processor = BatchSpanProcessor(
                Watched() if name == "otlp" else ConsoleSpanExporter(out=sys.stderr),
                max_queue_size=_unless_set("OTEL_BSP_MAX_QUEUE_SIZE", QUEUED_SPANS),
                schedule_delay_millis=_unless_set("OTEL_BSP_SCHEDULE_DELAY", BATCH_DELAY_MILLIS),
            )
            provider.add_span_processor(processor)
        trace.set_tracer_provider(provider)
        self._shutdowns.append(provider.shutdown)

    def _join_users_provider(self, reader: "MetricReader") -> None:
        if add := getattr(metrics.get_meter_provider(), "add_metric_reader", None):
            add(reader)
        else:
            log.warning(
                "/metrics has none of Fiamme's metrics, since your MeterProvider takes no further "
                "reader; give it a PrometheusMetricReader, or upgrade opentelemetry-sdk"
            )

    def _start_metrics(self, wanted: set[str]) -> None:
        if not (wanted or self._scraped):
            return
        from opentelemetry.sdk.metrics import MeterProvider, export

        otlp = _otlp_exporter("METRICS", wanted, "metric_exporter").OTLPMetricExporter
        # People scale on the backlog's gauge, and the SDK's default is a minute.
        interval = None if os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") else 5000
        readers: list[MetricReader] = [
            export.PeriodicExportingMetricReader(
                otlp() if name == "otlp" else export.ConsoleMetricExporter(out=sys.stderr),
                export_interval_millis=interval if name == "otlp" else None,
            )
            for name in wanted
        ]
        readers += [self._scraped] if self._scraped else []
        provider = MeterProvider(readers, resource=self._resource(), shutdown_on_exit=False)
        metrics.set_meter_provider(provider)
        self._shutdowns.append(provider.shutdown)

    def _resource(self) -> "Resource":
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource

        # Without an instance id, a backend merges two replicas' counters into one series.
        ours = {"service.name": "fiamme", "service.instance.id": self._instance}
        return Resource.create(ours | dict(OTELResourceDetector().detect().attributes))


class _RateLimit(logging.Filter):
    """An exporter logs every retry, which would flood the agents' log."""

    _next = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.created < self._next:
            return False
        self._next = record.created + QUIET_SECONDS
        return True


def _exporters(signal: Signal) -> set[str]:
    """Which of "otlp" and "console" to use. Setting an endpoint implies "otlp"."""
    choice = f"OTEL_{signal}_EXPORTER"
    names = {name.strip() for name in _variable(choice).split(",")} - {""}
    if not names and _otlp(signal, "ENDPOINT"):
        names = {"otlp"}
    if "none" in names:
        return set()
    if unknown := names - {"otlp", "console"}:
        log.warning("%s=%s is not supported; use otlp, console or none", choice, min(unknown))
    if "otlp" in names and _otlp(signal, "PROTOCOL") == "grpc" and not _has_grpc():
        log.error(
            "%s are not exported, since the protocol grpc needs another package; run `pip install "
            "opentelemetry-exporter-otlp-proto-grpc`, or set OTEL_EXPORTER_OTLP_PROTOCOL="
            "http/protobuf and use the collector's HTTP port, usually 4318",
            signal.lower(),
        )
        names.remove("otlp")
    return names - unknown


def _has_grpc() -> bool:
    return find_spec(f"{_OTLP}.grpc") is not None


def _otlp_exporter(signal: Signal, wanted: set[str], module: str) -> ModuleType:
    protocol = "grpc" if "otlp" in wanted and _otlp(signal, "PROTOCOL") == "grpc" else "http"
    # The grpc exporters of both signals log from one module.
    logging.getLogger(f"{_OTLP}.{protocol}.{module}").addFilter(_RateLimit())
    logging.getLogger(f"{_OTLP}.{protocol}.exporter").addFilter(_RateLimit())
    return import_module(f"{_OTLP}.{protocol}.{module}")


def _otlp(signal: Signal, setting: str) -> str:
    own = _variable(f"OTEL_EXPORTER_OTLP_{signal}_{setting}")
    return own or _variable(f"OTEL_EXPORTER_OTLP_{setting}")


def _unless_set(variable: str, ours: int) -> Any:
    """None lets the SDK read the variable."""
    return None if _variable(variable) else ours


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
