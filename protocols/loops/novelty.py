"""Weigh one message against the memory of its cycle: what does it bring that is new?

Weights are in the unit of `patience`: above zero they count towards a stop, below it they pay
suspicion back. `benchmarks/loops.py` measures the effect of a change to any of them.
"""

from math import exp
from typing import Literal

from msgspec import Struct

from . import chatter
from .kinship import (
    changed_sentences,
    fills_a_form,
    pads,
    pairs_of,
    quotes,
    revises,
    share_seen,
    to_same_handler,
    unseen,
    words_of,
)
from .memory import Memory
from .sketch import SHORT, Reading, Sketch, hashes

CERTAIN = -100.0
"""Where progress ranks among the weights of a lap, however little it pays back."""

REPEAT = 2.5
REPEAT_AGAIN = 4.0
"""The third time, and later, that a handler gets the same content."""
BLANK = 1.6
ECHO = 2.2
"""A long message whose word pairs are all known. It falls with the square of their share."""
SMALL_TALK = 1.0
"""The most that a short message in other words can weigh."""
CHATTER = 2.0
"""The least that a message weighs in a run of small talk."""
NEW_VALUE = -0.5
REWRITE = -0.5
"""A repeated review was answered with a text written anew."""
REVISION = -3.0
EDIT = -1.5
SMALL_EDIT = 0.2
"""Up to this share of changed sentences, any change is an edit."""

# Any two texts in one language have something in common, so this much weight is forgiven.
_ORDINARY_ECHO = 0.1
_ORDINARY_SMALL_TALK = 0.4
_ANEW = 0.25
"""The most known word pairs, as a share, in a text that was written anew."""
# Sizes, in different words.
_PROMPT = 3
_BRIEF = 40
_ESSAY = 80

_Kind = Literal["progress", "rewording", "blank", "repeat"]


class Finding(Struct, frozen=True):
    kind: _Kind
    weight: float
    excused_by: float = CERTAIN
    """The message is free in a lap whose best message weighs no more than this."""


PROGRESS = Finding("progress", float("-inf"))
NO_PROGRESS = Finding("repeat", REPEAT, 0.0)
_QUOTATION = Finding("repeat", SMALL_TALK, 1.0)
_NEVER = float("-inf")


def weigh(reading: Reading, handler: int, memory: Memory) -> Finding:
    """Judge a message, and add it to the memory."""
    if reading.blank:
        # Silence is a way to say "go on" only to a side that keeps bringing something new.
        return Finding("blank", BLANK, 0.0 if memory.fresh >= 2 else CERTAIN)
    sketch = reading.sketch
    standing = memory.last_given(handler) == reading.digest
    finding = _as_repeat(reading, handler, standing, memory)
    prompted = memory.ends_in_repeat()
    memory.add_delivery(reading.digest, handler)
    if sketch is None:
        memory.chatter = 0.0
        return finding or PROGRESS
    finding = finding or _weigh_words(sketch, reading.values, prompted, memory)
    if finding.weight <= REVISION:
        memory.chatter = 0.0
    elif not standing:
        chatter.follow(sketch, reading.asks, finding.kind == "progress", memory)
        if chatter.is_small_talk(memory):
            memory.stale = max(memory.stale, chatter.RUN - 1)  # the run so far was small talk too
            kind: _Kind = "repeat" if finding.kind == "repeat" else "rewording"
            return Finding(kind, max(finding.weight, CHATTER), _NEVER)
    return finding


def _as_repeat(reading: Reading, handler: int, standing: bool, memory: Memory) -> Finding | None:
    receivers = memory.receivers(reading.digest)
    if not receivers:
        return None
    size = reading.sketch.size if reading.sketch else SHORT + 1
    # A standing prompt such as "next" asks less of the other side than unchanged work does.
    prompt = size <= _PROMPT or (size <= SHORT and standing)
    weight = REPEAT_AGAIN if receivers.count(handler) > 1 else REPEAT
    return Finding("repeat", weight, 1.0 if prompt else 0.0)


