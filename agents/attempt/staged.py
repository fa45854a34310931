"""The messages that a handler publishes. They get their envelopes when it commits."""

import time
from functools import partial

import msgspec
from msgspec.structs import replace

from fiamme.agents.errors import Duration
from fiamme.bus.telemetry.tracing import end_send
from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.codec.canonical import canonical
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.loops.trail import LAST_BRANCH, ONLY_BRANCH, branches_for
from fiamme.protocols.wire import fingerprints, identity
from fiamme.protocols.wire.envelope import AGENT_SOURCE, Envelope, check_key
from fiamme.protocols.wire.headers import MAX_HEADER_BYTES
from fiamme.protocols.wire.outgoing import Outgoing

from .attempt import Handling

PACED_SECONDS = 1.0
"""A message delayed this long is polling: the loop-breaker leaves its content alone."""


class Child(msgspec.Struct):
    subject: str
    body: bytes
    content_type: str
    key: str | None
    delay: float
    progress: str | bool | None


def stage(
    handling: Handling,
    subject: str,
    payload: object,
    key: object,
    delay: Duration | None,
    progress: object,
) -> None:
    handling.check_can_stage("ctx.publish")
    broker = handling.runtime.broker
    broker.streams.route(subject)
    body, content_type = encode_payload(payload)
    if progress is not None and not isinstance(progress, bool):
        progress = fingerprints.fingerprint(canonical(*encode_payload(progress)))[:16]
    seconds = 0.0 if delay is None else parse_duration(delay, "delay")
    child = Child(subject, body, content_type, check_key(key), seconds, progress)
    if len(body) + MAX_HEADER_BYTES > broker.connection.max_payload:
        # It may be too large: say so here, where the handler can do something about it.
        legacy = handling.course.legacy(LAST_BRANCH)
        envelope = _envelope(handling, legacy, child, 0, time.time())
        handling.runtime.tracing.send(envelope, body, handling.span)
        broker.prepare(envelope, body)
    handling.children.append(child)


def seal(handling: Handling) -> tuple[list[Outgoing], str | None]:
    """The outbox rows, and the inbox's note of what was sent."""
    if not handling.children:
        return [], None
    runtime, legacy, now = handling.runtime, handling.course.legacy(ONLY_BRANCH), time.time()
    branches = branches_for([child.subject for child in handling.children])
    messages, sent = [], []
    for position, child in enumerate(handling.children):
        envelope = _envelope(handling, legacy, child, position, now)
        if branches[position] != ONLY_BRANCH:
            envelope.chain = replace(envelope.chain, branch=branches[position])
        # A span that is never ended is never exported, so one that does not commit leaves none.
        span = runtime.tracing.send(envelope, child.body, handling.span)
        message = runtime.broker.prepare(envelope, child.body)
        message.agent, message.delay = handling.claim.agent, child.delay
        if span:
            message.on_sent = partial(end_send, span)
        messages.append(message)
        sent.append((envelope.id, child.subject))
    return messages, msgspec.json.encode(sent).decode()


def _envelope(
    handling: Handling, legacy: Envelope, child: Child, position: int, now: float
) -> Envelope:
    agent = handling.claim.agent
    if child.key:
        id = fingerprints.of_key(child.subject, child.key)
    else:
        id = fingerprints.of_descendant(legacy.id, legacy.time, "publish", agent, str(position))
    due = round(now + child.delay, 6)
    envelope = identity.descendant(legacy, id, child.subject, child.content_type, due)
    envelope.source, envelope.key = AGENT_SOURCE + agent, child.key
    if child.delay or child.progress is not None:
        envelope.chain = replace(
            legacy.chain,
            paced=child.delay >= PACED_SECONDS,
            progress=legacy.chain.progress or child.progress,
        )
    return envelope
