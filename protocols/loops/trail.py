"""What a message remembers of the handlers and the content that led to it.

A trail travels in the `Fiamme-Chain` header, so its fields are a wire format: add new ones at the
end, with defaults. Another client may have written it, so nothing here trusts a size or a number.
"""

from functools import lru_cache
from hashlib import blake2b

from msgspec import Struct

PATH_HOPS = 64
MEMORY_BYTES = 1440

_MARK_BYTES = 4
_PATH_BYTES = PATH_HOPS * _MARK_BYTES
_NAME_BYTES = 64
_NAMES_BYTES = 512
_END_OF_NAME = b"\n"


class Trail(Struct, frozen=True, array_like=True):
    """The latest hops of a chain, newest first. Its JSON is under 3,000 bytes."""

    path: bytes = b""
    """Four bytes for each handler."""
    names: bytes = b""
    """Each handler's agent in UTF-8, a line each, as far back as there is room."""
    since_pause: int = PATH_HOPS
    """Hops since a message was published with a delay."""
    memory: bytes = b""
    """The detector's sketch of the content. Its first byte is a version."""

    def forgiven(self) -> "Trail":
        """The same path, with nothing held against it."""
        return self.remembering(b"")

    def remembering(self, memory: bytes) -> "Trail":
        return Trail(self.path, self.names, self.since_pause, memory)

    def entering(self, agent: str, handler: str, *, paced: bool) -> tuple["Trail", int]:
        """The trail one hop on, and the hops since this handler last ran (0 if it has not)."""
        mark, name = _identify(agent, handler)
        since_pause = self.since_pause + 1 if 0 <= self.since_pause < PATH_HOPS else PATH_HOPS
        onward = Trail(
            (mark + self.path)[:_PATH_BYTES],
            (name + self.names)[:_NAMES_BYTES],
            0 if paced else since_pause,
            self.memory if len(self.memory) <= MEMORY_BYTES else b"",
        )
        return onward, _position(mark, self.path, 0) + 1

    def follows_newcomer(self) -> bool:
        """Whether the hop before the latest was its handler's first."""
        previous = self.path[_MARK_BYTES : 2 * _MARK_BYTES]
        return _position(previous, self.path, 2) < 0

    def cycle(self, lap: int) -> str:
        """Name the last `lap` hops, as `a → b → a`."""
        lines = self.names.split(_END_OF_NAME, lap)[:-1]
        if not lines:
            return ""
        names = [_printable(line.decode(errors="ignore")) for line in reversed(lines)]
        forgotten = ["…"] if len(names) < lap else []
        return " → ".join([names[-1], *forgotten, *names])


def _position(mark: bytes, path: bytes, start: int) -> int:
    at = path.find(mark, start * _MARK_BYTES, _PATH_BYTES)
    while at > 0 and at % _MARK_BYTES:
        at = path.find(mark, at + 1, _PATH_BYTES)
    return at // _MARK_BYTES


@lru_cache(maxsize=4096)
def _identify(agent: str, handler: str) -> tuple[bytes, bytes]:
    identity = f"{len(agent)}:{agent}{handler}".encode(errors="surrogatepass")
    name = _printable(agent).encode()
    if len(name) > _NAME_BYTES:
        name = name[: _NAME_BYTES - 3] + "…".encode()
    return blake2b(identity, digest_size=_MARK_BYTES).digest(), name + _END_OF_NAME


def _printable(name: str) -> str:
    return name if name.isprintable() else "".join(c if c.isprintable() else "?" for c in name)
