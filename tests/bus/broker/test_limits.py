"""Servers and accounts with limits, leaf nodes and domains: Fiamme obeys, or says what to set."""

import asyncio
import contextlib
import json
from pathlib import Path

import pytest
import trustme

from fiamme import Agent, Bus, FiammeError
from fiamme.client import core_of
from tests.bus.operations.commands import doctor
from tests.support import NatsServer, eventually, free_port


@pytest.fixture
def server(nats_binary, tmp_path):
    """Starts a server, and returns its URL. `account` is the settings of the one to log in to."""
    with contextlib.ExitStack() as stack:

        def start(config="", *, account=None, jetstream=""):
            if account:
                config = f"accounts {{ A {{ {account}, users: [{{user: a, password: p}}] }} }}"
            folder = tmp_path / f"nats{free_port()}"
            nats = NatsServer(folder, binary=nats_binary, config=config, jetstream=jetstream)
            start.version = stack.enter_context(nats).version
            return nats.url.replace("//", "//a:p@") if account else nats.url

        yield start


def echo(patterns=("ping",)):
    agent = Agent("echo")
    for pattern in patterns:

        @agent.on(pattern, concurrency=64)
        async def ping(value, ctx):
            return value

    return agent


async def answers(url, count=100, **config):
    async with Bus(url, config=config) as bus, bus.running(echo()):
        asked = (bus.request("ping", n, timeout="15s") for n in range(count))
        assert await asyncio.gather(*asked) == list(range(count))


async def refused(cure, url, agent=None, **config):
    """An agent's start and the doctor both name the cure."""
    lines = [
        f"{table}.{key} = {json.dumps(value)}"
        for table, values in config.items()
        for key, value in values.items()
    ]
    Path("fiamme.toml").write_text("\n".join(lines))
    status, found = await doctor("--url", url)
    assert status == 1 and cure in "".join(found.values())
    with pytest.raises(FiammeError) as failure:
        async with Bus(url) as bus:
            await bus.serve(agent or echo(), until_idle=True)
    assert cure in str(failure.value)


@pytest.mark.parametrize(
    "limits",
    [
        {"jetstream": "limits { max_request_batch: 7 }"},
        {"jetstream": "limits { max_ack_pending: 5 }"},
        {"account": "jetstream { max_ack_pending: 5 }"},
        {"account": "jetstream: enabled, limits { max_subscriptions: 20 }"},
        {"account": "jetstream: enabled, limits { max_subscriptions: 5 }"},
    ],
    ids=str,
)
async def test_limits_that_need_no_setting(server, limits, caplog):
    url = server(**limits)
    await answers(url)
    assert "lost the broker" not in caplog.text and len(caplog.records) <= 2
    assert (await doctor("--url", url))[0] == 0


async def test_an_accounts_payload_limit_is_known_before_the_first_publish(server, caplog):
    async with Bus(server(account="jetstream: enabled, limits { max_payload: 4096 }")) as bus:
        with pytest.raises(FiammeError, match="limit of 4,096"):
            await bus.publish("ping", "x" * 5000)
        assert not (await bus.publish("ping", "x" * 3000)).duplicate
    assert "lost the broker" not in caplog.text


async def test_a_window_limit(server):
    url = server(jetstream='limits { duplicate_window: "60s" }')
    await refused('dedup_window = "1m0s"', url)
    off = {"ping": {"dedup_window": "off"}}
    await answers(url, 1, defaults={"dedup_window": "1m0s"}, subjects=off)


async def test_a_stream_with_max_bytes_refuses_and_never_evicts(server):
    url = server(account="jetstream { max_file: 1M, max_bytes_required: true }")
    await refused("[broker] max_bytes", url)
    await refused("lower [broker] max_bytes", url, broker={"max_bytes": "500kB"})
    async with Bus(url, config={"broker": {"max_bytes": "50kB"}}) as bus:
        await bus.publish("ping", "x" * 45_000)
        with pytest.raises(FiammeError, match=r"raise \[broker\] max_bytes"):
            await bus.publish("ping", "y" * 45_000)
    assert "refuses messages when full" in (await doctor("--url", url))[1]["limits"]
    for size, kept in (("10kB", 50_000), ("100KiB", 102_400)):
        async with Bus(url, config={"broker": {"max_bytes": size}}) as bus:
            await core_of(bus).broker.streams.apply(shorten=True)
            info = await core_of(bus).broker.jetstream.stream_info("fiamme_default")
            assert (info["config"]["max_bytes"], info["state"]["messages"]) == (kept, 1)


