"""Publishing to JetStream, and finding the original of each duplicate."""

import asyncio
import time
from collections.abc import Sequence

import msgspec

from fiamme.bus.telemetry.metrics import Metrics
from fiamme.protocols.errors import BrokerError, FiammeError, UsageError
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.fingerprints import fingerprint
from fiamme.protocols.wire.notices import DuplicateNotice
from fiamme.protocols.wire.outgoing import Outgoing, Receipt, duplicate_notice
from fiamme.protocols.wire.references import by_reference, reference_in

from .connection import Reply, Request, backoff
from .jetstream import PATIENCE_SECONDS, THROTTLED, ApiError, JetStream, Json, Stored, is_transient
from .names import Names
from .objects import Objects
from .streams import Streams

Result = Receipt | FiammeError | None
"""None if stored, the original's receipt if dropped as a duplicate, or an error if unconfirmed."""

_IN_FLIGHT = 10158
_UNPROVEN_TRIES = 5


class _Ack(msgspec.Struct):
    stream: str = ""
    seq: int = 0
    duplicate: bool = False
    error: Json | None = None


_decode_ack = msgspec.json.Decoder(_Ack).decode


class Publisher:
    def __init__(
        self, jetstream: JetStream, names: Names, streams: Streams, objects: Objects
    ) -> None:
        self._jetstream = jetstream
        self._connection = jetstream.connection
        self._names = names
        self._streams = streams
        self._objects = objects
        self._last_stored = 0.0
        self._adding_v2 = asyncio.Lock()
        self.metrics: Metrics | None = None

    async def send(self, batch: Sequence[Outgoing]) -> list[Result]:
        """Publish in order, retrying through a short outage."""
        started = time.monotonic()
        refused = {} if self._streams.rules.v2 else await self._add_v2(batch)
        results = await self._send(
            [m for n, m in enumerate(batch) if n not in refused] if refused else batch
        )
        for index, error in refused.items():
            results.insert(index, error)
        if self._streams.rules.plain:
            await self._send_copies(batch, results)
        if self.metrics:
            self._measure(self.metrics, batch, results, time.monotonic() - started)
        return results

    def _needs_v2(self, message: Outgoing) -> bool:
        """0.1.0 cannot read an object. Small bodies go the same way, to keep their order."""
        if self._objects.max_body:
            return not message.internal
        return headers.needs_v2(message.headers) if message.v2 is None else message.v2

    async def _add_v2(self, batch: Sequence[Outgoing]) -> dict[int, FiammeError]:
        """Set up the v2 subjects if a message needs them. On failure, gives an error for each."""
        needy = [index for index, message in enumerate(batch) if self._needs_v2(message)]
        try:
            if needy:
                async with self._adding_v2:
                    if not self._streams.rules.v2:
                        await self._streams.add_v2()
        except FiammeError as error:
            advice = (
                "a namespace's first message with a tenant, a delay or max_body updates its "
                "streams, so publish one with an agent's credentials"
            )
            return dict.fromkeys(needy, BrokerError(f"{error}; {advice}"))
        return {}

    @staticmethod
    def _measure(
        metrics: Metrics, batch: Sequence[Outgoing], results: list[Result], seconds: float
    ) -> None:
        users = [result for sent, result in zip(batch, results, strict=True) if not sent.internal]
        errors = [result for result in users if isinstance(result, FiammeError)]
        if errors:
            metrics.sent(len(errors), seconds, errors[0])
        if len(users) > len(errors):
            metrics.sent(len(users) - len(errors), seconds, None)

    async def _send(self, batch: Sequence[Outgoing]) -> list[Result]:
        results: list[Result] = []
        for index in self._objects.taken(batch):
            results += await self._send_inline(batch[len(results) : index])
            results.append(await self._send_by_reference(batch[index]))
        return results + await self._send_inline(batch[len(results) :])

    async def _send_by_reference(self, message: Outgoing) -> Result:
        rules = self._streams.rules
        rule = rules.for_subject(message.subject)
        if message.internal:  # an answer is read for as long as its task is kept
            rule = max((rules.default, *rules.subjects), key=lambda rule: rule.retention)
        try:
            reference = await self._objects.put(rule, message.body)
        except BrokerError as error:
            return error
        [result] = await self._send_inline([by_reference(message, reference)])
        if isinstance(result, Receipt | ApiError):  # after another error, it may have been stored
            await self._objects.discard(reference)
        return result

    async def _send_inline(self, batch: Sequence[Outgoing]) -> list[Result]:
        acks = await self._store(batch)
        results: list[Result] = [ack if isinstance(ack, FiammeError) else None for ack in acks]
        dropped = {
            index: ack
            for index, ack in enumerate(acks)
            if isinstance(ack, _Ack) and ack.duplicate and not batch[index].internal
        }
        if dropped:
            try:
                resolved = await self._resolve_duplicates(
                    [batch[i] for i in dropped], list(dropped.values())
                )
            except BrokerError as error:
                resolved = [error] * len(dropped)
            for index, result in zip(dropped, resolved, strict=True):
                results[index] = result
        return results

    async def _send_copies(self, batch: Sequence[Outgoing], results: list[Result]) -> None:
        """Repeat each newly stored message on its plain subject, for core subscribers."""
        namespace = self._names.namespace
        copies: dict[int, Request] = {
            index: (m.subject, headers.as_copy(m.headers, namespace, m.subject), m.body)
            for index, m in enumerate(batch)
            if results[index] is None and not m.internal and self._streams.route(m.subject).copied
            if len(m.headers) + len(m.body) <= self._connection.max_payload
        }
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while copies and not await self._connection.publish(list(copies.values())):
                if time.monotonic() > deadline:
                    raise BrokerError(
                        "the message is stored for agents, but the broker did not confirm its "
                        "plain copy; check the broker, since core subscribers may have missed it"
                    )
                await self._connection.pause(0.1)
        except BrokerError as error:
            for index in copies:
                results[index] = error

    async def _store(self, batch: Sequence[Outgoing]) -> list[_Ack | FiammeError]:
        connection, results = self._connection, self._oversized(batch)
        deadline = time.monotonic() + PATIENCE_SECONDS
        blocks = [message.headers for message in batch]
        unproven: dict[int, int] = {}
        at_once, throttles = len(batch), 0
        # On a plain subject, another service's reply can arrive before the stream's.
        accept = _is_from_broker if self._streams.rules.plain else None
        while waiting := [index for index in range(len(batch)) if index not in results][:at_once]:
            requests = [(self._address(batch[i]), blocks[i], batch[i].body) for i in waiting]
            throttled, known = 0, len(results)
            try:
                replies = await connection.request(requests, accept)
                for index, reply in zip(waiting, replies, strict=True):
                    ack = _read_ack(reply)
                    if ack is None:
                        continue
                    if ack.error and ack.error.get("err_code") == THROTTLED:
                        throttled += 1
                    elif ack.error:
                        subject = batch[index].subject
                        results[index] = ApiError(f"the message to {subject}", ack.error)
                    elif ack.seq:
                        results[index] = ack
                    else:
                        # A 2.10 cluster can use up an id without storing its message. The inbox
                        # knows messages by `ce-id`, so another dedup key is safe.
                        unproven[index] = unproven.get(index, 0) + 1
                        if unproven[index] % _UNPROVEN_TRIES == 0:
                            blocks[index] = _rekeyed(blocks[index], "unproven")
                now = time.monotonic()
                if len(results) > known:
                    self._last_stored = now
                if throttles or throttled:  # keep trying while the stream takes anyone's messages
                    deadline = max(deadline, self._last_stored + PATIENCE_SECONDS)
                if len(results) == known + len(waiting):
                    continue
                if now > deadline:
                    raise BrokerError(
                        f"the broker did not confirm the message in {PATIENCE_SECONDS:.0f} s, so "
                        "it may or may not be stored; publish it again, which is safe with a key"
                    )
                if throttled:
                    at_once, throttles = max(1, (len(waiting) - throttled) // 2), throttles + 1
                    await asyncio.sleep(backoff(throttles))
                    continue
                if any(reply and not reply.body for reply in replies):
                    await self._streams.repair()
                await connection.pause(0.1)
            except BrokerError as error:
                return [results.get(index, error) for index in range(len(batch))]
        return [results[index] for index in range(len(batch))]

    def _oversized(self, batch: Sequence[Outgoing]) -> dict[int, _Ack | FiammeError]:
        errors: dict[int, _Ack | FiammeError] = {}
        surely_fits = min(self._connection.max_payload, headers.MAX_HEADER_BYTES)
        for index, m in enumerate(batch):
            if len(m.headers) + len(m.body) <= surely_fits:
                continue
            try:
                self._objects.check_size(
                    m.subject, m.headers, m.body, answer=m.internal, inline=True
                )
            except UsageError as error:
                errors[index] = error
        return errors

    def _address(self, message: Outgoing) -> str:
        if message.internal:
            return self._names.internal + message.subject
        rule, address, _ = self._streams.route(message.subject)
        # A subject can become plain while a large message waits. Agents still hear its prefix.
        prefixed = address != message.subject or reference_in(message.headers)
        if prefixed and self._needs_v2(message):
            return self._names.subject(rule.name, message.subject, v2=True)
        return address

    async def _resolve_duplicates(self, batch: list[Outgoing], acks: list[_Ack]) -> list[Result]:
        """Report each true duplicate. Our own retry is not one, nor is the reuse of a freed key."""
        names = self._names
        copies = [headers.read(message.subject, message.headers) for message in batch]
        originals = await self._jetstream.messages([(ack.stream, {"seq": ack.seq}) for ack in acks])
        named = [copy.id for copy in copies if copy.id == copy.dedup_key or copy.named]
        queries = [{"last_by_subj": f"{names.internal}freed.{id}"} for id in named]
        found = await self._jetstream.messages([(names.control_stream, q) for q in queries])
        freed = dict(zip(named, found, strict=True))
        results: list[Result] = []
        notices = []
        for message, copy, stored, ack in zip(batch, copies, originals, acks, strict=True):
            original = _envelope_of(copy.subject, stored)
            release = freed.get(copy.id)
            if original and (original.id, original.time) == (copy.id, copy.time):
                results.append(None)
            elif release and (not stored or release.time >= stored.time):
                # A user's stream may have deleted the original. The inbox then decides.
                block = _rekeyed(message.headers, f"freed {ack.seq}")
                results += await self._send([msgspec.structs.replace(message, headers=block)])
            else:
                original = original or copy
                results.append(Receipt(original.id, original.session, True))
                notices.append(duplicate_notice(self._notice(original, copy)))
        for error in await self._store(notices):
            if isinstance(error, FiammeError):
                raise BrokerError(f"a duplicate was dropped but could not be reported: {error}")
        return results

    def _notice(self, original: Envelope, copy: Envelope) -> DuplicateNotice:
        return DuplicateNotice(
            id=original.id,
            session=original.session,
            subject=copy.subject,
            rule=self._streams.route(copy.subject).rule.name,
            source=copy.sender,
            time=copy.time,
            parent=copy.parent,
            parent_session=copy.session if copy.parent else None,
            reply=copy.reply,
            traceparent=copy.traceparent,
            original_traceparent=original.traceparent,
        )


def _read_ack(reply: Reply | None) -> _Ack | None:
    """Returns None if the publish should be retried."""
    try:
        ack = _decode_ack(reply.body) if reply else None
    except ValueError:
        return None
    if ack and ack.error:
        code = ack.error.get("err_code")
        retry = code == _IN_FLIGHT or (code != THROTTLED and is_transient(ack.error))
        return None if retry else ack
    return ack if ack and ack.stream else None


def _is_from_broker(reply: Reply) -> bool:
    if reply.no_responders:
        return True
    try:
        ack = _decode_ack(reply.body)
    except (ValueError, RecursionError):
        return False
    return "err_code" in ack.error if ack.error else bool(ack.stream and (ack.seq or ack.duplicate))


def _rekeyed(block: bytes, why: str) -> bytes:
    """Derive a new dedup key from the old one, so that racing publishers still agree."""
    return headers.with_dedup_key(block, fingerprint(headers.split(block)["nats-msg-id"], why))


def _envelope_of(subject: str, stored: Stored | None) -> Envelope | None:
    return headers.parse_block(subject, stored.headers) if stored else None
