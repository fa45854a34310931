"""Compare one message with the memory of its cycle: what does it bring that is new?"""

from enum import IntFlag, auto
from math import sqrt

from msgspec import Struct

from .content import DIGEST_BYTES, Content
from .memory import Memory, Sample, refreshed, unpacked
from .trail import PATH_HOPS

# How many of each the memory keeps.
_ACTIONS = 32
_PAIRS = 256
_WORDS = 52
_SAMPLES = 4

# Sizes, in words.
_SHORT_ACTION = 12
_LONGEST_COMMAND = 30
_SENTENCE = 12
_EXPLANATION = 20
_LONG_TEXT = 40

# Shares of a message's word pairs.
_SAID_BEFORE = 0.15
_NEW_QUESTION = 0.5
_MOSTLY_NEW = 0.7
_ALL_NEW = 0.97

_WORK = -0.25
"""The `chat` of a message that is no small talk."""


class Sign(IntFlag):
    NONE = 0
    ACTS = auto()
    """Its action is not one of the recent ones."""
    VARIANT = auto()
    """It is an earlier message with something else in its blanks."""
    STEP = auto()
    """It is a bare new action, or a version that builds on the last one."""
    EXPLAINED = auto()
    """It has a few sentences of prose, as an agent's reasoning does."""
    INSISTS = auto()
    """It gives a known command with a known explanation, or the same long text again."""
    FAILS = auto()
    """It reports a known failure."""
    CHATTY = auto()
    """It sounds friendly, or says a sentence from earlier in the conversation."""


class Novelty(Struct, frozen=True):
    share: float = 0.0
    """Of its word pairs, the share that is new."""
    worth: float = 0.0
    """The new pairs, over the square root of all pairs. So a long text needs a smaller share."""
    signs: Sign = Sign.NONE
    chat: float = _WORK
    """Up to 1 for a pleasantry."""


PROGRESS = Novelty(1.0, 2.0, Sign.STEP | Sign.ACTS, chat=-1.0)
REPEAT = Novelty()


def compare(content: Content, party: int, lap: int, memory: Memory) -> Novelty:
    """Judge a message, and add it to the memory."""
    starts = range(0, len(memory.digests), DIGEST_BYTES)
    digests = [memory.digests[start : start + DIGEST_BYTES] for start in starts]
    memory.digests = (content.digest + memory.digests)[: PATH_HOPS * DIGEST_BYTES]
    if not content.pairs:
        return REPEAT if content.digest in digests else PROGRESS

    pairs, actions = unpacked(memory.pairs), unpacked(memory.actions)
    if content.digest in digests or _has_the_same_pairs(content, memory.samples):
        standing = digests[lap - 1 : lap] == [content.digest]
        novelty = _as_repeat(content, standing)
    else:
        new = sorted(set(content.pairs).difference(pairs))
        novelty = _as_new(content, party, len(new) / len(content.pairs), memory)
        new_first = refreshed(new, content.pairs, len(content.pairs))
        sample = Sample(party, content.length, content.pairs_digest, new_first, len(new))
        memory.samples = [sample, *memory.samples][:_SAMPLES]

    memory.actions = refreshed((content.action_digest, content.values_digest), actions, _ACTIONS)
    memory.pairs = refreshed(content.pairs, pairs, _PAIRS)
    said = refreshed(content.words, unpacked(memory.own_words), _WORDS)
    memory.own_words, memory.other_words = memory.other_words, said
    return novelty


def _has_the_same_pairs(content: Content, samples: list[Sample]) -> bool:
    """As when errors quote each other, or when a text changes only in its punctuation."""
    return any(
        sample.pairs_digest == content.pairs_digest
        and (sample.length < content.length or content.prose_length >= _EXPLANATION)
        for sample in samples
    )