async def test_too_few_streams_or_subscriptions(server):
    await refused("max_streams", server(account="jetstream { max_streams: 2 }"))
    url = server(account="jetstream: enabled, limits { max_subscriptions: 4 }")
    await refused("max_subscriptions", url)


async def test_the_doctor_leaves_nothing_behind(server):
    url = server()
    for streams in (0, 3):
        assert (await doctor("--url", url))[0] == 0
        async with Bus(url, config={"namespace": "other"}) as bus:
            account = await core_of(bus).broker.jetstream.call("INFO")
        assert (account["streams"], account["consumers"]) == (3 + streams, 0)
        async with Bus(url):
            pass


async def test_a_leaf_node_reaches_its_hubs_domain(server):
    port = free_port()
    server(f"leafnodes {{ listen: 127.0.0.1:{port} }}", jetstream="domain: hub")
    remote = f'leafnodes {{ remotes: [{{url: "nats://127.0.0.1:{port}"}}] }}'
    leaf = server(remote, jetstream=None)
    await answers(leaf, broker={"domain": "hub"})
    await refused("check [broker] domain", leaf, broker={"domain": "hob"})


async def test_a_server_without_jetstream(server):
    with pytest.raises(FiammeError, match="JetStream"):
        await answers(server(jetstream=None))


async def test_tls_first(server):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
    files = 'cert_file: "../server.pem", key_file: "../server.pem"'
    settings = {"tls_ca": "ca.pem", "tls_first": True}
    with pytest.raises(FiammeError, match=r"remove \[broker\] tls_first"):
        await answers(server(f"tls {{ {files} }}"), broker=settings)
    if server.version >= (2, 10, 4):
        url = server(f"tls {{ {files}, handshake_first: true }}")
        await answers(url, 1, broker=settings)
        with pytest.raises(FiammeError, match="tls_first = true"):
            await answers(url, broker={"tls_ca": "ca.pem"})


async def test_a_full_inbound_queue_slows_publishers_down(server):
    url = server()
    if server.version >= (2, 11):  # earlier servers queue without limit
        url = server(jetstream="sync_interval: always, max_buffered_msgs: 20")
    async with Bus(url) as bus:
        alone = [bus.publish("ping", n) for n in range(200)]
        await asyncio.gather(bus.publish_many("ping", range(200, 500)), *alone)
        info = await core_of(bus).broker.jetstream.stream_info("fiamme_default")
    assert info["state"]["messages"] == 500


@pytest.mark.parametrize("stream", ["fiamme_default", "fiamme_control"])
async def test_a_refused_pull_is_logged_once_and_new_limits_are_obeyed(server, caplog, stream):
    async with Bus(server()) as bus:
        await bus.serve(echo(), until_idle=True)
        broker = core_of(bus).broker
        async with bus.running(echo()):
            [info] = await broker.jetstream.consumers(stream)
            edit = {"stream_name": stream, "config": info["config"] | {"max_batch": 2}}
            await broker.jetstream.call(f"CONSUMER.DURABLE.CREATE.{stream}.{info['name']}", edit)
            await bus.publish_many("ping", [n // 2 for n in range(1200)])

            async def drained():
                now = await broker.jetstream.consumer_info(stream, info["name"])
                return now["ack_floor"]["consumer_seq"] >= 600

            await eventually(drained)
    assert caplog.text.count(f"{stream}: 409 Exceeded MaxRequestBatch") == 1


async def test_a_connection_that_dies_at_once_backs_off(server, caplog):
    """An overlong protocol line makes the server close the connection after each reconnection."""
    async with Bus(server()) as bus:
        connection = core_of(bus).broker.connection
        clock, times = asyncio.get_running_loop().time, []
        connection.on_reconnect.add(lambda: times.append(clock()))
        connection.subscribe("x" * 100_000, lambda *_: None)
        await eventually(lambda: len(times) >= 4)
    assert times[3] - times[2] > 0.5
    assert caplog.text.count("maximum control line exceeded") <= 1
