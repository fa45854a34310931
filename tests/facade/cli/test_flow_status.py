"""`fiamme status`, `fiamme trace` and the gauges say what waits, and what was spent."""

import json
from pathlib import Path

import pytest

from fiamme import Bus
from fiamme.bus.reports.status import ledger_status
from fiamme.client import core_of
from tests.support import OtlpReceiver, eventually


@pytest.fixture
def collector():
    with OtlpReceiver() as receiver:
        yield receiver


SETTINGS = """
[limits.api]
concurrency = 1
[tenants.acme]
concurrency = 1
[tenants.spender]
max_cost = "1/week"
"""
APP = """
import asyncio, fiamme
desk, clerk = fiamme.Agent("desk"), fiamme.Agent("clerk")

@clerk.on("filed")
async def file(_): ...

@desk.on("jobs")
async def work(job, ctx):
    if "cost" in job:
        return ctx.spend(cost=job["cost"], tokens=10)
    await ctx.step("call", asyncio.sleep, 600, limit=job.get("limit"), reserve=job.get("reserve"))
"""
WAITING = {
    ("limit", "desk", "api", None, "step"): 2,
    ("turn", "desk", None, "acme", "message"): 3,
    ("budget", "desk", None, None, "step"): 1,
    ("budget", "desk", None, "spender", "message"): 1,
    ("pause", "clerk", None, None, "message"): 4,
}


async def test_what_waits_and_what_was_spent(cli, project, ledger, collector):
    project.write_text(project.read_text() + SETTINGS + '[tenants.rich]\nmax_cost = "9/day"\n')
    Path("app.py").write_text(APP)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "FIAMME_LEDGER": ledger}
    cli.start("run", "app.py", env=env | {"OTEL_METRIC_EXPORT_INTERVAL": "500"})
    async with Bus(ledger=ledger) as bus:
        await bus.publish("jobs", {"cost": 0.25}, tenant="unnamed")
        await eventually(lambda: collector.metrics, 60)
        await bus.request("jobs", {"cost": 2}, tenant="spender")
        await bus.publish("jobs", {"cost": 3}, tenant="spender")
        await bus.pause("clerk")
        await bus.publish_many("filed", range(4))
        limited = await bus.publish_many("jobs", [{"limit": "api", "n": n} for n in range(3)])
        await bus.publish_many("jobs", [{"n": n} for n in range(4)], tenant="acme")
        large = [{"reserve": {"cost": 5}, "n": n} for n in range(2)]
        await bus.publish_many("jobs", large, tenant="rich")
        admin = await core_of(bus).admin()

        async def settled():
            found = (await admin.ledger.read(ledger_status)).waiting_for
            return sorted(each.count for each in found if each.cause != "pause") == [1, 1, 2, 3]

        await eventually(settled)

    status = json.loads(cli("status", "--json", "--check", "--strict", env=env).stdout)
    keys = "cause", "agent", "limit", "tenant", "unit"
    assert {tuple(map(w.get, keys)): w["count"] for w in status["waiting_for"]} == WAITING
    spent = [(each["tenant"], each["cost"]) for each in status["spent_today"]]
    assert spent == [("spender", 2), ("unnamed", 0.25)]
    text = " ".join(cli("status", env=env).stdout.split())
    for words in ("clerk paused", "limit api desk 2 steps", "agent desk 20 2.25 tenant spender 10"):
        assert words in text
    traces = [cli("trace", each.session, env=env).stdout for each in limited[:2]]
    assert any("a step waits for the limit api" in trace for trace in traces)

    def latest(name, label):
        points = [point for point in collector.metrics if point.name == name and point.value]
        return {point.attributes[label]: point.value for point in points}

    wanted = {"limit": 2, "turn": 3, "budget": 2, "pause": 4}
    await eventually(lambda: latest("fiamme.waiting", "fiamme.cause") == wanted)
    assert latest("fiamme.today.cost", "fiamme.tenant") == {"spender": 2, "*": 0.25}
    assert latest("fiamme.paused", "messaging.consumer.group.name") == {"clerk": 1}
