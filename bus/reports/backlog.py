"""What waits for each agent in the broker, and what expired there before the agent took it.

The broker keeps no record of what expired, and moves a consumer past it. So each survey saves
a checkpoint in the registry, and the next survey compares the stream with it.
"""

import contextlib
import math
import time
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fiamme.bus.broker.bindings import Binding, bindings
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.client import Refused
from fiamme.bus.broker.jetstream import NANOSECONDS, JetStream, Json, Stored
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.pauses import paused_agents
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.wire.fingerprints import slug

NEARING = 0.75
"""A backlog is reported once its oldest message has used this share of its retention."""
DAY = 86400.0


class Backlog(Struct, frozen=True, kw_only=True):
    """Times are seconds. With several streams, `retention` is that of the one nearest to a loss."""

    agent: str
    pattern: str
    waiting: int
    """In the broker."""
    in_ledger: int
    """Due in this ledger, where nothing expires. That includes those behind a `serial` key."""
    postponed: int
    """In this ledger, and not due until their delay ends or their next attempt."""
    oldest_age: float | None
    retention: float
    nearing: bool
    expired: int
    """An upper bound on what expired unhandled. Reported for one retention, and at least a day."""
    expired_at_least: int
    noticed: float | None
    """When the latest loss was noticed."""
    paused: bool = False

    def warnings(self) -> list[str]:
        where, retention = f"on {self.pattern}", format_duration(self.retention)
        lines = []
        if self.expired:
            count = f"{'' if self.expired == self.expired_at_least else 'up to '}{self.expired}"
            verb = "expired" if self.expired_at_least else "may have expired"
            lines.append(
                f"{count} message(s) {where} {verb} before {self.agent} took them (retention "
                f"{retention}); publish them again, and run the agent sooner or raise retention"
            )
        if self.nearing:
            left = format_duration(max(1, round(self.retention - (self.oldest_age or 0))))
            cure = "unpause the agent" if self.paused else "run the agent, add replicas"
            lines.append(
                f"{self.waiting} message(s) {where} wait for {self.agent}, and the oldest expires "
                f"in {left} (retention {retention}); {cure} or raise retention"
            )
        return lines


class _Loss(Struct, frozen=True, array_like=True):
    at_least: int = 0
    at_most: int = 0
    noticed: float = 0.0


class _Checkpoint(Struct, frozen=True, array_like=True):
    """One consumer's position at a survey."""

    clear: int
    """Nothing waited at or before this sequence."""
    last: int
    """The stream's last sequence."""
    waiting: int
    taken: int
    """Acknowledged deliveries, since the consumer was created."""
    loss: _Loss = _Loss()


class _Checkpoints(Struct, frozen=True):
    consumers: dict[str, _Checkpoint]


class _Sample(NamedTuple):
    checkpoint: _Checkpoint
    age: float | None
    retention: float
    """Infinite in a user's stream that has no max_age."""


async def backlogs(broker: Broker, ledger: Ledger | None) -> list[Backlog]:
    """One for each pattern of every agent that the broker knows, whichever ledger it uses."""
    records = sorted(await broker.streams.registry.agents(), key=lambda record: record.name)
    needed = {
        (record.name, pattern): bindings(broker.names, broker.streams.rules, record, pattern)
        for record in records
        for pattern in record.patterns
    }
    by_stream: dict[str, list[Binding]] = {}
    for binding in chain(*needed.values()):
        by_stream.setdefault(binding.stream, []).append(binding)
    samples: dict[Binding, _Sample] = {}
    for stream, consumers in by_stream.items():
        samples |= await _survey(broker, stream, consumers)
    rows = await ledger.read(lambda tx: tx.run("waiting_by_handler", now=tx.now)) if ledger else []
    counts = {row[:2]: row[2:] for row in rows}
    paused = await ledger.read(paused_agents) if ledger else {}
    found = []
    for key, own in needed.items():
        backlog = _sum_up(*key, [samples[binding] for binding in own], counts.get(key, (0, 0)))
        copies = await _plain_copies(broker, {binding: samples[binding] for binding in own})
        found.append(replace(backlog, waiting=backlog.waiting - copies, paused=key[0] in paused))
    return found


async def _plain_copies(broker: Broker, samples: dict[Binding, _Sample]) -> int:
    """Estimate how many waiting messages are copies of others that wait under their prefix."""
    waiting = {binding: sample.checkpoint.waiting for binding, sample in samples.items()}
    plain = [b for b in waiting if waiting[b] and b.plain and not b.plain.acknowledged]
    originals = 0
    for prefixed in (binding for binding in waiting if waiting[binding] and not binding.plain):
        stored = 0
        for binding in plain:
            wanted = broker.names.subject(prefixed.rule.name, binding.filter, v2=prefixed.v2)
            counts = await broker.jetstream.count_by_subject(prefixed.stream, wanted)
            stored += sum(counts.values())
        originals += min(stored, waiting[prefixed])
    return min(originals, sum(waiting[binding] for binding in plain))


def outbox_age(tx: Transaction) -> float:
    """For how long the oldest unsent message has been due."""
    return float(tx.now - (tx.value("oldest_unsent", now=tx.now) or tx.now))


