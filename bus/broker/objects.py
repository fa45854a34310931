"""Bodies over the broker's limit, as objects that any client of the NATS object store can read.

An object only carries a body to the ledgers, which keep it whole. So it is needed as long as a
stream keeps its message, and its bucket's age limit removes it, whatever became of its writer.
"""

import contextlib
import io
import os
import re
import time
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from hashlib import sha256
from typing import Annotated

import msgspec

from fiamme.protocols.errors import BrokerError, InvalidPayload, UsageError
from fiamme.protocols.settings.model import LARGEST_BODY
from fiamme.protocols.settings.rules import Rule
from fiamme.protocols.text import shorten
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.outgoing import Outgoing

from .connection import Request, backoff
from .jetstream import PATIENCE_SECONDS, ApiError, JetStream, is_transient
from .names import Names
from .streams import Streams

CHUNK_BYTES = 128 * 1024
WINDOW = 16
"""How many chunks are in flight."""
REFERENCE_BYTES = 256
"""At least what a reference adds to a message."""

_ROLLUP = b"NATS/1.0\r\nNats-Rollup: sub\r\n\r\n"


class _Info(msgspec.Struct):
    """The object store's record of an object."""

    name: str
    bucket: str
    nuid: Annotated[str, msgspec.Meta(pattern=r"^[\w-]{1,200}\Z")]
    size: int = 0
    chunks: int = 0
    digest: str = ""
    deleted: bool = False


