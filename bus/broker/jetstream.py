"""The few JetStream API calls that Fiamme makes, with the retries that a cluster needs."""

import contextlib
import re
import time
from base64 import b64decode
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from fiamme.protocols.errors import BrokerError
from fiamme.protocols.wire.headers import parse_time

from .client import Refused
from .connection import Connection, Reply

Json = dict[str, Any]

NANOSECONDS = 1_000_000_000
PATIENCE_SECONDS = 20.0  # a cluster takes up to about 10 s to elect a leader
LEAF_SECONDS = 1.5  # a leaf node that has just started needs a moment to reach its hub

NO_CONSUMER = 10014
TOO_MANY_CONSUMERS = 10026
NO_MESSAGE = 10037
STREAM_EXISTS = 10058
NO_STREAM = 10059
WRONG_SEQUENCE = (10071, 10164)
SUBJECTS_OVERLAP = 10065
FILTER_OUTSIDE_STREAM = 10093
WORK_QUEUE_NEEDS_ALL = 10101
TOO_MANY_PENDING = 10121
THROTTLED = 10167
_TRANSIENT = (10008, 10009, 10118, 10119)  # no leader yet, or its servers are offline

_NO_JETSTREAM = "enable JetStream for the account, or set [broker] domain to one that has it"
_NO_STORAGE = "lower [broker] max_bytes or retention, or raise the JetStream storage limit"
_CURES = {
    10002: _NO_STORAGE,
    10005: "lower [broker] replicas or max_bytes, or add servers with free storage",
    10023: _NO_STORAGE,
    TOO_MANY_CONSUMERS: "raise max_consumers, or remove unused ones; see `fiamme ledger retire`",
    10027: "raise the account's max_streams, or use fewer [subjects] rules: each has a stream",
    10039: _NO_JETSTREAM,
    10047: _NO_STORAGE,
    10054: "raise the stream's max_msg_size, or send less",
    SUBJECTS_OVERLAP: "choose another namespace, since an existing stream has these subjects",
    10074: "set [broker] replicas = 1, since the broker is not a cluster",
    10076: _NO_JETSTREAM,
    10077: "raise [broker] max_bytes or the stream's own limit, or shorten retention",
    10100: "a work queue gives each subject to one handler, so narrow the agents' patterns, "
    "and remove unused consumers with `fiamme ledger retire`",
    10113: 'the account needs a size for every stream, so set [broker] max_bytes = "1GB" or less',
    10120: "set [broker] replicas to a number that the account has limits for",
    10122: "lower [broker] max_bytes to the account's limit for one stream",
}


class ApiError(BrokerError):
    def __init__(self, action: str, error: Json) -> None:
        self.code: int = error.get("err_code", 0)
        self.description: str = error.get("description", "")
        cure = _CURES.get(self.code, "check the settings against the broker's limits")
        if window := re.search(r"duplicates window .* limit of (\S+)", self.description):
            cure = f'set dedup_window = "{window[1]}" or less, in [defaults] and in every rule'
        super().__init__(f"the broker refused {action}: {self.description}; {cure}")


class Stored(NamedTuple):
    sequence: int
    time: float
    subject: str
    headers: bytes
    body: bytes
    nanoseconds: int
    """`time` exactly, as a delivery has it."""


