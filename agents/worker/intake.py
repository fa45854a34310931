"""Pull, claim in the inbox, acknowledge: from one consumer of the broker to a queue."""

import asyncio
import contextlib
from functools import partial

from fiamme.agents.attempt.services import Services
from fiamme.bus.broker.bindings import Binding
from fiamme.bus.broker.consumer import Delivery, PullConsumer
from fiamme.bus.broker.downloads import Downloads
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.store import claims, ordering
from fiamme.bus.store.claims import InboundMessage, Subscription
from fiamme.bus.store.work import Claim
from fiamme.protocols.settings.rules import PlainRule
from fiamme.protocols.text import printable
from fiamme.protocols.wire import foreign, headers
from fiamme.protocols.wire.references import reference_in, with_reference

from .queue import HandlerQueue
from .scheduler import Scheduler


class Intake:
    def __init__(
        self, services: Services, scheduler: Scheduler, queue: HandlerQueue, binding: Binding
    ) -> None:
        self._services, self._scheduler, self._queue = services, scheduler, queue
        self._agent = queue.agent.spec
        self._pulled: list[Delivery] = []
        self.follow(binding)
        broker = services.broker
        self._prefix = (
            0 if binding.plain else len(broker.names.subject(binding.rule.name, "", v2=binding.v2))
        )
        self.consumer = PullConsumer(
            broker.jetstream,
            broker.streams,
            stream=binding.stream,
            consumer=binding.consumer,
            filter=binding.filter,
            credit=lambda: 0 if self._downloads.waiting else scheduler.broker_credit(queue),
            receive=self._receive,
            since=binding.since,
            description=binding.description,
        )
        self._downloads = Downloads(broker, self._claim_downloaded, self.consumer.pull)

    def close(self) -> None:
        self.consumer.close()
        self._queue.expect_from_broker(-self._downloads.close(), 0)

    def follow(self, binding: Binding) -> None:
        self.binding, rule = binding, binding.rule
        self._subscription = Subscription(self._agent.name, rule.name, rule.retention)

    def _is_skipped(self, delivery: Delivery, plain: PlainRule) -> bool:
        """Skip the copy of a message that is stored elsewhere, and traffic after the rule's end."""
        subject, block = delivery.subject.decode(errors="replace"), delivery.headers
        if block and headers.copy_mark(self._services.settings.namespace, subject) in block:
            return True
        if plain.until and not plain.work_queue and delivery.position()[1] / 1e9 > plain.until:
            return headers.parse_block(subject, block) is None  # or else a late publisher's
        return False

    def _receive(self, delivery: Delivery) -> None:
        if self.binding.plain and self._is_skipped(delivery, self.binding.plain):
            self.consumer.acknowledge([delivery.ack])
            return
        if self._downloads.waiting or (not delivery.body and reference_in(delivery.headers)):
            self._queue.expect_from_broker(1, 0)
            self._downloads.add(delivery)
            return
        if not self._pulled:
            asyncio.get_running_loop().call_soon(self._claim)
        self._pulled.append(delivery)
        self._queue.expect_from_broker(1, len(delivery.body))

    def _claim(self) -> None:
        deliveries, self._pulled = self._pulled, []
        self._submit(deliveries)

    async def _claim_downloaded(self, delivery: Delivery) -> None:
        """A body that does not fit in memory yet waits in the ledger, for any replica."""
        self._queue.backlog |= self._queue.is_full
        self._queue.expect_from_broker(0, len(delivery.body))
        await asyncio.wait([self._submit([delivery])])

    def _submit(self, deliveries: list[Delivery]) -> asyncio.Future[list[Claim]]:
        messages = [self._read(delivery) for delivery in deliveries]
        # The handler need not wait for the disk. The acknowledgement does.
        receive = ordering.receive if self._queue.ordered else claims.receive
        claimed = self._services.ledger.submit(receive, messages, provisional=True)
        claimed.add_done_callback(partial(self._hand_over, deliveries))
        return claimed

    def _read(self, delivery: Delivery) -> InboundMessage:
        settings, agent, queue = self._services.settings, self._agent, self._queue
        subject = printable(
            delivery.subject[self._prefix :].decode(errors="backslashreplace"), 20_000
        )
        sequence, position = delivery.position()
        block, body = delivery.headers, delivery.body
        envelope = headers.parse_block(subject, block)
        subscription, plain = self._subscription, self.binding.plain
        missing = None if body else reference_in(block)
        if envelope is None:
            stream = self.consumer.stream
            relayed = foreign.relayed(subject, block, body, position) if plain else None
            stamped = relayed or foreign.stamp(subject, block, body, stream, sequence, position)
            envelope, block, body = stamped
            block = with_reference(block, missing) if missing else block
        if plain:
            rule = self._services.broker.streams.rules.for_subject(subject)
            subscription = Subscription(agent.name, rule.name, rule.retention)
        handler = agent.handler_for(subject) or queue.handler
        # A message for a more specific handler waits in the ledger, where the poller finds it.
        wanted = handler is queue.handler and self._scheduler.accepting and queue.take_broker_turn()
        inbound = InboundMessage(
            subscription, handler.pattern, envelope, block, body, position, wanted
        )
        if handler.serial and not missing:
            try:
                payload = handler.decode(body, envelope.content_type)
                key = handler.serial_key(agent.name, payload, envelope.tenant)
            except Exception:
                key = None  # the attempt meets the same error, and reports it
            inbound.serial = None if key in envelope.chain.holds else key
        if handler.priority and not missing:
            with contextlib.suppress(Exception):  # the attempt reports it
                inbound.head_start = handler.head_start(handler.decode(body, envelope.content_type))
        if rate := settings.rate_limit(subject):
            inbound.rate = rate
            inbound.observing = settings.loop_limits(agent.name, subject).mode == "observe"
        return inbound

    def _hand_over(self, deliveries: list[Delivery], claimed: asyncio.Future[list[Claim]]) -> None:
        self._queue.expect_from_broker(
            -len(deliveries), -sum([len(each.body) for each in deliveries])
        )
        if error := claimed.exception():
            if self._scheduler.accepting:  # they are not acknowledged, so they will come again
                self._scheduler.fail(error)
            return
        self._services.failpoint(Failpoint.CLAIM)
        acks = [delivery.ack for delivery in deliveries]
        self._services.ledger.synced().add_done_callback(partial(self._acknowledge, acks))
        self._scheduler.add(self._queue, claimed.result())

    def _acknowledge(self, acks: list[bytes], synced: asyncio.Future[None]) -> None:
        if not synced.exception():
            self.consumer.acknowledge(acks)
            if self._services.on_failpoint:
                self._services.broker.connection.flush()
                self._services.failpoint(Failpoint.ACK)
