"""Decode, shorten and escape text that comes from outside the program."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode a UTF-8, UTF-16 or UTF-32 file, dropping any byte order mark.

    By default, other bytes raise `UnicodeDecodeError`.
    """
    return data.decode(json.detect_encoding(data), errors)


def shorten(text: str, limit: int) -> str:
    """Cut `text` to at most `limit` characters, marking a cut with an ellipsis."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def printable(text: str, limit: int = 2000, *, keep: str = "") -> str:
    """Shorten `text`, and escape control characters and lone surrogates that are not in `keep`."""
    text = shorten(text, limit)
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text
    )


def one_line(value: object, limit: int = 300) -> str:
    """Show `value` as one short printable line, with each run of whitespace as one space."""
    return printable(" ".join(str(value).split(maxsplit=limit)), limit)


def describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    try:
        text = str(error)
    except Exception:
        text = ""
    name = type(error).__name__
    return printable(f"{name}: {text}" if text else name, 1000)
