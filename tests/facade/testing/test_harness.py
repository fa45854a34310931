import asyncio
import os
import subprocess
import sys
import tempfile
import tomllib
from datetime import datetime, timedelta
from pathlib import Path

import msgspec
import pytest

from fiamme import Agent, FiammeError, Retry, TaskFailed
from fiamme.bus.local.broker import LocalBroker
from fiamme.client import core_of
from fiamme.testing import Harness, Unsettled
from tests.support import free_port


class Order(msgspec.Struct):
    number: int


def shop():
    agent = Agent("shop", schema="CREATE TABLE IF NOT EXISTS sold (number integer)")

    @agent.on("orders.new", concurrency=1)
    async def take(order: Order, ctx):
        ctx.publish("orders.taken", order)

    @agent.on("orders.taken", concurrency=1)
    async def sell(order: Order, ctx):
        ctx.db.stage("INSERT INTO sold VALUES (:n)", {"n": order.number})
        ctx.publish("sold", order)

    return agent


@pytest.mark.parametrize("from_file", [False, True])
async def test_it_ignores_the_users_setup_and_leaves_nothing(
    nats_binary, tmp_path, monkeypatch, from_file
):
    nowhere = f"nats://127.0.0.1:{free_port()}"
    Path("fiamme.toml").write_text(f'url = "{nowhere}"\nledger = "a.db"\n[broker]\nreplicas = 3\n')
    for name, value in {"URL": nowhere, "LEDGER": "b.db", "TOKEN": "other"}.items():
        monkeypatch.setenv(f"FIAMME_{name}", value)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    async with Harness(shop(), config="fiamme.toml" if from_file else None) as kit:
        server = LocalBroker.running(core_of(kit.bus).project.state).pid
        await kit.publish("orders.new", Order(1))
        await kit.settle()
    assert kit.published("sold") == [{"number": 1}]
    assert os.listdir() == ["fiamme.toml"]
    with pytest.raises(ProcessLookupError):
        os.kill(server, 0)


async def test_published_gives_what_was_stored_in_order_across_streams(harness):
    async with harness(
        shop(), config={"subjects": {"orders.taken": {"dedup_window": "1h"}}}
    ) as kit:
        for number in (1, 1, 2):
            await kit.publish("orders.new", Order(number))
            with pytest.raises(FiammeError, match="settle"):
                kit.published("sold")
            await kit.settle()
        assert kit.published("orders.*", Order) == [Order(1), Order(1), Order(2), Order(2)]
        await kit.bus.publish_many("orders.new", [Order(n) for n in range(3, 100)])
        await kit.settle()
        assert [order.number for order in kit.published("sold", Order)] == list(range(1, 100))
        assert await kit.fetch("SELECT count(*) AS n FROM sold WHERE number > :n", {"n": 9}) == [
            {"n": 90}
        ]


async def test_delays_end_in_their_order_and_only_as_far_as_asked(harness):
    agent = Agent("timers")

    @agent.on("start")
    async def start(_, ctx):
        ctx.publish("ring", "day", delay="1d")
        ctx.publish("ring", "hour", delay="1h")
        ctx.publish("snooze", delay="40m")
        ctx.publish("slow")

    @agent.on("snooze")
    async def snooze(_, ctx):
        ctx.publish("ring", "80 minutes", delay="40m")

    @agent.on("slow")
    async def slow(_, ctx):
        await asyncio.sleep(0.1)
        ctx.publish("ring", "now")

    async with harness(agent) as kit:
        await kit.publish("start")
        await kit.settle(advance=0)
        assert kit.published("ring") == ["now"]
        await kit.settle(advance="59m")
        assert kit.published("ring") == ["now"]
        await kit.settle(advance="1m")
        assert kit.published("ring") == ["now", "hour"]
        await kit.settle()
        assert kit.published("ring") == ["now", "hour", "80 minutes", "day"]


async def test_retries_are_not_waited_for_even_under_a_waiting_caller(harness):
    agent, calls = Agent("flaky"), []

    @agent.on("outer")
    async def outer(_, ctx):
        return await ctx.call("inner", "inner")

    @agent.on("inner")
    async def inner(_, ctx):
        calls.append(ctx.attempt)
        if len(calls) < 3:
            raise Retry("1h")
        return 7

    @agent.on("broken", attempts=12)
    async def broken(_, ctx):
        raise ValueError(f"attempt {ctx.attempt}")

    async with harness(agent) as kit:
        assert await kit.request("outer", returns=int) == 7
        with pytest.raises(TaskFailed, match="attempt 12"):
            await kit.request("broken")
        assert [incident.kind for incident in await kit.incidents()] == ["failed"]


async def test_what_never_settles_is_named(harness):
    agent = Agent("stuck")

    @agent.on("again")
    async def again(_):
        raise Retry("1m")

    async with harness(agent) as kit:
        await kit.publish("again")
        await kit.settle(advance="5m")
        with pytest.raises(Unsettled, match="stuck on again is"):
            await kit.settle(timeout=0.2)


async def test_a_schedule_fires_only_when_told(harness):
    agent, ticks = Agent("clockwork"), []

    @agent.every("* * * * * *", timezone="Europe/Rome")
    async def each_second(tick, ctx):
        ticks.append(tick)

    async with harness(agent) as kit:
        await asyncio.sleep(1.1)  # a real tick goes by
        for _ in range(2):
            first = await kit.tick(agent, datetime(2030, 1, 1, 2, 30))
        second = await kit.tick(each_second)
        await kit.settle()
        with pytest.raises(FiammeError, match="0 schedules"):
            await kit.tick(shop())
    assert ticks == [first, second]
    assert (first.isoformat(), second - first) == (
        "2030-01-01T02:30:00+01:00",
        timedelta(seconds=1),
    )


USERS_TESTS = """
import sys
import pytest

def test_unused_it_costs_nothing():
    assert not [name for name in sys.modules if name.startswith(("fiamme.bus", "msgspec"))]

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.mark.{mark}
@pytest.mark.parametrize("round", [1, 2])
async def test_echo(fiamme_harness, round):
    from fiamme import Agent

    agent = Agent("echo")

    @agent.on("in")
    async def echo(text: str, ctx):
        ctx.publish("out", text)

    async with fiamme_harness(agent) as harness:
        await harness.publish("in", "hello")
        await harness.settle()
        assert harness.published("out") == ["hello"]
"""


@pytest.mark.once_only
@pytest.mark.parametrize(
    ("mark", "plugin"), [("asyncio", "pytest_asyncio.plugin"), ("anyio", "anyio.pytest_plugin")]
)
def test_the_fixture_suits_both_async_plugins(nats_binary, mark, plugin):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    Path("test_mine.py").write_text(USERS_TESTS.replace("{mark}", mark))
    plugins = ["-p", plugin, "-p", project["entry-points"]["pytest11"]["fiamme"]]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--basetemp=base", *plugins],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "3 passed" in run.stdout, run.stdout + run.stderr
