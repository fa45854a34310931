"""The soak on many hosts: three brokers, PostgreSQL, and three replicas of every agent."""

import asyncio
import contextlib

from tests.support import NatsCluster, PostgresServer, Proxy, eventually

from .patches import on_another_host
from .pipeline import AGENTS
from .site import Site
from .soak import Replica, Soak, rolling_deploy

DATABASE_DELAY = 0.005


def through(proxy, url):
    return url.replace(f":{proxy.target_port}", f":{proxy.port}")


async def stream_leader(site, cluster):
    async def name():
        return (await site.jetstream.stream_info(site.stream))["cluster"].get("leader")

    return cluster.servers[int((await eventually(name))[1:])]


class Host(Replica):
    """It reaches the brokers and the database only through proxies of its own."""

    def __init__(self, site, plan, cluster, postgres, stack):
        self.to_brokers = [stack.enter_context(Proxy(server.port)) for server in cluster.servers]
        self.to_database = stack.enter_context(Proxy(postgres.port, DATABASE_DELAY))
        super().__init__(
            site,
            *AGENTS,
            url=list(map(through, self.to_brokers, cluster.urls)),
            ledger=through(self.to_database, site.ledger),
            patches=(*plan.patches, on_another_host),
        )


async def run(folder, plan, say=print):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(NatsCluster(folder / "brokers"))
        postgres = stack.enter_context(PostgresServer(folder))

        async def kill_stream_leader(soak):
            leader = await stream_leader(soak.site, cluster)
            await _busy_host(soak)
            leader.kill()
            soak.counts["stream leaders killed"] += 1
            with contextlib.suppress(AssertionError):
                await eventually(lambda: _has_another_leader(soak.site, cluster, leader))
            await asyncio.to_thread(cluster.start)

        async def crash_postgres(soak):
            await _busy_host(soak)
            await asyncio.to_thread(postgres.restart, immediate=True)
            soak.counts["PostgreSQL crashes and restarts"] += 1

        settings = plan.settings() | {"broker": {"replicas": 3}}
        async with Site(folder, cluster.urls, postgres.new_database(), settings) as site:
            hosts = [Host(site, plan, cluster, postgres, stack) for _ in range(3)]
            soak = Soak(site, plan, hosts, say)
            faults = [kill_stream_leader] * plan.broker_kills + [kill_host] * plan.kills
            faults += [crash_postgres, cut_from_brokers, cut_from_database, silence_database]
            faults += [lose_commit_replies] + [rolling_deploy] * plan.deploys
            soak.random.shuffle(faults)
            return await soak.run(faults)


async def kill_host(soak):
    host = await _busy_host(soak)
    host.worker.kill()
    host.restart()
    soak.counts["replica kills"] += 1


async def cut_from_brokers(soak):
    await _outage(soak, (await _busy_host(soak)).to_brokers, Proxy.cut)
    soak.counts["replicas cut off from the brokers"] += 1


async def cut_from_database(soak):
    await _outage(soak, [(await _busy_host(soak)).to_database], Proxy.cut)
    soak.counts["replicas cut off from the database"] += 1


async def silence_database(soak):
    await _outage(soak, [(await _busy_host(soak)).to_database], Proxy.blackhole)
    soak.counts["replicas whose link to the database went silent"] += 1


async def lose_commit_replies(soak):
    # Every host's next commit: its heartbeat makes sure that there is one.
    for lost in [host.to_database.drop_reply_to(b"COMMIT\0") for host in soak.replicas]:
        await eventually(lost.is_set, 60)
        soak.counts["commit replies lost"] += 1


async def _busy_host(soak):
    host = soak.random.choice(soak.replicas)
    await soak.busy(host)
    return host


async def _has_another_leader(site, cluster, old):
    return await stream_leader(site, cluster) is not old


async def _outage(soak, proxies, fail):
    """Long enough for the other replicas to take over its claims and its effects."""
    for proxy in proxies:
        fail(proxy)
    await asyncio.sleep(soak.plan.lease + soak.plan.settle + 1)
    for proxy in proxies:
        proxy.heal()
