"""The loop detector: a pure function of its state and one turn.

Each of three rules keeps a score. A lap that fits the rule adds to the score, and a lap that does
not takes a share of it away. `benchmarks/loops.py` measures the effect of a change.
"""

from functools import reduce
from operator import or_

from msgspec import Struct

from .content import opaque, read
from .memory import Memory
from .novelty import PROGRESS, REPEAT, Novelty, Sign, compare
from .trail import PATH_HOPS

HOLD_AT = (5.5, 10.0, 7.0)
"""The scores of repetition, retrying and small talk that hold a cycle, at the default patience."""
_WARN_AT = 1.5
_DEFAULT_PATIENCE = 6
_EVIDENCE = (
    "repeat earlier ones, times and ids aside",
    "try the same thing again with the same result",
    "are small talk",
)
_CHATTY_WITHIN = 16
_ENOUGH_SHARE = {Sign.FAILS: 1.0, Sign.INSISTS: 0.7, Sign.NONE: 0.3}
"""How much of its best message must be new for a lap to be no retry."""


class Turn(Struct, frozen=True):
    party: int
    """Tells the parties apart, from 0 to 255. It may be the sender or, throughout, the receiver."""
    body: bytes
    lap: int = 2
    """The turns since this party's last one."""
    progress: str | bool | None = None
    """Stands in for the body."""
    afresh: bool = False
    """The conversation has changed course, so the evidence so far is dropped."""


class Repetition(Struct, frozen=True):
    """Why a cycle should stop."""

    reason: str
    repeats: int
    """How many of the latest messages bring nothing new."""
    setting: str
    """The line of settings that would allow it."""


class Assessment(Struct, frozen=True):
    state: bytes
    """For the next turn. The first turn takes empty bytes."""
    stalled: bool
    stop: Repetition | None


def observe(state: bytes, turn: Turn, patience: int) -> Assessment:
    """Judge one turn. `patience` is at least 1. A state that cannot be read counts as empty."""
    memory = Memory.decode(state)
    novelty = _novelty(turn, memory)
    span = _remember(novelty, turn.lap, memory)
    steps = _repetition(memory, span), _retrying(memory, span), _small_talk(novelty, memory)
    before = (0.0, 0.0, 0.0) if turn.afresh or novelty is PROGRESS else memory.scores
    scores = memory.scores = (
        _advanced(before[0], steps[0]),
        _advanced(before[1], steps[1]),
        _advanced(before[2], steps[2]),
    )
    memory.stale = memory.stale + 1 if max(scores) >= 0.5 else 0

    scale = patience / _DEFAULT_PATIENCE
    stop = None
    # A handler is never stopped without a warning on its previous turn.
    if memory.warned >= turn.lap:
        for rule, limit in enumerate(HOLD_AT):
            if steps[rule] > 0 and scores[rule] >= limit * scale:
                stop = stop or _explained(rule, memory.stale, turn, patience)
    stalled = max(scores) >= _WARN_AT * scale
    memory.warned = memory.warned + 1 if stalled else 0
    return Assessment(memory.encode(), stalled, stop)


def _novelty(turn: Turn, memory: Memory) -> Novelty:
    if isinstance(turn.progress, bool):
        return PROGRESS if turn.progress else REPEAT
    if turn.progress is None:
        return compare(read(turn.body), turn.party, turn.lap, memory)
    content = opaque(turn.progress.encode(errors="surrogatepass"))
    return compare(content, turn.party, turn.lap, memory)


def _remember(novelty: Novelty, lap: int, memory: Memory) -> int:
    """Returns how many messages make the lap. A hub's lap is as long as its last worker's."""
    memory.worths = (bytes([min(255, round(novelty.worth * 100))]) + memory.worths)[:PATH_HOPS]
    memory.shares = (bytes([round(novelty.share * 100)]) + memory.shares)[:PATH_HOPS]
    memory.signs = (bytes([novelty.signs]) + memory.signs)[:PATH_HOPS]
    own, other = memory.since_chatty
    memory.since_chatty = other + 1, 0 if novelty.signs & Sign.CHATTY else own + 1
    span, memory.last_lap = max(2, lap, memory.last_lap), lap
    return span


def _repetition(memory: Memory, span: int) -> float:
    """No message of the lap has more than a trace of anything new."""
    if reduce(or_, memory.signs[:span]) & (Sign.STEP | Sign.VARIANT):
        return -1.0
    return max(-0.5, 1 - max(memory.worths[:span]) / 100)


def _retrying(memory: Memory, span: int) -> float:
    """The lap rewords earlier ones. A known failure or a known command raises the bar."""
    lap = memory.signs[:span]
    signs = Sign(reduce(or_, lap))
    stuck = signs & Sign.FAILS or signs & Sign.INSISTS
    if signs & Sign.STEP:
        return -0.25 if stuck else -1.0
    if not stuck and (signs & Sign.VARIANT or all(each & Sign.ACTS for each in lap[:2])):
        return -0.75
    best = max(
        # Against a known failure, new words count for little without a new action.
        share / 100 - (0.4 if stuck == Sign.FAILS and not own & Sign.ACTS else 0)
        for share, own in zip(memory.shares, lap, strict=False)
    )
    if not (stuck or best):
        return 0.0  # a plain repeat, which the first rule counts
    return max(-0.25, min(1.75, 2 * (_ENOUGH_SHARE[stuck] - best)))


def _small_talk(novelty: Novelty, memory: Memory) -> float:
    """Both sides sound chatty, which tools do not, and this message is a pleasantry."""
    both_chat = max(memory.since_chatty) < _CHATTY_WITHIN
    return novelty.chat if both_chat else min(0.0, novelty.chat)


def _advanced(score: float, step: float) -> float:
    """A negative step takes that share away, so work that comes regularly keeps a score low."""
    return score + step if step > 0 else score * (1 + step)


def _explained(rule: int, stale: int, turn: Turn, patience: int) -> Repetition:
    evidence = _EVIDENCE[rule] if turn.progress is None else "their progress= shows none"
    reason = f"the last {stale} messages bring next to nothing new, and {evidence}"
    # More patience helps a slow conversation, but would only put off the stop of an exact loop.
    return Repetition(reason, stale, f"patience = {patience * 3 if rule else 0}")
