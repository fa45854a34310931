"""An OTLP/HTTP collector that turns what it is sent into plain records."""

import gzip
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

KINDS = ("UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER")
STATUSES = ("UNSET", "OK", "ERROR")


@dataclass
class Span:
    name: str
    kind: str
    trace_id: str  # ids are in hex
    span_id: str
    parent_id: str | None
    links: list[tuple[str, str]]  # trace id, span id
    events: list[tuple[str, dict]]  # name, attributes
    status: str
    status_message: str
    start: int  # nanoseconds
    end: int
    attributes: dict
    resource: dict
    scope: str


@dataclass
class Point:
    """One data point of one export. For a histogram, `value` is the sum."""

    name: str
    kind: str  # "sum", "gauge", "histogram", ...
    unit: str
    value: float
    count: int | None
    bounds: list[float]
    attributes: dict
    resource: dict


class OtlpReceiver:
    """Listens from the moment it is made. Give `url` as OTEL_EXPORTER_OTLP_ENDPOINT."""

    def __init__(self):
        self.spans = []
        self.metrics = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.routes = {
            "/v1/traces": lambda body: self.spans.extend(list(_spans(body))),
            "/v1/metrics": lambda body: self.metrics.extend(list(_points(body))),
        }
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        if record := self.server.routes.get(self.path):
            record(body)
        self.send_response(200 if record else 404)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _spans(body):
    for source in ExportTraceServiceRequest.FromString(body).resource_spans:
        for scoped in source.scope_spans:
            for span in scoped.spans:
                yield Span(
                    name=span.name,
                    kind=KINDS[span.kind],
                    trace_id=span.trace_id.hex(),
                    span_id=span.span_id.hex(),
                    parent_id=span.parent_span_id.hex() or None,
                    links=[(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
                    events=[(event.name, _mapping(event.attributes)) for event in span.events],
                    status=STATUSES[span.status.code],
                    status_message=span.status.message,
                    start=span.start_time_unix_nano,
                    end=span.end_time_unix_nano,
                    attributes=_mapping(span.attributes),
                    resource=_mapping(source.resource.attributes),
                    scope=scoped.scope.name,
                )


def _points(body):
    for source in ExportMetricsServiceRequest.FromString(body).resource_metrics:
        for metric in (metric for scoped in source.scope_metrics for metric in scoped.metrics):
            kind = metric.WhichOneof("data")
            for point in getattr(metric, kind).data_points:
                is_number = kind in ("sum", "gauge")
                yield Point(
                    name=metric.name,
                    kind=kind,
                    unit=metric.unit,
                    value=getattr(point, point.WhichOneof("value")) if is_number else point.sum,
                    count=None if is_number else point.count,
                    bounds=list(getattr(point, "explicit_bounds", ())),
                    attributes=_mapping(point.attributes),
                    resource=_mapping(source.resource.attributes),
                )


def _mapping(pairs):
    return {pair.key: _plain(pair.value) for pair in pairs}


def _plain(value):
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_plain(item) for item in value.array_value.values]
        case "kvlist_value":
            return _mapping(value.kvlist_value.values)
        case field:
            return getattr(value, field)
