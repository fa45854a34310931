"""From an incident to its end, with the commands that the output suggests."""

import json
import re
import sys
from pathlib import Path

import pytest

from fiamme import Agent, Bus, Reject
from fiamme.bus.store import incidents
from tests.support import free_port

from .conftest import report_on
from .newsroom import echo, publisher

pytestmark = pytest.mark.once_only


def suggested(output, words):
    return re.search(rf"fiamme ({words})", output)[1].split()


async def test_a_loop_is_explained_and_cancelled(cli, bus):
    session = (await bus.publish("chat", "[red]thanks\x1b[2J")).session
    await bus.serve(echo, until_idle=True)

    detail = cli(*suggested(cli("incidents").stdout, r"incidents \w+")).stdout
    setting = "  [agents.echo] patience = 0, in fiamme.toml"
    for words in ("echo → echo", "Messages per lap", setting, r"[red]thanks\x1b[2J"):
        assert words in detail
    cancel = suggested(detail, r"cancel \w+")
    trace = cli("trace", cancel[1], env={"PYTHONIOENCODING": "ascii"}).stdout
    assert trace.startswith(f"Session {session}  held")
    assert "echo -> echo" in trace
    assert "\x1b" not in detail + trace

    assert "1 message skipped" in cli(*cancel).stdout
    assert cli.json(*cancel)["changed"] is False
    assert (await report_on(bus, session)).state == "cancelled"


async def test_an_effect_in_doubt_is_marked_and_resolved(cli, bus):
    session = (await bus.publish("articles.ready", {"title": "A", "cut": True})).session
    await bus.serve(publisher, until_idle=True)
    [output] = cli.json("outputs", "--since", "1h")
    assert (output["state"], output["key"], output["session"]) == ("unknown", "A", session)

    detail = cli("incidents", session).stdout
    assert "TimeoutError: no reply from the blog" in detail.partition("Traceback")[2]
    Path("lifted").touch()
    cli(*suggested(detail, r"resume \w+ --not-happened"))
    await bus.serve(publisher, until_idle=True)
    assert re.search(r'post +A +\w+ +done +{"url": "/posts/1"}', cli("outputs").stdout)


async def test_with_the_broker_away_status_still_shows_the_ledger(cli, bus):
    await bus.publish("articles.ready", {"embargo": True})
    await bus.serve(publisher, until_idle=True)
    away = cli("status", "--url", f"nats://127.0.0.1:{free_port()}", status=1)
    assert re.search(r"publisher +stopped +0 +0 +0 +1", away.stdout)
    assert "1 open (1 failed)" in away.stdout
    assert away.stderr.startswith("error: ")
    listing = cli("incidents", "--url", f"nats://127.0.0.1:{free_port()}")
    assert "under embargo" in listing.stdout
    assert listing.stderr.startswith("warning: the broker could not say")


async def test_the_wrong_ledger_gives_no_all_clear(cli, nats_binary):
    async with Bus(ledger="shop.db") as bus:
        await bus.publish("articles.ready", {"embargo": True})
        await bus.serve(publisher, until_idle=True)
        named = f"publisher uses the ledger {Path('shop.db').absolute()}"
        for command in ("incidents", "incidents --json", "incidents abc", "outputs", "ui"):
            assert named in cli.refusal(*command.split())
    assert not Path(".fiamme/ledger.db").exists()
    assert named in cli.refusal("incidents")  # with the local broker stopped

    async with Bus() as bus:
        assert await bus.incidents() == []  # which makes an empty ledger
        assert named in cli.refusal("incidents")
        status = cli.json("status", "--check", status=1)
        assert named in status["problems"][0]
        assert "shop.db" in status["agents"][0]["ledger"]

        await bus.serve(echo, until_idle=True)
        assert named in cli("status", "--check").stdout
        listing = cli("incidents")
        assert listing.stdout == "No open incidents in this ledger.\n"
        assert named in listing.stderr


async def test_held_messages_can_be_read_whole(cli, project, ledger, monkeypatch):
    clerk, watchman, notices = Agent("clerk"), Agent("watchman"), []

    @clerk.on("forms", concurrency=1)
    async def refuse(form: bytes, ctx):
        raise Reject("closed")

    @watchman.on("fiamme.incidents.*")
    async def hear(notice: dict, ctx):
        notices.append(notice)

    long = json.dumps({"text": "Zoë\n" * 50_000}, ensure_ascii=False, indent=1)
    async with Bus(ledger=ledger) as bus:
        await bus.publish_many("forms", [long, b"\xff\x00", b""])
        await bus.serve(clerk, watchman, until_idle=True)
        [listed] = await bus.incidents()
        assert [(m.payload, m.payload_base64) for m in listed.messages] == [(None, None)] * 3
        assert len(json.dumps(notices)) < 20_000

        [shown] = cli.json("incidents", listed.id[:12], "--ledger", ledger)
        assert {(m["size"], m["payload"], m["payload_base64"]) for m in shown["messages"]} == {
            (len(long.encode()), long, None),
            (2, None, "/wA="),
            (0, "", None),
        }
        monkeypatch.setattr(incidents, "LARGEST_PAYLOAD", 1000)
        [whole] = await bus.incidents(listed.messages[0].session)
        assert {m.payload or m.payload_base64 for m in whole.messages} == {None, "/wA="}


@pytest.mark.parametrize("key", [None, "A-17"])
async def test_an_effect_in_doubt_shows_the_key_that_the_other_side_got(cli, bus, key):
    cashier, sent = Agent("cashier"), []

    @cashier.on("bills")
    async def pay(bill, ctx):
        async def charge():
            sent.append(ctx.effect_key("charge"))
            raise TimeoutError

        await ctx.effect("charge", charge, key=key)

    session = (await bus.publish("bills")).session
    await bus.serve(cashier, until_idle=True)
    assert re.search(rf"Idempotency key +{sent[0]}\n", cli("incidents", session).stdout)


def test_a_run_of_once_is_resolved_with_no_project(cli):
    cli("once", "--key", "nightly", "--", sys.executable, "-c", "exit(3)", status=3)
    [incident] = cli.json("incidents")
    assert "counts as done" in cli("resume", incident["id"], "--happened").stdout
    assert not Path(".fiamme").exists()
