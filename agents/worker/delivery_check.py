"""Checking that the broker still has each call, and that calls and delayed messages are heard."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from functools import cache, partial
from itertools import product

from fiamme.agents.attempt.services import Services
from fiamme.agents.attempt.waits import Wait
from fiamme.agents.spec import AgentSpec
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import orphans, sessions, stalls
from fiamme.bus.store.stalls import Stall
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.subjects import matches
from fiamme.protocols.text import printable
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.outgoing import Outgoing
from fiamme.protocols.wire.verdicts import blocking_verdict

log = logging.getLogger("fiamme")

CHECK_SECONDS = 2.0
UNHEARD_SECONDS = 60.0


class DeliveryCheck:
    def __init__(self, services: Services, agents: list[AgentSpec]) -> None:
        self._services, self._agents = services, agents
        self._broker, self._ledger = services.broker, services.ledger
        self._former: set[tuple[str, str]] | None = None
        """Patterns that these agents used to have, whose consumers are yet to be looked at."""
        self._warned: set[str] = set()

    async def run(self) -> None:
        self._broker.connection.on_reconnect.add(self._send_all_again)
        try:
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                with contextlib.suppress(FiammeError):  # other tasks log an outage
                    await self.check(waited=CHECK_SECONDS / 4)
        finally:
            self._broker.connection.on_reconnect.discard(self._send_all_again)

    async def check(self, waited: float = 0.0) -> None:
        before = time.monotonic() - waited
        waits = [wait for wait in self._services.waits if wait.is_sent and wait.since <= before]
        await self._check_streams(waits)
        await self._check_former_patterns()
        await self._check_subscribers(waits)

    def note_due(self, tx: Transaction, messages: list[Outgoing]) -> None:
        """Expect a subscriber for each delayed message among these, which are about to be sent."""
        for message in messages:
            subject = message.subject
            if message.internal or any(agent.handler_for(subject) for agent in self._agents):
                continue
            if self._broker.streams.rules.plain_for(subject):
                continue  # other services may subscribe to it
            envelope = headers.read(subject, message.headers)
            if envelope.chain.paced:
                reason = f"a delayed message is due, but no agent subscribes to {subject}"
                _expect_subscriber(tx, envelope, envelope.sender, reason)

    def _send_all_again(self) -> None:
        """A restarted broker may have lost its latest writes. If not, it drops the copies."""
        for wait in self._services.waits:
            if wait.is_sent:
                wait.send_again(False)

    async def _check_streams(self, waits: list[Wait]) -> None:
        """A call is lost if its stream was deleted or purged, or if its retention has passed."""
        by_stream: dict[str, list[Wait]] = defaultdict(list)
        for wait in waits:
            if not self._broker.streams.rules.plain_for(wait.subject):
                rule = self._broker.streams.route(wait.subject)[0]
                by_stream[self._broker.names.stream(rule.name)].append(wait)
        for stream, calls in by_stream.items():
            info = await self._broker.jetstream.stream_info(stream)
            created, state = (info["created"], info["state"]) if info else ("", {})
            first, last = state.get("first_seq") or 1, state.get("last_seq", 0)
            for wait in calls:
                wait.stream = was, sequence = wait.stream or (created, last)
                if was != created or not first <= sequence <= last:
                    wait.send_again(True)

    async def _check_subscribers(self, waits: list[Wait]) -> None:
        reported = await self._ledger.read(stalls.unheard_subjects)
        if not (waits or reported):
            return
        patterns = {pattern for _, pattern in await self._ledger.read(orphans.patterns_served)}
        for record in await self._broker.streams.registry.agents():
            patterns.update(record.patterns)
        is_heard = cache(lambda subject: any(matches(pattern, subject) for pattern in patterns))
        writes = [partial(stalls.end_unheard, subject=s) for s in reported if is_heard(s)]
        for wait in waits:
            if is_heard(wait.subject):
                wait.is_unheard = False
            elif wait.is_open and not wait.is_unheard:
                wait.is_unheard = True
                left = UNHEARD_SECONDS - min(time.monotonic() - wait.since, CHECK_SECONDS)
                writes.append(partial(stalls.expect, stall=wait.unheard, after=left))
                if wait.subject not in self._warned:
                    self._warned.add(wait.subject)
                    log.warning("%s", wait.unheard.reason)
        await asyncio.gather(*map(self._ledger.write, writes))

    async def _check_former_patterns(self) -> None:
        """Messages may wait in the broker for a handler that a deploy has removed."""
        if self._former is None:
            known = await self._ledger.read(partial(orphans.patterns_served, live=False))
            ours = {agent.name: agent.handlers for agent in self._agents}
            self._former = {(a, p) for a, p in known if a in ours and p not in ours[a]}
        if self._former:
            for agent, pattern in self._former - await self._ledger.read(orphans.patterns_served):
                await self._check_consumers(agent, pattern)
                self._former.discard((agent, pattern))

    async def _check_consumers(self, agent: str, pattern: str) -> None:
        names, jetstream = self._broker.names, self._broker.jetstream
        rules = self._broker.streams.rules
        for rule, v2 in product(rules.holding(pattern), rules.variants()):
            stream, prefix = names.stream(rule.name), names.subject(rule.name, "", v2=v2)
            info = await jetstream.consumer_info(stream, names.consumer(agent, pattern, v2=v2))
            taken = info["ack_floor"]["stream_seq"] if info else 0
            if info and (first := await jetstream.first(stream, prefix + pattern, taken)):
                subject = printable(first.subject.removeprefix(prefix))
                if envelope := headers.parse_block(subject, first.headers):
                    reason = f"messages on {subject} wait for a handler that a deploy has removed"
                    await self._ledger.write(
                        partial(_expect_subscriber, envelope=envelope, agent=agent, reason=reason)
                    )


def _expect_subscriber(tx: Transaction, envelope: Envelope, agent: str, reason: str) -> None:
    verdict = blocking_verdict(sessions.verdicts_on(tx, [envelope.session]), envelope)
    if not (verdict and verdict.final):
        stall = Stall(
            cause="unheard_message",
            agent=agent,
            item=envelope.subject,
            topic=envelope.subject,
            reason=f"{reason}; run an agent that handles the subject before its retention passes",
            session=envelope.session,
            subject=envelope.subject,
            headers=headers.render(envelope),
        )
        stalls.expect(tx, stall, UNHEARD_SECONDS)
