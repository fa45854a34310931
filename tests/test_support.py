"""The test parts do what other tests rely on them to do."""

import socket

import psycopg
import pytest
from nats import connect
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from tests.support import NatsCluster, OtlpReceiver, Proxy, wait_until


def test_waiting_gives_up():
    with pytest.raises(AssertionError, match="still false"):
        wait_until(lambda: None, timeout=0.01)


@pytest.mark.once_only
async def test_a_started_cluster_takes_a_replicated_stream(nats_binary, tmp_path):
    with NatsCluster(tmp_path) as cluster:
        async with await connect(cluster.urls) as client:
            info = await client.jetstream().add_stream(name="s", num_replicas=3)
    assert len(info.cluster.replicas) == 2


def test_the_proxy_holds_resets_refuses_and_heals(nats):
    with Proxy(nats.port) as proxy:
        address = ("127.0.0.1", proxy.port)
        proxy.blackhole()
        with socket.create_connection(address, timeout=0.1) as client:
            with pytest.raises(TimeoutError):
                client.recv(4)
            proxy.heal()
            client.settimeout(30)
            assert client.recv(2**16).startswith(b"INFO")
            proxy.cut()
            with pytest.raises(ConnectionResetError):
                client.recv(4)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        proxy.heal()
        with socket.create_connection(address) as client:
            assert client.recv(4) == b"INFO"


def test_a_commit_whose_reply_is_dropped_stands_even_after_a_crash(postgres):
    url = postgres.new_database()
    with Proxy(postgres.port) as proxy:
        connection = psycopg.connect(url, port=proxy.port)
        connection.execute("CREATE TABLE kept AS SELECT 7")
        dropped = proxy.drop_reply_to(b"COMMIT")
        with pytest.raises(psycopg.OperationalError):
            connection.commit()
        assert dropped.wait(30)
    postgres.restart(immediate=True)
    with psycopg.connect(url) as connection:
        assert connection.execute("TABLE kept").fetchall() == [(7,)]


def test_the_receiver_reads_real_exports():
    with OtlpReceiver() as receiver:
        traces = TracerProvider()
        exporter = OTLPSpanExporter(f"{receiver.url}/v1/traces")
        traces.add_span_processor(SimpleSpanProcessor(exporter))
        tracer = traces.get_tracer("test")
        with tracer.start_as_current_span("outer"):
            tracer.start_span("inner", attributes={"tags": ["a"]}).end()
        reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{receiver.url}/v1/metrics"))
        metrics = MeterProvider([reader])
        metrics.get_meter("test").create_counter("sent").add(3)
        metrics.get_meter("test").create_histogram("took").record(0.5)
        metrics.shutdown()
    inner, outer = receiver.spans
    assert (inner.parent_id, inner.attributes) == (outer.span_id, {"tags": ["a"]})
    points = {point.name: (point.value, point.count) for point in receiver.metrics}
    assert (points["sent"], points["took"]) == ((3, None), (0.5, 1))