class Objects:
    def __init__(
        self, jetstream: JetStream, names: Names, streams: Streams, max_body: int | None
    ) -> None:
        self._jetstream, self._connection = jetstream, jetstream.connection
        self._names, self._streams, self.max_body = names, streams, max_body
        self._reference = re.compile(rf"({names.namespace}_[a-z0-9-]{{1,60}})/(.{{1,200}})")

    def taken(self, batch: Sequence[Outgoing]) -> list[int]:
        """The places of the messages whose bodies have to go through the object store, and may."""
        if not (most := self.max_body):
            return []
        limit = self._connection.max_payload
        return [n for n, m in enumerate(batch) if limit - len(m.headers) < len(m.body) <= most]

    def check_size(
        self, subject: str, block: bytes, body: bytes, *, answer: bool = False, inline: bool = False
    ) -> None:
        """Refuse a message that neither the broker nor its object store would take.

        `inline` says that the message is about to be sent as it is.
        """
        limit = self._connection.max_payload
        if len(block) + len(body) <= limit:
            if len(block) <= headers.MAX_HEADER_BYTES:
                return
            cure = ""
        elif not answer and self._streams.rules.plain_for(subject):
            cure = "a plain subject never uses the object store, so send less"
        elif self.max_body is None:
            size = max(64, -(-len(body) // 2**20))
            cure = f'set [broker] max_body = "{size}MiB" to send it through the object store'
            if len(body) > LARGEST_BODY:
                cure = "store the data elsewhere and send a reference"
        elif len(body) > self.max_body:
            raise UsageError(
                f"the message to {subject} has a body of {len(body):,} bytes, over the limit of "
                f"{self.max_body:,}; raise [broker] max_body, or store the data elsewhere"
            )
        elif inline:
            cure = "the limit has just been lowered, so publish it again"
        else:
            body, cure = bytes(REFERENCE_BYTES), "shorten its headers"
        headers.check_size(subject, block, body, limit, cure)

    async def put(self, rule: Rule, body: bytes) -> str:
        """Returns the reference. Each try has a new name, so a lost chunk leaves no gap."""
        bucket, failures, deadline = self._names.bucket(rule.name), 0, 0.0
        while True:
            name = os.urandom(16).hex()
            try:
                if await self._write(bucket, name, body):
                    return f"{bucket}/{name}"
            except ApiError:
                await self.discard(f"{bucket}/{name}")
                raise
            await self.discard(f"{bucket}/{name}")
            deadline = deadline or time.monotonic() + PATIENCE_SECONDS
            if time.monotonic() > deadline:
                raise BrokerError(
                    f"the object store did not take the body in {PATIENCE_SECONDS:.0f} s, so the "
                    "message was not sent; check the broker, and publish it again"
                )
            await self._connection.pause(backoff(failures := failures + 1))

    async def discard(self, reference: str) -> None:
        """Remove our own object early, if the broker is up and allows it. It expires anyway."""
        bucket, _, name = reference.partition("/")
        purge = f"{self._jetstream.prefix}STREAM.PURGE.OBJ_{bucket}"
        subjects = _info_subject(bucket, name), f"$O.{bucket}.C.{name}"
        with contextlib.suppress(BrokerError):
            await self._connection.request(
                [(purge, None, msgspec.json.encode({"filter": subject})) for subject in subjects]
            )

    async def get(self, reference: str) -> bytes:
        """Raises InvalidPayload if the object is at fault, and BrokerError if the broker is."""
        what = f"its body, the object {shorten(reference, 300)!r},"
        if not (parts := self._reference.fullmatch(reference)):
            raise InvalidPayload(f"{what} is not in a bucket of this namespace; publish it again")
        bucket, name = parts.groups()
        cure = "put it back and resume, or cancel and publish the message again"
        stored = await self._jetstream.last(f"OBJ_{bucket}", _info_subject(bucket, name))
        try:
            info = msgspec.json.decode(stored.body, type=_Info) if stored else None
        except (ValueError, RecursionError):
            raise InvalidPayload(f"{what} is damaged; {cure}") from None
        if info is None or info.deleted:
            raise InvalidPayload(f"{what} is missing; {cure}")
        if info.size > (limit := self.max_body or LARGEST_BODY):
            raise InvalidPayload(
                f"{what} is {info.size:,} bytes, over the limit of {limit:,}; "
                "raise [broker] max_body, and resume"
            )
        if (body := await self._read(bucket, info)) is None:
            raise InvalidPayload(f"{what} is damaged; {cure}")
        return body

    async def _write(self, bucket: str, name: str, body: bytes) -> bool:
        # A chunk is read back in base64, which must fit the limit too.
        size, digest = min(CHUNK_BYTES, self._connection.max_payload // 2), sha256()
        starts, subject = range(0, len(body), size), f"$O.{bucket}.C.{name}"
        for first in range(0, len(starts), WINDOW):
            chunks = [body[at : at + size] for at in starts[first : first + WINDOW]]
            for chunk in chunks:
                digest.update(chunk)
            if not await self._store(bucket, [(subject, None, chunk) for chunk in chunks]):
                return False
        info = _Info(name, bucket, name, len(body), len(starts), _digest_text(digest.digest()))
        record = msgspec.json.encode(info)
        return await self._store(bucket, [(_info_subject(bucket, name), _ROLLUP, record)])

    async def _store(self, bucket: str, requests: list[Request]) -> bool:
        """False if another try may succeed."""
        for reply in await self._connection.request(requests):
            if reply is None:
                return False
            if reply.no_responders:
                await self._streams.repair()
                return False
            if error := msgspec.json.decode(reply.body).get("error"):
                if is_transient(error):
                    return False
                raise ApiError(f"a body for the object store {bucket}", error)
        return True

    async def _read(self, bucket: str, info: _Info) -> bytes | None:
        """None if the chunks are not the object's. They are read without a consumer.

        Other objects' chunks may lie between them, so several requests can find the same one.
        """
        stream, subject = f"OBJ_{bucket}", f"$O.{bucket}.C.{info.nuid}"
        body, digest, last, window = io.BytesIO(), sha256(), 0, 1
        while (size := body.tell()) < info.size:
            queries = [{"seq": last + 1 + n, "next_by_subj": subject} for n in range(window)]
            for chunk in await self._jetstream.messages([(stream, query) for query in queries]):
                if chunk and chunk.sequence > last:
                    last = chunk.sequence
                    body.write(chunk.body)
                    digest.update(chunk.body)
            if body.tell() == size:
                return None
            window = WINDOW
        whole = _digest_text(digest.digest()).rstrip("=") == info.digest.rstrip("=")
        return body.getvalue() if whole and body.tell() == info.size else None


def _info_subject(bucket: str, name: str) -> str:
    return f"$O.{bucket}.M.{urlsafe_b64encode(name.encode()).decode()}"


def _digest_text(digest: bytes) -> str:
    return f"SHA-256={urlsafe_b64encode(digest).decode()}"
