"""Reduce a payload of any kind and size to about a hundred hashes.

JSON is read as text, never parsed, so nesting costs nothing and a cut piece reads like a whole.
A change to what is hashed here needs a new `memory.VERSION`.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from math import ceil
from struct import pack, unpack
from zlib import crc32

from msgspec import Struct

from .noise import without_noise

READ_BYTES = 6144
"""A larger payload can only be the same or different."""
SHORT = 24
"""The most different words that a short message has."""
TERSE = 4
"""The most words that the phrases of a terse message have, on average."""
PAIRS_KEPT = 80

_EDGE_BYTES = 2048
_WORDS_KEPT = 48
_SENTENCES_KEPT = 24
_VALUES_KEPT = 16
_LONGEST_SENTENCE = 40
_STEM = 5

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# Accents and the vowel signs of Indic scripts, which `\w` leaves out.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0970-\u0dff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_WORD = re.compile(rf"(?:[^\W\d_]+|[{_MARKS}{_UNSPACED}]+)+")
_ASCII_WORD = re.compile("[a-z]+")  # the same, at a third of the cost
_SENTENCE_END = re.compile(r'[.!?\n"\u3002\uff01\uff1f\u0964\u061f](?:(?<![.!?])|\s)')
_PHRASE = re.compile(r'[^\W\d_][^.!,;\n"\u3001\u3002\uff01\uff0c\u0964\u060c\u2014]*')
_QUESTION = re.compile(r"[?\uff1f\u061f]")
_EXCLAMATION = re.compile(r"[!\uff01]")
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\[nrt"\\/]')
_KEY = re.compile(r'"[\w .$@-]{1,64}": ?')
# In JSON, a string that is one token (a name, a status, a path) is a value, as a number is.
_LITERAL = re.compile(r'"[\w./:@?&=%#+~-]{0,255}\w/?"|(?:true|false|null)(?=\s*[,}\]])', re.ASCII)
_NUMBER = re.compile(r"[-\d](?:(?<=\d)|\d)\d*(?:\.\d+)?")


class Sketch(Struct, frozen=True, array_like=True):
    """What is remembered of a message: samples of 16-bit hashes, alike for like messages."""

    handler: int = 0
    size: int = 0
    """How many different words it has."""
    length: int = 0
    """How many words in all."""
    words: bytes = b""
    """Empty if there are too many to keep."""
    pairs: bytes = b""
    """Words that follow each other."""
    sentences: bytes = b""
    """Empty if the message is short."""
    order: int = 0
    """A hash of all its values, in their order."""
    phrase: int = 0
    """How many words stand between two punctuation marks, on average."""

    @property
    def terse(self) -> bool:
        return self.size <= SHORT and self.phrase <= TERSE


class Reading(Struct, frozen=True):
    digest: int
    """A hash of everything but the noise."""
    sketch: Sketch | None = None
    """None if the content is not read as words."""
    values: bytes = b""
    blank: bool = False
    asks: bool = False


def read(body: bytes, handler: int) -> Reading:
    if len(body) > READ_BYTES:
        return Reading(_digest_of_large(body))
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return opaque(body)
    if "\\" in text:
        text = _ESCAPES.sub(_unescape, text)
    text = without_noise(text)
    digest = crc32(text.encode(errors="surrogatepass")) & 0xFFFF
    text = _KEY.sub("\n", text).casefold()
    if not text.strip(' \t\r\n{}[]"'):
        return Reading(digest, blank=True)
    values = _LITERAL.findall(text)
    prose = _LITERAL.sub("\n", text) if values else text
    values += _NUMBER.findall(prose)
    sketch, asks = _sketch(prose, values, handler), bool(_QUESTION.search(prose))
    return Reading(digest, sketch, _sample(values, _VALUES_KEPT), asks=asks)


def opaque(content: bytes) -> Reading:
    """Content that can only be the same or different."""
    return Reading(crc32(content) & 0xFFFF)


def hashes(sample: bytes) -> tuple[int, ...]:
    count = len(sample) // 2
    return unpack(f">{count}H", sample[: count * 2])


def packed(values: list[int]) -> bytes:
    return pack(f">{len(values)}H", *values)


def _digest_of_large(body: bytes) -> int:
    """Every byte counts, but only the ends, where envelopes keep it, are cleared of noise."""
    ends = (body[:_EDGE_BYTES] + b"\n" + body[-_EDGE_BYTES:]).decode("latin-1")
    middle = crc32(memoryview(body)[_EDGE_BYTES:-_EDGE_BYTES])
    return crc32(without_noise(ends).encode(), middle) & 0xFFFF


def _sketch(prose: str, values: list[str], handler: int) -> Sketch:
    unspaced = "" if prose.isascii() else "".join(_UNSPACED_RUN.findall(prose))
    characters = set(unspaced)
    if characters:
        prose = _UNSPACED_RUN.sub(_as_words, prose)
    words_of = (_ASCII_WORD if prose.isascii() else _WORD).findall
    sentences = [words_of(part) for part in _SENTENCE_END.split(prose) if part]
    words = {word[:_STEM] for sentence in sentences for word in sentence}
    pairs = {f"{a} {b}" for sentence in sentences for a, b in pairwise(sentence)}
    size = max(len(words) - len(characters) // 3, len(words) // 2)
    length = sum(map(len, sentences))
    # An exclamation is a word that pleasantries share in most languages.
    words |= characters | set(_EXCLAMATION.findall(prose))
    return Sketch(
        handler,
        size,
        length,
        _sample(words, _WORDS_KEPT) if size <= _WORDS_KEPT else b"",
        _sample(pairs, PAIRS_KEPT),
        _sample(map(" ".join, _pieces(sentences)), _SENTENCES_KEPT) if size > SHORT else b"",
        crc32(" ".join(values).encode()) & 0xFFFF,
        ceil((length - len(unspaced) // 2) / max(1, len(_PHRASE.findall(prose)))),
    )


def _unescape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape[1] == "u":
        return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "surrogatepass")
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1])


def _as_words(run: re.Match[str]) -> str:
    """Where no spaces mark the words, each two characters stand for one."""
    return f" {' '.join(map(''.join, pairwise(run[0]))) or run[0]} "


def _pieces(sentences: list[list[str]]) -> Iterator[list[str]]:
    for sentence in sentences:
        start = 0
        if len(sentence) > _LONGEST_SENTENCE:
            # Cut between words chosen by their hash, so that an edit moves no other cut.
            for end, (a, b) in enumerate(pairwise(sentence), 1):
                if crc32(f"{a} {b}".encode()) % 7 == 0:
                    yield sentence[start:end]
                    start = end
        if len(sentence) - start >= 3:
            yield sentence[start:]


def _sample(tokens: Iterable[str], count: int) -> bytes:
    """Choose by the high bits and keep the low ones, which the choice leaves unbiased."""
    chosen = sorted(set(map(crc32, map(str.encode, tokens))))[:count]
    return packed([value & 0xFFFF for value in chosen])
