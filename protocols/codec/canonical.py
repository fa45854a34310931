"""The canonical form of a body, which is what fingerprints hash.

The form is part of the wire format. docs/protocol.md specifies it and gives test vectors.
"""

import re
from decimal import Decimal

import msgspec

from fiamme.protocols.errors import UsageError

from .content import TOO_DEEP, kind_of, too_deep

_JSON_MARK = b"\xff"  # never occurs in UTF-8, so JSON and text cannot collide
_MAX_EXPONENT = 400
_BYTE_OFFSET = re.compile(r" \(byte (\d+)\)")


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
    """Return the line, column and description of the first error in `text`, if it has one."""
    if too_deep(text):
        return 1, 1, f"the value is {TOO_DEEP}; flatten it"
    try:
        msgspec.json.decode(text.decode())
        return None
    except UnicodeDecodeError as error:
        offset, problem = error.start, "this is not UTF-8; save it as UTF-8"
    except ValueError as error:
        found = _BYTE_OFFSET.search(str(error))
        offset = int(found[1]) if found else len(text.rstrip())
        cause = _BYTE_OFFSET.sub("", str(error))
        problem = f"{cause}; write standard JSON, which has no NaN and no lone surrogate"
    before = text[:offset].decode(errors="ignore")
    return before.count("\n") + 1, len(before) - before.rfind("\n"), problem
