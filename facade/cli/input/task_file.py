"""Read the tasks in a file, checking each body and finding its key."""

import json
import re
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from fiamme.protocols.codec.canonical import json_fault
from fiamme.protocols.hints import closest, quoted

from .json_stream import MAX_TASK_BYTES, JsonStream

_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(?P<half>ud[89a-f]..)|.)", re.IGNORECASE)
# Half of a UTF-16 pair, or the surrogate-escaped first bytes of UTF-8 at the end of a string.
_TRUNCATED = re.compile('[\ud800-\udbff]|[\udcc2-\udcf4][\udc80-\udcbf]{0,2}(?=[.…]*")')


class Task(msgspec.Struct, frozen=True):
    body: bytes
    key: str | None
    line: int


def read_tasks(
    stream: BinaryIO, name: str, key_field: str | None, *, mend: bool = False
) -> Iterator[Task]:
    """Yield tasks up to the first bad one, and then raise a UsageError that names its line.

    With `mend`, a truncated character is read as U+FFFD and is not an error.
    """
    source = JsonStream(stream, name)
    for value, text in source.values():
        try:
            body = (_replace_truncated(text) if mend else text).encode()
        except UnicodeEncodeError:
            raise source.error("this is not UTF-8; save the file as UTF-8") from None
        if len(body) > MAX_TASK_BYTES:
            raise source.too_large()
        if fault := json_fault(body):
            raise source.error(f"bad JSON: {fault[2]}", lines_on=fault[0] - 1)
        if b"\n" in body:
            body = msgspec.json.format(body, indent=-1)
        yield Task(body, None if key_field is None else _key(source, value, key_field), source.line)


def _replace_truncated(text: str) -> str:
    text = _ESCAPE.sub(lambda found: "\ufffd" if found["half"] else found[0], text)
    return _TRUNCATED.sub("\ufffd", text)


def _key(source: JsonStream, value: object, field: str) -> str:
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
