"""Recovering from a lost or restored ledger, and retiring agents that are no longer used."""

from collections.abc import Sequence

from msgspec import Struct

from fiamme.bus.broker.bindings import bindings
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.consumer import PullConsumer
from fiamme.bus.broker.jetstream import NO_STREAM
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.ledger.ledger import Ledger

from .moving import assign
from .replicas import Consumer, consumers, refuse_live, refuse_pulling


class Rewind(Struct, frozen=True):
    consumer: Consumer
    since: float | None
    messages: int
    """An upper bound on the messages that will be delivered again."""


async def plan_rewinds(
    broker: Broker, records: Sequence[AgentRecord], since: float
) -> list[Rewind]:
    """A consumer is only moved backwards, so that no undelivered message is skipped."""
    names, rules = broker.names, broker.streams.rules
    first_launch = {
        (binding.stream, binding.consumer): binding.since or 0.0
        for record in records
        for pattern in record.patterns
        for binding in bindings(names, rules, record, pattern)
    }
    rewinds = []
    for consumer in await consumers(broker):
        if (key := (consumer.info["stream_name"], consumer.info["name"])) in first_launch:
            start = max(since, first_launch[key])
            if count := await _delivered_since(broker, consumer, start):
                rewinds.append(Rewind(consumer, start or None, count))
    return rewinds


async def recover(
    broker: Broker, ledger: Ledger, records: Sequence[AgentRecord], since: float
) -> None:
    """Give the agents this ledger, and deliver again what they took from `since` on."""
    agents = [record.name for record in records]
    await refuse_live(ledger, agents)
    await refuse_pulling(broker, agents)
    for rewind in await plan_rewinds(broker, records, since):
        info = rewind.consumer.info
        await broker.jetstream.delete_consumer(info["stream_name"], info["name"])
        await PullConsumer(
            broker.jetstream,
            broker.streams,
            stream=info["stream_name"],
            consumer=info["name"],
            filter=rewind.consumer.filter,
            credit=lambda: 0,
            receive=lambda _: None,
            since=rewind.since,
            description=info["config"].get("description"),
        ).ensure()
    # A restored ledger also lacks the verdicts that it received after its backup.
    names = broker.names
    await broker.jetstream.delete_consumer(names.control_stream, names.notice_consumer(ledger.id))
    for record in records:
        await assign(broker, record, ledger.id, ledger.describe())


async def _delivered_since(broker: Broker, consumer: Consumer, since: float) -> int:
    jetstream, info = broker.jetstream, consumer.info
    stream, wanted = info["stream_name"], consumer.filter
    delivered = info["delivered"]["stream_seq"]
    floor = info["ack_floor"]["stream_seq"] if info["num_ack_pending"] else delivered
    low, high = 0, floor
    while since and low < high:  # the last sequence before `since`
        middle = (low + high) // 2
        message = await jetstream.first(stream, wanted, middle)
        low, high = (middle + 1, high) if message and message.time < since else (low, middle)
    first = await jetstream.first(stream, wanted, low)
    if first is None or first.sequence > floor:
        return 0
    stored = sum((await jetstream.count_by_subject(stream, wanted)).values())
    return int(max(1, min(delivered - first.sequence + 1, stored - info["num_pending"])))


async def to_retire(broker: Broker, agents: Sequence[str]) -> list[Consumer]:
    """The agents' consumers, and orphaned ones from which no replica with older code pulls."""
    return [
        consumer
        for consumer in await consumers(broker)
        if consumer.agent in agents or (consumer.agent is None and not consumer.pulled)
    ]


async def retire(broker: Broker, agents: Sequence[str]) -> None:
    names, jetstream = broker.names, broker.jetstream
    await refuse_pulling(broker, agents)
    for consumer in await to_retire(broker, agents):
        await broker.jetstream.delete_consumer(consumer.info["stream_name"], consumer.info["name"])
    registry = broker.streams.registry

    async def now(*_: object) -> float:
        return await registry.now()

    for agent in agents:
        # Without this record, a ledger would restore the agent as it does after a broker's loss.
        await registry.update(names.retirement(agent), float, now)
        purge = {"filter": names.agent(agent)}
        await jetstream.call(f"STREAM.PURGE.{names.registry_stream}", purge, NO_STREAM)
    for agent in agents:
        await jetstream.delete_consumer(names.control_stream, names.signal_consumer(agent))
    # Deleting is safe: a ledger that returns recreates its consumer, and ignores repeated notices.
    in_use = {names.notice_consumer(r.ledger_id) for r in await registry.agents()}
    for info in await jetstream.consumers(names.control_stream):
        if info["name"].startswith(names.notice_consumer("")) and info["name"] not in in_use:
            await broker.jetstream.delete_consumer(names.control_stream, info["name"])