def _sum_up(agent: str, pattern: str, samples: list[_Sample], counts: tuple[int, ...]) -> Backlog:
    urgent = max(samples, key=lambda s: ((s.age or 0) / s.retention, s.checkpoint.loss.at_most))
    ages = [sample.age for sample in samples if sample.age is not None]
    expires = urgent.retention < math.inf
    losses = [sample.checkpoint.loss for sample in samples]
    return Backlog(
        agent=agent,
        pattern=pattern,
        waiting=sum(sample.checkpoint.waiting for sample in samples),
        in_ledger=counts[0],
        postponed=counts[1],
        oldest_age=max(ages, default=None) if urgent.age is None else urgent.age,
        retention=(urgent if expires else samples[0]).retention,
        nearing=(urgent.age or 0) >= NEARING * urgent.retention,
        expired=sum(loss.at_most for loss in losses),
        expired_at_least=sum(loss.at_least for loss in losses),
        noticed=max(loss.noticed for loss in losses) or None,
    )


async def _survey(broker: Broker, stream: str, needed: Sequence[Binding]) -> dict[Binding, _Sample]:
    jetstream, first = broker.jetstream, needed[0]
    samples = {b: _Sample(_Checkpoint(0, 0, 0, 0), None, b.rule.retention) for b in needed}

    async def survey(before: _Checkpoints | None, _: float) -> _Checkpoints:
        info = await jetstream.stream_info(stream)
        if info is None:
            return before or _Checkpoints({})
        consumers = {consumer["name"]: consumer for consumer in await jetstream.consumers(stream)}
        for binding in needed:
            name = binding.consumer
            # A cluster leaves a consumer out of the list while it has no leader.
            consumer = consumers.get(name) or await jetstream.consumer_info(stream, name)
            earlier = before.consumers.get(name) if before else None
            samples[binding] = await _Position(jetstream, info, consumer, binding).measure(earlier)
        return _Checkpoints({binding.consumer: samples[binding].checkpoint for binding in needed})

    with contextlib.suppress(Refused):  # a user who may only read still gets the report
        name = f"plain.{slug(stream)}" if first.plain else first.rule.name
        subject = f"{broker.names.internal}registry.backlog.{name}"
        await broker.streams.registry.update(subject, _Checkpoints, survey)
    return samples


class _Position:
    """An agent's position in one stream. There is no consumer yet if the rule is new to it."""

    def __init__(
        self, jetstream: JetStream, stream: Json, consumer: Json | None, binding: Binding
    ) -> None:
        self._jetstream, self._consumer, self._binding = jetstream, consumer, binding
        self._stream, self._wanted, self._since = binding.stream, binding.filter, binding.since
        self._config, self._state = stream["config"], stream["state"]

    async def measure(self, before: _Checkpoint | None) -> _Sample:
        rule, retention = self._binding.rule, self._binding.rule.retention
        if self._binding.plain:
            retention = self._config["max_age"] / NANOSECONDS or math.inf
        consumer, last, now = self._consumer, self._state["last_seq"], time.time()
        if before and before.last > last:  # the stream was recreated
            before = _Checkpoint(0, 0, 0, 0, before.loss)
        if consumer:
            waiting = consumer["num_pending"] + consumer["num_ack_pending"]
            taken = consumer["delivered"]["consumer_seq"] - consumer["num_ack_pending"]
        else:
            waiting, taken = await self._stored(), 0
        oldest = await self._oldest(before.clear if before and not waiting else 0)
        loss = await self._loss(before, taken, waiting, now) if before else _Loss()
        if loss.noticed < now - max(rule.retention, DAY):
            loss = _Loss()
        if oldest is None:
            return _Sample(_Checkpoint(last, last, 0, taken, loss), None, retention)
        checkpoint = _Checkpoint(oldest.sequence - 1, last, max(waiting, 1), taken, loss)
        return _Sample(checkpoint, max(0.0, now - oldest.time), retention)

    async def _oldest(self, clear: int) -> Stored | None:
        """Ask the stream for the oldest waiting message, since a consumer's count lags briefly."""
        consumer, floors = self._consumer, [0]
        if consumer:
            kinds = ["ack_floor", "delivered"] if consumer["num_ack_pending"] else ["delivered"]
            floors = [consumer[kind]["stream_seq"] for kind in kinds]
        for floor in floors:
            if (after := max(floor, clear)) < self._state["last_seq"]:
                first = await self._jetstream.first(self._stream, self._wanted, after)
                if first and first.time >= (self._since or 0):
                    return first
        return None

    async def _loss(self, before: _Checkpoint, taken: int, waiting: int, now: float) -> _Loss:
        state, known = self._state, before.loss
        gone = state["first_seq"] - 1 if state["messages"] else state["last_seq"]
        if gone <= before.clear or self._config["retention"] != "limits":
            return known
        # The subjects of messages that arrived and expired between two surveys are unknown.
        # In a user's stream they are most likely other services' messages.
        plain = self._binding.plain
        unseen = 0 if plain and plain.stream else max(0, gone - before.last)
        at_most = min(gone - before.clear, before.waiting + unseen)
        at_least = before.waiting if gone >= before.last else min(before.waiting, 1)
        if taken > before.taken:
            still_stored = max(0, await self._stored() - waiting)
            taken_in_time = max(0, taken - before.taken - still_stored)
            at_most, at_least = at_most - taken_in_time, at_least - taken_in_time
        if at_most <= 0:
            return known
        return _Loss(known.at_least + max(0, min(at_least, at_most)), known.at_most + at_most, now)

    async def _stored(self) -> int:
        return sum((await self._jetstream.count_by_subject(self._stream, self._wanted)).values())
