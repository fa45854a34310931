"""The few JetStream API calls that Fiamme makes, with the retries that a cluster needs."""

import time
from base64 import b64decode
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec

from fiamme.protocols.errors import BrokerError
from fiamme.protocols.wire.headers import parse_time

from .connection import Connection

Json = dict[str, Any]

NANOSECONDS = 1_000_000_000
PATIENCE_SECONDS = 20.0  # a cluster takes up to about 10 s to elect a leader

NO_CONSUMER = 10014
NO_MESSAGE = 10037
STREAM_EXISTS = 10058
NO_STREAM = 10059
WRONG_SEQUENCE = (10071, 10164)
_TRANSIENT = (10008, 10009, 10118, 10119)  # no leader yet, or its servers are offline


class ApiError(BrokerError):
    def __init__(self, action: str, error: Json) -> None:
        super().__init__(f"the broker refused {action}: {error.get('description')}")
        self.code: int = error.get("err_code", 0)


class Stored(NamedTuple):
    sequence: int
    time: float
    subject: str
    headers: bytes
    body: bytes


class JetStream:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def call(self, action: str, request: Json | None = None, *absent: int) -> Json | None:
        """Returns None if the broker answers with one of the `absent` codes."""
        return (await self.call_many([(action, request)], *absent))[0]

    async def call_many(
        self, calls: Sequence[tuple[str, Json | None]], *absent: int
    ) -> list[Json | None]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        results: list[Json | None] = [None] * len(calls)
        waiting = list(enumerate(calls))
        while True:
            requests = [
                (f"$JS.API.{action}", None, msgspec.json.encode(request) if request else b"")
                for _, (action, request) in waiting
            ]
            again = []
            for entry, reply in zip(waiting, await self.connection.request(requests), strict=True):
                result = _decode(reply.body) if reply and reply.body else None
                error = (result or {}).get("error")
                if result is None or (error and error.get("err_code") in _TRANSIENT):
                    again.append(entry)
                elif not error:
                    results[entry[0]] = result
                elif error.get("err_code") not in absent:
                    raise ApiError(entry[1][0], error)
            if not again:
                return results
            if time.monotonic() > deadline:
                raise BrokerError(
                    f"JetStream did not answer {again[0][1][0]} in {PATIENCE_SECONDS:.0f} s; check "
                    "that the broker runs, that this account may use JetStream, and that a "
                    "cluster has a quorum"
                )
            waiting = again
            await self.connection.pause(0.2)

    async def stream_info(self, stream: str) -> Json | None:
        return await self.call(f"STREAM.INFO.{stream}", None, NO_STREAM)

    async def consumer_info(self, stream: str, consumer: str) -> Json | None:
        return await self.call(f"CONSUMER.INFO.{stream}.{consumer}", None, NO_STREAM, NO_CONSUMER)

    async def consumers(self, stream: str) -> list[Json]:
        found: list[Json] = []
        offset = 0
        while page := await self.call(f"CONSUMER.LIST.{stream}", {"offset": offset}, NO_STREAM):
            # A cluster gives only the name of a consumer that is electing its leader.
            listed, named = page.get("consumers") or [], page.get("missing") or []
            found += listed
            found += filter(None, [await self.consumer_info(stream, name) for name in named])
            offset += len(listed) + len(named)
            if offset >= page["total"] or not (listed or named):
                break
        return found

    async def messages(self, queries: Sequence[tuple[str, Json]]) -> list[Stored | None]:
        """Read from each stream's leader, because a direct get can be stale."""
        calls = [(f"STREAM.MSG.GET.{stream}", query) for stream, query in queries]
        return [
            _stored(result["message"]) if result else None
            for result in await self.call_many(calls, NO_STREAM, NO_MESSAGE)
        ]

    async def last(self, stream: str, subject: str) -> Stored | None:
        return (await self.messages([(stream, {"last_by_subj": subject})]))[0]

    async def first(self, stream: str, pattern: str, after: int = 0) -> Stored | None:
        return (await self.messages([(stream, {"seq": after + 1, "next_by_subj": pattern})]))[0]

    async def walk(self, stream: str, pattern: str, after: int = 0) -> AsyncIterator[Stored]:
        while message := await self.first(stream, pattern, after):
            yield message
            after = message.sequence


def _decode(body: bytes) -> Json:
    return msgspec.json.decode(body.decode(errors="replace"), type=Json)


def _stored(message: Json) -> Stored:
    return Stored(
        message["seq"],
        parse_time(message["time"]) or 0.0,
        message["subject"],
        b64decode(message.get("hdrs", "")),
        b64decode(message.get("data", "")),
    )
