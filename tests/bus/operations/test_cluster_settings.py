"""Several URLs, and three replicas of every stream, on a real cluster."""

from pathlib import Path

from fiamme import Agent, Bus
from fiamme.client import core_of
from tests.support import NatsCluster, eventually, free_port

from .commands import doctor


async def test_every_stream_gets_three_replicas_and_a_dead_url_is_passed_over(
    nats_binary, tmp_path
):
    agent = Agent("echo")

    @agent.on("orders.>")
    async def echo(order: dict, ctx):
        return order

    async def replicas_finding(text):
        return text in (await doctor())[1].get("replicas", "none")

    with NatsCluster(tmp_path / "cluster", binary=nats_binary) as cluster:
        urls = [f"nats://127.0.0.1:{free_port()}", *cluster.urls]
        Path("fiamme.toml").write_text(f"url = {urls}\n")
        async with Bus() as bus:
            await bus.serve(agent, until_idle=True)
        assert await replicas_finding("set [broker] replicas = 3")

        rule = '[subjects."orders.refund"]\ndedup_window = "1h"'
        Path("fiamme.toml").write_text(f"url = {urls}\n{rule}\n[broker]\nreplicas = 3\n")
        async with Bus() as bus, bus.running(agent):
            assert await bus.request("orders.refund", {"n": 1}) == {"n": 1}
            jetstream = core_of(bus).broker.jetstream
            names = (await jetstream.call("STREAM.NAMES"))["streams"]
            streams = [await jetstream.stream_info(name) for name in names]
            assert [stream["config"]["num_replicas"] for stream in streams] == [3] * 4
            await eventually(lambda: replicas_finding("none"))

            connected = cluster.urls.index(core_of(bus).broker.connection.url)
            cluster.servers[connected].stop()
            assert await bus.request("orders.new", {"n": 2}) == {"n": 2}
