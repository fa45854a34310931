"""Events made and read by the CloudEvents SDK. Its HTTP headers are the NATS binding's too."""

import asyncio

import nats as nats_py
import pytest
from cloudevents.core.bindings import http
from cloudevents.core.v1.event import CloudEvent

from fiamme import Agent

MODES = {"binary": http.to_binary_event, "structured": http.to_structured_event}
PAYLOADS = [
    ("application/json", {"città": "東京 🔥", "n": [1, None]}),
    ("text/plain; charset=utf-8", 'Zoë said "ciao"\n'),
    ("application/octet-stream", b"\x00\xff\xfe"),
]


@pytest.fixture
async def client(nats):
    async with await nats_py.connect(nats.url) as connection:
        yield connection


@pytest.fixture
def send(client, namespace):
    async def send(mode, data, **attributes):
        event = CloudEvent({"type": "org.example.news", "source": "/città", **attributes}, data)
        message = MODES[mode](event)
        subject = f"{namespace}.default.news"
        await client.jetstream().publish(subject, message.body, headers=message.headers)

    return send


def reader():
    agent, heard = Agent("reader"), []

    @agent.on("news", concurrency=1)
    async def read(payload, ctx):
        heard.append(payload)

    return agent, heard


@pytest.mark.parametrize("mode", MODES)
async def test_an_event_reaches_a_handler_as_its_data(open_bus, send, mode):
    agent, heard = reader()
    async with open_bus() as bus:
        for media_type, data in PAYLOADS:
            await send(mode, data, datacontenttype=media_type)
        await bus.serve(agent, until_idle=True)
    assert heard == [data for _, data in PAYLOADS]


async def test_source_and_id_name_an_event_in_either_mode(open_bus, send):
    agent, heard = reader()
    async with open_bus() as bus:
        await send("binary", {"copy": 1}, id="n° 100%")
        await send("structured", {"copy": 2}, id="n° 100%")
        await send("binary", {"copy": 3}, id="n° 100%", source="/elsewhere")
        await bus.serve(agent, until_idle=True)
    assert heard == [{"copy": 1}, {"copy": 3}]


@pytest.mark.parametrize("data", [data for _, data in PAYLOADS], ids=["json", "text", "bytes"])
async def test_the_sdk_reads_what_we_send(open_bus, client, namespace, data):
    agent = Agent("editor")

    @agent.on("news.città")
    async def edit(payload, ctx):
        ctx.publish("news.edited", payload)

    listener = await client.subscribe(f"{namespace}.*.news.>")
    await client.flush()
    async with open_bus() as bus, bus.running(agent), asyncio.timeout(30):
        receipt = await bus.publish("news.città", data, key="n° 1", intent="Résumé\nthe news")
        messages = [await listener.next_msg(None) for _ in range(2)]

    task, output = (http.from_binary_event(http.HTTPMessage(m.headers, m.data)) for m in messages)
    assert (task.get_type(), task.get_id()) == ("news.città", receipt.id)
    assert (output.get_type(), output.get_source()) == ("news.edited", "/fiamme/agents/editor")
    assert task.get_data() == output.get_data() == data
    assert output.get_extension("correlationid") == receipt.session
    assert output.get_extension("causationid") == task.get_id()
    assert task.get_time() <= output.get_time()
