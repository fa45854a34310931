"""Reduce a payload of any kind and size to a few dozen hashes and flags.

JSON is read as text and never parsed, so nesting costs nothing and a cut piece reads like a whole.
A change to what is hashed here needs a new `memory.VERSION`.
"""

import re
from collections.abc import Iterable
from itertools import pairwise
from zlib import crc32

from msgspec import Struct

from .noise import without_noise

READ_BYTES = 4608
"""A larger payload can only be the same or different."""
DIGEST_BYTES = 3
"""With two, a long run would now and then take its one new message of a lap for a repeat."""

_PAIRS_KEPT = 32
_WORDS_KEPT = 20
_EDGE_BYTES = 2048
_STEM = 5
_UNPUNCTUATED_SENTENCE = 8
_FAILURE_WITHIN = 200

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
# `\w` leaves out accents and the vowel signs of Indic scripts.
_WORD = re.compile(rf"[\w\u0300-\u036f\u0900-\u0963\u0970-\u0dff{_UNSPACED}]+")
_TO_ASCII_PUNCTUATION = {0x3002: ". ", 0x964: ".", 0xFF01: "! ", 0xFF1F: "? ", 0x61F: "?"}
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\++[nrt"/]?')
_KEY = re.compile(r'"[\w .$@-]{1,64}+": ?')
# A piece of text ends with a sentence, a line or a JSON string. Only the first is captured.
_PIECE_END = re.compile(r'([.!?:…](?![^\s"*)])|,\n)|\n|"(?= *+[,}\]])')
_CODE = re.compile(r"[=(){}|<>/\[]")
# A value is code in backticks, a path, and a word with a digit or an underscore.
_VALUE = re.compile(r"`[^`]++`|(?<!\w)(?:\w++(?:[./]\w++)++|[^\W\d_]*+[\d_]\w*+)")
_VALUE_HINT = re.compile(r"[`./\d_]")
_FRIENDLY = re.compile("[!\u2728\u2764\U0001f300-\U0001faff]|thank|grateful|farewell|goodbye")
# Tools report failure in English, whatever the language of the agent.
_FAILURE = re.compile(
    "error|fail|invalid|exception|denied|refused|unavailable|timed out|cannot|unable"
    "|traceback|not found|no such|no match|wrong|incorrect"
)
_ERROR_FIELD = re.compile(r'error": ?(?:"\w|\{\s*"|true)')


class Content(Struct, frozen=True):
    """A message has two parts. Its prose is its sentences, and its action is all the rest.

    A sample is the smallest hashes, cut to 16 bits, so like messages have like samples.
    """

    digest: bytes
    """A hash of everything but the noise."""
    length: int = 0
    """The words in all."""
    pairs: tuple[int, ...] = ()
    """A sample of the words that follow each other. Empty if the payload is not read as text."""
    pair_count: int = 0
    pairs_digest: int = 0
    words: tuple[int, ...] = ()
    """A sample of the different words of the prose, or of the action if it has no prose."""
    word_count: int = 0
    prose_length: int = 0
    action_digest: int = 0
    action_length: int = 0
    values_digest: int = 0
    """A hash of its numbers, paths and names from code."""
    asks: bool = False
    friendly: bool = False
    """It has an exclamation mark, an emoji, or thanks or a goodbye in English."""
    reports_failure: bool = False


def read(body: bytes) -> Content:
    if len(body) > READ_BYTES:
        # Every byte counts, but only the ends, where envelopes keep it, are cleared of noise.
        ends = (body[:_EDGE_BYTES] + b"\n" + body[-_EDGE_BYTES:]).decode("latin-1")
        middle = crc32(memoryview(body)[_EDGE_BYTES:-_EDGE_BYTES])
        return opaque(without_noise(ends).encode() + middle.to_bytes(4))
    try:
        return _read_text(without_noise(_ESCAPES.sub(_unescape, body.decode())).casefold())
    except UnicodeDecodeError:
        return opaque(body)


def opaque(body: bytes) -> Content:
    """Content that can only be the same or different."""
    return Content(crc32(body).to_bytes(4)[:DIGEST_BYTES])


def _read_text(text: str) -> Content:
    digest = opaque(text.encode()).digest
    has_error_field = bool(_ERROR_FIELD.search(text, 0, _FAILURE_WITHIN))
    text = _KEY.sub("\n", text)
    if not text.isascii():
        text = _UNSPACED_RUN.sub(_as_words, text.translate(_TO_ASCII_PUNCTUATION))
    words, prose, action = _split(text)
    pairs = _hashes(map(" ".join, pairwise(["", *words, ""])))
    stems = _hashes({word[:_STEM] for word in set(prose or words)})
    return Content(
        digest,
        length=len(words),
        pairs=tuple(each & 0xFFFF for each in pairs[:_PAIRS_KEPT]),
        pair_count=len(pairs),
        pairs_digest=sum(pairs) & 0xFFFF,
        words=tuple(each & 0xFFFF for each in stems[:_WORDS_KEPT]),
        word_count=len(stems),
        prose_length=len(prose),
        action_digest=_digest(action),
        action_length=len(action),
        values_digest=_digest(_VALUE.findall(text)),
        asks="?" in text,
        friendly=bool(_FRIENDLY.search(text)),
        reports_failure=has_error_field or bool(_FAILURE.search(text, 0, _FAILURE_WITHIN)),
    )


def _split(text: str) -> tuple[list[str], list[str], list[str]]:
    """All the words, those of the prose, and those of the action."""
    words: list[str] = []
    prose: list[str] = []
    action: list[str] = []
    parts = [*_PIECE_END.split(text), None]
    for piece, sentence_end in zip(parts[::2], parts[1::2], strict=True):
        if piece and (found := _WORD.findall(piece)):
            words += found
            if sentence_end or (len(found) >= _UNPUNCTUATED_SENTENCE and not _CODE.search(piece)):
                prose += found
                action += _VALUE.findall(piece) if _VALUE_HINT.search(piece) else ()
            else:
                action += found
    return words, prose, action


def _unescape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape.startswith("\\u"):
        return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "replace")
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[-1], escape[-1])


def _as_words(run: re.Match[str]) -> str:
    """Where no spaces mark the words, each two characters stand for one."""
    return f" {' '.join(map(''.join, pairwise(run[0]))) or run[0]} "


def _hashes(tokens: Iterable[str]) -> list[int]:
    """Sorted by all 32 bits, which leaves the 16 low bits of the smallest unbiased."""
    return sorted(set(map(crc32, map(str.encode, tokens))))


def _digest(tokens: list[str]) -> int:
    """0 if there are none."""
    return crc32(" ".join(tokens).encode()) & 0xFFFF
