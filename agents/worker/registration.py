"""Registering an agent in the broker, which ties the agent to one ledger."""

import time

from msgspec.structs import replace

from fiamme.agents.spec import AgentSpec
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.ledger.ledger import Ledger
from fiamme.protocols.errors import SettingsError, UsageError
from fiamme.protocols.subjects import intersection, overlaps

HISTORY_SECONDS = 3600.0


async def register(agent: AgentSpec, broker: Broker, ledger: Ledger) -> float | None:
    """Returns the time from which the agent takes messages, or None for all of them."""

    async def change(record: AgentRecord | None, stored: float) -> AgentRecord:
        if record is None:
            if agent.start is None:
                await _refuse_old_history(agent, broker)
            record = AgentRecord(
                name=agent.name,
                ledger_id=ledger.id,
                ledger="",
                patterns=(),
                start=agent.start or "all",
            )
        elif record.ledger_id != ledger.id:
            raise SettingsError(
                f"agent {agent.name} keeps its history in the ledger {record.ledger}, and "
                f"this one, {ledger.describe()}, is another, so work could be done twice; use "
                "that ledger, or see `fiamme ledger --help` to move the agent or go on without it"
            )
        elif record.start == "new" and record.since is None:
            record = replace(record, since=stored)
        return replace(record, ledger=ledger.describe(), patterns=agent.patterns)

    while True:
        record = await broker.streams.registry.update(
            broker.names.agent(agent.name), AgentRecord, change
        )
        if record.start != "new" or record.since:
            return record.since


async def _refuse_old_history(agent: AgentSpec, broker: Broker) -> None:
    """A renamed agent looks like a new one, and would do a week's work again."""
    names, jetstream = broker.names, broker.jetstream
    for pattern in agent.patterns:
        for rule in broker.streams.rules.holding(pattern):
            stream, wanted = names.stream(rule.name), names.subject(rule.name, pattern)
            oldest = await jetstream.first(stream, wanted)
            if not oldest or oldest.time > time.time() - HISTORY_SECONDS:
                continue
            for other in await broker.streams.registry.agents():
                for theirs in (p for p in other.patterns if overlaps(p, pattern)):
                    shared = names.subject(rule.name, intersection(pattern, theirs))
                    first = await jetstream.first(stream, shared)
                    info = await jetstream.consumer_info(stream, names.consumer(other.name, theirs))
                    old = first and first.time <= time.time() - HISTORY_SECONDS
                    if first and old and info and info["ack_floor"]["stream_seq"] >= first.sequence:
                        raise UsageError(
                            f"agent {agent.name} is new, and {other.name} has already handled "
                            f"messages on {pattern} that are over an hour old; pass "
                            f'Agent("{agent.name}", start="all") to handle them too, or start="new"'
                        )
