"""Does this message close a cycle, and is the cycle going anywhere?"""

from msgspec import Struct

from .limits import LoopLimits
from .memory import Memory
from .novelty import CERTAIN, NO_PROGRESS, PROGRESS, Finding, weigh
from .sketch import opaque, read
from .trail import PATH_HOPS, UNKNOWN_BRANCH, Trail

_WARN_AT = 0.3
"""The share of `patience` at which a cycle has stalled."""
_MOST_SUSPICION = 2.0
"""In shares of `patience`, so that a cycle that is only observed can recover."""
_EXCUSE_FADES = 2.0
"""An excuse runs out over this much weight, so that no verdict turns on one threshold."""

_EVIDENCE = {
    "repeat": "repeats an earlier one, timestamps and ids aside",
    "blank": "is empty",
    "rewording": "says what earlier ones said, in other words",
}


class Repetition(Struct, frozen=True):
    """Why a cycle should stop."""

    reason: str
    repeats: int
    """How many of the latest messages bring nothing new."""
    setting: str
    """The line of settings that would allow it."""


class Examination(Struct, frozen=True):
    trail: Trail
    """What this handling's children carry."""
    reentry: bool = False
    stalled: bool = False
    cycle: str = ""
    lap: int = 0
    """The hops in the cycle."""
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
    branch: int = UNKNOWN_BRANCH,
) -> Examination:
    """Judge a message that `agent` is about to handle. The caller applies `limits.mode`.

    `progress` stands in for the content. `paced` says that the message was delayed, which makes
    any lap that holds it polling.
    """
    trail, lap = trail.entering(agent, handler, paced=paced, branch=branch)
    if not lap:
        return Examination(trail)
    cycle = trail.cycle(lap)
    if trail.since_pause < lap or limits.patience <= 0:
        return Examination(trail.forgiven(), True, False, cycle, lap)

    memory = Memory.decode(trail.memory)
    # Bringing in another handler is a change of course. In the longest rings, all look new.
    if lap < PATH_HOPS - 1 and trail.follows_newcomer():
        memory.suspicion = 0.0
    finding = _judge(body, progress, trail.path[0], memory)
    weight = _weight_in_lap(finding, lap, memory)
    suspicion = max(0.0, memory.suspicion + weight)
    memory.suspicion = min(suspicion, _MOST_SUSPICION * limits.patience)
    memory.stale = memory.stale + 1 if suspicion else 0

    stalled = suspicion >= _WARN_AT * limits.patience
    stop = None
    # However heavy the evidence, it takes several messages, and a warning to this handler.
    fair = memory.stale > limits.patience / 2 and memory.warned >= lap
    if suspicion >= limits.patience and weight > 0 and fair:
        stop = _repetition(finding, memory.stale, progress is not None, limits)
    memory.warned = memory.warned + 1 if stalled else 0
    return Examination(trail.remembering(memory.encode()), True, stalled, cycle, lap, stop)


def _judge(body: bytes, progress: str | bool | None, handler: int, memory: Memory) -> Finding:
    if progress is None:
        return weigh(read(body, handler), handler, memory)
    if isinstance(progress, str):
        return weigh(opaque(progress.encode(errors="surrogatepass")), handler, memory)
    return PROGRESS if progress else NO_PROGRESS


def _weight_in_lap(finding: Finding, lap: int, memory: Memory) -> float:
    """A lap is as useful as its best message: "next" is no repeat while the other side works."""
    memory.since_best += 1
    memory.longest_lap = min(max(memory.longest_lap, lap), PATH_HOPS)
    best = memory.best if memory.since_best < memory.longest_lap else -CERTAIN
    memory.best = best
    rank = CERTAIN if finding.kind == "progress" else finding.weight
    if finding.kind in ("progress", "rewording") and rank <= best:
        memory.best, memory.since_best, memory.longest_lap = rank, 0, lap
    if finding.weight <= 0:
        return finding.weight
    return finding.weight * min(1.0, max(0.0, (best - finding.excused_by) / _EXCUSE_FADES))


def _repetition(finding: Finding, stale: int, declared: bool, limits: LoopLimits) -> Repetition:
    evidence = "has a progress= that shows none" if declared else _EVIDENCE[finding.kind]
    reason = f"the last {stale} messages bring next to nothing new, and the latest {evidence}"
    # More patience helps a slow conversation, but would only put off the stop of an exact loop.
    patience = limits.patience * 3 if finding.kind == "rewording" else 0
    return Repetition(reason, stale, f"patience = {patience}")
