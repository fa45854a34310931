r"""The canonical form of a body: the bytes that fingerprints hash.

1. A body is JSON if its media type ends in `/json` or `+json`, or it has none, and it parses as
   RFC 8259 in UTF-8, with no lone surrogate, at most 100 levels of nesting, no integer over
   4,300 characters and no exponent beyond 400 either way. Any other body is its own canonical form.
   The media type's parameters and case do not count.
2. JSON that is one string becomes that string's UTF-8 bytes, and so agrees with the same text.
3. Other JSON becomes the byte 0xFF, which no text contains, and then the value written thus:
   - No whitespace.
   - An object's keys are sorted by code point. Of a repeated key, the last counts.
   - A number is its exact decimal value, never rounded to a float: no exponent, no zeros at the
     end of a fraction, no point without a fraction, and no sign on zero. `1`, `1.0` and `1e0`
     are `1`; `25e-3` is `0.025`.
   - A string escapes only `\"`, `\\`, `\b`, `\f`, `\n`, `\r`, `\t`, and other characters below
     U+0020 as `\u00xx` in lower case. Unicode is not normalised.
"""

import json
import re
from decimal import Decimal

import msgspec

from fiamme.protocols.errors import UsageError

from .content import TOO_DEEP, kind_of, too_deep

_JSON_MARK = b"\xff"
_MAX_EXPONENT = 400
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*+"|(NaN|-?Infinity)')


def _exact_number(text: str) -> msgspec.Raw:
    if "e" in text or "E" in text:
        if abs(int(text.lower().partition("e")[2])) > _MAX_EXPONENT:
            raise ValueError("exponent out of range")
        text = format(Decimal(text), "f")
    if "." in text:
        text = text.rstrip("0").rstrip(".")
    return msgspec.Raw("0" if text == "-0" else text)


_read_exactly = msgspec.json.Decoder(float_hook=_exact_number).decode
_write_sorted = msgspec.json.Encoder(order="sorted").encode


def canonical(body: bytes, content_type: str | None) -> bytes:
    if kind_of(content_type) in ("text", "binary") or too_deep(body):
        return body
    try:
        value = _read_exactly(body)
    except ValueError:
        return body
    return value.encode() if type(value) is str else _JSON_MARK + _write_sorted(value)


def check_json(text: bytes) -> None:
    """Raise UsageError, with the line and column, unless `text` is JSON that agents can read."""
    if fault := json_fault(text):
        line, column, problem = fault
        raise UsageError(f"bad JSON at line {line}, column {column}: {problem}")


def json_fault(text: bytes) -> tuple[int, int, str] | None:
    """The line, the column and the nature of what is wrong with `text`, if anything is."""
    if too_deep(text):
        return 1, 1, f"the value is {TOO_DEEP}; flatten it"
    try:
        msgspec.json.decode(text)
    except ValueError as error:
        before, problem = _explain(text, str(error))
        return before.count("\n") + 1, len(before) - before.rfind("\n"), problem
    return None


def _explain(data: bytes, complaint: str) -> tuple[str, str]:
    """The text before the fault, and the fault. The standard parser words these better."""
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        return data[: error.start].decode(), "this is not UTF-8; save it as UTF-8"
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return text[: error.pos], problem[0].lower() + problem[1:]
    for found in _STRING_OR_CONSTANT.finditer(text):
        if found[1]:
            return text[: found.start()], f"JSON has no {found[1]}; write null or a string"
    if "out of range" in complaint:
        return "", "the value holds a number that is out of range; write it as a string"
    at = re.search(r"\(byte (\d+)\)", complaint)
    before = data[: int(at[1]) if at else 0].decode(errors="ignore")
    return before, "a string holds half of a surrogate pair; remove it"
