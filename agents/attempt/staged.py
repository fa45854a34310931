"""What a handler stages. All of it takes effect with the commit, or none of it does."""

import time
from functools import partial

import msgspec
from msgspec.structs import replace
from opentelemetry.trace import Span

from fiamme.bus.ledger.user_sql import Statement
from fiamme.bus.telemetry.tracing import end_send
from fiamme.protocols.loops.trail import LAST_BRANCH, ONLY_BRANCH, branches_for
from fiamme.protocols.wire import fingerprints, identity
from fiamme.protocols.wire.envelope import AGENT_SOURCE, Envelope
from fiamme.protocols.wire.headers import MAX_HEADER_BYTES
from fiamme.protocols.wire.outgoing import Outgoing

from .loop_guard import LoopGuard
from .services import Services

PACED_SECONDS = 1.0
"""A message that is delayed this long is polling, so the loop-breaker ignores its content."""


class StagedMessage(msgspec.Struct, gc=False):
    subject: str
    body: bytes
    content_type: str
    key: str | None
    delay: float
    progress: str | bool | None


class Staged:
    ending: str | None = None
    """The reason that was given to `ctx.end_session`."""

    # Each object that lives until the commit costs garbage collections, so lists are made late.
    signals: list[Outgoing] | tuple[()] = ()
    statements: list[Statement] | tuple[()] = ()
    _paced = False

    def __init__(self, agent: str, services: Services, guard: LoopGuard, span: Span | None) -> None:
        self._agent, self._services, self._guard, self._span = agent, services, guard, span
        self._messages: list[StagedMessage] = []

    def add_signal(self, message: Outgoing) -> None:
        self.signals = self.signals or []
        self.signals.append(message)

    def add_statement(self, statement: Statement) -> None:
        self.statements = self.statements or []
        self.statements.append(statement)

    def child_envelope(self, branch: int | None = None) -> Envelope:
        return self._guard.child_envelope(branch, ends=self.ending is not None)

    def mark_paced(self) -> None:
        """The handler has slept, so what it publishes is polling."""
        self._paced = True

    def add(self, message: StagedMessage) -> None:
        broker = self._services.broker
        if len(message.body) + MAX_HEADER_BYTES > broker.connection.max_payload:
            # If it is too large, raise that now, while the handler can still react.
            envelope = self._envelope(self.child_envelope(LAST_BRANCH), message, 0, time.time())
            self._services.tracing.send(envelope, message.body, self._span)
            broker.prepare(envelope, message.body)
        self._messages.append(message)

    def outbox_rows(self) -> tuple[list[Outgoing], str | None]:
        """The messages with their envelopes, and the inbox's JSON list of what was sent."""
        if not self._messages:
            return [], None
        services, parent, now = self._services, self.child_envelope(ONLY_BRANCH), time.time()
        branches = branches_for([staged.subject for staged in self._messages])
        rows, sent = [], []
        for position, staged in enumerate(self._messages):
            envelope = self._envelope(parent, staged, position, now)
            if branches[position] != ONLY_BRANCH:
                envelope.chain = replace(envelope.chain, branch=branches[position])
            # Only an ended span is exported, so an attempt that does not commit leaves none.
            span = services.tracing.send(envelope, staged.body, self._span)
            row = services.broker.prepare(envelope, staged.body)
            row.agent, row.delay = self._agent, staged.delay
            if span:
                row.on_sent = partial(end_send, span)
            rows.append(row)
            sent.append((envelope.id, staged.subject))
        return rows, msgspec.json.encode(sent).decode()

    def clear(self) -> None:
        self._messages.clear()

    def _envelope(
        self, parent: Envelope, staged: StagedMessage, position: int, now: float
    ) -> Envelope:
        if staged.key:
            id = fingerprints.for_tenant(
                parent.tenant, fingerprints.of_key(staged.subject, staged.key)
            )
        else:
            id = fingerprints.of_published(parent.id, parent.time, self._agent, position)
        due = round(now + staged.delay, 6)
        envelope = identity.descendant(parent, id, staged.subject, staged.content_type, due)
        envelope.source, envelope.key = AGENT_SOURCE + self._agent, staged.key
        if self._paced or staged.delay or staged.progress is not None:
            envelope.chain = replace(
                parent.chain,
                paced=self._paced or staged.delay >= PACED_SECONDS,
                progress=parent.chain.progress or staged.progress,
            )
        return envelope
