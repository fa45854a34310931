"""The records of rules and agents that processes share in the broker, by compare-and-set."""

import os
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from fiamme.protocols.errors import BrokerError

from .jetstream import PATIENCE_SECONDS, WRONG_SEQUENCE, ApiError, JetStream, is_transient
from .names import Names

T = TypeVar("T")


class AgentRecord(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    ledger_id: str
    ledger: str
    """Where that ledger was, for error messages."""
    patterns: tuple[str, ...]
    start: str = "all"
    since: float | None = None
    """With `start="new"`: its first launch, by the broker's clock."""
    launched: float = 0.0
    """Its first launch, by the broker's clock. 0 if it was registered by version 0.1.0."""
    history: bool = False
    """It said `start="all"`, so it also takes what a user's stream held before its launch."""
    added: tuple[tuple[str, float], ...] = ()
    """When it got each pattern that it did not have at its first launch."""


class Registry:
    def __init__(self, jetstream: JetStream, names: Names) -> None:
        self._jetstream = jetstream
        self._names = names

    async def get(self, subject: str, kind: type[T]) -> T | None:
        stored = await self._jetstream.last(self._names.registry_stream, subject)
        return _decode(subject, stored.body, kind) if stored else None

    async def agents(self) -> list[AgentRecord]:
        records = self._jetstream.walk(self._names.registry_stream, self._names.agents)
        found = [_decode(stored.subject, stored.body, AgentRecord) async for stored in records]
        return list({record.name: record for record in found}.values())

    async def now(self) -> float:
        """Read the broker's clock from a new record's timestamp. 2.9 offers no other way."""

        async def random_value(*_: object) -> str:
            return os.urandom(4).hex()

        subject = f"{self._names.internal}registry.clock"
        await self.update(subject, str, random_value)
        stored = await self._jetstream.last(self._names.registry_stream, subject)
        return stored.time if stored else time.time()

    async def created(self) -> str:
        """When the registry's stream was created. This changes if the broker loses its store."""
        info = await self._jetstream.stream_info(self._names.registry_stream)
        return str(info["created"]) if info else ""

    async def update(
        self, subject: str, kind: type[T], change: Callable[[T | None, float], Awaitable[T]]
    ) -> T:
        """`change` gets the record and when it was stored, and runs again after a lost race."""
        connection = self._jetstream.connection
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            stored = await self._jetstream.last(self._names.registry_stream, subject)
            current = _decode(subject, stored.body, kind) if stored else None
            wanted = await change(current, stored.time if stored else 0.0)
            if wanted == current:
                return wanted
            expected = stored.sequence if stored else 0
            block = f"NATS/1.0\r\nNats-Expected-Last-Subject-Sequence: {expected}\r\n\r\n".encode()
            [reply] = await connection.request([(subject, block, msgspec.json.encode(wanted))])
            if reply and reply.body:
                error = msgspec.json.decode(reply.body).get("error")
                if not error:
                    return wanted
                if error.get("err_code") not in WRONG_SEQUENCE and not is_transient(error):
                    raise ApiError(f"a write to {subject}", error)
            await connection.pause(0.05)
        raise BrokerError(f"could not write {subject}; check that the broker is healthy")


def _decode(subject: str, body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except ValueError as error:
        raise BrokerError(
            f"the record {subject} cannot be read ({error}); upgrade Fiamme, or purge that subject"
        ) from None
