"""Feeding tasks through the pipeline while faults strike, and auditing what is left."""

import asyncio
import contextlib
import json
import random
import time
from collections import Counter
from dataclasses import dataclass

from fiamme.agents.worker.quarantine import HOLD_AFTER_CRASHES
from fiamme.protocols.errors import BrokerError
from tests.support import eventually

from .audit import audit, unfinished_sessions
from .pipeline import MENDED, Task, mailer

MOST_BEHIND = 3000
"""No fault strikes while more tasks than this are published and not yet posted."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    tasks: int
    seed: int = 1
    copies: int = 1
    kills: int = 200
    broker_kills: int = 20
    freezes: int = 3
    deploys: int = 5
    lease: float = 2.0
    settle: float = 2.0
    limit: float = 900.0
    patches: tuple = ()

    def settings(self):
        # A window this short lets copies and resent outbox rows through to the inbox.
        return {
            "defaults": {"dedup_window": "1s"},
            "worker": {"lease": self.lease, "settle": self.settle},
        }


class Replica:
    """A place in the fleet, filled again whenever its process ends."""

    def __init__(self, site, *makers, **options):
        self.makers = makers
        self._start = lambda: site.start(*makers, **options)
        self.worker = self._start()
        self.supervised = True

    def restart(self):
        self.worker, self.supervised = self._start(), True

    async def replace(self, *, kill=False):
        """End its worker, and wait until the next one is ready."""
        await eventually(lambda: self.worker.was_ready, 60)
        self.supervised, worker = False, self.worker
        if kill:
            worker.kill()
        else:
            assert await worker.stop() == 0, worker.log
        self.restart()
        await eventually(lambda: self.worker.was_ready, 60)


async def rolling_deploy(soak):
    """Old and new code run side by side until the last replica is replaced. Half are killed."""
    soak.site.world.add("releases", "changed")
    for replica in soak.random.sample(soak.replicas, len(soak.replicas)):
        await replica.replace(kill=soak.random.random() < 0.5)
    soak.counts["rolling deploys"] += 1


class Soak:
    def __init__(self, site, plan, replicas, say):
        self.site, self.plan, self.replicas, self.say = site, plan, replicas, say
        self.random = random.Random(plan.seed)
        self.counts = Counter({"tasks": plan.tasks})
        self.frozen_in_post = set()
        self._started = time.monotonic()
        self._gave_up = []
        self._sessions = set()
        self._slices = asyncio.Queue()

    async def run(self, faults):
        """`faults` are async functions, which strike in order, spread evenly over the tasks."""
        overran = []
        try:
            async with asyncio.timeout(self.plan.limit), asyncio.TaskGroup() as group:
                for replica in self.replicas:
                    await replica.worker.ready()
                supervisor = group.create_task(self._supervise())
                publisher = group.create_task(self._publish())
                await self._strike(faults)
                await publisher
                await self._finish()
                supervisor.cancel()
        except TimeoutError:
            overran = [f"{self.plan.limit:g} s; what is listed as lost may only be unfinished"]
        report = self._audit()
        report.counts["seconds"] = self._seconds()
        report.violations["time limits passed"] = overran
        return report

    async def busy(self, replica):
        """Its worker, once that holds claims: a fault that hits an idle process proves little."""
        with contextlib.suppress(AssertionError):
            await eventually(lambda: asyncio.to_thread(self.site.claims_of, replica.worker), 1)
        return replica.worker

    def _seconds(self):
        return round(time.monotonic() - self._started)

    async def _strike(self, faults):
        tasks, parts = self.plan.tasks, len(faults) + 1
        edges = [tasks * part // parts for part in range(parts + 1)]
        slices = [range(edges[part], edges[part + 1]) for part in range(parts)]
        self._release(slices, 0)
        for number, fault in enumerate(faults, 1):
            due = max(edges[number] // 2, edges[number] - MOST_BEHIND)
            while (posted := self.site.world.count("posted")) < due:
                await asyncio.sleep(0.02)
            self._release(slices, number)
            self.say(
                f"{self._seconds():>4} s, {posted:>6,} posted, "
                f"fault {number} of {len(faults)}: {fault.__name__}"
            )
            await fault(self)
        for number in range(parts, parts + self.plan.copies - 1):
            self._release(slices, number)
        self._slices.put_nowait(None)

    def _release(self, slices, number):
        """A slice of new tasks, and a copy of each of the slices just before it."""
        for tasks in reversed(slices[max(0, number - self.plan.copies + 1) : number + 1]):
            self._slices.put_nowait(tasks)

    async def _publish(self):
        while (numbers := await self._slices.get()) is not None:
            while True:
                with contextlib.suppress(BrokerError):
                    tasks = (Task(n, lingers=n % 20 == 0) for n in numbers)
                    receipts = await self.site.bus.publish_many(
                        "tasks.new", tasks, key=lambda task: task.n
                    )
                    self._sessions |= {receipt.session for receipt in receipts}
                    break
                self.counts["batches published again after an outage"] += 1
                await asyncio.sleep(0.2)
            self.counts["publishes"] += len(numbers)

    async def _supervise(self):
        while True:
            for replica in self.replicas:
                worker = replica.worker
                if replica.supervised and worker.status is not None:
                    if worker.was_ready:
                        self._gave_up.append(worker.log[-500:])
                    else:
                        self.counts["starts that failed during an outage"] += 1
                    replica.restart()
            await asyncio.sleep(0.2)

    async def _finish(self):
        """Do what an operator would: look at the outside world, and settle each doubt."""
        await self._quiet()
        # The ledger cannot tell our kills from a message that kills, when five hit the same one.
        suspects = self.site.query(
            "SELECT w.incident FROM fiamme.work w JOIN fiamme.incidents i ON i.id = w.incident "
            f"WHERE i.kind = 'failed' AND w.failures = 0 AND w.crashes >= {HOLD_AFTER_CRASHES}"
        )
        self.counts["messages held for the death of their workers, then resumed"] = len(suspects)
        for (incident,) in set(suspects):
            await self.site.bus.resume(incident)
        await self._quiet()
        mailed = set(self.site.world.entries("mailed"))
        for incident, kind, agent, body in self._held():
            if (kind, agent) == ("in_doubt", "mailer"):
                happened = str(json.loads(body)["n"]) in mailed
                self.counts["unchecked effects in doubt, then settled"] += 1
                self.counts["of those, had happened"] += happened
                await self.site.bus.resume(incident, happened=happened)
        await self._quiet()
        await self._mend_mailer()

    async def _mend_mailer(self):
        """Deploy a mailer that looks before it mails, and resume. No other agent may diverge."""
        diverged = [row[0] for row in self._held() if row[1:3] == ("diverged", "mailer")]
        self.counts["renamed effects held as diverged, then resumed"] = len(diverged)
        if diverged:
            self.site.world.add("releases", MENDED)
            mailers = [replica for replica in self.replicas if mailer in replica.makers]
            await asyncio.gather(*(replica.replace() for replica in mailers))
            for incident in set(diverged):
                await self.site.bus.resume(incident)
            await self._quiet()

    async def _quiet(self):
        while True:
            with contextlib.suppress(BrokerError):
                if await self.site.is_settled():
                    return
            await asyncio.sleep(0.2)

    def _held(self):
        return self.site.query(
            "SELECT i.id, i.kind, w.agent, w.body "
            "FROM fiamme.work w JOIN fiamme.incidents i ON i.id = w.incident"
        )

    def _audit(self):
        site = self.site
        rows = site.query("SELECT agent, n, text FROM results")
        report = audit(self.plan.tasks, rows, site.world, self.frozen_in_post)
        self.counts["claims taken over"] = site.count("fiamme.events WHERE kind = 'takeover'")
        for layer in ("broker", "inbox"):
            stopped = site.count(f"fiamme.duplicates WHERE layer = '{layer}'")
            self.counts[f"duplicates stopped by the {layer}"] = stopped
        report.counts = dict(self.counts) | report.counts
        report.violations["sessions neither finished nor in an incident"] = unfinished_sessions(
            site, self._sessions
        )
        report.violations["messages left in incidents"] = self._held()
        report.violations["workers that ended by themselves"] = self._gave_up
        return report
