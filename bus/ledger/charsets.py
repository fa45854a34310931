"""Keeping any text in a PostgreSQL database whose encoding is not UTF-8.

A character that the encoding lacks is stored as DEL, its code in hex, and a semicolon.
Only Fiamme's own queries do this. Users' SQL gets the server's error.
"""

import codecs
import re
from collections.abc import Sequence
from typing import Any

from .database import Row

_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]")
_ESCAPE = re.compile(r"\x7f([0-9a-f]{2,6});")


class Charset:
    def __init__(self, encoding: str) -> None:
        try:
            self._codec = codecs.lookup(encoding.replace("WIN", "cp").replace("KOI8", "koi8_")).name
        except LookupError:
            self._codec = "ascii"

    def escape(self, value: Any) -> Any:
        return _BEYOND_ASCII.sub(self._stored, value) if isinstance(value, str) else value

    def escape_rows(self, rows: Sequence[Row]) -> list[Row]:
        return [tuple(map(self.escape, row)) for row in rows]

    def _stored(self, match: re.Match[str]) -> str:
        character = match[0]
        kept = character.encode(self._codec, "replace").decode(self._codec, "replace")
        return character if character == kept != "\x7f" else f"\x7f{ord(character):x};"


def charset_of(encoding: str | None) -> Charset | None:
    """None for the encodings that store any text as it is."""
    return None if encoding in (None, "UTF8", "SQL_ASCII") else Charset(encoding or "")


def unescape_rows(rows: list[Row]) -> list[Row]:
    return [tuple(map(_unescape, row)) for row in rows]


def _unescape(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
