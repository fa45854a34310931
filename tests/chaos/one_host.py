"""The soak on one host: one broker, SQLite, and three agents with two replicas each."""

import asyncio
import json
import signal

from tests.support import NatsServer

from .pipeline import AGENTS, poster
from .site import Site
from .soak import Replica, Soak, rolling_deploy


async def run(folder, plan, say=print):
    with NatsServer(folder / "broker") as broker:

        async def kill_broker(soak):
            await soak.busy(soak.random.choice(soak.replicas))
            broker.kill()
            soak.counts["broker kills"] += 1
            await asyncio.to_thread(broker.start)

        async with Site(folder, broker.url, str(folder / "ledger.db"), plan.settings()) as site:
            replicas = [Replica(site, agent, patches=plan.patches) for agent in AGENTS * 2]
            soak = Soak(site, plan, replicas, say)
            faults = [kill_worker] * plan.kills + [kill_broker] * plan.broker_kills
            faults += [freeze_worker] * plan.freezes + [rolling_deploy] * plan.deploys
            soak.random.shuffle(faults)
            return await soak.run(faults)


async def kill_worker(soak):
    replica = soak.random.choice(soak.replicas)
    worker = await soak.busy(replica)
    worker.kill()
    soak.counts["worker kills"] += 1
    soak.counts["of those, of a worker that held claims"] += bool(soak.site.claims_of(worker))
    replica.restart()


async def freeze_worker(soak):
    """For longer than its lease and the settle time. Each agent has its turn, the poster first."""
    site, plan = soak.site, soak.plan
    agent = AGENTS[(AGENTS.index(poster) + soak.counts["freezes"]) % len(AGENTS)]
    worker = await soak.busy(soak.random.choice([r for r in soak.replicas if agent in r.makers]))
    worker.send(signal.SIGSTOP)
    soak.counts["freezes"] += 1
    try:
        await asyncio.sleep(0.1)  # for a write that is already in the kernel
        under_way = site.query(
            "SELECT w.body FROM fiamme.effects e JOIN fiamme.work w ON w.seq = e.handling "
            "JOIN fiamme.workers p ON p.id = e.owner "
            f"WHERE e.name = 'post' AND e.state = 'running' AND p.pid = {worker.pid}"
        )
        soak.frozen_in_post |= {json.loads(body)["n"] for (body,) in under_way}
        await asyncio.sleep(max(plan.lease, plan.settle) + 1)
        # One that is frozen with SQLite's write lock stops the others too, and keeps its claims.
        lost = site.count(f"fiamme.workers WHERE pid = {worker.pid} AND state = 'lost'")
        soak.counts["of those, taken over before waking"] += lost
    finally:
        worker.send(signal.SIGCONT)
