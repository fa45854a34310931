"""Stream JSON values from JSON Lines, one JSON array, or objects written one after another."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from fiamme.protocols.codec.canonical import json_fault
from fiamme.protocols.codec.content import TOO_DEEP
from fiamme.protocols.errors import UsageError

MAX_TASK_BYTES = 8 << 20

_CHUNK = 1 << 16
_LONGEST_TOKEN = len("\\ud83d\\ude00")
# Concatenated files have byte-order marks and end-of-file marks in the middle.
_BLANK = re.compile("[ \t\n\ufeff\x1a]*")
_END_OF_LINE = re.compile(r"[ \t]*(?:\n|\Z)")
_END_OF_OBJECT = re.compile(r"[ \t]*(?:[{\n\ufeff\x1a]|\Z)")
_MAY_CONTINUE = re.compile(r"[-+.eE0-9]*[ \t]*\Z")
_ZERO_FRACTION = re.compile(r"\.0+\Z")  # exports write the id 12 as 12.0
# Numbers are parsed as text, so that a long key loses no digit.
_parse = json.JSONDecoder(
    parse_int=str, parse_float=lambda text: _ZERO_FRACTION.sub("", text)
).raw_decode


class JsonStream:
    """It buffers about one value at a time. `line` is where the current value starts."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.line = 1
        self._name = name
        self._chunks = _decoded(stream)
        self._text = ""
        self._at = 0

    def values(self) -> Iterator[tuple[Any, str]]:
        """Yield each value with its text."""
        if self._peek() == "[" and not self._has_lines_of_arrays():
            yield from self._array_members()
        while self._peek():
            value, text = self._next_value()
            # Without this check, a line such as 2026-12-25 would be read as three numbers.
            ending = _END_OF_OBJECT if isinstance(value, dict) else _END_OF_LINE
            if not ending.match(self._text, self._at + len(text)):
                raise self.error("bad JSON: there is more after the value; put one task on a line")
            yield value, text
            self._skip(len(text))

    def error(self, problem: str, lines_on: int = 0) -> UsageError:
        return UsageError(f"{self._name}, line {self.line + lines_on}: {problem}")

    def too_large(self) -> UsageError:
        return self.error(
            f"the task is over the limit of {MAX_TASK_BYTES >> 20} MiB; "
            "store the content elsewhere and publish its address"
        )

    def _array_members(self) -> Iterator[tuple[Any, str]]:
        self._skip(1)
        while self._peek() not in ("]", ""):
            value, text = self._next_value()
            yield value, text
            self._skip(len(text))
            if self._peek() == ",":
                self._skip(1)
            elif self._peek() not in ("]", ""):
                raise self.error("bad JSON: expecting ',' or ']' after a task")
        if not self._peek():
            raise self.error("the array has no closing ']'; check that the file is whole")
        self._skip(1)
        if self._peek():
            raise self.error("there is more after the array; give one array, or one task on a line")

    def _skip(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def _peek(self) -> str:
        """Move to the next character that is not blank, and return it; "" at the end."""
        while True:
            self._skip(self._past_blanks(self._at) - self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _has_lines_of_arrays(self) -> bool:
        """Whether this line is a complete array and the next starts one, as in JSON Lines."""
        while True:
            end = self._text.find("\n", self._at)
            if end >= 0 and (following := self._past_blanks(end)) < len(self._text):
                first = self._text[self._at : end].encode(errors="replace")
                return self._text[following] == "[" and json_fault(first) is None
            if self._is_full() or not self._read_more():
                return False

    def _next_value(self) -> tuple[Any, str]:
        """The next value and its text, without moving past it."""
        while True:
            try:
                value, end = _parse(self._text, self._at)
            except RecursionError:
                raise self.error(f"the task is {TOO_DEEP}; flatten it") from None
            except json.JSONDecodeError as error:
                if not (_may_be_cut_short(error) and self._read_rest_of_task()):
                    raise self._bad_json(error) from None
            else:
                text = self._text[self._at : end]
                if not _MAY_CONTINUE.match(self._text, end) or not self._read_rest_of_task():
                    return value, text

    def _bad_json(self, error: json.JSONDecodeError) -> UsageError:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        problem = problem[0].lower() + problem[1:]
        if error.pos == len(self._text):
            problem = "the file ends inside this task"
        elif self._text.startswith(("#", "//", "/*", "```"), error.pos):
            line = self.line + self._text.count("\n", self._at, error.pos)
            problem = f"JSON has no comments or Markdown fences; remove the one on line {line}"
        elif lines_on := self._text.count("\n", self._at, error.pos):
            problem += f" on line {self.line + lines_on}"
        elif self.line == 1 and error.pos == self._at:
            problem += "; if the file is CSV or compressed, convert it to JSON Lines"
        return self.error(f"bad JSON: {problem}")

    def _past_blanks(self, start: int) -> int:
        blanks = _BLANK.match(self._text, start)
        return blanks.end() if blanks else start

    def _is_full(self) -> bool:
        return len(self._text) - self._at > MAX_TASK_BYTES

    def _read_rest_of_task(self) -> bool:
        if self._is_full():
            raise self.too_large()
        return self._read_more()

    def _read_more(self) -> bool:
        """Double the buffer for a long value, because each read parses it again from its start."""
        held = len(self._text) - self._at
        wanted = min(held, MAX_TASK_BYTES - held) if held > _CHUNK else 1
        pieces = []
        try:
            for piece in self._chunks:
                pieces.append(piece)
                wanted -= len(piece)
                if wanted <= 0:
                    break
        except UnicodeDecodeError:
            raise self.error("from here on the text is damaged; save the file as UTF-8") from None
        except OSError as error:
            raise self.error(f"cannot read further: {error.strerror or error}") from None
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)


def _may_be_cut_short(error: json.JSONDecodeError) -> bool:
    """Whether more input could fix the error. It cannot after a line end: no token spans one."""
    if error.msg.startswith("Unterminated"):
        return True
    return len(error.doc) - error.pos <= _LONGEST_TOKEN and "\n" not in error.doc[error.pos :]


def _decoded(stream: BinaryIO) -> Iterator[str]:
    """The streaming form of `decode_text`. It also turns every line ending into a line feed."""
    read = getattr(stream, "read1", stream.read)  # read1 does not wait for a pipe to fill
    data = b""
    while len(data) < 4 and not data.endswith(b"\n") and (more := read(_CHUNK)):
        data += more
    encoding = json.detect_encoding(data)
    # Keep invalid characters, so that the error can name the task that contains them.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
    while data:
        if text := decoder.decode(data):
            yield text
        data = read(_CHUNK)
    if text := decoder.decode(b"", final=True):
        yield text