class JetStream:
    def __init__(self, connection: Connection, domain: str | None) -> None:
        self.connection = connection
        self.prefix = f"$JS.{domain}.API." if domain else "$JS.API."
        self._domain = domain
        self._has_answered = False
        self._readable: set[str] = set()
        connection.on_reconnect.add(self._readable.clear)

    async def call(self, action: str, request: Json | None = None, *absent: int) -> Json | None:
        """Returns None if the broker answers with one of the `absent` codes."""
        return (await self.call_many([(action, request)], *absent))[0]

    async def call_many(
        self, calls: Sequence[tuple[str, Json | None]], *absent: int
    ) -> list[Json | None]:
        started = time.monotonic()
        results: list[Json | None] = [None] * len(calls)
        waiting = list(enumerate(calls))
        while True:
            requests = [
                (self.prefix + action, None, msgspec.json.encode(request) if request else b"")
                for _, (action, request) in waiting
            ]
            again = []
            replies = await self.connection.request(requests)
            for entry, reply in zip(waiting, replies, strict=True):
                result = _decode(reply.body) if reply and reply.body else None
                error = (result or {}).get("error")
                self._has_answered |= result is not None
                if result is None or (error and is_transient(error)):
                    again.append(entry)
                elif not error:
                    results[entry[0]] = result
                elif error.get("err_code") not in absent:
                    raise ApiError(entry[1][0], error)
            if not again:
                return results
            if time.monotonic() > started + LEAF_SECONDS:
                self._refuse_if_absent(replies[0])
            if time.monotonic() > started + PATIENCE_SECONDS:
                raise BrokerError(
                    f"JetStream did not answer {again[0][1][0]} in {PATIENCE_SECONDS:.0f} s; check "
                    "that the broker runs, that this account may use JetStream, and that a "
                    "cluster has a quorum"
                )
            waiting = again
            await self.connection.pause(0.2)

    def _refuse_if_absent(self, reply: Reply | None) -> None:
        """A leaf node without JetStream may still reach its hub's, so only a request can tell."""
        if self._has_answered or not (reply and reply.no_responders):
            return
        info = self.connection.info
        if self._domain and self._domain != info.get("domain"):
            raise Refused(
                f"no JetStream answers in the domain {self._domain}; check [broker] domain, and "
                "that the broker's leaf node connection is up"
            )
        if not info.get("jetstream"):
            raise Refused(
                "the broker runs without JetStream; start it with `nats-server -js` or, on a leaf "
                "node, set [broker] domain to the hub's"
            )

    async def streams(self, patterns: Iterable[str]) -> list[Json]:
        """The configurations of the streams whose subjects overlap any of the patterns."""
        found: dict[str, Json] = {}
        offsets = dict.fromkeys(patterns, 0)
        while offsets:
            calls = [("STREAM.LIST", {"subject": p, "offset": n}) for p, n in offsets.items()]
            for pattern, page in zip(list(offsets), await self.call_many(calls), strict=True):
                listed = (page or {}).get("streams") or []
                found |= {info["config"]["name"]: info["config"] for info in listed}
                offsets[pattern] += len(listed)
                if not page or not listed or offsets[pattern] >= page["total"]:
                    del offsets[pattern]
        return list(found.values())

    async def count_by_subject(self, stream: str, pattern: str) -> dict[str, int]:
        counts: dict[str, int] = {}
        while True:
            request = {"subjects_filter": pattern, "offset": len(counts)}
            page = await self.call(f"STREAM.INFO.{stream}", request, NO_STREAM)
            found = len(counts)
            counts |= (page and page["state"].get("subjects")) or {}
            if not page or len(counts) == found or len(counts) >= page.get("total", 0):
                return counts

    async def delete_stream(self, stream: str) -> None:
        await self.call(f"STREAM.DELETE.{stream}", None, NO_STREAM)

    async def delete_consumer(self, stream: str, consumer: str) -> None:
        await self.call(f"CONSUMER.DELETE.{stream}.{consumer}", None, NO_STREAM, NO_CONSUMER)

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
        empty = {name for name in {s for s, _ in queries} if not await self._is_readable(name)}
        calls = [(f"STREAM.MSG.GET.{s}", query) for s, query in queries if s not in empty]
        results = iter(await self.call_many(calls, NO_STREAM, NO_MESSAGE))
        found = [None if stream in empty else next(results) for stream, _ in queries]
        return [_stored(result["message"]) if result else None for result in found]

    async def _is_readable(self, stream: str) -> bool:
        """nats-server 2.9 crashes if it is asked for a message of a stream that it is creating."""
        if stream not in self._readable and self.connection.version.startswith("2.9."):
            with contextlib.suppress(Refused):  # a publisher's permissions may not allow it
                info = await self.stream_info(stream)
                if not (info and info["state"]["last_seq"]):
                    return False
            self._readable.add(stream)
        return True

    async def last(self, stream: str, subject: str) -> Stored | None:
        return (await self.messages([(stream, {"last_by_subj": subject})]))[0]

    async def first(self, stream: str, pattern: str, after: int = 0) -> Stored | None:
        return (await self.messages([(stream, {"seq": after + 1, "next_by_subj": pattern})]))[0]

    async def walk(self, stream: str, pattern: str, after: int = 0) -> AsyncIterator[Stored]:
        while message := await self.first(stream, pattern, after):
            yield message
            after = message.sequence


def is_transient(error: Json) -> bool:
    return error.get("err_code") in _TRANSIENT or error.get("code") == 429


def _decode(body: bytes) -> Json:
    return msgspec.json.decode(body.decode(errors="replace"), type=Json)


def _stored(message: Json) -> Stored:
    second, _, fraction = message["time"].removesuffix("Z").partition(".")
    return Stored(
        message["seq"],
        parse_time(message["time"]) or 0.0,
        message["subject"],
        b64decode(message.get("hdrs", "")),
        b64decode(message.get("data", "")),
        int(parse_time(second) or 0) * 10**9 + int(fraction.ljust(9, "0")),
    )
