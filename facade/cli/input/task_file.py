"""Stream the tasks in a file: JSON Lines, one JSON array, or objects one after another."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from fiamme.protocols.codec.canonical import json_fault
from fiamme.protocols.codec.content import TOO_DEEP
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import closest, quoted

MAX_TASK_BYTES = 8 << 20

_CHUNK = 1 << 16
_LONGEST_TOKEN = len("\\ud83d\\ude00")
# Files that were joined together have byte-order marks and end-of-file marks inside.
_BLANK = re.compile("[ \t\n\ufeff\x1a]*")
_TO_LINE_END = re.compile(r"[ \t]*(?:\n|\Z)")
_AFTER_OBJECT = re.compile(r"[ \t]*(?:[{\n\ufeff\x1a]|\Z)")
_MAY_GO_ON = re.compile(r"[-+.eE0-9]*[ \t]*\Z")
_WHOLE = re.compile(r"\.0+\Z")  # exports write the id 12 as 12.0
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(?P<half>ud[89a-f]..)|.)", re.IGNORECASE)
# As `_decoded` leaves them: half a UTF-16 pair, or the first bytes of UTF-8 at a string's end.
_CUT_SHORT = re.compile('[\ud800-\udbff]|[\udcc2-\udcf4][\udc80-\udcbf]{0,2}(?=[.…]*")')
# Numbers stay text, so that a long one loses no digit as a key.
_scan = json.JSONDecoder(parse_int=str, parse_float=lambda text: _WHOLE.sub("", text)).raw_decode


class Task(msgspec.Struct, frozen=True):
    body: bytes
    key: str | None
    line: int


def read_tasks(
    stream: BinaryIO, name: str, key_field: str | None, *, mend: bool = False
) -> Iterator[Task]:
    """Every task before a bad one is yielded; then UsageError names the bad one's line.

    With `mend`, a character that was cut in two becomes U+FFFD instead of a fault.
    """
    source = _Source(stream, name)
    if source.peek() == "[" and not source.has_lines_of_arrays():
        yield from _array_members(source, key_field, mend)
    else:
        while source.peek():
            yield _task(source, key_field, mend, in_array=False)


def _array_members(source: "_Source", key_field: str | None, mend: bool) -> Iterator[Task]:
    source.skip(1)
    while source.peek() not in ("]", ""):
        yield _task(source, key_field, mend, in_array=True)
        if source.peek() == ",":
            source.skip(1)
        elif source.peek() not in ("]", ""):
            raise source.error("bad JSON: expecting ',' or ']' after a task")
    if not source.peek():
        raise source.error("the array has no closing ']'; check that the file is whole")
    source.skip(1)
    if source.peek():
        raise source.error("there is more after the array; give one array, or one task on a line")


def _task(source: "_Source", key_field: str | None, mend: bool, in_array: bool) -> Task:
    value, text = source.value()
    # Without this, a line of plain text such as 2026-12-25 would pass for three numbers.
    ending = _AFTER_OBJECT if isinstance(value, dict) else _TO_LINE_END
    if not (in_array or source.goes_on_with(ending, len(text))):
        raise source.error("bad JSON: there is more after the value; put one task on a line")
    try:
        body = (_mended(text) if mend else text).encode()
    except UnicodeEncodeError:
        raise source.error("this is not UTF-8; save the file as UTF-8") from None
    if len(body) > MAX_TASK_BYTES:
        raise source.too_large()
    if fault := json_fault(body):
        raise source.error(f"bad JSON: {fault[2]}", lines_on=fault[0] - 1)
    if b"\n" in body:
        body = msgspec.json.format(body, indent=-1)
    task = Task(body, None if key_field is None else _key(source, value, key_field), source.line)
    source.skip(len(text))
    return task


def _mended(text: str) -> str:
    text = _ESCAPE.sub(lambda found: "\ufffd" if found["half"] else found[0], text)
    return _CUT_SHORT.sub("\ufffd", text)


def _key(source: "_Source", value: object, field: str) -> str:
    if not isinstance(value, dict):
        raise source.error(f"the task is not an object, so it has no field {quoted(field)}")
    if field not in value:
        guess = closest(field, value) or next((key for key in value if field in key), None)
        fields = ", ".join(map(quoted, list(value)[:8])) or "none"
        cure = f"did you mean {quoted(guess)}?" if guess else f"its fields are: {fields}"
        raise source.error(f"the task has no field {quoted(field)}; {cure}")
    key = value[field]
    if not isinstance(key, str) or not key.strip():
        kinds: dict[type, str] = {dict: "an object", list: "an array", str: "empty"}
        kind = kinds.get(type(key)) or json.dumps(key)
        raise source.error(f"the key field {quoted(field)} is {kind}; give it text or a number")
    return key


class _Source:
    """A window on the stream's text that holds about one task."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.line = 1
        self._name = name
        self._chunks = _decoded(stream)
        self._text = ""
        self._at = 0

    def error(self, problem: str, lines_on: int = 0) -> UsageError:
        return UsageError(f"{self._name}, line {self.line + lines_on}: {problem}")

    def too_large(self) -> UsageError:
        return self.error(
            f"the task is over the limit of {MAX_TASK_BYTES >> 20} MiB; "
            "store the content elsewhere and publish its address"
        )

    def skip(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def peek(self) -> str:
        """Move to the next character that is not blank, and return it; "" at the end."""
        while True:
            self.skip(self._past_blanks(self._at) - self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def goes_on_with(self, ending: re.Pattern[str], after: int) -> bool:
        return bool(ending.match(self._text, self._at + after))

    def has_lines_of_arrays(self) -> bool:
        """Whether this line is a whole array with another below it, and so is itself a task."""
        while True:
            end = self._text.find("\n", self._at)
            if end >= 0 and (following := self._past_blanks(end)) < len(self._text):
                first = self._text[self._at : end].encode(errors="replace")
                return self._text[following] == "[" and json_fault(first) is None
            if self._is_full() or not self._read_more():
                return False

    def value(self) -> tuple[Any, str]:
        """The next value and its text, without moving past it."""
        while True:
            try:
                value, end = _scan(self._text, self._at)
            except RecursionError:
                raise self.error(f"the task is {TOO_DEEP}; flatten it") from None
            except json.JSONDecodeError as error:
                if not (_may_be_cut_short(error) and self._read_rest_of_task()):
                    raise self._bad_json(error) from None
            else:
                text = self._text[self._at : end]
                if not _MAY_GO_ON.match(self._text, end) or not self._read_rest_of_task():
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
        """A long task is read in doubling steps, as each step parses it from its start."""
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
            raise self.error(f"cannot read on: {error.strerror or error}") from None
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)


def _may_be_cut_short(error: json.JSONDecodeError) -> bool:
    """No token spans lines, so a fault with a line end after it is there to stay."""
    if error.msg.startswith("Unterminated"):
        return True
    return len(error.doc) - error.pos <= _LONGEST_TOKEN and "\n" not in error.doc[error.pos :]


def _decoded(stream: BinaryIO) -> Iterator[str]:
    read = getattr(stream, "read1", stream.read)  # read1 does not wait for a pipe to fill
    data = b""
    while len(data) < 4 and (more := read(_CHUNK)):
        data += more
    encoding = json.detect_encoding(data)
    # Bad characters are let through, to be reported with the task that holds them.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
    while data:
        if text := decoder.decode(data):
            yield text
        data = read(_CHUNK)
    if text := decoder.decode(b"", final=True):
        yield text
