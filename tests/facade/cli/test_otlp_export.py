"""What `run` and `publish` send to a collector, read back from real OTLP."""

import json
import socket
from pathlib import Path

import pytest

from fiamme.bus.telemetry import export
from tests.support import OtlpReceiver, eventually

from .conftest import NEWSROOM, report_on

pytestmark = pytest.mark.once_only

OWN_PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from fiamme import Agent

async def life():
    provider = TracerProvider()
    provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
    trace.set_tracer_provider(provider)
    yield

agent = Agent("agent", lifespan=life)

@agent.on("jobs")
async def work(job): ...
"""

SHOP = """
from typing import Literal
import msgspec
from fiamme import Agent

class Order(msgspec.Struct):
    card: Literal["visa"]

shop = Agent("shop")

@shop.on("orders.*")
async def sell(order: Order, ctx):
    ctx.spend(tokens=1)
"""


@pytest.fixture
def collector():
    with OtlpReceiver() as receiver:
        yield receiver


async def test_one_trace_crosses_processes_a_retry_and_a_resume(cli, bus, collector):
    def env(service):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_SERVICE_NAME": service}

    def named(name):
        return sorted((s for s in collector.spans if s.name == name), key=lambda s: s.start)

    runs = [
        cli.start("run", f"{NEWSROOM}:{name}", env=env(name)) for name in ("writer", "publisher")
    ]
    article = '{"title": "A", "note": "private words", "flaky": true, "embargo": true}'
    for _ in range(2):
        session = cli.json("publish", "articles.draft", article, env=env("cron"))["session"]
    [incident] = await eventually(bus.incidents)
    Path("lifted").touch()
    await bus.resume(incident.id)

    async def done():
        return (await report_on(bus, session)).state == "done"

    await eventually(done)
    for run in runs:
        run.process.terminate()
    assert [run.process.wait(30) for run in runs] == [0, 0]

    sent, copy = named("send articles.draft")
    failed, drafted = named("process articles.draft")
    [passed_on] = named("send articles.ready")
    held, posted = named("process articles.ready")
    [effect] = named("effect post")
    assert sent.trace_id == (await report_on(bus, session)).trace_id
    assert {span.trace_id for span in collector.spans if span is not copy} == {sent.trace_id}
    for span, sender in ((failed, sent), (drafted, sent), (held, passed_on), (posted, passed_on)):
        assert (span.kind, sender.kind) == ("CONSUMER", "PRODUCER")
        assert span.parent_id == sender.span_id
        assert span.links == [(sender.trace_id, sender.span_id)]
    services = [span.resource["service.name"] for span in (sent, drafted, posted)]
    assert services == ["cron", "writer", "publisher"]
    outcomes = [span.attributes["fiamme.outcome"] for span in (failed, drafted, held, posted)]
    assert outcomes == ["retrying", "done", "held", "done"]
    assert (failed.status, failed.attributes["error.type"]) == ("ERROR", "ConnectionError")
    assert copy.attributes["fiamme.duplicate.session"] == session
    [stopped] = named("duplicate articles.draft")
    assert (stopped.parent_id, stopped.links) == (sent.span_id, [(copy.trace_id, copy.span_id)])
    assert (passed_on.parent_id, effect.parent_id) == (drafted.span_id, posted.span_id)
    for name in ("think", "step write"):
        assert [span.parent_id for span in named(name)] == [failed.span_id, drafted.span_id]
    assert [span.attributes["fiamme.replayed"] for span in named("step write")] == [False, True]

    assert {point.name for point in collector.metrics} >= {
        "messaging.client.sent.messages",
        "messaging.client.consumed.messages",
        "messaging.process.duration",
        "fiamme.duplicates",
        "fiamme.incidents",
        "fiamme.tokens",
    }
    labels = repr([point.attributes for point in collector.metrics])
    assert session not in labels
    assert incident.id not in labels
    assert "private words" not in repr(collector.spans)


def test_an_incident_is_logged_in_its_trace_and_labels_are_readable(cli, project, collector):
    Path("shop.py").write_text(SHOP)
    with project.open("a") as file:
        file.write('[subjects."orders.>"]\ndedup_window = "off"\n')
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    cli("publish", "orders.bad", '{"card": "SECRET-4111"}', env=env)
    for _ in range(2):
        cli("publish", "orders.new", '{"card": "visa"}', "--key", "A-17")
    log = cli("run", "shop.py", "--until-idle", "--log-format", "json", env=env).stderr

    [error] = [each for each in map(json.loads, log.splitlines()) if each["level"] == "error"]
    [sent] = [span for span in collector.spans if span.name == "send orders.bad"]
    assert error["trace_id"] == sent.trace_id != error["session"]
    assert "Invalid enum value - at `$.card`" in error["message"]
    assert "SECRET" not in log + repr(collector.spans)

    labels = {point.name: point.attributes for point in collector.metrics}
    assert labels["fiamme.duplicates"]["fiamme.rule"] == "orders.>"
    for name in ("fiamme.tokens", "fiamme.cost", "fiamme.incidents", "messaging.process.duration"):
        assert labels[name]["messaging.consumer.group.name"] == "shop"


def test_payloads_are_exported_when_asked_for(cli, project, collector):
    with project.open("a") as file:
        file.write("[telemetry]\npayloads = true\n")
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/v1/traces"}
    cli("publish", "jobs", '{"n":1}', env=env)
    [span] = collector.spans
    assert span.attributes["fiamme.payload"] == '{"n":1}'
    assert (span.resource["service.name"], collector.metrics) == ("fiamme", [])


async def test_a_provider_set_in_a_lifespan_stays(cli, bus, collector):
    Path("app.py").write_text(OWN_PROVIDER)
    await bus.publish("jobs")
    run = cli("run", "app.py", "--until-idle", env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url})
    assert '"name": "process jobs"' in run.stdout
    assert collector.spans == []
    assert collector.metrics


def test_a_collector_that_hangs_is_given_up_on(cli, project):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-team=night",
        }
        published = cli("publish", "jobs", "{}", env=env)
        with deaf.accept()[0] as request:
            assert b"x-team: night" in request.recv(4096).lower()
    assert published.stdout.startswith("Published")
    assert "the collector did not take" in published.stderr


@pytest.mark.parametrize(
    ("variables", "wanted", "warning"),
    [
        ({}, set(), ""),
        ({"EXPORTER_OTLP_ENDPOINT": "x"}, {"otlp"}, ""),
        ({"EXPORTER_OTLP_METRICS_ENDPOINT": "x"}, set(), ""),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "TRACES_EXPORTER": "none"}, set(), ""),
        ({"TRACES_EXPORTER": "Console, otlp"}, {"console", "otlp"}, ""),
        ({"TRACES_EXPORTER": "zipkin"}, set(), "zipkin is not supported"),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "EXPORTER_OTLP_PROTOCOL": "grpc"}, {"otlp"}, ""),
    ],
)
def test_the_variables_choose_the_exporters(monkeypatch, caplog, variables, wanted, warning):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert export._exporters("TRACES") == wanted
    assert warning in caplog.text if warning else not caplog.text


def test_a_disabled_sdk_exports_nothing(cli, project, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_SDK_DISABLED": "true"}
    cli("publish", "jobs", "{}", env=env)
    assert collector.spans == collector.metrics == []


async def test_the_backlog_gauge_leaves_a_running_worker(cli, bus, collector):
    Path("slow.py").write_text(
        "import asyncio, fiamme\n"
        'slow = fiamme.Agent("slow")\n'
        '@slow.on("jobs", serial=lambda n: n % 2)\n'
        "async def work(n): await asyncio.sleep(600)\n"
    )

    def gauge():
        return [point.value for point in collector.metrics if point.name == "fiamme.backlog"]

    cli.start("run", "slow.py", env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url})
    await eventually(gauge)
    await bus.publish_many("jobs", range(50))
    await eventually(lambda: 48 in gauge())
