"""Does this message close a cycle, and is the cycle going anywhere?"""

from functools import lru_cache

from msgspec import Struct

from .detector import Repetition, Turn, observe
from .limits import LoopLimits
from .trail import PATH_HOPS, UNKNOWN_BRANCH, Trail


class Examination(Struct, frozen=True, gc=False):
    trail: Trail
    """What this handling's children carry."""
    reentry: bool = False
    stalled: bool = False
    cycle: str = ""
    lap: int = 0
    """The hops in the cycle."""
    stop: Repetition | None = None


_NO_TRAIL = Trail()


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
    if trail == _NO_TRAIL:
        return _first_hop(agent, handler, paced, branch)
    trail, lap = trail.entering(agent, handler, paced=paced, branch=branch)
    if not lap:
        return Examination(trail)
    cycle = trail.cycle(lap)
    if trail.since_pause < lap or limits.patience <= 0:
        return Examination(trail.forgiven(), True, False, cycle, lap)

    # Bringing in another handler is a change of course. In the longest rings, all look new.
    afresh = lap < PATH_HOPS - 1 and trail.follows_newcomer()
    turn = Turn(trail.path[0], body, lap, progress, afresh)
    found = observe(trail.memory, turn, limits.patience)
    return Examination(trail.remembering(found.state), True, found.stalled, cycle, lap, found.stop)


@lru_cache(maxsize=1024)
def _first_hop(agent: str, handler: str, paced: bool, branch: int) -> Examination:
    return Examination(_NO_TRAIL.entering(agent, handler, paced=paced, branch=branch)[0])
