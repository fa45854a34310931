"""What waits for each agent in the broker, and what expired there before the agent took it.

The broker keeps no record of what expired, and moves a consumer past it. So each survey saves
a checkpoint in the registry, and the next survey compares the stream with it.
"""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.client import Refused
from fiamme.bus.broker.jetstream import NO_STREAM, JetStream, Json, Stored
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.settings.rules import Rule
from fiamme.protocols.subjects import overlaps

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
    """Taken from the broker and waiting in this ledger, where nothing expires."""
    oldest_age: float | None
    retention: float
    nearing: bool
    expired: int
    """An upper bound on what expired unhandled. Reported for one retention, and at least a day."""
    expired_at_least: int
    noticed: float | None
    """When the latest loss was noticed."""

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
            lines.append(
                f"{self.waiting} message(s) {where} wait for {self.agent}, and the oldest expires "
                f"in {left} (retention {retention}); run the agent, add replicas or raise retention"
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


class _Subscription(NamedTuple):
    record: AgentRecord
    pattern: str


class _Sample(NamedTuple):
    checkpoint: _Checkpoint
    age: float | None
    retention: float


async def backlogs(broker: Broker, ledger: Ledger | None) -> list[Backlog]:
    """One for each pattern of every agent that the broker knows, whichever ledger it uses."""
    records = sorted(await broker.streams.registry.agents(), key=lambda record: record.name)
    subs = [_Subscription(record, pattern) for record in records for pattern in record.patterns]
    samples: dict[_Subscription, list[_Sample]] = {sub: [] for sub in subs}
    for rule in broker.streams.rules.all():
        served = [sub for sub in subs if overlaps(rule.pattern or ">", sub.pattern)]
        for sub, sample in (await _survey(broker, rule, served)).items():
            samples[sub].append(sample)
    rows = await ledger.read(lambda tx: tx.run("ready_by_handler")) if ledger else []
    ready = {(agent, handler): count for agent, handler, count in rows}
    return [
        _sum_up(sub, found, ready.get((sub.record.name, sub.pattern), 0))
        for sub, found in samples.items()
    ]


def outbox_age(tx: Transaction) -> float:
    """For how long the oldest unsent message has been due."""
    return float(tx.now - (tx.value("oldest_unsent", now=tx.now) or tx.now))


def _sum_up(sub: _Subscription, samples: list[_Sample], in_ledger: int) -> Backlog:
    urgent = max(samples, key=lambda s: ((s.age or 0) / s.retention, s.checkpoint.loss.at_most))
    losses = [sample.checkpoint.loss for sample in samples]
    return Backlog(
        agent=sub.record.name,
        pattern=sub.pattern,
        waiting=sum(sample.checkpoint.waiting for sample in samples),
        in_ledger=in_ledger,
        oldest_age=urgent.age,
        retention=urgent.retention,
        nearing=(urgent.age or 0) >= NEARING * urgent.retention,
        expired=sum(loss.at_most for loss in losses),
        expired_at_least=sum(loss.at_least for loss in losses),
        noticed=max(loss.noticed for loss in losses) or None,
    )


async def _survey(
    broker: Broker, rule: Rule, subs: Sequence[_Subscription]
) -> dict[_Subscription, _Sample]:
    names, jetstream = broker.names, broker.jetstream
    stream = names.stream(rule.name)
    samples = {sub: _Sample(_Checkpoint(0, 0, 0, 0), None, rule.retention) for sub in subs}

    async def survey(before: _Checkpoints | None, _: float) -> _Checkpoints:
        info = await jetstream.stream_info(stream)
        if info is None:
            return before or _Checkpoints({})
        consumers = {consumer["name"]: consumer for consumer in await jetstream.consumers(stream)}
        checkpoints = {}
        for sub in subs:
            name = names.consumer(sub.record.name, sub.pattern)
            wanted = names.subject(rule.name, sub.pattern)
            # A cluster leaves a consumer out of the list while it has no leader.
            consumer = consumers.get(name) or await jetstream.consumer_info(stream, name)
            position = _Position(jetstream, info, consumer, wanted, sub.record.since)
            samples[sub] = await position.measure(
                before.consumers.get(name) if before else None, rule
            )
            checkpoints[name] = samples[sub].checkpoint
        return _Checkpoints(checkpoints)

    if subs:
        with contextlib.suppress(Refused):  # a user who may only read still gets the report
            subject = f"{names.internal}registry.backlog.{rule.name}"
            await broker.streams.registry.update(subject, _Checkpoints, survey)
    return samples


class _Position:
    """An agent's position in one stream. There is no consumer yet if the rule is new to it."""

    def __init__(
        self,
        jetstream: JetStream,
        stream: Json,
        consumer: Json | None,
        wanted: str,
        since: float | None,
    ) -> None:
        self._jetstream, self._consumer, self._wanted = jetstream, consumer, wanted
        self._stream, self._state, self._since = stream["config"]["name"], stream["state"], since

    async def measure(self, before: _Checkpoint | None, rule: Rule) -> _Sample:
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
            return _Sample(_Checkpoint(last, last, 0, taken, loss), None, rule.retention)
        checkpoint = _Checkpoint(oldest.sequence - 1, last, max(waiting, 1), taken, loss)
        return _Sample(checkpoint, max(0.0, now - oldest.time), rule.retention)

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
        if gone <= before.clear:
            return known
        # The subjects of messages that arrived and expired between two surveys are unknown.
        unseen = max(0, gone - before.last)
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
        return sum((await count_by_subject(self._jetstream, self._stream, self._wanted)).values())


async def count_by_subject(jetstream: JetStream, stream: str, pattern: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    while True:
        request = {"subjects_filter": pattern, "offset": len(counts)}
        page = await jetstream.call(f"STREAM.INFO.{stream}", request, NO_STREAM)
        found = len(counts)
        counts |= (page and page["state"].get("subjects")) or {}
        if not page or len(counts) == found or len(counts) >= page.get("total", 0):
            return counts
