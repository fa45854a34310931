"""Chunks on the wire, and how a reader turns them into each part's text, once."""

import re
from base64 import b64decode
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from fiamme.protocols.codec.json_writing import write_json
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import printable

Run = tuple[float, int, int]
"""The message's time, the claim's fence, and the part's earlier runs in that attempt."""


class Chunk(msgspec.Struct, frozen=True):
    """What a handler emitted. With `reset`, drop the part's earlier chunks; `data` is then ""."""

    cursor: str
    part: str
    data: Any
    reset: bool = False


class Segment(msgspec.Struct, omit_defaults=True):
    """Consecutive chunks of one run of one part. With none, it only says that the run began."""

    part: str
    run: Run
    offset: int
    """How many chunks the run emitted before these."""
    data: list[Any]
    binary: bool = False


class Cursor(NamedTuple):
    first: int
    """The sequence at which its reader began."""
    sequence: int
    place: int
    """The chunk's place in that message."""

    @classmethod
    def parse(cls, text: object) -> "Cursor":
        if not isinstance(text, str) or not re.fullmatch(r"[1-9]\d{0,17}(-\d{1,18}){2}", text):
            raise UsageError("after= takes the cursor of a chunk, unchanged")
        return cls(*map(int, text.split("-")))


_decode = msgspec.json.Decoder(list[Segment]).decode


def encode_chunk(data: object) -> tuple[bytes, bool]:
    """The data as JSON, and whether that is bytes in base64."""
    if isinstance(data, bytes | bytearray | memoryview):
        return msgspec.json.encode(data), True
    if isinstance(data, str):
        return msgspec.json.encode(encode_payload(data)[0].decode()), False
    return write_json(data, "the chunk"), False


class Assembler:
    """Reads a session's messages from the start, and gives the chunks after a cursor.

    A later run of a part resets it. An earlier run, whose worker was taken for dead, is ignored.
    """

    def __init__(self, after: Cursor | None, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._after = (after.sequence, after.place) if after else (0, 0)
        self._first = after.first if after else 0
        self._from_start = after is None
        self._parts: dict[str, tuple[Run, int]] = {}
        """Each part's latest run, and how many of its chunks have been read."""

    def read(self, sequence: int, body: bytes) -> Iterator[Chunk]:
        self._first = self._first or sequence
        self._from_start |= sequence == self._first
        try:
            segments = _decode(body)
            for segment in segments:
                if segment.binary:
                    segment.data = [b64decode(text) for text in segment.data]
        except (ValueError, TypeError, RecursionError):
            self._warn(f"skipped message {sequence} of the chunks' stream, which is malformed")
            return
        start = 0
        for segment in segments:
            for place, data, reset in self._read(segment):
                if (sequence, start + place) > self._after:
                    cursor = f"{self._first}-{sequence}-{start + place}"
                    yield Chunk(cursor, segment.part, data, reset)
            start += 1 + len(segment.data)

    def _read(self, segment: Segment) -> Iterator[tuple[int, Any, bool]]:
        """A reset has place 0, so a chunk's place does not depend on whether one came."""
        known = self._parts.get(segment.part)
        run, count = known or (segment.run, segment.offset)
        if segment.run < run:
            return
        # The reader may hold chunks of this part that have expired since.
        unsure = not known and not self._from_start and not segment.offset
        if segment.run > run or unsure:
            if count or unsure:
                yield 0, "", True
            count = 0
        if segment.offset > count:
            self._warn(f"{segment.offset - count} chunks of {printable(segment.part)} were lost")
        self._parts[segment.part] = segment.run, max(count, segment.offset + len(segment.data))
        for index in range(max(0, count - segment.offset), len(segment.data)):
            yield 1 + index, segment.data[index], False
