"""What a message remembers of the handlers and the content that led to it.

A trail travels in the `Fiamme-Chain` header, so its fields are a wire format: add new ones at the
end, with defaults. Another client may have written it, so nothing here trusts a size or a number.
"""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from zlib import crc32

from msgspec import Struct

PATH_HOPS = 64
MEMORY_BYTES = 1440
UNKNOWN_BRANCH, ONLY_BRANCH, LAST_BRANCH = 0, 1, 255

_MARK_BYTES = 4
_PATH_BYTES = PATH_HOPS * _MARK_BYTES
_NAME_BYTES = 64
_NAMES_BYTES = 448
_END_OF_NAME = b"\n"


class Trail(Struct, frozen=True, array_like=True, gc=False):
    """The latest hops of a chain, newest first. Its JSON is under 3,000 bytes."""

    path: bytes = b""
    """Four bytes for each handler."""
    names: bytes = b""
    """Each handler's agent in UTF-8, a line each, as far back as there is room."""
    since_pause: int = PATH_HOPS
    """Hops since a message was published with a delay."""
    memory: bytes = b""
    """The detector's sketch of the content. Its first byte is a version."""
    branches: bytes = b""
    """A byte for each hop: which of its parent's messages it was."""

    def forgiven(self) -> "Trail":
        """The same path, with nothing held against it."""
        return self.remembering(b"")

    def remembering(self, memory: bytes) -> "Trail":
        return Trail(self.path, self.names, self.since_pause, memory, self.branches)

    def entering(
        self, agent: str, handler: str, *, paced: bool, branch: int = UNKNOWN_BRANCH
    ) -> tuple["Trail", int]:
        """The trail one hop on, and the hops since this handler last ran (0 if it has not)."""
        mark, name = _identify(agent, handler)
        since_pause = self.since_pause + 1 if 0 <= self.since_pause < PATH_HOPS else PATH_HOPS
        onward = Trail(
            (mark + self.path)[:_PATH_BYTES],
            (name + self.names)[:_NAMES_BYTES],
            0 if paced else since_pause,
            self.memory if len(self.memory) <= MEMORY_BYTES else b"",
            (bytes([branch & 0xFF]) + self.branches)[:PATH_HOPS],
        )
        return onward, _position(mark, self.path, 0) + 1

    def follows_newcomer(self) -> bool:
        """Whether the hop before the latest was its handler's first."""
        previous = self.path[_MARK_BYTES : 2 * _MARK_BYTES]
        return _position(previous, self.path, 2) < 0

    def retraces(self, lap: int) -> bool:
        """Whether the last lap took the very route of the one before.

        Of all that descends from one lap, at most one chain can, so such laps never multiply.
        """
        size, branches = lap * _MARK_BYTES, self.branches
        return (
            self.path[: size + _MARK_BYTES] == self.path[size : 2 * size + _MARK_BYTES]
            and branches[:lap] == branches[lap : 2 * lap]
            and UNKNOWN_BRANCH not in branches[:lap]
        )

    def went_round_before(self) -> bool:
        """Whether any hop before the latest re-entered a handler."""
        starts = range(_MARK_BYTES, len(self.path), _MARK_BYTES)
        return len({self.path[start : start + _MARK_BYTES] for start in starts}) < len(starts)

    def cycle(self, lap: int) -> str:
        """Name the last `lap` hops, as `a → b → a`."""
        lines = self.names.split(_END_OF_NAME, lap)[:-1]
        if not lines:
            return ""
        names = [_printable(line.decode(errors="ignore")) for line in reversed(lines)]
        forgotten = ["…"] if len(names) < lap else []
        return " → ".join([names[-1], *forgotten, *names])


def branches_for(subjects: Sequence[str]) -> list[int]:
    """Tell a handling's messages apart. Each tends to keep its number when the others change."""
    if len(subjects) == 1:
        return [ONLY_BRANCH]
    free, branches = set(range(1, LAST_BRANCH + 1)), []
    for subject in subjects:
        branch = crc32(subject.encode()) % LAST_BRANCH + 1 if free else UNKNOWN_BRANCH
        while free and branch not in free:
            branch = branch % LAST_BRANCH + 1
        free.discard(branch)
        branches.append(branch)
    return branches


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
