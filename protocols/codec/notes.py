"""Type notes: what a value's JSON does not say, such as its class or which fields were unset.

Notes travel beside the JSON and are no part of a message's identity. docs/protocol.md gives the
format. `describing.py` writes them and `restoring.py` applies them.
"""

import re
import zlib
from base64 import b64decode, b64encode
from functools import lru_cache

import msgspec

MAX_HEADER_CHARS = 32_000
_MAX_UNPACKED_BYTES = 16 * 2**20
_READABLE = re.compile(rb"[!-~]{1,200}")


class Note(msgspec.Struct, omit_defaults=True, kw_only=True):
    cls: str = msgspec.field(default="", name="class")
    """The value's class, as `module:qualified name`."""
    by_field: bool = False
    """The record must be built field by field."""
    unvalidated: bool = False
    """The model does not pass its own validation. Only stored results may say so."""
    utf8: bool = False
    """The bytes are written as text, and not as base64."""
    keys: str = ""
    """The class of a dict's keys, or of a set's members."""
    factory: str = ""
    """The class that a defaultdict calls."""
    zone: str = ""
    unset: list[str] = []
    fields: "dict[str, Note]" = {}
    items: "list[Note | None]" = []
    """The notes of a sequence's items, or of a dict's values in the order of their sorted keys."""


EMPTY = Note()
encode_note = msgspec.json.Encoder().encode
decode_note = msgspec.json.Decoder(Note).decode


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def to_header(note: Note) -> str:
    """Write short notes as JSON, and others as base64 of their zlib form."""
    data = encode_note(note)
    return (data if _READABLE.fullmatch(data) else b64encode(zlib.compress(data))).decode()


def from_header(text: str) -> Note | None:
    """Read what `to_header` wrote. Like any optional header, a malformed one is ignored."""
    try:
        if text.startswith("{"):
            return _from_json(text)
        return decode_note(zlib.decompressobj().decompress(b64decode(text), _MAX_UNPACKED_BYTES))
    except (ValueError, RecursionError, zlib.error):
        return None


_from_json = lru_cache(maxsize=256)(decode_note)
