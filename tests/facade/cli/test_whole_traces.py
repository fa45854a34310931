"""Exported traces have no missing parent and no false error, whatever befalls their handlers."""

import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from fiamme.bus.telemetry import export
from fiamme.bus.telemetry.span_names import Templates
from fiamme.client import core_of
from fiamme.protocols.wire.headers import stand_in
from tests.support import OtlpReceiver, eventually

pytestmark = pytest.mark.once_only

DESK = """
import asyncio
from pathlib import Path
from fiamme import Agent, Reject, Retry

desk, expert = Agent("desk"), Agent("expert")
refusals = [Retry("10ms"), ExceptionGroup("busy", [Retry("10ms")])]

async def ask():
    if refusals:
        raise refusals.pop()

@desk.on("tickets.*")
async def settle(ticket, ctx):
    await ctx.step("ask", ask)
    for name in ("one", "two"):
        await ctx.step(name, lambda: 1, limit="model")
    await ctx.gather("consult", "questions", [2, 3])
    await ctx.sleep("cool off", "1500ms")

@desk.on("orders.*.closed")
async def closed(_):
    raise Reject("no such order")

@desk.on("fiamme.incidents.*")
async def notice(_): ...

@desk.on("slow")
async def slow(_, ctx):
    await ctx.step("think", lambda: 1)
    await ctx.call("quick", "questions", 1)
    await ctx.call("consult", "questions", 0)

@expert.on("questions")
async def answer(question: int, ctx):
    await ctx.step(f"read {question}", lambda: 1)
    while not (question or Path("go").exists()):
        await asyncio.sleep(0.02)
    if question > 1:
        ctx.publish("orders.48151.closed", key="once")
"""


@pytest.fixture
def collector():
    with OtlpReceiver() as receiver:
        yield receiver


@pytest.fixture
def env(project, collector):
    Path("desk.py").write_text(DESK)
    with project.open("a") as file:
        file.write('[limits.model]\nrate = "1/200ms"\n')
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "20"}


def orphans(spans):
    ids = {(span.trace_id, span.span_id) for span in spans}
    assert len(ids) == len(spans)
    broken = [s.name for s in spans if s.parent_id and (s.trace_id, s.parent_id) not in ids]
    return broken + [span.name for span in spans if not ids.issuperset(span.links)]


def outcomes(spans, name):
    spans = sorted(spans, key=lambda span: span.end)
    return [span.attributes["fiamme.outcome"] for span in spans if span.name == name]


@pytest.mark.parametrize("is_traced", [True, False], ids=["traced", "untraced publisher"])
async def test_retries_waits_sub_tasks_and_duplicates(cli, bus, collector, env, is_traced):
    run = cli.start("run", "desk.py", env=env)
    for _ in range(2):
        receipt = cli.json("publish", "tickets.4711", "{}", env=env if is_traced else None)
    for name in ("process fiamme.incidents.*", "duplicate orders.*.closed", "duplicate tickets.*"):
        await eventually(partial(outcomes, collector.spans, name))
    await eventually(lambda: "done" in outcomes(collector.spans, "process tickets.*"))
    run.process.terminate()
    assert run.process.wait(30) == 0

    spans = collector.spans
    assert outcomes(spans, "process tickets.*") == ["postponed", "postponed", "parked", "done"]
    assert orphans(spans) == []
    assert [span.name for span in spans if span.status == "ERROR"] == ["process orders.*.closed"]
    names = {span.name for span in spans}
    assert ("send tickets.*" in names) == is_traced
    [trace] = {span.trace_id for span in spans if span.name.startswith(("step", "call", "wait"))}
    assert (trace == receipt["session"]) != is_traced
    sent = [span.attributes for span in spans if span.name == "send orders.*.closed"]
    assert {each["messaging.destination.name"] for each in sent} == {"orders.48151.closed"}


async def test_a_successor_ends_the_spans_of_a_killed_process(cli, bus, collector, env):
    def count(name):
        return sum(span.name == name for span in collector.spans)

    cli("publish", "slow", "{}", env=env)
    run = cli.start("run", "desk.py", env=env)
    await eventually(lambda: count("step read 0") and count("send questions") == 2)
    run.process.kill()
    run.process.wait()
    assert "step think" in orphans(collector.spans)
    Path("go").touch()
    cli("run", "desk.py", "--until-idle", env=env)

    assert orphans(collector.spans) == []
    assert outcomes(collector.spans, "process slow") == ["taken over", "done"]
    failed = sorted(span.name for span in collector.spans if span.status == "ERROR")
    assert failed == ["call consult", "process questions", "process slow"]


@pytest.mark.parametrize("sampler", ["always_on", "always_off"])
async def test_a_root_obeys_the_sampler(cli, bus, collector, env, sampler):
    await bus.publish("questions", 1)
    env["OTEL_TRACES_SAMPLER"] = f"parentbased_{sampler}"
    cli("run", "desk.py", "--until-idle", env=env)
    assert len(collector.spans) == (2 if sampler == "always_on" else 0)


async def test_a_real_parent_that_looks_like_a_stand_in_is_kept(cli, bus, collector, env):
    """A foreign tracer may give a root span the lower half of its trace's id."""
    trace_id = secrets.token_hex(16)

    task = core_of(bus).tasks.maker("questions")(b"1", "application/json", None)
    task.envelope.traceparent = stand_in(trace_id)
    await core_of(bus).broker.publisher.send([core_of(bus).broker.prepare(task.envelope, b"1")])
    cli("run", "desk.py", "--until-idle", env=env)
    [span] = [span for span in collector.spans if span.kind == "CONSUMER"]
    assert (span.trace_id, span.parent_id) == (trace_id, trace_id[16:])


def test_the_names_of_subjects_are_bounded():
    templates = Templates()
    for fixed in ("orders.new", "api.v2.gpt4o", "s3.eu-west-1.put"):
        assert templates.of(fixed) == fixed
    for id in ("7", "A-1042", "ann@example", secrets.token_hex(20)):
        assert templates.of(f"orders.{id}.paid") == "orders.*.paid"
    words = [f"{n:b}".replace("0", "a").replace("1", "b") for n in range(2000)]
    assert len({templates.of(f"users.{word}") for word in words}) == 51
    assert templates.of("users.zoe") == "users.>"
    assert templates.of("parcels.sent") == "parcels.sent"
    assert len({templates.of(word) for word in words}) < 500
    assert templates.of("orders.new") == "orders.new"


def test_spans_and_metrics_go_over_grpc(cli, project):
    names = []

    class Traces(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            names.extend(span.name for span in request.resource_spans[0].scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    class Metrics(metrics_service_pb2_grpc.MetricsServiceServicer):
        def Export(self, request, context):
            names.extend(each.name for each in request.resource_metrics[0].scope_metrics[0].metrics)
            return metrics_service_pb2.ExportMetricsServiceResponse()

    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Traces(), server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(Metrics(), server)
        address = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": address, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        server.start()
        try:
            cli("publish", "jobs", "{}", env=env)
        finally:
            server.stop(None).wait()
    assert {"send jobs", "messaging.client.sent.messages"} <= set(names)


def test_grpc_without_its_package_names_the_cure(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc", None)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    assert export._exporters("TRACES") == set()
    [record] = caplog.records
    assert record.levelname == "ERROR"
    assert "pip install opentelemetry-exporter-otlp-proto-grpc" in record.message
