"""Content types, and the limit on how deeply JSON may nest."""

from itertools import accumulate
from typing import Literal

JSON = "application/json"
TEXT = "text/plain"
BINARY = "application/octet-stream"
NOTES = ";fiamme-types="
"""Inside Fiamme, type notes follow the content type after this mark. The wire has two headers."""

MAX_NESTING = 100
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEP = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def kind_of(content_type: str | None) -> Literal["json", "text", "binary", "unknown"]:
    if content_type == JSON:
        return "json"
    media_type = (content_type or "").partition(";")[0].strip().lower()
    if not media_type:
        return "unknown"
    if media_type.endswith(("/json", "+json")):
        return "json"
    return "text" if media_type.startswith("text/") else "binary"


def too_deep(text: bytes) -> bool:
    """Check the nesting of JSON text. A parser's own limit would vary with the stack's depth."""
    if len(text) <= MAX_NESTING or text.count(b"[") + text.count(b"{") <= MAX_NESTING:
        return False
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.split(b'"')[::2])
    return max(accumulate(map(_STEP.__getitem__, brackets)), default=0) > MAX_NESTING