def _as_repeat(content: Content, standing: bool) -> Novelty:
    """A standing message is the one that this party got last time too, such as "next"."""
    signs = _signs_if_said_before(content, changed=False)
    if standing and content.prose_length > _LONG_TEXT and content.action_length <= _LONGEST_COMMAND:
        signs |= Sign.INSISTS
    if content.prose_length >= _EXPLANATION:
        signs |= Sign.EXPLAINED
    if content.friendly or (content.prose_length and not standing):
        signs |= Sign.CHATTY
    return Novelty(signs=signs, chat=_WORK if standing or content.reports_failure else 1.0)


def _as_new(content: Content, party: int, share: float, memory: Memory) -> Novelty:
    actions = (0, *unpacked(memory.actions))
    acts = content.action_digest not in actions
    explained = content.prose_length >= _EXPLANATION
    short = content.action_length <= _SHORT_ACTION
    signs = edit = _as_edit(content, party, share, acts, memory.samples)
    if share <= _SAID_BEFORE:
        signs |= _signs_if_said_before(content, changed=acts or bool(edit))
    if signs & Sign.FAILS:
        # A failure with a change in it must be a tool's reply. Or it is work about failures.
        is_reply = _follows_a_command(memory) and (acts or not explained)
        signs &= ~(Sign.STEP if is_reply else Sign.FAILS)
    if acts:
        signs |= Sign.ACTS
        if not explained and not signs & Sign.FAILS and (short or edit or share > _SAID_BEFORE):
            signs |= Sign.STEP
        elif short:
            signs |= Sign.VARIANT
    if explained:
        signs |= Sign.EXPLAINED
    if content.friendly:
        signs |= Sign.CHATTY

    works = (
        content.values_digest not in actions
        or (content.asks and share > _NEW_QUESTION)
        # Chat has a few words outside its sentences too, such as "Dear friend" or "(silence)".
        or (acts and content.length > 3 and not explained)
        or (edit and share <= _MOSTLY_NEW and content.prose_length > _SENTENCE)
    )
    chat = _WORK if works else _chat(content, share, memory)
    return Novelty(share, share * sqrt(content.pair_count), signs, chat)


def _follows_a_command(memory: Memory) -> bool:
    last = Sign(memory.signs[0] if memory.signs else 0)
    return bool(last & Sign.EXPLAINED and last & (Sign.ACTS | Sign.INSISTS))


def _signs_if_said_before(content: Content, changed: bool) -> Sign:
    signs = Sign.FAILS if content.reports_failure else Sign.NONE
    command = not changed and 0 < content.action_length <= _LONGEST_COMMAND
    return signs | Sign.INSISTS if command and content.prose_length >= _EXPLANATION else signs


def _as_edit(content: Content, party: int, share: float, acts: bool, samples: list[Sample]) -> Sign:
    """An edit puts in something new, where a rewording swaps in phrases that were used before."""
    pairs, signs = set(content.pairs), Sign.NONE
    last = next((sample for sample in samples if sample.party == party), None)
    for sample in samples:
        old = unpacked(sample.pairs)
        changed = len(pairs.difference(old)) / len(pairs)
        edited, small = share >= changed / 2, changed <= 1 / 2
        if sample is last and edited and small:
            kept = len(pairs.intersection(old[: sample.new]))
            # It builds on the last change. A change can be too small to show in the sample.
            if kept >= 0.7 * max(sample.new, changed > _SAID_BEFORE):
                return Sign.STEP if acts or content.length > _LONG_TEXT else Sign.VARIANT
        # A short text has the length of another by chance.
        same_form = content.length == sample.length and (small or len(pairs) > _SENTENCE or acts)
        refilled = same_form and (acts or edited)
        if refilled or (acts and small and share >= 0.85 * changed):
            signs = Sign.VARIANT
    return signs


def _chat(content: Content, share: float, memory: Memory) -> float:
    """Pleasantries are short, or are made of the other side's words and known phrases."""
    if not content.words:
        return 0.0
    shared = len(set(content.words).intersection(unpacked(memory.other_words)))
    likeness = shared / len(content.words) + 3 / content.word_count
    most = 0.0 if share > _ALL_NEW and content.prose_length > _SENTENCE else 1.0
    # Any two texts on one subject have about a third of their words in common.
    return max(_WORK, min(most, (likeness - 0.3) * 5))
