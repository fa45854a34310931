"""Small parts of error messages: a quoted value, and a guess at what was meant."""

from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST_QUOTE = 60


def quoted(value: object) -> str:
    """A short, single-line spelling of `value` with no control characters."""
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def one_line(text: object, limit: int = 300) -> str:
    line = "".join(c if c.isprintable() else "?" for c in " ".join(str(text)[: limit * 4].split()))
    return line if len(line) <= limit else line[:limit] + "..."


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_spelling = {choice.lower(): choice for choice in choices}
    found = get_close_matches(word[:100].lower(), by_spelling, n=1, cutoff=cutoff)
    return by_spelling[found[0]] if found else None
