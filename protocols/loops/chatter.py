"""A long run of terse turns that ask nothing and keep coming back to a word is small talk.

Pleasantries can be too short to share a phrase, so it is the run that is judged, not a message.
"""

from collections import Counter, defaultdict

from .memory import Memory
from .sketch import SHORT, TERSE, Sketch, hashes

RUN = 6
"""How many terse turns make a run."""

_MOST = RUN + 2
_LEAST_REFRAIN = 3


def follow(sketch: Sketch, asks: bool, useful: bool, memory: Memory) -> None:
    """Lengthen, shorten or end the run."""
    if asks or sketch.size > SHORT or are_records(memory.sketches):
        memory.chatter = 0.0
        return
    step = -1.0 if useful else 1.0 if sketch.terse else 1 - sketch.phrase / TERSE
    memory.chatter = min(_MOST, max(0.0, memory.chatter + step))


def is_small_talk(memory: Memory) -> bool:
    return memory.chatter >= RUN and (memory.ends_in_repeat() or _has_refrain(memory.sketches))


def are_records(sketches: list[Sketch]) -> bool:
    """Whether the messages lack the rhythm of talk: all of one length, or all one long phrase."""
    one_length = len({sketch.length for sketch in sketches[:RUN]}) == 1
    unbroken = all(sketch.phrase >= sketch.length > TERSE for sketch in sketches)
    return len(sketches) > 3 and (one_length or unbroken)


def _has_refrain(sketches: list[Sketch]) -> bool:
    """Whether both sides keep using some word. One that is in every message is only a label."""
    uses: Counter[int] = Counter()
    sides: defaultdict[int, set[int]] = defaultdict(set)
    for sketch in sketches:
        for word in hashes(sketch.words):
            uses[word] += 1
            sides[word].add(sketch.handler)
    both = min(2, len({sketch.handler for sketch in sketches}))
    least = max(_LEAST_REFRAIN, len(sketches) / 5)
    return any(
        least <= count < len(sketches) and len(sides[word]) >= both for word, count in uses.items()
    )
