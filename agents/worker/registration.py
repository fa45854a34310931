"""Letting an agent start: its record in the broker, and its own tables."""

import time

from msgspec.structs import replace

from fiamme.agents.agent import Agent
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.errors import FiammeError, LedgerError, SettingsError, UsageError
from fiamme.protocols.subjects import intersection, overlaps
from fiamme.protocols.text import describe_error
from fiamme.protocols.wire.fingerprints import fingerprint

HISTORY_SECONDS = 3600.0


async def enrol(agent: Agent, broker: Broker, ledger: Ledger) -> float | None:
    """Returns the time from which it takes messages, if not from the start."""

    async def change(record: AgentRecord | None, stored: float) -> AgentRecord:
        if record is None:
            if agent._start is None:
                await _refuse_old_history(agent, broker)
            record = AgentRecord(
                name=agent.name,
                ledger_id=ledger.id,
                ledger="",
                patterns=(),
                start=agent._start or "all",
            )
        elif record.ledger_id != ledger.id:
            raise SettingsError(
                f"agent {agent.name} keeps its history in the ledger {record.ledger}, and "
                f"this one, {ledger.describe()}, is another, so work could be done twice; use "
                "that ledger, or see `fiamme ledger --help` to move the agent or go on without it"
            )
        elif record.start == "new" and record.since is None:
            record = replace(record, since=stored)
        return replace(record, ledger=ledger.describe(), patterns=agent._patterns())

    while True:
        record = await broker.streams.registry.update(
            broker.names.agent(agent.name), AgentRecord, change
        )
        if record.start != "new" or record.since:
            return record.since


async def _refuse_old_history(agent: Agent, broker: Broker) -> None:
    """A renamed agent looks like a new one, and would do a week's work again."""
    names, jetstream = broker.names, broker.jetstream
    for pattern in agent._patterns():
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


async def create_tables(agent: Agent, ledger: Ledger) -> None:
    schema = agent._schema
    if not schema:
        return
    mark = {"name": f"schema {fingerprint(agent.name, schema)}"}

    def create(tx: Transaction) -> None:
        try:
            tx.database.script(schema)
        except FiammeError:
            raise
        except Exception as error:
            raise _SchemaFailed(describe_error(error)) from None
        tx.run("write_meta", **mark, value=agent.name)

    try:
        await ledger.write(create)
    except _SchemaFailed as error:
        # Without IF NOT EXISTS a schema fails at its second start, though all is in place.
        if not await ledger.read(lambda tx: tx.value("read_meta", **mark)):
            raise UsageError(f"the schema of agent {agent.name} failed; mend it: {error}") from None


class _SchemaFailed(LedgerError):
    pass
