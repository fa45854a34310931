"""Small parts of error messages: a quoted value, and a guess at what was meant."""

from collections.abc import Iterable
from difflib import get_close_matches

from fiamme.protocols.text import shorten


def quoted(value: object) -> str:
    """Return a short `repr` of `value`."""
    return shorten(repr(value), 60)


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_spelling = {choice.lower(): choice for choice in choices}
    found = get_close_matches(word[:100].lower(), by_spelling, n=1, cutoff=cutoff)
    return by_spelling[found[0]] if found else None
