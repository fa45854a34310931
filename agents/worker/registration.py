"""Registering a worker's agents and rules in the broker.

An agent's record ties it to one ledger. The ledger keeps a copy of that record and of the rules,
so that a broker that comes back empty makes no agent skip messages or forget keys early.
"""

import logging
import time
from itertools import product
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from fiamme.agents.spec import AgentSpec
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.broker.streams import KnownRules
from fiamme.bus.ledger.ledger import Ledger
from fiamme.protocols.errors import SettingsError, UsageError
from fiamme.protocols.subjects import intersection, overlaps

log = logging.getLogger("fiamme")

HISTORY_SECONDS = 3600.0

T = TypeVar("T")


class Registration:
    def __init__(self, broker: Broker, ledger: Ledger, agents: list[AgentSpec]) -> None:
        self._broker, self._ledger, self._agents = broker, ledger, agents
        self._streams, self._registry = broker.streams, broker.streams.registry
        self._registry_created = ""
        self._saved: dict[str, object] = {}
        self.records: dict[str, AgentRecord] = {}

    async def register(self) -> None:
        created = await self._registry.created()
        for agent in self._agents:
            self.records[agent.name] = record = await self._register(agent)
            await self._save(f"agent {agent.name}", record)
        self._registry_created = created

    async def put_rules_in_force(self, *, own: bool) -> None:
        """With `own`, the settings' rules. Otherwise those that the broker has, or had."""
        streams = self._streams
        known = await self._read("rules", KnownRules)
        streams.known = streams.known or known or KnownRules(self._registry_created, streams.rules)
        await (streams.apply() if own else streams.repair())
        await self.refresh()
        for warning in await streams.plain.unheard(streams.rules, self.records.values()):
            log.warning("%s", warning)

    async def refresh(self) -> None:
        """Save the rules after a change. If the broker lost its store, register again."""
        if known := self._streams.known:
            if known.registry_created != self._registry_created:
                await self.register()
            await self._save("rules", known)

    async def _register(self, agent: AgentSpec) -> AgentRecord:
        ledger = self._ledger

        async def change(record: AgentRecord | None, stored: float) -> AgentRecord:
            if record is None:
                record = await self._restored(agent) or await self._first_record(agent)
            elif record.ledger_id != ledger.id:
                raise SettingsError(
                    f"agent {agent.name} keeps its history in the ledger {record.ledger}, and "
                    f"this one, {ledger.describe()}, is another, so work could be done twice; use "
                    "that ledger, or see `fiamme ledger --help` to move the agent or go on "
                    "without it"
                )
            elif record.start == "new" and record.since is None:  # 0.1.0 wrote it in two steps
                record = replace(record, since=stored)
            added = {pattern: at for pattern, at in record.added if pattern in agent.patterns}
            if new := [pattern for pattern in agent.patterns if pattern not in record.patterns]:
                added |= dict.fromkeys(new, await self._registry.now())
            return replace(
                record,
                ledger_id=ledger.id,
                ledger=ledger.describe(),
                patterns=agent.patterns,
                history=agent.start == "all",
                added=tuple(added.items()),
            )

        subject = self._broker.names.agent(agent.name)
        return await self._registry.update(subject, AgentRecord, change)

    async def _first_record(self, agent: AgentSpec) -> AgentRecord:
        if agent.start is None:
            await _refuse_old_history(agent, self._broker)
        now = await self._registry.now()
        return AgentRecord(
            name=agent.name,
            ledger_id=self._ledger.id,
            ledger="",
            patterns=agent.patterns,
            start=agent.start or "all",
            since=now if agent.start == "new" else None,
            launched=now,
        )

    async def _restored(self, agent: AgentSpec) -> AgentRecord | None:
        """The ledger's copy of the record, unless the agent has been retired since its launch."""
        record = await self._read(f"agent {agent.name}", AgentRecord)
        retired = await self._registry.get(self._broker.names.retirement(agent.name), float)
        return None if record and retired and retired >= record.launched else record

    async def _read(self, name: str, kind: type[T]) -> T | None:
        text = await self._ledger.read(lambda tx: tx.value("read_meta", name=name))
        return msgspec.json.decode(text, type=kind) if text else None

    async def _save(self, name: str, value: object) -> None:
        if self._saved.get(name) != value:
            text = msgspec.json.encode(value).decode()
            await self._ledger.write(lambda tx: tx.run("write_meta", name=name, value=text))
            self._saved[name] = value


async def _refuse_old_history(agent: AgentSpec, broker: Broker) -> None:
    """A renamed agent looks like a new one, and would do a week's work again."""
    names, jetstream, rules = broker.names, broker.jetstream, broker.streams.rules
    for pattern in agent.patterns:
        for rule, v2 in product(rules.holding(pattern), rules.variants()):
            stream, wanted = names.stream(rule.name), names.subject(rule.name, pattern, v2=v2)
            oldest = await jetstream.first(stream, wanted)
            if not oldest or oldest.time > time.time() - HISTORY_SECONDS:
                continue
            for other in await broker.streams.registry.agents():
                for theirs in (p for p in other.patterns if overlaps(p, pattern)):
                    shared = names.subject(rule.name, intersection(pattern, theirs), v2=v2)
                    first = await jetstream.first(stream, shared)
                    consumer = names.consumer(other.name, theirs, v2=v2)
                    info = await jetstream.consumer_info(stream, consumer)
                    old = first and first.time <= time.time() - HISTORY_SECONDS
                    if first and old and info and info["ack_floor"]["stream_seq"] >= first.sequence:
                        raise UsageError(
                            f"agent {agent.name} is new, and {other.name} has already handled "
                            f"messages on {pattern} that are over an hour old; pass "
                            f'Agent("{agent.name}", start="all") to handle them too, or start="new"'
                        )
