"""`fiamme rerun`, `fiamme tick`, and schedules in `fiamme status`."""

import asyncio
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import nats as nats_py
import pytest

from fiamme import Agent, Bus
from tests.support import wait_until

pytestmark = pytest.mark.once_only

ROME = ZoneInfo("Europe/Rome")
PROGRAM = """
from fiamme import Agent

agent = Agent("reporter")

@agent.every("30 2 1 1 *", timezone="Europe/Rome")
async def yearly(tick):
    print("ran", tick.isoformat())
"""
SECONDLY = """
@agent.every("* * * * * *", within="1s")
async def often(tick):
    pass
"""


def shop():
    agent, acts = Agent("shop"), []

    @agent.on("orders")
    async def order(text: str, ctx):
        await ctx.effect("mail", acts.append, ("mail", len(text), ctx.tenant, dict(ctx.meta)))
        await ctx.effect("charge", acts.append, ("charge", "A-1"), key="A-1")

    return agent, acts


async def test_a_rerun_repeats_only_the_effects_without_a_key(cli, project, ledger):
    project.write_text(f'ledger = "{ledger}"\n{project.read_text()}[broker]\nmax_body = "4MB"')
    agent, acts = shop()
    async with Bus() as bus:
        await bus.publish_many("others", range(40))
        order = await bus.publish("orders", "x" * 2**21, key="A-1", tenant="t", meta={"a": "b"})
        await bus.publish_many("others", range(40, 60))
        await bus.serve(agent, until_idle=True)
        listed = (await cli.aside("rerun", order.session[:12])).stdout
        assert listed.index("mail") < listed.index("because of a key") < listed.index("charge")
        await bus.serve(agent, until_idle=True)
        mail = "mail", 2**21, "t", {"a": "b"}
        assert acts == [mail, ("charge", "A-1")]
        rerun = await asyncio.to_thread(cli.json, "rerun", order.session, "--yes")
        await bus.serve(agent, until_idle=True)
    assert acts == [mail, ("charge", "A-1"), mail] and rerun["session"] != order.session
    assert [[each["name"] for each in rerun[kind]] for kind in ("repeated", "kept")] == [
        ["mail"],
        ["charge"],
    ]
    trace = cli("trace", rerun["session"]).stdout
    assert "effect charge (key A-1): skipped, done earlier" in trace


async def test_another_clients_task_can_be_rerun_while_the_broker_has_it(cli, bus, nats, namespace):
    agent, acts = shop()
    async with await nats_py.connect(nats.url) as client:
        await client.jetstream().publish(f"{namespace}.default.orders", b"tea")
        await bus.serve(agent, until_idle=True)
        session = cli.json("outputs")[0]["session"]
        cli("rerun", session, "--yes")
        await bus.serve(agent, until_idle=True)
        assert acts.count(("mail", 3, None, {})) == 2
        await client.jetstream().purge_stream(f"{namespace}_default")
    assert "no longer has the task" in cli.refusal("rerun", session, "--yes")


def test_a_tick_by_hand_runs_once(cli, project, ledger):
    project.write_text(f'ledger = "{ledger}"\n{project.read_text()}')
    Path("reporter.py").write_text(PROGRAM)
    now = datetime.now(ROME)
    ticks = [datetime(now.year + n, 1, 1, 2, 30, tzinfo=ROME) for n in (-1, 0, 1)]
    latest, upcoming = max(t for t in ticks if t <= now), min(t for t in ticks if t > now)
    log = cli("run", "reporter.py", "--until-idle").stderr
    assert f'ready: reporter on "30 2 1 1 *" (next tick {upcoming.isoformat()})' in log
    [schedule] = cli.json("status")["schedules"]
    assert (schedule["last_tick"], schedule["next_tick"]) == (None, upcoming.timestamp())

    first = cli.json("tick", "reporter")
    assert (first["tick"], first["duplicate"]) == (latest.timestamp(), False)
    assert "Queued" in cli("tick", "reporter", "--at", "2020-01-01T02:30").stdout
    ran = cli("run", "reporter.py", "--until-idle").stdout
    assert ran == f"ran {latest.isoformat()}\nran 2020-01-01T02:30:00+01:00\n"
    assert cli.json("tick", "reporter") == first | {"duplicate": True}
    assert "Duplicate" in cli("tick", "reporter", "--at", "2020-01-01T01:30Z").stdout
    assert cli("run", "reporter.py", "--until-idle").stdout == ""


@pytest.mark.once_only
def test_status_lists_schedules_and_tick_refuses_what_is_unclear(cli, project):
    Path("reporter.py").write_text(PROGRAM + SECONDLY)
    cli("run", "reporter.py", "--max-messages", "1")
    wait_until(lambda: any(each["overdue"] for each in cli.json("status")["schedules"]))
    found = {each["function"]: each for each in cli.json("status")["schedules"]}
    often = found["often"]
    assert often["next_tick"] == often["last_tick"] + 1 and not found["yearly"]["overdue"]
    shown = cli("status", "--check", "--strict", status=1).stdout
    assert any("reporter.often" in line and "overdue" in line for line in shown.splitlines())
    assert cli.json("tick", "reporter", "--schedule", "often", "--at", iso(often))["duplicate"]
    assert "--schedule" in cli.refusal("tick", "reporter")
    assert "no schedule" in cli.refusal("tick", "nobody")
    yearly = "tick", "reporter", "--schedule", "yearly", "--at"
    assert "2020-01-01T02:30:00+01:00 and 2021" in cli.refusal(*yearly, "2020-06-01")
    assert "not a time" in cli.refusal(*yearly, "soon")

    Path("reporter.py").write_text(PROGRAM)
    cli("run", "reporter.py", "--until-idle")
    assert [each["function"] for each in cli.json("status")["schedules"]] == ["yearly"]


def iso(schedule):
    return datetime.fromtimestamp(schedule["last_tick"], ROME).isoformat()
