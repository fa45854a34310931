"""Weigh one message against the memory of its cycle: what does it bring that is new?

Weights are in the unit of `patience`: above zero they count towards a stop, below it they pay
suspicion back. `benchmarks/loops.py` measures the effect of a change to any of them.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from .memory import Memory
from .sketch import SHORT, Reading, Sketch, hashes

CERTAIN = -100.0
"""Where progress ranks among the weights of a lap, however little it pays back."""

REPEAT = 2.0
REPEAT_AGAIN = 4.0
"""The third time, and later, that a handler gets the same content."""
BLANK = 1.6
ECHO = 2.2
"""A long message whose word pairs are all known. It falls with the square of their share."""
SMALL_TALK = 1.1
"""The most that a short message in other words can weigh."""
NEW_VALUE = -0.5
EDIT = -3.0
SMALL_EDIT = 0.2
"""Up to this share of changed sentences, any change is an edit."""

# Any two texts in one language have something in common, so this much weight is forgiven.
_ORDINARY_ECHO = 0.1
_ORDINARY_SMALL_TALK = 0.4
# Sizes, in different words.
_PROMPT = 3
_BRIEF = 40
_ESSAY = 80


class Finding(Struct, frozen=True):
    kind: Literal["progress", "rewording", "blank", "repeat"]
    weight: float
    excused_by: float = CERTAIN
    """The message is free in a lap whose best message weighs no more than this."""


PROGRESS = Finding("progress", float("-inf"))
NO_PROGRESS = Finding("repeat", REPEAT, 0.0)


def weigh(reading: Reading, handler: int, memory: Memory) -> Finding:
    """Judge a message, and add it to the memory."""
    if reading.blank:
        # Silence is a way to say "go on" only to a side that keeps bringing something new.
        return Finding("blank", BLANK, 0.0 if memory.fresh >= 2 else CERTAIN)
    sketch = reading.sketch
    finding = _as_repeat(reading, handler, memory)
    prompted = memory.ends_in_repeat()
    memory.add_delivery(reading.digest, handler)
    if finding or sketch is None:
        return finding or PROGRESS
    new_values = len(_unseen(set(hashes(reading.values)), [memory.values]))
    if sketch.size > SHORT:
        finding = _weigh_long(sketch, new_values, prompted, memory.sketches)
    else:
        finding = PROGRESS if new_values else _weigh_short(sketch, memory)
    # A turn of middling length can be all new and still only ask whether anyone is there.
    fresh = finding.weight <= 0 and not SHORT < sketch.size <= _ESSAY
    memory.fresh = memory.fresh + 1 if fresh else 0
    memory.add_content(sketch, reading.values)
    return finding


def _as_repeat(reading: Reading, handler: int, memory: Memory) -> Finding | None:
    receivers = memory.receivers(reading.digest)
    if not receivers:
        return None
    size = reading.sketch.size if reading.sketch else SHORT + 1
    # A standing prompt such as "next" asks less of the other side than unchanged work does.
    prompt = size <= _PROMPT or (size <= SHORT and memory.last_given(handler) == reading.digest)
    weight = REPEAT_AGAIN if receivers.count(handler) > 1 else REPEAT
    return Finding("repeat", weight, 1.0 if prompt else 0.0)


def _weigh_long(sketch: Sketch, new_values: int, prompted: bool, earlier: list[Sketch]) -> Finding:
    pairs = set(hashes(sketch.pairs))
    echo = _share_seen(pairs, (other.pairs for other in earlier))
    weight = _echo_weight(echo) + NEW_VALUE * min(new_values, 8)
    changed, total = _changed_sentences(sketch, earlier)
    if not total:  # a list or a table: only its pairs can show that it is an earlier one, edited
        if echo >= 1 - SMALL_EDIT:
            return Finding("progress", min(weight, EDIT))
    elif changed * 2 <= total:
        if changed <= max(1, SMALL_EDIT * total):
            return Finding("progress", min(weight, EDIT))
        # The changed sentences are new ones, not the old in other words.
        if 1 - echo >= changed / total * (0.7 if prompted else 1):
            weight = min(weight, 0.0)
    if prompted and _is_revision(sketch, echo, earlier):
        return Finding("progress", min(weight, EDIT))
    if _fills_a_form(sketch, earlier):
        return Finding("progress", min(weight, 0.0))
    return Finding("rewording", weight, float("-inf"))


def _weigh_short(sketch: Sketch, memory: Memory) -> Finding:
    earlier = memory.sketches
    words, pairs = set(hashes(sketch.words)), set(hashes(sketch.pairs))
    new_pairs = _unseen(pairs, (other.pairs for other in earlier))
    # Known values in a new order are new too: a move on a board, a cell of a grid.
    if sketch.order and not new_pairs and all(sketch.order != other.order for other in earlier):
        return PROGRESS

    form_words, form_pairs = _form(sketch, earlier)
    words -= form_words
    pairs -= form_pairs
    heard = hashes(b"".join([other.words for other in earlier]))
    heard_again = [word for word in heard if word in words]
    known = len(set(heard_again)) / len(words) if words else 1.0
    echo = 1 - len(pairs & new_pairs) / len(pairs) if pairs else known
    # A few words hold few pairs, so small talk also shows in the words it keeps coming back to.
    refrain = len(heard_again) / max(1, len(earlier) * len(words))
    weight = min(SMALL_TALK, 4 * echo + 8 * refrain - _ORDINARY_SMALL_TALK)
    if any(other.size > _BRIEF for other in earlier[:2]):
        weight = min(weight, _echo_weight(echo))  # a short turn between long ones is no small talk

    if _recombines(len(pairs), echo, known, memory):
        return Finding("progress", min(weight, -1.0))
    if _fills_a_form(sketch, earlier):
        return Finding("progress", min(weight, 0.0))
    return Finding("rewording", weight)


def _form(sketch: Sketch, earlier: list[Sketch]) -> tuple[set[int], set[int]]:
    """The words and pairs that a handler is told every time: the form, not the message."""
    own = [other for other in earlier if other.handler == sketch.handler][:2]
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
    fade, least_share, chance = 0.92, 0.4, 2.5
    memory.pairs_echoed = memory.pairs_echoed * fade + pairs * echo
    memory.pairs_possible = memory.pairs_possible * fade + pairs * known**2
    return memory.pairs_echoed + chance < least_share * memory.pairs_possible


def _echo_weight(echo: float) -> float:
    return ECHO * echo**2 - _ORDINARY_ECHO


def _changed_sentences(sketch: Sketch, earlier: list[Sketch]) -> tuple[int, int]:
    """How many of its sentences are not in the nearest earlier message, and of how many."""
    sentences = set(hashes(sketch.sentences))
    differences = (sentences.difference(hashes(other.sentences)) for other in earlier)
    changed = min(differences, key=len, default=sentences)
    written = _unseen(changed, (other.sentences for other in earlier))
    # Old sentences put together in another way are no edit.
    return len(changed if len(written) * 2 >= len(changed) else sentences), len(sentences)


def _is_revision(sketch: Sketch, echo: float, earlier: list[Sketch]) -> bool:
    """Words replaced in place leave a draft as long as it was. Saying it all again seldom does."""
    length = _last_to(sketch.handler, earlier).length
    return echo >= 0.4 and abs(sketch.length - length) <= 0.03 * length


def _last_to(handler: int, earlier: list[Sketch]) -> Sketch:
    return next((other for other in earlier if other.handler == handler), Sketch())


def _fills_a_form(sketch: Sketch, earlier: list[Sketch]) -> bool:
    """Whether this is the handler's last message again, with unheard words in its blanks."""
    last = _last_to(sketch.handler, earlier)
    words = set(hashes(sketch.words))
    filling = words.difference(hashes(last.words))
    room = 1 if sketch.size > SHORT else min(len(words) - 3, len(words) // 2)
    return 0 < len(filling) <= room and _share_seen(filling, (o.words for o in earlier)) <= 0.25


def _unseen(sample: set[int], earlier: Iterable[bytes]) -> set[int]:
    return sample.difference(hashes(b"".join(earlier)))


def _share_seen(sample: set[int], earlier: Iterable[bytes]) -> float:
    return 1 - len(_unseen(sample, earlier)) / len(sample) if sample else 1.0
