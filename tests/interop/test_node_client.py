"""The Node example, on the official NATS client, against a real agent."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from fiamme import Agent, Bus
from tests.support import eventually

from .node import evaluate, run_node

RULES = {"visitors.>": {"dedup_window": "1m"}, "visitors.*": {"dedup_window": "1h"}}

PUBLISH = """
    const { connect } = await import("@nats-io/transport-node");
    const { Fiamme } = await import("./client.js");
    const connection = await connect({ servers: given.url });
    const receipt = await new Fiamme(connection, given.namespace).publish(...given.task);
    await connection.close();
    return receipt;
"""


@pytest.fixture
def ask(node_folder, nats, namespace):
    def run(*arguments):
        settings = {"FIAMME_URL": nats.url, "NAMESPACE": namespace}
        return run_node(node_folder, "ask.js", "visitors.greet", *arguments, **settings)

    return run


@pytest.fixture
def publish(node_folder, nats, namespace):
    given = {"url": nats.url, "namespace": namespace}
    return lambda *task: evaluate(node_folder, PUBLISH, given | {"task": task})


async def test_node_publishes_a_task_and_receives_the_answer(example, open_bus, ask):
    async with open_bus() as bus, bus.running(example("node/greeter.py").greeter):
        status, output, errors = await ask('{"name": "Zoë 🔥"}')
    assert (status, errors) == (0, "")
    assert json.loads(output)["greeting"] == "Hello, Zoë 🔥!"


async def test_node_logs_in_to_the_local_broker(example, node_folder, nats_binary):
    async with Bus() as bus, bus.running(example("node/greeter.py").greeter):
        url = subprocess.check_output([sys.executable, "-m", "fiamme", "broker"], text=True)
        status, output, errors = await run_node(
            node_folder, "ask.js", "visitors.greet", '{"name": "Ada"}', FIAMME_URL=url.strip()
        )
    assert (status, errors) == (0, "")
    assert json.loads(output)["greeting"] == "Hello, Ada!"


async def test_a_key_is_the_same_work_from_node_and_from_python(example, open_bus, ask):
    async with open_bus(subjects=RULES) as bus, bus.running(example("node/greeter.py").greeter):
        _, first, _ = await ask('{"name": "Ada"}', "visite n° 1")
        _, again, _ = await ask('{"name": "Bob"}', "visite n° 1")
        from_python = await bus.request("visitors.greet", {"name": "Cy"}, key="visite n° 1")
    assert json.loads(first) == json.loads(again) == from_python
    assert from_python["greeting"] == "Hello, Ada!"


async def test_node_hears_that_its_task_was_held(example, open_bus, ask):
    async with open_bus() as bus, bus.running(example("node/greeter.py").greeter):
        status, output, errors = await ask('{"name": ""}')
    assert (status, output) == (1, "")
    assert "held" in errors and "a visitor needs a name" in errors


async def test_equal_content_is_a_duplicate_across_languages(open_bus, publish, namespace):
    agent, sessions = Agent("counter"), []

    @agent.on("visitors.>")
    async def count(_: dict, ctx):
        sessions.append(ctx.session)

    def reported():
        with closing(sqlite3.connect("ledger.db")) as db:
            query = f"SELECT source, session FROM fiamme_{namespace}__duplicates"
            rows = db.execute(query).fetchall()
        return len(rows) == 2 and dict(rows)

    async with open_bus(subjects=RULES) as bus, bus.running(agent):
        original = await publish("visitors.città", '{"name": "Zoë", "age": 3e1}')
        from_python = await bus.publish("visitors.città", {"age": 30, "name": "Zoë"})
        from_node = await publish("visitors.città", '{"age":30.0,"name":"Zo\\u00eb"}')
        duplicates = await eventually(reported)
        await eventually(lambda: sessions)

    session = original["session"]
    assert not original["duplicate"]
    assert (from_python.duplicate, from_python.session) == (True, session)
    assert from_node == original | {"duplicate": True}
    assert duplicates == {"client": session, "/examples/node": session}
    assert sessions == [session]


PLAIN_SERVICE = """
    const { connect } = await import("@nats-io/transport-node");
    const connection = await connect({ servers: given.url });
    const heard = connection.subscribe(`${given.word}.*.out`, { timeout: 20000 });
    connection.publish(`${given.word}.first.in`, '{"n": 1}');
    const seen = [];
    for await (const message of heard) {
        seen.push([message.string(), message.headers.get("ce-correlationid")]);
        if (seen.length === 2) break;
        connection.publish(`${given.word}.second.in`, '{"n": 5}', { headers: message.headers });
    }
    await connection.close();
    return seen;
"""


async def test_a_node_service_on_plain_subjects(node_folder, open_bus, nats, namespace):
    agent, word = Agent("doubler"), f"shop-{namespace}"

    @agent.on(f"{word}.*.in")
    async def double(task: dict, ctx):
        ctx.publish(ctx.subject.removesuffix("in") + "out", {"n": task["n"] * 2})

    async with open_bus(subjects={f"{word}.>": {"plain": True}}) as bus, bus.running(agent):
        seen = await evaluate(node_folder, PLAIN_SERVICE, {"url": nats.url, "word": word})
    bodies, sessions = zip(*seen, strict=True)
    assert bodies == ('{"n":2}', '{"n":10}') and sessions[0] == sessions[1]
