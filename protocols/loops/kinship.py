"""How a message is related to earlier ones: a new version, a quotation, a form filled again."""

from collections.abc import Iterable
from math import sqrt

from .sketch import PAIRS_KEPT, SHORT, Sketch, hashes

# In words.
_LEAST_DRAFT = 6
_LEAST_SENTENCE = 4
_LONGEST_NOTE = 48


def revises(sketch: Sketch, earlier: list[Sketch]) -> bool:
    """Whether this and the handler's last two messages are versions of a draft that moves on.

    A draft keeps its length or only grows, and builds on its last change. A message that is said
    again in other words does neither.
    """
    own = to_same_handler(sketch, earlier)
    pairs = set(hashes(sketch.pairs))
    if len(own) < 2 or sketch.length < _LEAST_DRAFT or not unseen(pairs, pairs_of(earlier)):
        return False
    last, before = own[:2]
    drift = max(abs(sketch.length - last.length), abs(sketch.length - before.length))
    alike = _words_kept(last, sketch) >= 0.5
    last_change = unseen(set(hashes(last.pairs)), [before.pairs])
    builds = share_seen(last_change, [sketch.pairs]) >= 1 / 3
    if alike and not drift and (builds or not sketch.terse):
        return True
    # Thanks and goodbyes drift too, but on both sides. A draft gets a repeat or a short note.
    reply = earlier[0]
    if reply is not last and (reply.size > SHORT or sketch.terse):
        return False
    if min(sketch.length - last.length, last.length - before.length) >= _LEAST_SENTENCE:
        return _contains(sketch, last)
    return alike and builds and drift <= 1 + sketch.length / 10


def quotes(sketch: Sketch, previous: Sketch) -> bool:
    """Whether this is the message before, sent on with a note or in another envelope."""
    if previous.handler == sketch.handler:
        return False
    if sketch.words and _same_phrases(sketch, previous):
        return sketch.length == previous.length
    return (
        previous.length >= _LEAST_DRAFT
        and 0 < sketch.length - previous.length <= _LONGEST_NOTE
        and _contains(sketch, previous)
    )


def pads(sketch: Sketch, earlier: list[Sketch]) -> bool:
    """Whether this is the handler's last message, with more of the same words in the same order."""
    own = to_same_handler(sketch, earlier)
    if not own or sketch.size > SHORT:
        return False
    return sketch.length > own[0].length and _same_phrases(sketch, own[0])


def fills_a_form(sketch: Sketch, earlier: list[Sketch]) -> bool:
    """Whether this is an earlier message again, with unheard words in its blanks."""
    words = set(hashes(sketch.words))
    if sketch.terse and len(earlier) > 2:  # what every message has is the envelope
        words -= words.intersection(*map(hashes, words_of(earlier)))
    last = next(iter(to_same_handler(sketch, earlier)), None)
    matches = 0
    for other in earlier:
        if other.length == sketch.length and sketch.size <= SHORT:
            room = min(len(words) - 2, len(words) // 2)
        elif other is last:
            room = 1 if sketch.size > SHORT else min(len(words) - 3, len(words) // 2)
        else:
            continue
        filling = words.difference(hashes(other.words))
        if 0 < len(filling) <= room and share_seen(filling, words_of(earlier)) <= 0.25:
            matches += 1
    return matches >= (2 if sketch.terse else 1)  # a few words can match once by accident


def changed_sentences(sketch: Sketch, earlier: list[Sketch]) -> int:
    """How many of its sentences are not in the nearest earlier message."""
    sentences = set(hashes(sketch.sentences))
    differences = (sentences.difference(hashes(other.sentences)) for other in earlier)
    changed = min(differences, key=len, default=sentences)
    written = unseen(changed, (other.sentences for other in earlier))
    # Old sentences put together in another way are no edit.
    return len(changed if len(written) * 2 >= len(changed) else sentences)


def to_same_handler(sketch: Sketch, earlier: list[Sketch]) -> list[Sketch]:
    return [other for other in earlier if other.handler == sketch.handler]


def words_of(sketches: list[Sketch]) -> list[bytes]:
    return [sketch.words for sketch in sketches]


def pairs_of(sketches: list[Sketch]) -> list[bytes]:
    return [sketch.pairs for sketch in sketches]


def unseen(sample: set[int], earlier: Iterable[bytes]) -> set[int]:
    return sample.difference(hashes(b"".join(earlier)))


def share_seen(sample: set[int], earlier: Iterable[bytes]) -> float:
    return 1 - len(unseen(sample, earlier)) / len(sample) if sample else 1.0


def _same_phrases(one: Sketch, other: Sketch) -> bool:
    return (one.words, one.pairs) == (other.words, other.pairs)


def _contains(whole: Sketch, part: Sketch) -> bool:
    # In a sample of fixed size, what was added pushes out some of what was there.
    room = min(1.0, max(PAIRS_KEPT, part.length) / max(1, whole.length))
    return bool(part.pairs) and share_seen(set(hashes(part.pairs)), [whole.pairs]) >= 0.9 * room


def _words_kept(last: Sketch, sketch: Sketch) -> float:
    if last.words and sketch.words:
        return share_seen(set(hashes(last.words)), [sketch.words])
    return sqrt(share_seen(set(hashes(last.pairs)), [sketch.pairs]))  # a pair needs both its words
