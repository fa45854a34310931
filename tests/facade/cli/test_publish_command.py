"""`fiamme publish`, `subjects` and `broker`."""

import json
import os
import signal
from pathlib import Path

import nats as nats_client
import pytest

from fiamme import Agent, Reject
from tests.support import eventually

from .newsroom import publisher, writer


async def test_the_command_and_python_agree_on_what_is_the_same_work(cli, bus):
    by_content = await bus.publish("jobs", {"a": 1, "b": "è"})
    as_text = await bus.publish("jobs", "hello")
    by_period = await bus.publish("jobs", {"n": 1}, key=7, period="week")

    again = cli("publish", "jobs", "-", input='{ "b": "è",\r\n "a": 1 }\r\n'.encode("utf-16"))
    assert again.stdout.startswith("Duplicate")
    assert by_content.session in again.stdout
    assert "no agent subscribes to jobs" in again.stderr
    assert cli.json("publish", "jobs", '"hello"')["session"] == as_text.session
    assert cli.json("publish", "jobs", "other", "--text", "--key", "7", "--period", "week") == {
        "id": by_period.id,
        "session": by_period.session,
        "duplicate": True,
    }


async def test_a_session_can_be_traced_while_it_waits_in_the_broker(cli, bus):
    for _ in range(3):
        receipt = await bus.publish("jobs", {"n": 1}, intent="count")
    report = cli.json("trace", receipt.session[:14])
    assert (report["session"], report["state"]) == (receipt.session, "waiting")
    assert (report["intent"], report["duplicates"]) == ("count", {"broker": 2, "inbox": 0})
    status = cli.json("status")
    assert (status["duplicates"]["broker"], status["broker"]["messages"]) == (2, 1)
    assert not Path(".fiamme").exists()


async def test_wait_prints_the_answer_or_the_reason(cli, bus):
    async with bus.running(writer, publisher):
        answered = await cli.aside("publish", "articles.draft", '{"title": "A"}', "--wait")
        held = await cli.aside("publish", "articles.ready", '{"embargo": 1}', "--wait", status=1)
    assert json.loads(answered.stdout) == {"drafted": "A"}
    assert "no agent subscribes" not in answered.stderr
    assert "under embargo" in held.stderr.splitlines()[-1]


def test_a_load_that_stopped_at_a_bad_line_can_be_run_again(cli, project):
    lines = [json.dumps({"id": n}) for n in range(600)]
    oversized = json.dumps({"id": 400, "text": "x" * 2**20})
    file, load = (
        Path("tasks.jsonl"),
        ("publish", "jobs", "--file", "tasks.jsonl", "--key-field", "id"),
    )

    file.write_text("\r\n".join([*lines[:400], oversized, *lines[401:]]), "utf-8-sig")
    stopped = cli(*load, status=1)
    assert "jobs: 400 tasks stored, 0 duplicates dropped before it stopped" in stopped.stdout
    assert "tasks.jsonl, line 401: the message to jobs is" in stopped.stderr.splitlines()[-1]

    file.write_text("\n".join(lines))
    assert cli.json(*load) == {"stored": 200, "duplicates": 400, "complete": True}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_a_pipe_that_pauses_is_stored_so_far_and_can_be_stopped(cli, bus, stop):
    agent, seen = Agent("listener"), []

    @agent.on("jobs")
    async def listen(task):
        seen.append(task)

    async with bus.running(agent):
        load = cli.start("publish", "jobs", "--file", "-")
        for n in (1, 2):
            os.write(load.process.stdin.fileno(), b'{"id": %d}\n' % n)
            await eventually(lambda n=n: {"id": n} in seen)
    load.process.send_signal(stop)
    assert load.process.wait(30) == 128 + stop
    assert "before it stopped" in load.output and "Traceback" not in load.output


def test_a_long_pipe_is_stored_up_to_a_bad_line_and_no_part_of_that(cli, project):
    lines = b"".join(b'{"id": %d}\n' % n for n in range(3000)) + b'{"id": 3000}, "a": 5}\n'
    done = cli("publish", "jobs", "--file", "-", "--json", input=lines, status=1)
    assert json.loads(done.stdout)["stored"] == 3000 and "line 3001" in done.stderr


async def test_subjects_shows_where_the_file_differs_until_it_is_applied(cli, bus, project):
    with project.open("a") as file:
        file.write('[defaults]\nretention = "1d"\n[subjects."orders.>"]\ndedup_window = "30s"\n')
    before = cli("subjects").stdout
    assert '(default): the settings say retention = "1d"' in before
    assert "orders.>: the settings have it, and the broker does not" in before

    after = cli.json("subjects", "orders.new", "--apply")["rule"]
    assert (after["pattern"], after["differences"]) == ("orders.>", [])
    assert (after["stream"]["dedup_window"], after["stream"]["retention"]) == (30, 86400)


async def test_another_client_can_use_the_address_of_a_kept_broker(cli, nats_binary):
    kept = cli.start("broker", "--keep").until("until Ctrl-C")
    assert "created state folder" in kept.output
    address = cli("broker").stdout.strip()
    client = await nats_client.connect(address, allow_reconnect=False)
    assert (await client.jetstream().publish("fiamme.default.jobs", b"{}")).seq == 1
    await client.close()

    token = address.removeprefix("nats://").partition("@")[0]
    assert token not in cli("broker", "--json").stdout
    assert token not in cli("status", "--json").stdout
    kept.process.send_signal(signal.SIGINT)
    assert kept.process.wait(30) == 0


async def test_follow_prints_chunks_and_says_how_the_session_stopped(cli, bus):
    poet = Agent("poet")

    @poet.on("poems")
    async def write(ending: str, ctx):
        for data in ("An ", "ode", {"done": True}):
            ctx.emit(data)
        if ending == "held":
            raise Reject("no rhyme")
        if ending == "retry" and ctx.attempt == 1:
            raise OSError

    async with bus.running(poet):
        held = await cli.aside("publish", "poems", '"held"', "--follow", status=1)
        retried = await cli.aside("publish", "poems", '"retry"', "--follow", "--json")
    assert held.stdout == 'An ode\n{"done": true}\n'
    assert "the session is held" in held.stderr
    chunks = map(json.loads, retried.stdout.splitlines())
    assert [chunk["reset"] for chunk in chunks] == [False] * 3 + [True] + [False] * 3
    unheard = cli("publish", "poems", "--follow", "--timeout", "0.2s", status=1)
    assert "still going after 0.2 s" in unheard.stderr
