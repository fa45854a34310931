"""Subjects and patterns: what is allowed, what matches, and which match is the most specific."""

from collections.abc import Iterable

from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import shorten

# A protocol line of about 4 KB makes the broker close the connection.
MAX_SUBJECT_BYTES = 1024
MAX_TOKENS = 24

_RANK = {">": 0, "*": 1}


def check_subject(subject: str) -> None:
    _check(subject, "subject")
    if "*" in subject or ">" in subject:
        raise UsageError(
            f"subject {subject!r} has a wildcard; publish to one exact subject, such as orders.new"
        )


def check_pattern(pattern: str) -> None:
    _check(pattern, "pattern")
    tokens = pattern.split(".")
    if ">" in tokens[:-1]:
        raise UsageError(f"pattern {pattern!r} goes on after '>'; put '>' last, or use '*'")
    if any(len(token) > 1 and ("*" in token or ">" in token) for token in tokens):
        raise UsageError(
            f"pattern {pattern!r} has a wildcard inside a word; give it a token, as in orders.*"
        )


def _check(text: str, what: str) -> None:
    if not isinstance(text, str):
        raise UsageError(f"a {what} is text such as 'orders.new', not {type(text).__name__}")
    tokens = text.split(".")
    if len(text.encode(errors="replace")) > MAX_SUBJECT_BYTES or len(tokens) > MAX_TOKENS:
        raise UsageError(
            f"{what} {shorten(text, 40)!r} is over the limit of {MAX_SUBJECT_BYTES} bytes and "
            f"{MAX_TOKENS} tokens; move the detail into the payload"
        )
    if " " in text or not text.isprintable():
        raise UsageError(
            f"{what} {text!r} has a space or a control character; join its words with dots"
        )
    if "" in tokens:
        raise UsageError(f"{what} {text!r} has an empty token; write words joined by single dots")


def matches(pattern: str, subject: str) -> bool:
    return pattern == subject or covers(pattern, subject)


def covers(wide: str, narrow: str) -> bool:
    """Whether everything that `narrow` matches is matched by `wide` too."""
    outer, inner = wide.split("."), narrow.split(".")
    for mine, theirs in zip(outer, inner, strict=False):
        if mine == ">":
            return True
        if theirs == ">" or mine not in ("*", theirs):
            return False
    return len(outer) == len(inner)


def overlaps(first: str, second: str) -> bool:
    """Whether some subject matches both."""
    left, right = first.split("."), second.split(".")
    for mine, theirs in zip(left, right, strict=False):
        if ">" in (mine, theirs):
            return True
        if mine != theirs and "*" not in (mine, theirs):
            return False
    return len(left) == len(right)


def intersection(first: str, second: str) -> str:
    """The pattern of the subjects that match both. They must overlap."""
    left, right = first.split("."), second.split(".")
    tokens: list[str] = []
    for index, (mine, theirs) in enumerate(zip(left, right, strict=False)):
        if ">" in (mine, theirs):
            return ".".join(tokens + (right if mine == ">" else left)[index:])
        tokens.append(theirs if mine == "*" else mine)
    return ".".join(tokens)


def specificity(pattern: str) -> tuple[int, ...]:
    """A sort key. From the left, a word beats `*`, which beats `>`."""
    return tuple(_RANK.get(token, 2) for token in pattern.split("."))


def by_specificity(patterns: Iterable[str]) -> list[str]:
    return sorted(patterns, key=specificity, reverse=True)
