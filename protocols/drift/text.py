"""Extract the text to embed from a message, and cut it into a few passages."""

import re
from collections.abc import Collection, Iterator

import msgspec

from .chat import contents, field, is_pin, is_system

PASSAGE_CHARS = 400
MAX_PASSAGES = 6
MAX_VALUES = 2000
NEW_TURNS = 6

_RULED_LINE = re.compile(r"([^\w\s])\1{2,}")
_IDENTIFIER = re.compile(r"\b(?=[a-zA-Z_]*\d)[a-zA-Z\d_]{20,}")
_IDEOGRAPHS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts written without spaces
_WORD = re.compile(rf"[{_IDEOGRAPHS}]{{2}}|(?<![^\W_])[^\W\d_{_IDEOGRAPHS}]{{3,}}(?![a-z]*\d)")
_PHRASE = re.compile(rf"\S\s+\S|[{_IDEOGRAPHS}]{{4}}")
_SMALL_TALK_WORDS = """
    about accepted ack acknowledged again agree agreed ahead all alright also and any anything
    appreciate approved are awesome been but bye can certainly cheers complete completed confirm
    confirmed continue cool correct could course day did does doing don done else excellent false
    fine finished for from get glad going good goodbye got great had happy has have hello help here
    how its just keep know let like look looks lot makes many message moment more much need next
    nice none not noted now null okay one pending perfect please problem proceed ready received
    right roger running see sense should sorry sounds started status step still success sure
    terminate thank thanks that the them then there these they this too true understood very wait
    was welcome well were what when which who will with work working would yes you your
"""
_SMALL_TALK = frozenset(_SMALL_TALK_WORDS.split())


def text_of(content: str | bytes, *, ignore: Collection[str] = ()) -> str:
    """Return the text of a message body.

    In JSON, only strings of several words count, since a single word is a name, an id or a status.
    Strings in `ignore` count only if there are no others. The meter passes the intent there,
    because a copy of the intent does not show that the work is on task.
    """
    if isinstance(content, str):
        return content
    try:
        values = list(filter(_PHRASE.search, _strings(msgspec.json.decode(content))))
    except (ValueError, RecursionError):
        try:
            return "" if b"\0" in content else content.decode()
        except UnicodeDecodeError:
            return ""
    return "\n".join([value for value in values if value not in ignore] or values)


def passages(text: str) -> list[str]:
    """A few stretches of the text, spread evenly from its start to its end."""
    if len(text) > (enough := 4 * PASSAGE_CHARS) * MAX_PASSAGES:
        text = " ".join(_spread(text, enough, MAX_PASSAGES))
    text = text.encode(errors="replace").decode()  # tokenisers refuse lone surrogates
    text = " ".join(_IDENTIFIER.sub(" ", _RULED_LINE.sub(" ", text)).split())
    count = min(MAX_PASSAGES, round(len(text) / PASSAGE_CHARS))
    if count <= 1:
        return [text] if text else []
    return _spread(text, min(len(text) // count, PASSAGE_CHARS * 5 // 4), count)


def topic_words(text: str) -> int:
    """How many different words could name a topic. Numbers, ids and small talk cannot."""
    return len(set(_WORD.findall(text.lower())) - _SMALL_TALK)


def _spread(text: str, size: int, count: int) -> list[str]:
    starts = (index * (len(text) - size) // (count - 1) for index in range(count))
    return [text[start : start + size] for start in starts]


def _strings(document: object) -> Iterator[str]:
    waiting = [document]
    for _ in range(MAX_VALUES):
        if not waiting:
            return
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list) and value and _is_turn(value[0]):
            for turn in _newest_turns(value):
                yield from filter(None, contents(turn))
        elif _is_turn(value):
            yield from filter(None, contents(value))
        elif isinstance(value, list):
            waiting.extend(reversed(value[:MAX_VALUES]))
        elif isinstance(value, dict):
            waiting.extend(reversed(value.values()))


def _newest_turns(history: list[object]) -> list[object]:
    """The newest turn and the assistant's just before it. Earlier ones were measured when new."""
    turns = [turn for turn in history[-NEW_TURNS:] if not (is_pin(turn) or is_system(turn))]
    replies = [turn for turn in turns if field(turn, "role") == "assistant"]
    return turns[-1:] if not replies or replies[-1] is turns[-1] else [replies[-1], turns[-1]]


def _is_turn(value: object) -> bool:
    return isinstance(value, dict) and "role" in value and "content" in value
