"""Write to a terminal. Text is never wrapped or read as markup, and its escape codes are shown."""

import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, TextIO

from fiamme.protocols.text import printable

Style = Literal["plain", "bold", "dim", "red", "green", "yellow", "cyan"]

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_ASCII = str.maketrans(
    {"→": "->", "├": "|", "└": "`", "│": "|", "─": "-", "…": "...", "·": "-", "↳": ">"}
)


class Line:
    """Pieces of text, each with a style. Add strings or other lines to it with `+`."""

    def __init__(self, text: str = "", style: Style = "plain") -> None:
        self.pieces: list[tuple[str, Style]] = [(printable(text, sys.maxsize), style)]

    def __add__(self, other: "Line | str") -> "Line":
        joined = Line()
        joined.pieces = self.pieces + _as_line(other).pieces
        return joined

    def __radd__(self, other: str) -> "Line":
        return Line(other) + self

    def __str__(self) -> str:
        return "".join(text for text, _ in self.pieces)

    def coloured(self) -> str:
        return "".join(
            f"\x1b[{_CODES[style]}m{text}\x1b[0m" if text and style != "plain" else text
            for text, style in self.pieces
        )


def say(*lines: Line | str, stderr: bool = False) -> None:
    """Print each argument as one line."""
    stream = sys.stderr if stderr else sys.stdout
    show = Line.coloured if _takes_colour(stream) else Line.__str__
    text = "".join(show(_as_line(line)) + "\n" for line in lines or [""])
    encoding = stream.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    stream.write(text)
    stream.flush()


def print_json(value: object) -> None:
    """Indent for a terminal, and otherwise print one line. ASCII output has no escape codes."""
    import msgspec  # `fiamme --help` does not wait for it

    indent = 2 if sys.stdout.isatty() else None
    print(json.dumps(msgspec.to_builtins(value), indent=indent), flush=True)


def complain(message: str) -> None:
    say(Line("error: ", "red") + message, stderr=True)


def warn(message: str) -> None:
    say(Line("warning: ", "yellow") + message, stderr=True)


def table(heading: Sequence[str], rows: Iterable[Sequence[Line | str]]) -> list[Line]:
    """Align the rows in columns. `heading` may be empty."""
    cells = [[_as_line(cell) for cell in row] for row in rows]
    if heading:
        cells.insert(0, [Line(title, "dim") for title in heading])
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        while len(row) > 1 and not str(row[-1]):
            row.pop()
        line = Line()
        for cell, width in zip(row[:-1], widths, strict=False):
            line += cell + " " * (width - _width(cell) + 2)
        lines.append(line + row[-1])
    return lines


def _as_line(text: Line | str) -> Line:
    return text if isinstance(text, Line) else Line(text)


def _width(line: Line) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in str(line))


def _takes_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
