"""What a trail remembers of the content of a cycle, and how that fits in a header."""

from typing import Annotated

from msgspec import DecodeError, Meta, Struct, field, msgpack

from .sketch import SHORT, Sketch, hashes, packed
from .trail import MEMORY_BYTES

VERSION = b"\x02"

_DELIVERIES = 64
_VALUES = 96
_SKETCHES = 16
_LONG_SKETCHES = 4
_MOST = 1e9

_Count = Annotated[int, Meta(ge=0, le=1 << 40)]
_Amount = Annotated[float, Meta(ge=-_MOST, le=_MOST)]


class Memory(Struct, array_like=True):
    """Decoded afresh for each message, and so changed in place. Sequences are newest first."""

    suspicion: _Amount = 0.0
    stale: _Count = 0
    """Messages since the suspicion was last zero."""
    warned: _Count = 0
    """Messages in a row that were told that the cycle has stalled."""
    best: _Amount = 0.0
    """The weight of the most useful message of the last lap."""
    since_best: _Count = 0
    longest_lap: _Count = 0
    """The longest since that message."""
    fresh: _Count = 0
    """Messages in a row, blanks and repeats aside, that were plainly new."""
    pairs_echoed: _Amount = 0.0
    """A running count of word pairs that were seen before."""
    pairs_possible: _Amount = 0.0
    """A running estimate of the pairs made of two words that were seen before."""
    chatter: _Amount = 0.0
    """The length of the present run of terse turns."""
    digests: bytes = b""
    handlers: bytes = b""
    """One byte for each digest: who received it."""
    values: bytes = b""
    sketches: list[Sketch] = field(default_factory=list)

    @classmethod
    def decode(cls, data: bytes) -> "Memory":
        """A memory that is damaged, or from another version of the detector, is an empty one."""
        if data.startswith(VERSION):
            try:
                memory = _decoder.decode(data[1:])
            except (DecodeError, RecursionError):
                return cls()
            del memory.sketches[_SKETCHES:]
            return memory
        return cls()

    def encode(self) -> bytes:
        while len(data := VERSION + msgpack.encode(self)) > MEMORY_BYTES:
            if not self.sketches:
                return b""
            self.sketches.pop()
        return data

    def receivers(self, digest: int) -> list[int]:
        """Who was given this content, once for each time."""
        if packed([digest]) not in self.digests:
            return []
        deliveries = zip(hashes(self.digests), self.handlers, strict=False)
        return [handler for known, handler in deliveries if known == digest]

    def last_given(self, handler: int) -> int | None:
        deliveries = zip(hashes(self.digests), self.handlers, strict=False)
        return next((digest for digest, receiver in deliveries if receiver == handler), None)

    def ends_in_repeat(self) -> bool:
        latest, *earlier = hashes(self.digests) or (0,)
        return latest in earlier

    def add_delivery(self, digest: int, handler: int) -> None:
        self.digests = (packed([digest]) + self.digests)[: 2 * _DELIVERIES]
        self.handlers = (bytes([handler]) + self.handlers)[:_DELIVERIES]

    def add_content(self, sketch: Sketch, values: bytes) -> None:
        if values:
            self.values = packed(list(dict.fromkeys(hashes(values + self.values)))[:_VALUES])
        self.sketches = [sketch, *self.sketches][:_SKETCHES]
        # Long messages are compared with few, as real work often returns to an earlier subject.
        while sum(kept.size > SHORT for kept in self.sketches) > _LONG_SKETCHES:
            self.sketches.pop()


_decoder = msgpack.Decoder(Memory)