def _weigh_words(sketch: Sketch, values: bytes, prompted: bool, memory: Memory) -> Finding:
    earlier = memory.sketches
    new_values = len(unseen(set(hashes(values)), [memory.values]))
    if not new_values and pads(sketch, earlier):
        memory.add_content(sketch, values)
        return NO_PROGRESS
    if earlier and not (new_values or prompted) and quotes(sketch, earlier[0]):
        return _QUOTATION
    echo = _beyond_chance(share_seen(set(hashes(sketch.pairs)), pairs_of(earlier)), sketch, earlier)
    if sketch.size > SHORT:
        finding = _weigh_long(sketch, echo, new_values, earlier)
    else:
        finding = PROGRESS if new_values else _weigh_short(sketch, memory)

    if finding is not PROGRESS and revises(sketch, earlier):
        finding = Finding("progress", min(finding.weight, REVISION))
    elif finding.kind == "rewording" and fills_a_form(sketch, earlier):
        finding = Finding("progress", min(finding.weight, NEW_VALUE if sketch.size <= SHORT else 0))
    elif finding.kind == "rewording" and prompted and echo <= _ANEW and not sketch.terse:
        finding = Finding("rewording", min(finding.weight, REWRITE))

    # A turn of middling length can be all new and still only ask whether anyone is there.
    fresh = finding.weight <= 0 and not SHORT < sketch.size <= _ESSAY
    memory.fresh = memory.fresh + 1 if fresh else 0
    memory.add_content(sketch, values)
    return finding


def _weigh_long(sketch: Sketch, echo: float, new_values: int, earlier: list[Sketch]) -> Finding:
    weight = _echo_weight(echo) + NEW_VALUE * min(new_values, 8)
    if total := len(hashes(sketch.sentences)):
        edited = changed_sentences(sketch, earlier) <= min(total / 2, max(1, SMALL_EDIT * total))
    else:  # a list or a table: only its pairs can show that it is an earlier one, edited
        edited = echo >= 1 - SMALL_EDIT
    return (
        Finding("progress", min(weight, EDIT)) if edited else Finding("rewording", weight, _NEVER)
    )


def _weigh_short(sketch: Sketch, memory: Memory) -> Finding:
    earlier = memory.sketches
    words, pairs = set(hashes(sketch.words)), set(hashes(sketch.pairs))
    new_pairs = unseen(pairs, pairs_of(earlier))
    # Known values in a new order are new too: a move on a board, a cell of a grid.
    if sketch.order and not new_pairs and all(sketch.order != other.order for other in earlier):
        return PROGRESS

    form_words, form_pairs = _form(sketch, earlier)
    words -= form_words
    pairs -= form_pairs
    known = share_seen(words, words_of(earlier))
    echo = 1 - len(pairs & new_pairs) / len(pairs) if pairs else known
    echo = _beyond_chance(echo, sketch, earlier)
    if _recombines(len(pairs), echo, known, memory):
        return Finding("progress", -1.0)

    # A few words hold few pairs, so small talk also shows in the words that both sides use.
    others = [other for other in earlier if other.handler != sketch.handler]
    shared = sum(word in words for word in hashes(b"".join(words_of(others))))
    refrain = shared / max(1, len(others) * len(words))
    if chatter.are_records([sketch, *earlier]):
        refrain = 0.0
    weight = min(SMALL_TALK, 4 * echo + 8 * refrain - _ORDINARY_SMALL_TALK)
    if any(other.size > _BRIEF for other in earlier[:2]):
        weight = min(weight, _echo_weight(echo))  # a short turn between long ones is no small talk
    return Finding("rewording", weight)


def _form(sketch: Sketch, earlier: list[Sketch]) -> tuple[set[int], set[int]]:
    """The words and pairs that a handler is told every time: the form, not the message."""
    own = to_same_handler(sketch, earlier)[:2]
    if len(own) < 2:  # too early to know, unless a whole phrase comes straight back
        own = [sketch, *earlier[:1]]
        if len(own) < 2 or len(set(hashes(sketch.pairs)).intersection(hashes(own[1].pairs))) < 3:
            return set(), set()
    last, before = own
    return (
        set(hashes(last.words)).intersection(hashes(before.words)),
        set(hashes(last.pairs)).intersection(hashes(before.pairs)),
    )


def _recombines(pairs: int, echo: float, known: float, memory: Memory) -> bool:
    """Prose that reuses words reuses phrases. Lists and moves put known words in new orders."""
    fade, least_share, chance = 0.92, 0.2, 1.25
    memory.pairs_echoed = memory.pairs_echoed * fade + pairs * echo
    memory.pairs_possible = memory.pairs_possible * fade + pairs * known**2
    return memory.pairs_echoed + chance < least_share * memory.pairs_possible


def _echo_weight(echo: float) -> float:
    return ECHO * echo**2 - _ORDINARY_ECHO


def _beyond_chance(echo: float, sketch: Sketch, earlier: list[Sketch]) -> float:
    """A small vocabulary makes few pairs, so some come again by chance. That is no echo."""
    sketches = [sketch, *earlier]
    heard = len(set(hashes(b"".join(words_of(sketches)))))
    vocabulary = max(1, heard, *(each.size for each in sketches))
    chance = 1 - exp(-sum(max(0, other.length) for other in earlier) / vocabulary**2)
    return echo if echo > 1.5 * chance else 0.0
