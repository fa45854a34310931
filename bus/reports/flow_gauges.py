"""The gauges of what waits and what was spent. Only the settings' names become labels."""

from collections import Counter
from collections.abc import Iterable

from opentelemetry import metrics

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.pauses import paused_agents
from fiamme.bus.telemetry.gauges import Gauge
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.protocols.settings.model import Settings

from . import flow
from .backlog import Backlog

OTHER_TENANTS = "*"


class FlowGauges:
    def __init__(self, settings: Settings) -> None:
        meter = metrics.get_meter("fiamme")
        self._waiting = Gauge(meter, "fiamme.waiting", "{item}")
        self._paused = Gauge(meter, "fiamme.paused", "{status}")
        self._tokens = Gauge(meter, "fiamme.today.tokens", "{token}")
        self._cost = Gauge(meter, "fiamme.today.cost", "{cost}")
        self._tenants = {*settings.tenants, OTHER_TENANTS}
        self._queues = [{"fiamme.cause": cause} for cause in ("turn", "budget", "pause")]
        self._queues += [{"fiamme.cause": "limit", "fiamme.limit": n} for n in settings.limits]

    def measure(self, tx: Transaction, agents: Iterable[str], backlogs: list[Backlog]) -> None:
        paused = paused_agents(tx)
        waiting: Counter[tuple[str, str, str | None]] = Counter()
        for each in flow.waiting(tx):
            waiting[each.agent, each.cause, each.limit] += each.count
        spent: dict[tuple[str, str], list[flow.Spending]] = {}
        for row in flow.spent_today(tx):
            tenant = row.tenant if row.tenant and row.tenant in self._tenants else OTHER_TENANTS
            spent.setdefault((row.agent, tenant), []).append(row)
        for backlog in backlogs:
            if backlog.paused:
                waiting[backlog.agent, "pause", None] += backlog.waiting + backlog.in_ledger
        for agent in agents:
            self._paused.set(int(agent in paused), {AGENT: agent})
            for queue in self._queues:
                count = waiting[agent, queue["fiamme.cause"], queue.get("fiamme.limit")]
                self._waiting.set(count, {AGENT: agent} | queue)
            for tenant in self._tenants:
                rows = spent.get((agent, tenant), [])
                labels = {AGENT: agent, "fiamme.tenant": tenant}
                self._tokens.set(sum(row.tokens for row in rows), labels)
                self._cost.set(sum(row.cost for row in rows), labels)
