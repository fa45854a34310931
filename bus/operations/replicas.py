"""Which replicas are running, and which agent each consumer belongs to."""

import asyncio
import re
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from fiamme.bus.broker.bindings import bindings
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.consumer import PULL_SECONDS
from fiamme.bus.broker.jetstream import Json
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.processes import is_dead, this_machine
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted
from fiamme.protocols.wire.fingerprints import fingerprint


class LiveReplica(NamedTuple):
    host: str
    pid: int
    agents: frozenset[str]


class Consumer(NamedTuple):
    retention: float
    pattern: str
    agent: str | None
    """None for an orphaned consumer: no agent that the broker knows has this pattern any more."""
    info: Json

    @property
    def filter(self) -> str:
        return str(self.info["config"].get("filter_subject") or self.pattern)

    @property
    def waiting(self) -> int:
        return int(self.info["num_pending"] + self.info["num_ack_pending"])

    @property
    def pulled(self) -> bool:
        return bool(self.info["num_waiting"])


def live_replicas(tx: Transaction) -> list[LiveReplica]:
    """A replica on this machine counts while its process exists, since a frozen one can resume."""
    return [
        LiveReplica(host, pid, frozenset(msgspec.json.decode(agents)))
        for host, machine, pid, expires, agents in tx.run("leased_workers")
        if not is_dead(machine, pid)
        and (expires > tx.now or (machine and machine == this_machine()))
    ]


async def refuse_live(ledger: Ledger, agents: Collection[str] | None) -> None:
    """Raise if one of the agents runs. With `agents` None, any process on the ledger counts."""
    for replica in await ledger.read(live_replicas):
        if agents is None or replica.agents.intersection(agents):
            what = ", ".join(sorted(replica.agents)) or "`fiamme once`"
            raise UsageError(
                f"{what} is running, in process {replica.pid} on {replica.host}; "
                "stop every replica, and run this again"
            )


async def refuse_pulling(broker: Broker, agents: Collection[str]) -> None:
    """Raise if a replica pulls, on any ledger. First let a dead replica's last pull expire."""
    deadline = time.monotonic() + PULL_SECONDS + 0.5
    while pulling := [c.agent for c in await consumers(broker) if c.agent in agents and c.pulled]:
        if time.monotonic() > deadline:
            raise UsageError(
                f"{pulling[0]} is running somewhere, and taking messages; "
                "stop every replica, and run this again"
            )
        await asyncio.sleep(0.25)


async def records_of(broker: Broker, names: Sequence[str]) -> list[AgentRecord]:
    known = {record.name: record for record in await broker.streams.registry.agents()}
    for name in names:
        if name not in known:
            listed = f"it knows {', '.join(sorted(known))}" if known else "it knows none"
            raise UsageError(
                f"the broker knows no agent {quoted(name)} in namespace {broker.names.namespace} "
                f"({listed}); check the name and the settings"
            )
    return [known[name] for name in dict.fromkeys(names)]


async def consumers(broker: Broker) -> list[Consumer]:
    """The consumers that Fiamme created for agents. Other clients' consumers are left out."""
    names, rules = broker.names, broker.streams.rules
    streams = {names.stream(rule.name): names.subject(rule.name, "") for rule in rules.all()}
    streams |= {rule.stream or names.plain_stream: "" for rule in rules.plain}
    listed = [info for stream in streams for info in await broker.jetstream.consumers(stream)]
    # Read the agents second, because an agent is recorded before its consumers are created.
    owned = {
        (binding.stream, binding.consumer): (binding.rule.retention, pattern, record.name)
        for record in await broker.streams.registry.agents()
        for pattern in record.patterns
        for binding in bindings(names, rules, record, pattern)
    }
    found = []
    for info in listed:
        stream, name, config = info["stream_name"], info["name"], info["config"]
        pattern = config.get("filter_subject", "")
        if streams[stream]:
            pattern = names.unprefixed(pattern)
            ours = bool(re.fullmatch(f".+_{fingerprint(pattern)[:12]}", name))
        else:
            ours = config.get("description", "").startswith(names.owner())
        if ours:
            retention, pattern, agent = owned.get((stream, name), (0.0, pattern, None))
            found.append(Consumer(retention, pattern, agent, info))
    return found
