"""Pull, claim in the inbox, acknowledge: from one consumer of the broker to a lane."""

import asyncio
from functools import partial

from fiamme.bus.broker.consumer import Delivery, PullConsumer
from fiamme.bus.store import claims
from fiamme.bus.store.claims import Arrival, Source
from fiamme.bus.store.work import Claim
from fiamme.protocols.settings.rules import Rule
from fiamme.protocols.text import printable
from fiamme.protocols.wire import foreign, headers

from .queue import Lane


class Intake:
    def __init__(self, lane: Lane, rule: Rule) -> None:
        self._lane, self._runtime = lane, lane.runtime
        self._agent = lane.member.agent
        self._pulled: list[Delivery] = []
        self.follow(rule)
        broker, pattern = self._runtime.broker, lane.handler.pattern
        self._prefix = len(broker.names.subject(rule.name, ""))
        self.feed = PullConsumer(
            broker.jetstream,
            broker.streams,
            stream=broker.names.stream(rule.name),
            consumer=broker.names.consumer(self._agent.name, pattern),
            filter=broker.names.subject(rule.name, pattern),
            credit=lambda: 0 if lane.backlog else lane.room(),
            receive=self._receive,
            since=lane.member.since,
        )

    def follow(self, rule: Rule) -> None:
        self._source = Source(self._agent.name, rule.name, rule.retention)

    def _receive(self, delivery: Delivery) -> None:
        if not self._pulled:
            asyncio.get_running_loop().call_soon(self._claim)
        self._pulled.append(delivery)
        self._lane.incoming += 1
        self._lane.size += len(delivery.body)

    def _claim(self) -> None:
        deliveries, self._pulled = self._pulled, []
        arrivals = [self._read(delivery) for delivery in deliveries]
        # The handler need not wait for the disk. The acknowledgement does.
        claimed = self._runtime.ledger.submit(claims.claim, arrivals, provisional=True)
        claimed.add_done_callback(partial(self._hand_over, deliveries))

    def _read(self, delivery: Delivery) -> Arrival:
        settings, agent, lane = self._runtime.settings, self._agent, self._lane
        subject = printable(
            delivery.subject[self._prefix :].decode(errors="backslashreplace"), 20_000
        )
        sequence, position = delivery.position()
        block, body = delivery.headers, delivery.body
        envelope = headers.parse_block(subject, block)
        if envelope is None:
            stream = self.feed.stream
            envelope, block, body = foreign.stamp(subject, block, body, stream, sequence, position)
        handler = agent._handler_for(subject) or lane.handler
        # One for a more specific handler waits in the ledger, for that handler's lane.
        wanted = handler is lane.handler and not lane.backlog and self._runtime.accepting
        arrival = Arrival(self._source, handler.pattern, envelope, block, body, position, wanted)
        if handler.serial:
            try:
                key = handler.serial_key(agent.name, handler.decode(body, envelope.content_type))
            except Exception:
                key = None  # the same failure is met, and reported, when it is handled
            arrival.serial = None if key in envelope.chain.holds else key
        if rate := settings.rate_limit(subject):
            arrival.rate = rate
            arrival.observing = settings.loop_limits(agent.name, subject).mode == "observe"
        return arrival

    def _hand_over(self, deliveries: list[Delivery], claimed: asyncio.Future[list[Claim]]) -> None:
        runtime, lane = self._runtime, self._lane
        lane.incoming -= len(deliveries)
        lane.size -= sum([len(delivery.body) for delivery in deliveries])
        if error := claimed.exception():
            if runtime.accepting:  # not acknowledged, so the broker will deliver them again
                runtime.fail(error)
            return
        runtime.reach("claim")
        acks = [delivery.ack for delivery in deliveries]
        runtime.ledger.synced().add_done_callback(partial(self._acknowledge, acks))
        for claim in claimed.result():
            lane.admit(claim)
        lane.advance()

    def _acknowledge(self, acks: list[bytes], synced: asyncio.Future[None]) -> None:
        if not synced.exception():
            self.feed.acknowledge(acks)
            if self._runtime.options.boundary:
                self._runtime.broker.connection.flush()
                self._runtime.reach("ack")
