"""`fiamme status --http`: keep the gauges of a namespace up to date, with or without workers."""

import asyncio
import logging
from collections import Counter

from fiamme.bus.broker.broker import Broker
from fiamme.bus.config import Project
from fiamme.bus.reports.flow_gauges import FlowGauges
from fiamme.bus.reports.status import Status, status_report
from fiamme.bus.store import stalls
from fiamme.bus.telemetry.export import Export
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.bus.telemetry.status_gauges import REPLICA_STATE, SCHEDULE, StatusGauges
from fiamme.cli.process.probes import Probes
from fiamme.cli.process.shutdown import stop_event
from fiamme.cli.render.terminal import say
from fiamme.protocols.errors import FiammeError

from .project import Connections, ledger_of, open_connections

log = logging.getLogger("fiamme")

POLL_SECONDS = 4.0
BLOCKED_SECONDS = 30.0


def serve(project: Project, address: str) -> None:
    ledger_of(project)  # refuses a mistyped one
    probes = Probes(address)
    export = Export(probes.prometheus.reader)
    export.start()
    try:
        asyncio.run(_Monitor(project, probes).run())
    finally:
        export.finish()


class _Monitor:
    def __init__(self, project: Project, probes: Probes) -> None:
        self._project, self._probes, self._gauges = project, probes, StatusGauges()
        self._flow = FlowGauges(project.settings)
        self._trouble: str | None = "starting"
        probes.not_ready = lambda: self._trouble and "the broker or the ledger has not been read"

    async def run(self) -> None:
        self._probes.watch_loop(BLOCKED_SECONDS)
        stop = stop_event()
        say(f"Serving {self._probes.url}/metrics until Ctrl-C.", stderr=True)
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._watch())
            await stop.wait()
            watching.cancel()

    async def _watch(self) -> None:
        """Connections are opened again until both exist, since an agent may create them later."""
        while True:
            try:
                async with open_connections(self._project) as opened:
                    await self._measure(opened)
                    while opened.broker and opened.ledger:
                        await asyncio.sleep(POLL_SECONDS)
                        await self._measure(opened)
            except FiammeError as error:
                self._report(str(error))
            await asyncio.sleep(POLL_SECONDS)

    def _report(self, trouble: str | None) -> None:
        if trouble and trouble != self._trouble:
            log.warning("%s", trouble)
        self._trouble = trouble
        self._gauges.up.set(int(not trouble))

    async def _measure(self, opened: Connections) -> None:
        broker, ledger = opened.broker, opened.ledger
        if opened.unreachable:
            raise opened.unreachable
        if broker and not broker.connection.up.is_set():
            raise FiammeError("the broker is away; the gauges return with it")
        if broker:
            await broker.streams.load()
        status = await status_report(broker, ledger)
        problems = status.problems + (await ledger.read(stalls.problems) if ledger else [])
        self._gauges.problems.set(len(problems))
        self._set_gauges(status, await _wakeups(broker, status))
        if ledger:
            agents = [agent.name for agent in status.agents if agent.state != "elsewhere"]
            await ledger.read(lambda tx: self._flow.measure(tx, agents, status.backlog))
        self._report(None)

    def _set_gauges(self, status: Status, wakeups: Counter[str]) -> None:
        gauges = self._gauges
        for backlog in status.backlog:
            labels = {AGENT: backlog.agent, "messaging.destination.template": backlog.pattern}
            gauges.backlog.set(backlog.waiting + backlog.in_ledger, labels)
            gauges.backlog_age.set(backlog.oldest_age or 0, labels)
        for agent in (agent for agent in status.agents if agent.state != "elsewhere"):
            gauges.wakeups.set(wakeups[agent.name], {AGENT: agent.name})
            states = Counter(replica.state for replica in agent.replicas)
            for state in ("live", "stuck", "silent"):
                labels = {AGENT: agent.name, REPLICA_STATE: state}
                gauges.replicas.set(states[state], labels)
        overdue = {(each.agent, each.function) for each in status.schedules if each.overdue}
        for each in status.schedules:  # one function may have several
            labels = {AGENT: each.agent, SCHEDULE: each.function}
            gauges.overdue.set(int((each.agent, each.function) in overdue), labels)
        if status.ledger:
            gauges.outbox_unsent.set(status.outbox.unsent)
            gauges.outbox_age.set(status.outbox.oldest_age or 0)
            gauges.open_incidents.set(status.incidents.open)


async def _wakeups(broker: Broker | None, status: Status) -> Counter[str]:
    """What needs a worker of each agent, apart from the messages in its patterns' backlog."""
    found = Counter(each.agent for each in status.schedules if each.next_tick <= status.time)
    for agent in status.agents:
        # The ledger's count also has the runs of schedules, and the claims of dead workers.
        counted = sum(each.in_ledger for each in status.backlog if each.agent == agent.name)
        found[agent.name] += max(0, agent.waiting - counted)
        if broker and agent.parked:
            consumer = broker.names.signal_consumer(agent.name)
            info = await broker.jetstream.consumer_info(broker.names.control_stream, consumer)
            found[agent.name] += info["num_pending"] + info["num_ack_pending"] if info else 0
    return found
