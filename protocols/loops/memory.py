"""What the detector remembers of a cycle, in a size that fits in a header."""

from collections.abc import Iterable
from struct import pack, unpack
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, field, msgpack

from .trail import MEMORY_BYTES

VERSION = b"\x03"
"""A worker starts with an empty memory when it meets another version, older or newer."""

_NEVER = 255
_Count = Annotated[int, Meta(ge=0, le=1 << 40)]
_Score = Annotated[float, Meta(ge=0, le=1e15)]


class Sample(Struct, frozen=True, array_like=True):
    """One of the latest messages, to compare the next version with."""

    party: int
    length: _Count
    pairs_digest: int
    pairs: bytes
    """Those that were new come first."""
    new: _Count


class Memory(Struct, array_like=True):
    """Decoded afresh for each message, and so changed in place. Sequences are newest first."""

    scores: tuple[_Score, _Score, _Score] = (0, 0, 0)
    """The evidence for each rule."""
    stale: _Count = 0
    """Messages in a row that left some evidence standing."""
    warned: _Count = 0
    """Messages in a row that were told that the cycle has stalled."""
    last_lap: _Count = 0
    since_chatty: tuple[_Count, _Count] = (_NEVER, _NEVER)
    """For each side, the messages since it last sounded chatty."""
    worths: bytes = b""
    """A byte for each message, as are `shares` and `signs`: see `Novelty`."""
    shares: bytes = b""
    signs: bytes = b""
    digests: bytes = b""
    actions: bytes = b""
    """Digests of actions and of values."""
    pairs: bytes = b""
    own_words: bytes = b""
    """The words of the side whose turn is next."""
    other_words: bytes = b""
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def decode(cls, data: bytes) -> "Memory":
        """A memory that is damaged, or from another version of the detector, is an empty one."""
        try:
            return _decoder.decode(data[1:]) if data.startswith(VERSION) else cls()
        except (DecodeError, RecursionError):
            return cls()

    def encode(self) -> bytes:
        """The oldest word pairs give way if there is no room."""
        excess = len(VERSION + msgpack.encode(self)) - MEMORY_BYTES
        if excess > len(self.pairs):
            return b""
        if excess > 0:
            self.pairs = self.pairs[: len(self.pairs) - excess]
        return VERSION + msgpack.encode(self)


_decoder = msgpack.Decoder(Memory)


def unpacked(hashes: bytes) -> tuple[int, ...]:
    count = len(hashes) // 2
    return unpack(f">{count}H", hashes[: count * 2])


def refreshed(latest: Iterable[int], earlier: Iterable[int], most: int) -> bytes:
    """The most recently seen hashes, each once."""
    hashes = list(dict.fromkeys((*latest, *earlier)))[:most]
    return pack(f">{len(hashes)}H", *hashes)
