"""Which agents should get a message. That tells one that waits from one that nobody wants."""

import math
from dataclasses import dataclass, field

import msgspec

from fiamme.bus.broker.bindings import bindings
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.settings.rules import Rules
from fiamme.protocols.subjects import matches

STORED_WITHIN_SECONDS = 5.0
"""The ledger knows when a message was committed, and not when the broker stored it."""


@dataclass
class Subscribers:
    agents: list[AgentRecord]
    rules: Rules
    elsewhere: dict[str, float] = field(default_factory=dict)
    """For each agent of another ledger, the time of the oldest message that it has yet to take."""

    def of(self, subject: str, time: float, now: float) -> list[str]:
        """The agents that still have a message to take, unless this ledger shows that they did."""
        if time < now - self.rules.for_subject(subject).retention:
            return []
        plain = self.rules.plain_for(subject)
        return [
            agent.name
            for agent in self.agents
            if any(matches(pattern, subject) for pattern in agent.patterns)
            and time >= (agent.launched if plain and not agent.history else agent.since or 0.0)
            and time >= self.elsewhere.get(agent.name, 0.0) - STORED_WITHIN_SECONDS
        ]


def recorded_subscribers(tx: Transaction, rules: Rules) -> Subscribers:
    """This ledger's own agents, for when the broker cannot be asked."""
    texts = tx.run("recorded_agents")
    return Subscribers([msgspec.json.decode(text, type=AgentRecord) for (text,) in texts], rules)


async def subscribers(broker: Broker, ledger_id: str) -> Subscribers:
    found = Subscribers(await broker.streams.registry.agents(), broker.streams.rules)
    for agent in found.agents:
        if agent.ledger_id != ledger_id:
            found.elsewhere[agent.name] = await _oldest_waiting(broker, agent)
    return found


async def _oldest_waiting(broker: Broker, agent: AgentRecord) -> float:
    oldest, jetstream = math.inf, broker.jetstream
    for pattern in agent.patterns:
        for binding in bindings(broker.names, broker.streams.rules, agent, pattern):
            info = await jetstream.consumer_info(binding.stream, binding.consumer)
            taken = info["delivered"]["stream_seq"] if info else 0
            if stored := await jetstream.first(binding.stream, binding.filter, taken):
                oldest = min(oldest, stored.time)
    return oldest
