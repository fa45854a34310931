"""Does this message close a cycle, and is the cycle going anywhere?"""

from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from .limits import LoopLimits
from .trail import Trail


class Repetition(Struct, frozen=True):
    """Why a cycle should stop."""

    reason: str
    repeats: int
    setting: str


class Examination(Struct, frozen=True):
    trail: Trail
    reentry: bool = False
    stalled: bool = False
    cycle: str = ""
    lap: int = 0
    stop: Repetition | None = None


def examine(
    trail: Trail,
    agent: str,
    handler: str,
    body: bytes,
    limits: LoopLimits,
    *,
    progress: str | bool | None = None,
    paced: bool = False,
) -> Examination:
    """Judge a message that `agent` is about to handle."""
    trail, lap = trail.entering(agent, handler, paced=paced)
    if not lap:
        return Examination(trail)
    cycle = trail.cycle(lap)
    if trail.since_pause < lap or not limits.patience:
        return Examination(trail.forgiven(), True, False, cycle, lap)
    content = progress.encode() if isinstance(progress, str) else body
    digest = crc32(content).to_bytes(4)
    repeats, seen = (trail.memory[1], trail.memory[2:]) if len(trail.memory) > 1 else (0, b"")
    fresh = progress if isinstance(progress, bool) else digest not in seen
    repeats = 0 if fresh else min(repeats + 1, 255)
    trail = replace(trail, memory=bytes([0, repeats]) + digest + seen[:256])
    stop = None
    if repeats >= limits.patience:
        reason = f"the last {repeats} messages repeat earlier ones"
        stop = Repetition(reason, repeats, f"patience = {limits.patience * 2}")
    return Examination(trail, True, repeats >= max(1, limits.patience - lap), cycle, lap, stop)
