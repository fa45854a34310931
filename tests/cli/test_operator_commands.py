"""From an incident to its end, with the commands that the output suggests."""

import re
import sys
from pathlib import Path

from tests.support import free_port

from .conftest import report_on
from .newsroom import echo, publisher


def suggested(output, words):
    return re.search(rf"fiamme ({words})", output)[1].split()


async def test_a_loop_is_explained_and_cancelled(cli, bus):
    session = (await bus.publish("chat", "[red]thanks\x1b[2J")).session
    await bus.serve(echo, until_idle=True)

    detail = cli(*suggested(cli("incidents").stdout, r"incidents \w+")).stdout
    for words in ("echo → echo", "Messages per lap", "[loops] patience = ", r"[red]thanks\x1b[2J"):
        assert words in detail
    cancel = suggested(detail, r"cancel \w+")
    trace = cli("trace", cancel[1], env={"PYTHONIOENCODING": "ascii"}).stdout
    assert trace.startswith(f"Session {session}  held")
    assert "echo -> echo" in trace
    assert "\x1b" not in detail + trace

    assert "1 message skipped" in cli(*cancel).stdout
    assert cli.json(*cancel)["changed"] is False
    assert (await report_on(bus, session)).state == "cancelled"


async def test_an_effect_in_doubt_is_marked_and_settled(cli, bus):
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


def test_a_run_of_once_is_settled_with_no_project(cli):
    cli("once", "--key", "nightly", "--", sys.executable, "-c", "exit(3)", status=3)
    [incident] = cli.json("incidents")
    assert "counts as done" in cli("resume", incident["id"], "--happened").stdout
    assert not Path(".fiamme").exists()
