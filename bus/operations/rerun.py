"""Finding a session's task again, and making the first message of a new session from it."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.search import stored_at
from fiamme.bus.ledger.ledger import Ledger
from fiamme.protocols.errors import InvalidPayload, UsageError
from fiamme.protocols.wire import fingerprints, foreign, headers
from fiamme.protocols.wire.envelope import CLIENT_SOURCE, Chain, Envelope
from fiamme.protocols.wire.references import reference_in


class Task(NamedTuple):
    envelope: Envelope
    body: bytes


async def find_task(broker: Broker, ledger: Ledger, session: str) -> Task:
    """The inbox keeps no bodies, so a finished task is read from its stream."""
    rows = await ledger.read(lambda tx: tx.run("session_task", session=session))
    if not rows:
        raise UsageError(
            f"this ledger has no record of the task of session {session[:12]}; it may still wait "
            "in the broker, be past its retention, or be in another ledger: see `fiamme trace`"
        )
    subject, source, position = rows[0]
    if source == "schedule":
        raise UsageError(
            f"session {session[:12]} is a schedule's tick, which was never published; "
            "`fiamme tick` runs one that was missed or cancelled"
        )
    for block, body in await ledger.read(lambda tx: tx.run("unfinished_task", session=session)):
        return Task(headers.read(subject, block), body)
    async for stream, stored in stored_at(broker, subject, position / 1e9):
        block, body = stored.headers, stored.body
        if not body and (reference := reference_in(block)):
            try:
                body = await broker.objects.get(reference)
            except InvalidPayload:
                continue
        envelope = headers.parse_block(subject, block)
        if envelope is None:
            envelope, _, body = foreign.stamp(
                subject, block, body, stream, stored.sequence, position
            )
        if envelope.id == session:
            return Task(envelope, body)
    raise UsageError(
        f"the broker no longer has the task of session {session[:12]}, which it keeps for its "
        "retention; publish the task yourself"
    )


def anew(task: Envelope) -> Envelope:
    """The key stays for searches, and the period for effects. They no longer make the id."""
    now = round(time.time(), 6)
    id = fingerprints.unique(now)
    return replace(
        task,
        id=id,
        session=id,
        dedup_key=id,
        time=now,
        chain=Chain(v=headers.CHAIN_VERSION, started=now, notice=task.chain.notice),
        source=CLIENT_SOURCE,
        period_ends=None,
        traceparent=None,
        tracestate=None,
        reply=None,
        due=None,
    )
