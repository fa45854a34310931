"""Metrics in Prometheus's text format, through OpenTelemetry's exporter."""

import threading

from fiamme.protocols.errors import SettingsError

try:
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import generate_latest
except ModuleNotFoundError as error:
    if "prometheus" not in (error.name or ""):
        raise
    raise SettingsError(
        "--http needs OpenTelemetry's Prometheus exporter; install Fiamme with its `http` extra"
    ) from None


class Prometheus:
    def __init__(self) -> None:
        self.reader = PrometheusMetricReader()
        self._lock = threading.Lock()

    def scrape(self) -> bytes:
        with self._lock:  # the exporter can give two collections to one of two scrapes
            return generate_latest()
