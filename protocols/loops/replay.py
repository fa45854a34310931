"""Judge a logged conversation as the bus would, and score verdicts against labels."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from msgspec import Struct, field

from .budgets import Usage, check_chain
from .cycles import examine
from .limits import LoopLimits
from .trail import Trail


class Turn(Struct, frozen=True):
    sender: str
    body: bytes


class Stop(Struct, frozen=True):
    index: int
    reason: str


def replay(turns: Sequence[Turn], limits: LoopLimits) -> Stop | None:
    """Each message is the child of the one before, and is handled by the sender of the next.

    The last one goes back to the sender of the one before it.
    """
    trail = Trail()
    for hop, turn in enumerate(turns):
        receiver = turns[hop + 1 if hop + 1 < len(turns) else hop - 1].sender
        seen = examine(trail, receiver, "", turn.body, limits)
        if seen.stop:
            return Stop(hop, f"{seen.cycle}: {seen.stop.reason}")
        if breach := check_chain(limits, Usage(), hop, seen.reentry):
            return Stop(hop, breach.reason)
        trail = seen.trail
    return None


def simple_rules(turns: Sequence[Turn]) -> dict[str, int | None]:
    """Where the rules that frameworks commonly use would stop."""
    said: Counter[Turn] = Counter()
    third = None
    for index, turn in enumerate(turns):
        said[turn] += 1
        if said[turn] == 3:
            third = index
            break
    return {
        "hop cap 25": 25 if len(turns) > 25 else None,
        "hop cap 16": 16 if len(turns) > 16 else None,
        "same text three times": third,
    }


class Score(Struct):
    """A loop is caught by a stop at or after its onset. Any stop in a healthy run is false."""

    loops: int = 0
    healthy: int = 0
    false_stops: int = 0
    delays: list[int] = field(default_factory=list)

    def add(self, stopped_at: int | None, onset: int | None) -> None:
        """`onset` is None for a healthy run."""
        if onset is None:
            self.healthy += 1
            self.false_stops += stopped_at is not None
        else:
            self.loops += 1
            if stopped_at is not None and stopped_at >= onset:
                self.delays.append(stopped_at - onset)

    def row(self, name: str) -> str:
        recall = _share(len(self.delays), self.loops)
        delay = f"{median(self.delays):g}" if self.delays else "-"
        return _ROW.format(name, recall, _share(self.false_stops, self.healthy), delay)


_ROW = "{:<30}{:>18}{:>18}{:>14}"
SCORE_HEADING = _ROW.format("", "recall", "false stops", "median delay")


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%} ({part}/{whole})" if whole else "-"
